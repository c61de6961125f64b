//! Batches to a topic or a queue, and the result of each entry.

use std::time::{Duration, Instant};

use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{body, client::Aws};
use crate::{
    contract::SQS_MAX_BYTES,
    flow::Batcher,
    plan::{Account, Arn},
    request::{Entry, Failure, FailureKind, Sent, Target},
};

/// Of one call to `send_all`.
const BATCHES_AT_ONCE: usize = 100;

/// Puts a body in place of the one that the SDK made, before it is signed.
fn with_body(body: Vec<u8>) -> impl Fn(&mut HttpRequest) + Send + Sync {
    let body = Bytes::from(body);
    move |request| {
        request.headers_mut().insert("content-length", body.len().to_string());
        *request.body_mut() = body.clone().into();
    }
}

impl Aws {
    /// Makes one attempt to look the target up.
    pub async fn probe(&self, account: &Account, target: &Target) -> Result<(), Failure> {
        match target {
            Target::Topic(name) => {
                let reply = self.sns.get_topic_attributes().topic_arn(account.arn(Arn::Topic(name))).send().await;
                reply.map(drop).map_err(|error| Failure::of("sns:GetTopicAttributes", name, &error))
            }
            Target::Queue(name) => {
                let reply =
                    self.sqs.get_queue_attributes().queue_url(self.queue_url_once(account, name).await?).send().await;
                reply.map(drop).map_err(|error| Failure::of("sqs:GetQueueAttributes", name, &error))
            }
        }
    }

    /// Makes one attempt at any number of entries. A FIFO queue gets them in order, and so none after
    /// a batch in which one should be tried again.
    pub async fn send_all(&self, account: &Account, queue: &str, entries: &[Entry]) -> Vec<Result<(), Failure>> {
        let (target, mut batcher) = (&Target::Queue(queue.into()), Batcher::new(SQS_MAX_BYTES, Duration::ZERO));
        entries.iter().for_each(|entry| batcher.push(entry, entry.envelope.size(), Instant::now()));
        let batches = std::iter::from_fn(|| Some(batcher.pop()).filter(|batch| !batch.is_empty()));
        if !queue.ends_with(".fifo") {
            let sends = Vec::from_iter(batches.map(|batch| self.send_or_split(account, target, batch)));
            return stream::iter(sends).buffered(BATCHES_AT_ONCE).concat().await;
        }
        let mut results = Vec::<Result<(), Failure>>::new();
        for batch in batches {
            results.extend(self.send_or_split(account, target, batch).await);
            let mut failures = results.iter().filter_map(|result| result.as_ref().err());
            if let Some(failure) = failures.find(|failure| failure.kind != FailureKind::BadMessage).cloned() {
                results.resize(entries.len(), Err(failure));
                break;
            }
        }
        results
    }

    /// If AWS refuses the whole request because of one entry, each gets a request to itself.
    async fn send_or_split(&self, account: &Account, target: &Target, batch: Vec<&Entry>) -> Vec<Result<(), Failure>> {
        match self.send(account, target, &batch).await {
            Err(failure) if failure.kind == FailureKind::BadMessage && batch.len() > 1 => {
                let mut results = Vec::new();
                for entry in batch {
                    results.extend(self.send(account, target, &[entry]).await.unwrap_or_else(|why| vec![Err(why)]));
                }
                results
            }
            sent => sent.unwrap_or_else(|failure| vec![Err(failure); batch.len()]),
        }
    }

    /// Makes one attempt at up to ten entries.
    pub async fn send(&self, account: &Account, target: &Target, entries: &[&Entry]) -> Sent {
        match target {
            Target::Topic(name) => {
                let (action, body) =
                    ("sns:Publish", with_body(body::publish_batch(&account.arn(Arn::Topic(name)), entries)));
                let reply = self.sns.publish_batch().customize().mutate_request(body).send().await;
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
            Target::Queue(name) => {
                let (action, body) = (
                    "sqs:SendMessage",
                    with_body(body::send_message_batch(&self.queue_url_once(account, name).await?, entries)),
                );
                let reply = self.sqs.send_message_batch().customize().mutate_request(body).send().await;
                let reply = reply.map_err(|error| Failure::of(action, name, &error))?;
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
    body::NUMBERS[..count].iter().map(result).collect()
}
