//! The three ways out of a pipeline: an attempt at a batch, proof of drift, and parking.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::warn;

use super::{
    Gateway, one_line,
    pipeline::{Batch, Job},
    source::Source,
};
use crate::{
    aws::{Failure, Kind, Sent},
    envelope::Parked,
    flow::Permit,
    message::{Field, Property},
    topology::BindingInfo,
};

pub struct Call {
    pub batch: Batch,
    pub sent: Sent,
    pub permit: Permit,
    pub started: Instant,
}

impl Call {
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        let entries = self.sent.iter().flatten().filter_map(|result| result.as_ref().err());
        entries.chain(self.sent.as_ref().err())
    }

    /// The failure that speaks against the target: nothing got through, and not by a message's fault.
    pub fn outage(&self) -> Option<&Failure> {
        let any_accepted = self.sent.iter().flatten().any(Result::is_ok);
        self.failures().find(|failure| failure.kind != Kind::BadMessage).filter(|_| !any_accepted)
    }
}

pub async fn send(gateway: Arc<Gateway>, source: Arc<Source>, mut batch: Batch, permit: Permit) -> Call {
    let started = Instant::now();
    let sent = attempt(&gateway, &source, &mut batch).await;
    if let Some((cache, results)) = gateway.cache.as_ref().zip(sent.as_ref().ok()) {
        for (job, _) in batch.iter().zip(results).filter(|(_, result)| result.is_ok()) {
            cache.record(job);
        }
    }
    Call { batch, sent, permit, started }
}

async fn attempt(gateway: &Gateway, source: &Source, batch: &mut Batch) -> Sent {
    let Some(shared) = &gateway.shared_cache else {
        return request(gateway, source, batch.iter_mut().map(|job| &mut **job).collect()).await;
    };
    let keys: Vec<_> =
        batch.iter().map(|job| job.identity.map(|identity| shared.key(identity, &job.destinations))).collect();
    let served = shared.served(&keys).await;
    let fresh = batch.iter_mut().zip(&served).filter(|(_, served)| !**served).map(|(job, _)| &mut **job);
    let mut answers = request(gateway, source, fresh.collect()).await?.into_iter();
    source.metrics.deduplicated.inc_by(served.iter().filter(|served| **served).count() as u64);
    let results: Vec<_> =
        served.iter().flat_map(|served| if *served { Some(Ok(())) } else { answers.next() }).collect();
    shared
        .record(keys.iter().zip(&results).filter(|(_, result)| result.is_ok()).filter_map(|(key, _)| key.as_ref()))
        .await;
    Ok(results)
}

async fn request(gateway: &Gateway, source: &Source, mut jobs: Vec<&mut Job>) -> Sent {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    for job in &mut jobs {
        if let Some((claim, body)) = &job.upload {
            gateway.aws.put(claim, body.clone()).await?;
            job.upload = None;
        }
    }
    let (started, entries) = (Instant::now(), jobs.iter().map(|job| &job.entry).collect::<Vec<_>>());
    let sent = gateway.aws.send(&source.account, &source.route.target, &entries).await;
    source.metrics.latency.observe(started.elapsed().as_secs_f64());
    source.metrics.batch_fill.observe(entries.len() as f64);
    source.metrics.forwarded.inc_by(sent.iter().flatten().filter(|result| result.is_ok()).count() as u64);
    sent
}

/// Whether the live taps still have the queue's bindings, and so got what those brought to it.
/// An exchange that was deleted and declared again has lost them, while an application binds again.
pub async fn taps_are_bound(gateway: &Gateway, queue: &str) -> bool {
    // Lets more deliveries gather for the next check.
    tokio::time::sleep(Duration::from_millis(100)).await;
    let (state, names) = (gateway.state(), &gateway.broker.names);
    let layout = &state.applied.layout;
    let Some(queue) = layout.queues.get(queue) else { return false };
    for (exchange, rules) in layout.rules(&queue.bindings) {
        let Ok(Some(bindings)) = gateway.broker.management.bindings_from::<BindingInfo>(exchange, None).await else {
            return false;
        };
        // While a switch replaces the tap, its gate stands in for it.
        let ways = [names.about("live", exchange), names.of("gate")];
        let to_tap = bindings.iter().filter(|binding| {
            binding.destination.rsplit_once('.').is_some_and(|(stem, _)| ways.iter().any(|way| way == stem))
        });
        let bound: HashSet<_> = to_tap.flat_map(|binding| binding.rule(&layout.exchanges[exchange].kind)).collect();
        if !rules.iter().all(|rule| bound.contains(rule)) {
            return false;
        }
    }
    true
}

/// Returns only once the broker has confirmed the parked copy.
pub async fn park(gateway: Arc<Gateway>, parked: Parked) {
    warn!("parking a message: {}", parked.reason);
    let mut message = parked.wrap();
    message.set(Property::Timestamp, Field::Number(crate::unix_time()));
    for failures in 1.. {
        let Err(error) = gateway.publisher.publish(&gateway.broker.names.parked(), message.clone(), true).await else {
            return;
        };
        warn!(
            "cannot park, so the message stays in its queue: {}; `hopgate apply` restores the parking queue",
            one_line(&error)
        );
        tokio::time::sleep(Duration::from_secs(1) + gateway.settings.retry.delay(failures, &mut fastrand::Rng::new()))
            .await;
    }
}
