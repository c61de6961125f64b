//! How replicas tell the commands that they exist and how they are doing, so that the commands need
//! no address but the broker's. Each holds an exclusive queue, and publishes a report every second.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    convert::Infallible,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout, timeout_at};
use tracing::warn;

use super::replica::{Replica, Running, locked};
use crate::{
    message::Message,
    plan::{Mark, Traffic},
    problem::one_line,
    rabbitmq::{Broker, Inlet, is_missing},
    route::Health,
};

const EVERY: Duration = Duration::from_secs(1);
/// A rate is an average over this many reports.
const RATE_REPORTS: usize = 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub replica: String,
    /// The applied state that it follows, or zero if it did not report. A route from an earlier state
    /// is listed until it has drained.
    pub revision: u64,
    #[serde(default)]
    pub problems: Vec<String>,
    pub routes: Vec<RouteReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteReport {
    pub queue: String,
    #[serde(flatten)]
    pub health: Health,
    #[serde(rename = "drift")]
    pub rebound: u64,
    pub reply_to: u64,
    pub members: Vec<MemberReport>,
}

/// What a route sends to one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub queue: String,
    pub sent: u64,
    /// Messages a second.
    pub rate: f64,
}

/// By route and member, the latest counts of what was sent.
type History = HashMap<(String, String), VecDeque<(Instant, u64)>>;

fn route_report(running: &Running, earlier: &mut History, history: &mut History) -> RouteReport {
    let (Running { route, counters, .. }, now) = (running, Instant::now());
    let members = route.members().iter().zip(&counters.by_member).map(|(member, sent)| {
        let (key, sent) = ((route.queue.clone(), member.queue.clone()), sent.get());
        let mut samples = earlier.remove(&key).unwrap_or_default();
        // The count starts again when the route does.
        samples.retain(|(_, before)| *before <= sent);
        let rate = samples.front().map_or(0.0, |(at, before)| (sent - before) as f64 / (now - *at).as_secs_f64());
        samples.push_back((now, sent));
        samples.drain(..samples.len().saturating_sub(RATE_REPORTS));
        history.insert(key, samples);
        MemberReport { queue: member.queue.clone(), sent, rate }
    });
    let (members, health) = (members.collect(), locked(&running.health).clone());
    RouteReport {
        queue: route.queue.clone(),
        health,
        rebound: counters.rebound.get(),
        reply_to: counters.reply_to.get(),
        members,
    }
}

/// By route, member and kind, the count of messages when the member was last marked.
type Marked = HashMap<(String, String, Traffic), u64>;

/// Stores which queues got traffic that a tap cannot serve.
async fn mark_traffic(replica: &Replica, running: &Running, marked: &mut Marked) {
    let (state, counts) = (replica.state(), [&running.counters.unexplained, &running.counters.prioritised]);
    for (traffic, count) in
        Traffic::ALL.into_iter().zip(counts.map(|count| count.get())).filter(|(_, count)| *count > 0)
    {
        let is_affected = |queue: &&String| traffic == Traffic::Unexplained || state.applied.is_ordered(queue);
        for queue in running.route.members().iter().map(|member| &member.queue).filter(is_affected) {
            let key = (running.route.queue.clone(), queue.clone(), traffic);
            if marked.get(&key) == Some(&count) {
                continue;
            }
            match replica.broker.store().mark(&Mark::traffic(traffic, &state.applied, queue)).await {
                Ok(()) if marked.insert(key, count).is_none() => {
                    warn!(queue, "{}; they were forwarded, and such traffic blocks the handover", traffic.description())
                }
                Ok(()) => {}
                Err(error) => warn!(queue, "{}", one_line(&error)),
            }
        }
    }
}

pub async fn publish(replica: &Replica) -> Infallible {
    let (Replica { broker, name, .. }, mut history, mut marked) = (replica, History::new(), HashMap::new());
    let (own_queue, mut presence) = (broker.names.plain_queue(broker.names.presence_prefix() + name), None);
    loop {
        let (next, revision) = (sleep(EVERY), replica.state().revision);
        let (running, mut earlier) = (locked(&replica.routes).clone(), std::mem::take(&mut history));
        let routes = running.iter().map(|running| route_report(running, &mut earlier, &mut history)).collect();
        let report = Report { replica: name.clone(), revision, problems: replica.own_problems(), routes };
        // The routes say so if the broker is unreachable.
        if revision > 0 {
            let body = serde_json::to_vec(&report).expect("a report is plain data").into();
            let _ = timeout(
                EVERY,
                replica.publisher.publish(&broker.names.reports(), Message { body, ..Message::default() }, false),
            )
            .await;
            if !presence.as_ref().is_some_and(Inlet::is_open) {
                presence = broker.admin.inlet().await.ok();
                if let Some(inlet) = &presence {
                    let _ = inlet.lock(&own_queue).await;
                }
            }
            for running in &running {
                mark_traffic(replica, running, &mut marked).await;
            }
        }
        next.await;
    }
}

/// The latest report of each replica that is running. One that sent none, as during an alarm, has an empty one.
pub async fn listen(broker: &Broker) -> anyhow::Result<Vec<Report>> {
    let queue = broker.names.plain_queue(broker.names.of(&format!("listener.{:016x}", fastrand::u64(..))));
    let inlet = broker.admin.inlet().await?;
    inlet.declare_exclusive(&queue).await?;
    inlet.consume(&queue.name, 1000, false).await?;
    match inlet.bind(&queue.name, &broker.names.reports()).await {
        Err(error) if is_missing(&error) => return Ok(Vec::new()),
        bound => bound?,
    }
    let (mut reports, deadline) = (BTreeMap::new(), tokio::time::Instant::now() + EVERY.mul_f64(1.4));
    while let Ok(Some(delivery)) = timeout_at(deadline, inlet.next()).await {
        reports
            .extend(serde_json::from_slice(&delivery.raw.body).map(|report: Report| (report.replica.clone(), report)));
    }
    inlet.close().await;
    let (queues, prefix) = (broker.management.queue_names().await?, broker.names.presence_prefix());
    for name in queues.iter().filter_map(|queue| queue.strip_prefix(&prefix)) {
        let problems = vec!["it runs, but its report did not arrive; a memory or disk alarm stops reports".into()];
        reports.entry(name.into()).or_insert(Report { replica: name.into(), problems, ..Report::default() });
    }
    Ok(reports.into_values().collect())
}
