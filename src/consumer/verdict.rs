//! A verdict on a consumer, and its evidence.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::mapping::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It has handled enough messages, keeps up, and dead-letters no more than allowed.
    Healthy,
    /// Too little traffic to say.
    Unproven,
    /// It handles messages, but the backlog keeps growing.
    Behind,
    /// It receives and does not delete, or dead-letters too many.
    Failing,
    /// Messages wait and nobody receives them.
    Absent,
}

impl Verdict {
    pub const ALL: [Self; 5] = [Self::Healthy, Self::Unproven, Self::Behind, Self::Failing, Self::Absent];

    pub fn is_broken(self) -> bool {
        matches!(self, Self::Failing | Self::Absent)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unproven => "unproven",
            Self::Behind => "behind",
            Self::Failing => "failing",
            Self::Absent => "absent",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// The figures behind the verdict, in words.
    pub evidence: String,
    /// The stage that it is about.
    pub stage: Stage,
    /// What the consumer has certainly handled at this stage.
    pub handled: u64,
    /// Whether the latest counts show it at work, or with nothing to do.
    pub is_working: bool,
    /// Whether it is broken, or may be as far as counts that lag can show. A take then steps back.
    pub is_suspect: bool,
    /// Whether it has been broken for so long that no lag of the counts can explain it.
    pub is_confirmed: bool,
}
