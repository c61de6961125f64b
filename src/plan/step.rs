//! A change is one list of these steps. `plan` prints them, and `apply` executes them in order. Each
//! can be repeated and traffic is safe after each, so an interrupted change is finished by a new one.

use super::{
    diff::AwsChange,
    finding::{Action, Change},
    names::Names,
    repairs::{Repair, Urgency, repairs},
    resources::Ends,
    state::{Applied, Phase},
    switch::Switch,
};
use crate::topology::Topology;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Finishes the switches that an interrupted command left.
    Resume(Vec<Switch>),
    /// Refuses to go on unless these queues and taps drain. What they hold would lose its place in the order.
    RequireDrained(Vec<String>),
    Repair(Vec<Repair>),
    Provision {
        changes: Vec<AwsChange>,
        /// The subscriptions that this makes or repairs, and those whose filter it changes.
        renewed: Vec<Ends>,
        refiltered: Vec<Ends>,
    },
    /// Waits until AWS has applied the filters of these subscriptions.
    AwaitFilters(Vec<Ends>),
    /// Stores the next state, which the gateways then follow.
    Record {
        next: Box<Applied>,
        differences: Vec<Change>,
    },
    /// Carries out the switches that the state now holds.
    Switch(Vec<Switch>),
    /// Waits for the old queues of these ordered queues to drain, and records that.
    FinishHandover(Vec<String>),
    /// Deletes those of these retired taps that drain.
    DeleteTaps(Vec<String>),
    /// Removes from AWS what only deleted taps needed.
    Tidy(Vec<AwsChange>),
}

fn each<T>(action: Action, items: &[T], what: impl Fn(&T) -> String) -> Vec<Change> {
    items.iter().map(|item| Change::broker(action, what(item))).collect()
}

fn describe_switch(switch: &Switch) -> String {
    let [before, after] = [&switch.before, &switch.after].map(|ends| Vec::from_iter(ends.iter().map(|end| &end.queue)));
    match (&before[..], &after[..]) {
        ([], _) => format!("exchange {:?}: bind {after:?}", switch.exchange),
        (_, []) => format!("exchange {:?}: unbind {before:?}", switch.exchange),
        _ => format!("exchange {:?}: switch in one move from {before:?} to {after:?}", switch.exchange),
    }
}

impl Step {
    /// Its lines in a plan. A step that only keeps hopgate's own records up to date has none.
    pub fn describe(&self) -> Vec<Change> {
        use Action::{Remove, Update};
        match self {
            Self::Resume(switches) => each(Update, switches, |switch| {
                format!("finish the interrupted switch on exchange {:?}: {:?}", switch.exchange, switch.remaining())
            }),
            Self::RequireDrained(queues) => {
                each(Update, queues, |name| format!("wait for {name:?} to drain, to keep the order"))
            }
            Self::Repair(repairs) => repairs.iter().map(|repair| repair.change.clone()).collect(),
            Self::Provision { changes, .. } | Self::Tidy(changes) => changes.iter().map(AwsChange::describe).collect(),
            Self::AwaitFilters(subscriptions) => Vec::from_iter(subscriptions.iter().map(|(topic, queue)| Change {
                action: Update,
                system: "aws",
                what: format!("wait for the filter of {topic} -> {queue} to come into force"),
            })),
            Self::Record { differences, .. } => differences.clone(),
            Self::Switch(switches) => each(Update, switches, describe_switch),
            Self::FinishHandover(queues) => each(Update, queues, |name| {
                format!("queue {name:?}: take what is left in RabbitMQ, before its tap is read")
            }),
            Self::DeleteTaps(taps) => each(Remove, taps, |name| format!("tap {name}, once it has drained")),
        }
    }

    pub(super) fn has_work(&self) -> bool {
        match self {
            Self::Provision { changes, renewed, refiltered } => {
                !changes.is_empty() || !renewed.is_empty() || !refiltered.is_empty()
            }
            Self::Record { .. } => true,
            _ => !self.describe().is_empty(),
        }
    }

    /// The step that finishes the handover of every queue which is draining, or will be.
    pub(super) fn finish_handovers(state: &Applied) -> Self {
        let turned = Applied { switches: Vec::new(), ..state.clone() };
        Self::FinishHandover(
            state.layout.queues.keys().filter(|name| turned.phase(name) == Phase::Draining).cloned().collect(),
        )
    }
}

/// What a running gateway does by itself, under the lock, to keep the broker as it was applied.
pub fn upkeep(names: &Names, applied: &Applied, topology: &Topology, answers: &dyn Fn(&str) -> bool) -> Vec<Step> {
    let mut repairs = repairs(names, applied, &applied.layout, topology, answers);
    repairs.retain(|repair| repair.urgency != Urgency::Housekeeping);
    let mut steps = Vec::from_iter((!repairs.is_empty()).then_some(Step::Repair(repairs)));
    let forgettable = applied.forgettable.updated(&applied.layout, topology);
    if applied.switches.iter().any(|switch| switch.is_cut_off(names, topology)) {
        steps.push(Step::Resume(applied.switches.clone()));
    } else if forgettable != applied.forgettable {
        steps
            .push(Step::Record { next: Box::new(Applied { forgettable, ..applied.clone() }), differences: Vec::new() });
    }
    steps
}
