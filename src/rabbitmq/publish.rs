//! Publishing with confirms. It has a connection of its own, because a broker alarm halts every
//! write on a publishing connection, acks included.

use std::sync::Arc;

use anyhow::anyhow;
use lapin::{Channel, Confirmation, options::BasicPublishOptions};
use tokio::sync::Mutex;

use super::{
    connect::{Connector, Link},
    convert,
};
use crate::message::Message;

#[derive(Debug, thiserror::Error)]
pub enum PublishError {
    /// Trying again cannot help.
    #[error("{0:#}")]
    Unsendable(anyhow::Error),
    #[error("no queue is bound to receive it")]
    Unroutable,
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

pub struct Publisher {
    link: Link,
    channel: Mutex<Option<Channel>>,
}

impl Publisher {
    pub fn new(connector: &Arc<Connector>, purpose: &'static str) -> Self {
        Self { link: Link::new(connector, purpose), channel: Mutex::default() }
    }

    /// Whether a memory or disk alarm has stopped its publishes.
    pub fn is_blocked(&self) -> bool {
        self.link.is_blocked()
    }

    /// Connects, so that a caller can find out before it takes a message from elsewhere.
    pub async fn ready(&self) -> anyhow::Result<(Channel, usize)> {
        let connection = self.link.connection().await?;
        // Publishes would pile up in memory for as long as the alarm lasts.
        anyhow::ensure!(
            !connection.status().blocked(),
            "RabbitMQ is blocking publishers, because of a memory or disk alarm"
        );
        let mut slot = self.channel.lock().await;
        let channel = match slot.take().filter(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => {
                let channel = self.link.channel(None).await?;
                self.link.timed(channel.confirm_select(Default::default())).await?;
                channel
            }
        };
        Ok((slot.insert(channel).clone(), connection.configuration().frame_max() as usize))
    }

    /// Publishes in order, and returns once the broker has confirmed or refused each message.
    pub async fn publish_all(
        &self,
        exchange: &str,
        messages: &[Message],
        mandatory: bool,
    ) -> Vec<Result<(), PublishError>> {
        let ready = self.ready().await;
        let mut pending = Vec::new();
        for message in messages {
            let sent = async {
                let (channel, frame_max) = ready.as_ref().map_err(|error| anyhow!("{error:#}"))?;
                let parts = convert::short(&message.routing_key)
                    .and_then(|key| Ok((key, convert::properties(message, *frame_max)?)));
                let (key, properties) = parts.map_err(PublishError::Unsendable)?;
                let options = BasicPublishOptions { mandatory, ..Default::default() };
                let publish = channel.basic_publish(convert::short(exchange)?, key, options, &message.body, properties);
                Ok::<_, PublishError>(self.link.timed(publish).await?)
            };
            pending.push(sent.await);
        }
        let confirmed = pending.into_iter().map(async |sent| match self.link.timed(sent?).await? {
            Confirmation::Ack(None) => Ok(()),
            Confirmation::Ack(Some(_)) => Err(PublishError::Unroutable),
            _ => Err(anyhow!("RabbitMQ refused the message; the queue may be full").into()),
        });
        let mut results = futures_util::future::join_all(confirmed).await;
        // A return cannot be matched with certainty to its publish, so it stands for all of them.
        if results.iter().any(|result| matches!(result, Err(PublishError::Unroutable))) {
            results
                .iter_mut()
                .filter(|result| result.is_ok())
                .for_each(|result| *result = Err(PublishError::Unroutable));
        }
        results
    }

    pub async fn publish(&self, exchange: &str, message: Message, mandatory: bool) -> Result<(), PublishError> {
        self.publish_all(exchange, &[message], mandatory).await.remove(0)
    }
}
