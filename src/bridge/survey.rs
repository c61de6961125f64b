//! The broker's own figures about the routes, as metrics.

use std::collections::HashMap;

use super::metrics::{Labels, Metrics};
use crate::{
    mapping::Stage,
    plan::{Applied, Names, Tap, rebound},
    route::Route,
    topology::{QueueInfo, Topology},
};

/// By mirror tap, the shed copies that have been counted.
#[derive(Default)]
pub struct Survey(HashMap<String, u64>);

impl Survey {
    pub fn record<'a>(
        &mut self,
        metrics: &Metrics,
        names: &Names,
        applied: &Applied,
        topology: &Topology,
        routes: impl Iterator<Item = &'a Route>,
    ) {
        [&metrics.ready, &metrics.unacked, &metrics.utilisation, &metrics.rebound_bindings]
            .iter()
            .for_each(|family| family.clear());
        let depths = |info: &QueueInfo, labels: &Labels| {
            info.messages_ready.map(|count| metrics.ready.get_or_create(labels).inc_by(count as f64));
            info.messages_unacknowledged.map(|count| metrics.unacked.get_or_create(labels).inc_by(count as f64));
            let ratio = info.consumer_utilisation.as_ref().and_then(|ratio| ratio.as_f64());
            ratio.map(|ratio| metrics.utilisation.get_or_create(labels).set(ratio));
        };
        topology.queues.get(&names.parked()).inspect(|info| depths(info, &("parked", "").into()));
        for (route, info) in routes.filter_map(|route| Some((route, topology.queues.get(&route.queue)?))) {
            let labels = &route.labels().into();
            depths(info, labels);
            if applied.stage(&route.queue) == Stage::Sqs {
                metrics
                    .rebound_bindings
                    .get_or_create(labels)
                    .set(rebound(applied, topology, &route.queue).len() as f64);
            }
            route
                .as_tap()
                .and_then(|tap| self.newly_shed(tap, info))
                .map(|count| metrics.shed.get_or_create(labels).inc_by(count));
        }
    }

    fn newly_shed(&mut self, tap: &Tap, info: &QueueInfo) -> Option<u64> {
        let (bound, depth) = (tap.bound?, info.depth().unwrap_or_default());
        // The broker's counters are not read at one moment, so they are believed only of a full tap.
        let is_full = depth >= u64::from(bound.max_messages.get())
            || info.message_bytes.unwrap_or_default() >= bound.max_bytes / 10 * 9;
        let total = if is_full { info.message_stats.publish.saturating_sub(info.message_stats.ack + depth) } else { 0 };
        let counted = self.0.entry(tap.name.clone()).or_default();
        Some(total.saturating_sub(std::mem::replace(counted, total.max(*counted))))
    }
}
