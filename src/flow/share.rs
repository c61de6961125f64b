//! Holds a take at its share of a queue's flow. Each message that leaves the queue, to anyone, earns
//! that fraction of a credit, and each one that hopgate takes costs a whole one.
//!
//! What left is what was published less what the backlog grew by. The broker's count of deliveries
//! would be simpler, but it lags by seconds, and under a backlog it mostly echoes hopgate's own
//! takes, so a large share would need minutes to build up. It serves as a floor, for messages that
//! the publish count misses, such as dead letters.

use std::time::{Duration, Instant};

/// Smooths counters that the broker updates every few seconds.
const SMOOTHING: f64 = 3.0;
/// Without fresh counters for this long, the old consumers get everything.
const STALE: Duration = Duration::from_secs(5);
/// Credit saved up is limited, so that a purge or a pause is not followed by a long run at 100%.
const SAVED_SECONDS: f64 = 5.0;
const SAVED_MESSAGES: f64 = 20.0;

/// A counter of the broker's, and its rate.
pub type Reading = (u64, f64);

struct Smoothed {
    last: u64,
    /// Counted by the broker, and not yet passed on.
    behind: f64,
    total: f64,
}

impl Smoothed {
    fn new((count, rate): Reading) -> Self {
        Self { last: count, behind: rate.max(0.0) * SMOOTHING, total: 0.0 }
    }

    fn read(&mut self, (count, _): Reading) {
        // The broker's counters restart with its nodes.
        self.behind += count.saturating_sub(self.last) as f64;
        self.last = count;
    }

    fn advance(&mut self, seconds: f64) {
        let step = self.behind * (seconds / SMOOTHING).min(1.0);
        self.behind -= step;
        self.total += step;
    }
}

struct Meter {
    published: Smoothed,
    delivered: Smoothed,
    read_at: Instant,
    advanced_at: Instant,
    first_ready: Option<u64>,
    flow: f64,
}

pub struct Share {
    fraction: f64,
    credit: f64,
    meter: Option<Meter>,
}

impl Share {
    pub fn new(percent: u8) -> Self {
        Self { fraction: f64::from(percent) / 100.0, credit: 0.0, meter: None }
    }

    /// Takes in the management API's counters.
    pub fn counters(&mut self, published: Reading, delivered: Reading, now: Instant) {
        match self.meter.as_mut().filter(|meter| now < meter.read_at + STALE) {
            Some(meter) => {
                meter.published.read(published);
                meter.delivered.read(delivered);
                meter.read_at = now;
            }
            None => {
                let (published, delivered) = (Smoothed::new(published), Smoothed::new(delivered));
                self.meter =
                    Some(Meter { published, delivered, read_at: now, advanced_at: now, first_ready: None, flow: 0.0 });
                self.credit = 0.0;
            }
        }
    }

    /// Takes in the queue's exact backlog.
    pub fn backlog(&mut self, ready: u64, now: Instant) {
        let Some(meter) = &mut self.meter else { return };
        let seconds = now.saturating_duration_since(std::mem::replace(&mut meter.advanced_at, now)).as_secs_f64();
        meter.published.advance(seconds);
        meter.delivered.advance(seconds);
        let growth = ready as f64 - *meter.first_ready.get_or_insert(ready) as f64;
        meter.published.total = meter.published.total.max(meter.delivered.total + growth);
        let flow = meter.published.total - growth;
        let rate = meter.published.behind.max(meter.delivered.behind) / SMOOTHING;
        self.credit += self.fraction * (flow - std::mem::replace(&mut meter.flow, flow));
        self.credit = self.credit.min(SAVED_MESSAGES + SAVED_SECONDS * rate);
    }

    pub fn took_one(&mut self) {
        self.credit -= 1.0;
    }

    /// The messages that may be taken now.
    pub fn allowance(&self, now: Instant) -> u16 {
        if self.meter.as_ref().is_some_and(|meter| now < meter.read_at + STALE) { self.credit as u16 } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The per cent taken in a minute, with counters that the broker updates every five seconds.
    fn simulate(percent: u8, mut ready: u64, publishes: u64, old_capacity: u64, first_publish: u64) -> f64 {
        let (start, mut share) = (Instant::now(), Share::new(percent));
        let (mut published, mut delivered, mut reported, mut counted) = (0, 0, [(0, 0.0); 2], [0.0; 2]);
        // Ten steps a second. The share starts after 12 s, and is measured from 32 s.
        for step in 0..920 {
            let (now, publishes) =
                (start + Duration::from_millis(100 * step), if step < first_publish { 0 } else { publishes });
            if step % 50 == 3 {
                reported[0] = (published, (published - reported[0].0) as f64 / 5.0);
            } else if step % 50 == 29 {
                reported[1] = (delivered, (delivered - reported[1].0) as f64 / 5.0);
            }
            if step >= 120 && step % 10 == 0 {
                share.counters(reported[0], reported[1], now);
            }
            if step % 2 == 0 {
                share.backlog(ready, now);
            }
            ready += publishes / 10;
            let ours = ready.min(share.allowance(now).into());
            let theirs = (ready - ours).min(old_capacity / 10);
            (0..ours).for_each(|_| share.took_one());
            ready -= ours + theirs;
            (published, delivered) = (published + publishes / 10, delivered + ours + theirs);
            if step >= 320 {
                counted = [counted[0] + ours as f64, counted[1] + theirs as f64];
            }
        }
        100.0 * counted[0] / (counted[0] + counted[1])
    }

    #[test]
    fn a_share_holds_with_and_without_a_backlog() {
        for percent in [1, 5, 25, 50, 90, 99] {
            for (ready, publishes, old_capacity) in
                [(0, 200, 100_000), (0, 5000, 100_000), (1_000_000, 200, 50), (1_000_000, 0, 20)]
            {
                for first_publish in [0, 110] {
                    let taken = simulate(percent, ready, publishes, old_capacity, first_publish);
                    assert!(
                        (taken - f64::from(percent)).abs() < 2.0,
                        "{taken} for {percent}% of {publishes}/s behind {ready}"
                    );
                }
            }
        }
    }

    #[test]
    fn without_the_management_api_nothing_is_taken() {
        let (now, mut share) = (Instant::now(), Share::new(50));
        share.counters((0, 100.0), (0, 100.0), now);
        share.backlog(0, now + Duration::from_secs(1));
        assert_eq!(share.allowance(now + Duration::from_secs(1)), 50);
        assert_eq!(share.allowance(now + STALE), 0);
    }
}
