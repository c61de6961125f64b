//! Conditions on attributes, and the SNS filter policy that states them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value as Json, json};

use crate::attribute;

const MAX_KEYS: usize = 5;
const MAX_COMBINATIONS: usize = 150;

/// One thing that an attribute may be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    Exists,
    Prefix(String),
    Suffix(String),
    Is(String),
}

impl Test {
    /// Whether everything that passes `other` passes this too.
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Exists, _) => true,
            (Self::Prefix(start), Self::Prefix(text) | Self::Is(text)) => text.starts_with(start),
            (Self::Suffix(end), Self::Suffix(text) | Self::Is(text)) => text.ends_with(end),
            _ => self == other,
        }
    }

    /// The one test for both, or `None` if nothing passes both.
    fn and(&self, other: &Self) -> Result<Option<Self>, String> {
        match (self, other) {
            _ if self.covers(other) => Ok(Some(other.clone())),
            _ if other.covers(self) => Ok(Some(self.clone())),
            (Self::Prefix(_), Self::Suffix(_)) | (Self::Suffix(_), Self::Prefix(_)) => {
                Err("a filter cannot test both ends of one attribute".into())
            }
            _ => Ok(None),
        }
    }

    fn to_json(&self) -> Json {
        match self {
            Self::Exists => json!({"exists": true}),
            Self::Prefix(text) => json!({"prefix": text}),
            Self::Suffix(text) => json!({"suffix": text}),
            Self::Is(text) => json!(text),
        }
    }
}

/// Tests that must all pass, by attribute name.
type Term = BTreeMap<String, Test>;

/// A condition on a native producer's attributes: any one of its terms. The default passes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    terms: BTreeSet<Term>,
}

impl Filter {
    pub fn everything() -> Self {
        Self { terms: BTreeSet::from([Term::new()]) }
    }

    pub(super) fn test(attribute: &str, test: Test) -> Self {
        Self { terms: BTreeSet::from([Term::from([(attribute.to_owned(), test)])]) }
    }

    pub fn is_nothing(&self) -> bool {
        self.terms.is_empty()
    }

    pub fn or(mut self, other: Self) -> Self {
        self.terms.extend(other.terms);
        self
    }

    pub fn and(&self, other: &Self) -> Result<Self, String> {
        // Far beyond what a policy holds, and a bound on the work for densely joined exchanges.
        if self.terms.len().min(other.terms.len()) > 1 && self.terms.len() * other.terms.len() > 100_000 {
            return Err("its bindings combine in too many ways for a filter".into());
        }
        let mut terms = BTreeSet::new();
        for left in &self.terms {
            'pair: for right in &other.terms {
                let mut both = left.clone();
                for (name, test) in right {
                    match both.get(name).unwrap_or(&Test::Exists).and(test)? {
                        Some(test) => both.insert(name.clone(), test),
                        None => continue 'pair,
                    };
                }
                terms.insert(both);
            }
        }
        Ok(Self { terms })
    }

    /// The policy for a queue that takes bridged messages only.
    pub fn bridged_policy(label: &str) -> Json {
        json!({attribute::TO: [label]})
    }

    /// The policy for bridged messages addressed to `label` and native ones that pass this filter,
    /// or why SNS would refuse it.
    pub fn policy(&self, label: &str) -> Result<Json, String> {
        let bridged = Self::bridged_policy(label);
        if self.is_nothing() {
            return Ok(bridged);
        }
        let branches = self.branches();
        // Every mention of a key counts, which is the strictest reading of the limit.
        let keys = 2 + branches.iter().map(BTreeMap::len).sum::<usize>();
        let combinations =
            1 + branches.iter().map(|branch| branch.values().map(Vec::len).product::<usize>()).sum::<usize>();
        if keys > MAX_KEYS {
            return Err(format!("its filter would need {keys} keys, and SNS allows {MAX_KEYS}"));
        }
        if combinations > MAX_COMBINATIONS {
            return Err(format!("its filter would need {combinations} values, and SNS allows {MAX_COMBINATIONS}"));
        }
        let mut native = Map::from_iter([(attribute::TO.into(), json!([{"exists": false}]))]);
        match &branches[..] {
            [only] => native.extend(only.iter().map(|(name, tests)| ((*name).into(), json!(tests)))),
            several => native.extend([("$or".into(), json!(several))]),
        }
        Ok(json!({"$or": [bridged, native]}))
    }

    /// The terms that no other term covers, with those that differ in one attribute only merged.
    fn branches(&self) -> Vec<BTreeMap<&str, Vec<Json>>> {
        let covers = |wide: &Term, narrow: &Term| {
            wide != narrow && wide.iter().all(|(name, test)| narrow.get(name).is_some_and(|other| test.covers(other)))
        };
        // Only these can cover another term, which keeps thousands of literal keys cheap.
        let is_literal = |term: &Term| term.len() == 1 && matches!(term.get(attribute::ROUTING_KEY), Some(Test::Is(_)));
        let wide: Vec<_> = self.terms.iter().filter(|term| !is_literal(term)).take(10 * MAX_COMBINATIONS).collect();
        let mut branches: Vec<BTreeMap<&str, Vec<Json>>> = Vec::new();
        for term in self.terms.iter().filter(|term| !wide.iter().any(|other| covers(other, term))) {
            let new: BTreeMap<_, _> = term.iter().map(|(name, test)| (name.as_str(), vec![test.to_json()])).collect();
            let merged = branches.iter_mut().take(MAX_KEYS).any(|branch| {
                let mut differing = new.iter().filter(|(name, tests)| branch.get(*name) != Some(tests));
                match (differing.next(), differing.next()) {
                    (Some((name, tests)), None) if branch.keys().eq(new.keys()) => {
                        branch.entry(name).or_default().extend_from_slice(tests);
                        true
                    }
                    _ => false,
                }
            });
            if !merged {
                branches.push(new);
            }
        }
        branches
    }
}
