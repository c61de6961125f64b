//! How many requests may be in flight. Throttling halves the limit, and it then creeps back, or
//! once throttling has stopped, doubles twice a second. Below one, the limit is the share of the time
//! during which a request may be in flight.

use std::time::{Duration, Instant};

const FLOOR: f64 = 0.02;
/// After this long without throttling, it is taken to have stopped.
const CALM: Duration = Duration::from_secs(2);

pub struct Limit {
    value: f64,
    most: f64,
    /// Calls that began before this were made under the earlier limit, and do not lower it again.
    lowered: Instant,
    /// When a call was last throttled, and the limit after that.
    throttled: (Instant, f64),
    not_before: Instant,
}

impl Limit {
    pub fn new(most: u16, now: Instant) -> Self {
        Self { value: most.into(), most: most.into(), lowered: now, throttled: (now, most.into()), not_before: now }
    }

    /// When the next request may start, or `None` if one must end first.
    pub fn next_start(&self, in_flight: usize) -> Option<Instant> {
        (in_flight < self.value.max(1.0) as usize).then_some(self.not_before)
    }

    /// Counts a finished call. Returns whether it was throttled even at the lowest rate.
    pub fn record(&mut self, started: Instant, throttled: bool, in_flight: usize, now: Instant) -> bool {
        let hopeless = throttled && self.value <= FLOOR;
        if !throttled {
            let (at, from) = self.throttled;
            let doubled = from * 4f64.powf(now.saturating_duration_since(at + CALM).as_secs_f64());
            self.value = (self.value + (1.0 / self.value).min(self.value / 10.0)).max(doubled).min(self.most);
        } else if started >= self.lowered {
            self.value = (self.value.min(in_flight as f64 + 1.0) / 2.0).max(FLOOR);
            self.lowered = now;
        }
        if throttled {
            self.throttled = (now, self.value);
        }
        let rest = now.saturating_duration_since(started).mul_f64((1.0 / self.value - 1.0).max(0.0));
        self.not_before = now + rest.min(CALM / 2);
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

    #[test]
    fn recovery_takes_seconds_however_slow_the_calls_are() {
        for call in [5, 200, 1000].map(Duration::from_millis) {
            let mut now = Instant::now();
            let mut limit = Limit::new(400, now);
            while !limit.record(now, true, 0, now + call) {
                now += call;
            }
            let calm = now;
            while limit.next_start(399).is_none() {
                let start = limit.next_start(0).unwrap().max(now);
                now = start + call;
                limit.record(start, false, 0, now);
            }
            assert!(now - calm < Duration::from_secs(12), "{:?} with calls of {call:?}", now - calm);
        }
    }
}
