//! Everything in one virtual host, and what follows from its policies.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{
    objects::{BindingInfo, ConsumerInfo, ExchangeInfo, QueueInfo},
    policy::{Policies, Settings},
};
use crate::{
    mapping::ExchangeKind,
    routing::{Numbers, Rule},
};

pub const ENABLE_STATISTICS: &str =
    "set management.disable_stats and management_agent.disable_metrics_collector to false on the broker";

/// By node, its state for the virtual host. Empty for an export.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub struct Nodes(pub BTreeMap<String, String>);

impl Nodes {
    /// Adds those of these nodes that it lacks, as unreachable. If it lists none, nothing is known.
    pub fn with<'a>(mut self, nodes: impl Iterator<Item = &'a str>) -> Self {
        let is_known = !self.0.is_empty();
        nodes.filter(|_| is_known).for_each(|node| _ = self.0.entry(node.into()).or_default());
        self
    }

    pub fn is_cluster(&self) -> bool {
        self.0.len() > 1
    }

    pub fn unreachable(&self) -> Option<&str> {
        self.0.iter().find(|(_, state)| *state != "running").map(|(node, _)| node.as_str())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub vhost: String,
    pub nodes: Nodes,
    pub exchanges: BTreeMap<String, ExchangeInfo>,
    pub queues: BTreeMap<String, QueueInfo>,
    /// By destination. The default exchange's implicit bindings are left out.
    pub queue_bindings: BTreeMap<String, Vec<BindingInfo>>,
    pub exchange_bindings: BTreeMap<String, Vec<BindingInfo>>,
    pub policies: Policies,
    /// Whether the broker's statistics are switched off. No consumer is then listed, and every counter is zero.
    pub lacks_statistics: bool,
    /// By queue, how many consumers are listed, hopgate's included.
    pub listed_consumers: HashMap<String, u64>,
    /// By queue, what its consumers' connections say of themselves, in lower case. Empty unless it was asked for.
    pub clients: HashMap<String, String>,
    /// By queue, the consumers that are not hopgate's. `None` for an export.
    pub old_consumers: Option<HashMap<String, Vec<ConsumerInfo>>>,
}

impl Topology {
    /// The type of an exchange, be it declared or built in.
    pub fn kind(&self, exchange: &str) -> Option<ExchangeKind> {
        let built_in = match exchange {
            "amq.direct" => Some(ExchangeKind::Direct),
            "amq.fanout" => Some(ExchangeKind::Fanout),
            "amq.headers" | "amq.match" => Some(ExchangeKind::Headers),
            "amq.topic" | "amq.rabbitmq.trace" | "amq.rabbitmq.log" | "amq.rabbitmq.event" => Some(ExchangeKind::Topic),
            _ => None,
        };
        let declared = self.exchanges.get(exchange).map(|info| match info.kind.as_str() {
            "" => ExchangeKind::Direct,
            kind => kind.parse().unwrap_or_else(|_| ExchangeKind::Plugin(format!("x-{kind}"))),
        });
        declared.or(built_in)
    }

    pub fn bindings_of(&self, queue: &str) -> &[BindingInfo] {
        self.queue_bindings.get(queue).map_or(&[], Vec::as_slice)
    }

    pub fn feeders_of(&self, exchange: &str) -> &[BindingInfo] {
        self.exchange_bindings.get(exchange).map_or(&[], Vec::as_slice)
    }

    pub fn rule(&self, binding: &BindingInfo) -> Result<Rule, String> {
        binding.rule(
            &self.kind(&binding.source).ok_or_else(|| format!("the exchange {:?} is not declared", binding.source))?,
        )
    }

    pub fn rules_between(&self, exchange: &str, queue: &str) -> HashSet<Rule> {
        self.bindings_of(queue)
            .iter()
            .filter(|binding| binding.source == exchange)
            .flat_map(|binding| self.rule(binding))
            .collect()
    }

    pub fn old_consumers_of(&self, queue: &str) -> &[ConsumerInfo] {
        self.old_consumers.as_ref().and_then(|all| all.get(queue)).map_or(&[], Vec::as_slice)
    }

    /// The consumers that are not hopgate's. All that poll count as one.
    pub fn old_consumer_count(&self, queue: &str) -> usize {
        self.old_consumers_of(queue).len() + usize::from(self.queues.get(queue).is_some_and(QueueInfo::is_polled))
    }

    pub fn numbers(&self) -> Numbers {
        if self.policies.version.is_some_and(|version| version < (3, 13)) { Numbers::Loose } else { Numbers::Strict }
    }

    /// The queue need not exist yet.
    pub fn settings<'a>(&'a self, queue: &'a QueueInfo) -> Settings<'a> {
        self.policies.settings(queue)
    }

    /// The exchange's alternate exchange. Its argument beats a policy.
    pub fn alternate(&self, exchange: &str) -> Option<&str> {
        let argument = self.exchanges.get(exchange).and_then(|info| info.arguments.get("alternate-exchange"));
        let policy = || self.policies.of_exchange(exchange)?.definition.get("alternate-exchange");
        argument.or_else(policy)?.as_str().filter(|name| *name != exchange && self.kind(name).is_some())
    }
}
