//! Holds a take at its share of a queue's flow. The flow earns credit, and each message taken costs one.
//!
//! While the queue is nearly empty, producers set the flow, and each delivery to anyone earns the
//! share. Behind a backlog the flow is mostly an echo of what hopgate takes, which the broker reports
//! seconds late, so a large share would need minutes to build up. There the old consumers set the
//! pace, and each of their deliveries earns share / (1 - share).

use std::time::{Duration, Instant};

/// Seconds over which to spread counters that the broker updates in steps.
const SMOOTHING: f64 = 3.0;
/// Without fresh counters for this long, the old consumers get everything.
const STALE: Duration = Duration::from_secs(5);
/// Until then, an earlier session's deliveries may still be reported, and would look like old consumers'.
const WARM_UP: Duration = Duration::from_secs(6);
/// Credit saved up is limited, so that a pause is not followed by a long run at 100%.
const SAVED_SECONDS: f64 = 2.0;
const SAVED_MESSAGES: f64 = 10.0;
/// A backlog is more than this many messages, and more than a second's flow.
const MIN_BACKLOG: f64 = 20.0;

/// The broker's counts of deliveries, as of one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deliveries {
    pub all: u64,
    /// Those to this session's channel.
    pub ours: u64,
    /// Of `all`, a second.
    pub rate: f64,
}

struct Meter {
    last: Deliveries,
    started: Instant,
    read_at: Instant,
    advanced_at: Instant,
    /// Reported and not yet turned into credit: deliveries to anyone, and to the old consumers.
    pending: [f64; 2],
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
    pub fn counters(&mut self, counts: Deliveries, now: Instant) {
        // The counters restart with the broker's nodes.
        match self.meter.as_mut().filter(|meter| now < meter.read_at + STALE && counts.all >= meter.last.all) {
            Some(meter) => {
                let all = (counts.all - meter.last.all) as f64;
                let theirs = if now < meter.started + WARM_UP {
                    0.0
                } else {
                    all - (counts.ours as f64 - meter.last.ours as f64)
                };
                (meter.pending, meter.last, meter.read_at) =
                    ([meter.pending[0] + all, meter.pending[1] + theirs], counts, now);
            }
            None => {
                let pending = [counts.rate.max(0.0) * SMOOTHING, 0.0];
                (self.meter, self.credit) =
                    (Some(Meter { last: counts, started: now, read_at: now, advanced_at: now, pending }), 0.0);
            }
        }
    }

    /// Takes in the queue's exact backlog, and earns the credit for the time since the last call.
    pub fn backlog(&mut self, ready: u64, now: Instant) {
        let Some(meter) = &mut self.meter else { return };
        let seconds =
            now.saturating_duration_since(std::mem::replace(&mut meter.advanced_at, now)).as_secs_f64().min(SMOOTHING);
        let [all, theirs] = meter.pending.map(|pending| pending / SMOOTHING);
        meter.pending = meter.pending.map(|pending| pending * (1.0 - seconds / SMOOTHING));
        let behind = ready as f64 > all.max(MIN_BACKLOG) && now >= meter.started + WARM_UP;
        let earning = self.fraction * if behind { theirs / (1.0 - self.fraction) } else { all };
        self.credit =
            (self.credit + earning * seconds).min(SAVED_MESSAGES + SAVED_SECONDS * self.fraction * all.max(earning));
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
    fn simulate(percent: u8, mut ready: u64, publishes: u64, old_capacity: u64) -> f64 {
        let (start, mut share) = (Instant::now(), Share::new(percent));
        let (mut actual, mut reported, mut counted) = (Deliveries::default(), Deliveries::default(), [0.0; 2]);
        // Ten steps a second. The share starts with the load, and is measured from 20 s.
        for step in 0..800 {
            let now = start + Duration::from_millis(100 * step);
            if step % 50 == 29 {
                reported = Deliveries { rate: (actual.all - reported.all) as f64 / 5.0, ..actual };
            }
            if step % 10 == 0 {
                share.counters(reported, now);
            }
            if step % 2 == 0 {
                share.backlog(ready, now);
            }
            ready += publishes / 10;
            let ours = ready.min(share.allowance(now).into());
            let theirs = (ready - ours).min(old_capacity / 10);
            (0..ours).for_each(|_| share.took_one());
            (ready, actual.all, actual.ours) = (ready - ours - theirs, actual.all + ours + theirs, actual.ours + ours);
            if step >= 200 {
                counted = [counted[0] + ours as f64, counted[1] + theirs as f64];
            }
        }
        100.0 * counted[0] / (counted[0] + counted[1])
    }

    #[test]
    fn a_share_holds_with_and_without_a_backlog() {
        for percent in [1, 5, 25, 50, 90, 99] {
            for (ready, publishes, old_capacity) in
                [(0, 200, 100_000), (0, 5000, 100_000), (1_000_000, 200, 50), (1_000_000, 0, 20), (0, 200, 50)]
            {
                let taken = simulate(percent, ready, publishes, old_capacity);
                assert!(
                    (taken - f64::from(percent)).abs() < 2.0,
                    "{taken} for {percent}% of {publishes}/s behind {ready}"
                );
            }
        }
    }

    #[test]
    fn without_the_management_api_nothing_is_taken() {
        let (now, mut share) = (Instant::now(), Share::new(50));
        share.counters(Deliveries { rate: 100.0, ..Deliveries::default() }, now);
        share.backlog(0, now + Duration::from_secs(1));
        assert_eq!(share.allowance(now + Duration::from_secs(1)), 50);
        assert_eq!(share.allowance(now + STALE), 0);
    }
}
