//! Exit codes, and the error that is the user's to correct.

use crate::problem::Problem;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    /// Drift, a mismatch, or a refused step.
    No = 3,
}

impl Exit {
    pub fn check(passed: bool) -> Self {
        if passed { Self::Done } else { Self::No }
    }
}

/// The user's arguments or files are at fault.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub Problem);

pub fn bad_input(cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> anyhow::Error {
    BadInput(Problem::new(cause.to_string(), remedy.to_string())).into()
}

pub fn env(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
