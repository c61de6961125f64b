//! Prometheus metrics. Labels are a role and the name of a mapped queue or exchange, so the mapping
//! bounds them.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

use super::{Gateway, locked, route::Route};
use crate::aws::Kind;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub struct Labels {
    /// `live`, `mirror`, `take` or `inbound`; for the broker's figures, also `parked`.
    pub role: &'static str,
    /// The taken queue, or the tap's exchange.
    pub route: String,
}

impl From<(&'static str, &str)> for Labels {
    fn from((role, route): (&'static str, &str)) -> Self {
        Self { role, route: route.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ErrorLabels {
    role: &'static str,
    route: String,
    kind: &'static str,
}

type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    forwarded: Counters,
    deduplicated: Counters,
    retried: Counters,
    parked: Counters,
    unsendable: Counters,
    drift: Counters,
    unexplained: Counters,
    reply_to: Counters,
    errors: Family<ErrorLabels, Counter>,
    latency: Histograms,
    batch_fill: Histograms,
    breaker: Gauges,
    healthy: Gauges,
    pub(super) shed: Counters,
    pub(super) ready: Gauges,
    pub(super) unacked: Gauges,
    pub(super) utilisation: Gauges,
    pub(super) rebound: Gauges,
}

/// One route's handles, so that counting takes no lookup.
pub struct RouteMetrics {
    pub forwarded: Counter,
    pub deduplicated: Counter,
    pub retried: Counter,
    pub parked: Counter,
    pub unsendable: Counter,
    pub drift: Counter,
    pub unexplained: Counter,
    pub reply_to: Counter,
    /// Not exported: what each of the route's members was sent, for reports.
    pub by_member: Vec<Counter>,
    pub latency: Histogram,
    pub batch_fill: Histogram,
    errors: [Counter; Kind::ALL.len()],
}

impl RouteMetrics {
    pub fn errors(&self, kind: Kind) -> &Counter {
        &self.errors[kind as usize]
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("hopgate");
        let all = &mut registry;
        let seconds =
            Histograms::new_with_constructor(|| Histogram::new([0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0]));
        let entries = Histograms::new_with_constructor(|| Histogram::new([1.0, 5.0, 9.0]));
        Self {
            forwarded: add(all, "forwarded_messages", "Messages that the other side accepted", Family::default()),
            deduplicated: add(all, "deduplicated_messages", "Messages that had been sent already", Family::default()),
            retried: add(all, "retried_messages", "Messages that were sent again after a failure", Family::default()),
            parked: add(all, "parked_messages", "Messages that went to the parking queue", Family::default()),
            unsendable: add(
                all,
                "unsendable_messages",
                "Mirror copies and inbound messages that could not be sent",
                Family::default(),
            ),
            drift: add(all, "drift_messages", "Messages in an old queue that the live tap had too", Family::default()),
            unexplained: add(
                all,
                "unexplained_messages",
                "Taken messages that the queue's bindings do not explain",
                Family::default(),
            ),
            reply_to: add(
                all,
                "reply_to_messages",
                "Messages whose sender expects a reply in RabbitMQ",
                Family::default(),
            ),
            shed: add(
                all,
                "shed_messages",
                "An estimate of the copies that a full mirror tap dropped",
                Family::default(),
            ),
            errors: add(all, "aws_errors", "Failed requests and entries", Family::default()),
            latency: add(all, "aws_request_duration_seconds", "The time that a request to SNS or SQS took", seconds),
            batch_fill: add(all, "batch_entries", "Entries in a request", entries),
            breaker: add(all, "breaker_state", "0 closed, 1 half-open, 2 open", Family::default()),
            healthy: add(all, "route_healthy", "1 while the route works or stands by", Family::default()),
            ready: add(all, "broker_ready_messages", "Messages that wait in RabbitMQ", Family::default()),
            unacked: add(
                all,
                "broker_unacked_messages",
                "Messages that RabbitMQ has delivered and has no ack for",
                Family::default(),
            ),
            utilisation: add(
                all,
                "broker_consumer_utilisation_ratio",
                "The share of the time when consumers had room",
                Family::default(),
            ),
            rebound: add(
                all,
                "drift_bindings",
                "Bindings that were declared again after the queue's handover",
                Family::default(),
            ),
            registry,
        }
    }
}

impl Metrics {
    pub(super) fn route(&self, route: &Route) -> RouteMetrics {
        let labels = &Labels::from(route.labels());
        let errors = |kind: Kind| ErrorLabels { role: labels.role, route: labels.route.clone(), kind: kind.name() };
        RouteMetrics {
            forwarded: self.forwarded.get_or_create_owned(labels),
            deduplicated: self.deduplicated.get_or_create_owned(labels),
            retried: self.retried.get_or_create_owned(labels),
            parked: self.parked.get_or_create_owned(labels),
            unsendable: self.unsendable.get_or_create_owned(labels),
            drift: self.drift.get_or_create_owned(labels),
            unexplained: self.unexplained.get_or_create_owned(labels),
            reply_to: self.reply_to.get_or_create_owned(labels),
            by_member: route.members().iter().map(|_| Counter::default()).collect(),
            latency: self.latency.get_or_create_owned(labels),
            batch_fill: self.batch_fill.get_or_create_owned(labels),
            errors: Kind::ALL.map(|kind| self.errors.get_or_create_owned(&errors(kind))),
        }
    }
}

impl Gateway {
    /// Everything, in the OpenMetrics text format.
    pub fn metrics_text(&self) -> String {
        let (metrics, sources) = (&self.metrics, locked(&self.sources));
        metrics.breaker.clear();
        metrics.healthy.clear();
        // Newest last, so that a tap speaks for its exchange and not one that it replaced.
        for source in sources.iter() {
            let (labels, report) = (source.route.labels().into(), source.report());
            metrics.breaker.get_or_create(&labels).set((report.breaker as u8).into());
            metrics.healthy.get_or_create(&labels).set(u8::from(report.is_healthy()).into());
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &metrics.registry).expect("writing to a string");
        text
    }
}
