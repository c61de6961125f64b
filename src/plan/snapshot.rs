//! One revision of the applied state, and the marks that gateways leave beside it without the lock.

use std::collections::BTreeSet;

use serde_json::json;

use super::{resources::Ends, state::Applied};

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// Zero before anything was applied.
    pub revision: u64,
    /// Of the stored form of `applied`.
    pub hash: String,
    pub applied: Applied,
    pub marks: BTreeSet<Mark>,
}

/// Messages of an ordinary kind that a tap could not serve as the queue itself does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Traffic {
    /// Sent by `BCC` or through a binding that the mapping lacks, or by name to an ordered queue.
    Unexplained,
    /// Ordered, and with a priority, which a quorum queue would put before the order.
    Prioritised,
}

impl Traffic {
    pub const ALL: [Self; 2] = [Self::Unexplained, Self::Prioritised];

    pub fn description(self) -> &'static str {
        match self {
            Self::Unexplained => {
                "it got messages that a tap would miss, such as by BCC, or that were sent by name although it is ordered"
            }
            Self::Prioritised => "it is ordered and got messages with a priority, by which a tap reorders its backlog",
        }
    }
}

/// A fact that a gateway has seen, as the routing key that stores it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(pub String);

impl Mark {
    fn new(kind: &str, about: serde_json::Value) -> Self {
        Self(format!("{kind}.{}", crate::hex_digest(about.to_string())))
    }

    /// It covers the queue's bindings, so that it lapses when they are corrected.
    pub fn traffic(traffic: Traffic, applied: &Applied, queue: &str) -> Self {
        let kind = if traffic == Traffic::Unexplained { "unexplained" } else { "prioritised" };
        Self::new(kind, json!([queue, applied.layout.queues.get(queue).map(|queue| &queue.bindings)]))
    }

    /// SNS could not deliver along this subscription, and nobody has seen that it can again.
    pub fn blocked(ends: &Ends) -> Self {
        Self::new("blocked", json!(ends))
    }

    /// A blocked subscription was first seen repaired at this time.
    pub fn repaired(ends: &Ends, time: u64) -> Self {
        Self(format!("{}.{time}", Self::new("repaired", json!(ends)).0))
    }
}

impl Snapshot {
    /// The kinds of traffic that the queue is marked with.
    pub fn traffic(&self, queue: &str) -> impl Iterator<Item = Traffic> {
        let is_marked = move |traffic: &Traffic| {
            !self.marks.is_empty() && self.marks.contains(&Mark::traffic(*traffic, &self.applied, queue))
        };
        Traffic::ALL.into_iter().filter(is_marked)
    }

    /// The subscription's `repaired` marks, each with its time.
    pub fn repairs_seen(&self, ends: &Ends) -> Vec<(Mark, u64)> {
        let start = Mark::new("repaired", json!(ends)).0 + ".";
        self.marks.iter().filter_map(|mark| Some((mark.clone(), mark.0.strip_prefix(&start)?.parse().ok()?))).collect()
    }
}
