//! Bindings, and the destinations that they give a message.

use std::{collections::HashMap, fmt};

use serde::{Deserialize, Serialize};

use super::{
    headers::{HeaderRule, Numbers},
    topic,
};
use crate::message::Message;

/// What one binding asks of a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Fanout,
    Direct(String),
    Topic(String),
    Headers(HeaderRule),
    /// A binding of a plugin exchange, with its key. Only the broker can evaluate it.
    Plugin(String),
}

impl Rule {
    pub fn key(&self) -> &str {
        match self {
            Self::Direct(key) | Self::Topic(key) | Self::Plugin(key) => key,
            Self::Fanout | Self::Headers(_) => "",
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fanout => f.write_str("every message"),
            Self::Headers(rule) => rule.fmt(f),
            _ => write!(f, "key {:?}", self.key()),
        }
    }
}

/// Finds the destinations of a message among many bindings. Destinations are the caller's indices.
#[derive(Debug, Default)]
pub struct Router {
    always: Vec<usize>,
    exact: HashMap<Vec<u8>, Vec<usize>>,
    patterns: topic::Trie,
    headers: Vec<(HeaderRule, usize)>,
    numbers: Numbers,
}

impl Router {
    pub fn new<'a>(bindings: impl IntoIterator<Item = (&'a Rule, usize)>, numbers: Numbers) -> Self {
        let mut router = Self { numbers, ..Self::default() };
        for (rule, to) in bindings {
            match rule {
                Rule::Fanout => router.always.push(to),
                Rule::Topic(pattern) if topic::has_wildcard(pattern) => router.patterns.insert(pattern, to),
                Rule::Direct(key) | Rule::Topic(key) => {
                    router.exact.entry(key.clone().into_bytes()).or_default().push(to);
                }
                Rule::Headers(rule) => router.headers.push((rule.clone(), to)),
                Rule::Plugin(_) => {}
            }
        }
        router
    }

    /// The destinations in ascending order, each once.
    pub fn route(&self, message: &Message) -> Vec<usize> {
        let mut found = self.always.clone();
        for key in message.routing_keys() {
            found.extend(self.exact.get(key).into_iter().flatten());
            self.patterns.collect(key, &mut found);
        }
        let matching = self.headers.iter().filter(|(rule, _)| rule.matches(message, self.numbers));
        found.extend(matching.map(|(_, to)| to));
        found.sort_unstable();
        found.dedup();
        found
    }
}
