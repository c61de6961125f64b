//! An SQS queue with a backlog, for the endpoint to serve on the way back.

use std::{collections::HashSet, time::Instant};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};

use crate::{drain::body, endpoint::mark, support::*};

pub struct Stock {
    /// How the queue's name ends.
    pub queue: &'static str,
    /// The replies to its receives, made beforehand so that serving them takes little CPU.
    replies: Vec<String>,
    count: usize,
    deleted: HashSet<usize>,
    first_receive: Option<Instant>,
    last_delete: Instant,
}

/// As hopgate would have sent it. Its number is its receipt.
fn message(number: usize) -> Json {
    let text = |value: &str| json!({"DataType": "String", "StringValue": value});
    let rest = BASE64.encode(r#"{"v":1,"exchange":"x","delivery_mode":2}"#);
    json!({
        "MessageId": number.to_string(),
        "ReceiptHandle": number.to_string(),
        "Body": String::from_utf8(body(number, 1024)).unwrap(),
        "Attributes": {"SentTimestamp": "1000", "ApproximateReceiveCount": "1", "SenderId": "bench"},
        "MessageAttributes": {
            "routing_key": text("a"),
            "message_id": text(&mark(number)),
            "hopgate_amqp": {"DataType": "Binary", "BinaryValue": rest},
        },
    })
}

impl Stock {
    /// `count` is a multiple of ten.
    pub fn new(queue: &'static str, count: usize) -> Self {
        let reply = |first| json!({"Messages": Vec::from_iter((first..first + 10).map(message))}).to_string();
        let replies = (0..count).step_by(10).rev().map(reply).collect();
        Self { queue, replies, count, deleted: HashSet::new(), first_receive: None, last_delete: Instant::now() }
    }

    /// A message is given out once, so one that is neither moved nor deleted makes the run void.
    pub fn receive(&mut self) -> Option<String> {
        self.first_receive.get_or_insert_with(Instant::now);
        self.replies.pop()
    }

    pub fn delete<'a>(&mut self, receipts: impl Iterator<Item = &'a str>) {
        self.deleted.extend(receipts.map(|receipt| receipt.parse::<usize>().unwrap()));
        self.last_delete = Instant::now();
    }

    pub fn left(&self) -> usize {
        self.count - self.deleted.len()
    }

    /// Messages a second, from the first receive to the last delete.
    pub fn rate(&self) -> f64 {
        assert_eq!(self.left(), 0, "void: messages are left in SQS");
        self.count as f64 / (self.last_delete - self.first_receive.unwrap()).as_secs_f64()
    }
}
