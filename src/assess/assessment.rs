//! The assessment of a whole virtual host.

use fancy_regex::Regex;
use serde::Serialize;

use super::{
    cost::{self, Cost, Traffic},
    fit::{Fit, QueueAssessment},
    import, queue,
};
use crate::{
    mapping::{Layout, Paths, Side},
    plan::{Finding, quota_warnings},
    problem::Problem,
    topology::{Topology, is_ours},
};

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
    pub fn new(topology: &Topology, only: Option<&Regex>, prefix: &str, traffic: &Traffic) -> Result<Self, Problem> {
        let chosen = |name: &str| !is_ours(name) && only.is_none_or(|only| only.is_match(name).unwrap_or(false));
        let queues: Vec<_> = topology.queues.values().filter(|queue| chosen(&queue.name)).collect();
        let (layout, mut warnings) = import::layout(topology, &queues, only.is_none(), prefix);
        if let Some((_, problem)) = Paths::too_tangled(&layout) {
            return Err(Problem::new(problem.cause, "import only some of the queues, with --queues"));
        }
        let (paths, judge) = (Paths::new(&layout), queue::Judge::new(topology));
        let assessed = queues.iter().map(|queue| {
            let reasons = judge.reasons(queue, &paths);
            let verdict = reasons.iter().map(|reason| reason.verdict).max().unwrap_or(Fit::Moves);
            let sqs_queue = layout.queues.contains_key(&queue.name).then(|| layout.queue_name(&queue.name, Side::Live));
            QueueAssessment { name: queue.name.clone(), verdict, sqs_queue, reasons }
        });
        let queues: Vec<_> = assessed.collect();
        warnings.extend(queue::frameworks(topology));
        warnings.extend(quota_warnings(&layout));
        let cost = cost::estimate(&layout, &queues, topology, traffic, &mut warnings);
        Ok(Self { vhost: topology.vhost.clone(), queues, warnings, cost, layout })
    }
}
