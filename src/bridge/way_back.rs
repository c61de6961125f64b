//! The exchanges through which messages return to one queue.

use serde_json::json;
use tokio::sync::OnceCell;

use crate::{
    mapping::ExchangeKind,
    plan::{Bind, Op},
    rabbitmq::Broker,
};

pub struct WayBack<'a> {
    broker: &'a Broker,
    queue: &'a str,
    /// It leads to that queue alone, whatever a message's routing key or `CC` says.
    pub exchange: String,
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

    /// The queue itself would still give a message with no time left to a consumer that is waiting. So such
    /// a message goes to one that has no consumer, and that dead-letters as the queue does.
    pub(super) async fn for_expired(&self) -> anyhow::Result<&str> {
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
