//! What becomes of each delivery, from its arrival to its ack. It does no I/O: the session brings it
//! deliveries and results, and takes away batches, messages to park, and acks.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use tracing::warn;

use super::{
    dedup::{Cache, Destinations},
    metrics::RouteMetrics,
    route::{Role, Route},
};
use crate::{
    aws::{Entry, Kind, Sent},
    envelope::{Envelope, Identity, Parked, Room, Upload, returned},
    flow::{Batcher, Budget, Lanes, Ledger},
    mapping::{self, Arrival},
    message::{Message, Property, Raw},
    rabbitmq::{Delivery, Held},
    routing::Router,
};

/// One delivery on its way.
#[derive(Default)]
pub struct Job {
    tag: u64,
    raw: Raw,
    message: Message,
    /// The route's members that have yet to get it, by index.
    to: Vec<usize>,
    pub identity: Option<Identity>,
    group: Option<String>,
    /// Whether returning it to its queue would bring it near the delivery limit.
    worn: bool,
    failures: u32,
    /// Whether its last failure was throttling, which the request limit answers and not the budget.
    throttled: bool,
    /// Whether it was in a request that AWS refused because of one of its entries.
    suspect: bool,
    pub entry: Entry,
    /// Who the entry is for.
    pub destinations: Destinations,
    /// Who had the message before this entry.
    pub served: Option<Destinations>,
    pub upload: Option<Upload>,
    _held: Option<Held>,
}

/// Jobs are large and move often.
pub type Batch = Vec<Box<Job>>;

enum Step {
    /// Its ordering key is free.
    InOrder(Box<Job>),
    /// No twin of it is in flight either.
    Alone(Box<Job>),
}

type Judge = Box<dyn Fn(&Message) -> Arrival + Send + Sync>;

pub struct Pipeline<'a> {
    route: &'a Route,
    settings: &'a mapping::Gateway,
    cache: Option<&'a Cache>,
    bucket: Option<&'a str>,
    metrics: &'a RouteMetrics,
    router: Router,
    judge: Option<Judge>,
    /// The members' ids in the cache, and those of the last job, which the next usually shares.
    ids: Vec<u64>,
    last_destinations: Destinations,
    pub acks_drift: bool,
    /// Deliveries that the live tap has too, provided that it is still bound.
    pub drifted: Batch,
    pub ledger: Ledger,
    groups: Lanes<String, Box<Job>>,
    twins: Lanes<Identity, Box<Job>>,
    steps: Vec<Step>,
    pub batcher: Batcher<Box<Job>>,
    retries: BTreeMap<(Instant, u64), Box<Job>>,
    budget: Budget,
    budget_at: Instant,
    rng: fastrand::Rng,
    pub to_park: Vec<(Box<Job>, Parked)>,
    worn: usize,
    has_let_go: bool,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        route: &'a Route,
        settings: &'a mapping::Gateway,
        cache: Option<&'a Cache>,
        bucket: Option<&'a str>,
        metrics: &'a RouteMetrics,
        now: Instant,
    ) -> Self {
        let members = route.members().iter();
        let rules = members.clone().zip(0..).flat_map(|(member, at)| member.rules.iter().map(move |rule| (rule, at)));
        Self {
            route,
            settings,
            cache,
            bucket,
            metrics,
            router: Router::new(rules, route.numbers),
            judge: route.as_take().map(|take| Box::new(take.arrivals.judge(route.numbers)) as Judge),
            ids: members.map(super::dedup::destination_id).collect(),
            last_destinations: Arc::default(),
            acks_drift: false,
            drifted: Vec::new(),
            ledger: Ledger::default(),
            groups: Lanes::default(),
            twins: Lanes::default(),
            steps: Vec::new(),
            batcher: Batcher::new(route.max_bytes, settings.linger),
            retries: BTreeMap::new(),
            budget: Budget::new(settings.retry, now),
            budget_at: now,
            rng: fastrand::Rng::new(),
            to_park: Vec::new(),
            worn: 0,
            has_let_go: false,
        }
    }

    /// Whether everything that it holds can go back to the queue without nearing a delivery limit.
    pub fn can_give_back(&self) -> bool {
        self.worn == 0
    }

    /// Frees the memory of what waits and of what still comes, and keeps one job to probe with. The
    /// others stay unacked, so they return to the queue once, when the session ends.
    pub fn let_go(&mut self, now: Instant) {
        let probe = self.batcher.pop().into_iter().next().or(std::mem::take(&mut self.retries).into_values().next());
        self.batcher = Batcher::new(self.route.max_bytes, self.settings.linger);
        (self.groups, self.twins, self.has_let_go) = (Lanes::default(), Lanes::default(), true);
        if let Some(probe) = probe {
            self.enqueue(probe, now);
        }
    }

    /// Whether it has let go, and has nothing left to send.
    pub fn is_spent(&self, now: Instant) -> bool {
        self.has_let_go && self.retries.is_empty() && self.batcher.due(now).is_none()
    }

    pub fn accept(&mut self, delivery: Delivery, held: Option<Held>, now: Instant) {
        self.ledger.open(delivery.tag);
        let decoded = delivery.raw.decode();
        let mut job = Box::new(Job { tag: delivery.tag, raw: delivery.raw, _held: held, ..Job::default() });
        job.message = match decoded {
            Ok(message) => message,
            Err(why) => return self.give_up(job, format!("it cannot be decoded: {why}"), now),
        };
        let deliveries = job.message.take_delivery_count();
        if job.message.property(Property::ReplyTo).is_some() {
            self.metrics.reply_to.inc();
        }
        let (Role::Take(take), Some(judge)) = (&self.route.role, &self.judge) else {
            job.to = self.router.route(&job.message);
            if job.to.is_empty() {
                return self.give_up(job, "no binding explains it; it may have come by BCC".into(), now);
            }
            return self.admit(job, true, now);
        };
        job.to = vec![0];
        job.worn = take.delivery_limit.is_some_and(|limit| deliveries >= limit / 2);
        self.worn += usize::from(job.worn);
        // SQS has given this message up, so whatever any cache remembers, it is no duplicate.
        if returned::unwrap(&mut job.message) {
            return self.admit(job, false, now);
        }
        match judge(&job.message) {
            // A redelivery may be from before the handover, when the tap did not get it.
            Arrival::Bound if self.acks_drift && !delivery.redelivered => return self.drifted.push(job),
            Arrival::Unexplained => _ = self.metrics.unexplained.inc(),
            // No tap could keep what is sent by name in order with the rest.
            Arrival::Possible
                if self.route.order_by.is_some() && job.message.exchange.is_empty() && !take.arrivals.is_empty() =>
            {
                _ = self.metrics.unexplained.inc()
            }
            _ => {}
        }
        self.admit(job, true, now);
    }

    /// Takes the result of a check, made after these deliveries arrived, that the live taps are bound.
    pub fn drift_checked(&mut self, jobs: Batch, taps_are_bound: bool, now: Instant) {
        for job in jobs {
            if taps_are_bound {
                self.metrics.drift.inc();
                self.finish(&job, now);
            } else {
                self.admit(job, true, now);
            }
        }
    }

    fn admit(&mut self, mut job: Box<Job>, deduplicate: bool, now: Instant) {
        if self.has_let_go {
            return;
        }
        let dedup = &self.settings.dedup;
        job.identity =
            self.cache.filter(|_| deduplicate).and_then(|_| Identity::of(&job.message, &dedup.key, dedup.content));
        job.group = self.route.order_by.as_ref().map(|order| order.group(&job.message));
        let free = match job.group.clone() {
            Some(group) => self.groups.enter(group, job),
            None => Some(job),
        };
        self.steps.extend(free.map(Step::InOrder));
        self.advance(now);
    }

    /// A loop and not recursion, since one finished job can release a long line of duplicates.
    fn advance(&mut self, now: Instant) {
        while let Some(step) = self.steps.pop() {
            match step {
                Step::InOrder(job) => {
                    let free = match job.identity {
                        Some(identity) => self.twins.enter(identity, job),
                        None => Some(job),
                    };
                    self.steps.extend(free.map(Step::Alone));
                }
                Step::Alone(mut job) => {
                    job.served = self.cache.zip(job.identity).and_then(|(cache, identity)| cache.served(identity));
                    if let Some(served) = &job.served {
                        job.to.retain(|&member| !served.contains(&self.ids[member]));
                    }
                    if job.to.is_empty() {
                        self.metrics.deduplicated.inc();
                        self.finish(&job, now);
                    } else {
                        self.encode(job, now);
                    }
                }
            }
        }
    }

    fn encode(&mut self, mut job: Box<Job>, now: Instant) {
        let route = self.route;
        let labels: Vec<_> = job.to.iter().map(|&member| route.members()[member].label.as_str()).collect();
        let envelope;
        (envelope, job.upload) = match Envelope::fit(
            &job.message,
            &labels,
            &route.pins,
            Room { max_bytes: route.max_bytes, bucket: self.bucket },
        ) {
            Ok(fitted) => fitted,
            Err(reason) => return self.give_up(job, reason, now),
        };
        let to = if job.upload.is_some() { &job.to[..1] } else { &job.to[..] };
        let ids = to.iter().map(|&member| self.ids[member]);
        if !ids.clone().eq(self.last_destinations.iter().copied()) {
            self.last_destinations = ids.collect();
        }
        job.destinations = self.last_destinations.clone();
        let fifo_id = || job.identity.unwrap_or_else(Identity::unique).delivery_id(&job.destinations);
        job.entry = Entry { envelope, fifo: job.group.clone().map(|group| (group, fifo_id())) };
        self.enqueue(job, now);
    }

    fn enqueue(&mut self, job: Box<Job>, now: Instant) {
        if job.suspect || job.upload.is_some() {
            self.batcher.push_alone(job, now);
        } else {
            let size = job.entry.envelope.size();
            self.batcher.push(job, size, now);
        }
    }

    /// Takes the result of a request.
    pub fn sent(&mut self, batch: Batch, sent: Sent, now: Instant) {
        let together = batch.len() > 1;
        // One delay for all, so that they can share a request again.
        let failures = batch.iter().map(|job| job.failures).max().unwrap_or_default() + 1;
        let retry_at = now + self.settings.retry.delay(failures, &mut self.rng);
        for (at, mut job) in batch.into_iter().enumerate() {
            match sent.as_ref().and_then(|results| results[at].as_ref()) {
                Ok(()) => {
                    self.budget.earn(1);
                    job.to.drain(..job.destinations.len()).for_each(|member| _ = self.metrics.by_member[member].inc());
                    if job.to.is_empty() { self.finish(&job, now) } else { self.steps.push(Step::Alone(job)) }
                }
                Err(failure) if failure.kind != Kind::BadMessage => {
                    job.failures += 1;
                    job.throttled = failure.kind == Kind::Throttled;
                    self.retries.insert((retry_at, job.tag), job);
                }
                Err(_) if sent.is_err() && together => {
                    job.suspect = true;
                    self.enqueue(job, now);
                }
                Err(failure) => self.give_up(job, failure.cause.clone(), now),
            }
        }
        self.advance(now);
    }

    /// Moves the retries that are due back to the batcher, and says when to ask again.
    pub fn retry(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let first = self.retries.first_entry()?;
            let due = first.key().0.max(self.budget_at);
            if due > now {
                return Some(due);
            }
            match if first.get().throttled { Ok(()) } else { self.budget.spend(now) } {
                Err(later) => self.budget_at = later,
                Ok(()) => {
                    let job = first.remove();
                    self.metrics.retried.inc();
                    self.enqueue(job, now);
                }
            }
        }
    }

    /// For a message that can never be sent. A mirror copy is only counted: the old side has it.
    fn give_up(&mut self, job: Box<Job>, reason: String, now: Instant) {
        if self.route.is_mirror() {
            if self.metrics.unsendable.inc().is_multiple_of(1000) {
                warn!("a copy was not sent: {reason}");
            }
            return self.finish(&job, now);
        }
        let members = self.route.members();
        let to = if self.judge.is_some() { &[0][..] } else { &job.to };
        let to = to.iter().map(|&member| members[member].queue.clone()).collect();
        let parked = Parked { reason, source: self.route.queue.clone(), to, original: job.raw.clone() };
        self.to_park.push((job, parked));
    }

    /// The broker has confirmed the job's parked copy.
    pub fn parked(&mut self, job: &Job, now: Instant) {
        self.metrics.parked.inc();
        self.finish(job, now);
        self.advance(now);
    }

    /// The only way to an ack.
    fn finish(&mut self, job: &Job, now: Instant) {
        self.ledger.finish(job.tag, now);
        self.worn -= usize::from(job.worn);
        self.steps.extend(job.group.clone().and_then(|group| self.groups.leave(group)).map(Step::InOrder));
        self.steps.extend(job.identity.and_then(|identity| self.twins.leave(identity)).map(Step::Alone));
    }
}

#[cfg(test)]
mod tests;
