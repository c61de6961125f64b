//! How many requests may be in flight. Throttling halves the limit, and it then creeps back.
//! Below one, the limit is the share of the time during which a request may be in flight.

use std::time::{Duration, Instant};

const FLOOR: f64 = 0.02;

pub struct Limit {
    value: f64,
    most: f64,
    /// Calls that began before this were made under the earlier limit, and do not lower it again.
    lowered: Instant,
    not_before: Instant,
}

impl Limit {
    pub fn new(most: u16, now: Instant) -> Self {
        Self { value: most.into(), most: most.into(), lowered: now, not_before: now }
    }

    /// When the next request may start, or `None` if one must end first.
    pub fn next_start(&self, in_flight: usize) -> Option<Instant> {
        (in_flight < self.value.max(1.0) as usize).then_some(self.not_before)
    }

    /// Counts a finished call. Returns whether it was throttled even at the lowest rate.
    pub fn record(&mut self, started: Instant, throttled: bool, in_flight: usize, now: Instant) -> bool {
        let hopeless = throttled && self.value <= FLOOR;
        if !throttled {
            self.value = (self.value + (1.0 / self.value).min(self.value / 10.0)).min(self.most);
        } else if started >= self.lowered {
            self.value = (self.value.min(in_flight as f64 + 1.0) / 2.0).max(FLOOR);
            self.lowered = now;
        }
        let rest = now.saturating_duration_since(started).mul_f64((1.0 / self.value - 1.0).max(0.0));
        self.not_before = now + rest.min(Duration::from_secs(2));
        hopeless
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throttling_lowers_the_rate_once_per_round_and_it_recovers() {
        let (start, call) = (Instant::now(), Duration::from_millis(20));
        let (mut limit, mut now) = (Limit::new(64, start), start + call);
        (0..64).for_each(|done| _ = limit.record(start, true, 63 - done, now));
        assert!(limit.next_start(31).is_some() && limit.next_start(32).is_none());
        let hopeless = (1..30).find(|_| {
            now += call;
            limit.record(now - call, true, 0, now)
        });
        assert!(hopeless.is_some() && limit.next_start(0) > Some(now + call * 10));
        (0..2500).for_each(|_| _ = limit.record(now - call, false, 0, now));
        assert_eq!(limit.next_start(63), Some(now));
    }
}
