//! Moves an exchange's traffic from one set of queues to another, with no message going to both or
//! to neither. RabbitMQ cannot rebind atomically, but an alternate exchange turns one unbind into
//! a switch:
//!
//! ```text
//! exchange ─► gate ─► before ─► the old queues
//!               └┄┄┄► after  ─► the new queues     once gate has no binding
//! ```
//!
//! `after` falls back on `before`, so that a binding which is being removed keeps its old way
//! until the exchange itself no longer matches it.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Names;
use crate::{
    mapping::Kind,
    routing::Rule,
    topology::{self, Arguments, BindingInfo},
};

/// A binding's key and arguments.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bind {
    pub key: String,
    #[serde(default, skip_serializing_if = "Arguments::is_empty")]
    pub arguments: Arguments,
}

impl Bind {
    pub fn of(rule: &Rule) -> Self {
        let mut arguments = Arguments::new();
        if let Rule::Headers(rule) = rule {
            arguments.extend(rule.headers.iter().map(|(name, value)| (name.clone(), json!(value))));
            arguments.insert("x-match".into(), rule.mode.name().into());
        }
        Self { key: rule.key().into(), arguments }
    }

    pub fn rule(&self, kind: &Kind) -> Result<Rule, String> {
        topology::rule(kind, &self.key, &self.arguments)
    }

    /// The binding as the broker had it, with void values restored from its rule.
    pub fn restoring(binding: &BindingInfo, rule: &Rule) -> Self {
        let mut arguments = binding.arguments.clone();
        arguments.extend(Self::of(rule).arguments.into_iter().filter(|(_, value)| value.is_null()));
        Self { key: binding.routing_key.clone(), arguments }
    }
}

/// A queue and its bindings on the exchange.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub queue: String,
    pub binds: Vec<Bind>,
}

impl End {
    pub fn new<'a>(queue: &str, rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        let mut seen = HashSet::new();
        Self { queue: queue.into(), binds: rules.into_iter().filter(|rule| seen.insert(*rule)).map(Bind::of).collect() }
    }
}

/// One thing to do to the broker. Each can be repeated.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    DeclareExchange {
        name: String,
        kind: Kind,
        alternate: String,
    },
    DeleteExchange(String),
    BindQueue {
        source: String,
        end: End,
    },
    /// Removes the queue's bindings that mean the same as those of the end.
    UnbindQueue {
        source: String,
        kind: Kind,
        end: End,
    },
    BindExchange {
        source: String,
        destination: String,
        binds: Vec<Bind>,
    },
    UnbindExchange {
        source: String,
        destination: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub id: u32,
    pub exchange: String,
    pub kind: Kind,
    pub before: Vec<End>,
    pub after: Vec<End>,
    /// The steps that are complete. Traffic flows exactly once after each, and during each.
    pub done: usize,
}

impl Switch {
    /// Whether new messages now go to the new queues.
    pub fn has_turned(&self) -> bool {
        self.done >= 4
    }

    /// The first step changes no routing; new taps are declared with it.
    pub fn steps(&self, names: &Names) -> Vec<Vec<Op>> {
        let [gate, before, after] = ["gate", "before", "after"].map(|part| names.of(&format!("{part}.{}", self.id)));
        let bind = |source: &String, ends: &[End]| -> Vec<Op> {
            ends.iter().map(|end| Op::BindQueue { source: source.clone(), end: end.clone() }).collect()
        };
        let unbind_old = self.before.iter().map(|end| Op::UnbindQueue {
            source: self.exchange.clone(),
            kind: self.kind.clone(),
            end: end.clone(),
        });
        if self.before.is_empty() || self.after.is_empty() {
            return vec![Vec::new(), bind(&self.exchange, &self.after).into_iter().chain(unbind_old).collect()];
        }
        let declare = |name: &String, kind: &Kind, alternate: &String| Op::DeclareExchange {
            name: name.clone(),
            kind: kind.clone(),
            alternate: alternate.clone(),
        };
        let prepare = [
            // Naming itself keeps a user's alternate-exchange policy off it.
            vec![
                declare(&before, &self.kind, &before),
                declare(&after, &self.kind, &before),
                declare(&gate, &Kind::Fanout, &after),
            ],
            bind(&before, &self.before),
            bind(&after, &self.after),
            vec![Op::BindExchange { source: gate.clone(), destination: before.clone(), binds: vec![Bind::default()] }],
        ];
        let old_binds = self.before.iter().flat_map(|end| end.binds.clone()).collect();
        vec![
            prepare.concat(),
            vec![Op::BindExchange { source: self.exchange.clone(), destination: gate.clone(), binds: old_binds }],
            unbind_old.collect(),
            vec![Op::UnbindExchange { source: gate.clone(), destination: before.clone() }],
            bind(&self.exchange, &self.after),
            vec![Op::DeleteExchange(gate)],
            vec![Op::DeleteExchange(after), Op::DeleteExchange(before)],
        ]
    }
}
