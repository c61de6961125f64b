//! What a queue's SQS consumer must do to count as healthy.

use std::{fmt, num::NonZero, str::FromStr, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::duration;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Thresholds {
    /// The messages that it must have handled at the present stage.
    pub min_messages: NonZero<u32>,
    /// The part of its messages that may end in the dead-letter queue.
    pub max_dead_letters: Percent,
    /// How long messages may wait with none being deleted.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub patience: Duration,
}

impl Thresholds {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            min_messages: const { NonZero::new(20).unwrap() },
            max_dead_letters: Percent(1.0),
            patience: Duration::from_secs(90),
        }
    }
}

/// From 0% to 100%.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Percent(f64);

impl Percent {
    pub fn of(self, whole: f64) -> f64 {
        whole * self.0 / 100.0
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let number = number.filter(|number| (0.0..=100.0).contains(number));
        number.map(Self).ok_or_else(|| format!("{text:?} is not a percentage\nwrite it like 1% or 0.5%"))
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

crate::as_text!(Percent);
