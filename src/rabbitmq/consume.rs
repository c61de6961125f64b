//! Reading one queue on a channel of its own.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream::Fuse};
use lapin::{
    Channel,
    options::{BasicAckOptions, BasicConsumeOptions, QueueDeclareOptions},
    protocol::AMQPSoftError,
    types::{AMQPValue, FieldTable},
};
use tokio::sync::{Mutex, mpsc};

use super::{
    connect::{Link, is_missing, refused_as},
    convert,
};
use crate::{flow::Ack, message::Delivery, topology::QueueInfo};

/// Above any priority that an application is likely to give its consumers.
const PRIORITY: i32 = 1_000_000;

/// The broker's own answer, with no lag. A quorum queue that is slow or dead reports zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub ready: u64,
    pub consumers: u64,
}

/// A channel. Closing or dropping it returns every unacked delivery to its queue.
pub struct Inlet {
    link: Arc<Link>,
    channel: Channel,
    /// Stays empty if the deliveries go elsewhere.
    inbox: Mutex<mpsc::UnboundedReceiver<Delivery>>,
    /// lapin cancels a consumer that is dropped. Until the channel closes, the queue would then show
    /// no consumer while deliveries are still unacked, and would give later ones to the next replica.
    attached: Mutex<Vec<lapin::Consumer>>,
    /// How many times `consume` was called.
    consumers: AtomicU32,
}

/// It gets no deliveries, and only tells when it has ended.
pub struct Consumer(Fuse<lapin::Consumer>);

impl Consumer {
    /// Returns once either side has cancelled it, or fails with the channel.
    pub async fn ended(&mut self) -> anyhow::Result<()> {
        Ok(self.0.next().await.transpose().map(drop)?)
    }
}

impl Inlet {
    pub async fn open(link: &Arc<Link>) -> anyhow::Result<Self> {
        let (sender, inbox) = mpsc::unbounded_channel();
        Ok(Self { inbox: inbox.into(), ..Self::open_into(link, sender).await? })
    }

    /// The deliveries of all its consumers go to `inbox`, in the order of their tags.
    pub async fn open_into(link: &Arc<Link>, inbox: mpsc::UnboundedSender<Delivery>) -> anyhow::Result<Self> {
        let channel = link.channel(Some(inbox)).await?;
        Ok(Self {
            link: link.clone(),
            channel,
            inbox: mpsc::unbounded_channel().1.into(),
            attached: Mutex::default(),
            consumers: 0.into(),
        })
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    /// With `first`, the queue gives this consumer everything that it has room for.
    pub async fn consume(&self, queue: &str, prefetch: u16, first: bool) -> anyhow::Result<Consumer> {
        self.consume_as(self.consumers.fetch_add(1, Relaxed) + 1, queue, prefetch, first).await
    }

    /// `frames.rs` reads the number back from the consumer's tag.
    async fn consume_as(&self, number: u32, queue: &str, prefetch: u16, first: bool) -> anyhow::Result<Consumer> {
        self.link.timed(self.channel.basic_qos(prefetch, Default::default())).await?;
        let mut arguments = FieldTable::default();
        if first {
            arguments.insert("x-priority".into(), AMQPValue::LongInt(PRIORITY));
        }
        let tag = format!("hopgate.{:016x}.{number}", fastrand::u64(..));
        let request =
            self.channel.basic_consume(convert::short(queue)?, tag.into(), BasicConsumeOptions::default(), arguments);
        let consumer = self.link.timed(request).await?;
        self.attached.lock().await.push(consumer.clone());
        Ok(Consumer(consumer.fuse()))
    }

    /// Deliveries that were on their way are in the inbox when this returns.
    pub async fn cancel(&self, consumer: Consumer) -> anyhow::Result<()> {
        let tag = consumer.0.get_ref().tag();
        self.link.timed(self.channel.basic_cancel(tag.clone(), Default::default())).await?;
        self.attached.lock().await.retain(|consumer| consumer.tag() != tag);
        Ok(())
    }

    /// Waits for the next delivery.
    pub async fn next(&self) -> Option<Delivery> {
        self.inbox.lock().await.recv().await
    }

    /// The next delivery, if it has arrived.
    pub async fn arrived(&self) -> Option<Delivery> {
        self.inbox.lock().await.try_recv().ok()
    }

    pub async fn get(&self, queue: &str) -> anyhow::Result<Option<Delivery>> {
        self.link.timed(self.channel.basic_get(convert::short(queue)?, Default::default())).await?;
        Ok(self.arrived().await)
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
    pub async fn declare_exclusive(&self, queue: &QueueInfo) -> anyhow::Result<bool> {
        let options = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
        let request =
            self.channel.queue_declare(convert::short(&queue.name)?, options, convert::arguments(&queue.arguments)?);
        match self.link.timed(request).await {
            Err(error) if refused_as(&error, AMQPSoftError::RESOURCELOCKED) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Takes a lock that lasts as long as this channel. False if another process has it.
    pub async fn lock(&self, queue: &QueueInfo) -> anyhow::Result<bool> {
        if !self.declare_exclusive(queue).await? {
            return Ok(false);
        }
        match self.consume_as(0, &queue.name, 1, false).await {
            // This connection's last lock was still there, and has only now gone.
            Err(error) if is_missing(&error) => Ok(false),
            result => result.map(|_| true),
        }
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
