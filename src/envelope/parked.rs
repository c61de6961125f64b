//! The form of a parked message. The original's properties are wrapped, so that the broker does
//! not act on its `expiration`, `CC` or `user_id` a second time.

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::message::{Field, Message, Property, Raw, Value, Width};

const FORMAT: u32 = 1;
const REASON: &str = "hopgate_reason";
const RECORD: &str = "hopgate_parked";
const RECORD_LENGTH: &str = "hopgate_parked_length";
/// Keeps the headers within the smallest frame size that a broker may set, 4 KiB.
const MAX_RECORD_HEADER: usize = 3000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parked {
    pub reason: String,
    /// The queue or tap that it was read from.
    pub source: String,
    /// The queues that did not get it, where they are known.
    pub to: Vec<String>,
    pub original: Raw,
}

#[derive(Serialize, Deserialize)]
struct Record {
    v: u32,
    reason: String,
    source: String,
    to: Vec<String>,
    head: String,
}

impl Parked {
    /// The message for the parking queue. The record goes in a header where it fits, so that a body
    /// at the broker's size limit can still be parked, and otherwise in front of the body.
    pub fn wrap(self) -> Message {
        let mut message = Message { body: self.original.body, ..Message::default() };
        message.set(Property::DeliveryMode, Field::Number(2));
        message.add_header(REASON.into(), Value::text(&self.reason[..self.reason.floor_char_boundary(500)]));
        let head = BASE64.encode(&self.original.head);
        let record = Record { v: FORMAT, reason: self.reason, source: self.source, to: self.to, head };
        let record = serde_json::to_vec(&record).expect("a record is plain data");
        if record.len() <= MAX_RECORD_HEADER {
            message.add_header(RECORD.into(), Value::Text(record.into()));
        } else {
            message.add_header(RECORD_LENGTH.into(), Value::Int(Width::I64, record.len() as i64));
            message.body = [&record[..], &message.body].concat().into();
        }
        message
    }

    /// Reads what `wrap` made.
    pub fn unwrap(message: &Message) -> anyhow::Result<Self> {
        let mut body = message.body.clone();
        let record = match (message.header(RECORD), message.header(RECORD_LENGTH)) {
            (Some(Value::Text(record)), _) => record.clone(),
            (_, Some(Value::Int(_, length))) if (0..=body.len() as i64).contains(length) => {
                body.split_to(*length as usize)
            }
            _ => Bytes::new(),
        };
        let Record { v, reason, source, to, head } =
            serde_json::from_slice(&record).context("it has no parking record")?;
        ensure!(v == FORMAT, "it was parked by a later hopgate");
        Ok(Self { reason, source, to, original: Raw { head: BASE64.decode(head)?.into(), body } })
    }
}
