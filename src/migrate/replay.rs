//! Sends parked messages to the queues that missed them, many at a time.

use std::{collections::BTreeMap, time::Instant};

use anyhow::{Context, anyhow, ensure};
use futures_util::FutureExt;
use serde::Serialize;

use super::{
    migration::Migration,
    parked::{Item, PATIENCE, ParkedEntry},
};
use crate::{
    bridge::WayBack,
    change::for_each,
    contract::SQS_MAX_BYTES,
    envelope::{Deadline, Identity, Room},
    flow::Ledger,
    format::{Rebuilt, Sending},
    mapping::{Paths, Side, Stage},
    message::Delivery,
    plan::Applied,
    problem::{Problem, one_line},
    rabbitmq::{Consumer, Inlet, Lock, Publisher},
    request::Entry,
};

/// The messages of one round: at first, and at most. It grows only as far as they are likely to fit in `ROUND_BYTES`.
const FIRST_ROUND: usize = 10;
const LARGEST_ROUND: usize = 1000;
const ROUND_BYTES: usize = 32 << 20;

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    pub replayed: usize,
    /// The messages that stay parked, each with why.
    pub left: Vec<ParkedEntry>,
}

/// Reads each message of the parking queue once. What is not acked is held until the channel closes.
struct Reader {
    inlet: Inlet,
    consumers: Vec<Consumer>,
    queue: String,
    unread: usize,
    /// The sum of its consumers' prefetches, less what they are known to hold.
    room: usize,
    round: usize,
    /// The largest body so far, or the queue's mean if that is more.
    largest: usize,
}

impl Reader {
    /// Empty at the end.
    async fn next_round(&mut self) -> anyhow::Result<Vec<Delivery>> {
        let (wanted, mut deliveries) = (self.round.min(self.unread), Vec::new());
        // Another consumer, since a prefetch cannot be raised, and a cancel makes old brokers repeat.
        if wanted > self.room {
            self.consumers.push(self.inlet.consume(&self.queue, (wanted - self.room) as u16, false).await?);
            self.room = wanted;
        }
        while deliveries.len() < wanted {
            let Ok(Some(delivery)) = tokio::time::timeout(PATIENCE, self.inlet.next()).await else { break };
            self.largest = self.largest.max(delivery.raw.body.len());
            deliveries.push(delivery);
        }
        if deliveries.is_empty() && wanted > 0 {
            let stalled = Problem::new("RabbitMQ has stopped delivering the parked messages", "run the command again");
            ensure!(self.inlet.counts(&self.queue).await?.ready == 0, stalled);
        }
        self.unread -= deliveries.len();
        self.round = (self.round * 4).min(ROUND_BYTES / self.largest.max(1)).clamp(1, LARGEST_ROUND);
        Ok(deliveries)
    }
}

impl Migration {
    /// Tries each parked message once. `fallback` gets those whose queues are unknown. The lock keeps
    /// stages as they are, and other commands away from the parking queue and from the way back.
    pub async fn replay(&self, fallback: Option<&str>, _: &Lock) -> anyhow::Result<Replayed> {
        let (queue, applied) = (self.broker.names.parked(), &self.broker.store().load().await?.applied);
        let unread = self.broker.admin.counts(&queue).await?.unwrap_or_default().ready as usize;
        let (inlet, paths) = (self.broker.admin.inlet().await?, Paths::new(&applied.layout));
        let mean_size = self.broker.management.queue(&queue).await?.and_then(|queue| queue.mean_size());
        let largest = mean_size.unwrap_or(0) as usize;
        let mut reader = Reader { inlet, consumers: Vec::new(), queue, unread, room: 0, round: FIRST_ROUND, largest };
        let publisher = Publisher::new(&self.broker.connector, "replay");
        let (mut result, mut ledger) = (Replayed::default(), Ledger::default());
        self.progress.begin("Replaying", unread);
        while let deliveries @ [_, ..] = &reader.next_round().await?[..] {
            let mut items = Vec::from_iter(deliveries.iter().map(|one| self.item(one.raw.clone(), applied, &paths)));
            let served = self.serve(applied, &publisher, &mut items, fallback).await;
            for ((delivery, item), served_any) in deliveries.iter().zip(items).zip(served) {
                ledger.open(delivery.tag);
                if !served_any {
                    reader.room -= 1;
                    result.left.push(item.entry());
                } else if item.parked.to.is_empty() {
                    result.replayed += 1;
                } else {
                    publisher.publish(&reader.queue, item.parked.clone().wrap(), true).await?;
                    result.left.push(item.entry());
                }
                served_any.then(|| ledger.finish(delivery.tag, Instant::now()));
                self.progress.step();
            }
            for ack in ledger.final_acks() {
                reader.inlet.ack(ack).await?;
            }
        }
        // A busy quorum queue's channel keeps acks back. A cancel passes them on, and a close drops them.
        for consumer in reader.consumers {
            reader.inlet.cancel(consumer).await?;
        }
        reader.inlet.close().await;
        Ok(result)
    }

    /// Says for each item whether any of its queues has it now. Those that do not stay in its `to`, with why.
    async fn serve(
        &self,
        applied: &Applied,
        publisher: &Publisher,
        items: &mut [Item],
        fallback: Option<&str>,
    ) -> Vec<bool> {
        let (mut by_queue, mut served) = (BTreeMap::<_, (Vec<_>, Vec<_>)>::new(), vec![false; items.len()]);
        for (at, Item { parked, message, parked_at }) in items.iter_mut().enumerate() {
            if parked.to.is_empty() {
                parked.to.extend(fallback.map(Into::into));
            }
            match message {
                _ if parked.to.is_empty() => parked.reason += "; name its queue with --to",
                Err(error) => parked.reason = one_line(error),
                Ok(message) => {
                    let deadline = Deadline::of(message, || parked_at.unwrap_or_else(crate::unix_millis));
                    for name in std::mem::take(&mut parked.to) {
                        by_queue
                            .entry(name)
                            .or_default()
                            .extend([(at, Rebuilt { message: message.clone(), deadline })]);
                    }
                }
            }
        }
        for (name, (places, messages)) in by_queue {
            let results = match self.resend(applied, publisher, &name, messages).await {
                Ok(results) => results,
                Err(error) => places.iter().map(|_| Err(anyhow!(one_line(&error)))).collect(),
            };
            for (at, result) in places.into_iter().zip(results) {
                served[at] |= result.is_ok();
                if let Err(error) = result {
                    items[at].parked.reason = one_line(&error);
                    items[at].parked.to.push(name.clone());
                }
            }
        }
        served
    }

    /// Straight to the side that handles the queue now, so that no other queue gets them again.
    async fn resend(
        &self,
        applied: &Applied,
        publisher: &Publisher,
        name: &str,
        messages: Vec<Rebuilt>,
    ) -> anyhow::Result<Vec<anyhow::Result<()>>> {
        let layout = &applied.layout;
        let queue = layout.queues.get(name).with_context(|| format!("the applied mapping has no queue {name:?}"))?;
        if queue.stage <= Stage::Mirror {
            let way_back = WayBack::open(&self.broker, name).await?;
            let (results, _) = way_back.publish_all(publisher, messages, queue.format).await?;
            way_back.close().await?;
            return Ok(results.into_iter().map(|result| Ok(result?)).collect());
        }
        let room = Room { max_bytes: SQS_MAX_BYTES, bucket: self.mapping.aws.bucket.as_deref() };
        let (to, pins) = (&[&*layout.label(name, Side::Live)], &queue.pin_headers);
        let encode = async |Rebuilt { message, deadline }| {
            let sending = Sending { to, queue: name, is_filtered: false, pins, deadline, room };
            let (envelope, upload) = queue.format.encode(&message, &sending).map_err(anyhow::Error::msg)?;
            if let Some((claim, body)) = upload {
                self.aws.put(&claim, body).await?;
            }
            let fifo = layout.order(queue).map(|order| (order.group(&message), Identity::unique().delivery_id(())));
            anyhow::Ok(Entry { envelope, fifo })
        };
        let (encoded, mut entries) = (for_each(messages, |one| encode(one).map(Ok)).await?, Vec::new());
        let mut results = Vec::from_iter(encoded.into_iter().map(|entry| entry.map(|entry| entries.push(entry))));
        let sent = self.aws.send_all(&applied.account, &layout.queue_name(name, Side::Live), &entries).await;
        for (result, sent) in results.iter_mut().filter(|result| result.is_ok()).zip(sent) {
            *result = sent.map_err(Into::into);
        }
        Ok(results)
    }
}
