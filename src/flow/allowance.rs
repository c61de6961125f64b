//! A replica's part of the rate at which the account may publish to SNS. Live traffic comes first.

use std::time::{Duration, Instant};

/// What a pause saves up, so that late timers do not lower the rate.
const SAVED: Duration = Duration::from_millis(50);
/// How far live traffic may run ahead of the rate. Mirrors wait for as long as it does.
const HEAD_START: Duration = Duration::from_millis(200);
/// The most that mirrors wait for live traffic which no rate holds back.
const MAX_DEBT: Duration = Duration::from_secs(1);

/// In messages a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Unlimited,
    /// For all traffic together.
    Limit(f64),
    /// A quota that is only assumed. Mirrors stay within half of it, and within what live traffic leaves.
    AssumedQuota(f64),
}

pub struct Allowance {
    pub rate: Rate,
    /// When all that was published, and all that mirrors published, is paid for.
    all_paid: Instant,
    mirrors_paid: Instant,
}

impl Allowance {
    pub fn new(now: Instant) -> Self {
        Self { rate: Rate::Unlimited, all_paid: now, mirrors_paid: now }
    }

    /// When to ask again, if the route may not publish now.
    pub fn wait_until(&self, is_mirror: bool, now: Instant) -> Option<Instant> {
        let turn = match self.rate {
            Rate::Unlimited => return None,
            _ if is_mirror => self.all_paid.max(self.mirrors_paid),
            Rate::Limit(_) => self.all_paid.checked_sub(HEAD_START)?,
            Rate::AssumedQuota(_) => return None,
        };
        (turn > now).then_some(turn)
    }

    pub fn spend(&mut self, messages: usize, is_mirror: bool, now: Instant) {
        let (Rate::Limit(rate) | Rate::AssumedQuota(rate)) = self.rate else { return };
        let (cost, earliest) = (Duration::from_secs_f64(messages as f64 / rate), now.checked_sub(SAVED).unwrap_or(now));
        self.all_paid = self.all_paid.max(earliest) + cost;
        match self.rate {
            Rate::AssumedQuota(_) if is_mirror => self.mirrors_paid = self.mirrors_paid.max(earliest) + cost * 2,
            Rate::AssumedQuota(_) => self.all_paid = self.all_paid.min(now + MAX_DEBT),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What live traffic and a mirror with an endless backlog publish a second, over a minute.
    fn published(rate: Rate, live_rate: usize) -> [usize; 2] {
        let (start, mut sent) = (Instant::now(), [0, 0]);
        let mut allowance = Allowance { rate, ..Allowance::new(start) };
        for millis in 0..60_000 {
            let now = start + Duration::from_millis(millis as u64);
            for (route, has_batch) in [(1, true), (0, sent[0] + 10 <= live_rate * millis / 1000)] {
                if has_batch && allowance.wait_until(route == 1, now).is_none() {
                    allowance.spend(10, route == 1, now);
                    sent[route] += 10;
                }
            }
        }
        sent.map(|count| (count + 300) / 600 * 10)
    }

    #[test]
    fn mirrors_get_what_live_traffic_leaves() {
        assert_eq!(published(Rate::AssumedQuota(300.0), 0), [0, 150]);
        assert_eq!(published(Rate::AssumedQuota(300.0), 200), [200, 100]);
        assert_eq!(published(Rate::AssumedQuota(300.0), 2000), [2000, 0]);
        assert_eq!(published(Rate::Limit(500.0), 100), [100, 400]);
        assert_eq!(published(Rate::Limit(500.0), 2000), [500, 0]);
    }
}
