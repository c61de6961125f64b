//! Moves an exchange's traffic from one set of queues to another, with no message going to both or
//! to neither. RabbitMQ cannot rebind atomically, but an alternate exchange turns one unbind into
//! a switch:
//!
//! ```text
//! exchange ─► junction ─► before ─► the old queues
//!                 └┄┄┄┄┄► after  ─► the new queues     once junction has no binding
//! ```
//!
//! `after` falls back on `before`, so that a binding which is being removed keeps its old way
//! until the exchange itself no longer matches it.

use serde::{Deserialize, Serialize};

use super::{
    names::Names,
    op::{Bind, End, Op},
};
use crate::{mapping::ExchangeKind, problem::Problem, topology::Topology};

/// Traffic flows exactly once after each step, and during each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SwitchStep {
    /// Declares the three exchanges and their bindings. No routing changes.
    Prepare,
    /// Binds the junction to the exchange. The old queues now have two paths, and get one copy.
    Connect,
    UnbindOld,
    /// Unbinds `before` from the junction. From here on, messages go to the new queues.
    Turn,
    BindNew,
    DeleteJunction,
    CleanUp,
    /// All that follows `Prepare` when there are only old queues or only new ones.
    Rebind,
}

use SwitchStep::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub id: u32,
    pub exchange: String,
    pub kind: ExchangeKind,
    pub before: Vec<End>,
    pub after: Vec<End>,
    /// How many of its steps are complete.
    pub done: usize,
}

/// Why no live traffic is switched while this node is away.
pub fn unreachable_node(node: &str) -> Problem {
    Problem::new(
        format!("the node {node} is unreachable, and if it is running it would go on routing the old way"),
        "try again when it is back, or remove it from the cluster",
    )
}

impl Switch {
    /// Whether there are both old and new queues.
    pub fn has_junction(&self) -> bool {
        !self.before.is_empty() && !self.after.is_empty()
    }

    fn steps(&self) -> &'static [SwitchStep] {
        match self.has_junction() {
            true => &[Prepare, Connect, UnbindOld, Turn, BindNew, DeleteJunction, CleanUp],
            false => &[Prepare, Rebind],
        }
    }

    /// The steps that are not recorded as complete.
    pub fn remaining(&self) -> &'static [SwitchStep] {
        self.steps().get(self.done..).unwrap_or_default()
    }

    /// Whether it is recorded that new messages go to the new queues.
    pub fn has_turned(&self) -> bool {
        self.has_junction() && !self.remaining().contains(&Turn)
    }

    /// The junction, whose name in the broker has `gate` in it, then `before` and `after`.
    fn exchanges(&self, names: &Names) -> [String; 3] {
        ["gate", "before", "after"].map(|part| names.of(&format!("{part}.{}", self.id)))
    }

    /// Whether messages may have gone to the new queues. A command can die between a step and its record.
    pub fn may_have_turned(&self, names: &Names, topology: &Topology) -> bool {
        let [junction, before, _] = self.exchanges(names);
        match self.remaining().first() {
            Some(Prepare | Connect | UnbindOld) => false,
            Some(Turn) => !topology.feeders_of(&before).iter().any(|binding| binding.source == junction),
            _ => true,
        }
    }

    /// Whether the exchange leads nowhere that it should, as after it was deleted and declared again.
    pub fn is_cut_off(&self, names: &Names, topology: &Topology) -> bool {
        let [junction, ..] = self.exchanges(names);
        let to_ends = self.before.iter().chain(&self.after).flat_map(|end| topology.bindings_of(&end.queue));
        topology.kind(&self.exchange).is_some()
            && !to_ends.chain(topology.feeders_of(&junction)).any(|binding| binding.source == self.exchange)
    }

    /// Makes again what the recorded steps made and the next ones rely on, in case it has been deleted.
    pub fn restoring_ops(&self, names: &Names, has_turned: bool) -> Vec<Op> {
        let relied_on = |step: &SwitchStep| !self.remaining().contains(step) && self.remaining().contains(&BindNew);
        let mut ops: Vec<_> =
            [Prepare, Connect].into_iter().filter(relied_on).flat_map(|step| self.ops(step, names)).collect();
        // Binding the junction to `before` again would switch back.
        ops.retain(|op| !has_turned || !matches!(op, Op::BindExchange { source, .. } if *source != self.exchange));
        ops
    }

    pub fn ops(&self, step: SwitchStep, names: &Names) -> Vec<Op> {
        let [junction, before, after] = self.exchanges(names);
        let bind = |source: &String, ends: &[End]| -> Vec<Op> {
            ends.iter().map(|end| Op::BindQueue { source: source.clone(), end: end.clone() }).collect()
        };
        let (source, kind) = (self.exchange.clone(), &self.kind);
        match step {
            Prepare if !self.has_junction() => Vec::new(),
            Prepare => [
                vec![
                    Op::own_exchange(&before, kind, &before, true),
                    Op::own_exchange(&after, kind, &before, true),
                    Op::own_exchange(&junction, &ExchangeKind::Fanout, &after, true),
                ],
                bind(&before, &self.before),
                bind(&after, &self.after),
                vec![Op::BindExchange { source: junction, destination: before, binds: vec![Bind::default()] }],
            ]
            .concat(),
            Connect => {
                let binds = self.before.iter().flat_map(|end| end.binds.clone()).collect();
                vec![Op::BindExchange { source, destination: junction, binds }]
            }
            UnbindOld => Vec::from_iter(self.before.iter().map(|end| Op::UnbindQueue {
                source: source.clone(),
                kind: kind.clone(),
                end: end.clone(),
            })),
            Turn => vec![Op::UnbindExchange { source: junction, destination: before }],
            BindNew => bind(&source, &self.after),
            DeleteJunction => vec![Op::DeleteExchange(junction)],
            CleanUp => vec![Op::DeleteExchange(after), Op::DeleteExchange(before)],
            Rebind => [self.ops(BindNew, names), self.ops(UnbindOld, names)].concat(),
        }
    }
}
