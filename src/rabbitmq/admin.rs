//! Declaring, binding and deleting.

use std::{collections::HashSet, sync::Arc};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions, QueueDeleteOptions},
    protocol::AMQPSoftError,
};
use serde_json::json;

use super::{
    Inlet, Link, Management,
    connect::{is_missing, refused_as},
    convert::{arguments, short},
};
use crate::{
    mapping::Kind,
    plan::{Bind, End, Names, Op, OwnQueue},
    topology::{Arguments, BindingInfo},
};

/// The broker's own answer, with no lag.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub ready: u64,
    pub consumers: u64,
}

/// Held by whoever changes the applied state. The broker frees it if the holder dies.
pub struct Lock(Inlet);

impl Lock {
    pub fn is_held(&self) -> bool {
        self.0.is_open()
    }

    pub async fn release(self) {
        self.0.close().await;
    }
}

pub struct Admin {
    pub link: Arc<Link>,
    management: Arc<Management>,
}

impl Admin {
    pub fn new(link: Link, management: Arc<Management>) -> Self {
        Self { link: Arc::new(link), management }
    }

    /// Each request has a channel to itself, since a refusal closes it.
    async fn request<T, F: Future<Output = lapin::Result<T>>>(
        &self,
        request: impl FnOnce(Channel) -> F,
    ) -> anyhow::Result<T> {
        self.link.timed(request(self.link.channel().await?)).await
    }

    pub async fn inlet(&self) -> anyhow::Result<Inlet> {
        Inlet::open(&self.link).await
    }

    pub async fn lock(&self, names: &Names) -> anyhow::Result<Option<Lock>> {
        let inlet = self.inlet().await?;
        Ok(inlet.lock(&names.plain_queue(names.of("lock"))).await?.then_some(Lock(inlet)))
    }

    pub async fn declare_queue(&self, queue: &OwnQueue) -> anyhow::Result<()> {
        let (name, arguments) = (short(&queue.name)?, arguments(&queue.arguments)?);
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        let declared = self.request(async |channel| channel.queue_declare(name, options, arguments).await).await;
        declared.map(drop).with_context(|| format!("cannot declare the queue {}", queue.name))
    }

    /// Naming itself as `alternate` keeps a user's alternate-exchange policy off an exchange.
    pub async fn declare_exchange(
        &self,
        name: &str,
        kind: &Kind,
        alternate: &str,
        internal: bool,
    ) -> anyhow::Result<()> {
        let arguments = arguments(&Arguments::from_iter([("alternate-exchange".into(), json!(alternate))]))?;
        let (exchange, kind) = (short(name)?, ExchangeKind::Custom(kind.to_string()));
        let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
        let declared =
            self.request(async |channel| channel.exchange_declare(exchange, kind, options, arguments).await).await;
        declared.with_context(|| format!("cannot declare the exchange {name}"))
    }

    pub async fn delete_exchange(&self, name: &str) -> anyhow::Result<()> {
        let name = short(name)?;
        self.request(async |channel| channel.exchange_delete(name, Default::default()).await).await
    }

    /// With `if_unused`, which only classic queues allow, false means that it has a consumer.
    pub async fn delete_queue(&self, name: &str, if_unused: bool) -> anyhow::Result<bool> {
        let (name, options) = (short(name)?, QueueDeleteOptions { if_unused, ..Default::default() });
        match self.request(async |channel| channel.queue_delete(name, options).await).await {
            Err(error) if refused_as(&error, AMQPSoftError::PRECONDITIONFAILED) => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub async fn bind(&self, source: &str, destination: &str, to_exchange: bool, binds: &[Bind]) -> anyhow::Result<()> {
        let channel = self.link.channel().await?;
        for bind in binds {
            let (from, to, key, arguments) =
                (short(source)?, short(destination)?, short(&bind.key)?, arguments(&bind.arguments)?);
            let bound = match to_exchange {
                true => self.link.timed(channel.exchange_bind(to, from, key, Default::default(), arguments)).await,
                false => self.link.timed(channel.queue_bind(to, from, key, Default::default(), arguments)).await,
            };
            bound.with_context(|| format!("cannot bind {destination:?} to {source:?}"))?;
        }
        Ok(())
    }

    /// Goes through the management API, because AMQP would need each argument's exact type.
    pub async fn unbind(&self, bindings: Vec<BindingInfo>) -> anyhow::Result<()> {
        let deletions = stream::iter(bindings).map(async |binding| self.management.unbind(&binding).await);
        deletions.buffer_unordered(8).try_collect().await
    }

    async fn unbind_end(&self, source: &str, kind: &Kind, end: &End) -> anyhow::Result<()> {
        let meant: HashSet<_> = end.binds.iter().flat_map(|bind| bind.rule(kind)).collect();
        let mut bindings = self.management.bindings_between(source, &end.queue, false).await?;
        bindings.retain(|binding| binding.rule(kind).is_ok_and(|rule| meant.contains(&rule)));
        self.unbind(bindings).await
    }

    pub async fn perform(&self, op: &Op) -> anyhow::Result<()> {
        match op {
            Op::DeclareExchange { name, kind, alternate } => self.declare_exchange(name, kind, alternate, true).await,
            Op::DeleteExchange(name) => self.delete_exchange(name).await,
            Op::BindQueue { source, end } => self.bind(source, &end.queue, false, &end.binds).await,
            Op::UnbindQueue { source, kind, end } => self.unbind_end(source, kind, end).await,
            Op::BindExchange { source, destination, binds } => self.bind(source, destination, true, binds).await,
            Op::UnbindExchange { source, destination } => {
                self.unbind(self.management.bindings_between(source, destination, true).await?).await
            }
        }
    }

    /// `None` if there is no such queue.
    pub async fn counts(&self, queue: &str) -> anyhow::Result<Option<Counts>> {
        match self.inlet().await?.counts(queue).await {
            Err(error) if is_missing(&error) => Ok(None),
            result => result.map(Some),
        }
    }

    /// `None` if the queue is gone, or if the broker wants a permission for counting, as newer ones do.
    pub async fn consumers_if_allowed(&self, queue: &str) -> anyhow::Result<Option<u64>> {
        match self.counts(queue).await {
            Err(error) if refused_as(&error, AMQPSoftError::ACCESSREFUSED) => Ok(None),
            counts => Ok(counts?.map(|counts| counts.consumers)),
        }
    }

    /// Whether the queue is gone, or has nothing ready and no consumer that could hold something.
    ///
    /// A quorum queue that is slow to answer reports zeros. So this attaches a consumer, and
    /// believes only an answer that counts it.
    pub(super) async fn is_drained(&self, queue: &str) -> anyhow::Result<bool> {
        match self.counts(queue).await? {
            None => return Ok(true),
            Some(counts) if counts != Counts::default() => return Ok(false),
            Some(_) => {}
        }
        let inlet = self.inlet().await?;
        let mut witness = inlet.consume(queue, 1, false).await?;
        let alone = inlet.counts(queue).await? == Counts { ready: 0, consumers: 1 };
        inlet.cancel(witness.tag()).await?;
        let drained = alone && witness.next().await?.is_none();
        inlet.close().await;
        Ok(drained)
    }
}
