//! An AMQP message as the body and attributes of an SNS or SQS message, and back.

mod claim;
mod codec;
mod data;
mod deadline;
mod identity;
mod key;
mod parked;
mod rest;
pub mod returned;

pub use claim::{Claim, Room, Upload};
pub use codec::{Envelope, FREE_ATTRIBUTES, array};
pub use data::Data;
pub use deadline::Deadline;
pub use identity::{Identity, digest};
pub use key::{Key, OrderBy};
pub use parked::Parked;
pub use rest::Rest;

#[cfg(test)]
pub(crate) mod tests;
