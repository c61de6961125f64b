//! When producers were last seen to publish over AMQP. The broker keeps only counters, so a sighting is
//! a counter's value and the time at which it was first seen to have that value.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    mapping::{Layout, Stage},
    topology::Topology,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    count: u64,
    /// Nothing was published after this time, in seconds since 1970.
    pub quiet_since: u64,
    /// Whether something was published just before it. If not, that is when hopgate began to look.
    pub was_seen: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sightings {
    pub exchanges: BTreeMap<String, Sighting>,
    /// Work queues, queues that hopgate takes everything from, and live taps.
    pub queues: BTreeMap<String, Sighting>,
}

type ByName = BTreeMap<String, Sighting>;

/// Of several records of the same counter, the one that has known this value longest counts.
fn sight<'a>(counts: impl Iterator<Item = (&'a String, u64, f64)>, earlier: &[&ByName], now: u64) -> ByName {
    let sightings = counts.map(|(name, count, rate)| {
        let known = || earlier.iter().filter_map(|sightings| sightings.get(name));
        let unchanged = known().filter(|known| known.count == count).min_by_key(|known| known.quiet_since);
        let was_seen = rate > 0.0 || count > 0 && known().next().is_some();
        (name.clone(), unchanged.copied().unwrap_or(Sighting { count, quiet_since: now, was_seen }))
    });
    sightings.collect()
}

impl Sightings {
    pub(super) fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty()
    }

    /// From the broker's present counters, and from what was seen earlier. `taps` are the live ones.
    pub fn new<'a>(
        layout: &'a Layout,
        topology: &Topology,
        taps: impl Iterator<Item = &'a String>,
        earlier: &[&Self],
        now: u64,
    ) -> Self {
        let exchanges = layout.exchanges.keys().filter_map(|name| {
            let stats = topology.exchanges.get(name)?.message_stats;
            Some((name, stats.publish_in, stats.publish_in_details.rate))
        });
        let queues = layout.queues.iter().filter(|(_, queue)| queue.bindings.is_empty() || queue.stage >= Stage::FULL);
        // A dead letter that arrives is not counted as a publish, but it is acked in the end.
        let queues = queues.map(|(name, _)| name).chain(taps).filter_map(|name| {
            let stats = topology.queues.get(name)?.message_stats;
            Some((name, stats.publish.max(stats.ack), stats.publish_details.rate))
        });
        Self {
            exchanges: sight(exchanges, &Vec::from_iter(earlier.iter().map(|all| &all.exchanges)), now),
            queues: sight(queues, &Vec::from_iter(earlier.iter().map(|all| &all.queues)), now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quiet_lasts_for_as_long_as_the_counter_stands_still() {
        let (name, mut known) = ("x".to_owned(), ByName::new());
        let seen = [(7, 10), (7, 20), (9, 30), (9, 40), (0, 50)].map(|(count, now)| {
            known = sight([(&name, count, 0.0)].into_iter(), &[&known], now);
            (known[&name].quiet_since, known[&name].was_seen)
        });
        assert_eq!(seen, [(10, false), (10, false), (30, true), (30, true), (50, false)]);
    }
}
