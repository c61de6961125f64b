//! The mapping file: what the user wants.

mod arrival;
mod de;
mod edit;
mod layout;
mod names;
mod paths;
mod settings;
mod size;
mod validate;
mod vars;
mod yaml;

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

pub use arrival::{Arrival, Arrivals};
pub use edit::with_stage;
pub use layout::{Binding, Exchange, Kind, Layout, Producers, Queue, Stage};
pub use names::{Side, legalise, shorten};
pub use paths::{Hop, Paths};
pub use settings::{Aws, Dedup, Gateway, MirrorBound, RabbitMq, Tls};

/// The largest mapping file: room for about 300,000 bindings.
pub const MAX_BYTES: usize = 16 * 1024 * 1024;

/// A JSON Schema of the file, for editors.
pub const SCHEMA: &str = include_str!("schema.json");

#[derive(Clone, Debug)]
pub struct Mapping {
    pub rabbitmq: RabbitMq,
    pub aws: Aws,
    pub gateway: Gateway,
    pub layout: Layout,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    rabbitmq: RabbitMq,
    #[serde(default)]
    aws: Aws,
    #[serde(default)]
    gateway: Gateway,
    #[serde(default)]
    exchanges: BTreeMap<String, Exchange>,
    #[serde(default)]
    queues: BTreeMap<String, Queue>,
}

/// What is wrong with a mapping. It never quotes the file, whose lines may hold a password.
#[derive(Debug, Default, PartialEq, Serialize, thiserror::Error)]
pub struct MappingError {
    pub file: String,
    /// Line and column.
    pub position: Option<(usize, usize)>,
    /// Such as `queues.billing.stage`.
    pub place: String,
    pub cause: String,
    pub remedy: String,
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
        write!(f, ": {}\nhelp: {}", self.cause, self.remedy)
    }
}

/// A fault, before its position in the file is looked up.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct Fault {
    /// The YAML node at fault, once it is known.
    node: Option<usize>,
    cause: String,
    remedy: String,
}

impl Fault {
    fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { node: None, cause: cause.into(), remedy: remedy.into() }
    }

    /// Places the fault, unless something more exact already has.
    fn at(mut self, node: usize) -> Self {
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

impl Layout {
    /// For a layout that no one file holds. Gives the name at fault, the cause and the remedy.
    pub fn validate(&self) -> Result<(), [String; 3]> {
        validate::layout(self).map_err(|(path, fault)| [path[1].clone(), fault.cause, fault.remedy])
    }
}

impl Mapping {
    /// Reads and validates a mapping. `file` names it in errors, and `env` resolves `${VAR}`.
    pub fn parse(file: &str, text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self, Box<MappingError>> {
        let text = text.trim_start_matches('\u{feff}');
        let written = yaml::parse(text).map_err(|error| MappingError { file: file.into(), ..*error })?;
        let read = || {
            let root = written.resolve(env)?;
            let File { rabbitmq, aws, gateway, exchanges, queues } =
                File::deserialize(&root).map_err(|fault| fault.at(root.id))?;
            let mapping =
                Self { layout: Layout { prefix: aws.prefix.clone(), exchanges, queues }, rabbitmq, aws, gateway };
            validate::mapping(&mapping).map_err(|(path, fault)| fault.at(root.find(&path)))?;
            Ok(mapping)
        };
        read().map_err(|Fault { node, cause, remedy }| {
            let position = node.and_then(|node| yaml::position(text, node));
            let place = node.map(|node| written.place(node)).unwrap_or_default();
            Box::new(MappingError { file: file.into(), position, place, cause, remedy })
        })
    }
}

#[cfg(test)]
pub(crate) mod tests;
