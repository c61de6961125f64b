//! Reading one queue on a channel of its own.

use std::sync::Arc;

use futures_util::{StreamExt, stream::Fuse};
use lapin::{
    Channel,
    options::{BasicAckOptions, BasicConsumeOptions, QueueDeclareOptions},
    protocol::AMQPSoftError,
    types::{AMQPValue, FieldTable},
};
use tokio::sync::{Mutex, mpsc};

use super::{Counts, Delivery, Link, connect::refused_as, convert};
use crate::{flow::Ack, plan::OwnQueue};

/// Above any priority that an application is likely to give its consumers.
const PRIORITY: i32 = 1_000_000;

/// A channel. Closing or dropping it returns every unacked delivery to its queue.
pub struct Inlet {
    link: Arc<Link>,
    channel: Channel,
    /// For all of its consumers, so that a cumulative ack covers nothing that was not seen.
    inbox: Mutex<mpsc::UnboundedReceiver<Delivery>>,
    feed: mpsc::WeakUnboundedSender<Delivery>,
    /// lapin cancels a consumer that is dropped. Until the channel closes, the queue would then show
    /// no consumer while deliveries are still unacked, and would give later ones to the next replica.
    attached: Mutex<Vec<lapin::Consumer>>,
}

pub struct Consumer<'a> {
    inlet: &'a Inlet,
    /// It gets no deliveries, and only tells when the consumer has ended.
    life: Fuse<lapin::Consumer>,
}

impl Consumer<'_> {
    /// `None` once either side has cancelled the consumer.
    pub async fn next(&mut self) -> anyhow::Result<Option<Delivery>> {
        let mut inbox = self.inlet.inbox.lock().await;
        tokio::select! {
            biased;
            Some(delivery) = inbox.recv() => Ok(Some(delivery)),
            ended = self.life.next() => {
                ended.transpose()?;
                Ok(inbox.try_recv().ok())
            }
        }
    }

    pub fn tag(&self) -> String {
        self.life.get_ref().tag().into()
    }
}

impl Inlet {
    pub async fn open(link: &Arc<Link>) -> anyhow::Result<Self> {
        let (channel, (inbox, feed)) = link.channel_to_read().await?;
        Ok(Self { link: link.clone(), channel, inbox: inbox.into(), feed, attached: Mutex::default() })
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    /// Whether the broker delivered to a cancelled consumer, after which only a new channel can read.
    pub fn is_cut_off(&self) -> bool {
        self.feed.strong_count() == 0
    }

    /// With `first`, the queue gives this consumer everything that it has room for.
    pub async fn consume(&self, queue: &str, prefetch: u16, first: bool) -> anyhow::Result<Consumer<'_>> {
        self.link.timed(self.channel.basic_qos(prefetch, Default::default())).await?;
        let mut arguments = FieldTable::default();
        if first {
            arguments.insert("x-priority".into(), AMQPValue::LongInt(PRIORITY));
        }
        let tag = format!("hopgate.{:016x}", fastrand::u64(..));
        let request =
            self.channel.basic_consume(convert::short(queue)?, tag.into(), BasicConsumeOptions::default(), arguments);
        let consumer = self.link.timed(request).await?;
        self.attached.lock().await.push(consumer.clone());
        Ok(Consumer { inlet: self, life: consumer.fuse() })
    }

    /// Deliveries already on their way still come out of the consumer.
    pub async fn cancel(&self, tag: String) -> anyhow::Result<()> {
        self.link.timed(self.channel.basic_cancel(tag.as_str().into(), Default::default())).await?;
        self.attached.lock().await.retain(|consumer| consumer.tag().as_str() != tag);
        Ok(())
    }

    /// Drops the deliveries that were not read, and all later ones. They stay unacked.
    pub async fn discard(&self) {
        *self.inbox.lock().await = mpsc::unbounded_channel().1;
    }

    pub async fn get(&self, queue: &str) -> anyhow::Result<Option<Delivery>> {
        self.link.timed(self.channel.basic_get(convert::short(queue)?, Default::default())).await?;
        Ok(self.inbox.lock().await.try_recv().ok())
    }

    /// Acks can overtake each other, so a caller sends one at a time.
    pub async fn ack(&self, ack: Ack) -> anyhow::Result<()> {
        self.link.timed(self.channel.basic_ack(ack.tag, BasicAckOptions { multiple: ack.multiple })).await
    }

    pub async fn counts(&self, queue: &str) -> anyhow::Result<Counts> {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue =
            self.link.timed(self.channel.queue_declare(convert::short(queue)?, options, FieldTable::default())).await?;
        Ok(Counts { ready: queue.message_count().into(), consumers: queue.consumer_count().into() })
    }

    /// Declares a queue that only this connection can use, and that goes with its last consumer.
    /// False if another connection has it, which also closes this channel.
    pub async fn declare_exclusive(&self, queue: &OwnQueue) -> anyhow::Result<bool> {
        let options = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
        let request =
            self.channel.queue_declare(convert::short(&queue.name)?, options, convert::arguments(&queue.arguments)?);
        match self.link.timed(request).await {
            Err(error) if refused_as(&error, AMQPSoftError::RESOURCELOCKED) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Takes a lock that lasts as long as this channel. False if another process has it.
    pub async fn lock(&self, queue: &OwnQueue) -> anyhow::Result<bool> {
        Ok(self.declare_exclusive(queue).await? && self.consume(&queue.name, 1, false).await.map(|_| true)?)
    }

    pub async fn bind(&self, queue: &str, exchange: &str) -> anyhow::Result<()> {
        let (queue, exchange) = (convert::short(queue)?, convert::short(exchange)?);
        self.link
            .timed(self.channel.queue_bind(queue, exchange, "".into(), Default::default(), FieldTable::default()))
            .await
    }

    pub async fn close(&self) {
        // If this fails, the channel is gone already or goes with its connection.
        let _ = self.link.timed(self.channel.close(200, "done".into())).await;
    }
}
