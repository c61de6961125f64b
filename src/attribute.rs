//! The attribute names that hopgate gives a meaning to.

use crate::{contract, message::Property};

/// The queues that a bridged message is for.
pub const TO: &str = "hopgate_to";
/// How the body was changed to suit SQS.
pub const ENCODING: &str = "hopgate_encoding";
/// Everything about the original that no other attribute carries.
pub const AMQP: &str = "hopgate_amqp";
/// When a message that was published with an `expiration` runs out.
pub const EXPIRES_AT: &str = "expires_at";
pub const ROUTING_KEY: &str = "routing_key";
/// `N.KEY.N`, where the key has N words. Native producers set it.
pub const ROUTING_PATH: &str = "routing_path";
/// Followed by K: the routing path without the key's first K words.
pub const ROUTING_TAIL: &str = "routing_tail_";
/// Followed by a header's name: its type and value, where the value alone would be ambiguous.
pub const TYPED: &str = "hopgate_typed_";
/// Tells Amazon's extended clients that the body is in S3, and how long it is.
pub const CLAIM_SIZE: &str = "ExtendedPayloadSize";

/// Whether a header of this name can travel as an attribute of the same name.
pub fn suits_header(name: &str) -> bool {
    const TAKEN: [&str; 4] = [ROUTING_KEY, ROUTING_PATH, CLAIM_SIZE, "SQSLargePayloadSize"];
    contract::is_attribute_name(name)
        && !name.starts_with("hopgate_")
        && !name.starts_with(ROUTING_TAIL)
        && !TAKEN.contains(&name)
        && Property::named(name).is_none()
}
