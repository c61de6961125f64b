//! One channel of a route, from its opening to its close. It obeys orders one at a time, because acks
//! that overtook each other would be wrong.

use std::{
    convert::Infallible,
    future::pending,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    time::sleep,
};

use super::replica::Replica;
use crate::{
    flow::Ack,
    message::Delivery,
    problem::{Problem, one_line},
    rabbitmq::{Consumer, Inlet, is_missing},
    route::{Event, Opened, Opening, Route},
};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// For the proof that a tap still works.
const PROVE_EVERY: Duration = Duration::from_secs(5);

/// The end of the orders is the order to close.
pub enum Order {
    Consume(u16),
    Cancel,
    Ack(Ack),
}

pub struct Channel {
    pub replica: Arc<Replica>,
    pub route: Arc<Route>,
    pub events: UnboundedSender<Event>,
}

impl Channel {
    fn tell(&self, event: Event) {
        let _ = self.events.send(event);
    }

    /// The machine may have ordered the close meanwhile, and then it waits for `Closed`.
    fn give_up(&self, why: Opened) {
        self.tell(Event::Opened(why));
        self.tell(Event::Closed);
    }

    pub async fn run(self, opening: Opening, mut orders: UnboundedReceiver<Order>, inbox: UnboundedSender<Delivery>) {
        // An ordered take's lease has a channel of its own, and so outlasts a `consumer_timeout`.
        let mut lease = None;
        let opened = tokio::select! {
            opened = self.open(&opening, inbox, &mut lease) => opened,
            _ = orders.recv() => return self.tell(Event::Closed),
        };
        let served = match opened {
            Ok(Ok((inlet, ready))) => self.serve(inlet, ready, lease.as_ref(), &mut orders).await,
            Ok(Err(why_not)) => return self.give_up(why_not),
            Err(error) if is_missing(&error) => return self.give_up(Opened::Missing),
            Err(error) => Err(error),
        };
        if let Err(error) = served {
            self.tell(Event::Lost(one_line(&error)));
            tokio::select! {
                () = async { while orders.recv().await.is_some() {} } => {}
                never = self.watch_lease(lease.as_ref()) => match never {},
            }
        }
        if let Some(lease) = lease {
            lease.close().await;
        }
        self.tell(Event::Closed);
    }

    /// Gives the channel, and how many messages are ready.
    async fn open(
        &self,
        opening: &Opening,
        inbox: UnboundedSender<Delivery>,
        lease: &mut Option<Inlet>,
    ) -> anyhow::Result<Result<(Inlet, u64), Opened>> {
        let (Replica { broker, aws, consuming, .. }, queue) = (&*self.replica, &self.route.queue);
        let state = self.replica.state();
        for earlier in &opening.after {
            if !broker.is_drained(earlier).await? {
                return Ok(Err(Opened::OutOfTurn));
            }
        }
        if !opening.after.is_empty() {
            sleep(aws.delays(&state.applied.account).delivery).await;
        }
        let was_leased = self.route.share().is_some() && self.replica.shares.was_leased(&broker.names, queue);
        if was_leased || self.route.needs_lease() && broker.is_leased(queue).await? {
            return Ok(Err(Opened::NotNeeded));
        }
        let inlet = Inlet::open_into(consuming, inbox).await?;
        let ready = inlet.counts(queue).await?.ready;
        if ready == 0 && opening.only_if_ready {
            return Ok(Err(Opened::NotNeeded));
        }
        if self.route.needs_lease() {
            let is_ordered = self.route.order_by.is_some();
            let holder = if is_ordered { &*lease.insert(Inlet::open(consuming).await?) } else { &inlet };
            // A switch back waits until the lease is free, so whoever takes it must know of any switch.
            if !holder.lock(&broker.names.lease(queue)).await?
                || is_ordered && broker.store().has_changed(&state).await?
            {
                return Ok(Err(Opened::NotNeeded));
            }
        }
        if opening.needs_proof {
            self.prove().await?;
        }
        Ok(Ok((inlet, ready)))
    }

    async fn prove(&self) -> anyhow::Result<()> {
        let remedy =
            if self.route.is_take() { "see the broker's log" } else { "if that lasts, `hopgate apply` replaces it" };
        ensure!(
            self.replica.broker.admin.answers(&self.route.queue).await?,
            Problem::new("the queue does not answer", remedy)
        );
        Ok(())
    }

    async fn serve(
        &self,
        inlet: Inlet,
        ready: u64,
        lease: Option<&Inlet>,
        orders: &mut UnboundedReceiver<Order>,
    ) -> anyhow::Result<()> {
        self.tell(Event::Opened(Opened::Ready));
        self.tell(Event::Backlog(ready));
        let has_consumed = OnceLock::new();
        tokio::select! {
            obeyed = self.obey(&inlet, orders, &has_consumed) => obeyed?,
            never = self.watch_lease(lease) => match never {},
            Err(error) = self.watch_queue(&has_consumed) => return Err(error),
        }
        // A round trip to the queue, so that it has the last acks before the channel closes. A quorum queue
        // that is far behind can still miss some. A cancel would pass those on, but a tap would then look drained.
        let _ = inlet.counts(&self.route.queue).await;
        inlet.close().await;
        Ok(())
    }

    async fn obey(
        &self,
        inlet: &Inlet,
        orders: &mut UnboundedReceiver<Order>,
        has_consumed: &OnceLock<()>,
    ) -> anyhow::Result<()> {
        let (queue, is_share, mut consumer) = (&self.route.queue, self.route.share().is_some(), None::<Consumer>);
        let mut tick = pin!(sleep(Duration::ZERO));
        loop {
            tokio::select! {
                biased;
                Some(ended) = async { Some(consumer.as_mut()?.ended().await) } => {
                    ended?;
                    bail!("RabbitMQ cancelled the consumer; the queue may have been deleted");
                }
                () = &mut tick => {
                    ensure!(inlet.is_open(), "RabbitMQ closed the channel");
                    if is_share {
                        self.tell(Event::Backlog(inlet.counts(queue).await?.ready));
                    }
                    tick.set(sleep(if is_share { self.replica.shares.backlog_every() } else { LOOK_EVERY }));
                }
                order = orders.recv() => match order {
                    None => return Ok(()),
                    Some(Order::Ack(ack)) => inlet.ack(ack).await.context("cannot ack")?,
                    Some(Order::Consume(prefetch)) => {
                        consumer = Some(inlet.consume(queue, prefetch, self.route.is_take()).await?);
                        let _ = has_consumed.set(());
                        self.tell(Event::Consuming);
                    }
                    Some(Order::Cancel) => {
                        inlet.cancel(consumer.take().context("there is no consumer to cancel")?).await?;
                        self.tell(Event::Cancelled);
                    }
                },
            }
        }
    }

    async fn watch_lease(&self, lease: Option<&Inlet>) -> Infallible {
        if let Some(lease) = lease {
            while lease.is_open() {
                sleep(LOOK_EVERY / 5).await;
            }
            self.tell(Event::LeaseLost);
        }
        pending().await
    }

    /// Fails if a tap dies or a dead one is replaced, which its consumer is not told. For a share, it
    /// passes on the broker's counters.
    async fn watch_queue(&self, has_consumed: &OnceLock<()>) -> anyhow::Result<Infallible> {
        let (broker, queue) = (&self.replica.broker, &self.route.queue);
        while !self.route.is_take() {
            sleep(PROVE_EVERY).await;
            let should_be_listed = has_consumed.get().is_some();
            match broker.admin.counts(queue).await {
                Ok(Some(counts)) if counts.consumers > 0 => {}
                Ok(Some(counts)) if counts.ready > 0 => {
                    ensure!(!should_be_listed, "the tap has forgotten its consumer")
                }
                _ => self.prove().await.or_else(|error| if error.is::<Problem>() { Err(error) } else { Ok(()) })?,
            }
        }
        let _counters = self.route.share().map(|_| self.replica.shares.subscribe(queue, self.events.clone()));
        pending().await
    }
}
