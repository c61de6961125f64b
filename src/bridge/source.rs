//! One route over time: when it may read, and one session after another.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    Activity, Gateway, RouteReport, inbound, locked,
    metrics::RouteMetrics,
    one_line,
    report::MemberReport,
    route::{Role, Route, Turn},
    session,
};
use crate::{
    aws::{Failure, Kind},
    flow::{Breaker, BreakerState, Permit},
    mapping::Stage,
    plan::{Account, Sought, Tap, undeliverable},
    rabbitmq::{Inlet, Link, is_missing},
};

const WAIT: Duration = Duration::from_millis(500);
/// How often a tap checks that SNS can still deliver, and how often while it cannot.
const CHECK_EVERY: Duration = Duration::from_secs(30);
const RECHECK_EVERY: Duration = Duration::from_secs(5);
const MIN_PREFETCH: u64 = 4;

#[derive(Default)]
struct Condition {
    activity: Activity,
    problem: Option<String>,
    /// Why SNS would not deliver. A tap reads nothing until it has looked once.
    undeliverable: Option<String>,
    outage: Option<Failure>,
}

pub struct Source {
    pub route: Route,
    pub account: Account,
    pub breaker: Arc<Mutex<Breaker>>,
    pub metrics: RouteMetrics,
    pub stop: CancellationToken,
    link: Arc<Link>,
    condition: Mutex<Condition>,
    checked: AtomicBool,
    started: Instant,
    /// A moving average of the size of a body.
    size: AtomicU64,
}

impl Source {
    pub fn new(
        gateway: &Gateway,
        route: Route,
        account: Account,
        breaker: Arc<Mutex<Breaker>>,
        link: Arc<Link>,
    ) -> Self {
        let (metrics, checked) = (gateway.metrics.route(&route), AtomicBool::new(!matches!(route.role, Role::Tap(_))));
        Self {
            route,
            account,
            breaker,
            metrics,
            stop: CancellationToken::new(),
            link,
            condition: Mutex::default(),
            checked,
            started: Instant::now(),
            size: AtomicU64::new(0),
        }
    }

    pub fn set(&self, activity: Activity, problem: Option<String>) {
        let mut condition = locked(&self.condition);
        match &problem {
            Some(problem) if condition.problem.as_ref() != Some(problem) => warn!("{problem}"),
            None if activity == Activity::Working && condition.activity != activity => info!("reading"),
            _ => {}
        }
        (condition.activity, condition.problem) = (activity, problem);
    }

    /// Remembers what the last call said about the target.
    pub fn note_outage(&self, outage: Option<&Failure>) {
        let mut condition = locked(&self.condition);
        if let Some(failure) =
            outage.filter(|failure| condition.outage.as_ref().is_none_or(|known| known.code != failure.code))
        {
            warn!("{}", one_line(failure));
        }
        condition.outage = outage.cloned();
        // A topic that comes back has no subscriptions, so it must be checked before it is used.
        if matches!(self.route.role, Role::Tap(_)) && outage.is_some_and(Failure::is_not_found) {
            self.checked.store(false, Relaxed);
        }
    }

    pub fn report(&self) -> RouteReport {
        let (condition, breaker) = (locked(&self.condition), locked(&self.breaker).state(Instant::now()));
        let outage = condition
            .outage
            .as_ref()
            .filter(|failure| breaker != BreakerState::Closed || failure.kind == Kind::Operator);
        let open = (breaker == BreakerState::Open).then(|| "the circuit breaker is open".into());
        let problem = condition
            .problem
            .clone()
            .or(condition.undeliverable.clone())
            .or(outage.map(|failure| one_line(failure)))
            .or(open);
        let (drift, reply_to) = (self.metrics.drift.get(), self.metrics.reply_to.get());
        let members = self.route.members().iter().zip(&self.metrics.by_member);
        let members = members
            .map(|(member, sent)| MemberReport { queue: member.queue.clone(), sent: sent.get(), rate: 0.0 })
            .collect();
        RouteReport {
            queue: self.route.queue.clone(),
            activity: condition.activity,
            breaker,
            problem,
            drift,
            reply_to,
            members,
        }
    }

    fn is_paused(&self) -> bool {
        !self.checked.load(Relaxed) || locked(&self.condition).undeliverable.is_some()
    }

    pub fn is_flowing(&self, now: Instant) -> bool {
        !self.is_paused() && locked(&self.breaker).state(now) == BreakerState::Closed
    }

    pub fn permit(&self, now: Instant) -> Option<Permit> {
        if self.is_paused() { None } else { locked(&self.breaker).permit(now) }
    }

    pub fn saw_size(&self, bytes: usize) {
        let average = self.size.load(Relaxed);
        self.size.store(if average == 0 { bytes as u64 } else { (average * 63 + bytes as u64) / 64 }, Relaxed);
    }

    /// The deliveries to hold at once, or `None` if the route must not read now.
    pub fn prefetch(&self, gateway: &Gateway, now: Instant) -> Option<u16> {
        let fitting = (gateway.settings.max_buffered / 2 / self.size.load(Relaxed).max(1)).max(MIN_PREFETCH);
        let state = locked(&self.breaker).state(now);
        match state {
            _ if self.is_paused() => None,
            BreakerState::Open => None,
            // A quorum queue puts what is returned behind what was returned earlier. So each consumer
            // must take back all that the last one held, or the order is lost.
            _ if self.route.order_by.is_some() => Some(gateway.settings.prefetch.get()),
            BreakerState::HalfOpen => Some(1),
            BreakerState::Closed => Some(fitting.min(gateway.settings.prefetch.get().into()) as u16),
        }
    }

    pub async fn run(self: &Arc<Self>, gateway: &Arc<Gateway>) {
        match &self.route.role {
            Role::Inbound(exchange) => inbound::run(gateway, self, exchange).await,
            Role::Take(_) => self.sessions(gateway).await,
            Role::Tap(tap) => {
                tokio::select! { () = self.sessions(gateway) => {}, () = self.check_delivery(gateway, tap) => {} }
            }
        }
    }

    async fn sessions(self: &Arc<Self>, gateway: &Arc<Gateway>) {
        let (mut failures, mut in_turn) = (0, false);
        while let Some(opened) = self.stop.run_until_cancelled(self.open(gateway, &mut in_turn)).await {
            let started = Instant::now();
            let result = match opened {
                Ok(Some(opened)) => self.session(gateway, opened).await,
                other => other.map(drop),
            };
            failures = if result.is_ok() || started.elapsed() > CHECK_EVERY { 0 } else { failures + 1 };
            let pause = match result {
                Ok(()) => Duration::ZERO,
                // After its handover, the old queue may be deleted.
                Err(error) if is_missing(&error) && self.is_optional(gateway) => {
                    self.set(Activity::StandingBy, None);
                    CHECK_EVERY
                }
                Err(error) => {
                    self.set(Activity::Failing, Some(one_line(&error)));
                    WAIT / 5 + gateway.settings.retry.delay(failures, &mut fastrand::Rng::new())
                }
            };
            self.stop.run_until_cancelled(sleep(pause)).await;
        }
    }

    fn is_optional(&self, gateway: &Gateway) -> bool {
        self.route.until_idle || gateway.state().applied.stage(&self.route.queue) == Stage::Sqs
    }

    async fn session(
        self: &Arc<Self>,
        gateway: &Arc<Gateway>,
        Opened { inlet, licensed }: Opened,
    ) -> anyhow::Result<()> {
        self.set(Activity::Working, None);
        let mut result = session::run(gateway, self, &inlet, licensed).await;
        if result.is_ok() {
            // A round trip to the queue, so that it has the last acks before the channel closes.
            result = inlet.counts(&self.route.queue).await.map(drop);
        }
        inlet.close().await;
        result
    }

    /// A channel to read on, or after a short wait, `None` if the route has nothing to do yet.
    async fn open(&self, gateway: &Gateway, in_turn: &mut bool) -> anyhow::Result<Option<Opened>> {
        let opened = self.try_open(gateway, in_turn).await?;
        if opened.is_none() {
            let overdue = !*in_turn && self.route.order_by.is_some() && self.started.elapsed() > CHECK_EVERY;
            let problem = overdue
                .then(|| "to keep the order, it waits for a switch to finish and the queues before it to drain".into());
            self.set(if self.checked.load(Relaxed) { Activity::StandingBy } else { Activity::Starting }, problem);
            // Replicas that test for a drained queue at the same moment spoil each other's test.
            sleep(if self.checked.load(Relaxed) { WAIT.mul_f64(0.5 + fastrand::f64()) } else { WAIT / 20 }).await;
        }
        Ok(opened)
    }

    async fn try_open(&self, gateway: &Gateway, in_turn: &mut bool) -> anyhow::Result<Option<Opened>> {
        let (route, broker) = (&self.route, &gateway.broker);
        let Turn::After(earlier) = &route.turn else {
            return Ok(None);
        };
        if self.prefetch(gateway, Instant::now()).is_none() {
            return Ok(None);
        }
        if !*in_turn && !earlier.is_empty() {
            for queue in earlier {
                if !broker.is_drained(queue).await? {
                    return Ok(None);
                }
            }
            sleep(gateway.aws.delivery_time()).await;
        }
        *in_turn = true;

        let single = route.share().is_some() || route.as_take().is_some() && route.order_by.is_some();
        if single && broker.is_leased(&route.queue).await.unwrap_or(false) {
            return Ok(None);
        }
        let inlet = Inlet::open(&self.link).await?;
        let ready = inlet.counts(&route.queue).await?.ready;
        if route.until_idle && ready == 0 {
            return Ok(None);
        }
        if ready > MIN_PREFETCH && self.size.load(Relaxed) == 0 {
            self.guess_size(gateway).await;
        }
        if single && !inlet.lock(&broker.names.lease(&route.queue)).await? {
            return Ok(None);
        }
        let licence = broker.names.drift_licence(&route.queue).name;
        let licensed = route.as_take().is_some_and(|take| take.acks_drift)
            && broker.admin.counts(&licence).await.is_ok_and(|counts| counts.is_some());
        if licensed {
            inlet.consume(&licence, 1, false).await?;
        }
        Ok(Some(Opened { inlet, licensed }))
    }

    /// So that a backlog of large messages is not asked for all at once.
    async fn guess_size(&self, gateway: &Gateway) {
        let info = tokio::time::timeout(WAIT * 4, gateway.broker.management.queue(&self.route.queue)).await;
        if let Ok(Ok(Some(info))) = info {
            self.size.store(
                info.message_bytes.zip(info.depth()).and_then(|(bytes, count)| bytes.checked_div(count)).unwrap_or(0),
                Relaxed,
            );
        }
    }

    /// SNS reports success even when it cannot deliver, so the way is checked apart from the sends.
    async fn check_delivery(&self, gateway: &Gateway, tap: &Tap) {
        let (sought, mut broken_at) = (Sought::for_tap(tap), None);
        let filter_delay = if self.route.is_mirror() { 0 } else { gateway.aws.filter_delay().as_secs() };
        loop {
            // While the breaker is open, its probes are the only calls.
            if self.is_paused() || locked(&self.breaker).state(Instant::now()) == BreakerState::Closed {
                let why = match gateway.aws.find(&self.account, &sought, &|| ()).await {
                    Ok(found) => {
                        let (fault, now, state) =
                            (undeliverable(tap, &found, &self.account), crate::unix_time(), gateway.state());
                        broken_at = fault.as_ref().map(|_| now).or(broken_at);
                        let made = tap
                            .members
                            .iter()
                            .filter_map(|member| state.applied.subscribed_at(&tap.topic, &member.sqs_name));
                        let young = filter_delay > 0 && made.chain(broken_at).any(|at| now < at + filter_delay);
                        let waiting =
                            young.then(|| "paused for up to 15 minutes, until AWS has applied the repair".into());
                        fault.map(|why| format!("paused, because {why}; run `hopgate apply`")).or(waiting)
                    }
                    Err(_) if !self.is_paused() => None,
                    Err(failure) => Some(format!("paused until delivery can be checked: {}", one_line(&failure))),
                };
                let earlier = std::mem::replace(&mut locked(&self.condition).undeliverable, why.clone());
                self.checked.store(true, Relaxed);
                // A tap that has drained loses its subscriptions on purpose.
                why.filter(|why| earlier.as_ref() != Some(why) && !self.route.until_idle).inspect(|why| warn!("{why}"));
            }
            let since = Instant::now();
            sleep(RECHECK_EVERY).await;
            while since.elapsed() < CHECK_EVERY && !self.is_paused() {
                sleep(WAIT).await;
            }
        }
    }
}

struct Opened {
    inlet: Inlet,
    /// Whether the channel consumes the queue's drift licence. A handover backwards deletes that once
    /// it has no consumer, and so knows that no replica acks drift any longer.
    licensed: bool,
}
