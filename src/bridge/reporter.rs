//! Publishes this replica's report, and marks the queues that got traffic which a tap cannot serve.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    replica::{Replica, Running},
    report::{EVERY, MemberReport, Report, RouteReport},
    sync::locked,
};
use crate::{
    message::Message,
    plan::{Mark, Traffic},
    problem::one_line,
    rabbitmq::Inlet,
};

/// A rate is an average over this many reports.
const RATE_REPORTS: usize = 10;

/// A request counts as recent for this long.
const RECENT: Duration = Duration::from_secs(60);

/// What is remembered of one member of one route.
#[derive(Default)]
struct Past {
    /// The latest counts of what was sent.
    sent: VecDeque<(Instant, u64)>,
    requests: u64,
    last_request: Option<Instant>,
}

/// By route and member.
type Samples = HashMap<(String, String), Past>;

fn route_report(running: &Running, earlier: &mut Samples, latest: &mut Samples) -> RouteReport {
    let (Running { route, counters, .. }, now) = (running, Instant::now());
    let counts = counters.by_member.iter().zip(&counters.requests_by_member);
    let members = route.members().iter().zip(counts).map(|(member, (sent, requests))| {
        let (key, sent, requests) = ((route.queue.clone(), member.queue.clone()), sent.get(), requests.get());
        let mut past = earlier.remove(&key).unwrap_or_default();
        // The counts start again when the route does.
        past.sent.retain(|(_, before)| *before <= sent);
        let rate = past.sent.front().map_or(0.0, |(at, before)| (sent - before) as f64 / (now - *at).as_secs_f64());
        past.sent.push_back((now, sent));
        past.sent.drain(..past.sent.len().saturating_sub(RATE_REPORTS));
        if std::mem::replace(&mut past.requests, requests) != requests && requests > 0 {
            past.last_request = Some(now);
        }
        let has_requests = past.last_request.is_some_and(|at| now - at < RECENT);
        latest.insert(key, past);
        MemberReport { queue: member.queue.clone(), sent, rate, has_requests }
    });
    let (members, health) = (members.collect(), locked(&running.health).clone());
    RouteReport {
        queue: route.queue.clone(),
        health,
        rebound: counters.rebound.get(),
        unsendable: counters.unsendable.get(),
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
    let (Replica { broker, name, .. }, mut latest, mut marked) = (replica, Samples::new(), HashMap::new());
    let (own_queue, mut presence) = (broker.names.plain_queue(broker.names.presence_prefix() + name), None);
    loop {
        let (next, revision) = (sleep(EVERY), replica.state().revision);
        let (running, mut earlier) = (locked(&replica.routes).clone(), std::mem::take(&mut latest));
        let routes = running.iter().map(|running| route_report(running, &mut earlier, &mut latest)).collect();
        let report = Report {
            replica: name.clone(),
            revision,
            problems: replica.own_problems(),
            routes,
            sent: replica.sent(),
            polled: locked(&replica.own_polls).clone(),
        };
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
