//! When a route reads, sends and stops. The driver calls `handle` for each event, then `poll`, and
//! carries out the actions. It calls `poll` again at the time that `poll` returned.
//!
//! A message is acked when the pipeline has finished it, for one of the reasons in `AckReason`: AWS
//! accepted it, its parked copy is confirmed, it is a duplicate, or it is an unsendable mirror copy.
//! A message goes back to its queue in one way only: its channel closes. `ends_draining` says when
//! hopgate chooses that. Closing returns what is unfinished, and also what the route left aside:
//! deliveries that came while it drained or did not fit in the buffer (`delivered`), and those that
//! it dropped to free the buffer (`free_buffer`).

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{
    conditions::{Conditions, Turn},
    counters::Counters,
    dedup::destination_id,
    outlet::{Outlet, Request},
    path::Path,
    pipeline::{Pipeline, Situation},
    protocol::{self, Action, Activity, BLOCKED_BY_ALARM, Event, Health, Opened, Shared},
    spec::Route,
};
use crate::{
    flow::{BreakerState, Share, Trickle},
    message::Delivery,
    problem::one_line,
    request::{Failure, Sent, Target},
};

const TICK: Duration = Duration::from_millis(500);
/// A route that has had no delivery for this long is idle.
const IDLE: Duration = Duration::from_secs(1);
/// How long a route waits for its turn, and for a deleted queue to come back, before it says so or gives up.
const TURN_PATIENCE: Duration = Duration::from_secs(30);
const MISSING_PATIENCE: Duration = Duration::from_secs(15);
/// How long a route without a channel tries one message, while another delivery can still be afforded.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(300);
const MIN_PREFETCH: u64 = 4;
/// While the breaker is half-open: several, in case the first is one that always fails.
const PROBE_PREFETCH: u16 = 16;
const MAX_PARKING: usize = 16;
/// Past this part of `max_buffered`, a route that holds more than `OWN_BYTES` takes nothing more.
const OVERFLOW: f64 = 1.25;
const OWN_BYTES: u64 = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// It has no channel, and opens one when it may read, but not before this time.
    Waiting(Instant),
    Opening,
    /// It consumes with this prefetch. With zero, it has no consumer just now.
    Reading(u16),
    /// A take has cancelled its consumer, and will start one with another prefetch.
    Resizing,
    /// A take has cancelled its consumer, and will drain. It still accepts what was on its way.
    Cancelling,
    /// It finishes what it holds. New deliveries are left unacked.
    Draining,
    /// The channel was lost at this time. It waits for its requests, so that the next channel overtakes nothing.
    Orphaned(Instant),
    Closing,
    /// A live tap sends its copies straight to this member, which SNS may not have reached.
    Resending(usize),
    /// It had to stop before that was done, and parks those copies.
    ParkingCopies(usize),
    Stopped,
}

use State::*;

pub struct Machine {
    route: Arc<Route>,
    shared: Arc<Shared>,
    counters: Arc<Counters>,
    conditions: Conditions,
    state: State,
    pipeline: Pipeline,
    outlet: Outlet,
    /// For a tap.
    path: Option<Path>,
    share: Option<Share>,
    /// Set while a take has stepped back from its SQS consumer.
    trickle: Option<Trickle>,
    actions: Vec<Action>,
    rng: fastrand::Rng,
    /// Set when it is told to stop: the time after which it starts no request.
    stop_by: Option<Instant>,
    /// The number of the channel's latest consumer.
    consumer: u32,
    has_lease: bool,
    /// The queues before it that it has seen drained, and those that the channel being opened waits for.
    passed: Vec<String>,
    awaited: Vec<String>,
    out_of_turn_since: Option<Instant>,
    missing_since: Option<Instant>,
    last_delivery: Instant,
    /// When it last had something to send, or was kept from sending.
    last_busy: Instant,
    /// Whether the old queue has been idle since its handover, so that its backlog is gone.
    was_emptied: bool,
    /// A moving average of the size of a body.
    size: u64,
    parking: usize,
    parking_failure: Option<String>,
    activity: Activity,
    /// Why the last channels were lost, and how many in a row.
    channel_failure: Option<(String, u32)>,
}

impl Machine {
    pub fn new(
        route: Arc<Route>,
        shared: Arc<Shared>,
        counters: Arc<Counters>,
        conditions: Conditions,
        seed: u64,
        now: Instant,
    ) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            state: Waiting(now),
            pipeline: Pipeline::new(route.clone(), shared.clone(), counters.clone(), rng.u64(..), now),
            outlet: Outlet::new(&shared.settings, shared.requests.clone(), now),
            path: route.as_tap().map(|_| Path::new(!route.is_mirror(), shared.kept.clone(), rng.fork(), now)),
            share: route.share().map(Share::new),
            trickle: None,
            actions: Vec::new(),
            stop_by: None,
            consumer: 0,
            has_lease: false,
            passed: Vec::new(),
            awaited: Vec::new(),
            out_of_turn_since: None,
            missing_since: None,
            last_delivery: now,
            last_busy: now,
            was_emptied: false,
            size: 0,
            parking: 0,
            parking_failure: None,
            activity: Activity::Starting,
            channel_failure: None,
            route,
            shared,
            counters,
            conditions,
            rng,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.state == Stopped
    }

    fn has_channel(&self) -> bool {
        matches!(self.state, Reading(_) | Resizing | Cancelling | Draining)
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        match (event, self.state) {
            (Event::Delivered(delivery), _) => self.delivered(delivery, now),
            (Event::Sent(request, sent), _) => self.sent(request, &sent, now),
            (Event::Parked(job, result), _) if self.parking > 0 => {
                self.parking -= 1;
                self.pipeline.parked(job, result.is_ok(), now);
                let said = std::mem::replace(&mut self.parking_failure, result.err());
                // The gateway names an alarm once for all routes.
                let news =
                    self.parking_failure.as_ref().filter(|why| said.as_ref() != Some(why) && *why != BLOCKED_BY_ALARM);
                news.filter(|_| !self.conditions.has_alarm).inspect(|why| warn!("{why}"));
            }
            (Event::Checked(result), _) => {
                let is_leaving = self.is_leaving();
                if let Some(path) = &mut self.path {
                    path.checked(result, is_leaving, now);
                }
            }
            (Event::Conditions(conditions), _) => {
                if conditions.turn == Turn::NotYet {
                    (self.passed, self.awaited) = Default::default();
                }
                self.was_emptied &= conditions.is_handed_over;
                self.conditions = conditions;
            }
            (Event::Counters(counts), _) => self.share.iter_mut().for_each(|share| share.counters(counts, now)),
            (Event::Backlog(ready), _) => match &mut self.share {
                Some(share) => share.backlog(ready, now),
                None => self.pipeline.expect(ready, now),
            },
            (Event::Stop, _) => _ = self.stop_by.get_or_insert(now + self.shared.settings.drain_timeout),
            (Event::Opened(opened), Opening) => self.opened(opened, now),
            (Event::Consuming, Reading(_)) => self.works(),
            (Event::Cancelled, Resizing) => self.state = Reading(0),
            (Event::Cancelled, Cancelling) => self.state = Draining,
            (Event::Lost(why), Opening | Reading(_) | Resizing | Cancelling | Draining) => self.lost(why, now),
            (Event::LeaseLost, _) => {
                self.has_lease = false;
                if self.has_channel() {
                    self.lost("its lease was lost".into(), now);
                }
            }
            (Event::Closed, Closing) => {
                let failures = self.channel_failure.as_ref().map(|(_, count)| *count);
                let pause = failures.map(|count| TICK / 5 + self.shared.settings.retry.delay(count, &mut self.rng));
                self.state = Waiting(now + pause.unwrap_or_default());
            }
            // About a channel that it has left behind.
            _ => {}
        }
    }

    fn works(&mut self) {
        if self.activity != Activity::Working {
            info!("reading");
        }
        (self.activity, self.channel_failure) = (Activity::Working, None);
    }

    fn opened(&mut self, opened: Opened, now: Instant) {
        self.out_of_turn_since = self.out_of_turn_since.or(Some(now)).filter(|_| opened == Opened::OutOfTurn);
        self.missing_since = self.missing_since.or(Some(now)).filter(|_| opened == Opened::Missing);
        if matches!(opened, Opened::Ready | Opened::NotNeeded) {
            self.passed.append(&mut self.awaited);
        }
        if opened != Opened::Ready {
            if self.route.order_by.is_some() && self.activity != Activity::StandingBy {
                self.pipeline.expect_no_redelivery();
            }
            (self.activity, self.channel_failure) = (Activity::StandingBy, None);
            // Replicas that test for a drained queue at the same moment spoil each other's test.
            self.state = Waiting(now + TICK.mul_f64(0.5 + self.rng.f64()));
            return;
        }
        (self.state, self.consumer, self.has_lease, self.last_delivery) = (Reading(0), 0, true, now);
        if self.share.is_some() || self.trickle.is_some() {
            self.works();
        }
    }

    fn lost(&mut self, why: String, now: Instant) {
        let (said, count) = self.channel_failure.take().unwrap_or_default();
        if said != why {
            warn!("{why}");
        }
        (self.state, self.activity, self.channel_failure) = (Orphaned(now), Activity::Failing, Some((why, count + 1)));
        // Before any result comes, which would release the next message of its key.
        self.pipeline.forget(true, now);
    }

    fn delivered(&mut self, delivery: Delivery, now: Instant) {
        let bytes = delivery.raw.body.len() as u64;
        self.size = if self.size == 0 { bytes } else { (self.size * 63 + bytes) / 64 };
        if !matches!(self.state, Reading(_) | Resizing | Cancelling) {
            return;
        }
        let follows_cancel = delivery.consumer != self.consumer || !matches!(self.state, Reading(1..));
        let may_be_copy = follows_cancel && self.conditions.repeats_on_cancel;
        let holds_much = self.pipeline.unfinished() as u64 * self.size > OWN_BYTES;
        let overflows = holds_much && self.shared.buffer.load() > OVERFLOW && !self.is_near_delivery_limit();
        if may_be_copy || overflows {
            // It is left unacked, so nothing after it may be accepted: a cumulative ack would cover it.
            self.state = Draining;
            return;
        }
        self.last_delivery = now;
        self.share.iter_mut().for_each(|share| share.took_one(now));
        self.trickle.iter_mut().for_each(|trickle| trickle.took_one(now));
        self.pipeline.accept(delivery, self.was_emptied, now);
    }

    fn sent(&mut self, request: Request, sent: &Sent, now: Instant) {
        let jobs = self.outlet.finish(request, sent, &self.counters, now);
        let is_resend = matches!(self.state, Resending(_));
        let is_full = matches!(self.state, Reading(prefetch @ 1..) if self.pipeline.unfinished() >= prefetch.into());
        let is_isolated = is_full || is_resend || self.conditions.until_idle || self.conditions.is_handed_over;
        let situation = Situation { can_ack: !matches!(self.state, Orphaned(_)), is_isolated };
        let mut path = self.path.as_mut().filter(|_| !is_resend);
        if let Some(path) = path.as_mut().filter(|_| sent.as_ref().is_err_and(Failure::is_not_found)) {
            path.topic_is_gone(now);
        }
        self.pipeline.sent(jobs, sent, situation, |raw, to| _ = path.as_mut().map(|path| path.keep(raw, to, now)), now);
    }

    /// Adds what to do now to `actions`, and says when to call again at the latest.
    pub fn poll(&mut self, now: Instant, actions: &mut Vec<Action>) -> Instant {
        self.guard(now);
        while let Some(next) = self.next_state(now) {
            self.state = next;
        }
        let next_request = self.start_requests(now);
        while self.parking < MAX_PARKING && !self.conditions.has_alarm && self.state != Closing {
            let Some(job) = self.pipeline.next_parking(now) else { break };
            self.parking += 1;
            self.actions.push(Action::Park(job));
        }
        // While the breaker is open, a check is made only to settle copies, or to open the way or make
        // room for the request that would close it.
        let (is_leaving, is_sending) = (self.is_leaving(), self.outlet.breaker(now) == BreakerState::Closed);
        let may_check = |path: &&mut Path| {
            self.state != Stopped && (is_sending || !path.is_open() || !path.has_room() || path.awaits_check())
        };
        if self.path.as_mut().filter(may_check).is_some_and(|path| path.starts_check(is_leaving, now)) {
            self.actions.push(Action::Check);
        }
        let (acks, next_ack) = self.pipeline.acks(now);
        self.actions.extend(acks.into_iter().filter(|_| self.has_channel()).map(Action::Ack).collect::<Vec<_>>());
        actions.append(&mut self.actions);
        let next_open = if let Waiting(until) = self.state { Some(until).filter(|until| *until > now) } else { None };
        [next_request, next_ack, next_open].into_iter().flatten().fold(now + TICK, Instant::min)
    }

    /// Steps back from a suspect SQS consumer, if old consumers can have the messages and no order forbids that.
    fn guard(&mut self, now: Instant) {
        let Conditions { has_suspect_consumer, has_old_consumers, .. } = self.conditions;
        let steps_back = has_suspect_consumer && has_old_consumers && self.route.order_by.is_none();
        if steps_back != self.trickle.is_some() {
            self.trickle = steps_back.then(|| Trickle::new(now));
            match steps_back {
                true => warn!("its SQS consumer seems not to work, so the old consumers get all but a trickle"),
                false => info!("it takes its full part again"),
            }
        }
    }

    /// Every change of state that no event brings about.
    fn next_state(&mut self, now: Instant) -> Option<State> {
        match self.state {
            Waiting(until) => self.leave_waiting(until, now),
            Opening if self.stop_by.is_some() => Some(self.close(now)),
            Reading(prefetch) => self.adjust_prefetch(prefetch, now),
            Draining => {
                self.free_buffer(now);
                self.ends_draining(now).then(|| {
                    let acks = self.pipeline.final_acks();
                    self.actions.extend(acks.into_iter().map(Action::Ack));
                    self.close(now)
                })
            }
            Orphaned(since) => {
                let keeps_trying = self.keeps_trying(now - since);
                self.pipeline.forget(keeps_trying, now);
                let is_parking = self.parking > 0 && keeps_trying;
                (self.outlet.is_idle() && self.pipeline.is_empty() && !is_parking).then(|| self.close(now))
            }
            Resending(member) | ParkingCopies(member) if self.is_done() => {
                self.path.as_mut()?.made_good(member);
                self.pipeline = self.new_pipeline(self.route.clone(), now);
                Some(Waiting(now))
            }
            Resending(member) if self.outlet.is_idle() && self.parking == 0 && self.must_stop(now) => {
                self.load_copies(
                    member,
                    Some("SNS may have dropped it, and the gateway stopped before it could send it again"),
                    now,
                )?;
                Some(ParkingCopies(member))
            }
            _ => None,
        }
    }

    fn leave_waiting(&mut self, until: Instant, now: Instant) -> Option<State> {
        if let Some(member) = self.path.as_ref().and_then(Path::missed_by) {
            return self.outlet.is_idle().then(|| self.load_copies(member, None, now))?.map(|()| Resending(member));
        }
        if self.stop_by.is_some() {
            return (!self.awaits_check(now)).then_some(Stopped);
        }
        if self.conditions.is_missing || self.conditions.turn == Turn::NotYet {
            self.opened(if self.conditions.is_missing { Opened::Missing } else { Opened::OutOfTurn }, now);
            return None;
        }
        if now < until || !self.may_read() || self.outlet.breaker(now) == BreakerState::Open {
            return None;
        }
        let (after, only_if_ready) = (self.queues_ahead(), self.conditions.until_idle);
        let needs_proof = self.path.is_some() || self.channel_failure.is_some();
        self.awaited = after.clone();
        self.actions.push(Action::Open(protocol::Opening { after, only_if_ready, needs_proof }));
        Some(Opening)
    }

    /// The queues that must drain before it reads, and that it has not seen drained.
    fn queues_ahead(&self) -> Vec<String> {
        let Turn::After(queues) = &self.conditions.turn else { return Vec::new() };
        queues.iter().filter(|queue| !self.passed.contains(queue)).cloned().collect()
    }

    fn may_read(&self) -> bool {
        let Conditions { obstacle, turn, is_missing, .. } = &self.conditions;
        self.stop_by.is_none()
            && obstacle.is_none()
            && *turn != Turn::NotYet
            && !is_missing
            && self.path.as_ref().is_none_or(Path::is_open)
    }

    fn adjust_prefetch(&mut self, current: u16, now: Instant) -> Option<State> {
        let is_idle = self.pipeline.unfinished() == 0 && now >= self.last_delivery + IDLE / 2;
        self.was_emptied |= is_idle && self.conditions.is_handed_over;
        let breaker = self.outlet.breaker(now);
        let leaves = !self.may_read()
            || !self.queues_ahead().is_empty()
            || is_idle && self.conditions.until_idle
            || breaker == BreakerState::Open && self.may_give_back()
            || self.free_buffer(now);
        let best = self.best_prefetch(current, breaker, now);
        // Every change takes a new consumer, so only a large one is worth it.
        let is_far_off = best / 2 >= current || best <= current / 4 && (self.share.is_none() || best == 0);
        if !leaves && (best == current || !is_far_off) {
            return None;
        }
        // A take cancels, and so returns nothing to the user's queue. A tap stays attached for as long
        // as it holds anything, which is how a drained tap is recognised.
        let (action, next) = match (current, leaves) {
            (0, false) => {
                self.consumer += 1;
                (Action::Consume(best), Reading(best))
            }
            (1.., _) if self.route.is_take() => (Action::Cancel, if leaves { Cancelling } else { Resizing }),
            _ => return Some(Draining),
        };
        self.actions.push(action);
        Some(next)
    }

    fn best_prefetch(&self, current: u16, breaker: BreakerState, now: Instant) -> u16 {
        let settings = &self.shared.settings;
        let size = if self.size > 0 { self.size } else { self.conditions.mean_size.unwrap_or(0) };
        let fitting =
            (settings.max_buffered / 2 / size.max(1)).max(MIN_PREFETCH).min(settings.prefetch.get().into()) as u16;
        let most = match breaker {
            // A quorum queue puts what is returned behind what was returned earlier. So each consumer
            // must take back all that the last one held, or the order is lost.
            _ if self.route.order_by.is_some() => settings.prefetch.get(),
            BreakerState::Open => 0,
            BreakerState::HalfOpen if self.pipeline.has_untried() => current,
            BreakerState::HalfOpen => fitting.min(PROBE_PREFETCH),
            BreakerState::Closed => fitting,
        };
        let share = self.share.as_ref().map(|share| share.allowance(now));
        share.into_iter().chain(self.trickle.as_ref().map(|trickle| trickle.allowance(now))).fold(most, u16::min)
    }

    /// A route that is held up must not keep the others from reading. Says whether it forgot its jobs.
    fn free_buffer(&mut self, now: Instant) -> bool {
        let is_held_up = self.outlet.breaker(now) != BreakerState::Closed || self.parking_problem().is_some();
        let forgets = is_held_up && self.pipeline.unfinished() > 1 && self.shared.buffer.is_full();
        if forgets && self.state == Draining {
            self.pipeline.forget(true, now);
        }
        forgets
    }

    fn is_near_delivery_limit(&self) -> bool {
        self.conditions.delivery_limit.is_some_and(|limit| self.pipeline.most_deliveries() >= limit / 2)
    }

    /// Whether to return messages during an outage, so that an old consumer or another replica can
    /// have them. Each return counts towards a delivery limit, so under one, someone must want them.
    fn may_give_back(&self) -> bool {
        let is_worth_a_delivery = self.conditions.has_old_consumers && !self.is_near_delivery_limit();
        !self.route.is_take()
            || self.route.order_by.is_none() && (self.conditions.delivery_limit.is_none() || is_worth_a_delivery)
    }

    /// Whether to go on trying one message after the channel is lost, and read again only when that
    /// has worked. Otherwise every `consumer_timeout` of an outage would cost each message a delivery.
    /// The fault may be that message's own, so it is not tried for ever while the limit is far off.
    fn keeps_trying(&self, tried_for: Duration) -> bool {
        let is_patient = tried_for < ORPHAN_PATIENCE || self.is_near_delivery_limit();
        let is_held_up = self.outlet.is_failing() || self.parking_problem().is_some();
        let keeps_order = self.has_lease || self.route.order_by.is_none();
        self.conditions.delivery_limit.is_some() && is_held_up && is_patient && keeps_order && self.stop_by.is_none()
    }

    /// Whether all that it accepted is finished. The channel may still hold what was left aside.
    fn is_done(&self) -> bool {
        self.pipeline.is_empty() && self.outlet.is_idle() && self.parking == 0
    }

    fn must_stop(&self, now: Instant) -> bool {
        self.stop_by.is_some_and(|at| now >= at || self.outlet.breaker(now) != BreakerState::Closed)
    }

    /// Whether it reads and sends no more, so that its copies should be settled now. A tap that looks
    /// drained may be deleted, and its subscriptions after it.
    fn is_leaving(&self) -> bool {
        !matches!(self.state, Opening | Reading(_)) && self.outlet.is_idle() && self.pipeline.has_only_stuck()
    }

    fn awaits_check(&self, now: Instant) -> bool {
        self.path.as_ref().is_some_and(Path::awaits_check) && self.outlet.breaker(now) == BreakerState::Closed
    }

    /// Whether to close the channel now, which returns all that is still held.
    fn ends_draining(&self, now: Instant) -> bool {
        // A request that is abandoned may still be accepted, and its message would then repeat.
        if !self.outlet.is_idle() {
            return false;
        }
        let is_sending = self.outlet.breaker(now) == BreakerState::Closed;
        let cannot_park = self.stop_by.is_some() && self.parking_problem().is_some() && !self.pipeline.has_untried();
        let gives_back = self.must_stop(now)
            || cannot_park
            || !is_sending && self.may_give_back()
            || self.path.as_ref().is_some_and(|path| !path.is_open());
        // An entry that always fails is parked only beside others that are accepted, so it goes back too.
        let has_finished = self.is_done()
            || is_sending && self.parking == 0 && self.pipeline.has_only_stuck() && !self.outlet.is_failing();
        gives_back && (self.parking == 0 || self.conditions.has_alarm || self.must_stop(now))
            || has_finished && !self.awaits_check(now)
    }

    fn close(&mut self, now: Instant) -> State {
        self.actions.push(Action::Close);
        (self.pipeline, self.parking) = (self.new_pipeline(self.route.clone(), now), 0);
        Closing
    }

    fn new_pipeline(&mut self, route: Arc<Route>, now: Instant) -> Pipeline {
        let counters = if Arc::ptr_eq(&route, &self.route) { self.counters.clone() } else { Arc::default() };
        Pipeline::new(route, self.shared.clone(), counters, self.rng.u64(..), now)
    }

    /// Fills a new pipeline with what the member may have missed.
    fn load_copies(&mut self, member: usize, reason_to_park: Option<&str>, now: Instant) -> Option<()> {
        let (route, tap) = (self.route.clone(), self.route.as_tap()?.clone());
        self.pipeline = self.new_pipeline(route.straight_to(&tap, &tap.members[member]).into(), now);
        for (raw, tag) in self.path.as_ref()?.copies_for(destination_id(&tap.members[member])).zip(1..) {
            self.counters.retried.inc();
            self.pipeline.accept_copy(tag, raw, reason_to_park, now);
        }
        Some(())
    }

    /// Starts the requests that can start, and says when another could.
    fn start_requests(&mut self, now: Instant) -> Option<Instant> {
        let is_probing = self.outlet.breaker(now) == BreakerState::HalfOpen;
        if !is_probing || !self.pipeline.is_empty() {
            self.last_busy = now;
        } else if now >= self.last_busy + IDLE && self.stop_by.is_none() {
            // With no message to try, the breaker would stay as it is until the next one.
            self.actions.extend(self.outlet.start(&self.route.target, now).map(Action::Probe));
        }
        let path = self.path.as_ref().filter(|_| !matches!(self.state, Resending(_)));
        if path.is_some_and(|path| !path.is_open() || !path.has_room()) || self.must_stop(now) {
            return None;
        }
        loop {
            let due = self.pipeline.due(now)?;
            if due > now {
                return Some(due);
            }
            let (target, is_mirror) = (&self.pipeline.route().target, self.route.is_mirror());
            let mut allowance = matches!(target, Target::Topic(_)).then(|| self.shared.allowance());
            if let Some(turn) = allowance.as_ref().and_then(|allowance| allowance.wait_until(is_mirror, now)) {
                return Some(turn);
            }
            let mut request = match self.outlet.start(target, now) {
                Ok(request) => request,
                Err(later) => return later,
            };
            request.jobs = if is_probing { self.pipeline.next_probe() } else { self.pipeline.next_batch() };
            allowance.iter_mut().for_each(|allowance| allowance.spend(request.jobs.len(), is_mirror, now));
            self.actions.push(Action::Send(request));
        }
    }

    fn parking_problem(&self) -> Option<&str> {
        let alarm = self.conditions.has_alarm.then_some(BLOCKED_BY_ALARM);
        alarm.or(self.parking_failure.as_deref()).filter(|_| self.parking > 0 || self.pipeline.has_parking())
    }

    pub fn health(&self, now: Instant) -> Health {
        let (conditions, breaker) = (&self.conditions, self.outlet.breaker(now));
        let is_failing = breaker != BreakerState::Closed || self.pipeline.has_stuck();
        let is_missing = !conditions.is_optional
            && self.missing_since.is_some_and(|since| now < since + MISSING_PATIENCE || self.path.is_some());
        let is_overdue = self.out_of_turn_since.is_some_and(|since| now > since + TURN_PATIENCE);
        let problems = [
            conditions.obstacle.as_ref().or(conditions.defect.as_ref()).map(|problem| one_line(problem)),
            is_missing.then(|| "the broker has no such queue".into()),
            self.channel_failure.as_ref().map(|(why, _)| why.clone()),
            self.path.as_ref().and_then(Path::problem),
            self.outlet.last_failure().filter(|_| is_failing).map(|failure| one_line(failure)),
            (breaker != BreakerState::Closed).then(|| "the circuit breaker is open".into()),
            self.parking_problem().map(Into::into),
            is_overdue.then(|| match &self.queues_ahead()[..] {
                [] => "to keep the order, it waits for a switch to finish; run `hopgate apply`".into(),
                queues => format!("to keep the order, it waits for {queues:?} to drain"),
            }),
        ];
        let share = self.share.as_ref().and_then(|share| share.measured(now));
        Health {
            activity: self.activity,
            breaker,
            problem: problems.into_iter().flatten().next(),
            share,
            has_stepped_back: self.trickle.is_some(),
        }
    }
}
