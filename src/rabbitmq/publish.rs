//! Publishing with confirms. It has a connection of its own, because a broker alarm halts every
//! write on a publishing connection, acks included.

use std::sync::Arc;

use anyhow::anyhow;
use lapin::{Channel, Confirmation, options::BasicPublishOptions};
use tokio::sync::{Mutex, Semaphore};

use super::{
    connect::{Connector, Link},
    convert,
};
use crate::message::Message;

/// The most calls with `mandatory` that are under way at once.
const OWN_CHANNELS: usize = 32;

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
    shared: Mutex<Option<Channel>>,
    /// lapin gives a return to whichever confirm on its channel comes next. So each call that can get
    /// a return has a channel to itself.
    idle: Mutex<Vec<Channel>>,
    turns: Semaphore,
}

impl Publisher {
    pub fn new(connector: &Arc<Connector>, purpose: &'static str) -> Self {
        let (link, turns) = (Link::new(connector, purpose), Semaphore::new(OWN_CHANNELS));
        Self { link, shared: Mutex::default(), idle: Mutex::default(), turns }
    }

    /// Whether a memory or disk alarm has stopped its publishes.
    pub fn is_blocked(&self) -> bool {
        self.link.is_blocked()
    }

    /// Connects, so that a caller can find out before it takes a message from elsewhere. Gives the largest frame.
    pub async fn ready(&self) -> anyhow::Result<usize> {
        let connection = self.link.connection().await?;
        // Publishes would pile up in memory for as long as the alarm lasts.
        anyhow::ensure!(
            !connection.status().blocked(),
            "RabbitMQ is blocking publishers, because of a memory or disk alarm"
        );
        Ok(connection.configuration().frame_max() as usize)
    }

    async fn channel(&self, is_own: bool) -> anyhow::Result<Channel> {
        if is_own {
            let idle = self.idle.lock().await.pop();
            return self.reuse_or_open(idle).await;
        }
        let mut shared = self.shared.lock().await;
        let channel = self.reuse_or_open(shared.take()).await?;
        Ok(shared.insert(channel).clone())
    }

    async fn reuse_or_open(&self, channel: Option<Channel>) -> anyhow::Result<Channel> {
        if let Some(channel) = channel.filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = self.link.channel(None).await?;
        self.link.timed(channel.confirm_select(Default::default())).await?;
        Ok(channel)
    }

    /// Publishes in order, and returns once the broker has confirmed or refused each message.
    pub async fn publish_all(
        &self,
        exchange: &str,
        messages: &[Message],
        mandatory: bool,
    ) -> Vec<Result<(), PublishError>> {
        let _turn = if mandatory { self.turns.acquire().await.ok() } else { None };
        let ready = async { anyhow::Ok((self.ready().await?, self.channel(mandatory).await?)) }.await;
        let mut pending = Vec::new();
        for message in messages {
            let sent = async {
                let (frame_max, channel) = ready.as_ref().map_err(|error| anyhow!("{error:#}"))?;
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
        // After a failure, a late return could still come on it.
        if mandatory && results.iter().all(Result::is_ok) {
            self.idle.lock().await.extend(ready.map(|(_, channel)| channel));
        }
        results
    }

    pub async fn publish(&self, exchange: &str, message: Message, mandatory: bool) -> Result<(), PublishError> {
        self.publish_all(exchange, &[message], mandatory).await.remove(0)
    }
}
