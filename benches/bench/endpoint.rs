//! A light stand-in for SNS and SQS. It answers sends after a delay, notes when each message's mark
//! first arrived, and leaves every other call to LocalStack.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use memchr::memmem;

use crate::support::proxy::forward;

const MARK: &str = "MRK";
const DIGITS: usize = 8;

/// The same in JSON and in a form, so that no request has to be decoded.
pub fn mark(number: usize) -> String {
    format!("{MARK}{number:0DIGITS$}")
}

#[derive(Default)]
pub struct Seen {
    pub arrivals: HashMap<usize, Instant>,
    pub calls: usize,
    pub down: bool,
    pub latency: Duration,
}

pub struct Endpoint {
    pub url: String,
    pub seen: Arc<Mutex<Seen>>,
}

fn values<'a>(body: &'a [u8], before: &'a str, end: u8) -> impl Iterator<Item = &'a str> {
    memmem::find_iter(body, before)
        .flat_map(move |at| str::from_utf8(body[at + before.len()..].split(move |byte| *byte == end).next()?).ok())
}

async fn handle(
    State(seen): State<Arc<Mutex<Seen>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let reply = if headers.get("x-amz-target").is_some_and(|target| target == "AmazonSQS.SendMessageBatch") {
        let entries: Vec<_> = values(&body, r#"{"Id":""#, b'"')
            .map(|id| format!(r#"{{"Id":"{id}","MessageId":"m","MD5OfMessageBody":"m"}}"#))
            .collect();
        format!(r#"{{"Successful":[{}],"Failed":[]}}"#, entries.join(","))
    } else if body.starts_with(b"Action=PublishBatch") {
        let entries: String = values(&body, ".Id=", b'&')
            .map(|id| format!("<member><Id>{id}</Id><MessageId>m</MessageId></member>"))
            .collect();
        format!(
            "<PublishBatchResponse><PublishBatchResult><Successful>{entries}</Successful></PublishBatchResult></PublishBatchResponse>"
        )
    } else if body.starts_with(b"Action=Publish&") {
        "<PublishResponse><PublishResult><MessageId>m</MessageId></PublishResult></PublishResponse>".into()
    } else {
        return forward(method, uri, headers, body).await;
    };
    let latency = {
        let (mut seen, now) = (seen.lock().unwrap(), Instant::now());
        if seen.down {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        seen.calls += 1;
        for at in memmem::find_iter(&body, MARK) {
            let digits = body
                .get(at + MARK.len()..at + MARK.len() + DIGITS)
                .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
            digits.map(|number| seen.arrivals.entry(number).or_insert(now));
        }
        seen.latency
    };
    drop(body);
    tokio::time::sleep(latency).await;
    reply.into_response()
}

impl Endpoint {
    pub async fn start(latency: Duration) -> Self {
        let seen = Arc::new(Mutex::new(Seen { latency, ..Seen::default() }));
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        // The default backlog of 128 drops connections that open together, and each then waits a second.
        let listener = socket.listen(4096).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new().fallback(handle).layer(DefaultBodyLimit::disable()).with_state(seen.clone());
        tokio::spawn(axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), routes).into_future());
        Self { url, seen }
    }

    pub fn count(&self) -> usize {
        self.seen.lock().unwrap().arrivals.len()
    }

    /// Waits for every message. A run that loses one is void, and ends the benchmark.
    pub async fn await_count(&self, count: usize) {
        let (mut last, mut since) = (0, Instant::now());
        while self.count() < count {
            tokio::time::sleep(Duration::from_millis(20)).await;
            if self.count() > last {
                (last, since) = (self.count(), Instant::now());
            }
            assert!(since.elapsed() < crate::support::PATIENCE, "void: only {last} of {count} messages arrived");
        }
    }
}
