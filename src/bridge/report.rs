//! How replicas tell the commands and each other that they exist and how they are doing, so that
//! nobody needs an address but the broker's. Each holds an exclusive queue, and publishes a report every second.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::timeout_at;

use crate::{
    consumer::{Counts, Judgement},
    flow::Ack,
    mapping::Side,
    plan::{Applied, Sightings},
    rabbitmq::{Broker, Inlet, is_missing},
    route::Health,
};

pub(super) const EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub replica: String,
    /// The applied state that it follows, or zero if it did not report. A route from an earlier state
    /// is listed until it has drained.
    pub revision: u64,
    pub problems: Vec<String>,
    pub routes: Vec<RouteReport>,
    /// By SQS queue, all that it has sent since it started.
    pub sent: BTreeMap<String, u64>,
    /// From the one replica that polls SQS.
    pub polled: Option<Polled>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteReport {
    pub queue: String,
    #[serde(flatten)]
    pub health: Health,
    #[serde(rename = "drift")]
    pub rebound: u64,
    /// The mirror copies that it could not send.
    #[serde(default)]
    pub unsendable: u64,
    pub members: Vec<MemberReport>,
}

/// What a route sends to one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub queue: String,
    pub sent: u64,
    /// Messages a second.
    pub rate: f64,
    /// Whether a message lately came from a sender that waits for a reply in RabbitMQ.
    #[serde(default)]
    pub has_requests: bool,
}

/// What one replica finds out for all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Polled {
    /// By SQS queue.
    pub looks: BTreeMap<String, Look>,
    /// The SQS queues that were asked about, and do not exist.
    #[serde(default)]
    pub missing: BTreeSet<String>,
    pub sightings: Sightings,
    /// Why SQS cannot be polled.
    pub failure: Option<String>,
}

/// The latest look at one SQS queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Look {
    pub queue: String,
    pub side: Side,
    /// The queue's count of rollbacks then. After another, the judgement no longer applies.
    pub rollbacks: u32,
    pub counts: Counts,
    pub judgement: Option<Judgement>,
    /// False once several looks are overdue.
    pub is_fresh: bool,
}

impl Polled {
    pub fn among(reports: &[Report]) -> Self {
        reports.iter().find_map(|report| report.polled.clone()).unwrap_or_default()
    }

    /// The looks at the SQS queues that get traffic now, each with its judgement.
    pub fn judged<'a>(&'a self, applied: &'a Applied) -> impl Iterator<Item = (&'a Look, &'a Judgement)> {
        let applies = |look: &&Look| {
            applied.sides_in_use(&look.queue).first() == Some(&look.side)
                && applied.queues.get(&look.queue).is_some_and(|record| record.rollbacks == look.rollbacks)
        };
        self.looks.values().filter(applies).filter_map(|look| Some((look, look.judgement.as_ref()?)))
    }

    /// By queue, those that are fresh.
    pub fn judgements(&self, applied: &Applied) -> BTreeMap<String, Judgement> {
        let fresh = self.judged(applied).filter(|(look, _)| look.is_fresh);
        fresh.map(|(look, judgement)| (look.queue.clone(), judgement.clone())).collect()
    }
}

/// Gets every report from the moment it is opened.
pub(super) struct Listener(Inlet);

impl Listener {
    /// `None` if nothing has been applied.
    pub async fn open(broker: &Broker) -> anyhow::Result<Option<Self>> {
        let (queue, inlet) = (broker.names.listener(fastrand::u64(..)), broker.admin.inlet().await?);
        inlet.declare_exclusive(&queue).await?;
        inlet.consume(&queue.name, 1000, false).await?;
        match inlet.bind(&queue.name, &broker.names.reports()).await {
            Err(error) if is_missing(&error) => Ok(None),
            bound => bound.map(|()| Some(Self(inlet))),
        }
    }

    /// `None` if none comes in time, or the channel is lost.
    pub async fn next(&self, deadline: tokio::time::Instant) -> Option<Report> {
        loop {
            let delivery = timeout_at(deadline, self.0.next()).await.ok()??;
            self.0.ack(Ack { tag: delivery.tag, multiple: false }).await.ok()?;
            if let Ok(report) = serde_json::from_slice(&delivery.raw.body) {
                return Some(report);
            }
        }
    }

    pub async fn close(self) {
        self.0.close().await;
    }
}

/// The latest report of each replica that is running. One that sent none, as during an alarm, has an empty one.
pub async fn listen(broker: &Broker) -> anyhow::Result<Vec<Report>> {
    let Some(listener) = Listener::open(broker).await? else { return Ok(Vec::new()) };
    let (mut reports, start) = (BTreeMap::new(), tokio::time::Instant::now());
    while let Some(report) = listener.next(start + EVERY.mul_f64(1.4)).await {
        reports.insert(report.replica.clone(), report);
    }
    let (queues, prefix) = (broker.management.queue_names().await?, broker.names.presence_prefix());
    let running = Vec::from_iter(queues.iter().filter_map(|queue| queue.strip_prefix(&prefix)));
    // A busy replica may be late.
    while !running.iter().all(|name| reports.contains_key(*name))
        && let Some(report) = listener.next(start + EVERY * 4).await
    {
        reports.insert(report.replica.clone(), report);
    }
    listener.close().await;
    for name in running {
        let problems = vec!["it runs, but its report did not arrive; a memory or disk alarm stops reports".into()];
        reports.entry(name.into()).or_insert(Report { replica: name.into(), problems, ..Report::default() });
    }
    Ok(reports.into_values().collect())
}
