//! The gateway. It follows the applied state, and runs one pipeline for each tap and taken queue:
//! consume, route, deduplicate, encode, batch, send, settle.

mod call;
mod dedup;
mod inbound;
mod intake;
mod metrics;
mod pipeline;
mod pump;
mod report;
mod route;
mod session;
mod source;
mod survey;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::ensure;
use futures_util::future::join_all;
use tokio::{sync::Semaphore, task::JoinHandle, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{Instrument, info, info_span, warn};

use crate::{
    aws::{Aws, Target},
    flow::Breaker,
    mapping::{self, Mapping},
    rabbitmq::{Broker, Buffered, Link, Publisher, Snapshot},
};
use route::Route;
use source::Source;

pub use metrics::Metrics;
pub use pump::Pump;
pub use report::{Activity, Report, RouteReport, listen};

/// How soon a replica notices a new applied state.
const FOLLOW: Duration = Duration::from_millis(500);
/// Well under the broker's default of 2,047 channels.
const ROUTES_PER_CONNECTION: usize = 500;
/// Requests in flight over all routes, since each takes a connection of its own.
const REQUESTS: u16 = 1000;

/// No lock here is held across a panic that the process outlives.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// An error as one line of a log.
pub fn one_line(error: &dyn std::fmt::Display) -> String {
    format!("{error:#}").replace("\nhelp: ", "; ")
}

/// What all of a replica's routes share.
pub struct Gateway {
    pub broker: Broker,
    pub aws: Arc<Aws>,
    pub metrics: Metrics,
    settings: mapping::Gateway,
    bucket: Option<String>,
    replica: String,
    cache: Option<dedup::Cache>,
    shared_cache: Option<dedup::Shared>,
    buffered: Arc<Buffered>,
    requests: Arc<Semaphore>,
    publisher: Publisher,
    state: Mutex<Arc<Snapshot>>,
    /// The revision that it must have reached to be ready.
    awaited: AtomicU64,
    /// Every route that is running or draining.
    sources: Mutex<Vec<Arc<Source>>>,
}

struct Running {
    source: Arc<Source>,
    task: JoinHandle<()>,
}

/// Starts and stops routes.
#[derive(Default)]
struct Supervisor {
    running: BTreeMap<String, Running>,
    breakers: BTreeMap<Target, Arc<Mutex<Breaker>>>,
    links: Vec<Arc<Link>>,
}

impl Gateway {
    pub fn new(mapping: &Mapping, broker: Broker, aws: Arc<Aws>) -> anyhow::Result<Arc<Self>> {
        let (settings, dedup) = (mapping.gateway.clone(), &mapping.gateway.dedup);
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "hopgate".into());
        Ok(Arc::new(Self {
            publisher: Publisher::new(&broker.connector, "publisher"),
            broker,
            aws,
            metrics: Metrics::default(),
            bucket: mapping.aws.bucket.clone(),
            replica: format!("{host}-{:06x}", fastrand::u32(..1 << 24)),
            cache: dedup.enabled.then(|| dedup::Cache::new(dedup)),
            shared_cache: dedup::Shared::new(mapping)?,
            buffered: Buffered::new(settings.max_buffered as usize),
            requests: Semaphore::new(REQUESTS.max(settings.max_in_flight.get()).into()).into(),
            settings,
            state: Mutex::default(),
            awaited: AtomicU64::new(1),
            sources: Mutex::default(),
        }))
    }

    pub fn state(&self) -> Arc<Snapshot> {
        locked(&self.state).clone()
    }

    /// Keeps the replica from being ready before it follows this revision.
    pub fn await_revision(&self, revision: u64) {
        self.awaited.store(revision.max(1), Relaxed);
    }

    /// Why the replica is not ready. Empty when every route is working or standing by.
    pub fn problems(&self) -> Vec<String> {
        if self.state().revision < self.awaited.load(Relaxed) {
            return vec!["waiting for the mapping to be applied".into()];
        }
        let reports = self.report().routes.into_iter().filter(|route| !route.is_healthy());
        reports
            .map(|route| format!("{}: {}", route.queue, route.problem.unwrap_or_else(|| "starting".into())))
            .collect()
    }

    /// Runs until `stop`, and then drains.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> anyhow::Result<()> {
        let _reports = AbortOnDropHandle::new(tokio::spawn(report::publish(self.clone())));
        let _survey = AbortOnDropHandle::new(tokio::spawn(survey::run(self.clone())));
        let mut supervisor = Supervisor::default();
        let result = stop.run_until_cancelled(self.follow(&mut supervisor)).await;
        info!("draining");
        supervisor.running.values().for_each(|running| running.source.stop.cancel());
        let drained = join_all(supervisor.running.into_values().map(|running| running.task));
        // A route gives up by itself after the timeout, unless the broker has stopped answering.
        if tokio::time::timeout(
            self.settings.drain_timeout + self.aws.attempt_timeout + Duration::from_secs(2),
            drained,
        )
        .await
        .is_err()
        {
            warn!("RabbitMQ did not answer; it will deliver again whatever was not acked");
        }
        result.unwrap_or(Ok(()))
    }

    async fn follow(self: &Arc<Self>, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let mut complaint = String::new();
        loop {
            let (store, known) = (self.broker.store(), self.state());
            let newer =
                async { if store.has_changed(&known).await? { store.load().await.map(Some) } else { Ok(None) } };
            let trouble = match newer.await {
                Ok(Some(snapshot)) => {
                    let (applied, ours) = (&snapshot.applied.account.region, &self.aws.region);
                    ensure!(
                        snapshot.revision == 0 || applied == ours,
                        "the mapping was applied in {applied}, and this process is set to {ours}\nhelp: set aws.region to {applied}"
                    );
                    info!(revision = snapshot.revision, "following the applied state");
                    supervisor.adopt(self, &snapshot);
                    *locked(&self.state) = Arc::new(snapshot);
                    String::new()
                }
                Ok(None) if known.revision == 0 && self.awaited.load(Relaxed) == 1 => {
                    "nothing has been applied yet; waiting for `hopgate apply`".into()
                }
                Ok(None) => String::new(),
                Err(error) => one_line(&error),
            };
            if trouble != complaint && !trouble.is_empty() {
                warn!("{trouble}");
            }
            complaint = trouble;
            sleep(FOLLOW).await;
        }
    }
}

impl Supervisor {
    fn adopt(&mut self, gateway: &Arc<Gateway>, snapshot: &Snapshot) {
        let wanted = Route::all(&snapshot.applied);
        self.running.retain(|_, running| !running.task.is_finished());
        for (queue, running) in &self.running {
            if wanted.get(queue) != Some(&running.source.route) {
                running.source.stop.cancel();
            }
        }
        for (queue, route) in wanted {
            if self.running.get(&queue).is_some_and(|running| !running.source.stop.is_cancelled()) {
                continue;
            }
            let breaker = self.breakers.entry(route.target.clone());
            let breaker =
                breaker.or_insert_with(|| Arc::new(Mutex::new(Breaker::new(gateway.settings.breaker)))).clone();
            let source =
                Arc::new(Source::new(gateway, route, snapshot.applied.account.clone(), breaker, self.link(gateway)));
            locked(&gateway.sources).push(source.clone());
            // The route that this one replaces finishes first, which keeps the order.
            let earlier = self.running.remove(&queue).map(|running| running.task);
            let (gateway, started) = (gateway.clone(), source.clone());
            let work = async move {
                join_all(earlier).await;
                started.run(&gateway).await;
                locked(&gateway.sources).retain(|source| !Arc::ptr_eq(source, &started));
            };
            let task = tokio::spawn(work.instrument(info_span!("route", queue)));
            self.running.insert(queue, Running { source, task });
        }
    }

    /// A consuming connection that has room for another channel.
    fn link(&mut self, gateway: &Gateway) -> Arc<Link> {
        let at = self
            .links
            .iter()
            .position(|link| Arc::strong_count(link) <= ROUTES_PER_CONNECTION)
            .unwrap_or(self.links.len());
        if at == self.links.len() {
            self.links.push(Arc::new(Link::new(&gateway.broker.connector, "consumer", Some(gateway.buffered.clone()))));
        }
        self.links[at].clone()
    }
}
