//! Messages that a binding matches, and messages that it nearly does.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::{
    message::Message,
    routing::{Rule, Scalar},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Probe {
    pub exchange: String,
    pub routing_key: String,
    pub headers: BTreeMap<String, Scalar>,
}

impl Probe {
    pub fn message(&self, body: String) -> Message {
        let mut message =
            Message { routing_key: self.routing_key.clone().into(), body: body.into(), ..Message::default() };
        self.headers.iter().for_each(|(name, value)| message.add_header(name.clone().into(), value.to_value()));
        message
    }

    /// Smaller is easier to understand.
    pub fn size(&self) -> (usize, usize) {
        (self.headers.len(), self.routing_key.len())
    }
}

fn near_keys(pattern: &str, wildcards: bool) -> Vec<String> {
    let filled = |hash: &[&'static str]| {
        let words = pattern.split('.').flat_map(|word| match word {
            "#" if wildcards => hash.to_vec(),
            "*" if wildcards => vec!["w"],
            word => vec![word],
        });
        words.collect::<Vec<_>>().join(".")
    };
    let (key, short) = (filled(&["w"]), filled(&[]));
    let (without_first, without_last) =
        (key.split_once('.').map_or("", |split| split.1), key.rsplit_once('.').map_or("", |split| split.0));
    let longer = [format!("{key}.z"), format!("z.{key}"), format!("{short}z"), format!("z{short}")];
    [key.clone(), short, filled(&["w", "w"]), without_last.into(), without_first.into()]
        .into_iter()
        .chain(longer)
        .chain([key.to_uppercase()])
        .collect()
}

/// The first matches, if anything does.
fn around(rule: &Rule) -> Vec<Probe> {
    let Rule::Headers(rule) = rule else {
        let keys = near_keys(rule.key(), matches!(rule, Rule::Topic(_))).into_iter().filter(|key| key.len() <= 255);
        return keys
            .take(if *rule == Rule::Fanout { 1 } else { usize::MAX })
            .map(|routing_key| Probe { routing_key, ..Probe::default() })
            .collect();
    };
    let mut tables = vec![rule.headers.clone(), BTreeMap::new()];
    for (name, value) in &rule.headers {
        let other = match value {
            Scalar::Text(text) => text.parse().map_or_else(|_| Scalar::Text(format!("{text}z")), Scalar::Number),
            other => Scalar::Text(serde_json::json!(other).to_string()),
        };
        let (mut without, mut changed) = (rule.headers.clone(), rule.headers.clone());
        without.remove(name);
        changed.insert(name.clone(), other);
        tables.extend([without, changed, BTreeMap::from([(name.clone(), value.clone())])]);
    }
    tables.into_iter().map(|headers| Probe { headers, ..Probe::default() }).collect()
}

/// Distinct probes for bindings, each given with the exchanges to publish to. Every binding's
/// first probe comes before any binding's second, so that a shortened list is still fair.
pub fn derive<'a>(bindings: impl Iterator<Item = (Vec<&'a str>, &'a Rule)>) -> Vec<Probe> {
    let mut ranked = Vec::new();
    for (exchanges, rule) in bindings {
        for (rank, probe) in around(rule).into_iter().enumerate() {
            ranked.extend(
                exchanges.iter().map(|exchange| (rank, Probe { exchange: (*exchange).into(), ..probe.clone() })),
            );
        }
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    let mut seen = HashSet::new();
    ranked.into_iter().map(|(_, probe)| probe).filter(|probe| seen.insert(probe.clone())).collect()
}
