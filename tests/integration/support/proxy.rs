//! Stands between hopgate and LocalStack. It checks every request against AWS's contract, injects
//! faults, and can take sends itself where LocalStack would be too slow.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value as Json, json};

use super::{
    contract::{Contract, Entry, Request},
    http, permissions, setting,
};

#[derive(Clone, Debug, Default)]
pub enum Fault {
    #[default]
    None,
    /// Every call gets a 503.
    Down,
    /// Sends get no answer.
    Stall,
    /// Sends to a target whose name contains this get the status, code and message.
    Refuse(&'static str, u16, &'static str, &'static str),
    /// A send that has an entry with this body is refused whole.
    Poison(&'static str),
    /// The entry with this body fails, this many times.
    FailEntry(&'static str, usize),
    /// Each entry fails by this chance.
    FailEntries(f64),
    /// By this chance, a send is accepted and its reply is lost.
    LoseReplies(f64),
    /// Sends beyond this many in a tenth of a second are throttled.
    Throttle(usize),
    /// A send with more entries gets a 413, as from a proxy that limits a request's size.
    MaxEntries(usize),
    /// S3 answers that the bucket is in another region.
    BucketElsewhere,
    /// Calls of this action are denied.
    Deny(&'static str),
    /// Until then, queues look empty, both in their counts and to a poll.
    Lag(Instant),
}

pub struct Call {
    pub at: Instant,
    pub action: String,
    pub target: String,
    pub bodies: Vec<String>,
    pub has_tags: bool,
    pub settings: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Inner {
    pub fault: Fault,
    pub latency: Duration,
    /// Accept sends here, without LocalStack.
    pub absorb: bool,
    /// Each count of a queue is one that it had at some time up to this long ago.
    pub count_lag: Duration,
    counts: HashMap<String, Vec<(Instant, Json)>>,
    pub calls: Vec<Call>,
    /// What was accepted here: destination label, body and time.
    pub accepted: Vec<(String, String, Instant)>,
    pub violations: Vec<String>,
    /// By role, the statements of every policy that was exported for it. An access key names its roles.
    pub granted: HashMap<String, Vec<Json>>,
    contract: Contract,
    seed: u64,
}

#[derive(Clone)]
pub struct Proxy {
    pub url: String,
    inner: Arc<Mutex<Inner>>,
}

enum Verdict {
    Forward,
    Stall,
    /// A reply that has nothing in it.
    Empty,
    WithoutCounts,
    WithLateCounts,
    Error(u16, &'static str, &'static str),
    /// Which entries succeed.
    Answer(Vec<bool>),
}

impl Inner {
    fn make_late(&mut self, queue: &str, attributes: &mut Json) {
        let past = self.counts.entry(queue.into()).or_default();
        past.retain(|(at, _)| at.elapsed() < self.count_lag);
        past.push((Instant::now(), attributes.clone()));
        let (_, earlier) = &past[fastrand::Rng::with_seed(self.seed).usize(..past.len())];
        for (name, count) in
            earlier.as_object().into_iter().flatten().filter(|(name, _)| name.starts_with("Approximate"))
        {
            attributes[name] = count.clone();
        }
    }

    fn judge(&mut self, request: &Request) -> Verdict {
        if let Err(rule) = self.contract.check(request) {
            self.violations.push(format!("{} on {}: {rule}", request.action, request.target));
        }
        let (now, entries) = (Instant::now(), &request.entries);
        let short = |entry: &Entry| entry.body.chars().take(40).collect::<String>();
        self.calls.push(Call {
            at: now,
            action: request.action.clone(),
            target: request.target.clone(),
            bodies: entries.iter().map(short).collect(),
            has_tags: request.has_tags,
            settings: request.settings.clone(),
        });
        self.seed += 1;
        let (mut rng, mut lost) = (fastrand::Rng::with_seed(self.seed), false);
        let mut succeeds = vec![true; entries.len()];
        match &mut self.fault {
            Fault::Down => return Verdict::Error(503, "ServiceUnavailable", "down"),
            Fault::Deny(action) if request.action == *action => return Verdict::Error(403, "AuthorizationError", "no"),
            Fault::Lag(until) if now < *until && request.action == "ReceiveMessage" => return Verdict::Empty,
            Fault::Lag(until) if now < *until && request.action == "GetQueueAttributes" => {
                return Verdict::WithoutCounts;
            }
            Fault::BucketElsewhere if request.action == "S3" => return Verdict::Error(301, "", ""),
            _ if request.action == "GetQueueAttributes" && !self.count_lag.is_zero() => return Verdict::WithLateCounts,
            _ if !request.is_send() => return Verdict::Forward,
            Fault::Stall => return Verdict::Stall,
            &mut Fault::Refuse(part, status, code, message) if request.target.contains(part) => {
                return Verdict::Error(status, code, message);
            }
            Fault::Poison(body) if entries.iter().any(|entry| entry.body == *body) => {
                return Verdict::Error(400, "ParameterValueInvalid", "a bad attribute");
            }
            &mut Fault::MaxEntries(most) if entries.len() > most => return Verdict::Error(413, "", "too large"),
            Fault::Throttle(most)
                if self.calls.iter().rev().take_while(|call| now - call.at < Duration::from_millis(100)).count()
                    > *most =>
            {
                return Verdict::Error(400, "Throttling", "Rate exceeded");
            }
            Fault::FailEntry(body, times @ 1..) if entries.iter().any(|entry| entry.body == *body) => {
                *times -= 1;
                succeeds = entries.iter().map(|entry| entry.body != *body).collect();
            }
            Fault::FailEntries(chance) => succeeds.fill_with(|| rng.f64() >= *chance),
            Fault::LoseReplies(chance) => lost = rng.f64() < *chance,
            _ if !self.absorb => return Verdict::Forward,
            _ => {}
        }
        assert!(self.absorb, "this fault needs a proxy that takes sends itself");
        for (entry, _) in entries.iter().zip(&succeeds).filter(|(_, succeeds)| **succeeds) {
            self.accepted.extend(entry.destinations().into_iter().map(|label| (label, short(entry), now)));
        }
        if lost { Verdict::Error(502, "BadGateway", "lost") } else { Verdict::Answer(succeeds) }
    }
}

fn answer(request: &Request, succeeds: &[bool]) -> Response {
    let ids = |wanted: bool| {
        request
            .entries
            .iter()
            .zip(succeeds)
            .filter(move |(_, succeeds)| **succeeds == wanted)
            .map(|(entry, _)| &entry.id)
    };
    if request.is_sqs {
        let good: Vec<_> = ids(true).map(|id| json!({"Id": id, "MessageId": "m", "MD5OfMessageBody": "m"})).collect();
        let bad: Vec<_> =
            ids(false).map(|id| json!({"Id": id, "Code": "InternalError", "SenderFault": false})).collect();
        return json!({"Successful": good, "Failed": bad}).to_string().into_response();
    }
    let good: String = ids(true).map(|id| format!("<member><Id>{id}</Id><MessageId>m</MessageId></member>")).collect();
    let bad: String = ids(false)
        .map(|id| format!("<member><Id>{id}</Id><Code>InternalError</Code><SenderFault>false</SenderFault></member>"))
        .collect();
    format!("<PublishBatchResponse><PublishBatchResult><Successful>{good}</Successful><Failed>{bad}</Failed></PublishBatchResult></PublishBatchResponse>").into_response()
}

/// Passes a request on to LocalStack.
pub async fn forward(method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let url = format!("{}{}", setting("AWS_ENDPOINT_URL"), uri.path_and_query().unwrap());
    let Ok(reply) = http().request(method, url).headers(headers).body(body).send().await else {
        return StatusCode::BAD_GATEWAY.into_response();
    };
    let (status, mut headers) = (reply.status(), reply.headers().clone());
    ["transfer-encoding", "connection"].into_iter().for_each(|name| _ = headers.remove(name));
    (status, headers, reply.bytes().await.unwrap_or_default()).into_response()
}

async fn handle(
    State(inner): State<Arc<Mutex<Inner>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let request = match headers.get("x-amz-target") {
        Some(target) => Request::sqs(target.to_str().unwrap().trim_start_matches("AmazonSQS."), &body),
        None if method == Method::POST => Request::sns(&body),
        None => Request { action: "S3".into(), ..Request::default() },
    };
    let (verdict, latency) = {
        let mut inner = inner.lock().unwrap();
        let signature = headers.get("authorization").and_then(|value| value.to_str().ok()).unwrap_or_default();
        let key = signature.split(['=', '/']).nth(1).unwrap_or_default();
        let statements = Vec::from_iter(key.split('-').filter_map(|role| inner.granted.get(role)).flatten());
        let lack = permissions::lack(&statements, &request, method == Method::PUT, uri.path())
            .filter(|_| !statements.is_empty());
        inner.violations.extend(lack.map(|lack| format!("the policy for {key} lacks {lack}")));
        (inner.judge(&request), inner.latency)
    };
    if request.is_send() {
        tokio::time::sleep(latency).await;
    }
    match verdict {
        Verdict::Forward => forward(method, uri, headers, body).await,
        Verdict::Empty => {
            tokio::time::sleep(Duration::from_millis(200)).await;
            "{}".into_response()
        }
        Verdict::WithoutCounts => {
            let (head, body) = forward(method, uri, headers, body).await.into_parts();
            let text = String::from_utf8(axum::body::to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
            (head.status, text.replace("ApproximateNumberOfMessages", "Late")).into_response()
        }
        Verdict::WithLateCounts => {
            let (head, body) = forward(method, uri, headers, body).await.into_parts();
            let mut reply: Json =
                serde_json::from_slice(&axum::body::to_bytes(body, usize::MAX).await.unwrap()).unwrap_or_default();
            if let Some(attributes) = reply.get_mut("Attributes") {
                inner.lock().unwrap().make_late(&request.target, attributes);
            }
            (head.status, reply.to_string()).into_response()
        }
        Verdict::Stall => std::future::pending().await,
        Verdict::Answer(succeeds) => answer(&request, &succeeds),
        Verdict::Error(status, code, message) => {
            let xml = format!(
                "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
            );
            (
                StatusCode::from_u16(status).unwrap(),
                if request.is_sqs { json!({"__type": code, "message": message}).to_string() } else { xml },
            )
                .into_response()
        }
    }
}

impl Proxy {
    pub async fn start() -> Self {
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let (listener, inner) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Inner>>::default());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new().fallback(handle).layer(DefaultBodyLimit::disable()).with_state(inner.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { url, inner }
    }

    pub fn state(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap()
    }

    pub fn absorb(&self, latency_millis: u64) {
        let mut state = self.state();
        (state.absorb, state.latency) = (true, Duration::from_millis(latency_millis));
    }

    pub fn inject(&self, fault: Fault) {
        self.state().fault = fault;
    }

    /// The starts of the bodies that were accepted here for a label, in order.
    pub fn accepted(&self, label: &str) -> Vec<String> {
        self.state().accepted.iter().filter(|(to, ..)| to == label).map(|(_, body, _)| body.clone()).collect()
    }

    pub fn calls_since(&self, start: Instant) -> usize {
        self.state().calls.iter().filter(|call| call.at >= start).count()
    }
}
