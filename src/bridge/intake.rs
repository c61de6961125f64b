//! The broker's side of a session: deliveries in, acks out, and the readings that a share needs.
//! Each runs beside the session's loop, which therefore never waits for the broker.

use std::{
    convert::Infallible,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{Gateway, locked, route::Route};
use crate::{
    flow::{Ack, Share},
    rabbitmq::{Consumer, Delivery, Held, Inlet},
};

pub const BACKLOG_EVERY: Duration = Duration::from_millis(200);
const COUNTERS_EVERY: Duration = Duration::from_secs(1);

/// Consumes with the prefetch that `wanted` says, which may be zero, until `wanted` is dropped.
/// `deliveries` closes after the last one. The prefetch bounds that channel.
pub async fn consume(
    gateway: &Gateway,
    route: &Route,
    inlet: &Inlet,
    mut wanted: watch::Receiver<u16>,
    deliveries: mpsc::UnboundedSender<(Delivery, Held)>,
) -> anyhow::Result<Infallible> {
    let pass_on = |delivery: Delivery| {
        let held = gateway.buffered.hold(delivery.raw.head.len() + delivery.raw.body.len());
        let _ = deliveries.send((delivery, held));
    };
    while let Ok(prefetch) = wanted.wait_for(|prefetch| *prefetch > 0).await.map(|prefetch| *prefetch) {
        if wanted.has_changed().is_err() {
            break;
        }
        let mut consumer = inlet.consume(&route.queue, prefetch, route.as_take().is_some()).await?;
        let tag = consumer.tag();
        tokio::select! {
            ended = read(&mut consumer, &pass_on) => {
                ended?;
                bail!("RabbitMQ cancelled the consumer; the queue may have been deleted");
            }
            _ = wanted.changed() => {}
        }
        if route.cancels() {
            // What may be a copy is left unacked, so the session must end before any later ack.
            let (may_be_copies, mut left) = (route.as_take().is_some_and(|take| take.repeats_on_cancel), false);
            let last = |delivery| if may_be_copies { left = true } else { pass_on(delivery) };
            tokio::try_join!(inlet.cancel(tag), read(&mut consumer, last))?;
            if left { break } else { continue }
        }
        // What still arrives is never acked, and returns to the queue when the channel closes.
        drop(deliveries);
        read(&mut consumer, drop).await?;
        bail!("RabbitMQ cancelled the consumer");
    }
    drop(deliveries);
    std::future::pending().await
}

/// Returns once either side has cancelled the consumer.
async fn read(consumer: &mut Consumer<'_>, mut each: impl FnMut(Delivery)) -> anyhow::Result<()> {
    while let Some(delivery) = consumer.next().await? {
        each(delivery);
    }
    Ok(())
}

pub async fn acknowledge(inlet: &Inlet, mut acks: mpsc::UnboundedReceiver<Ack>) -> anyhow::Result<()> {
    while let Some(ack) = acks.recv().await {
        inlet.ack(ack).await.context("cannot ack")?;
    }
    Ok(())
}

pub async fn meter(gateway: &Gateway, queue: &str, share: Option<&Mutex<Share>>) -> anyhow::Result<Infallible> {
    let Some(share) = share else {
        return std::future::pending().await;
    };
    let counters = async {
        // The lease has a consumer on the session's channel, which gives away that channel's name.
        let (management, lease, mut channel) = (&gateway.broker.management, gateway.broker.names.lease(queue), None);
        loop {
            // A share whose counters are stale takes nothing, and the follower logs the cause.
            if channel.is_none() {
                channel = management.channel_of(&lease.name).await.unwrap_or_default();
            }
            if let Some(channel) = &channel
                && let Ok(Some(counts)) = management.deliveries(queue, channel).await
            {
                locked(share).counters(counts, Instant::now());
            }
            sleep(COUNTERS_EVERY).await;
        }
    };
    let backlog = async {
        let inlet = gateway.broker.admin.inlet().await?;
        loop {
            let counts = inlet.counts(queue).await?;
            // A quorum queue that is slow to answer reports zeros; a share has old consumers.
            if counts.consumers > 0 {
                locked(share).backlog(counts.ready, Instant::now());
            }
            sleep(BACKLOG_EVERY).await;
        }
    };
    tokio::select! { never = counters => never, failed = backlog => failed }
}
