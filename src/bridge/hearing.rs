//! What a replica hears from all replicas, itself included: what they have sent, and what the poller found.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::report::{Polled, Report};

/// A replica that has not reported for this long is taken to be gone, and its findings to be stale.
pub const SILENCE: Duration = Duration::from_secs(10);
const FORGOTTEN: Duration = Duration::from_secs(600);

struct Speaker {
    sent: BTreeMap<String, u64>,
    /// When its last two reports came, the earlier first.
    heard_at: [Instant; 2],
}

#[derive(Default)]
pub struct Hearing {
    speakers: HashMap<String, Speaker>,
    /// By SQS queue, what all have sent since each was first heard. A restart takes nothing away.
    pub sent: HashMap<String, u64>,
    pub polled: Arc<Polled>,
    polled_at: Option<Instant>,
}

impl Hearing {
    pub fn hear(&mut self, Report { replica, sent, polled, .. }: Report, now: Instant) {
        let earlier = self.speakers.remove(&replica);
        if let Some(earlier) = &earlier {
            for (queue, count) in &sent {
                *self.sent.entry(queue.clone()).or_default() +=
                    count.saturating_sub(*earlier.sent.get(queue).unwrap_or(&0));
            }
        }
        self.speakers.retain(|_, speaker| now - speaker.heard_at[1] < FORGOTTEN);
        self.speakers
            .insert(replica, Speaker { sent, heard_at: [earlier.map_or(now, |earlier| earlier.heard_at[1]), now] });
        if let Some(polled) = polled {
            (self.polled, self.polled_at) = (polled.into(), Some(now));
        }
    }

    /// `sent` has all that was sent before this time. A report is a little older than its arrival, so
    /// only the one after it is sure to cover that moment.
    pub fn complete_until(&self, now: Instant) -> Option<Instant> {
        let running = self.speakers.values().filter(|speaker| now - speaker.heard_at[1] < SILENCE);
        running.map(|speaker| speaker.heard_at[0]).min()
    }

    /// The replicas that are running, with the one of this name whether it has been heard yet or not.
    pub fn replicas(&self, own_name: &str, now: Instant) -> u32 {
        1 + self
            .speakers
            .iter()
            .filter(|(name, speaker)| *name != own_name && now - speaker.heard_at[1] < SILENCE)
            .count() as u32
    }

    pub fn has_poller(&self, now: Instant) -> bool {
        self.polled_at.is_some_and(|at| now - at < SILENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_outlasts_restarts_and_waits_for_the_slowest_replica() {
        let (start, mut hearing) = (Instant::now(), Hearing::default());
        let time = |second| start + Duration::from_secs(second);
        for (replica, count, second) in [("a", 500, 0), ("a", 510, 1), ("b", 0, 2), ("b", 7, 3), ("b", 9, 4)] {
            hearing.hear(
                Report { replica: replica.into(), sent: [("q".into(), count)].into(), ..Report::default() },
                time(second),
            );
        }
        assert_eq!(hearing.sent["q"], 19);
        assert_eq!(
            [4, 12, 20].map(|second| hearing.complete_until(time(second))),
            [Some(time(0)), Some(time(3)), None]
        );
    }
}
