//! What one running gateway has, and what it knows just now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    hearing::Hearing,
    metrics::{Histograms, Metrics},
    report::Polled,
    shared_cache::SharedCache,
    shares::Shares,
    sync::locked,
};
use crate::{
    aws::Aws,
    contract::publish_quota,
    flow::Rate,
    mapping::Mapping,
    plan::{Account, Poll, Sightings, Snapshot},
    rabbitmq::{Broker, Link, Publisher},
    route::{Conditions, Counters, Health, Route, Shared},
};

/// How long the broker may go unread before the replica is not ready. Its routes go on.
const STALE: Duration = Duration::from_secs(30);

/// A route that is running or draining.
pub struct Running {
    pub route: Arc<Route>,
    pub account: Account,
    pub conditions: watch::Sender<Conditions>,
    pub stop: CancellationToken,
    pub counters: Arc<Counters>,
    pub histograms: Histograms,
    pub health: Mutex<Health>,
}

impl Running {
    fn add_sent_to(&self, totals: &mut BTreeMap<String, u64>) {
        for (member, sent) in self.route.members().iter().zip(&self.counters.by_member) {
            *totals.entry(member.sqs_name.clone()).or_default() += sent.get();
        }
    }
}

pub struct Replica {
    pub broker: Broker,
    pub aws: Arc<Aws>,
    pub(super) name: String,
    pub(super) shared: Arc<Shared>,
    pub(super) shared_cache: Option<SharedCache>,
    pub(super) consuming: Arc<Link>,
    pub(super) publisher: Publisher,
    pub(super) metrics: Metrics,
    pub(super) state: Mutex<Arc<Snapshot>>,
    pub(super) routes: Mutex<Vec<Arc<Running>>>,
    /// By SQS queue, what the routes that have ended sent. It is locked before `routes`.
    sent_by_ended: Mutex<BTreeMap<String, u64>>,
    pub(super) shares: Shares,
    pub(super) hearing: Mutex<Hearing>,
    /// What the last reading of the broker says to poll, and says of the producers.
    pub(super) polls: Mutex<Arc<BTreeMap<String, Poll>>>,
    pub(super) sightings: Mutex<Sightings>,
    /// What it has found, while it is the poller.
    pub(super) own_polls: Mutex<Option<Polled>>,
    /// When the broker was last read, and why it was not since.
    pub(super) reading: Mutex<(Instant, Option<String>)>,
    /// What is wrong with the broker that belongs to no one route.
    pub(super) defects: Mutex<Vec<String>>,
    /// The revision that it must have reached to be ready.
    awaited: AtomicU64,
}

impl Replica {
    pub fn new(mapping: &Mapping, broker: Broker, aws: Arc<Aws>) -> anyhow::Result<Arc<Self>> {
        let shared = Shared::new(&mapping.gateway, mapping.aws.bucket.clone(), (Instant::now(), crate::unix_millis()));
        Ok(Arc::new(Self {
            name: format!("{}-{:06x}", crate::host_name(), fastrand::u32(..1 << 24)),
            shared_cache: SharedCache::new(mapping)?,
            consuming: Link::for_consuming(&broker.connector, shared.buffer.clone()).into(),
            publisher: Publisher::new(&broker.connector, "publisher"),
            metrics: Metrics::default(),
            state: Mutex::default(),
            routes: Mutex::default(),
            sent_by_ended: Mutex::default(),
            shares: Shares::default(),
            hearing: Mutex::default(),
            polls: Mutex::default(),
            sightings: Mutex::default(),
            own_polls: Mutex::default(),
            reading: Mutex::new((Instant::now(), None)),
            defects: Mutex::default(),
            awaited: AtomicU64::new(1),
            broker,
            aws,
            shared,
        }))
    }

    pub fn state(&self) -> Arc<Snapshot> {
        locked(&self.state).clone()
    }

    pub(super) fn forget(&self, ended: &Arc<Running>) {
        let mut totals = locked(&self.sent_by_ended);
        ended.add_sent_to(&mut totals);
        locked(&self.routes).retain(|other| !Arc::ptr_eq(other, ended));
    }

    /// By SQS queue, all that it has sent.
    pub(super) fn sent(&self) -> BTreeMap<String, u64> {
        let ended = locked(&self.sent_by_ended);
        let mut totals = ended.clone();
        locked(&self.routes).iter().for_each(|running| running.add_sent_to(&mut totals));
        totals
    }

    /// Takes an equal part of the account's quotas. An emulator has none.
    pub(super) fn share_quotas(&self, account: &Account) {
        let (replicas, has_quotas) =
            (locked(&self.hearing).replicas(&self.name, Instant::now()), !self.aws.is_emulator(account));
        let part = |rate: u32| f64::from(rate) / f64::from(replicas);
        self.shared.allowance().rate = match self.aws.settings.max_publish_rate {
            Some(rate) => Rate::Limit(part(rate.get())),
            None if has_quotas => Rate::AssumedQuota(part(publish_quota(&self.aws.region, false))),
            None => Rate::Unlimited,
        };
        self.aws.share_quotas(if has_quotas { replicas } else { 0 });
    }

    /// Keeps the replica from being ready before it follows this revision.
    pub fn await_revision(&self, revision: u64) {
        self.awaited.store(revision.max(1), Relaxed);
    }

    /// Whether this process is about to apply its mapping.
    pub(super) fn is_applying(&self) -> bool {
        self.awaited.load(Relaxed) > 1
    }

    /// What keeps the whole replica from being ready.
    pub(super) fn own_problems(&self) -> Vec<String> {
        let (read_at, failure) = locked(&self.reading).clone();
        let why = failure.unwrap_or_else(|| "the management API does not answer".into());
        let stale = (read_at.elapsed() > STALE)
            .then(|| format!("the broker was last read {} s ago: {why}", read_at.elapsed().as_secs()));
        locked(&self.defects).iter().cloned().chain(stale).collect()
    }

    /// Why the replica is not ready. Empty when every route is working or standing by.
    pub fn problems(&self) -> Vec<String> {
        if self.state().revision < self.awaited.load(Relaxed) {
            return vec!["waiting for the mapping to be applied".into()];
        }
        let routes = locked(&self.routes).clone().into_iter().filter_map(|running| {
            let health = Some(locked(&running.health).clone()).filter(|health| !health.is_good())?;
            Some(format!("{}: {}", running.route.queue, health.problem.as_deref().unwrap_or("starting")))
        });
        self.own_problems().into_iter().chain(routes).collect()
    }

    /// The queues for which it forwards nothing just now.
    pub fn stopped_queues(&self) -> BTreeSet<String> {
        let routes = locked(&self.routes).clone();
        let stopped = routes.iter().filter(|running| !locked(&running.health).is_good());
        stopped.flat_map(|running| running.route.members()).map(|member| member.queue.clone()).collect()
    }

    /// Everything, in the OpenMetrics text format.
    pub fn metrics_text(&self) -> String {
        let routes = locked(&self.routes).clone();
        let hearing = Some(locked(&self.hearing)).filter(|hearing| hearing.has_poller(Instant::now()));
        let polled = hearing.map(|hearing| hearing.polled.clone()).unwrap_or_default();
        self.metrics.text(
            routes.iter().map(|running| (&*running.route, locked(&running.health).clone())),
            self.own_problems().is_empty(),
            &polled,
        )
    }
}
