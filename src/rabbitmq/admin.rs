//! Declaring, binding and deleting, and asking a queue how it is.

use std::{collections::HashSet, sync::Arc};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::{
    Channel,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    protocol::AMQPSoftError,
};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{
    connect::{Connector, Link, is_missing, refused_as},
    consume::{Consumer, Counts, Inlet},
    convert::{arguments, short},
    management::Management,
};
use crate::{
    mapping::ExchangeKind,
    plan::{Bind, End, Names, Op},
    topology::{BindingInfo, ExchangeInfo, QueueInfo},
};

const HOLDER: &str = "x-hopgate-holder";

/// Held by whoever changes the applied state or the broker. The broker frees it if the holder dies.
pub struct Lock {
    inlet: Inlet,
    /// The broker does not keep apart those who share a connection.
    _in_this_process: OwnedMutexGuard<()>,
}

impl Lock {
    pub fn is_held(&self) -> bool {
        self.inlet.is_open()
    }

    pub async fn release(self) {
        self.inlet.close().await;
    }
}

pub struct Admin {
    pub link: Arc<Link>,
    connector: Arc<Connector>,
    /// Consuming a dead quorum queue ends the connection, so that is risked on one of its own.
    witnesses: Arc<Link>,
    management: Arc<Management>,
    lock: Arc<Mutex<()>>,
}

impl Admin {
    pub fn new(connector: &Arc<Connector>, management: Arc<Management>) -> Self {
        let [link, witnesses] = ["control", "witness"].map(|purpose| Arc::new(Link::new(connector, purpose)));
        Self { link, connector: connector.clone(), witnesses, management, lock: Arc::default() }
    }

    /// Each request has a channel to itself, since a refusal closes it.
    async fn request<T, F: Future<Output = lapin::Result<T>>>(
        &self,
        request: impl FnOnce(Channel) -> F,
    ) -> anyhow::Result<()> {
        self.link.timed(request(self.link.channel(None).await?)).await.map(drop)
    }

    pub async fn inlet(&self) -> anyhow::Result<Inlet> {
        Inlet::open(&self.link).await
    }

    /// `None` if someone else has it. `purpose` tells others who holds it.
    pub async fn try_lock(&self, names: &Names, purpose: &str) -> anyhow::Result<Option<Lock>> {
        let Ok(_in_this_process) = self.lock.clone().try_lock_owned() else { return Ok(None) };
        let (inlet, mut queue) = (self.inlet().await?, names.plain_queue(names.lock()));
        queue.arguments.insert(
            HOLDER.into(),
            format!("{purpose} (process {} on {})", std::process::id(), crate::host_name()).into(),
        );
        Ok(inlet.lock(&queue).await?.then_some(Lock { inlet, _in_this_process }))
    }

    pub async fn lock_holder(&self, names: &Names) -> String {
        let queue = self.management.queue(&names.lock()).await.ok().flatten();
        let holder = queue.and_then(|queue| Some(crate::printable(queue.arguments.get(HOLDER)?.as_str()?)));
        holder.unwrap_or_else(|| "another hopgate command".into())
    }

    async fn declare_queue(&self, queue: &QueueInfo) -> anyhow::Result<()> {
        let (name, arguments) = (short(&queue.name)?, arguments(&queue.arguments)?);
        let options =
            QueueDeclareOptions { durable: queue.durable, auto_delete: queue.auto_delete, ..Default::default() };
        let declared = self.request(async |channel| channel.queue_declare(name, options, arguments).await).await;
        declared.with_context(|| format!("cannot declare the queue {}", queue.name))
    }

    async fn declare_exchange(&self, exchange: &ExchangeInfo) -> anyhow::Result<()> {
        let &ExchangeInfo { durable, auto_delete, internal, .. } = exchange;
        let (name, arguments) = (short(&exchange.name)?, arguments(&exchange.arguments)?);
        let kind = lapin::ExchangeKind::Custom(exchange.kind.clone());
        let options = ExchangeDeclareOptions { durable, auto_delete, internal, ..Default::default() };
        let declared =
            self.request(async |channel| channel.exchange_declare(name, kind, options, arguments).await).await;
        declared.with_context(|| format!("cannot declare the exchange {}", exchange.name))
    }

    pub async fn bind(&self, source: &str, destination: &str, to_exchange: bool, binds: &[Bind]) -> anyhow::Result<()> {
        let channel = self.link.channel(None).await?;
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

    async fn unbind_end(&self, source: &str, kind: &ExchangeKind, end: &End) -> anyhow::Result<()> {
        let meant: HashSet<_> = end.binds.iter().flat_map(|bind| bind.rule(kind)).collect();
        let mut bindings = self.management.bindings_between(source, &end.queue, false).await?;
        bindings.retain(|binding| binding.rule(kind).is_ok_and(|rule| meant.contains(&rule)));
        self.unbind(bindings).await
    }

    pub async fn perform(&self, op: &Op) -> anyhow::Result<()> {
        let result = match op {
            Op::DeclareExchange(exchange) => self.declare_exchange(exchange).await,
            Op::DeclareQueue(queue) => self.declare_queue(queue).await,
            Op::DeleteExchange(name) => {
                let name = short(name)?;
                self.request(async |channel| channel.exchange_delete(name, Default::default()).await).await
            }
            Op::DeleteQueue(name) => {
                let name = short(name)?;
                self.request(async |channel| channel.queue_delete(name, Default::default()).await).await
            }
            Op::BindQueue { source, end } => self.bind(source, &end.queue, false, &end.binds).await,
            Op::UnbindQueue { source, kind, end } => self.unbind_end(source, kind, end).await,
            Op::BindExchange { source, destination, binds } => self.bind(source, destination, true, binds).await,
            Op::UnbindExchange { source, destination } => {
                self.unbind(self.management.bindings_between(source, destination, true).await?).await
            }
        };
        result.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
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

    /// Whether the user may write to the first name, and read the second. It asks to remove a binding
    /// that nobody has, for which the broker looks at the permissions first.
    pub async fn is_permitted(&self, written: &str, read: &str) -> anyhow::Result<bool> {
        let (queue, exchange, key) =
            (short(written)?, short(read)?, short(format!("hopgate.{:x}", fastrand::u128(..)))?);
        let asked =
            self.request(async |channel| channel.queue_unbind(queue, exchange, key, Default::default()).await).await;
        Ok(!asked.is_err_and(|error| refused_as(&error, AMQPSoftError::ACCESSREFUSED)))
    }

    /// A consumer on the queue, which only a queue that works can give. `None` if it does not.
    async fn witness(&self, queue: &str) -> anyhow::Result<Option<(Inlet, Consumer)>> {
        let attach = async |inlet: Inlet| inlet.consume(queue, 1, false).await.map(|consumer| (inlet, consumer));
        if let Ok(inlet) = Inlet::open(&self.witnesses).await
            && let Ok(attached) = attach(inlet).await
        {
            return Ok(Some(attached));
        }
        // It may have been another queue that ended the shared connection.
        match attach(Inlet::open(&Arc::new(Link::new(&self.connector, "witness"))).await?).await {
            Err(error) if refused_as(&error, AMQPSoftError::ACCESSREFUSED) => Err(error),
            attached => Ok(attached.ok()),
        }
    }

    /// Whether the queue exists and works.
    pub async fn answers(&self, queue: &str) -> anyhow::Result<bool> {
        match self.inlet().await?.counts(queue).await {
            Err(error) if refused_as(&error, AMQPSoftError::NOTFOUND) => return Ok(false),
            counts if *counts.as_ref().unwrap_or(&Counts::default()) != Counts::default() => return Ok(true),
            _ => {}
        }
        let Some((inlet, _)) = self.witness(queue).await? else { return Ok(false) };
        inlet.close().await;
        Ok(true)
    }

    /// Whether the queue is gone, or has nothing ready and no consumer that could hold something.
    /// Zeros are believed only from an answer that counts a witness.
    pub(super) async fn is_drained(&self, queue: &str) -> anyhow::Result<bool> {
        match self.counts(queue).await? {
            None => return Ok(true),
            Some(counts) if counts != Counts::default() => return Ok(false),
            Some(_) => {}
        }
        let Some((inlet, witness)) = self.witness(queue).await? else { return Ok(false) };
        let is_alone = async {
            let counts = inlet.counts(queue).await?;
            inlet.cancel(witness).await?;
            anyhow::Ok(counts == Counts { ready: 0, consumers: 1 } && inlet.arrived().await.is_none())
        };
        let is_drained = is_alone.await.unwrap_or(false);
        inlet.close().await;
        Ok(is_drained)
    }
}
