//! From what is wanted and what exists, to what must change. Nothing here does I/O.

mod diff;
mod drift;
mod gates;
mod names;
mod quotas;
mod resources;
mod state;
mod switch;
mod taps;

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{
    mapping::{Layout, MirrorBound, Paths, Producers, Stage},
    topology::Topology,
};

pub use diff::{Attributes, AwsChange, Found, FoundSubscription, Sought, diff, undeliverable};
pub use drift::rebound;
pub use gates::untakeable;
pub use names::{Names, OwnQueue};
pub use quotas::quota_warnings;
pub use resources::{Account, Arn, QueueSpec, Resources, SubscriptionSpec, TopicSpec};
pub use state::{Applied, FORMAT, Member, QueueRecord, Tap};
pub use switch::{Bind, End, Op, Switch};

/// Something to tell the user about one queue or exchange.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub about: String,
    pub text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remedy: String,
}

impl Finding {
    pub fn new(about: &str, text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { about: about.into(), text: text.into(), remedy: remedy.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Remove,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub action: Action,
    /// `aws` or `rabbitmq`.
    pub system: &'static str,
    pub what: String,
}

impl Change {
    fn broker(action: Action, what: String) -> Self {
        Self { action, system: "rabbitmq", what }
    }
}

/// What was seen of the broker and the gateways.
pub struct Seen<'a> {
    pub names: &'a Names,
    pub applied: &'a Applied,
    pub topology: &'a Topology,
    /// The replicas that follow the applied state.
    pub gateways: usize,
    /// The queues that got a delivery which their bindings do not explain.
    pub unexplained: &'a BTreeSet<String>,
    /// How long a subscription needs before traffic depends on it.
    pub filter_delay: u64,
    /// Seconds since 1970.
    pub now: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Reasons why nothing will be changed.
    pub refusals: Vec<Finding>,
    /// Differences that only the user can settle.
    pub drift: Vec<Finding>,
    pub notes: Vec<Finding>,
    /// The state to store, with the switches that lead to it.
    #[serde(skip)]
    pub next: Applied,
}

/// The applied layout with what only the mapping has added to it, so that a stale mapping undoes nothing.
pub fn extended(applied: &Layout, wanted: &Layout) -> Layout {
    let mut layout = wanted.clone();
    if !applied.queues.is_empty() || !applied.exchanges.is_empty() {
        layout.prefix.clone_from(&applied.prefix);
    }
    layout.exchanges.extend(applied.exchanges.clone());
    layout.queues.extend(applied.queues.clone());
    layout
}

impl Plan {
    /// The broker's side of the plan. `add_aws` completes it.
    pub fn new(layout: &Layout, bound: MirrorBound, seen: &Seen) -> Self {
        let paths = Paths::new(layout);
        let mut plan = Self::default();
        plan.changes.extend(seen.applied.switches.iter().map(|switch| {
            Change::broker(Action::Update, format!("finish the interrupted switch on exchange {:?}", switch.exchange))
        }));
        plan.describe_layout(layout, seen.applied);
        plan.next = taps::next_state(layout, bound, seen, &mut plan.changes);
        gates::check(&paths, &plan.next, seen, &mut plan.refusals);
        drift::check(&paths, seen, &mut plan.drift, &mut plan.notes);
        plan
    }

    pub fn add_aws(&mut self, changes: &[AwsChange], provision: bool) {
        if provision {
            self.changes.splice(..0, changes.iter().map(AwsChange::describe));
            return;
        }
        // Extra subscriptions are the ones that were exported ahead of time.
        for change in changes.iter().map(AwsChange::describe).filter(|change| change.action != Action::Remove) {
            let state = if change.action == Action::Create { "is missing" } else { "differs" };
            let remedy = "provision is false, so deploy the output of `hopgate export terraform` or `cloudformation`";
            self.refusals.push(Finding::new("aws", format!("{} {state}", change.what), remedy));
        }
    }

    /// Whether both systems are as the mapping says.
    pub fn is_settled(&self) -> bool {
        self.changes.is_empty() && self.refusals.is_empty() && self.drift.is_empty()
    }

    fn describe_layout(&mut self, layout: &Layout, applied: &Applied) {
        let before = &applied.layout;
        let mut add = |action, what| self.changes.push(Change::broker(action, what));
        for (name, exchange) in &layout.exchanges {
            match before.exchanges.get(name) {
                None => add(Action::Create, format!("record of exchange {name:?}")),
                Some(old) if old.producers != exchange.producers && exchange.producers == Producers::Native => {
                    add(
                        Action::Update,
                        format!(
                            "exchange {name:?}: its producers go native, so its queues can no longer go below 100%"
                        ),
                    );
                }
                Some(old) if old != exchange || before.prefix != layout.prefix => {
                    add(Action::Update, format!("settings of exchange {name:?}"))
                }
                Some(_) => {}
            }
        }
        for (name, queue) in &layout.queues {
            match before.queues.get(name) {
                None => add(Action::Create, format!("queue {name:?} at stage {}", queue.stage)),
                Some(old) if old.stage != queue.stage => {
                    add(Action::Update, format!("queue {name:?}: stage {} -> {}", old.stage, queue.stage));
                    if old.stage > Stage::Mirror && queue.stage <= Stage::Mirror {
                        let remedy = format!("`hopgate rollback {}` returns them", crate::topology::shell_quote(name));
                        self.notes.push(Finding::new(name, "messages that are already in SQS stay there", remedy));
                    }
                }
                Some(old) if old != queue || before.prefix != layout.prefix => {
                    add(Action::Update, format!("bindings or settings of queue {name:?}"))
                }
                Some(_) => {}
            }
        }
        let exchanges = before
            .exchanges
            .keys()
            .filter(|name| !layout.exchanges.contains_key(*name))
            .map(|name| ("exchange", name, "SNS topic"));
        let queues = before
            .queues
            .keys()
            .filter(|name| !layout.queues.contains_key(*name))
            .map(|name| ("queue", name, "SQS queues"));
        for (kind, name, kept) in exchanges.chain(queues) {
            add(Action::Remove, format!("record of {kind} {name:?}, leaving it and its {kept} in place"));
        }
    }
}

#[cfg(test)]
mod tests;
