//! A copy of the user's topology and mapping under names that nothing live uses.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    mapping::{Binding, Exchange, ExchangeKind, Layout, Paths, Producers, Queue, Side, Stage},
    plan::Applied,
    routing::Rule,
    topology::{BindingInfo, Topology, is_ours},
};

/// Bindings as source exchange and rule.
type Bound = Vec<(String, Rule)>;

pub struct RealExchange {
    pub kind: ExchangeKind,
    pub alternate: Option<String>,
    pub feeders: Bound,
}

/// The routing that the rehearsal is compared with: the broker's, and the mapping's for whatever
/// the broker does not have. Plugin exchanges are left out, since take needs no rehearsal.
#[derive(Default)]
pub struct Reference {
    pub exchanges: BTreeMap<String, RealExchange>,
    pub queues: BTreeMap<String, Bound>,
}

fn is_plugin(rule: &Rule) -> bool {
    matches!(rule, Rule::Plugin(_))
}

pub fn mapped(layout: &Layout, bindings: &[Binding]) -> Bound {
    let all = layout
        .rules(bindings)
        .into_iter()
        .flat_map(|(exchange, rules)| rules.into_iter().map(move |rule| (exchange.to_owned(), rule)));
    all.filter(|(_, rule)| !is_plugin(rule)).collect()
}

impl Reference {
    pub fn new(layout: &Layout, topology: &Topology, applied: &Applied) -> Self {
        let real = |bindings: &[BindingInfo]| -> Bound {
            let rules = bindings
                .iter()
                .filter(|binding| !is_ours(&binding.source))
                .flat_map(|binding| Some((binding.source.clone(), topology.rule(binding).ok()?)));
            rules.filter(|(_, rule)| !is_plugin(rule)).collect()
        };
        let mut reference = Self::default();
        for (name, queue) in &layout.queues {
            let bound_there = topology.queues.contains_key(name) && applied.stage(name) != Stage::Sqs;
            reference.queues.insert(
                name.clone(),
                if bound_there { real(topology.bindings_of(name)) } else { mapped(layout, &queue.bindings) },
            );
        }
        let mut todo: Vec<_> = reference
            .queues
            .values()
            .flatten()
            .map(|(source, _)| source)
            .chain(layout.exchanges.keys())
            .cloned()
            .collect();
        while let Some(name) = todo.pop() {
            let exchange = match (topology.kind(&name), layout.exchanges.get(&name)) {
                _ if reference.exchanges.contains_key(&name) => continue,
                (Some(kind), _) => RealExchange {
                    kind,
                    alternate: topology.alternate(&name).map(Into::into),
                    feeders: real(topology.feeders_of(&name)),
                },
                (None, Some(spec)) => RealExchange {
                    kind: spec.kind.clone(),
                    alternate: spec.alternate.clone(),
                    feeders: mapped(layout, &spec.bindings),
                },
                (None, None) => continue,
            };
            if !matches!(exchange.kind, ExchangeKind::Plugin(_)) {
                todo.extend(exchange.feeders.iter().map(|(source, _)| source.clone()));
                reference.exchanges.insert(name, exchange);
            }
        }
        reference
    }

    /// The exchange, and those whose messages can reach it.
    pub fn upstream<'a>(&'a self, exchange: &'a str) -> Vec<&'a str> {
        let (mut seen, mut todo) = (BTreeSet::new(), vec![exchange]);
        while let Some(at) = todo.pop() {
            if let Some(known) = self.exchanges.get(at).filter(|_| seen.insert(at)) {
                todo.extend(known.feeders.iter().map(|(source, _)| source.as_str()));
                todo.extend(
                    self.exchanges
                        .iter()
                        .filter(|(_, other)| other.alternate.as_deref() == Some(at))
                        .map(|(name, _)| name.as_str()),
                );
            }
        }
        seen.into_iter().collect()
    }
}

pub struct Scratch {
    pub id: String,
    pub layout: Layout,
}

impl Scratch {
    /// Every queue is as far along as it can go: at `sqs`, or at `100%` with a queue to take from.
    pub fn new(original: &Layout) -> Self {
        let id = format!("{:06x}", fastrand::u32(..1 << 24));
        let (prefix, tags, kms_key) =
            (format!("{}verify-{id}-", original.prefix), original.tags.clone(), original.kms_key.clone());
        let mut scratch = Self { layout: Layout { prefix, tags, kms_key, ..Layout::default() }, id };
        let paths = Paths::new(original);
        let renamed = |bindings: &[Binding]| {
            mapped(original, bindings)
                .iter()
                .map(|(source, rule)| Binding::new(&scratch.name("exchange", source), rule))
                .collect()
        };
        let plain = |name: &&String| !matches!(original.exchanges[*name].kind, ExchangeKind::Plugin(_));
        // `name` keeps the labels as they are, so that a deployed filter means the same here.
        let exchanges = original.exchanges.iter().filter(|(name, _)| plain(name)).map(|(name, exchange)| {
            let copy = Exchange {
                name: exchange.name.clone().or(Some(crate::mapping::legalise(name))),
                inbound: false,
                producers: Producers::RabbitMq,
                bindings: renamed(&exchange.bindings),
                alternate: exchange.alternate.as_ref().filter(plain).map(|name| scratch.name("exchange", name)),
                ..exchange.clone()
            };
            (scratch.name("exchange", name), copy)
        });
        let queues = original.queues.iter().map(|(name, queue)| {
            let stage =
                if queue.bindings.is_empty() || paths.take_only(queue).is_some() { Stage::FULL } else { Stage::Sqs };
            let copy = Queue {
                stage,
                name: queue.name.clone().or(Some(crate::mapping::legalise(name))),
                bindings: renamed(&queue.bindings),
                consumed: true,
                ..queue.clone()
            };
            (scratch.name("queue", name), copy)
        });
        (scratch.layout.exchanges, scratch.layout.queues) = (exchanges.collect(), queues.collect());
        scratch
    }

    /// What all of its broker objects but hopgate's own start with.
    pub fn stem(&self) -> String {
        format!("hopgate-verify.{}.", self.id)
    }

    /// `kind` is `exchange`, `queue` or `reference`.
    pub fn name(&self, kind: &str, original: &str) -> String {
        format!("{}{kind}.{}", self.stem(), crate::mapping::shorten(original, 120))
    }

    pub fn sqs_queue(&self, original: &str) -> String {
        self.layout.queue_name(&self.name("queue", original), Side::Live)
    }

    pub fn topic(&self, original: &str) -> Option<String> {
        let name = self.name("exchange", original);
        self.layout.exchanges.contains_key(&name).then(|| self.layout.topic_name(&name))
    }
}
