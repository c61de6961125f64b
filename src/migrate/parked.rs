//! Looks at parked messages, and sends them to the queues that missed them.

use anyhow::{Context, anyhow};
use serde::Serialize;

use super::migration::Migration;
use crate::{
    bridge::WayBack,
    contract::SQS_MAX_BYTES,
    envelope::{Deadline, Identity, Parked, Room, returned},
    flow::Ack,
    format::{Rebuilt, Sending},
    mapping::{Paths, Side, Stage},
    message::{Field, Message, Property, Raw, Value},
    plan::Applied,
    problem::one_line,
    rabbitmq::{Lock, Publisher},
    request::{Entry, Target},
};

/// How long to wait for a message that was counted. Another command may have taken it.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

/// A parked message, without its body.
#[derive(Debug, Serialize)]
pub struct ParkedEntry {
    pub reason: String,
    pub source: String,
    pub to: Vec<String>,
    pub exchange: String,
    pub routing_key: String,
    pub message_id: Option<String>,
    pub bytes: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    pub replayed: usize,
    /// The messages that stay parked, each with why.
    pub left: Vec<ParkedEntry>,
}

/// A parked message, and its original if that can be decoded.
struct Item {
    parked: Parked,
    message: anyhow::Result<Message>,
    /// When it was parked, in milliseconds since 1970, if that is known.
    parked_at: Option<u64>,
}

impl Item {
    fn entry(&self) -> ParkedEntry {
        let Parked { reason, source, to, original } = self.parked.clone();
        let (blank, text) = (Message::default(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
        let message = self.message.as_ref().unwrap_or(&blank);
        ParkedEntry {
            reason,
            source,
            to,
            exchange: text(&message.exchange),
            routing_key: text(&message.routing_key),
            message_id: message.id_as_text(),
            bytes: original.body.len(),
        }
    }
}

impl Migration {
    fn item(&self, raw: Raw, applied: &Applied, paths: &Paths) -> Item {
        let outer = raw.decode();
        let wrapped = outer
            .as_ref()
            .ok()
            .filter(|outer| outer.header("x-death").is_none())
            .and_then(|outer| Parked::unwrap(outer).ok());
        if let Some(parked) = wrapped {
            let message = parked.original.decode().context("it cannot be decoded").map(|mut message| {
                message.take_delivery_count();
                returned::unwrap(&mut message);
                message
            });
            let parked_at = match outer.as_ref().ok().and_then(|outer| outer.property(Property::Timestamp)) {
                Some(Field::Number(seconds)) => Some(seconds.saturating_add(1).saturating_mul(1000)),
                _ => None,
            };
            return Item { parked, message, parked_at };
        }
        // The broker dead-lettered it here, from a live tap or a taken queue.
        let mut parked =
            Parked { reason: "RabbitMQ dead-lettered it".into(), source: String::new(), to: Vec::new(), original: raw };
        let message = outer.context("it cannot be decoded").map(|mut message| {
            let death = |name: &str| {
                let Some(Value::Array(deaths)) = message.header("x-death") else { return None };
                let Value::Table(latest) = deaths.first()? else { return None };
                let (_, Value::Text(text)) = latest.iter().find(|(key, _)| key == name.as_bytes())? else {
                    return None;
                };
                Some(String::from_utf8_lossy(text).into_owned())
            };
            let [reason, queue, exchange] = ["reason", "queue", "exchange"].map(|name| death(name).unwrap_or_default());
            (parked.reason, parked.source, message.exchange) =
                (format!("{}: {reason}", parked.reason), queue, exchange.into());
            message.take_delivery_count();
            parked.to = self.missed_by(&parked.source, &message, applied, paths);
            message
        });
        Item { parked, message, parked_at: None }
    }

    /// The queues that a message in this queue or tap was meant for.
    fn missed_by(&self, source: &str, message: &Message, applied: &Applied, paths: &Paths) -> Vec<String> {
        let layout = paths.layout;
        if layout.queues.contains_key(source) {
            return vec![source.into()];
        }
        let tapped = |exchange: &&String| {
            source.rsplit_once('.').is_some_and(|(stem, _)| stem == self.broker.names.about("live", exchange))
        };
        let Some(exchange) = layout.exchanges.keys().find(tapped) else {
            return Vec::new();
        };
        let id: Option<u32> = source.rsplit('.').next().and_then(|id| id.parse().ok());
        let was_served = |queue: &str| {
            applied.stage(queue) == Stage::Sqs
                || applied.record(queue).tapped_until.zip(id).is_some_and(|(last, id)| id <= last)
        };
        let hops = paths.route(exchange, message).unwrap_or_default().into_iter();
        let mut queues: Vec<_> = hops
            .filter(|hop| hop.to_queue && hop.exchange == *exchange && was_served(&hop.to))
            .map(|hop| hop.to)
            .collect();
        queues.dedup();
        queues
    }

    /// The count of parked messages, and the first of them. They stay parked.
    pub async fn parked(&self, limit: usize) -> anyhow::Result<(u64, Vec<ParkedEntry>)> {
        let (queue, state) = (self.broker.names.parked(), self.broker.store().load().await?);
        let Some(counts) = self.broker.admin.counts(&queue).await? else {
            return Ok((0, Vec::new()));
        };
        let (inlet, paths, mut entries) =
            (self.broker.admin.inlet().await?, Paths::new(&state.applied.layout), Vec::new());
        // With a consumer, and not by fetching, so that `finish` can see that messages are held.
        let wanted = u16::try_from(limit.min(counts.ready as usize)).unwrap_or(u16::MAX);
        if wanted > 0 {
            inlet.consume(&queue, wanted, false).await?;
        }
        while entries.len() < wanted.into() {
            let Ok(Some(delivery)) = tokio::time::timeout(PATIENCE, inlet.next()).await else { break };
            entries.push(self.item(delivery.raw, &state.applied, &paths).entry());
        }
        inlet.close().await;
        Ok((counts.ready, entries))
    }

    /// Tries each parked message once. `fallback` gets those whose queues are unknown. The lock keeps
    /// stages as they are, and other commands away from the parking queue and from the way back.
    pub async fn replay(&self, fallback: Option<&str>, _: &Lock) -> anyhow::Result<Replayed> {
        let (queue, state) = (self.broker.names.parked(), self.broker.store().load().await?);
        let count = self.broker.admin.counts(&queue).await?.unwrap_or_default().ready;
        let (inlet, paths) = (self.broker.admin.inlet().await?, Paths::new(&state.applied.layout));
        let (publisher, mut result) = (Publisher::new(&self.broker.connector, "replay"), Replayed::default());
        self.progress.begin("Replaying", count as usize);
        for _ in 0..count {
            let Some(delivery) = inlet.get(&queue).await? else { break };
            let mut item = self.item(delivery.raw, &state.applied, &paths);
            let to = if item.parked.to.is_empty() {
                Vec::from_iter(fallback.map(Into::into))
            } else {
                std::mem::take(&mut item.parked.to)
            };
            if to.is_empty() {
                item.parked.reason += "; name its queue with --to";
            }
            for name in &to {
                let sent = match &item.message {
                    Ok(message) => {
                        let deadline = Deadline::of(message, || item.parked_at.unwrap_or_else(crate::unix_millis));
                        self.resend(&state.applied, &publisher, name, Rebuilt { message: message.clone(), deadline })
                            .await
                    }
                    Err(error) => Err(anyhow!("{error:#}")),
                };
                if let Err(error) = sent {
                    item.parked.reason = one_line(&error);
                    item.parked.to.push(name.clone());
                }
            }
            let (served_any, served_all) =
                (item.parked.to.len() < to.len(), !to.is_empty() && item.parked.to.is_empty());
            if served_any && !served_all {
                publisher.publish(&queue, item.parked.clone().wrap(), true).await?;
            }
            if served_any {
                inlet.ack(Ack { tag: delivery.tag, multiple: false }).await?;
            }
            if served_all {
                result.replayed += 1
            } else {
                result.left.push(item.entry())
            }
            self.progress.step();
        }
        inlet.close().await;
        Ok(result)
    }

    /// Straight to the side that handles the queue now, so that no other queue gets it again.
    async fn resend(
        &self,
        applied: &Applied,
        publisher: &Publisher,
        name: &str,
        rebuilt: Rebuilt,
    ) -> anyhow::Result<()> {
        let layout = &applied.layout;
        let queue = layout.queues.get(name).with_context(|| format!("the applied mapping has no queue {name:?}"))?;
        if queue.stage <= Stage::Mirror {
            let way_back = WayBack::open(&self.broker, name).await?;
            let (exchange, message) = way_back.address(rebuilt, queue.format).await?;
            publisher.publish(exchange, message, true).await?;
            return way_back.close().await;
        }
        let room = Room { max_bytes: SQS_MAX_BYTES, bucket: self.mapping.aws.bucket.as_deref() };
        let (label, message, deadline) = (layout.label(name, Side::Live), &rebuilt.message, rebuilt.deadline);
        let sending =
            Sending { to: &[&label], queue: name, is_filtered: false, pins: &queue.pin_headers, deadline, room };
        let (envelope, upload) = queue.format.encode(message, &sending).map_err(anyhow::Error::msg)?;
        if let Some((claim, body)) = upload {
            self.aws.put(&claim, body).await?;
        }
        let fifo = layout.order(queue).map(|order| (order.group(message), Identity::unique().delivery_id(())));
        let sent = self
            .aws
            .send(&applied.account, &Target::Queue(layout.queue_name(name, Side::Live)), &[&Entry { envelope, fifo }])
            .await?;
        Ok(sent.into_iter().collect::<Result<(), _>>()?)
    }
}
