//! What becomes of each delivery of one channel: route, deduplicate, encode, batch, retry, park.
//! `Pipeline::finish` is the only way to an ack, and `AckReason` lists why it is called.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::warn;

use super::{
    counters::Counters,
    dedup::{Deduplicator, Destinations, destination_id},
    job::{History, Incoming, Outgoing, Parking, Score, Ticket},
    protocol::Shared,
    spec::{Role, Route},
};
use crate::{
    contract::MAX_BATCH_ENTRIES,
    envelope::{Deadline, Envelope, Identity, Parked, Room, Upload, digest, returned},
    flow::{Ack, Batcher, Budget, Lanes, Ledger},
    format::Sending,
    mapping::Arrival,
    message::{Delivery, Field, Message, Property, Raw},
    request::{Entry, Failure, FailureKind, Sent, Target},
    routing::Router,
};

/// After this many failures an entry gets a request to itself, and its route is not healthy.
const STUCK_FAILURES: u32 = 5;
/// An entry is parked once it has failed this often, and this often while others were accepted.
const HOPELESS_FAILURES: u32 = 10;
const HOPELESS_OWN_FAILURES: u32 = 5;
/// Nothing can be accepted beside an entry that the others wait for. That one is parked after this many
/// failures, which take over a minute, if AWS answered the requests and failed only the entry.
const BLOCKING_FAILURES: u32 = 40;
/// Others count as accepted if they outnumber the new failures by this much.
const CLEAR_MAJORITY: u64 = 20;
const PARKING_RETRY: Duration = Duration::from_secs(1);

/// Every reason to ack a delivery.
enum AckReason {
    /// AWS has accepted it for each of its queues.
    Accepted,
    /// RabbitMQ has confirmed its parked copy.
    Parked,
    /// AWS had accepted it before: see `dedup.rs`.
    Duplicate,
    /// It is a mirror copy that can never be sent. The old consumers have the message.
    UnsendableCopy(String),
}

/// What the machine knows when a result comes.
#[derive(Clone, Copy)]
pub struct Situation {
    /// False once the channel is lost.
    pub can_ack: bool,
    /// Whether no other message is expected: the queue gets no more, or the prefetch is used up.
    pub is_isolated: bool,
}

/// A job whose wait is over.
enum Released {
    ByItsKey(Box<Incoming>),
    ByItsTwin(Box<Incoming>),
}

type Judge = Box<dyn Fn(&Message) -> Arrival + Send + Sync>;

pub struct Pipeline {
    route: Arc<Route>,
    shared: Arc<Shared>,
    counters: Arc<Counters>,
    router: Router,
    /// For a take: whether the queue's bindings explain a delivery.
    judge: Option<Judge>,
    /// The ids of the queue and of the members, and the last entry's destinations, which the next usually shares.
    source: u64,
    ids: Vec<u64>,
    last_destinations: Destinations,
    ledger: Ledger,
    groups: Lanes<String, Box<Incoming>>,
    twins: Lanes<Identity, Box<Incoming>>,
    released: Vec<Released>,
    batcher: Batcher<Outgoing>,
    /// By time and tag. Those after throttling need no budget, since the request limit paces them.
    retries: BTreeMap<(Instant, u64), Outgoing>,
    throttled: BTreeMap<(Instant, u64), Outgoing>,
    budget: Budget,
    budget_at: Instant,
    to_park: VecDeque<(Instant, Parking)>,
    score: Score,
    /// Each stuck entry holds a clone.
    stuck: Arc<()>,
    most_deliveries: i64,
    rng: fastrand::Rng,
}

impl Pipeline {
    pub fn new(route: Arc<Route>, shared: Arc<Shared>, counters: Arc<Counters>, seed: u64, now: Instant) -> Self {
        let members = route.members().iter();
        let rules = members.clone().zip(0..).flat_map(|(member, at)| member.rules.iter().map(move |rule| (rule, at)));
        Self {
            router: Router::new(rules, route.numbers),
            judge: match &route.role {
                Role::Take { arrivals, .. } => Some(Box::new(arrivals.judge(route.numbers))),
                _ => None,
            },
            source: digest(&route.queue, &[]) as u64,
            ids: members.map(destination_id).collect(),
            last_destinations: Arc::default(),
            ledger: Ledger::default(),
            groups: Lanes::default(),
            twins: Lanes::default(),
            released: Vec::new(),
            batcher: Batcher::new(route.max_bytes, route.linger.unwrap_or(shared.settings.linger)),
            retries: BTreeMap::new(),
            throttled: BTreeMap::new(),
            budget: Budget::new(shared.settings.retry, now),
            budget_at: now,
            to_park: VecDeque::new(),
            score: Score::default(),
            stuck: Arc::default(),
            most_deliveries: 0,
            rng: fastrand::Rng::with_seed(seed),
            route,
            shared,
            counters,
        }
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The deliveries that have no ack coming yet, the forgotten ones included.
    pub fn unfinished(&self) -> usize {
        self.ledger.unfinished()
    }

    /// Whether nothing waits to be sent or parked.
    pub fn is_empty(&self) -> bool {
        self.waiting().next().is_none() && self.to_park.is_empty()
    }

    fn waiting(&self) -> impl Iterator<Item = &Outgoing> {
        self.batcher.entries().chain(self.retries.values()).chain(self.throttled.values())
    }

    pub fn has_untried(&self) -> bool {
        self.batcher.entries().any(|job| job.history.failures == 0)
    }

    pub fn has_stuck(&self) -> bool {
        Arc::strong_count(&self.stuck) > 1
    }

    pub fn has_only_stuck(&self) -> bool {
        self.to_park.is_empty() && self.waiting().all(|job| job.history.stuck.is_some())
    }

    pub fn has_parking(&self) -> bool {
        !self.to_park.is_empty()
    }

    /// How often the broker has delivered any of the unfinished messages before, at most.
    pub fn most_deliveries(&self) -> i64 {
        self.most_deliveries
    }

    /// Frees the memory of all that waits, or of all but one job to try with. What is forgotten stays
    /// unacked, and goes back when the channel closes. Nothing may be accepted after this.
    pub fn forget(&mut self, keeps_one: bool, now: Instant) {
        let fresh = std::mem::replace(&mut self.batcher, Batcher::new(self.route.max_bytes, Duration::ZERO)).remove(0);
        (self.groups, self.twins) = Default::default();
        let mut room = usize::from(keeps_one);
        let mut fits = || std::mem::take(&mut room) > 0;
        self.to_park.retain(|_| fits());
        fresh.filter(|_| fits()).into_iter().for_each(|job| self.enqueue(job, now));
        self.retries.retain(|_, _| fits());
        self.throttled.retain(|_, _| fits());
    }

    /// With `is_rebound`, the queue should get nothing through its bindings any more.
    pub fn accept(&mut self, delivery: Delivery, is_rebound: bool, now: Instant) {
        let redelivered = delivery.redelivered;
        let Some(mut job) = self.decode(delivery, now) else { return };
        let (message, counters) = (&mut job.message, &self.counters);
        let is_ordered = self.route.order_by.is_some();
        for &member in job.to.iter().filter(|&&member| self.route.members()[member].format.is_request(message)) {
            counters.requests_by_member.get(member).map(|requests| requests.inc());
            counters.reply_to.inc();
        }
        if is_ordered && matches!(message.property(Property::Priority), Some(Field::Number(1..))) {
            counters.prioritised.inc();
        }
        // SQS has given a returned message up, so whatever any cache remembers, it is no duplicate.
        let is_returned = self.judge.is_some() && returned::unwrap(message);
        match self.judge.as_ref().filter(|_| !is_returned).map(|judge| judge(message)) {
            Some(Arrival::Unexplained) => _ = counters.unexplained.inc(),
            // No tap could keep what is sent by name in order with the rest.
            Some(Arrival::ByName) if is_ordered => _ = counters.unexplained.inc(),
            Some(Arrival::Bound) if is_rebound => _ = counters.rebound.inc(),
            _ => {}
        }
        job.ticket.identity =
            self.dedup().filter(|_| !is_returned).and_then(|dedup| dedup.identify(&job.message, redelivered));
        self.admit(job, now);
    }

    /// Takes a copy of a message that SNS may have dropped. With a reason, it is parked and not sent.
    pub fn accept_copy(&mut self, tag: u64, raw: Raw, reason_to_park: Option<&str>, now: Instant) {
        match (self.decode(Delivery { tag, consumer: 0, redelivered: true, raw }, now), reason_to_park) {
            (Some(job), Some(reason)) => self.give_up(job, reason.into(), now),
            (Some(job), None) => self.admit(job, now),
            (None, _) => {}
        }
    }

    fn dedup(&self) -> Option<&Deduplicator> {
        self.shared.dedup.as_ref()
    }

    /// Opens the delivery in the ledger, and finds its destinations. `None` if it cannot go anywhere.
    fn decode(&mut self, Delivery { tag, raw, .. }: Delivery, now: Instant) -> Option<Box<Incoming>> {
        if self.ledger.unfinished() == 0 {
            self.most_deliveries = 0;
        }
        self.ledger.open(tag);
        let (decoded, held) = (raw.decode(), Some(self.shared.buffer.hold(raw.head.len() + raw.body.len())));
        let to = Vec::from_iter(self.judge.is_some().then_some(0));
        let mut job =
            Box::new(Incoming { ticket: Ticket { tag, ..Ticket::default() }, raw, to, held, ..Incoming::default() });
        let reason = match decoded {
            Err(why) => format!("it cannot be decoded: {why}"),
            Ok(message) => {
                job.message = message;
                self.most_deliveries = self.most_deliveries.max(job.message.take_delivery_count());
                if self.judge.is_none() {
                    job.to = self.router.route(&job.message);
                }
                if !job.to.is_empty() {
                    return Some(job);
                }
                "no binding explains it; it may have come by BCC".into()
            }
        };
        self.give_up(job, reason, now);
        None
    }

    fn admit(&mut self, mut job: Box<Incoming>, now: Instant) {
        job.ticket.group = self.route.order_by.as_ref().map(|order| order.group(&job.message));
        let free = match job.ticket.group.clone() {
            Some(group) => self.groups.enter(group, job),
            None => Some(job),
        };
        self.released.extend(free.map(Released::ByItsKey));
        self.advance(now);
    }

    /// A loop and not recursion, since one finished job can release a long line of duplicates.
    fn advance(&mut self, now: Instant) {
        while let Some(released) = self.released.pop() {
            match released {
                Released::ByItsKey(job) => {
                    let free = match job.ticket.identity {
                        Some(identity) => self.twins.enter(identity, job),
                        None => Some(job),
                    };
                    self.released.extend(free.map(Released::ByItsTwin));
                }
                Released::ByItsTwin(mut job) => {
                    let lookup = self.dedup().zip(job.ticket.identity);
                    if let Some(served) = lookup.and_then(|(dedup, identity)| dedup.served(identity, self.source)) {
                        job.to.retain(|&member| !served.contains(&self.ids[member]));
                        job.served = served.to_vec();
                    }
                    self.encode_or_finish(job, AckReason::Duplicate, now);
                }
            }
        }
    }

    fn encode_or_finish(&mut self, mut job: Box<Incoming>, reason: AckReason, now: Instant) {
        if job.to.is_empty() {
            return self.finish(job.ticket, reason, now);
        }
        let (count, envelope, upload) = match self.encode(&mut job, now) {
            Ok(encoded) => encoded,
            Err(reason) => return self.give_up(job, reason, now),
        };
        let ids = job.to[..count].iter().map(|&member| self.ids[member]);
        if !ids.clone().eq(self.last_destinations.iter().copied()) {
            self.last_destinations = ids.collect();
        }
        let destinations = self.last_destinations.clone();
        let keyed = job.ticket.identity.filter(|_| self.dedup().is_some_and(Deduplicator::has_key));
        let fifo_id = || keyed.unwrap_or_else(Identity::unique).delivery_id(&destinations);
        let entry = Entry { envelope, fifo: job.ticket.group.clone().map(|group| (group, fifo_id())) };
        let history = History::default();
        self.enqueue(Outgoing { incoming: job, entry, upload, is_duplicate: false, destinations, history }, now);
    }

    /// Encodes the message for those of its members that share a format, and puts them first. Returns
    /// their count. A format that cannot express it fails only when the others have been served.
    fn encode(&self, job: &mut Incoming, now: Instant) -> Result<(usize, Envelope, Option<Upload>), String> {
        let (route, format_of) = (&self.route, |member: &usize| self.route.members()[*member].format);
        let deadline = Deadline::of(&job.message, || self.shared.unix_millis(now));
        let room = Room { max_bytes: route.max_bytes, bucket: self.shared.bucket.as_deref() };
        let (mut untried, is_filtered) = (job.to.len(), matches!(route.target, Target::Topic(_)));
        loop {
            let format = format_of(&job.to[0]);
            job.to[..untried].sort_by_key(|member| format_of(member) != format);
            let count = job.to.iter().take_while(|member| format_of(member) == format).count();
            // Such a message names its queue.
            let sharing = if format.retries_by_origin() { 1 } else { count };
            let to = &Vec::from_iter(job.to[..sharing].iter().map(|&member| route.members()[member].label.as_str()));
            let queue = &route.members()[job.to[0]].queue;
            match format.encode(&job.message, &Sending { to, queue, is_filtered, pins: &route.pins, deadline, room }) {
                // Each queue gets an object of its own in S3.
                Ok((envelope, upload)) => return Ok((if upload.is_some() { 1 } else { sharing }, envelope, upload)),
                Err(reason) if count == untried => return Err(reason),
                Err(_) => job.to[..untried].rotate_left(count),
            }
            untried -= count;
        }
    }

    fn enqueue(&mut self, job: Outgoing, now: Instant) {
        if job.history.goes_alone || job.upload.is_some() {
            self.batcher.push_alone(job, now);
        } else {
            let size = job.entry.envelope.size();
            self.batcher.push(job, size, now);
        }
    }

    /// Moves the retries that are due back to the batcher, and says when the next batch or retry is due.
    pub fn due(&mut self, now: Instant) -> Option<Instant> {
        while let Some(first) = self.throttled.first_entry().filter(|first| first.key().0 <= now) {
            let job = first.remove();
            self.enqueue(job, now);
        }
        while let Some(first) = self.retries.first_entry().filter(|first| first.key().0.max(self.budget_at) <= now) {
            match self.budget.spend(now) {
                Err(later) => self.budget_at = later,
                Ok(()) => {
                    let job = first.remove();
                    self.enqueue(job, now);
                }
            }
        }
        let retry = self.retries.keys().next().map(|(at, _)| self.budget_at.max(*at));
        [self.batcher.due(now), retry, self.throttled.keys().next().map(|(at, _)| *at)].into_iter().flatten().min()
    }

    /// Another replica may get what went back.
    pub fn expect_no_redelivery(&self) {
        self.dedup().inspect(|dedup| dedup.expect_no_redelivery(self.source));
    }

    /// Lets batches wait for this many messages, unless those could be waiting for the batch: behind
    /// their key, or behind a small prefetch.
    pub fn expect(&mut self, backlog: u64, now: Instant) {
        if self.route.order_by.is_none() && usize::from(self.shared.settings.prefetch.get()) >= MAX_BATCH_ENTRIES {
            self.batcher.expect(backlog, now);
        }
    }

    pub fn next_batch(&mut self) -> Vec<Outgoing> {
        self.batcher.pop()
    }

    /// One of the entries that have failed least, so that a bad one cannot keep the breaker open.
    pub fn next_probe(&mut self) -> Vec<Outgoing> {
        let best = self.batcher.entries().enumerate().min_by_key(|(_, job)| (job.history.failures, self.rng.u32(..)));
        Vec::from_iter(best.map(|(at, _)| at).and_then(|at| self.batcher.remove(at)))
    }

    /// Takes the result of a request. `accepted` is told of each entry that AWS took.
    pub fn sent(
        &mut self,
        jobs: Vec<Outgoing>,
        sent: &Sent,
        situation: Situation,
        mut accepted: impl FnMut(Raw, Destinations),
        now: Instant,
    ) {
        let is_alone = jobs.len() == 1;
        let is_blocking =
            sent.is_ok() && (situation.is_isolated || self.route.order_by.is_some() && self.unfinished() > 1);
        // One delay for all, so that they can share a request again.
        let failures = jobs.iter().map(|job| job.history.failures).max().unwrap_or_default() + 1;
        let retry_at = now + self.shared.settings.retry.delay(failures, &mut self.rng);
        for (at, mut job) in jobs.into_iter().enumerate() {
            match sent.as_ref().and_then(|results| results[at].as_ref()) {
                Ok(()) => {
                    accepted(job.incoming.raw.clone(), job.destinations.clone());
                    self.accepted(job, situation.can_ack, now);
                }
                Err(failure) if failure.kind != FailureKind::BadMessage => {
                    self.failed(job, failure, is_blocking, retry_at, now)
                }
                // AWS refused the whole request because of one entry, which may be another.
                Err(_) if sent.is_err() && !is_alone => {
                    job.history.goes_alone = true;
                    self.enqueue(job, now);
                }
                Err(failure) => self.give_up(job.incoming, failure.problem.cause.clone(), now),
            }
        }
        self.advance(now);
    }

    fn accepted(
        &mut self,
        Outgoing { incoming: mut job, destinations, is_duplicate, .. }: Outgoing,
        can_ack: bool,
        now: Instant,
    ) {
        self.budget.earn(1);
        self.score.accepted += 1;
        for member in job.to.drain(..destinations.len()) {
            self.counters.by_member.get(member).map(|sent| sent.inc());
        }
        if let Some(dedup) = self.dedup() {
            let all = || {
                if job.served.is_empty() {
                    destinations.clone()
                } else {
                    [&job.served, &destinations[..]].concat().into()
                }
            };
            dedup.record(&job.message, job.ticket.identity, self.source, can_ack, all);
        }
        if !job.to.is_empty() {
            job.served.extend_from_slice(&destinations);
        }
        self.encode_or_finish(job, if is_duplicate { AckReason::Duplicate } else { AckReason::Accepted }, now);
    }

    fn failed(&mut self, mut job: Outgoing, failure: &Failure, is_blocking: bool, retry_at: Instant, now: Instant) {
        self.counters.retried.inc();
        let (history, key) = (&mut job.history, (retry_at, job.incoming.ticket.tag));
        history.failures += 1;
        if failure.kind == FailureKind::Throttled {
            return drop(self.throttled.insert(key, job));
        }
        let (accepted, failed) =
            (self.score.accepted - history.score.accepted, self.score.failed - history.score.failed);
        if history.failures == 1 {
            self.score.failed += 1;
        } else if accepted > CLEAR_MAJORITY * failed {
            history.own_failures += 1;
        }
        history.score = self.score;
        history.blocking_failures += u32::from(is_blocking && failure.kind == FailureKind::Transient);
        let is_hopeless = history.failures >= HOPELESS_FAILURES && history.own_failures >= HOPELESS_OWN_FAILURES;
        if is_hopeless || history.blocking_failures >= BLOCKING_FAILURES {
            let reason = format!("it failed {} times while AWS worked: {}", history.failures, failure.problem.cause);
            return self.give_up(job.incoming, reason, now);
        }
        history.goes_alone |= history.failures >= STUCK_FAILURES;
        if history.failures >= STUCK_FAILURES || failure.kind == FailureKind::Operator {
            history.stuck = Some(self.stuck.clone());
        }
        self.retries.insert(key, job);
    }

    /// For a message that can never be sent.
    fn give_up(&mut self, job: Box<Incoming>, reason: String, now: Instant) {
        let Incoming { ticket, raw, to, held, .. } = *job;
        if self.route.is_mirror() {
            return self.finish(ticket, AckReason::UnsendableCopy(reason), now);
        }
        let to = to.iter().map(|&member| self.route.members()[member].queue.clone()).collect();
        let parked = Parked { reason, source: self.route.queue.clone(), to, original: raw };
        self.to_park.push_back((now, Parking { ticket, parked, _held: held }));
    }

    /// It stops counting towards the buffer, since an alarm can hold its publish up for any time.
    pub fn next_parking(&mut self, now: Instant) -> Option<Parking> {
        self.to_park.pop_front_if(|(due, _)| *due <= now).map(|(_, job)| Parking { _held: None, ..job })
    }

    pub fn parked(&mut self, job: Parking, is_confirmed: bool, now: Instant) {
        if !is_confirmed {
            return self.to_park.push_front((now + PARKING_RETRY, job));
        }
        warn!("parked a message: {}", job.parked.reason);
        self.finish(job.ticket, AckReason::Parked, now);
        self.advance(now);
    }

    /// The only way to an ack.
    fn finish(&mut self, ticket: Ticket, reason: AckReason, now: Instant) {
        match reason {
            AckReason::Accepted => _ = self.counters.forwarded.inc(),
            AckReason::Parked => _ = self.counters.parked.inc(),
            AckReason::Duplicate => _ = self.counters.deduplicated.inc(),
            AckReason::UnsendableCopy(why) => {
                if self.counters.unsendable.inc().is_multiple_of(1000) {
                    warn!("a copy was not sent: {why}");
                }
            }
        }
        self.ledger.finish(ticket.tag, now);
        self.released.extend(ticket.group.and_then(|group| self.groups.leave(group)).map(Released::ByItsKey));
        self.released.extend(ticket.identity.and_then(|identity| self.twins.leave(identity)).map(Released::ByItsTwin));
    }

    /// The acks that are due, and when more will be.
    pub fn acks(&mut self, now: Instant) -> (Vec<Ack>, Option<Instant>) {
        (self.ledger.acks(now), self.ledger.due())
    }

    pub fn final_acks(&mut self) -> Vec<Ack> {
        self.ledger.final_acks()
    }
}
