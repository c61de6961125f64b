//! The exchanges through which messages return to one queue.

use std::collections::BTreeMap;

use serde_json::json;
use tokio::sync::OnceCell;

use crate::{
    envelope::returned,
    format::{Format, Rebuilt},
    mapping::ExchangeKind,
    message::Message,
    plan::{Bind, Op},
    rabbitmq::{Broker, PublishError, Publisher},
};

pub struct WayBack<'a> {
    broker: &'a Broker,
    queue: &'a str,
    /// It leads to that queue alone, whatever a message's routing key or `CC` says.
    exchange: String,
    for_expired: OnceCell<String>,
}

async fn lead(broker: &Broker, exchange: &str, queue: &str) -> anyhow::Result<()> {
    broker.admin.perform(&Op::own_exchange(exchange, &ExchangeKind::Fanout, exchange, false)).await?;
    broker.admin.bind(exchange, queue, false, &[Bind::default()]).await
}

impl<'a> WayBack<'a> {
    pub async fn open(broker: &'a Broker, queue: &'a str) -> anyhow::Result<Self> {
        let exchange = broker.names.about("return", queue);
        lead(broker, &exchange, queue).await?;
        Ok(Self { broker, queue, exchange, for_expired: OnceCell::new() })
    }

    /// Gives each message's result, and how many of them had no time left. Those for the queue keep their order.
    pub async fn publish_all(
        &self,
        publisher: &Publisher,
        messages: Vec<Rebuilt>,
        format: Format,
    ) -> anyhow::Result<(Vec<Result<(), PublishError>>, usize)> {
        let (mut by_exchange, mut results, mut expired) = (BTreeMap::<_, (Vec<_>, Vec<_>)>::new(), BTreeMap::new(), 0);
        for (at, rebuilt) in messages.into_iter().enumerate() {
            let (exchange, message) = self.address(rebuilt, format).await?;
            expired += usize::from(self.for_expired.get().is_some_and(|name| name == exchange));
            by_exchange.entry(exchange).or_default().extend([(at, message)]);
        }
        for (exchange, (places, messages)) in by_exchange {
            results.extend(places.into_iter().zip(publisher.publish_all(exchange, &messages, true).await));
        }
        Ok((results.into_values().collect(), expired))
    }

    /// The exchange to publish to, and the message for it. It keeps what is left of its time.
    async fn address(
        &self,
        Rebuilt { mut message, deadline }: Rebuilt,
        format: Format,
    ) -> anyhow::Result<(&str, Message)> {
        let has_copies = message.header("CC").is_some() || message.header("BCC").is_some();
        Ok(if deadline.is_some_and(|deadline| deadline.shorten(&mut message, crate::unix_millis())) {
            (self.for_expired().await?, returned::wrap(message))
        } else if format.retries_by_origin() && !has_copies {
            ("", returned::wrap_by_name(message, self.queue))
        } else {
            (&self.exchange, returned::wrap(message))
        })
    }

    /// The queue itself would still give a message with no time left to a consumer that is waiting. So such
    /// a message goes to one that has no consumer, and that dead-letters as the queue does.
    async fn for_expired(&self) -> anyhow::Result<&str> {
        let Self { broker, queue, .. } = *self;
        let declare = async || {
            let (name, topology) = (broker.names.about("return.expired", queue), broker.management.topology().await?);
            let mut stand_in = broker.names.plain_queue(name.clone());
            let settings = topology.queues.get(queue).map(|real| topology.settings(real));
            for key in ["dead-letter-exchange", "dead-letter-routing-key"] {
                let value = settings.as_ref().and_then(|settings| settings.text(key));
                stand_in.arguments.extend(value.map(|value| (format!("x-{key}"), json!(value))));
            }
            broker.admin.perform(&Op::DeleteQueue(name.clone())).await?;
            broker.admin.perform(&Op::DeclareQueue(stand_in)).await?;
            lead(broker, &name, &name).await.map(|()| name)
        };
        self.for_expired.get_or_try_init(declare).await.map(String::as_str)
    }

    pub async fn close(&self) -> anyhow::Result<()> {
        let stand_in = self
            .for_expired
            .get()
            .into_iter()
            .flat_map(|name| [Op::DeleteExchange, Op::DeleteQueue].map(|op| op(name.clone())));
        for op in stand_in.chain([Op::DeleteExchange(self.exchange.clone())]).collect::<Vec<_>>() {
            self.broker.admin.perform(&op).await?;
        }
        Ok(())
    }
}
