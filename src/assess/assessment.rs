//! The assessment of a whole virtual host.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use serde::Serialize;

use super::{
    cost::{self, Cost, Traffic},
    fit::{Fit, QueueAssessment},
    import, queue,
};
use crate::{
    format::Recognition,
    mapping::{Layout, Paths, Side},
    plan::{Finding, quota_warnings},
    problem::Problem,
    topology::{QueueInfo, Topology, is_ours},
};

#[derive(Debug, Serialize)]
pub struct Assessment {
    pub vhost: String,
    pub queues: Vec<QueueAssessment>,
    pub workers: Vec<Workers>,
    /// Faults of the topology, replies, and quotas.
    pub warnings: Vec<Finding>,
    pub cost: Option<Cost>,
    #[serde(skip)]
    pub layout: Layout,
}

/// How to point one framework's workers at SQS.
#[derive(Debug, Serialize)]
pub struct Workers {
    pub framework: &'static str,
    pub queues: Vec<String>,
    /// For the first of them.
    pub configuration: String,
    pub delayed_work: &'static str,
}

fn workers(layout: &Layout, topology: &Topology) -> Vec<Workers> {
    let mut all = BTreeMap::new();
    for name in layout.queues.keys() {
        if let Some((framework, Recognition::Surely)) = topology.framework(&topology.queues[name]) {
            let workers = all.entry(framework.key).or_insert_with(|| Workers {
                framework: framework.title,
                queues: Vec::new(),
                configuration: (framework.worker)(&layout.prefix, &layout.queue_name(name, Side::Live)),
                delayed_work: framework.delayed_work,
            });
            workers.queues.push(name.clone());
        }
    }
    all.into_values().collect()
}

/// A client that waits for replies usually has a temporary queue that no exchange feeds.
fn replies(topology: &Topology) -> Option<Finding> {
    let is_unbound =
        |queue: &&QueueInfo| topology.bindings_of(&queue.name).is_empty() && !topology.is_incidental(&queue.name);
    let queue = topology.queues.values().filter(is_unbound).find(|queue| queue.is_temporary() || queue.auto_delete)?;
    let remedy =
        "a consumer on SQS must still publish those replies to RabbitMQ; `status` names the queues that get requests";
    Some(Finding::new(&queue.name, "this looks like a queue in which a client waits for replies", remedy))
}

impl Assessment {
    /// Covers the queues that `only` matches, or all of them.
    pub fn new(topology: &Topology, only: Option<&Regex>, prefix: &str, traffic: &Traffic) -> Result<Self, Problem> {
        let chosen = |name: &str| !is_ours(name) && only.is_none_or(|only| only.is_match(name).unwrap_or(false));
        let queues: Vec<_> = topology.queues.values().filter(|queue| chosen(&queue.name)).collect();
        let judge = queue::Judge::new(topology);
        let (layout, mut warnings) =
            import::layout(topology, &queues, only.is_none(), prefix, |name| judge.retry_delay(name));
        if let Some((_, problem)) = Paths::too_tangled(&layout) {
            return Err(Problem::new(problem.cause, "import only some of the queues, with --queues"));
        }
        let paths = Paths::new(&layout);
        let assessed = queues.iter().map(|queue| {
            let reasons = judge.reasons(queue, &paths);
            let verdict = reasons.iter().map(|reason| reason.verdict).max().unwrap_or(Fit::Moves);
            let sqs_queue = layout.queues.contains_key(&queue.name).then(|| layout.queue_name(&queue.name, Side::Live));
            QueueAssessment { name: queue.name.clone(), verdict, sqs_queue, reasons }
        });
        let queues: Vec<_> = assessed.collect();
        warnings.extend(replies(topology));
        warnings.extend(quota_warnings(&layout));
        let cost = cost::estimate(&layout, &queues, topology, traffic, &mut warnings);
        Ok(Self { vhost: topology.vhost.clone(), queues, workers: workers(&layout, topology), warnings, cost, layout })
    }
}
