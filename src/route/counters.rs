//! What a route counts. These are handles on shared numbers, so counting takes no lookup.

use prometheus_client::metrics::counter::Counter;

use crate::request::FailureKind;

#[derive(Default)]
pub struct Counters {
    pub forwarded: Counter,
    pub deduplicated: Counter,
    pub retried: Counter,
    pub parked: Counter,
    pub unsendable: Counter,
    /// Brought to the old queue, after its handover, by a binding that was declared again.
    pub rebound: Counter,
    pub unexplained: Counter,
    pub prioritised: Counter,
    pub reply_to: Counter,
    /// What each of the route's members was sent.
    pub by_member: Vec<Counter>,
    /// Those of its messages whose sender waits for a reply.
    pub requests_by_member: Vec<Counter>,
    /// In the order of `FailureKind::ALL`.
    pub failures: [Counter; FailureKind::ALL.len()],
}
