//! The lists that make up a definitions export. The management API serves the same lists.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{
    objects::{BindingInfo, ConsumerInfo, ExchangeInfo, QueueInfo, is_ours},
    policy::{Policies, Policy, Ranking},
    vhost::Topology,
};

pub const MAX_EXPORT_BYTES: usize = 256 * 1024 * 1024;

#[derive(Debug, Default, Deserialize)]
pub struct Definitions {
    pub rabbitmq_version: Option<String>,
    pub rabbit_version: Option<String>,
    /// Names the virtual host of a single-vhost export from 4.1 on.
    pub original_vhost_name: Option<String>,
    pub vhosts: Option<Vec<VhostInfo>>,
    pub exchanges: Option<Vec<ExchangeInfo>>,
    pub queues: Option<Vec<QueueInfo>>,
    pub bindings: Option<Vec<BindingInfo>>,
    pub policies: Option<Vec<Policy>>,
    pub operator_policies: Option<Vec<Policy>>,
    /// Where an export keeps its operator policies.
    pub parameters: Option<serde_json::Value>,
    #[serde(skip)]
    pub consumers: Option<Vec<ConsumerInfo>>,
}

#[derive(Debug, Deserialize)]
pub struct VhostInfo {
    pub name: String,
    pub default_queue_type: Option<String>,
    #[serde(default)]
    pub metadata: serde_json::Value,
}

impl Definitions {
    /// The virtual hosts that the export names.
    pub fn vhost_names(&self) -> BTreeSet<&str> {
        let queues = self.queues.iter().flatten().map(|queue| &queue.vhost);
        let exchanges = self.exchanges.iter().flatten().map(|exchange| &exchange.vhost);
        let used = queues.chain(exchanges).chain(self.bindings.iter().flatten().map(|binding| &binding.vhost));
        let listed = self.vhosts.iter().flatten().map(|vhost| &vhost.name);
        used.chain([&self.original_vhost_name]).flatten().chain(listed).map(String::as_str).collect()
    }

    /// One virtual host. What names no virtual host belongs to whichever is asked for.
    pub fn topology(self, vhost: &str) -> Topology {
        let here = |named: &Option<String>| named.as_deref().is_none_or(|name| name == vhost);
        let version = self.rabbitmq_version.or(self.rabbit_version).and_then(|version| {
            let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
            Some((numbers.next()??, numbers.next()??))
        });
        let listed = self.vhosts.iter().flatten().find(|info| info.name == vhost);
        let default_type =
            listed.and_then(|info| info.default_queue_type.as_deref().or(info.metadata["default_queue_type"].as_str()));
        let parameters = self.parameters.iter().filter_map(|all| all.as_array()).flatten();
        let exported = parameters.filter(|item| {
            item["component"] == "operator_policy" && item["vhost"].as_str().is_none_or(|name| name == vhost)
        });
        let operator = self
            .operator_policies
            .into_iter()
            .flatten()
            .chain(exported.flat_map(|item| Policy::deserialize(&item["value"])));

        let mut topology = Topology {
            vhost: vhost.into(),
            policies: Policies {
                vhost: vhost.into(),
                version,
                regular: Ranking::new(self.policies.into_iter().flatten().filter(|policy| here(&policy.vhost))),
                operator: Ranking::new(operator.filter(|policy| here(&policy.vhost))),
            },
            old_consumers: self.consumers.as_ref().map(|_| Default::default()),
            ..Topology::default()
        };
        for exchange in
            self.exchanges.into_iter().flatten().filter(|exchange| here(&exchange.vhost) && !exchange.name.is_empty())
        {
            topology.exchanges.insert(exchange.name.clone(), exchange);
        }
        for mut queue in self.queues.into_iter().flatten().filter(|queue| here(&queue.vhost)) {
            if queue.kind.is_none() && !queue.arguments.contains_key("x-queue-type") && !queue.auto_delete {
                queue.kind = default_type.filter(|kind| *kind != "undefined").map(Into::into);
            }
            topology.queues.insert(queue.name.clone(), queue);
        }
        for binding in
            self.bindings.into_iter().flatten().filter(|binding| here(&binding.vhost) && !binding.source.is_empty())
        {
            let by_destination: &mut BTreeMap<_, Vec<_>> =
                if binding.to_exchange() { &mut topology.exchange_bindings } else { &mut topology.queue_bindings };
            by_destination.entry(binding.destination.clone()).or_default().push(binding);
        }
        for consumer in self.consumers.into_iter().flatten() {
            *topology.listed_consumers.entry(consumer.queue.name.clone()).or_default() += 1;
            if !is_ours(&consumer.consumer_tag) {
                topology
                    .old_consumers
                    .get_or_insert_default()
                    .entry(consumer.queue.name.clone())
                    .or_default()
                    .push(consumer);
            }
        }
        topology
    }
}
