//! Prometheus metrics. Labels are a role and the name of a mapped queue or exchange, so the mapping
//! bounds them.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

use super::report::Polled;
use crate::{
    consumer::Verdict,
    mapping::Side,
    request::FailureKind,
    route::{Counters, Health, Route},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub struct Labels {
    /// `live`, `mirror`, `take` or `inbound`; also `parked` for the broker's figures, and `gateway` for health.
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

/// Of an SQS queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct SqsLabels {
    /// Its RabbitMQ name.
    queue: String,
    side: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct VerdictLabels {
    verdict: &'static str,
    #[prometheus(flatten)]
    of: SqsLabels,
}

const SQS_COUNTS: [(&str, &str); 3] = [
    ("sqs_waiting_messages", "Messages that wait in the SQS queue"),
    ("sqs_in_flight_messages", "Messages that a consumer has received and not deleted"),
    ("sqs_dead_letter_messages", "Messages in the queue's dead-letter queue"),
];

type CounterFamily = Family<Labels, Counter>;
type GaugeFamily = Family<Labels, Gauge<f64, AtomicU64>>;
type HistogramFamily = Family<Labels, Histogram, fn() -> Histogram>;

/// The name and the help of each counter that a route has, in the order of `Metrics::of`.
const COUNTERS: [(&str, &str); 9] = [
    ("forwarded_messages", "Messages that the other side accepted"),
    ("deduplicated_messages", "Messages that had been sent already"),
    ("retried_messages", "Messages that were sent again after a failure"),
    ("parked_messages", "Messages that went to the parking queue"),
    ("unsendable_messages", "Mirror copies and inbound messages that could not be sent"),
    ("drift_messages", "Messages that a binding brought to an old queue after its handover"),
    ("unexplained_messages", "Taken messages that the queue's bindings do not explain"),
    ("prioritised_messages", "Ordered messages with a priority, by which a tap reorders its backlog"),
    ("reply_to_messages", "Messages whose sender expects a reply in RabbitMQ"),
];

pub struct Metrics {
    registry: Registry,
    counters: [CounterFamily; COUNTERS.len()],
    errors: Family<ErrorLabels, Counter>,
    latency: HistogramFamily,
    batch_fill: HistogramFamily,
    breaker: GaugeFamily,
    healthy: GaugeFamily,
    stepped_back: GaugeFamily,
    sqs_counts: [Family<SqsLabels, Gauge>; SQS_COUNTS.len()],
    verdicts: Family<VerdictLabels, Gauge>,
    pub shed: CounterFamily,
    pub ready: GaugeFamily,
    pub unacked: GaugeFamily,
    pub utilisation: GaugeFamily,
    pub rebound_bindings: GaugeFamily,
}

/// One route's requests.
pub struct Histograms {
    pub latency: Histogram,
    pub batch_fill: Histogram,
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
            HistogramFamily::new_with_constructor(|| Histogram::new([0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0]));
        let entries = HistogramFamily::new_with_constructor(|| Histogram::new([1.0, 5.0, 9.0]));
        Self {
            counters: COUNTERS.map(|(name, help)| add(all, name, help, Family::default())),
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
            stepped_back: add(
                all,
                "stepped_back",
                "1 while a take leaves its messages to the old consumers",
                Family::default(),
            ),
            sqs_counts: SQS_COUNTS.map(|(name, help)| add(all, name, help, Family::default())),
            verdicts: add(all, "consumer_verdict", "1 for the verdict on the queue's SQS consumer", Family::default()),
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
            rebound_bindings: add(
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
    pub fn of(&self, route: &Route) -> (Counters, Histograms) {
        let labels = &Labels::from(route.labels());
        let errors =
            |kind: FailureKind| ErrorLabels { role: labels.role, route: labels.route.clone(), kind: kind.name() };
        let [forwarded, deduplicated, retried, parked, unsendable, rebound, unexplained, prioritised, reply_to] =
            self.counters.each_ref().map(|family| family.get_or_create_owned(labels));
        let [by_member, requests_by_member] =
            [(); 2].map(|()| route.members().iter().map(|_| Counter::default()).collect());
        let failures = FailureKind::ALL.map(|kind| self.errors.get_or_create_owned(&errors(kind)));
        let [latency, batch_fill] = [&self.latency, &self.batch_fill].map(|family| family.get_or_create_owned(labels));
        (
            Counters {
                forwarded,
                deduplicated,
                retried,
                parked,
                unsendable,
                rebound,
                unexplained,
                prioritised,
                reply_to,
                by_member,
                requests_by_member,
                failures,
            },
            Histograms { latency, batch_fill },
        )
    }

    fn show(&self, polled: &Polled) {
        self.sqs_counts.iter().for_each(Family::clear);
        self.verdicts.clear();
        for look in polled.looks.values().filter(|look| look.is_fresh) {
            let of =
                SqsLabels { queue: look.queue.clone(), side: if look.side == Side::Live { "live" } else { "mirror" } };
            let counts = [look.counts.depth.visible, look.counts.depth.in_flight(), look.counts.dead_letters];
            self.sqs_counts
                .iter()
                .zip(counts)
                .for_each(|(family, count)| _ = family.get_or_create(&of).set(count as i64));
            for (judgement, verdict) in
                look.judgement.iter().flat_map(|judgement| Verdict::ALL.map(|verdict| (judgement, verdict)))
            {
                let labels = VerdictLabels { verdict: verdict.name(), of: of.clone() };
                self.verdicts.get_or_create(&labels).set((judgement.verdict == verdict).into());
            }
        }
    }

    /// The routes come oldest first, so that a tap speaks for its exchange and not one that it replaced.
    pub fn text<'a>(
        &self,
        routes: impl Iterator<Item = (&'a Route, Health)>,
        is_gateway_healthy: bool,
        polled: &Polled,
    ) -> String {
        self.show(polled);
        self.stepped_back.clear();
        self.breaker.clear();
        self.healthy.clear();
        self.healthy.get_or_create(&("gateway", "").into()).set(u8::from(is_gateway_healthy).into());
        for (route, health) in routes {
            self.breaker.get_or_create(&route.labels().into()).set((health.breaker as u8).into());
            self.healthy.get_or_create(&route.labels().into()).set(u8::from(health.is_good()).into());
            if route.is_take() {
                self.stepped_back.get_or_create(&route.labels().into()).set(u8::from(health.has_stepped_back).into());
            }
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("writing to a string");
        text
    }
}
