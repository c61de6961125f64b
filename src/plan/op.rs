//! Single changes to the broker.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    mapping::ExchangeKind,
    routing::Rule,
    topology::{self, Arguments, BindingInfo, ExchangeInfo, QueueInfo},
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

    pub fn rule(&self, kind: &ExchangeKind) -> Result<Rule, String> {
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

/// One thing to do to the broker. Each can be repeated. A binding whose queue or exchange no longer
/// exists is passed over.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a change has few of them")]
pub enum Op {
    DeclareExchange(ExchangeInfo),
    DeleteExchange(String),
    DeclareQueue(QueueInfo),
    DeleteQueue(String),
    BindQueue {
        source: String,
        end: End,
    },
    /// Removes the queue's bindings that mean the same as those of the end.
    UnbindQueue {
        source: String,
        kind: ExchangeKind,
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

impl Op {
    /// Declares an exchange of hopgate's. One that names itself as `alternate` keeps a user's
    /// alternate-exchange policy off.
    pub fn own_exchange(name: &str, kind: &ExchangeKind, alternate: &str, internal: bool) -> Self {
        Self::DeclareExchange(ExchangeInfo {
            name: name.into(),
            kind: kind.to_string(),
            durable: true,
            internal,
            arguments: Arguments::from_iter([("alternate-exchange".into(), json!(alternate))]),
            ..ExchangeInfo::default()
        })
    }
}
