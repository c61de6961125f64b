//! Publishes this replica's report, and marks the queues that got traffic which a tap cannot serve.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    time::Instant,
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

/// By route and member, the latest counts of what was sent.
type Samples = HashMap<(String, String), VecDeque<(Instant, u64)>>;

fn route_report(running: &Running, earlier: &mut Samples, latest: &mut Samples) -> RouteReport {
    let (Running { route, counters, .. }, now) = (running, Instant::now());
    let members = route.members().iter().zip(&counters.by_member).map(|(member, sent)| {
        let (key, sent) = ((route.queue.clone(), member.queue.clone()), sent.get());
        let mut samples = earlier.remove(&key).unwrap_or_default();
        // The count starts again when the route does.
        samples.retain(|(_, before)| *before <= sent);
        let rate = samples.front().map_or(0.0, |(at, before)| (sent - before) as f64 / (now - *at).as_secs_f64());
        samples.push_back((now, sent));
        samples.drain(..samples.len().saturating_sub(RATE_REPORTS));
        latest.insert(key, samples);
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
