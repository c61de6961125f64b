//! SQS has no expiry for one message, so the time at which an `expiration` runs out travels with it.

use crate::{
    attribute,
    message::{Field, Message, Property, Value},
};

/// In milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Deadline(pub u64);

impl Deadline {
    /// Of a message whose `expiration` counts from `now`. The time that it has waited in RabbitMQ is
    /// unknown, so this is never too early.
    pub fn of(message: &Message, now: impl FnOnce() -> u64) -> Option<Self> {
        let millis: u64 = message.text(Property::Expiration)?.parse().ok()?;
        let deadline = Self(now().saturating_add(millis));
        // That tells our attribute from a header of the same name.
        let is_as_header = message.header(attribute::EXPIRES_AT) == Some(&Value::text(&deadline.text()));
        Some(Self(deadline.0 + u64::from(is_as_header)))
    }

    /// As RFC 3339.
    pub fn text(self) -> String {
        let time = i64::try_from(self.0).ok().and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok());
        format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
    }

    /// Sets the message's `expiration` to what is left, and says whether that is nothing.
    pub fn shorten(self, message: &mut Message, now: u64) -> bool {
        message.set(Property::Expiration, Field::Text(self.0.saturating_sub(now).to_string().into()));
        self.0 <= now
    }
}
