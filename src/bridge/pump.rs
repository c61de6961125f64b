//! Moves messages out of an SQS queue: for early producers, a rollback, and a replay of dead letters.

use std::time::Duration;

use anyhow::anyhow;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::way_back::WayBack;
use crate::{
    aws::{Aws, Received},
    contract::{MAX_BATCH_ENTRIES, SQS_MAX_BYTES},
    envelope::{Deadline, Envelope, Room, returned},
    format::{Format, Rebuilt, Sending},
    plan::Account,
    rabbitmq::{PublishError, Publisher},
    request::{Entry, Failure, FailureKind},
};

/// How long a received message stays hidden. It is renewed for as long as the destination takes.
const HIDE: Duration = Duration::from_secs(30);
/// The readers that all the pumps of a process may add to their first ones. Each has one call in flight.
static SPARE_READERS: Semaphore = Semaphore::const_new(192);
/// A reader of larger batches counts as several, which bounds their memory.
const BYTES_PER_READER: usize = 256 * 1024;
/// So a small backlog makes few calls that find nothing.
const FULL_BATCHES_PER_READER: usize = 3;

pub enum Destination<'a> {
    /// A user's exchange. What no binding matches is dropped, as it is for any producer.
    Exchange(&'a Publisher, &'a str),
    /// One RabbitMQ queue, whose consumers expect what this format was made from.
    Back(&'a Publisher, &'a WayBack<'a>, Format),
    /// Another SQS queue, which gets each message as it is, unless that is not in its format any more.
    Queue { sqs_name: &'a str, queue: &'a str, format: Format },
}

pub struct Pump<'a> {
    pub aws: &'a Aws,
    pub account: &'a Account,
    pub queue: &'a str,
    pub to: &'a Destination<'a>,
    /// Only the messages that were sent within this time are moved, in milliseconds since 1970.
    pub sent_within: std::ops::Range<u64>,
}

#[derive(Default)]
pub struct Pumped {
    pub received: usize,
    bytes: usize,
    pub moved: usize,
    /// Those among them whose time had run out, and which the broker has expired.
    pub expired: usize,
    /// The messages that stay in SQS, and are hidden for now.
    pub left: Vec<Left>,
}

pub struct Left {
    pub id: String,
    pub receipt: String,
    /// Why the destination can never take it. `None` if it was not meant to move.
    pub why: Option<anyhow::Error>,
}

fn leave(one: &Received, why: Option<anyhow::Error>) -> Left {
    Left { id: one.id.clone(), receipt: one.receipt.clone(), why }
}

/// `Unsendable` if the destination can never take the message.
type Passed = Result<(), PublishError>;

impl Pump<'_> {
    pub const ANY_TIME: std::ops::Range<u64> = 0..u64::MAX;

    /// Moves batches side by side, starting with this many readers. More join while the batches are full,
    /// and leave when they are not. Each reader ends when `goes_on` says no to the result of its batch.
    pub async fn run(&self, readers: usize, poll: Duration, mut goes_on: impl FnMut(anyhow::Result<Pumped>) -> bool) {
        let read = |spare: Option<SemaphorePermit<'static>>| async move { (self.once(poll).await, spare) };
        let (mut reading, mut full_batches) = (FuturesUnordered::from_iter((0..readers).map(|_| read(None))), 0);
        while let Some((result, spare)) = reading.next().await {
            let (received, bytes) = result.as_ref().map_or((0, 0), |pumped| (pumped.received, pumped.bytes));
            let weight = u32::try_from(1 + bytes / BYTES_PER_READER).unwrap_or(u32::MAX);
            let spare_reader = || SPARE_READERS.try_acquire_many(weight).ok().map(|spare| read(Some(spare)));
            let was_spare = spare.map(drop).is_some();
            if !goes_on(result) || was_spare && received < MAX_BATCH_ENTRIES / 2 {
                continue;
            }
            reading.extend(if was_spare { spare_reader() } else { Some(read(None)) });
            full_batches += usize::from(received == MAX_BATCH_ENTRIES);
            if full_batches == FULL_BATCHES_PER_READER {
                full_batches = 0;
                reading.extend(spare_reader());
            }
        }
    }

    /// Moves one batch. A message is deleted only after its destination has confirmed it.
    async fn once(&self, poll: Duration) -> anyhow::Result<Pumped> {
        if let Destination::Exchange(publisher, _) | Destination::Back(publisher, ..) = self.to {
            publisher.ready().await?;
        }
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

    async fn transfer<'r>(&self, received: &'r [Received]) -> anyhow::Result<Pumped> {
        let (meant, others): (Vec<_>, Vec<_>) =
            received.iter().partition(|one| self.sent_within.contains(&one.sent_at));
        let (mut left, mut expired) = (Vec::from_iter(others.into_iter().map(|one| leave(one, None))), 0);
        let results = match *self.to {
            Destination::Exchange(publisher, exchange) => {
                let (rebuilt, messages): (Vec<_>, Vec<_>) = self
                    .rebuild_all(&meant, Format::default(), &mut left)
                    .await?
                    .into_iter()
                    .map(|(one, rebuilt)| (one, returned::shelter_user_id(rebuilt.message)))
                    .unzip();
                Vec::from_iter(rebuilt.into_iter().zip(publisher.publish_all(exchange, &messages, false).await))
            }
            Destination::Back(publisher, way_back, format) => {
                let with_deadline = |(one, Rebuilt { message, deadline }): (&'r Received, _)| {
                    let deadline = deadline.or_else(|| Deadline::of(&message, || one.sent_at));
                    (one, Rebuilt { message, deadline })
                };
                let (rebuilt, messages): (Vec<_>, Vec<_>) =
                    self.rebuild_all(&meant, format, &mut left).await?.into_iter().map(with_deadline).unzip();
                let results;
                (results, expired) = way_back.publish_all(publisher, messages, format).await?;
                Vec::from_iter(rebuilt.into_iter().zip(results))
            }
            Destination::Queue { sqs_name, queue, format } => {
                let (outdated, current): (Vec<_>, Vec<_>) =
                    meant.iter().partition(|one| format.differs_from(&one.envelope));
                let mut ready = Vec::from_iter(current.into_iter().map(|one: &Received| (one, one.envelope.clone())));
                for (one, Rebuilt { message, deadline }) in self.rebuild_all(&outdated, format, &mut left).await? {
                    let room = Room { max_bytes: SQS_MAX_BYTES, bucket: None };
                    match format
                        .encode(&message, &Sending { to: &[], queue, is_filtered: false, pins: &[], deadline, room })
                    {
                        Ok((envelope, _)) => ready.push((one, envelope)),
                        Err(why) => left.push(leave(one, Some(anyhow!(why)))),
                    }
                }
                ready.sort_by_key(|(one, _)| meant.iter().position(|other| std::ptr::eq(*one, *other)));
                Vec::from_iter(ready.iter().map(|(one, _)| *one).zip(self.send(sqs_name, &ready).await))
            }
        };
        let (mut confirmed, mut again, mut failure) = (Vec::new(), Vec::new(), None);
        for (one, result) in results {
            match result {
                Ok(()) => confirmed.push(one.receipt.as_str()),
                Err(PublishError::Unsendable(error)) => left.push(leave(one, Some(error))),
                Err(error) => {
                    again.push(one.receipt.as_str());
                    failure = Some(error);
                }
            }
        }
        self.aws.remove(self.account, self.queue, &confirmed).await?;
        if let Some(error) = failure {
            self.aws.hide(self.account, self.queue, &again, HIDE / 3).await?;
            return Err(error.into());
        }
        let bytes = received.iter().map(|one| one.envelope.body_size()).fold(0, usize::saturating_add);
        Ok(Pumped { received: received.len(), bytes, moved: confirmed.len(), expired, left })
    }

    /// Those that cannot be rebuilt are left. But if S3 fails for now, the next of a FIFO group must not go first.
    async fn rebuild_all<'r>(
        &self,
        received: &[&'r Received],
        format: Format,
        left: &mut Vec<Left>,
    ) -> anyhow::Result<Vec<(&'r Received, Rebuilt)>> {
        let (results, mut rebuilt) = (join_all(received.iter().map(|one| self.rebuild(one, format))).await, Vec::new());
        for (one, result) in received.iter().zip(results) {
            match result {
                Ok(message) => rebuilt.push((*one, message)),
                Err(why) if one.group.is_some() && why.downcast_ref().is_some_and(Failure::may_pass) => {
                    return Err(why);
                }
                Err(why) => left.push(leave(one, Some(why))),
            }
        }
        Ok(rebuilt)
    }

    async fn rebuild(&self, received: &Received, format: Format) -> anyhow::Result<Rebuilt> {
        let mut envelope = received.envelope.clone();
        if let Some(claim) = envelope.claim() {
            envelope.body = self.aws.get(&claim).await?;
        }
        format.decode(&envelope)
    }

    async fn send(&self, queue: &str, received: &[(&Received, Envelope)]) -> Vec<Passed> {
        // The message's own id makes SQS merge what an interrupted transfer sends again.
        let entry = |(one, envelope): &(&Received, Envelope)| {
            let group = one.group.clone().filter(|_| queue.ends_with(".fifo"));
            Entry { envelope: envelope.clone(), fifo: group.map(|group| (group, one.id.clone())) }
        };
        let results = self.aws.send_all(self.account, queue, &Vec::from_iter(received.iter().map(entry))).await;
        let error = |failure: Failure| match failure.kind {
            FailureKind::BadMessage => PublishError::Unsendable(failure.into()),
            _ => anyhow!(failure).into(),
        };
        results.into_iter().map(|result| result.map_err(error)).collect()
    }
}
