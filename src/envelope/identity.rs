//! What makes two deliveries the same message.

use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};

use super::key::Key;
use crate::message::{Message, Property};

/// A digest of a message's id and content. It is cryptographic, because a collision loses a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity(u128);

/// Digests the bytes that `Hash` produces, which delimit every field.
struct Digester(Sha256);

impl Hasher for Digester {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("only the digest is used")
    }
}

/// SHA-256, because processors speed it up even for inputs as short as a message.
pub fn digest(parts: impl Hash, body: &[u8]) -> u128 {
    let mut digester = Digester(Sha256::new());
    parts.hash(&mut digester);
    u128::from_le_bytes(*digester.0.chain_update(body).finalize().first_chunk().expect("a digest has 32 bytes"))
}

impl Identity {
    /// Covers everything about the message. `None` if it has no id, since it is then never merged.
    pub fn whole(message: &Message) -> Option<Self> {
        let Message { exchange, routing_key, properties, headers, body } = message;
        let has_id = !Key::Property(Property::MessageId).of(message).is_empty();
        has_id.then(|| Self(digest((exchange, routing_key, properties, headers), body)))
    }

    /// By an idempotency key, and `None` for a message that lacks it. Without `content`, the key
    /// alone counts, but still not across routing keys or rounds of a dead-letter loop.
    pub fn of(message: &Message, key: &Key, content: bool) -> Option<Self> {
        let id = Some(key.of(message)).filter(|id| !id.is_empty())?;
        let sent = (id, &message.exchange, &message.routing_key);
        // These say what a message is. A producer's retry may well change the timestamp.
        let meaning =
            [Property::Type, Property::CorrelationId, Property::ReplyTo].map(|property| message.property(property));
        Some(Self(match content {
            true => digest((sent, meaning, &message.headers), &message.body),
            false => digest((sent, message.header("x-death")), &[]),
        }))
    }

    /// Stands in for an id, so that AWS merges retries of one request and nothing else.
    pub fn unique() -> Self {
        Self(fastrand::u128(..))
    }

    /// An id for this message on its way to these destinations, so that a mirror copy cannot
    /// cancel the live message.
    pub fn delivery_id(self, destinations: impl Hash) -> String {
        format!("{:032x}", digest((self, destinations), &[]))
    }
}
