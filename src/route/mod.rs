//! One route, from a queue in RabbitMQ to a topic or queue in AWS, as a state machine with no I/O.
//! Start with `machine.rs`.

mod conditions;
mod counters;
mod dedup;
mod job;
mod machine;
mod outlet;
mod path;
mod pipeline;
mod protocol;
mod spec;

pub use conditions::{Conditions, Turn, routes};
pub use counters::Counters;
pub use dedup::Deduplicator;
pub use job::{Outgoing, Parking};
pub use machine::Machine;
pub use outlet::Request;
pub use protocol::{Action, Activity, BLOCKED_BY_ALARM, Event, Health, Opened, Opening, Shared};
pub use spec::{Role, Route};
