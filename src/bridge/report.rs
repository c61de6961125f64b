//! How replicas tell the commands that they exist and how they are doing. Each publishes a report
//! every second, so the commands need no address but the broker's.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Gateway, locked, one_line};
use crate::{
    flow::BreakerState,
    message::Message,
    rabbitmq::{Broker, is_missing},
};

const EVERY: Duration = Duration::from_secs(1);
/// A rate is an average over this many reports.
const RATE_REPORTS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    #[default]
    Starting,
    Working,
    /// Another replica has the route, or it is not the route's turn, or there is nothing to drain.
    StandingBy,
    Failing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteReport {
    pub queue: String,
    pub activity: Activity,
    pub breaker: BreakerState,
    pub problem: Option<String>,
    pub drift: u64,
    pub reply_to: u64,
    pub members: Vec<MemberReport>,
}

/// What a route has sent to one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub queue: String,
    pub sent: u64,
    /// Messages a second.
    pub rate: f64,
}

impl RouteReport {
    pub fn is_healthy(&self) -> bool {
        self.problem.is_none() && self.activity != Activity::Starting
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub replica: String,
    /// The applied state that it follows. A route from an earlier one is listed until it has drained.
    pub revision: u64,
    pub routes: Vec<RouteReport>,
}

impl Gateway {
    pub fn report(&self) -> Report {
        let revision = self.state().revision;
        Report {
            replica: self.replica.clone(),
            revision,
            routes: locked(&self.sources).iter().map(|source| source.report()).collect(),
        }
    }

    /// Stores the fact that a taken queue got what its bindings do not explain. `marked` is the
    /// count of such messages, by queue, that this has been done for.
    async fn mark_unexplained(&self, marked: &mut HashMap<String, u64>) {
        let counts: Vec<_> = locked(&self.sources)
            .iter()
            .map(|source| (source.route.queue.clone(), source.metrics.unexplained.get()))
            .collect();
        for (queue, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            if marked.get(&queue) != Some(&count) {
                match self.broker.store().mark_unexplained(&self.state().applied, &queue).await {
                    Ok(()) if marked.insert(queue.clone(), count).is_none() => {
                        warn!(
                            queue,
                            "a message came by none of the mapped bindings; it was forwarded, and blocks the handover"
                        )
                    }
                    Ok(()) => {}
                    Err(error) => warn!(queue, "{}", one_line(&error)),
                }
            }
        }
    }
}

pub async fn publish(gateway: Arc<Gateway>) {
    let (mut history, mut marked) = (HashMap::<(String, String), VecDeque<(Instant, u64)>>::new(), HashMap::new());
    let mut ticks = tokio::time::interval(EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let (mut report, now, mut earlier) = (gateway.report(), Instant::now(), std::mem::take(&mut history));
        for route in &mut report.routes {
            for member in &mut route.members {
                let key = (route.queue.clone(), member.queue.clone());
                let mut samples = earlier.remove(&key).unwrap_or_default();
                // The count starts again when the route does.
                samples.retain(|(_, sent)| *sent <= member.sent);
                member.rate =
                    samples.front().map_or(0.0, |(at, sent)| (member.sent - sent) as f64 / (now - *at).as_secs_f64());
                samples.push_back((now, member.sent));
                samples.drain(..samples.len().saturating_sub(RATE_REPORTS));
                history.insert(key, samples);
            }
        }
        if report.revision > 0 {
            gateway.mark_unexplained(&mut marked).await;
            let message = Message {
                body: serde_json::to_vec(&report).expect("a report is plain data").into(),
                ..Message::default()
            };
            // The routes say so if the broker is unreachable.
            let _ = gateway.publisher.publish(&gateway.broker.names.reports(), message, false).await;
        }
    }
}

/// The latest report of each replica that is running.
pub async fn listen(broker: &Broker) -> anyhow::Result<Vec<Report>> {
    let queue = broker.names.plain_queue(broker.names.of(&format!("listener.{:016x}", fastrand::u64(..))));
    let inlet = broker.admin.inlet().await?;
    inlet.declare_exclusive(&queue).await?;
    let mut consumer = inlet.consume(&queue.name, 1000, false).await?;
    match inlet.bind(&queue.name, &broker.names.reports()).await {
        Err(error) if is_missing(&error) => return Ok(Vec::new()),
        bound => bound?,
    }
    let (mut reports, deadline) = (BTreeMap::new(), tokio::time::Instant::now() + EVERY.mul_f64(1.4));
    while let Ok(Some(delivery)) = tokio::time::timeout_at(deadline, consumer.next()).await.unwrap_or(Ok(None)) {
        reports
            .extend(serde_json::from_slice(&delivery.raw.body).map(|report: Report| (report.replica.clone(), report)));
    }
    inlet.close().await;
    Ok(reports.into_values().collect())
}
