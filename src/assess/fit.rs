//! What the move means for one queue.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fit {
    Moves,
    MovesWithChange,
    Stays,
}

impl Fit {
    pub fn words(self) -> &'static str {
        match self {
            Self::Moves => "moves as it is",
            Self::MovesWithChange => "moves with a change",
            Self::Stays => "stays",
        }
    }
}

/// One way in which a queue differs on SQS.
#[derive(Debug, PartialEq, Serialize)]
pub struct Reason {
    #[serde(skip)]
    pub verdict: Fit,
    pub reason: String,
    pub on_sqs: String,
}

#[derive(Debug, Serialize)]
pub struct QueueAssessment {
    pub name: String,
    pub verdict: Fit,
    /// `None` for a queue that is left out of the mapping.
    pub sqs_queue: Option<String>,
    pub reasons: Vec<Reason>,
}
