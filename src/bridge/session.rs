//! The life of one channel: consume, send, settle. Whatever is not acked when it ends goes back to
//! the queue, and that is the only way in which hopgate returns a message.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures_util::FutureExt;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep_until,
};
use tracing::{Instrument, info, warn};

use super::{
    Activity, Gateway,
    call::{self, Call},
    intake, locked, one_line,
    pipeline::{Batch, Job, Pipeline},
    source::Source,
};
use crate::{
    aws::Kind,
    flow::{Ack, BreakerState, Limit, Share},
    rabbitmq::{Delivery, Held, Inlet},
};

const TICK: Duration = Duration::from_millis(500);
/// How soon to ask a breaker again that has refused a call.
const PERMIT_POLL: Duration = Duration::from_millis(100);
/// Keeps a burst of deliveries from delaying the first requests.
const DELIVERIES_PER_TURN: usize = 100;

struct Session<'a> {
    gateway: &'a Arc<Gateway>,
    source: &'a Arc<Source>,
    inlet: &'a Inlet,
    share: Option<&'a Mutex<Share>>,
    pipeline: Pipeline<'a>,
    limit: Limit,
    calls: JoinSet<Call>,
    parking: JoinSet<Box<Job>>,
    drift_check: JoinSet<(Batch, bool)>,
    /// The prefetch to consume with. `None` once the session is draining.
    wanted: Option<watch::Sender<u16>>,
    last_delivery: Instant,
    give_up_at: Option<Instant>,
}

pub async fn run(gateway: &Arc<Gateway>, source: &Arc<Source>, inlet: &Inlet, acks_drift: bool) -> anyhow::Result<()> {
    let (route, settings, now) = (&source.route, &gateway.settings, Instant::now());
    let share = route.share().map(|percent| Mutex::new(Share::new(percent)));
    let (wanted, prefetch) = watch::channel(0);
    let mut session = Session {
        gateway,
        source,
        inlet,
        share: share.as_ref(),
        pipeline: Pipeline::new(
            route,
            settings,
            gateway.cache.as_ref(),
            gateway.bucket.as_deref(),
            &source.metrics,
            now,
        ),
        limit: Limit::new(settings.max_in_flight.get(), now),
        calls: JoinSet::new(),
        parking: JoinSet::new(),
        drift_check: JoinSet::new(),
        wanted: Some(wanted),
        last_delivery: now,
        give_up_at: None,
    };
    session.pipeline.acks_drift = acks_drift;
    let ((delivered, deliveries), (acks, to_ack)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let result = tokio::select! {
        done = async { tokio::try_join!(session.work(deliveries, acks), intake::acknowledge(inlet, to_ack)) } => done.map(drop),
        Err(error) = intake::consume(gateway, route, inlet, prefetch, delivered) => Err(error),
        Err(error) = intake::meter(gateway, &route.queue, share.as_ref()) => Err(error),
    };
    inlet.discard().await;
    if let Err(error) = &result {
        source.set(Activity::Failing, Some(one_line(error)));
        // What AWS accepts now must be in the cache before it is delivered again, and must not be
        // overtaken by the next session.
        source.stop.run_until_cancelled(session.calls.join_all()).await;
    }
    result
}

impl Session<'_> {
    async fn work(
        &mut self,
        mut deliveries: mpsc::UnboundedReceiver<(Delivery, Held)>,
        acks: mpsc::UnboundedSender<Ack>,
    ) -> anyhow::Result<()> {
        let (mut intake_open, mut next_tick, mut arrived) = (true, Instant::now(), Vec::new());
        let (mut timer, mut stopped) = (pin!(sleep_until(next_tick.into())), pin!(self.source.stop.cancelled()));
        while intake_open || self.pipeline.ledger.unfinished() > 0 {
            let now = Instant::now();
            if now >= next_tick {
                if self.should_end(intake_open, now).await? {
                    break;
                }
                self.steer(now);
                next_tick =
                    now + if self.share.is_some() || self.wanted.is_none() { intake::BACKLOG_EVERY } else { TICK };
            }
            let due = [self.pipeline.retry(now), self.dispatch(now)];
            self.pipeline.ledger.acks(now).into_iter().for_each(|ack| _ = acks.send(ack));
            let wake =
                due.into_iter().chain([self.pipeline.ledger.due()]).flatten().fold(next_tick, Instant::min).into();
            if timer.deadline() != wake {
                timer.as_mut().reset(wake);
            }
            tokio::select! {
                biased;
                Some(call) = self.calls.join_next() => {
                    let mut finished = Some(call);
                    while let Some(call) = finished {
                        self.settle(call?);
                        finished = self.calls.try_join_next();
                    }
                }
                Some(job) = self.parking.join_next() => self.pipeline.parked(&*job?, Instant::now()),
                Some(checked) = self.drift_check.join_next() => {
                    let (jobs, bound) = checked?;
                    self.pipeline.drift_checked(jobs, bound, Instant::now());
                }
                count = deliveries.recv_many(&mut arrived, DELIVERIES_PER_TURN), if intake_open => {
                    intake_open = count > 0;
                    arrived.drain(..).for_each(|(delivery, held)| self.accept(delivery, held));
                }
                () = &mut stopped, if self.give_up_at.is_none() => {
                    self.wanted = None;
                    self.give_up_at = Some(Instant::now() + self.gateway.settings.drain_timeout);
                }
                () = &mut timer => {}
            }
        }
        self.pipeline.ledger.final_acks().into_iter().for_each(|ack| _ = acks.send(ack));
        Ok(())
    }

    fn accept(&mut self, delivery: Delivery, held: Held) {
        let now = Instant::now();
        self.last_delivery = now;
        self.source.saw_size(delivery.raw.body.len());
        self.pipeline.accept(delivery, Some(held), now);
        if let Some((share, wanted)) = self.share.zip(self.wanted.as_ref()) {
            let mut share = locked(share);
            share.took_one();
            wanted.send_if_modified(|prefetch| share.allowance(now) == 0 && std::mem::take(prefetch) > 0);
        }
    }

    /// Starts the parks and requests that can start, and says when another could.
    fn dispatch(&mut self, now: Instant) -> Option<Instant> {
        for (job, parked) in self.pipeline.to_park.drain(..) {
            let park = call::park(self.gateway.clone(), parked).in_current_span();
            self.parking.spawn(async move {
                park.await;
                job
            });
        }
        if self.drift_check.is_empty() && !self.pipeline.drifted.is_empty() {
            let (gateway, source, jobs) =
                (self.gateway.clone(), self.source.clone(), std::mem::take(&mut self.pipeline.drifted));
            self.drift_check.spawn(async move { (jobs, call::taps_are_bound(&gateway, &source.route.queue).await) });
        }
        while self.give_up_at.is_none_or(|at| now < at) {
            let start = self.pipeline.batcher.due(now)?.max(self.limit.next_start(self.calls.len())?);
            if start > now {
                return Some(start);
            }
            // A route may always have one request, so that others which hang cannot stop it.
            let slot = self.gateway.requests.clone().try_acquire_owned();
            if slot.is_err() && !self.calls.is_empty() {
                return None;
            }
            let Some(permit) = self.source.permit(now) else {
                return Some(now + PERMIT_POLL);
            };
            let send = call::send(self.gateway.clone(), self.source.clone(), self.pipeline.batcher.pop(), permit);
            self.calls.spawn(send.inspect(|_| drop(slot)));
        }
        None
    }

    fn settle(&mut self, call: Call) {
        let (source, now) = (self.source, Instant::now());
        call.failures().for_each(|failure| _ = source.metrics.errors(failure.kind).inc());
        let throttled = call.failures().any(|failure| failure.kind == Kind::Throttled);
        let hopeless = self.limit.record(call.started, throttled, self.calls.len(), now);
        // Throttling is answered with a lower rate, and is an outage only once that cannot help.
        let outage = call.outage().filter(|failure| failure.kind != Kind::Throttled || hopeless);
        source.note_outage(outage);
        let failed = outage.is_some();
        match locked(&source.breaker).record(call.permit, failed, now) {
            Some(BreakerState::Closed) => info!(target = source.route.target.name(), "the circuit breaker closed"),
            Some(_) => {
                warn!(target = source.route.target.name(), "the circuit breaker is open; messages wait in RabbitMQ")
            }
            None => {}
        }
        self.pipeline.sent(call.batch, call.sent, now);
    }

    /// Sets the prefetch, or starts to drain.
    fn steer(&mut self, now: Instant) {
        // A route that cannot send must not keep the others from reading.
        if self.gateway.buffered.is_full() && self.source.prefetch(self.gateway, now).is_none() {
            self.pipeline.let_go(now);
            self.wanted = None;
        }
        let Some(wanted) = &self.wanted else { return };
        let (route, current) = (&self.source.route, *wanted.borrow());
        let idle = route.until_idle && self.pipeline.ledger.unfinished() == 0 && now > self.last_delivery + TICK;
        let Some(most) = self.source.prefetch(self.gateway, now).filter(|_| !idle && !self.inlet.is_cut_off()) else {
            self.wanted = None;
            return;
        };
        let best = self.share.map_or(most, |share| most.min(locked(share).allowance(now)));
        // Every change takes a new consumer, so only a large one is worth it.
        let far_off = best / 2 >= current || best <= current / 4 && (self.share.is_none() || best == 0) || current == 1;
        match best == current || !far_off {
            true => {}
            false if current == 0 || route.cancels() => _ = wanted.send(best),
            false => self.wanted = None,
        }
    }

    /// Whether to end now, and let the broker have back what is still held.
    async fn should_end(&mut self, intake_open: bool, now: Instant) -> anyhow::Result<bool> {
        ensure!(self.inlet.is_open(), "RabbitMQ closed the channel");
        // A request that is abandoned may still be accepted, and its message would then repeat.
        if self.give_up_at.is_some_and(|at| now >= at) {
            return Ok(self.calls.is_empty());
        }
        if intake_open || !self.calls.is_empty() {
            return Ok(false);
        }
        if self.pipeline.is_spent(now) {
            return Ok(self.parking.is_empty() && self.drift_check.is_empty());
        }
        if self.source.is_flowing(now) {
            return Ok(false);
        }
        if !self.source.route.cancels() || self.give_up_at.is_some() {
            return Ok(true);
        }
        // Returning messages to the user's queue counts as a delivery, so someone else should want them.
        // An ordered queue has no old consumers, and a quorum queue counts even our cancelled one.
        let may_be_wanted = self.source.route.order_by.is_none() && self.pipeline.can_give_back();
        Ok(may_be_wanted && self.inlet.counts(&self.source.route.queue).await?.consumers > 0)
    }
}
