//! What the applied state remembers of moves: who made them, which queues are held, and promotions.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::mapping::Stage;

/// The history keeps this many moves of one queue each, or else only the latest change.
const REMEMBERED_MOVES: usize = 2000;
const REMEMBERED_CHANGES: usize = 300;

/// The stage that a command asks for, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub stage: Stage,
    pub why: String,
    /// Whether the queue keeps its applied settings and bindings, and does not get the mapping's.
    pub keeps_settings: bool,
}

/// By queue.
pub type Moves = BTreeMap<String, Move>;

/// Who did something, when and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    /// Seconds since 1970.
    pub at: u64,
    pub by: String,
    pub why: String,
}

/// Records that a queue was taken back. `apply` does not move a held queue forwards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub from: Stage,
    #[serde(flatten)]
    pub signature: Signature,
}

impl Hold {
    pub fn description(&self) -> String {
        let Signature { at, by, why } = &self.signature;
        format!("{by} took it back from {} at {} ({why})", self.from, crate::utc(*at))
    }
}

/// A `promote` that has not ended for this queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promotion {
    pub to: Stage,
    /// If there were dead letters when it began: that time, which tells the new ones from them.
    pub old_dead_letters_until: Option<u64>,
    /// Whether the queue could not be shared when it began. Its exclusive consumer may have stopped since.
    pub moves_whole: bool,
    /// Why it is taking the queue back.
    pub failure: Option<String>,
}

/// Queues that made the same move in one change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moved {
    pub queues: Vec<String>,
    pub from: Stage,
    pub to: Stage,
    #[serde(flatten)]
    pub signature: Signature,
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History(pub Vec<Moved>);

impl History {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, queue: &str, from: Stage, to: Stage, signature: Signature) {
        let mut of_this_change = self.0.iter_mut().rev().take_while(|moved| moved.signature.at == signature.at);
        let is_latest_move = |moved: &&mut Moved| (moved.from, moved.to, &moved.signature) == (from, to, &signature);
        match of_this_change
            .find(is_latest_move)
            .filter(|moved| moved.queues.last().is_some_and(|last| **last < *queue))
        {
            Some(moved) => moved.queues.push(queue.into()),
            None => self.0.push(Moved { queues: vec![queue.into()], from, to, signature }),
        }
    }

    /// Forgets the oldest changes that are past the limits.
    pub(super) fn trim(&mut self) {
        let (latest, mut moves) = (self.0.last().map(|moved| moved.signature.at), 0);
        let kept = self.0.iter().rev().enumerate().take_while(|(count, moved)| {
            moves += moved.queues.len();
            *count < REMEMBERED_CHANGES && moves <= REMEMBERED_MOVES || Some(moved.signature.at) == latest
        });
        let kept = kept.count();
        self.0.drain(..self.0.len() - kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_is_bounded_and_keeps_the_latest_change_whole() {
        let mut history = History::default();
        let mut change = |at, queues: usize| {
            for queue in 0..queues {
                history.add(
                    &format!("{queue:05}"),
                    Stage::RabbitMq,
                    Stage::FULL,
                    Signature { at, ..Signature::default() },
                );
            }
            history.trim();
            (history.0.len(), history.0.iter().map(|moved| moved.queues.len()).sum::<usize>())
        };
        assert_eq!((1..1000).map(|at| change(at, 1)).last(), Some((REMEMBERED_CHANGES, REMEMBERED_CHANGES)));
        assert_eq!(change(1000, 1900), (101, REMEMBERED_MOVES));
        assert_eq!(change(1001, 5000), (1, 5000));
    }
}
