//! What has been applied. It is stored in the broker, and gateways follow it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::{
    journal::{History, Hold, Promotion},
    names::Names,
    op::{Bind, End},
    resources::{Account, Ends},
    sightings::Sightings,
    switch::{Switch, SwitchStep},
};
use crate::{
    envelope::OrderBy,
    format::Format,
    mapping::{Layout, MirrorBound, Side, Stage},
    routing::{Numbers, Rule},
    topology::{BindingInfo, ExchangeInfo, QueueInfo, Topology},
};

/// The version of the stored form.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    pub account: Account,
    pub numbers: Numbers,
    pub layout: Layout,
    /// Kept when a queue leaves the layout, so that its count of rollbacks never restarts.
    pub queues: BTreeMap<String, QueueRecord>,
    /// The subscriptions that are ours, and since when bridged messages could pass each.
    pub subscribed: Times,
    /// When a subscription's filter was last changed, in whatever way.
    #[serde(skip_serializing_if = "Times::is_empty")]
    pub refiltered: Times,
    #[serde(skip_serializing_if = "Forgettable::is_empty")]
    pub forgettable: Forgettable,
    /// Oldest first.
    pub taps: Vec<Tap>,
    /// The switches under way.
    pub switches: Vec<Switch>,
    pub last_id: u32,
    /// By exchange, the bound queues that the mapping left out when it was last applied.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unmapped: BTreeMap<String, BTreeSet<String>>,
    /// What `finish` last saw of the producers.
    #[serde(skip_serializing_if = "Sightings::is_empty")]
    pub sightings: Sightings,
    #[serde(skip_serializing_if = "History::is_empty")]
    pub history: History,
}

/// Seconds since 1970, by topic and SQS queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times(BTreeMap<String, BTreeMap<String, u64>>);

impl Times {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, (topic, queue): &Ends) -> Option<u64> {
        self.0.get(topic)?.get(queue).copied()
    }

    pub fn set(&mut self, (topic, queue): &Ends, time: u64) {
        self.0.entry(topic.clone()).or_default().insert(queue.clone(), time);
    }

    pub fn ends(&self) -> impl Iterator<Item = Ends> {
        self.0.iter().flat_map(|(topic, queues)| queues.keys().map(move |queue| (topic.clone(), queue.clone())))
    }

    /// Takes the other's time wherever both have one and that is later.
    pub fn catch_up(&mut self, other: &Self) {
        for ends in other.ends() {
            self.get(&ends).zip(other.get(&ends)).inspect(|(own, others)| self.set(&ends, *own.max(others)));
        }
    }

    fn retain(&mut self, keep: impl Fn(&Ends) -> bool) {
        self.0.iter_mut().for_each(|(topic, queues)| queues.retain(|queue, _| keep(&(topic.clone(), queue.clone()))));
        self.0.retain(|_, queues| !queues.is_empty());
    }
}

/// The mapped objects that the broker forgets by itself, as they were declared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Forgettable {
    pub exchanges: BTreeMap<String, ExchangeInfo>,
    pub queues: BTreeMap<String, QueueInfo>,
}

impl Forgettable {
    fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty()
    }

    /// As the broker has them now. What it does not have keeps its record.
    pub fn updated(&self, layout: &Layout, topology: &Topology) -> Self {
        let exchanges = layout.exchanges.keys().filter_map(|name| match topology.exchanges.get(name) {
            Some(real) => (!real.durable || real.auto_delete).then(|| ExchangeInfo {
                vhost: None,
                message_stats: Default::default(),
                ..real.clone()
            }),
            None => self.exchanges.get(name).cloned(),
        });
        let taken = layout.queues.iter().filter(|(_, queue)| queue.stage >= Stage::FULL);
        let queues = taken.filter_map(|(name, _)| match topology.queues.get(name) {
            Some(real) => {
                (!real.durable || topology.settings(real).number("expires").is_some()).then(|| real.as_declared())
            }
            None => self.queues.get(name).cloned(),
        });
        Self {
            exchanges: exchanges.map(|exchange| (exchange.name.clone(), exchange)).collect(),
            queues: queues.map(|queue| (queue.name.clone(), queue)).collect(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueRecord {
    pub rollbacks: u32,
    /// Whether RabbitMQ had a queue of this name at the last change.
    pub on_broker: bool,
    /// At `sqs`: the old queue has nothing left that its tap must wait for.
    pub drained: bool,
    /// The last id that was in use when it left `sqs`. Live taps up to that one may have served it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tapped_until: Option<u32>,
    /// Its bindings as the broker had them. At `100%`, only those with arguments.
    #[serde(rename = "unbound", skip_serializing_if = "Vec::is_empty")]
    pub original_bindings: Vec<BindingInfo>,
    /// When its stage last changed, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_at: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub promotion: Option<Promotion>,
}

impl QueueRecord {
    /// The queue's bindings for these rules, with the arguments that they once had.
    pub fn restoring<'a>(
        &self,
        queue: &str,
        exchange: &str,
        layout: &Layout,
        rules: impl IntoIterator<Item = &'a Rule>,
    ) -> End {
        let kind = &layout.exchanges[exchange].kind;
        let originals = self.original_bindings.iter().filter(|binding| binding.source == exchange);
        let originals: HashMap<_, _> =
            originals.filter_map(|binding| Some((binding.rule(kind).ok()?, binding))).collect();
        let restore =
            |rule| originals.get(rule).map_or_else(|| Bind::of(rule), |binding| Bind::restoring(binding, rule));
        End { queue: queue.into(), binds: rules.into_iter().map(restore).collect() }
    }
}

/// Where a queue is: its stage, and how far the move to that stage has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// At `rabbitmq` or `mirror`. hopgate does not read it.
    Untouched,
    /// hopgate takes this per cent of its flow.
    Shared(u8),
    /// hopgate takes everything.
    Taken,
    /// On the way to `sqs`. Its traffic still goes to the old queue.
    HandingOver,
    /// Its traffic goes to the tap, which waits while an ordered backlog leaves the old queue.
    Draining,
    /// The tap serves it. Whatever still reaches an old queue is taken.
    HandedOver,
    /// On the way back from `sqs`. Its traffic still goes to the tap.
    HandingBack,
}

/// One of hopgate's queues on an exchange. Nothing about it changes after it is declared, except
/// that it retires.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tap {
    pub name: String,
    pub exchange: String,
    pub side: Side,
    pub topic: String,
    pub max_message_size: u64,
    pub order_by: Option<OrderBy>,
    pub bound: Option<MirrorBound>,
    /// Whether a mirror tap is a quorum queue, as on a cluster. A live tap always is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replicated: bool,
    pub pins: Vec<String>,
    pub members: Vec<Member>,
    /// Replaced, and deleted once it is unbound and empty.
    pub retired: bool,
}

/// A queue that a tap serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub queue: String,
    pub sqs_name: String,
    pub label: String,
    pub rollbacks: u32,
    pub rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Format::is_raw")]
    pub format: Format,
}

impl Tap {
    pub fn declaration(&self, names: &Names) -> QueueInfo {
        names.tap_queue(&self.name, self.bound, self.replicated || self.side == Side::Live, self.order_by.is_some())
    }

    /// The tap with the union of its members' bindings.
    pub fn end(&self) -> End {
        End::new(&self.name, self.members.iter().flat_map(|member| &member.rules))
    }

    /// The subscription through which it reaches a member.
    pub fn path_to(&self, member: &Member) -> Ends {
        (self.topic.clone(), member.sqs_name.clone())
    }

    pub fn serves(&self, queue: &str) -> bool {
        self.members.iter().any(|member| member.queue == queue)
    }
}

impl Applied {
    pub fn stage(&self, queue: &str) -> Stage {
        self.layout.queues.get(queue).map_or(Stage::RabbitMq, |queue| queue.stage)
    }

    pub fn record(&self, queue: &str) -> QueueRecord {
        self.queues.get(queue).cloned().unwrap_or_default()
    }

    /// The switch that is binding or unbinding this tap or queue, if any.
    pub fn switch_of(&self, queue: &str) -> Option<&Switch> {
        self.switches.iter().find(|switch| switch.before.iter().chain(&switch.after).any(|end| end.queue == queue))
    }

    /// Whether a switch has yet to turn the traffic of this tap or queue.
    pub fn awaits_turn(&self, queue: &str) -> bool {
        self.switch_of(queue).is_some_and(|switch| !switch.has_turned())
    }

    /// Whether a mistake in this switch could lose or repeat messages, and not merely mirror copies.
    pub fn switches_live_traffic(&self, switch: &Switch) -> bool {
        let is_mirror = |end: &End| self.taps.iter().any(|tap| tap.name == end.queue && tap.side == Side::Mirror);
        switch.has_junction() && !switch.after.iter().any(is_mirror)
    }

    /// The sides of the queue that may hold messages: the one that gets its traffic, and then the live
    /// one that it has left.
    pub fn sides_in_use(&self, queue: &str) -> Vec<Side> {
        let (stage, has_been_live) =
            (self.stage(queue), self.queues.get(queue).is_some_and(|record| record.rollbacks > 0));
        let sides = [(stage == Stage::Mirror, Side::Mirror), (stage > Stage::Mirror || has_been_live, Side::Live)];
        sides.into_iter().filter(|(is_in_use, _)| *is_in_use).map(|(_, side)| side).collect()
    }

    pub fn is_ordered(&self, queue: &str) -> bool {
        self.layout.queues.get(queue).is_some_and(|queue| self.layout.order(queue).is_some())
    }

    pub fn phase(&self, queue: &str) -> Phase {
        let has_backlog = self.queues.get(queue).is_some_and(|record| record.on_broker && !record.drained);
        match (self.stage(queue), self.awaits_turn(queue)) {
            (Stage::Sqs, true) => Phase::HandingOver,
            (Stage::Sqs, false) if has_backlog && self.is_ordered(queue) => Phase::Draining,
            (Stage::Sqs, false) => Phase::HandedOver,
            (_, true) => Phase::HandingBack,
            (Stage::FULL, false) => Phase::Taken,
            (Stage::Share(percent), false) => Phase::Shared(percent),
            (Stage::RabbitMq | Stage::Mirror, false) => Phase::Untouched,
        }
    }

    /// The taps that have been declared.
    pub fn declared_taps(&self) -> impl Iterator<Item = &Tap> {
        let unprepared = self.switches.iter().filter(|switch| switch.remaining().contains(&SwitchStep::Prepare));
        let waiting: BTreeSet<_> = unprepared.flat_map(|switch| &switch.after).map(|end| &end.queue).collect();
        self.taps.iter().filter(move |tap| !waiting.contains(&tap.name))
    }

    /// The taps that have their exchange's traffic, and that no switch is changing.
    pub fn taps_in_service(&self) -> impl Iterator<Item = &Tap> {
        self.taps.iter().filter(|tap| !tap.retired && self.switch_of(&tap.name).is_none())
    }

    /// From the broker's present counters, from what `finish` has stored, and from what gateways have seen.
    pub fn sight(&self, topology: &Topology, by_gateways: &[&Sightings], now: u64) -> Sightings {
        let taps = self.taps.iter().filter(|tap| tap.side == Side::Live).map(|tap| &tap.name);
        Sightings::new(&self.layout, topology, taps, &[by_gateways, &[&self.sightings]].concat(), now)
    }

    /// The subscriptions that taps send through.
    pub fn tap_subscriptions(&self) -> BTreeSet<Ends> {
        self.taps.iter().flat_map(|tap| tap.members.iter().map(|member| tap.path_to(member))).collect()
    }

    pub fn retain_subscriptions(&mut self, keep: impl Fn(&Ends) -> bool) {
        self.subscribed.retain(&keep);
        self.refiltered.retain(&keep);
    }

    /// When the subscription was made, repaired or given another filter.
    pub fn filtered_at(&self, ends: &Ends) -> Option<u64> {
        self.subscribed.get(ends).max(self.refiltered.get(ends))
    }
}
