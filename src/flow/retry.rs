//! When to try again: exponential backoff with full jitter, within a budget. A retry that finds the
//! budget spent waits for it; nothing is ever given up.

use std::{
    num::NonZero,
    time::{Duration, Instant},
};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{breaker::Percent, duration};

/// The most retries that can be saved up.
const BURST: f64 = 200.0;

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RetrySettings {
    /// The first delay's upper bound.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub initial: Duration,
    /// The longest delay.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub max: Duration,
    /// Retries earned, as a share of the messages that AWS accepts.
    pub budget: Percent,
    /// Retries earned each second in any case.
    pub min_per_second: NonZero<u32>,
}

impl Default for RetrySettings {
    fn default() -> Self {
        Self {
            initial: Duration::from_millis(50),
            max: Duration::from_secs(5),
            budget: Percent(20),
            min_per_second: const { NonZero::new(50).unwrap() },
        }
    }
}

impl RetrySettings {
    /// The wait after `failures` failures in a row.
    pub fn delay(&self, failures: u32, rng: &mut fastrand::Rng) -> Duration {
        let ceiling = self.initial.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        ceiling.min(self.max).mul_f64(rng.f64())
    }
}

pub struct Budget {
    settings: RetrySettings,
    balance: f64,
    updated: Instant,
}

impl Budget {
    pub fn new(settings: RetrySettings, now: Instant) -> Self {
        Self { settings, balance: BURST, updated: now }
    }

    pub fn earn(&mut self, accepted: usize) {
        self.balance = (self.balance + self.settings.budget.of(accepted as f64)).min(BURST);
    }

    /// Pays for one retry, or says when to ask again.
    pub fn spend(&mut self, now: Instant) -> Result<(), Instant> {
        let rate = f64::from(self.settings.min_per_second.get());
        self.balance = (self.balance + now.saturating_duration_since(self.updated).as_secs_f64() * rate).min(BURST);
        self.updated = self.updated.max(now);
        if self.balance < 1.0 {
            return Err(now + Duration::from_secs_f64(1.0 / rate));
        }
        self.balance -= 1.0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_spread_over_a_doubling_and_capped_range() {
        let (settings, rng) = (RetrySettings::default(), &mut fastrand::Rng::with_seed(1));
        for (failures, ceiling) in [(1, 50), (2, 100), (5, 800), (8, 5000), (u32::MAX, 5000)] {
            let delays: Vec<_> = (0..500).map(|_| settings.delay(failures, rng).as_millis()).collect();
            assert!(*delays.iter().min().unwrap() < ceiling / 10);
            assert!((ceiling * 9 / 10..=ceiling).contains(delays.iter().max().unwrap()));
        }
    }

    #[test]
    fn the_budget_grows_with_successes_and_with_time() {
        let now = Instant::now();
        let mut budget = Budget::new(RetrySettings::default(), now);
        let spend_all = |budget: &mut Budget, at| std::iter::from_fn(|| budget.spend(at).ok()).count();
        assert_eq!(spend_all(&mut budget, now), 200);
        budget.earn(100);
        assert_eq!(spend_all(&mut budget, now), 20);
        assert_eq!(spend_all(&mut budget, now + Duration::from_secs(1)), 50);
    }
}
