//! One replica polls SQS for all, and judges each consumer. Its findings travel in its report.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{info, warn};

use super::{
    hearing::SILENCE,
    replica::Replica,
    report::{Listener, Look, Polled},
    sync::locked,
};
use crate::{
    consumer::{Counts, Observer},
    plan::{Account, Applied, Poll},
    problem::one_line,
    rabbitmq::Inlet,
    request::Failure,
};

const TICK: Duration = Duration::from_millis(500);
const AT_ONCE: usize = 16;
/// After a failure it asks about one queue at a time, this seldom.
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Counts are dropped if the replicas' reports have not caught up with them in this time.
const REPORT_PATIENCE: Duration = Duration::from_secs(20);

/// Hears the reports, and polls whenever no other replica does.
pub async fn run(replica: &Replica) -> Infallible {
    let hear = async {
        loop {
            if let Ok(Some(listener)) = Listener::open(&replica.broker).await {
                while let Some(report) = listener.next(tokio::time::Instant::now() + SILENCE).await {
                    locked(&replica.hearing).hear(report, Instant::now());
                }
                listener.close().await;
            }
            sleep(TICK * 2).await;
        }
    };
    let poll = async {
        loop {
            if let Ok(Some(lease)) = take_lease(replica).await {
                Poller::new(replica).run(&lease).await;
                *locked(&replica.own_polls) = None;
            }
            sleep(TICK.mul_f64(1.0 + 2.0 * fastrand::f64())).await;
        }
    };
    tokio::select! { never = hear => never, never = poll => never }
}

async fn take_lease(replica: &Replica) -> anyhow::Result<Option<Inlet>> {
    let (broker, lease) = (&replica.broker, replica.broker.names.poller());
    if replica.state().revision == 0 || broker.management.queue(&lease.name).await?.is_some() {
        return Ok(None);
    }
    let inlet = broker.admin.inlet().await?;
    Ok(inlet.lock(&lease).await?.then_some(inlet))
}

/// What SQS said of a queue, and when it was asked and answered. A queue that does not exist has no counts.
struct Answer {
    sqs_name: String,
    asked_at: Instant,
    answered_at: Instant,
    counts: Result<Option<Counts>, Failure>,
}

async fn ask(replica: &Replica, account: Account, sqs_name: String, dead_letter_queue: String) -> Answer {
    let (aws, asked_at) = (&replica.aws, Instant::now());
    // In this order, a message on its way to the dead-letter queue is never missing from both.
    let counts = async {
        let Some(depth) = aws.depth_once(&account, &sqs_name).await? else { return Ok(None) };
        let dead_letters = aws.depth_once(&account, &dead_letter_queue).await?.unwrap_or_default().total();
        Ok(Some(Counts { depth, dead_letters }))
    };
    let counts = counts.await;
    Answer { sqs_name, asked_at, answered_at: Instant::now(), counts }
}

/// One SQS queue.
struct Subject {
    rollbacks: u32,
    observer: Option<Observer>,
    /// `None` while it is being asked about.
    due: Option<Instant>,
    looked_at: Option<Instant>,
}

struct Poller<'a> {
    replica: &'a Replica,
    subjects: HashMap<String, Subject>,
    /// Answers that wait for the reports which cover them.
    answers: Vec<(Answer, Counts)>,
    polled: Polled,
    resumes_at: Instant,
}

impl<'a> Poller<'a> {
    fn new(replica: &'a Replica) -> Self {
        let polled = Polled { failure: None, ..Polled::clone(&locked(&replica.hearing).polled) };
        Self { replica, subjects: HashMap::new(), answers: Vec::new(), polled, resumes_at: Instant::now() }
    }

    async fn run(mut self, lease: &Inlet) {
        let (replica, mut asking, mut ticks) = (self.replica, FuturesUnordered::new(), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while lease.is_open() {
            let is_tick = tokio::select! {
                _ = ticks.tick() => true,
                Some(answer) = asking.next() => {
                    self.answered(answer);
                    false
                }
            };
            let (state, polls, now) = (replica.state(), locked(&replica.polls).clone(), Instant::now());
            if is_tick {
                self.follow(&state.applied, &polls, now);
                self.judge(&polls, now);
            }
            let most = if self.polled.failure.is_some() { usize::from(now >= self.resumes_at) } else { AT_ONCE };
            for (sqs_name, poll) in self.due(&polls, most.saturating_sub(asking.len()), now) {
                asking.push(ask(
                    replica,
                    state.applied.account.clone(),
                    sqs_name.clone(),
                    poll.dead_letter_queue.clone(),
                ));
            }
        }
    }

    /// Keeps one subject for each poll, and tells its observer the stage and what was sent.
    fn follow(&mut self, applied: &Applied, polls: &BTreeMap<String, Poll>, now: Instant) {
        let rollbacks = |poll: &Poll| applied.queues.get(&poll.queue).map_or(0, |record| record.rollbacks);
        let still_applies = |name: &String, then| polls.get(name).is_some_and(|poll| rollbacks(poll) == then);
        self.subjects.retain(|name, subject| still_applies(name, subject.rollbacks));
        self.polled.looks.retain(|name, look| still_applies(name, look.rollbacks));
        self.polled.missing.retain(|name| polls.contains_key(name));
        let hearing = locked(&self.replica.hearing);
        for (name, poll) in polls {
            let new = || Subject { rollbacks: rollbacks(poll), observer: None, due: Some(now), looked_at: None };
            let subject = self.subjects.entry(name.clone()).or_insert_with(new);
            subject.due = subject.due.map(|due| due.min(now + poll.every));
            let Some(terms) = &poll.terms else {
                subject.observer = None;
                continue;
            };
            let (stage, sent) = (applied.stage(&poll.queue), hearing.sent.get(name).copied().unwrap_or(0));
            let earlier = self.polled.looks.get(name).and_then(|look| look.judgement.as_ref());
            subject
                .observer
                .get_or_insert_with(|| Observer::new(stage, sent, earlier, now))
                .follow(stage, sent, terms, now);
        }
    }

    /// Up to `most` polls that are due, the longest overdue first.
    fn due<'p>(&mut self, polls: &'p BTreeMap<String, Poll>, most: usize, now: Instant) -> Vec<(&'p String, &'p Poll)> {
        let due_at = |name: &String| self.subjects.get(name)?.due.filter(|due| *due <= now);
        let mut due = Vec::from_iter(polls.iter().filter(|(name, _)| most > 0 && due_at(name).is_some()));
        due.sort_by_cached_key(|(name, _)| due_at(name));
        due.truncate(most);
        due.iter().for_each(|(name, _)| _ = self.subjects.get_mut(*name).map(|subject| subject.due = None));
        due
    }

    fn answered(&mut self, answer: Answer) {
        let every = locked(&self.replica.polls).get(&answer.sqs_name).map_or(TICK, |poll| poll.every);
        if let Some(subject) = self.subjects.get_mut(&answer.sqs_name) {
            subject.due = Some(answer.asked_at + every.mul_f64(0.8 + 0.2 * fastrand::f64()));
        }
        let failure = answer.counts.as_ref().err().map(|why| format!("SQS's counts cannot be read: {}", one_line(why)));
        failure.as_ref().filter(|_| self.polled.failure.is_none()).inspect(|failure| warn!("{failure}"));
        (self.polled.failure, self.resumes_at) = (failure, answer.answered_at + AFTER_FAILURE);
        match answer.counts {
            Ok(Some(counts)) => {
                self.polled.missing.remove(&answer.sqs_name);
                self.answers.push((answer, counts));
            }
            Ok(None) => _ = self.polled.missing.insert(answer.sqs_name),
            Err(_) => {}
        }
    }

    /// Takes in the answers that the replicas' reports have caught up with, and offers the findings for the next report.
    fn judge(&mut self, polls: &BTreeMap<String, Poll>, now: Instant) {
        let complete_until = locked(&self.replica.hearing).complete_until(now);
        self.answers.retain(|(answer, _)| now - answer.asked_at < REPORT_PATIENCE);
        for (answer, counts) in self.answers.extract_if(.., |(answer, _)| Some(answer.answered_at) <= complete_until) {
            let Some((subject, poll)) = self.subjects.get_mut(&answer.sqs_name).zip(polls.get(&answer.sqs_name)) else {
                continue;
            };
            let observer = subject.observer.as_mut().zip(poll.terms.as_ref());
            let judgement = observer.map(|(observer, terms)| observer.look(counts, terms, answer.asked_at));
            let earlier = self.polled.looks.get(&answer.sqs_name).and_then(|look| look.judgement.as_ref());
            let was_broken = earlier.is_some_and(|earlier| earlier.verdict.is_broken());
            match judgement.as_ref().filter(|judgement| judgement.verdict.is_broken() != was_broken) {
                Some(_) if was_broken => info!(queue = poll.queue, "its SQS consumer works again"),
                Some(broken) => {
                    warn!(queue = poll.queue, "its SQS consumer is {}: {}", broken.verdict, broken.evidence)
                }
                None => {}
            }
            subject.looked_at = Some(answer.asked_at);
            let (queue, side, rollbacks) = (poll.queue.clone(), poll.side, subject.rollbacks);
            self.polled
                .looks
                .insert(answer.sqs_name, Look { queue, side, rollbacks, counts, judgement, is_fresh: true });
        }
        for (name, look) in &mut self.polled.looks {
            let looked_at = self.subjects.get(name).and_then(|subject| subject.looked_at).zip(polls.get(name));
            look.is_fresh = looked_at.is_some_and(|(at, poll)| now - at < poll.every * 2 + REPORT_PATIENCE);
        }
        self.polled.sightings.clone_from(&locked(&self.replica.sightings));
        *locked(&self.replica.own_polls) = Some(self.polled.clone());
    }
}
