//! From SQS into RabbitMQ, for early producers and for a rollback.

use std::time::Duration;

use crate::{
    aws::{Aws, Received},
    message::Message,
    plan::Account,
    rabbitmq::{PublishError, Publisher},
};

/// How long a received message stays hidden. It is renewed for as long as the broker takes.
const HIDE: Duration = Duration::from_secs(30);

pub struct Pump<'a> {
    pub aws: &'a Aws,
    pub account: &'a Account,
    pub publisher: &'a Publisher,
    pub queue: &'a str,
    pub exchange: &'a str,
    pub prepare: fn(Message) -> Message,
    /// Whether a message that reaches no queue is a failure.
    pub mandatory: bool,
}

#[derive(Default)]
pub struct Pumped {
    pub received: usize,
    pub moved: usize,
    /// Why each of the messages that RabbitMQ can never take stays in SQS.
    pub stuck: Vec<anyhow::Error>,
}

impl Pump<'_> {
    /// Moves one batch. A message is deleted only after its publisher confirm.
    pub async fn once(&self, poll: Duration) -> anyhow::Result<Pumped> {
        self.publisher.ready().await?;
        let received = self.aws.receive(self.account, self.queue, poll, HIDE).await?;
        let keep_hidden = async {
            let receipts: Vec<_> = received.iter().map(|one| one.receipt.as_str()).collect();
            loop {
                tokio::time::sleep(HIDE / 3).await;
                // At worst a message shows again early, and is repeated.
                let _ = self.aws.hide(self.account, self.queue, &receipts, HIDE).await;
            }
        };
        tokio::select! { pumped = self.transfer(&received) => pumped, never = keep_hidden => never }
    }

    async fn transfer(&self, received: &[Received]) -> anyhow::Result<Pumped> {
        let mut pumped = Pumped { received: received.len(), ..Pumped::default() };
        let (mut receipts, mut messages) = (Vec::new(), Vec::new());
        for one in received {
            match self.rebuild(one).await {
                Ok(message) => {
                    receipts.push(one.receipt.as_str());
                    messages.push((self.prepare)(message));
                }
                Err(error) => pumped.stuck.push(error),
            }
        }
        let results = self.publisher.publish_all(self.exchange, &messages, self.mandatory).await;
        let (mut confirmed, mut again, mut failure) = (Vec::new(), Vec::new(), None);
        for (receipt, result) in receipts.into_iter().zip(results) {
            match result {
                Ok(()) => confirmed.push(receipt),
                Err(PublishError::Unsendable(error)) => pumped.stuck.push(error),
                Err(error) => {
                    again.push(receipt);
                    failure = Some(error);
                }
            }
        }
        self.aws.remove(self.account, self.queue, &confirmed).await?;
        if let Some(error) = failure {
            self.aws.hide(self.account, self.queue, &again, HIDE / 3).await?;
            return Err(error.into());
        }
        Ok(Pumped { moved: confirmed.len(), ..pumped })
    }

    async fn rebuild(&self, received: &Received) -> anyhow::Result<Message> {
        let mut envelope = received.envelope.clone();
        if let Some(claim) = envelope.claim() {
            envelope.body = self.aws.get(&claim).await?;
        }
        envelope.decode()
    }
}
