//! Looks at the messages in SQS's dead-letter queues, and sends them to their queue again.

use std::{collections::BTreeSet, time::Duration};

use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{
    migration::Migration,
    transfer::{Effort, Transfer},
};
use crate::{
    aws::Received,
    bridge::{Destination, Pump, WayBack},
    change::for_each,
    contract::MAX_BATCH_ENTRIES,
    format::Format,
    mapping::{Side, Stage},
    plan::{Applied, Finding},
    problem::one_line,
    rabbitmq::{Lock, Publisher},
};

const POLL: Duration = Duration::from_secs(1);
/// How long a listed message is hidden, should the command die before it releases that.
const HIDE: Duration = Duration::from_secs(30);

/// A dead-letter queue that is not empty.
#[derive(Debug, Serialize)]
pub struct DeadLetterQueue {
    pub queue: String,
    pub side: Side,
    pub sqs_queue: String,
    pub total: u64,
    /// The first of them.
    pub messages: Vec<DeadLetter>,
}

/// Without its body.
#[derive(Debug, Serialize)]
pub struct DeadLetter {
    pub sqs_id: String,
    pub sent_at: String,
    pub exchange: String,
    pub routing_key: String,
    pub message_id: Option<String>,
    pub bytes: usize,
}

impl DeadLetter {
    fn of(received: &Received, format: Format) -> Self {
        let (message, text) =
            (format.decode(&received.envelope).map(|rebuilt| rebuilt.message).unwrap_or_default(), |bytes: &[u8]| {
                String::from_utf8_lossy(bytes).into_owned()
            });
        Self {
            sqs_id: received.id.clone(),
            sent_at: crate::utc(received.sent_at / 1000),
            exchange: text(&message.exchange),
            routing_key: text(&message.routing_key),
            message_id: message.id_as_text(),
            bytes: received.envelope.body.len(),
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Redriven {
    pub replayed: usize,
    /// Why some stay where they are.
    pub left: Vec<Finding>,
}

impl Migration {
    /// The queues' dead letters, with up to `limit` from each. They stay where they are.
    pub async fn dead_letters(&self, queues: &BTreeSet<String>, limit: usize) -> anyhow::Result<Vec<DeadLetterQueue>> {
        let applied = &self.broker.store().load().await?.applied;
        let sides = queues.iter().filter(|name| applied.layout.queues.contains_key(*name)).flat_map(|name| {
            let mirror = (applied.stage(name) == Stage::Mirror).then_some(Side::Mirror);
            [Side::Live].into_iter().chain(mirror).map(move |side| (name, side))
        });
        let look = async |(name, side): (&String, Side)| {
            let [_, sqs_queue] = applied.layout.queue_names(name, side);
            let total = self.aws.depth(&applied.account, &sqs_queue).await?.unwrap_or_default().total();
            let messages =
                self.peek(applied, &sqs_queue, applied.layout.queues[name].format, limit.min(total as usize)).await?;
            anyhow::Ok(DeadLetterQueue { queue: name.clone(), side, sqs_queue, total, messages })
        };
        self.progress.begin("Reading the dead-letter queues", 0);
        Ok(for_each(sides, &look).await?.into_iter().filter(|found| found.total > 0).collect())
    }

    async fn peek(
        &self,
        applied: &Applied,
        queue: &str,
        format: Format,
        count: usize,
    ) -> anyhow::Result<Vec<DeadLetter>> {
        let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
        while all.len() < count {
            let mut batch = self.aws.receive(&applied.account, queue, POLL, HIDE).await?;
            batch.retain(|one| seen.insert(one.id.clone()));
            if batch.is_empty() {
                break;
            }
            all.extend(batch.iter().map(|one| (one.receipt.clone(), DeadLetter::of(one, format))));
        }
        for batch in all.chunks(MAX_BATCH_ENTRIES) {
            let receipts = Vec::from_iter(batch.iter().map(|(receipt, _)| receipt.as_str()));
            self.aws.hide(&applied.account, queue, &receipts, Duration::ZERO).await?;
        }
        Ok(all.into_iter().map(|(_, letter)| letter).take(count).collect())
    }

    /// Sends each dead letter to the side that handles its queue now. The lock keeps stages as they are.
    pub async fn replay_dead_letters(
        &self,
        found: &[DeadLetterQueue],
        _: &Lock,
        stop: &CancellationToken,
    ) -> anyhow::Result<Redriven> {
        let ((topology, state), publisher) =
            (self.broker.survey().await?, Publisher::new(&self.broker.connector, "replay"));
        // One that fails again comes back with a later time, and is not replayed for ever.
        let sent_within = 0..crate::unix_millis();
        let (applied, effort) = (&state.applied, Effort::among(found.len()));
        self.progress.begin("Replaying", found.iter().map(|found| found.total as usize).sum());
        let replay = async |DeadLetterQueue { queue: name, side, sqs_queue, total, .. }: &DeadLetterQueue,
                            moved: &mut usize| {
            let (target, mut way_back) = (applied.layout.queue_name(name, *side), None);
            let to = if *side == Side::Mirror || applied.stage(name) > Stage::Mirror {
                Destination::Queue { sqs_name: &target, queue: name, format: applied.layout.queues[name].format }
            } else {
                self.require_room(applied, &topology, name, *total).await?;
                Destination::Back(
                    &publisher,
                    way_back.insert(WayBack::open(&self.broker, name).await?),
                    applied.layout.queues[name].format,
                )
            };
            let pump = Pump {
                aws: &self.aws,
                account: &applied.account,
                queue: sqs_queue,
                to: &to,
                sent_within: sent_within.clone(),
            };
            let transfers = [Transfer::new(pump)];
            let result = self.transfer(&transfers, effort, stop).await;
            let stuck = transfers[0].stuck();
            *moved = transfers[0].moved();
            result?;
            if let Destination::Back(_, way_back, _) = to {
                way_back.close().await?;
            }
            stuck.map_or(Ok(()), |(count, why)| Err(anyhow::anyhow!("{count} cannot be sent: {why}")))
        };
        let one = async |found: &DeadLetterQueue| {
            let mut moved = 0;
            let why = match replay(found, &mut moved).await {
                Err(error) => Some(one_line(&error)),
                Ok(()) if (moved as u64) < found.total => {
                    Some(format!("only {moved} of about {} could be received", found.total))
                }
                Ok(()) => None,
            };
            let remedy = "see `hopgate dlq list`, and run the command again";
            anyhow::Ok((moved, why.map(|why| Finding::new(&found.sqs_queue, why, remedy))))
        };
        let (moved, left): (Vec<usize>, Vec<_>) = for_each(found, &one).await?.into_iter().unzip();
        Ok(Redriven { replayed: moved.into_iter().sum(), left: left.into_iter().flatten().collect() })
    }
}
