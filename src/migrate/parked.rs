//! Reads parked messages, and finds the queues that missed them.

use anyhow::Context;
use serde::Serialize;

use super::migration::Migration;
use crate::{
    envelope::{Parked, returned},
    mapping::{Paths, Stage},
    message::{Field, Message, Property, Raw, Value},
    plan::Applied,
};

/// How long to wait for a message that was counted. Another command may have taken it.
pub(super) const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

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

/// A parked message, and its original if that can be decoded.
pub(super) struct Item {
    pub parked: Parked,
    pub message: anyhow::Result<Message>,
    /// When it was parked, in milliseconds since 1970, if that is known.
    pub parked_at: Option<u64>,
}

impl Item {
    pub fn entry(&self) -> ParkedEntry {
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
    pub(super) fn item(&self, raw: Raw, applied: &Applied, paths: &Paths) -> Item {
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
        let queue = self.broker.names.parked();
        let count = self.broker.admin.counts(&queue).await?.unwrap_or_default().ready;
        let wanted = u16::try_from(limit.min(count as usize)).unwrap_or(u16::MAX);
        if wanted == 0 {
            return Ok((count, Vec::new()));
        }
        let (state, inlet) = (self.broker.store().load().await?, self.broker.admin.inlet().await?);
        let (paths, mut entries) = (Paths::new(&state.applied.layout), Vec::new());
        // With a consumer, and not by fetching, so that `finish` can see that messages are held.
        inlet.consume(&queue, wanted, false).await?;
        while entries.len() < wanted.into() {
            let Ok(Some(delivery)) = tokio::time::timeout(PATIENCE, inlet.next()).await else { break };
            entries.push(self.item(delivery.raw, &state.applied, &paths).entry());
        }
        inlet.close().await;
        Ok((count, entries))
    }
}
