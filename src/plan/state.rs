//! What has been applied. It is stored in the broker, and gateways follow it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Account, End, Names, OwnQueue, Switch};
use crate::{
    envelope::OrderBy,
    mapping::{Layout, MirrorBound, Side, Stage},
    routing::{Numbers, Rule},
    topology::{BindingInfo, Topology},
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
    /// The subscriptions that are ours: by topic and SQS queue, since when, in seconds since 1970.
    pub subscribed: BTreeMap<String, BTreeMap<String, u64>>,
    /// Oldest first.
    pub taps: Vec<Tap>,
    /// The switches under way.
    pub switches: Vec<Switch>,
    pub last_id: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueRecord {
    pub rollbacks: u32,
    /// Whether RabbitMQ has a queue of this name to take from.
    pub on_broker: bool,
    /// The redeliveries after which that queue gives a message up, as of the last apply.
    pub delivery_limit: Option<i64>,
    /// Whether cancelling a consumer can make that queue send again what the consumer holds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub repeats_on_cancel: bool,
    /// At `sqs`: the backlog from before the switch has left the old queue, so whatever its
    /// bindings bring there now, the live tap has too.
    pub drained: bool,
    /// At `sqs`: the bindings as the broker had them, for the way back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unbound: Vec<BindingInfo>,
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
}

impl Tap {
    pub fn declaration(&self, names: &Names) -> OwnQueue {
        names.tap_queue(&self.name, self.bound, self.order_by.is_some())
    }

    /// The tap with the union of its members' bindings.
    pub fn end(&self) -> End {
        End::new(&self.name, self.members.iter().flat_map(|member| &member.rules))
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

    /// The taps that have been declared.
    pub fn declared_taps(&self) -> impl Iterator<Item = &Tap> {
        let waiting = self.switches.iter().filter(|switch| switch.done == 0).flat_map(|switch| &switch.after);
        let waiting: BTreeSet<_> = waiting.map(|end| &end.queue).collect();
        self.taps.iter().filter(move |tap| !waiting.contains(&tap.name))
    }

    /// The queues at `sqs` whose old queue may still hold messages from before the switch.
    pub fn draining(&self) -> impl Iterator<Item = &String> {
        let records = self
            .queues
            .iter()
            .filter(|(name, record)| record.on_broker && !record.drained && self.stage(name) == Stage::Sqs);
        records.map(|(name, _)| name)
    }

    /// The subscriptions that are ours, as topic and SQS queue.
    pub fn subscriptions(&self) -> impl Iterator<Item = (String, String)> {
        self.subscribed
            .iter()
            .flat_map(|(topic, queues)| queues.keys().map(move |queue| (topic.clone(), queue.clone())))
    }

    /// Forgets the subscriptions that are neither wanted nor used by a tap.
    pub fn keep_subscriptions(&mut self, wanted: impl Fn(&(String, String)) -> bool) {
        let used = self.tap_subscriptions();
        for (topic, queues) in &mut self.subscribed {
            queues.retain(|queue, _| {
                Some((topic.clone(), queue.clone())).is_some_and(|ends| wanted(&ends) || used.contains(&ends))
            });
        }
        self.subscribed.retain(|_, queues| !queues.is_empty());
    }

    /// The subscriptions that taps send through.
    pub fn tap_subscriptions(&self) -> BTreeSet<(String, String)> {
        self.taps
            .iter()
            .flat_map(|tap| tap.members.iter().map(|member| (tap.topic.clone(), member.sqs_name.clone())))
            .collect()
    }

    /// The taps in service that were deleted or have lost a binding.
    pub fn damaged_taps<'a>(&'a self, topology: &'a Topology) -> impl Iterator<Item = &'a Tap> {
        self.taps.iter().filter(|tap| !tap.retired && self.switch_of(&tap.name).is_none()).filter(|tap| {
            let bound = topology.rules_between(&tap.exchange, &tap.name);
            !tap.members.iter().flat_map(|member| &member.rules).all(|rule| bound.contains(rule))
        })
    }

    pub fn subscribed_at(&self, topic: &str, sqs_name: &str) -> Option<u64> {
        self.subscribed.get(topic)?.get(sqs_name).copied()
    }
}
