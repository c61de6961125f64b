//! What a plan tells the user.

use std::fmt;

use serde::Serialize;

use crate::problem::Problem;

/// Something to tell the user about one queue or exchange.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub about: String,
    pub text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remedy: String,
    /// For a refusal: whether waiting, or stopping the old consumers, will end it.
    #[serde(skip)]
    pub will_pass: bool,
}

impl Finding {
    pub fn new(about: &str, text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { about: about.into(), text: text.into(), remedy: remedy.into(), will_pass: false }
    }

    pub fn passing(self) -> Self {
        Self { will_pass: true, ..self }
    }

    pub fn of(about: &str, problem: Problem) -> Self {
        Self::new(about, problem.cause, problem.remedy)
    }
}

/// As one line of a log.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.remedy.is_empty() { "" } else { "; " };
        write!(f, "{}: {}{separator}{}", self.about, self.text, self.remedy)
    }
}

/// A check said no, and nothing was changed because of it.
#[derive(Debug, thiserror::Error)]
#[error("refused{}", .0.iter().take(1).map(|refusal| format!(": {refusal}")).collect::<String>())]
pub struct Refused(pub Vec<Finding>);

impl Refused {
    pub fn error(about: &str, text: impl Into<String>, remedy: impl Into<String>) -> anyhow::Error {
        Self(vec![Finding::new(about, text, remedy)]).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Remove,
}

/// One line of a plan.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub action: Action,
    /// `aws` or `rabbitmq`.
    pub system: &'static str,
    pub what: String,
}

impl Change {
    pub(super) fn broker(action: Action, what: String) -> Self {
        Self { action, system: "rabbitmq", what }
    }
}
