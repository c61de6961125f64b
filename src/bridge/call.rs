//! The two ways out of a pipeline: one attempt at a batch, and parking.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::warn;

use super::{Gateway, one_line, pipeline::Batch, source::Source};
use crate::{
    aws::{Failure, Kind, Sent},
    envelope::Parked,
    flow::Permit,
    message::{Field, Property},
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
            job.identity.inspect(|identity| cache.record(*identity, &job.destinations));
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

async fn request(gateway: &Gateway, source: &Source, mut jobs: Vec<&mut super::pipeline::Job>) -> Sent {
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
