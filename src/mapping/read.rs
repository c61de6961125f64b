//! From a file's text to a valid mapping.

use serde::Deserialize;

use super::{Fault, Layout, Mapping, MappingError, file::File, validate, yaml};
use crate::problem::Problem;

impl Layout {
    /// For a layout that no one file holds. Gives the name at fault, and the problem.
    pub fn validate(&self) -> Result<(), (String, Problem)> {
        validate::layout(self).map_err(|(path, fault)| (path[1].clone(), fault.problem))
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
            let (prefix, tags, kms_key) = (aws.prefix.clone(), aws.tags.clone(), aws.kms_key.clone());
            let mapping = Self { layout: Layout { prefix, tags, kms_key, exchanges, queues }, rabbitmq, aws, gateway };
            validate::mapping(&mapping).map_err(|(path, fault)| fault.at(root.find(&path)))?;
            Ok(mapping)
        };
        read().map_err(|Fault { node, problem }| {
            let position = node.and_then(|node| yaml::position(text, node));
            let place = node.map(|node| written.place(node)).unwrap_or_default();
            Box::new(MappingError { file: file.into(), position, place, problem })
        })
    }
}
