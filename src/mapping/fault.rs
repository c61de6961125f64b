//! Errors in a mapping.

use std::fmt;

use serde::Serialize;

use crate::problem::Problem;

/// What is wrong with a mapping. It never quotes the file, whose lines may hold a password.
#[derive(Debug, Default, PartialEq, Serialize, thiserror::Error)]
pub struct MappingError {
    pub file: String,
    /// Line and column.
    pub position: Option<(usize, usize)>,
    /// Such as `queues.billing.stage`.
    pub place: String,
    #[serde(flatten)]
    pub problem: Problem,
}

impl fmt::Display for MappingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if let Some((line, column)) = self.position {
            write!(f, ":{line}:{column}")?;
        }
        if !self.place.is_empty() {
            write!(f, ": {}", self.place)?;
        }
        write!(f, ": {}", self.problem)
    }
}

/// A fault, before its position in the file is looked up.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct Fault {
    /// The YAML node at fault, once it is known.
    pub node: Option<usize>,
    pub problem: Problem,
}

impl Fault {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { node: None, problem: Problem::new(cause, remedy) }
    }

    /// Places the fault, unless something more exact already has.
    pub fn at(mut self, node: usize) -> Self {
        self.node.get_or_insert(node);
        self
    }
}

/// A remedy that offers the nearest of the known names, or else `otherwise`.
pub fn suggest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>, otherwise: String) -> String {
    let given = given.to_lowercase();
    let score = |name: &str| {
        let name = name.to_lowercase();
        strsim::normalized_damerau_levenshtein(&given, &name)
            + if given.len() > 3 && name.contains(&given) { 0.6 } else { 0.0 }
    };
    let scored = known.into_iter().map(|name| (score(name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.6 => format!("did you mean {name:?}? If not, {otherwise}"),
        _ => otherwise,
    }
}
