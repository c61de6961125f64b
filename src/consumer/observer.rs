//! Keeps the record of one consumer, from the totals that were sent and from each look at SQS.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    counts::Counts,
    judge::{Record, Sample, Terms, judge},
    verdict::Judgement,
};
use crate::mapping::Stage;

/// A look is taken in some time after it was made, and no later than this.
const OLDEST_LOOK: Duration = Duration::from_secs(30);

/// A suspicion stands until the consumer is seen to work, since a take that has stepped back leaves
/// little new evidence against it.
struct Suspicion {
    judgement: Judgement,
    /// Since when the verdict has been that it is broken.
    broken_since: Option<Instant>,
    /// Since when it has seemed to work again.
    recovering_since: Option<Instant>,
    /// The observer's lowest `balance` since the last evidence against it.
    balance: Option<i64>,
}

/// Turns the count of a dead-letter queue, which falls when someone empties it, into a total that only grows.
#[derive(Default)]
struct DeadLetters {
    removed: u64,
    highest: u64,
    lower_since: Option<Instant>,
}

impl DeadLetters {
    fn total(&mut self, count: u64, lag: Duration, now: Instant) -> u64 {
        self.lower_since = (count < self.highest).then(|| self.lower_since.unwrap_or(now));
        // For a while, a lower count may only be an older one.
        if self.lower_since.is_none_or(|since| now - since > lag) {
            self.removed += self.highest.saturating_sub(count);
            (self.highest, self.lower_since) = (count, None);
        }
        self.removed + self.highest
    }
}

pub struct Observer {
    stage: Stage,
    stage_began: Instant,
    /// The totals that were sent, for as far back as the lag.
    sent: VecDeque<(Instant, i64)>,
    samples: VecDeque<Sample>,
    dead_letters: DeadLetters,
    /// At most this many had been handled when the stage began, and at least `handled` more since.
    handled_before: i64,
    handled: i64,
    deleted_after: Option<Instant>,
    backlog_since: Option<Instant>,
    /// The last time at which SQS may have been dropping messages for their age.
    expired_at: Option<Instant>,
    was_expiring: bool,
    suspicion: Option<Suspicion>,
}

impl Observer {
    /// `earlier` is what another replica last said of this consumer.
    pub fn new(stage: Stage, sent: u64, earlier: Option<&Judgement>, now: Instant) -> Self {
        let suspicion = earlier.filter(|earlier| earlier.is_suspect).map(|earlier| Suspicion {
            judgement: earlier.clone(),
            broken_since: earlier.verdict.is_broken().then_some(now),
            recovering_since: None,
            balance: None,
        });
        Self {
            stage,
            stage_began: now,
            sent: [(now, sent as i64)].into(),
            samples: VecDeque::new(),
            dead_letters: DeadLetters::default(),
            handled_before: sent as i64,
            handled: 0,
            deleted_after: None,
            backlog_since: None,
            expired_at: None,
            was_expiring: false,
            suspicion,
        }
    }

    /// Takes in the queue's stage, and the total that all replicas have sent. It is called about once a second.
    pub fn follow(&mut self, stage: Stage, sent: u64, terms: &Terms, now: Instant) {
        if std::mem::replace(&mut self.stage, stage) != stage {
            (self.stage_began, self.handled_before, self.handled) = (now, self.total_sent(), 0);
        }
        self.sent.push_back((now, sent as i64));
        while self.sent.get(1).is_some_and(|(at, _)| now - *at > terms.lag + OLDEST_LOOK) {
            self.sent.pop_front();
        }
    }

    fn total_sent(&self) -> i64 {
        self.sent.back().map_or(0, |(_, sent)| *sent)
    }

    /// Takes in counts that were asked for at `at`. By now `follow` has had a total that covers all in them.
    pub fn look(&mut self, counts: Counts, terms: &Terms, at: Instant) -> Judgement {
        let (Counts { depth, dead_letters }, sent) = (counts, self.total_sent());
        let dead_letters = self.dead_letters.total(dead_letters, terms.lag, at);
        let counted = (depth.total() + dead_letters) as i64;
        let surely_counted = self.sent.iter().rfind(|(then, _)| *then + terms.lag <= at).map(|(_, sent)| *sent);
        let sample = Sample {
            at,
            waiting: depth.visible as i64,
            in_flight: depth.in_flight() as i64,
            dead_letters: dead_letters as i64,
            sent,
            least_handled: surely_counted.map(|sent| sent - counted),
            most_handled: sent - counted,
        };
        let handled_earlier = self.handled;
        self.add(sample, terms);
        let is_working = sample.backlog() == 0 || self.handled > handled_earlier;

        let Self { stage, stage_began, handled, deleted_after, expired_at, .. } = *self;
        let ruling = judge(
            &Record { samples: self.samples.make_contiguous(), stage_began, handled, deleted_after, expired_at },
            terms,
        );
        let (verdict, evidence, handled) = (ruling.verdict, ruling.evidence, handled as u64);
        let judgement = Judgement {
            verdict,
            evidence,
            stage,
            handled,
            is_working,
            is_suspect: ruling.is_stalled || verdict.is_broken(),
            is_confirmed: false,
        };
        self.uphold(judgement, terms, at)
    }

    fn add(&mut self, sample: Sample, terms: &Terms) {
        self.backlog_since = (sample.backlog() > 0).then(|| self.backlog_since.unwrap_or(sample.at));
        let is_expiring = self.may_be_expiring(&sample, terms);
        // What has gone since the last look may have expired, if either look suggests that.
        if std::mem::replace(&mut self.was_expiring, is_expiring) || is_expiring {
            (self.expired_at, self.handled_before, self.handled) = (Some(sample.at), sample.most_handled, 0);
        }
        if sample.at >= self.stage_began {
            self.handled_before = self.handled_before.min(sample.most_handled);
        }
        if let Some(least) = sample.least_handled {
            self.handled = self.handled.max(least - self.handled_before);
            let since = self.deleted_after.max(self.expired_at);
            let candidates = self.samples.iter().rev().take_while(|earlier| Some(earlier.at) >= since);
            let mut comparable = candidates.filter(|earlier| earlier.at + terms.lag <= sample.at);
            let proof = comparable.find(|earlier| least > earlier.most_handled).map(|earlier| earlier.at);
            // All that a short burst brought may be gone before the first look.
            let burst = (self.deleted_after.is_none() && self.handled > 0).then_some(self.stage_began);
            self.deleted_after = proof.or(burst.max(self.deleted_after));
        }
        self.samples.push_back(sample);
        while self.samples.get(1).is_some_and(|second| sample.at - second.at > terms.horizon()) {
            self.samples.pop_front();
        }
    }

    /// Whether the oldest message may be as old as the retention: there has been a backlog for that long,
    /// and it is about all that was sent in that time.
    fn may_be_expiring(&self, sample: &Sample, terms: &Terms) -> bool {
        let Some(last) = self.samples.back().filter(|_| terms.retention <= terms.horizon()) else { return false };
        let unseen = terms.lag + (sample.at - last.at) * 2;
        let is_old = self.backlog_since.is_some_and(|since| sample.at - since + unseen >= terms.retention);
        let then = self.samples.iter().find(|earlier| sample.at - earlier.at <= terms.retention).unwrap_or(last);
        is_old && sample.backlog() * 4 >= (sample.sent - then.sent) * 3
    }

    /// What was handled, less what was dead-lettered. It rises only for a consumer that mostly succeeds.
    fn balance(&self) -> i64 {
        self.samples
            .back()
            .map_or(0, |latest| latest.least_handled.unwrap_or(latest.most_handled) - latest.dead_letters)
    }

    /// The two queues' counts lag apart, so this many messages may be in both or in neither.
    fn dead_letters_lately(&self, terms: &Terms, now: Instant) -> i64 {
        let counts =
            || self.samples.iter().filter(|sample| now - sample.at <= terms.lag * 2).map(|sample| sample.dead_letters);
        counts().max().unwrap_or(0) - counts().min().unwrap_or(0)
    }

    /// The judgement, or else the suspicion that still stands.
    fn uphold(&mut self, judgement: Judgement, terms: &Terms, now: Instant) -> Judgement {
        if judgement.is_suspect {
            let earlier = self.suspicion.take();
            let broken_since = earlier.as_ref().and_then(|earlier| earlier.broken_since);
            let stands = earlier.filter(|_| broken_since.is_some() && !judgement.verdict.is_broken());
            self.suspicion = Some(Suspicion {
                broken_since: broken_since.or(judgement.verdict.is_broken().then_some(now)),
                judgement: stands.map_or_else(|| judgement.clone(), |stands| stands.judgement),
                recovering_since: None,
                balance: None,
            });
        }
        let (balance, doubt) = (self.balance(), self.dead_letters_lately(terms, now));
        let Some(suspicion) = &mut self.suspicion else { return judgement };
        let lowest = *suspicion.balance.insert(suspicion.balance.map_or(balance, |earlier| earlier.min(balance)));
        let is_recent = |after: Instant| now - after <= terms.thresholds.patience + terms.lag;
        let seems_to_work = balance > lowest + doubt && self.deleted_after.is_some_and(is_recent);
        suspicion.recovering_since = seems_to_work.then(|| suspicion.recovering_since.unwrap_or(now));
        // A message that seems to be deleted may yet show in the dead-letter queue's count.
        if suspicion.recovering_since.is_some_and(|since| now - since >= terms.lag) {
            self.suspicion = None;
            return judgement;
        }
        let has_lasted = suspicion.broken_since.is_some_and(|since| now - since >= terms.lag * 2);
        let Judgement { verdict, evidence, .. } = suspicion.judgement.clone();
        let is_confirmed = has_lasted && suspicion.recovering_since.is_none();
        Judgement { verdict, evidence, is_suspect: true, is_confirmed, ..judgement }
    }
}
