//! The one form of an error that a person has to act on.

use std::fmt;

use serde::Serialize;

const HELP: &str = "\nhelp: ";

/// What is wrong, and what to do about it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, thiserror::Error)]
pub struct Problem {
    pub cause: String,
    /// Empty if there is nothing to do but wait.
    pub remedy: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    /// Any error with its causes, and the remedy that it ends in.
    pub fn of(error: &dyn fmt::Display) -> Self {
        let text = format!("{error:#}");
        text.split_once(HELP).map_or_else(|| Self::new(&text, ""), |(cause, remedy)| Self::new(cause, remedy))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        if self.remedy.is_empty() { Ok(()) } else { write!(f, "{HELP}{}", self.remedy) }
    }
}

/// An error, with its causes and its remedy, as one line of a log or a report.
pub fn one_line(error: &dyn fmt::Display) -> String {
    format!("{error:#}").replace(HELP, "; ")
}
