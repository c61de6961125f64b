//! The one function that gives a verdict.
//!
//! What a consumer has handled is what was sent, less what SQS still counts. The counts may be as old
//! as the lag, so each sample gives a least and a most. The consumer has certainly deleted something
//! between two samples if the later least is above the earlier most.

use std::time::{Duration, Instant};

use super::verdict::Verdict;
use crate::mapping::{Queue, Thresholds};

/// Fewer messages in flight than this may simply be ones that the consumer can never handle.
const MIN_FAILING: i64 = 3;
/// A backlog that changes by no more than this has not grown.
const NOISE: i64 = 5;
/// With late counts, a very slow consumer looks like one that deletes nothing. It gets this many lags more.
const LAGS_FOR_THE_SLOW: u32 = 5;

/// All that a verdict depends on, besides the samples.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub thresholds: Thresholds,
    pub visibility_timeout: Duration,
    pub retention: Duration,
    pub max_receives: u32,
    /// How old SQS's counts can be.
    pub lag: Duration,
    /// Whether others send to the queue too, so that what was sent is unknown.
    pub has_other_producers: bool,
}

impl Terms {
    pub fn new(queue: &Queue, lag: Duration, has_other_producers: bool) -> Self {
        let Queue { health: thresholds, visibility_timeout, retention, max_receives, .. } = *queue;
        Self { thresholds, visibility_timeout, retention, max_receives, lag, has_other_producers }
    }

    /// A consumer may hold a message for as long as SQS hides it.
    fn patience_in_flight(&self) -> Duration {
        self.thresholds.patience.max(self.visibility_timeout.mul_f64(1.25))
    }

    /// How far back a verdict looks.
    pub(super) fn horizon(&self) -> Duration {
        (self.patience_in_flight() * 2 + self.lag * (LAGS_FOR_THE_SLOW + 1)).max(Duration::from_secs(1800))
    }
}

/// One look at SQS. `sent` and the handled counts are totals since some moment before the first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub at: Instant,
    pub waiting: i64,
    pub in_flight: i64,
    pub dead_letters: i64,
    pub sent: i64,
    /// Unknown until the sends have been watched for as long as the lag.
    pub least_handled: Option<i64>,
    pub most_handled: i64,
}

impl Sample {
    pub fn backlog(&self) -> i64 {
        self.waiting + self.in_flight
    }
}

/// What has been seen of a consumer.
pub(super) struct Record<'a> {
    /// Oldest first, and never empty.
    pub samples: &'a [Sample],
    pub stage_began: Instant,
    /// What it has certainly handled at this stage.
    pub handled: i64,
    /// The latest time after which it has certainly deleted a message.
    pub deleted_after: Option<Instant>,
    /// The last time at which SQS may have been dropping messages for their age.
    pub expired_at: Option<Instant>,
}

pub(super) struct Ruling {
    pub verdict: Verdict,
    pub evidence: String,
    /// Whether messages have waited too long with none known to be deleted.
    pub is_stalled: bool,
}

impl Record<'_> {
    fn latest(&self) -> &Sample {
        &self.samples[self.samples.len() - 1]
    }

    /// The samples that span this time up to the latest, or all if they span less.
    fn last(&self, time: Duration) -> &[Sample] {
        let older = self.samples.partition_point(|sample| self.latest().at - sample.at >= time);
        &self.samples[older.saturating_sub(1)..]
    }

    fn at_this_stage<'s>(&self, samples: &'s [Sample]) -> &'s [Sample] {
        &samples[samples.partition_point(|sample| sample.at < self.stage_began).min(samples.len() - 1)..]
    }

    /// Whether this many messages have been there for the whole of `patience`, and none is known to be deleted.
    fn is_stalled(&self, messages: i64, patience: Duration, lag: Duration) -> bool {
        let window = self.last(patience + lag);
        let known_handled = window.iter().filter_map(|sample| sample.least_handled).max();
        let known_handled = known_handled.filter(|_| self.expired_at < Some(window[0].at));
        self.latest().at - window[0].at >= patience + lag
            && self.last(patience).iter().all(|sample| sample.backlog() >= messages)
            && known_handled.is_none_or(|handled| window[0].sent > handled)
            && self.deleted_after.is_none_or(|after| after < window[0].at)
    }

    /// Whether clearly more has arrived in SQS than hopgate sent.
    fn shows_other_producers(&self, window: &[Sample]) -> bool {
        let unexplained =
            window.iter().find_map(|sample| sample.least_handled).map_or(0, |least| least - self.latest().most_handled);
        unexplained > (2 * NOISE).max(self.latest().backlog() / 10)
    }

    /// The new dead letters in these samples, and at most how many messages ended either way.
    fn outcomes(&self, samples: &[Sample]) -> (i64, i64) {
        let dead = self.latest().dead_letters - samples.iter().map(|sample| sample.dead_letters).min().unwrap_or(0);
        let handled = self.latest().most_handled - samples[0].least_handled.unwrap_or(samples[0].most_handled);
        (dead, dead + handled.max(0))
    }

    /// By how much the lowest recent backlog is above the highest earlier one, which pauses do not affect.
    fn growth(samples: &[Sample]) -> i64 {
        let third = samples.len().div_ceil(3);
        let earlier = samples[..third].iter().map(Sample::backlog).max();
        let recent = samples[samples.len() - third..].iter().map(Sample::backlog).min();
        recent.zip(earlier).map_or(0, |(recent, earlier)| recent - earlier)
    }
}

pub(super) fn judge(record: &Record, terms: &Terms) -> Ruling {
    let (&Terms { thresholds, lag, .. }, latest) = (terms, record.latest());
    let (&Sample { waiting, in_flight, .. }, handled) = (latest, record.handled);
    let seconds = |samples: &[Sample]| (latest.at - samples[0].at).as_secs();
    let lately = record.last(thresholds.patience);
    let is_receiving = lately.iter().any(|sample| sample.in_flight > 0);
    let patience = if is_receiving { terms.patience_in_flight() } else { thresholds.patience };
    let window = record.last(patience + lag);
    let knows_all_sends = !terms.has_other_producers && !record.shows_other_producers(window);

    let allowed = |all: i64| thresholds.max_dead_letters.of(all as f64);
    // Chance alone must never convict a consumer that stays within its allowance.
    let is_excessive = |(dead, all): &(i64, i64)| {
        let expected = allowed(*all);
        *dead as f64 > if expected > 0.0 { expected + 4.0 * expected.sqrt() + 3.0 } else { 0.0 }
    };
    // A message becomes a dead letter only after its retries, and so long after those that came with it.
    let with_retries = record.last(patience + lag + terms.visibility_timeout * terms.max_receives);
    let outcomes = [(record.outcomes(window).0, record.outcomes(with_retries).1), record.outcomes(record.samples)];
    let messages = if is_receiving { MIN_FAILING } else { 1 };
    // What is left of a burst may be the few messages that it is allowed to dead-letter.
    let held = record.last(patience * 2 / 3).iter().map(Sample::backlog).min().unwrap_or(0);
    let holds_too_many = is_excessive(&(held, outcomes[0].1 + held));
    let is_telling =
        if is_receiving { knows_all_sends && holds_too_many } else { holds_too_many || outcomes[1].1 == 0 };
    let is_stalled = is_telling && record.is_stalled(messages, patience, lag);
    let ruling = |verdict, evidence| Ruling { verdict, evidence, is_stalled };

    if let Some((dead, all)) = outcomes.into_iter().find(is_excessive).filter(|_| knows_all_sends && outcomes[0].0 > 0)
    {
        let most = thresholds.max_dead_letters;
        return ruling(Verdict::Failing, format!("it dead-lettered {dead} of {all} messages, and {most} are allowed"));
    }
    if is_stalled {
        let time = seconds(window);
        if !is_receiving {
            return ruling(Verdict::Absent, format!("{waiting} messages wait, and none was received in {time} s"));
        }
        let holds_most = lately.iter().filter(|sample| sample.in_flight >= sample.waiting).count() * 2 > lately.len();
        let is_failing = holds_most || record.is_stalled(messages, patience + lag * (LAGS_FOR_THE_SLOW - 1), lag);
        return ruling(
            if is_failing { Verdict::Failing } else { Verdict::Behind },
            format!("{in_flight} messages are in flight and {waiting} wait, and none was seen deleted in {time} s"),
        );
    }

    let trend = record.at_this_stage(record.last((patience + lag) * 2));
    let growth = Record::growth(trend);
    if growth > NOISE.max((latest.sent - trend[0].sent) / 100) {
        let is_lasting = handled > 0 && latest.at - trend[0].at >= thresholds.patience / 3;
        return ruling(
            if is_lasting { Verdict::Behind } else { Verdict::Unproven },
            format!("it has handled {handled} at this stage, and the backlog grew by {growth} in {} s", seconds(trend)),
        );
    }
    let (needed, (dead, all)) = (thresholds.min_messages, record.outcomes(record.at_this_stage(record.samples)));
    if handled < needed.get().into() {
        ruling(Verdict::Unproven, format!("it has handled {handled} of the {needed} messages that would prove it"))
    } else if record.deleted_after.is_none_or(|after| latest.at - after > terms.horizon()) {
        ruling(Verdict::Unproven, format!("it has had nothing to do for {} minutes", seconds(record.samples) / 60))
    } else if dead as f64 > allowed(all) {
        ruling(Verdict::Unproven, format!("it has handled {handled} at this stage, and dead-lettered {dead}"))
    } else {
        let backlog = latest.backlog();
        let evidence =
            format!("it has handled {handled} at this stage and dead-lettered {dead}; the backlog is {backlog}");
        ruling(Verdict::Healthy, evidence)
    }
}
