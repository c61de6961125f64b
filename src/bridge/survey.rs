//! The broker's own figures about the routes, as metrics.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use super::{Gateway, locked, metrics::Labels, route::Role};
use crate::{plan::rebound, topology::QueueInfo};

const EVERY: Duration = Duration::from_secs(15);

pub async fn run(gateway: Arc<Gateway>) {
    let mut shed = HashMap::new();
    loop {
        // A failure leaves the last figures, and the follower logs the cause.
        let surveyed = gateway.state().revision > 0 && survey(&gateway, &mut shed).await.is_ok();
        tokio::time::sleep(if surveyed { EVERY } else { Duration::from_secs(1) }).await;
    }
}

async fn survey(gateway: &Gateway, shed: &mut HashMap<String, u64>) -> anyhow::Result<()> {
    let (metrics, management, state) = (&gateway.metrics, &gateway.broker.management, gateway.state());
    let handed_over: Vec<_> = state.applied.queues.iter().filter(|(_, record)| record.drained).collect();
    let queues: BTreeMap<String, QueueInfo> = if handed_over.is_empty() {
        metrics.rebound.clear();
        management.queues().await?.into_iter().map(|queue| (queue.name.clone(), queue)).collect()
    } else {
        let topology = management.topology().await?;
        metrics.rebound.clear();
        for (name, _) in handed_over {
            metrics
                .rebound
                .get_or_create(&("take", name.as_str()).into())
                .set(rebound(&state.applied, &topology, name).len() as f64);
        }
        topology.queues
    };
    let sources = locked(&gateway.sources).clone();
    let routes = sources.iter().map(|source| (source.route.queue.clone(), Labels::from(source.route.labels())));
    let routes: BTreeMap<_, _> = routes.chain([(gateway.broker.names.parked(), ("parked", "").into())]).collect();
    [&metrics.ready, &metrics.unacked, &metrics.utilisation].iter().for_each(|family| family.clear());
    for (info, labels) in routes.iter().filter_map(|(queue, labels)| Some((queues.get(queue)?, labels))) {
        info.messages_ready.map(|count| metrics.ready.get_or_create(labels).inc_by(count as f64));
        info.messages_unacknowledged.map(|count| metrics.unacked.get_or_create(labels).inc_by(count as f64));
        info.consumer_utilisation
            .as_ref()
            .and_then(|ratio| ratio.as_f64())
            .map(|ratio| metrics.utilisation.get_or_create(labels).set(ratio));
    }
    for source in sources {
        let Role::Tap(tap) = &source.route.role else { continue };
        let Some((bound, info)) = tap.bound.zip(queues.get(&tap.name)) else { continue };
        let counter = metrics.shed.get_or_create_owned(&source.route.labels().into());
        // The broker's counters are not read at one moment, so they are believed only of a full tap.
        let depth = info.depth().unwrap_or_default();
        if depth >= u64::from(bound.max_messages.get())
            || info.message_bytes.unwrap_or_default() >= bound.max_bytes / 10 * 9
        {
            let (total, counted) = (
                info.message_stats.publish.saturating_sub(info.message_stats.ack + depth),
                shed.entry(tap.name.clone()).or_default(),
            );
            counter.inc_by(total.saturating_sub(*counted));
            *counted = total.max(*counted);
        }
    }
    Ok(())
}
