//! Reading SQS queues.

use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_sdk_sqs::types::{
    ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry, MessageAttributeValue,
    MessageSystemAttributeName, QueueAttributeName,
};

use super::{
    client::{ATTEMPTS, Aws, retried},
    provision::{existing, named},
};
use crate::{
    consumer::Depth,
    envelope::{Data, Envelope},
    plan::Account,
    request::Failure,
};

pub struct Received {
    pub id: String,
    pub receipt: String,
    /// In milliseconds since 1970: when it was sent, or in a FIFO queue when it came there.
    pub sent_at: u64,
    pub group: Option<String>,
    pub envelope: Envelope,
}

fn data(value: MessageAttributeValue) -> Data {
    let text = value.string_value.unwrap_or_default();
    match value.binary_value {
        Some(bytes) => Data::Binary(bytes.into_inner()),
        None if value.data_type == "String.Array" => Data::Array(text),
        None if value.data_type.starts_with("Number") => Data::Number(text),
        None => Data::String(text),
    }
}

impl Aws {
    /// `None` if there is no such queue.
    pub async fn depth(&self, account: &Account, queue: &str) -> Result<Option<Depth>, Failure> {
        Ok(self.queue_attributes(account, queue).await?.as_ref().map(Depth::of))
    }

    /// The same, in one attempt.
    pub async fn depth_once(&self, account: &Account, queue: &str) -> Result<Option<Depth>, Failure> {
        let asked = async {
            let request = self.sqs.get_queue_attributes().queue_url(self.queue_url_once(account, queue).await?);
            let reply = request.attribute_names(QueueAttributeName::All).send().await;
            let reply = reply.map_err(|error| Failure::of("sqs:GetQueueAttributes", queue, &error))?;
            Ok(Depth::of(&named(reply.attributes)))
        };
        existing(asked.await)
    }

    /// Long-polls for up to ten messages, and hides them from other consumers for `hide`.
    pub async fn receive(
        &self,
        account: &Account,
        queue: &str,
        wait: Duration,
        hide: Duration,
    ) -> Result<Vec<Received>, Failure> {
        let request =
            self.sqs.receive_message().queue_url(self.queue_url(account, queue).await?).max_number_of_messages(10);
        let request = request
            .message_attribute_names("All")
            .message_system_attribute_names(MessageSystemAttributeName::All)
            .wait_time_seconds(wait.as_secs() as i32)
            .visibility_timeout(hide.as_secs() as i32);
        let timeouts = self.config.timeout_config().map_or_else(TimeoutConfig::builder, TimeoutConfig::to_builder);
        let patient = aws_sdk_sqs::Config::builder()
            .timeout_config(timeouts.operation_attempt_timeout(wait + self.settings.attempt_timeout).build());
        let reply = retried("sqs:ReceiveMessage", queue, None, || {
            request.clone().customize().config_override(patient.clone()).send()
        })
        .await?;
        let received = reply.messages.into_iter().flatten().map(|message| {
            let mut system = message.attributes.unwrap_or_default();
            let attributes = message.message_attributes.into_iter().flatten();
            Received {
                id: message.message_id.unwrap_or_default(),
                receipt: message.receipt_handle.unwrap_or_default(),
                sent_at: system
                    .get(&MessageSystemAttributeName::SentTimestamp)
                    .and_then(|at| at.parse().ok())
                    .unwrap_or(0),
                group: system.remove(&MessageSystemAttributeName::MessageGroupId),
                envelope: Envelope {
                    body: message.body.unwrap_or_default().into(),
                    attributes: attributes.map(|(name, value)| (name.into(), data(value))).collect(),
                },
            }
        });
        Ok(received.collect())
    }

    /// Deletes up to ten received messages.
    pub async fn remove(&self, account: &Account, queue: &str, receipts: &[&str]) -> Result<(), Failure> {
        let (action, url) = ("sqs:DeleteMessage", self.queue_url(account, queue).await?);
        let mut left: Vec<_> = (0..receipts.len()).map(|at| (at.to_string(), receipts[at])).collect();
        for attempt in 1.. {
            if left.is_empty() {
                break;
            }
            let entries = left.iter().flat_map(|(id, receipt)| {
                DeleteMessageBatchRequestEntry::builder().id(id).receipt_handle(*receipt).build()
            });
            let request = self.sqs.delete_message_batch().queue_url(&url).set_entries(Some(entries.collect()));
            let failed = retried(action, queue, None, || request.clone().send()).await?.failed;
            if let Some(entry) = failed.first().filter(|_| attempt == ATTEMPTS) {
                return Err(Failure::new(
                    action,
                    queue,
                    entry.code(),
                    entry.message().unwrap_or_default(),
                    entry.sender_fault(),
                ));
            }
            left.retain(|(id, _)| failed.iter().any(|entry| entry.id() == id));
        }
        Ok(())
    }

    /// Hides up to ten received messages for `hide` from now. A failed entry only reappears sooner or later.
    pub async fn hide(&self, account: &Account, queue: &str, receipts: &[&str], hide: Duration) -> Result<(), Failure> {
        let entries = receipts.iter().enumerate().flat_map(|(at, receipt)| {
            let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(at.to_string()).receipt_handle(*receipt);
            entry.visibility_timeout(hide.as_secs() as i32).build()
        });
        let request = self
            .sqs
            .change_message_visibility_batch()
            .queue_url(self.queue_url(account, queue).await?)
            .set_entries(Some(entries.collect()));
        retried("sqs:ChangeMessageVisibility", queue, None, || request.clone().send()).await.map(drop)
    }
}
