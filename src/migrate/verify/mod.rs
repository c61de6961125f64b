//! Rehearses the mapping on a scratch copy. The same probes go through RabbitMQ, through the bridge
//! and through the native filters, and each SQS queue must get what RabbitMQ gave its queue.

mod probes;
mod rehearsal;
mod scratch;

pub use rehearsal::{Mismatch, Outcome};
