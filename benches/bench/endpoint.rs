//! A light stand-in for SNS and SQS. It answers sends after a delay, and notes when each message's mark
//! first arrived. It serves one queue's backlog too, and leaves other calls to LocalStack.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Bytes, to_bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use memchr::memmem;

use crate::{
    stock::Stock,
    support::{Json, PATIENCE, World, proxy::forward, seconds, sleep},
    tls::{TlsListener, certificate},
};

const MARK: &str = "MRK";
const DIGITS: usize = 8;

/// The same in JSON and in a form, so that no request has to be decoded.
pub fn mark(number: usize) -> String {
    format!("{MARK}{number:0DIGITS$}")
}

#[derive(Default)]
pub struct Seen {
    pub arrivals: HashMap<usize, Instant>,
    pub sends: usize,
    /// The calls that went to LocalStack.
    pub other_calls: usize,
    pub down: bool,
    pub latency: Duration,
    pub stock: Option<Stock>,
    /// Whether it says by itself that each queue is empty. LocalStack would spend half a core on the polls of 1,000.
    pub answers_polls: bool,
}

#[derive(Clone)]
pub struct Endpoint {
    pub url: String,
    seen: Arc<Mutex<Seen>>,
}

fn values<'a>(body: &'a [u8], before: &'a str, end: u8) -> impl Iterator<Item = &'a str> {
    memmem::find_iter(body, before)
        .flat_map(move |at| str::from_utf8(body[at + before.len()..].split(move |byte| *byte == end).next()?).ok())
}

fn marks(text: &[u8]) -> impl Iterator<Item = usize> {
    let number = |at: usize| str::from_utf8(text.get(at + MARK.len()..)?.get(..DIGITS)?).ok()?.parse().ok();
    memmem::find_iter(text, MARK).filter_map(number)
}

/// The mark at the start of a body that is in base64, once as Dramatiq's or twice as Celery's.
fn mark_in_base64(text: &[u8]) -> Option<usize> {
    let start = BASE64.decode(&text[..text.len().min(48) / 4 * 4]).ok()?;
    marks(&start).next().or_else(|| mark_in_base64(start.strip_prefix(br#"{"body":""#)?))
}

/// The reply to a send or a delete in SQS.
fn all_successful(body: &[u8]) -> String {
    let entries = values(body, r#"{"Id":""#, b'"');
    let entries = entries.map(|id| format!(r#"{{"Id":"{id}","MessageId":"m","MD5OfMessageBody":"m"}}"#));
    format!(r#"{{"Successful":[{}],"Failed":[]}}"#, Vec::from_iter(entries).join(","))
}

fn reply_to_send(sqs_action: Option<&str>, body: &[u8]) -> Option<String> {
    if sqs_action == Some("SendMessageBatch") {
        Some(all_successful(body))
    } else if body.starts_with(b"Action=PublishBatch") {
        let entries: String = values(body, ".Id=", b'&')
            .map(|id| format!("<member><Id>{id}</Id><MessageId>m</MessageId></member>"))
            .collect();
        Some(format!(
            "<PublishBatchResponse><PublishBatchResult><Successful>{entries}</Successful></PublishBatchResult></PublishBatchResponse>"
        ))
    } else {
        let reply = "<PublishResponse><PublishResult><MessageId>m</MessageId></PublishResult></PublishResponse>";
        body.starts_with(b"Action=Publish&").then(|| reply.into())
    }
}

impl Seen {
    fn note_send(&mut self, body: &[u8]) {
        let (now, mut numbers, before) = (Instant::now(), Vec::from_iter(marks(body)), r#""MessageBody":""#);
        if numbers.is_empty() {
            numbers.extend(memmem::find_iter(body, before).flat_map(|at| mark_in_base64(&body[at + before.len()..])));
        }
        self.sends += 1;
        numbers.into_iter().for_each(|number| _ = self.arrivals.entry(number).or_insert(now));
    }

    /// The stock, if the request is about its queue.
    fn stock_for(&mut self, body: &[u8]) -> Option<&mut Stock> {
        let url = values(body, r#""QueueUrl":""#, b'"').next()?;
        self.stock.as_mut().filter(|stock| url.ends_with(stock.queue))
    }

    /// The reply and its delay. `None` leaves the call to LocalStack.
    fn answer(&mut self, sqs_action: Option<&str>, body: &[u8]) -> Option<(Response, Duration)> {
        let reply = match (reply_to_send(sqs_action, body), sqs_action) {
            (Some(_), _) if self.down => {
                return Some((StatusCode::SERVICE_UNAVAILABLE.into_response(), Duration::ZERO));
            }
            (Some(reply), _) => {
                self.note_send(body);
                reply
            }
            (None, Some("ReceiveMessage")) => match self.stock_for(body)?.receive() {
                Some(reply) => reply,
                None => return Some(("{}".into_response(), seconds(1.0))),
            },
            (None, Some("DeleteMessageBatch")) => {
                self.stock_for(body)?.delete(values(body, r#""ReceiptHandle":""#, b'"'));
                all_successful(body)
            }
            (None, Some("GetQueueAttributes")) if self.answers_polls => r#"{"Attributes":{}}"#.into(),
            _ => return None,
        };
        Some((reply.into_response(), self.latency))
    }
}

async fn handle(
    State(endpoint): State<Endpoint>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let sqs_action = headers.get("x-amz-target").and_then(|target| target.to_str().ok()?.strip_prefix("AmazonSQS."));
    let answer = endpoint.seen().answer(sqs_action, &body);
    if let Some((reply, delay)) = answer {
        drop(body);
        sleep(delay).await;
        return reply;
    }
    endpoint.seen().other_calls += 1;
    let asks_counts = sqs_action == Some("GetQueueAttributes");
    let left = endpoint.seen().stock_for(&body).filter(|_| asks_counts).map(|stock| stock.left());
    let reply = forward(method, uri, headers, body).await;
    let Some(left) = left.filter(|_| reply.status().is_success()) else { return reply };
    let mut json: Json = serde_json::from_slice(&to_bytes(reply.into_body(), usize::MAX).await.unwrap()).unwrap();
    json["Attributes"]["ApproximateNumberOfMessages"] = left.to_string().into();
    json.to_string().into_response()
}

impl Endpoint {
    /// A world whose programs call a new endpoint. With `tls`, they reach it and the broker over TLS.
    pub async fn with_world(latency: f64, tls: bool) -> (World, Self) {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        // The default backlog of 128 drops connections that open together, and each then waits a second.
        let listener = socket.listen(4096).unwrap();
        let url = format!("{}://{}", if tls { "https" } else { "http" }, listener.local_addr().unwrap());
        let endpoint = Self { url, seen: Arc::new(Mutex::new(Seen { latency: seconds(latency), ..Seen::default() })) };
        let routes = Router::new().fallback(handle).layer(DefaultBodyLimit::disable()).with_state(endpoint.clone());
        let mut world = World::new().await;
        world.env.push(("AWS_ENDPOINT_URL", endpoint.url.clone()));
        if tls {
            let amqps = world.url(world.port + 5).replace("amqp:", "amqps:");
            world.env.extend([("RABBITMQ_URL", amqps), ("SSL_CERT_FILE", certificate("ca.pem"))]);
            tokio::spawn(axum::serve(TlsListener::new(listener), routes).into_future());
        } else {
            tokio::spawn(axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), routes).into_future());
        }
        (world, endpoint)
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    pub fn count(&self) -> usize {
        self.seen().arrivals.len()
    }

    /// Waits for every message. A run that loses one is void, and ends the benchmark.
    pub async fn await_count(&self, count: usize) {
        let (mut last, mut since) = (0, Instant::now());
        while self.count() < count {
            sleep(Duration::from_millis(20)).await;
            if self.count() > last {
                (last, since) = (self.count(), Instant::now());
            }
            assert!(since.elapsed() < PATIENCE, "void: only {last} of {count} messages arrived");
        }
    }

    /// Messages a second, from the first arrival to the last. It then forgets them.
    pub fn take_rate(&self) -> f64 {
        let arrivals = std::mem::take(&mut self.seen().arrivals);
        arrivals.len() as f64 / (*arrivals.values().max().unwrap() - *arrivals.values().min().unwrap()).as_secs_f64()
    }
}
