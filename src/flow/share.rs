//! Holds a take at its share of a queue's flow. The allowance is the share of all that the queue has
//! delivered, less what hopgate has taken, so an error is made up for later.
//!
//! The broker reports its counters 5 to 60 seconds late, and what it has not reported is estimated:
//! from the recent rate, or when nothing arrives, as a burst like the last one.
//!
//! Behind a backlog the flow is mostly an echo of what hopgate takes, so a large share would need
//! minutes to build up. There each delivery to the old consumers allows share / (1 - share).

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Without fresh counters for this long, the old consumers get everything.
const STALE: Duration = Duration::from_secs(5);
/// After this long without them, the account starts afresh, so that a longer pause is not made up for.
const ABANDONED: Duration = Duration::from_secs(30);
/// The reports within this time of the latest one give the rate, and the size of a burst.
const RECENT: Duration = Duration::from_secs(15);
/// If the allowance goes unused for this long, the flow comes in bursts.
const QUIET: Duration = Duration::from_secs(3);
/// The size of a burst until the broker has reported one.
const FIRST_BURST: f64 = 300.0;
/// The seconds that the broker may take to report.
const LONGEST_INTERVAL: f64 = 60.0;
/// A backlog is more than this many messages, and more than a second's flow.
const MIN_BACKLOG: f64 = 20.0;
/// The real share is measured over at least this time, and this many messages and reports, as far as is
/// remembered. Within fewer reports, an error has not been made up for yet.
const MEASURED_TIME: Duration = Duration::from_secs(30);
const MEASURED_MESSAGES: f64 = 3000.0;
const MEASURED_REPORTS: usize = 5;
const REMEMBERED_REPORTS: usize = 720;

/// The broker's counts of deliveries, as of one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deliveries {
    pub all: u64,
    /// Those to hopgate's present channel.
    pub ours: u64,
    /// Of `all`, a second.
    pub rate: f64,
}

/// A count or a rate of deliveries.
#[derive(Clone, Copy, Default)]
struct Flow {
    all: f64,
    /// To the old consumers.
    theirs: f64,
}

impl Flow {
    fn plus(self, other: Self) -> Self {
        Self { all: self.all + other.all, theirs: self.theirs + other.theirs }
    }

    fn times(self, factor: f64) -> Self {
        Self { all: self.all * factor, theirs: self.theirs * factor }
    }
}

struct Account {
    last: Deliveries,
    read_at: Instant,
    changed_at: Instant,
    /// False until the first report, if that may still hold deliveries from before the share began.
    is_exact: bool,
    reported: Flow,
    taken: f64,
    rate: Flow,
    /// The deliveries in the recent reports of the last burst, and the seconds for which the rate is taken to last.
    burst: f64,
    window: f64,
    /// Whether the allowance went unused before the last report, and whether it has since.
    was_quiet: bool,
    is_quiet: bool,
    /// When hopgate last took a message after its allowance had gone unused.
    burst_began: Instant,
    /// What each report added, oldest first.
    reports: VecDeque<(Instant, Flow)>,
}

impl Account {
    fn add(&mut self, added: Flow, now: Instant) {
        let gap = now - std::mem::replace(&mut self.changed_at, now);
        self.reports.push_back((now, added));
        self.reports.drain(..self.reports.len().saturating_sub(REMEMBERED_REPORTS));
        let recent = || self.reports.iter().rev().take_while(|(at, _)| now - *at <= RECENT);
        let sum = recent().fold(Flow::default(), |sum, (_, flow)| sum.plus(*flow));
        let (flow, time) = match recent().last() {
            // The oldest may cover a time in which the flow had not begun.
            Some((at, oldest)) if *at < now => (sum.plus(oldest.times(-1.0)), now - *at),
            _ => (added, gap),
        };
        (self.rate, self.was_quiet) =
            (flow.times(1.0 / time.as_secs_f64().max(1.0)), std::mem::take(&mut self.is_quiet));
        self.burst = recent().take_while(|(at, _)| *at >= self.burst_began).map(|(_, flow)| flow.all).sum();
        self.window = sum.all / self.rate.all.max(f64::MIN_POSITIVE);
        self.reported = self.reported.plus(added);
    }
}

pub struct Share {
    fraction: f64,
    account: Option<Account>,
    is_behind: bool,
    /// Since when there has been an allowance and no delivery.
    unused_since: Option<Instant>,
}

impl Share {
    pub fn new(percent: u8) -> Self {
        Self { fraction: f64::from(percent) / 100.0, account: None, is_behind: false, unused_since: None }
    }

    /// Takes in the management API's counters.
    pub fn counters(&mut self, counts: Deliveries, now: Instant) {
        // The counters restart with the broker's nodes.
        let usable = |account: &&mut Account| now < account.read_at + ABANDONED && counts.all >= account.last.all;
        let Some(account) = self.account.as_mut().filter(usable) else {
            let (split, is_still) = (Flow { all: 1.0, theirs: 1.0 - self.fraction }, counts.rate <= 0.0);
            self.account = Some(Account {
                last: counts,
                read_at: now,
                changed_at: now,
                is_exact: is_still,
                reported: Flow::default(),
                taken: 0.0,
                rate: split.times(counts.rate.max(0.0)),
                burst: FIRST_BURST,
                window: LONGEST_INTERVAL,
                was_quiet: is_still,
                is_quiet: false,
                burst_began: now,
                reports: VecDeque::new(),
            });
            return;
        };
        account.read_at = now;
        if counts.all == account.last.all {
            return;
        }
        // A new channel counts from zero.
        let ours = counts.ours.checked_sub(account.last.ours).unwrap_or(counts.ours) as f64;
        let all = (counts.all - std::mem::replace(&mut account.last, counts).all) as f64;
        if std::mem::replace(&mut account.is_exact, true) {
            account.add(Flow { all, theirs: all - ours }, now);
        } else {
            (account.taken, account.changed_at) = (account.taken - ours, now);
        }
    }

    /// Takes in the queue's exact backlog. It is called several times a second.
    pub fn backlog(&mut self, ready: u64, now: Instant) {
        self.unused_since = (self.balance(now) >= 1.0).then(|| self.unused_since.unwrap_or(now));
        let Some(account) = &mut self.account else { return };
        account.is_quiet |= self.unused_since.is_some_and(|since| now >= since + QUIET);
        // Only so much is made up for as the next burst can bring, so that no long run at 100% follows a pause.
        let most_owed = FIRST_BURST.max(account.burst * self.fraction.min(1.0 - self.fraction) / 2.0);
        let forgiven = (account.reported.all - (account.taken + most_owed) / self.fraction).max(0.0);
        account.reported = account.reported.plus(Flow { all: -forgiven, theirs: -forgiven });
        self.is_behind = ready as f64 > account.rate.all.max(MIN_BACKLOG);
    }

    pub fn took_one(&mut self, now: Instant) {
        let ends_quiet = self.unused_since.take().is_some_and(|since| now >= since + QUIET);
        let Some(account) = &mut self.account else { return };
        account.taken += 1.0;
        if ends_quiet {
            account.burst_began = now;
        }
    }

    fn balance(&self, now: Instant) -> f64 {
        let Some(account) = self.account.as_ref().filter(|account| now < account.read_at + STALE) else { return 0.0 };
        let (since, old_part) = ((now - account.changed_at).as_secs_f64(), 1.0 - self.fraction);
        let unreported = |rate: f64| {
            if account.was_quiet || account.is_quiet { account.burst } else { rate * since.min(account.window) }
        };
        let by_all = account.reported.all + unreported(account.rate.all);
        let by_theirs = account.reported.theirs / old_part + unreported(account.rate.theirs / old_part);
        self.fraction * if self.is_behind { by_all.max(by_theirs) } else { by_all } - account.taken
    }

    /// The messages that may be taken now.
    pub fn allowance(&self, now: Instant) -> u16 {
        self.balance(now) as u16
    }

    /// The per cent that hopgate really got, by the broker's counters.
    pub fn measured(&self, now: Instant) -> Option<f64> {
        let mut sum = Flow::default();
        for (count, (at, flow)) in self.account.as_ref()?.reports.iter().rev().enumerate() {
            if now - *at > MEASURED_TIME && sum.all >= MEASURED_MESSAGES && count >= MEASURED_REPORTS {
                break;
            }
            sum = sum.plus(*flow);
        }
        (sum.all > 0.0).then(|| (100.0 * (1.0 - sum.theirs / sum.all)).clamp(0.0, 100.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A queue, in steps of a tenth of a second.
    struct Queue {
        ready: u64,
        published: fn(u64) -> u64,
        /// What the old consumers can take in a step.
        old_capacity: u64,
        /// The steps between the broker's reports.
        interval: u64,
    }

    /// The per cent that hopgate took in these steps, and the per cent that it measured.
    fn simulate(percent: u8, mut queue: Queue, steps: std::ops::Range<u64>) -> [f64; 2] {
        let (start, mut share) = (Instant::now(), Share::new(percent));
        let (mut actual, mut reported, mut counted) = (Deliveries::default(), Deliveries::default(), [0.0; 2]);
        let time = |step| start + Duration::from_millis(100 * step);
        for step in 0..steps.end {
            if step % queue.interval == 29 {
                reported =
                    Deliveries { rate: (actual.all - reported.all) as f64 * 10.0 / queue.interval as f64, ..actual };
            }
            if step % 5 == 0 {
                share.counters(reported, time(step));
            }
            if step % 2 == 0 {
                share.backlog(queue.ready, time(step));
            }
            queue.ready += (queue.published)(step);
            let ours = queue.ready.min(share.allowance(time(step)).into());
            let theirs = (queue.ready - ours).min(queue.old_capacity);
            (0..ours).for_each(|_| share.took_one(time(step)));
            queue.ready -= ours + theirs;
            (actual.all, actual.ours) = (actual.all + ours + theirs, actual.ours + ours);
            if steps.contains(&step) {
                counted = [counted[0] + ours as f64, counted[1] + theirs as f64];
            }
        }
        [100.0 * counted[0] / (counted[0] + counted[1]), share.measured(time(steps.end)).unwrap()]
    }

    #[test]
    fn a_share_holds_with_and_without_a_backlog_and_with_late_counters() {
        type Case = (u64, fn(u64) -> u64, u64);
        let cases: [Case; 5] =
            [(0, |_| 20, 10_000), (0, |_| 500, 10_000), (9_000_000, |_| 20, 5), (9_000_000, |_| 0, 2), (0, |_| 20, 5)];
        for percent in [1, 5, 25, 50, 90, 99] {
            for (interval, steps) in [(50, 200..800), (600, 2400..4800)] {
                for (case, (ready, published, old_capacity)) in cases.into_iter().enumerate() {
                    let shares = simulate(percent, Queue { ready, published, old_capacity, interval }, steps.clone());
                    let is_near = |share: &f64| (share - f64::from(percent)).abs() < 2.0;
                    assert!(shares.iter().all(is_near), "{shares:?} for {percent}% in case {case}, every {interval}");
                }
            }
        }
    }

    #[test]
    fn a_share_holds_over_five_bursts() {
        for percent in [5, 25, 50, 90] {
            for (interval, old_capacity) in [(50, 10_000), (50, 5), (50, 40), (600, 10_000), (600, 5)] {
                let published = |step| if step % 600 == 100 { 500 } else { 0 };
                let [taken, _] = simulate(percent, Queue { ready: 0, published, old_capacity, interval }, 0..3000);
                assert!(
                    (taken - f64::from(percent)).abs() < 3.0,
                    "{taken} for {percent}%, {old_capacity} every {interval}"
                );
            }
        }
    }

    #[test]
    fn bursts_that_follow_each_other_closely_are_not_taken_for_one() {
        type Published = fn(u64) -> u64;
        let schedules: [Published; 3] = [
            |step| 500 * u64::from(step % 150 == 100),
            |step| 500 * u64::from(step % 150 == 125),
            |step| 500 * u64::from(step % 147 == 77),
        ];
        for (percent, old_capacity) in [(25, 10_000), (25, 40), (25, 10), (90, 40)] {
            for (case, published) in schedules.into_iter().enumerate() {
                let [taken, _] = simulate(percent, Queue { ready: 0, published, old_capacity, interval: 50 }, 0..790);
                assert!((taken - f64::from(percent)).abs() < 3.0, "{taken} for {percent}%, {old_capacity}, {case}");
            }
        }
    }

    #[test]
    fn a_slow_answer_does_not_wipe_out_what_is_owed() {
        let (now, mut share) = (Instant::now(), Share::new(90));
        let (later, burst) = (now + STALE * 2, Deliveries { all: 500, ours: 0, rate: 0.0 });
        share.counters(Deliveries::default(), now);
        share.counters(burst, later);
        assert_eq!(share.allowance(later), 450);
    }

    #[test]
    fn without_the_management_api_nothing_is_taken() {
        let (now, mut share) = (Instant::now(), Share::new(50));
        share.counters(Deliveries { rate: 100.0, ..Deliveries::default() }, now);
        assert_eq!(share.allowance(now + Duration::from_secs(1)), 50);
        assert_eq!(share.allowance(now + STALE), 0);
    }
}
