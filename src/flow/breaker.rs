//! The circuit breaker. Rates over a sliding window catch a brownout. A run of failures catches an
//! outage, also when the window is still full of successes or there is little traffic.

use std::{
    collections::VecDeque,
    num::NonZero,
    time::{Duration, Instant},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::duration;

/// A run must last this long, so that a burst of parallel calls failing together is not one.
const MIN_RUN: Duration = Duration::from_secs(1);
/// A time window is kept in this many parts, so that its memory is constant.
const TIME_BUCKETS: u32 = 10;

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Percent(pub u8);

impl Percent {
    pub fn of(self, whole: f64) -> f64 {
        whole * f64::from(self.0) / 100.0
    }
}

impl TryFrom<String> for Percent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let percent = text
            .strip_suffix('%')
            .and_then(|number| number.trim().parse().ok())
            .filter(|percent| (1..=100).contains(percent));
        percent.map(Self).ok_or_else(|| format!("{text:?} is not a percentage\nwrite a whole one, from 1% to 100%"))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub enum Window {
    Calls(u16),
    Time(Duration),
}

impl TryFrom<String> for Window {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let calls = text.strip_suffix("calls").and_then(|count| count.trim().parse().ok()).map(Self::Calls);
        let window = calls.or_else(|| duration::parse(&text).ok().filter(|time| !time.is_zero()).map(Self::Time));
        window
            .ok_or_else(|| format!("{text:?} is not a window\nwrite a time such as 10s, or a count such as 100 calls"))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct BreakerSettings {
    /// A time, or a count such as 100 calls.
    pub window: Window,
    /// Calls in the window before its rates count.
    pub min_calls: NonZero<u32>,
    /// Opens it.
    pub failure_rate: Percent,
    /// What counts as slow.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub slow_call: Duration,
    /// Opens it.
    pub slow_call_rate: Percent,
    /// Open it, if they span a second.
    pub consecutive_failures: NonZero<u32>,
    /// The wait before a probe.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub open_for: Duration,
    /// Successful probes, made one at a time, that close the breaker again.
    pub probes: NonZero<u32>,
}

impl Default for BreakerSettings {
    fn default() -> Self {
        Self {
            window: Window::Time(Duration::from_secs(10)),
            min_calls: const { NonZero::new(20).unwrap() },
            failure_rate: Percent(50),
            slow_call: Duration::from_secs(5),
            slow_call_rate: Percent(80),
            consecutive_failures: const { NonZero::new(5).unwrap() },
            open_for: Duration::from_secs(5),
            probes: const { NonZero::new(3).unwrap() },
        }
    }
}

impl BreakerSettings {
    pub fn can_open(&self) -> bool {
        !matches!(self.window, Window::Calls(calls) if u32::from(calls) < self.min_calls.get())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BreakerState {
    Closed,
    HalfOpen,
    Open,
}

/// Leave to make one call. Its result counts only if the state has not changed since.
#[derive(Debug)]
pub struct Permit {
    epoch: u64,
    started: Instant,
}

#[derive(Clone, Copy)]
enum State {
    Closed,
    Open {
        until: Instant,
    },
    /// A probe whose result never comes stops blocking others at `busy_until`.
    HalfOpen {
        passed: u32,
        busy_until: Instant,
    },
}

struct Bucket {
    started: Instant,
    /// Calls, failures and slow calls.
    counts: [u32; 3],
}

pub struct Breaker {
    settings: BreakerSettings,
    state: State,
    epoch: u64,
    buckets: VecDeque<Bucket>,
    totals: [u32; 3],
    /// The length and the start of the current run of failures.
    run: Option<(u32, Instant)>,
}

impl Breaker {
    pub fn new(settings: BreakerSettings) -> Self {
        Self { settings, state: State::Closed, epoch: 0, buckets: VecDeque::new(), totals: [0; 3], run: None }
    }

    pub fn state(&self, now: Instant) -> BreakerState {
        match self.state {
            State::Closed => BreakerState::Closed,
            State::Open { until } if now < until => BreakerState::Open,
            _ => BreakerState::HalfOpen,
        }
    }

    pub fn permit(&mut self, now: Instant) -> Option<Permit> {
        let passed = match self.state {
            State::Closed => return Some(Permit { epoch: self.epoch, started: now }),
            State::Open { until } | State::HalfOpen { busy_until: until, .. } if now < until => return None,
            State::Open { .. } => 0,
            State::HalfOpen { passed, .. } => passed,
        };
        self.state = State::HalfOpen { passed, busy_until: now + self.settings.slow_call + self.settings.open_for };
        Some(Permit { epoch: self.epoch, started: now })
    }

    /// Counts a call's result. Returns the new state if that opened or closed the breaker.
    pub fn record(&mut self, permit: Permit, failed: bool, now: Instant) -> Option<BreakerState> {
        if permit.epoch != self.epoch {
            return None;
        }
        let slow = now.saturating_duration_since(permit.started) >= self.settings.slow_call;
        let open = State::Open { until: now + self.settings.open_for };
        let next = match self.state {
            State::HalfOpen { .. } if failed || slow => open,
            State::HalfOpen { passed, .. } if passed + 1 >= self.settings.probes.get() => State::Closed,
            State::HalfOpen { passed, .. } => {
                self.state = State::HalfOpen { passed: passed + 1, busy_until: now };
                return None;
            }
            _ => self.trips(failed, slow, now).then_some(open)?,
        };
        *self = Self { state: next, epoch: self.epoch + 1, ..Self::new(self.settings) };
        Some(self.state(now))
    }

    fn trips(&mut self, failed: bool, slow: bool, now: Instant) -> bool {
        let settings = self.settings;
        self.slide([1, failed.into(), slow.into()], now);
        self.run = failed.then(|| self.run.map_or((1, now), |(length, since)| (length + 1, since)));
        let [calls, failures, slow_calls] = self.totals.map(f64::from);
        let enough = self.totals[0] >= settings.min_calls.get();
        self.run.is_some_and(|(length, since)| length >= settings.consecutive_failures.get() && now >= since + MIN_RUN)
            || enough
                && (failures >= settings.failure_rate.of(calls) || slow_calls >= settings.slow_call_rate.of(calls))
    }

    fn slide(&mut self, counts: [u32; 3], now: Instant) {
        let window = self.settings.window;
        match (self.buckets.back_mut(), window) {
            (Some(last), Window::Time(time)) if now < last.started + time / TIME_BUCKETS => {
                (0..3).for_each(|i| last.counts[i] += counts[i]);
            }
            _ => self.buckets.push_back(Bucket { started: now, counts }),
        }
        (0..3).for_each(|i| self.totals[i] += counts[i]);
        while let Some(oldest) = self.buckets.front().filter(|oldest| match window {
            Window::Calls(calls) => self.totals[0] > calls.into(),
            Window::Time(time) => now >= oldest.started + time,
        }) {
            (0..3).for_each(|i| self.totals[i] -= oldest.counts[i]);
            self.buckets.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{BreakerState::*, *};

    struct Rig(Breaker, Instant);

    impl Rig {
        fn new(window: Window) -> Self {
            Self(Breaker::new(BreakerSettings { window, ..BreakerSettings::default() }), Instant::now())
        }

        fn tripped() -> Self {
            let mut rig = Self::new(Window::Calls(20));
            assert_eq!(rig.calls(20, 1, |_| true), Open);
            rig
        }

        fn calls(&mut self, count: usize, millis: u64, fails: impl Fn(usize) -> bool) -> BreakerState {
            for call in 0..count {
                let permit = self.0.permit(self.1).unwrap();
                self.1 += Duration::from_millis(millis);
                self.0.record(permit, fails(call), self.1);
            }
            self.0.state(self.1)
        }
    }

    #[test]
    fn a_rate_opens_it_once_there_are_enough_calls() {
        for window in [Window::Calls(20), Window::Time(Duration::from_secs(200))] {
            let mut rig = Rig::new(window);
            assert_eq!(rig.calls(19, 1, |call| call % 2 == 0), Closed);
            assert_eq!(rig.calls(1, 1, |_| false), Open);
            let mut rig = Rig::new(window);
            assert_eq!(rig.calls(19, 5000, |_| false), Closed);
            assert_eq!(rig.calls(1, 5000, |_| false), Open);
            assert_eq!(Rig::new(window).calls(5000, 100, |call| call % 3 == 0), Closed);
        }
    }

    #[test]
    fn old_calls_leave_the_window() {
        for window in [Window::Calls(20), Window::Time(Duration::from_secs(2))] {
            let mut rig = Rig::new(window);
            rig.calls(1000, 100, |_| false);
            let until_open = (1..40).find(|call| rig.calls(1, 100, |_| call % 4 != 0) == Open);
            assert!(until_open.is_some_and(|calls| calls > 10), "{until_open:?}");
        }
    }

    #[test]
    fn a_lasting_run_opens_it_despite_earlier_successes() {
        let mut rig = Rig::new(Window::Time(Duration::from_secs(60)));
        rig.calls(1000, 1, |_| false);
        assert_eq!(rig.calls(100, 1, |_| true), Closed);
        assert_eq!(rig.calls(1, 1000, |_| true), Open);
    }

    #[test]
    fn probes_go_one_at_a_time_and_decide() {
        let mut rig = Rig::tripped();
        assert!(rig.0.permit(rig.1 + Duration::from_secs(4)).is_none());
        rig.1 += Duration::from_secs(5);
        assert_eq!(rig.calls(2, 1, |call| call == 1), Open);
        rig.1 += Duration::from_secs(5);
        let probe = rig.0.permit(rig.1).unwrap();
        assert!(rig.0.permit(rig.1).is_none());
        rig.0.record(probe, false, rig.1);
        assert_eq!(rig.calls(1, 1, |_| false), HalfOpen);
        assert_eq!(rig.calls(1, 1, |_| false), Closed);
    }

    #[test]
    fn a_late_result_is_not_a_probe_and_a_lost_probe_does_not_block() {
        let mut rig = Rig::new(Window::Calls(20));
        let late = rig.0.permit(rig.1).unwrap();
        rig.calls(20, 1, |_| true);
        rig.1 += Duration::from_secs(5);
        let _lost = rig.0.permit(rig.1).unwrap();
        assert_eq!(rig.0.record(late, true, rig.1), None);
        assert!(rig.0.permit(rig.1 + Duration::from_secs(10)).is_some());
    }
}
