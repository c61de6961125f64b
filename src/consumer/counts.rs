//! SQS's approximate counts.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Depth {
    pub visible: u64,
    /// Received by a consumer and not yet deleted, or delayed.
    pub held: u64,
    pub delayed: u64,
}

impl Depth {
    /// From a queue's attributes.
    pub fn of(attributes: &HashMap<String, String>) -> Self {
        let count = |end: &str| {
            let count = attributes.get(&format!("ApproximateNumberOfMessages{end}"));
            count.and_then(|count| count.parse().ok()).unwrap_or(0)
        };
        Self { visible: count(""), held: count("NotVisible") + count("Delayed"), delayed: count("Delayed") }
    }

    pub fn total(self) -> u64 {
        self.visible + self.held
    }

    pub fn in_flight(self) -> u64 {
        self.held.saturating_sub(self.delayed)
    }
}

/// Of a queue and of its dead-letter queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub depth: Depth,
    pub dead_letters: u64,
}
