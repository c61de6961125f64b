//! AWS names for RabbitMQ names.

use super::Layout;
use crate::{
    attribute,
    contract::{MAX_QUEUE_NAME, MAX_TOPIC_NAME, is_name_char},
};

/// Which of a queue's two SQS queues is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Live,
    Mirror,
}

impl Side {
    fn suffix(self) -> &'static str {
        match self {
            Self::Live => "",
            Self::Mirror => "-mirror",
        }
    }
}

/// The text, or if it is longer than `limit` bytes, its start and a hash of the whole.
pub fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.into();
    }
    let hash = crate::hex_digest(text);
    format!("{}-{}", &text[..text.floor_char_boundary(limit - 9)], &hash[..8])
}

/// The text with `-` for each character that AWS does not allow in a name.
pub fn legalise(text: &str) -> String {
    text.chars().map(|c| if is_name_char(c) { c } else { '-' }).collect()
}

fn aws_name(prefix: &str, name: &str, suffix: &str, fifo: bool, limit: usize) -> String {
    let legal = prefix.to_owned() + &legalise(name);
    let suffix = format!("{suffix}{}", if fifo { ".fifo" } else { "" });
    shorten(&legal, limit - suffix.len()) + &suffix
}

impl Layout {
    fn exchange_name(&self, exchange: &str, suffix: &str, limit: usize) -> String {
        let spec = &self.exchanges[exchange];
        aws_name(&self.prefix, spec.name.as_deref().unwrap_or(exchange), suffix, spec.order().is_some(), limit)
    }

    pub fn topic_name(&self, exchange: &str) -> String {
        self.exchange_name(exchange, "", MAX_TOPIC_NAME)
    }

    /// The topic, the queue and the dead-letter queue that carry early producers' messages.
    pub fn inbound_names(&self, exchange: &str) -> [String; 3] {
        [("-inbound", MAX_TOPIC_NAME), ("-inbound", MAX_QUEUE_NAME), ("-inbound-dlq", MAX_QUEUE_NAME)]
            .map(|(suffix, limit)| self.exchange_name(exchange, suffix, limit))
    }

    /// The SQS queue and its dead-letter queue.
    pub fn queue_names(&self, queue: &str, side: Side) -> [String; 2] {
        let spec = &self.queues[queue];
        // Copies come through a topic, so they are unordered where no topic can order them.
        let fifo = self.order(spec).is_some() && (side == Side::Live || !self.orders_alone(spec));
        let name = spec.name.as_deref().unwrap_or(queue);
        ["", "-dlq"].map(|end| aws_name(&self.prefix, name, &format!("{}{end}", side.suffix()), fifo, MAX_QUEUE_NAME))
    }

    pub fn queue_name(&self, queue: &str, side: Side) -> String {
        let [name, _] = self.queue_names(queue, side);
        name
    }

    /// The names that an exchange uses, each with where it must be unique.
    pub fn exchange_claims(&self, exchange: &str) -> Vec<(&'static str, String)> {
        let inbound = ["SNS", "SQS", "SQS"].into_iter().zip(self.inbound_names(exchange));
        inbound.filter(|_| self.exchanges[exchange].inbound).chain([("SNS", self.topic_name(exchange))]).collect()
    }

    /// The names that a queue uses at any stage, each with where it must be unique.
    pub fn queue_claims(&self, queue: &str) -> Vec<(&'static str, String)> {
        let claims = |side| {
            let [name, dead_letters] = self.queue_names(queue, side);
            [("SQS", name), ("SQS", dead_letters), (attribute::TO, self.label(queue, side))]
        };
        [Side::Live, Side::Mirror].into_iter().flat_map(claims).collect()
    }

    /// How `hopgate_to` names the queue.
    pub fn label(&self, queue: &str, side: Side) -> String {
        aws_name("", self.queues[queue].name.as_deref().unwrap_or(queue), side.suffix(), false, MAX_QUEUE_NAME)
    }
}
