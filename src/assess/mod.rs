//! From a broker's topology to a mapping, and to what the move means for each queue.

mod cost;
mod import;
mod queue;
mod yaml;

use fancy_regex::Regex;
use serde::Serialize;

use crate::{
    mapping::{Layout, Paths, Side},
    plan::{Finding, quota_warnings},
    topology::{Topology, is_ours},
};

pub use cost::{Cost, Prices, Traffic};
pub use yaml::mapping_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Moves,
    MovesWithChange,
    Stays,
}

impl Verdict {
    pub fn words(self) -> &'static str {
        match self {
            Self::Moves => "moves as it is",
            Self::MovesWithChange => "moves with a change",
            Self::Stays => "stays",
        }
    }
}

/// One way in which a queue differs on SQS.
#[derive(Debug, PartialEq, Serialize)]
pub struct Reason {
    #[serde(skip)]
    pub verdict: Verdict,
    pub reason: String,
    pub on_sqs: String,
}

#[derive(Debug, Serialize)]
pub struct QueueAssessment {
    pub name: String,
    pub verdict: Verdict,
    /// `None` for a queue that is left out of the mapping.
    pub sqs_queue: Option<String>,
    pub reasons: Vec<Reason>,
}

#[derive(Debug, Serialize)]
pub struct Assessment {
    pub vhost: String,
    pub queues: Vec<QueueAssessment>,
    /// Faults of the topology, frameworks, and quotas.
    pub warnings: Vec<Finding>,
    pub cost: Option<Cost>,
    #[serde(skip)]
    pub layout: Layout,
}

impl Assessment {
    /// Covers the queues that `only` matches, or all of them.
    pub fn new(topology: &Topology, only: Option<&Regex>, prefix: &str, traffic: &Traffic) -> Self {
        let chosen = |name: &str| !is_ours(name) && only.is_none_or(|only| only.is_match(name).unwrap_or(false));
        let queues: Vec<_> = topology.queues.values().filter(|queue| chosen(&queue.name)).collect();
        let (layout, mut warnings) = import::layout(topology, &queues, only.is_none(), prefix);
        let (paths, judge) = (Paths::new(&layout), queue::Judge::new(topology));
        let assessed = queues.iter().map(|queue| {
            let reasons = judge.reasons(queue, &paths);
            let verdict = reasons.iter().map(|reason| reason.verdict).max().unwrap_or(Verdict::Moves);
            let sqs_queue = layout.queues.contains_key(&queue.name).then(|| layout.queue_name(&queue.name, Side::Live));
            QueueAssessment { name: queue.name.clone(), verdict, sqs_queue, reasons }
        });
        let queues: Vec<_> = assessed.collect();
        warnings.extend(queue::frameworks(topology));
        warnings.extend(quota_warnings(&layout));
        let cost = cost::estimate(&layout, &queues, topology, traffic, &mut warnings);
        Self { vhost: topology.vhost.clone(), queues, warnings, cost, layout }
    }
}

#[cfg(test)]
mod tests;
