//! What a topology gives away about the frameworks that use it.

use std::{collections::BTreeMap, ops::Bound};

use super::{
    objects::{QueueInfo, is_ours},
    vhost::Topology,
};
use crate::format::{self, Clues, Framework, Machinery, Recognition};

fn has_start<T>(objects: &BTreeMap<String, T>, start: &str) -> bool {
    objects
        .range::<str, _>((Bound::Included(start), Bound::Unbounded))
        .next()
        .is_some_and(|(name, _)| name.starts_with(start))
}

impl Topology {
    fn with_clues<T>(&self, queue: &QueueInfo, judge: fn(&Clues) -> T) -> T {
        let mut exchanges = Vec::from_iter(self.bindings_of(&queue.name).iter().map(|binding| binding.source.as_str()));
        exchanges.dedup();
        judge(&Clues {
            queue: &queue.name,
            exchanges: &exchanges,
            clients: self.clients.get(&queue.name).map_or("", String::as_str),
            is_polled: queue.is_polled(),
            has_name: &|start| has_start(&self.queues, start) || has_start(&self.exchanges, start),
            queue_endings: &|start| {
                let later = self.queues.range::<str, _>((Bound::Included(start), Bound::Unbounded));
                later.map_while(|(name, _)| Some(name.strip_prefix(start)?.to_owned())).take(8).collect()
            },
        })
    }

    /// The framework that the queue's consumers seem to use.
    pub fn framework(&self, queue: &QueueInfo) -> Option<(&'static Framework, Recognition)> {
        self.with_clues(queue, format::recognise)
    }

    /// Whose machinery the queue is, if anyone's.
    pub fn machinery(&self, queue: &QueueInfo) -> Option<(&'static Framework, Machinery)> {
        self.with_clues(queue, format::machinery)
    }

    /// Whether the queue is one that a mapping is not expected to have.
    pub fn is_incidental(&self, queue: &str) -> bool {
        is_ours(queue) || self.queues.get(queue).is_some_and(|queue| self.machinery(queue).is_some())
    }
}
