//! One batch to a topic or a queue, and the result of each entry.

use aws_smithy_types::Blob;

use super::{Aws, Failure};
use crate::{
    envelope::{Data, Envelope},
    plan::{Account, Arn},
};

const IDS: [&str; 10] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Topic(String),
    Queue(String),
}

impl Target {
    pub fn name(&self) -> &str {
        let (Self::Topic(name) | Self::Queue(name)) = self;
        name
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub envelope: Envelope,
    /// The group id and the deduplication id.
    pub fifo: Option<(String, String)>,
}

/// A failure of the whole request, or a result for each entry.
pub type Sent = Result<Vec<Result<(), Failure>>, Failure>;

/// The two services have the same builders under different names.
macro_rules! request_entry {
    ($service:ident, $entry:ident, $body:ident, $from:expr, $id:expr) => {{
        let Entry { envelope, fifo } = $from;
        let attributes = envelope.attributes.iter().map(|(name, data)| {
            let value = $service::types::MessageAttributeValue::builder().data_type(data.type_name());
            let value = match data {
                Data::Binary(bytes) => value.binary_value(Blob::new(bytes.clone())),
                Data::String(text) | Data::Array(text) | Data::Number(text) => value.string_value(text),
            };
            (name.to_string(), value.build().expect("the type is set"))
        });
        let (group, deduplication) = fifo.clone().unzip();
        let entry = $service::types::$entry::builder()
            .id($id)
            .$body(str::from_utf8(&envelope.body).expect("an envelope's body is text"));
        let entry = entry.set_message_attributes(Some(attributes.collect())).set_message_group_id(group);
        entry.set_message_deduplication_id(deduplication).build().expect("the id and the body are set")
    }};
}

impl Aws {
    /// Makes one attempt at up to ten entries.
    pub async fn send(&self, account: &Account, target: &Target, entries: &[&Entry]) -> Sent {
        let (name, numbered) = (target.name(), entries.iter().zip(IDS));
        match target {
            Target::Topic(_) => {
                let action = "sns:Publish";
                let batch = numbered
                    .map(|(entry, id)| request_entry!(aws_sdk_sns, PublishBatchRequestEntry, message, entry, id));
                let request = self.sns.publish_batch().topic_arn(account.arn(Arn::Topic(name)));
                let reply = request.set_publish_batch_request_entries(Some(batch.collect())).send().await;
                let reply = reply.map_err(|error| Failure::of(action, name, &error))?;
                let failed = reply
                    .failed()
                    .iter()
                    .map(|entry| (entry.id(), entry.code(), entry.message(), entry.sender_fault()));
                Ok(results(
                    action,
                    name,
                    entries.len(),
                    reply.successful().iter().filter_map(|entry| entry.id()),
                    failed,
                ))
            }
            Target::Queue(_) => {
                let action = "sqs:SendMessage";
                let request = self.sqs.send_message_batch().queue_url(self.queue_url_once(name).await?);
                let batch = numbered.map(|(entry, id)| {
                    request_entry!(aws_sdk_sqs, SendMessageBatchRequestEntry, message_body, entry, id)
                });
                let reply = request
                    .set_entries(Some(batch.collect()))
                    .send()
                    .await
                    .map_err(|error| Failure::of(action, name, &error))?;
                let failed = reply
                    .failed()
                    .iter()
                    .map(|entry| (entry.id(), entry.code(), entry.message(), entry.sender_fault()));
                Ok(results(action, name, entries.len(), reply.successful().iter().map(|entry| entry.id()), failed))
            }
        }
    }
}

/// An entry counts as accepted only if the reply says so.
fn results<'a>(
    action: &str,
    resource: &str,
    count: usize,
    accepted: impl Iterator<Item = &'a str> + Clone,
    failed: impl Iterator<Item = (&'a str, &'a str, Option<&'a str>, bool)> + Clone,
) -> Vec<Result<(), Failure>> {
    let result = |id: &&str| match failed.clone().find(|(failed, ..)| failed == id) {
        Some((_, code, message, ours)) => Err(Failure::new(action, resource, code, message.unwrap_or_default(), ours)),
        None if accepted.clone().any(|accepted| accepted == *id) => Ok(()),
        None => Err(Failure::new(action, resource, "", "the reply left an entry out", false)),
    };
    IDS[..count].iter().map(result).collect()
}
