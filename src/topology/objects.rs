//! Exchanges, queues, bindings and consumers, in the broker's own JSON.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value as Json};

use crate::{
    mapping::ExchangeKind,
    routing::{HeaderRule, Match, Rule, Scalar},
};

pub type Arguments = Map<String, Json>;

/// Old brokers write an empty table as `[]`, and hand-written exports leave things `null`.
pub(super) fn lenient<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    match Json::deserialize(deserializer)? {
        Json::Null => Ok(T::default()),
        Json::Array(items) if items.is_empty() => Ok(T::default()),
        Json::String(text) if text == "true" || text == "false" => {
            T::deserialize(Json::from(text.as_str())).or_else(|_| T::deserialize(Json::Bool(text == "true")))
        }
        other => T::deserialize(other),
    }
    .map_err(serde::de::Error::custom)
}

fn yes() -> bool {
    true
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExchangeInfo {
    pub name: String,
    #[serde(skip_serializing)]
    pub vhost: Option<String>,
    #[serde(rename = "type", default, deserialize_with = "lenient")]
    pub kind: String,
    #[serde(default = "yes", deserialize_with = "lenient")]
    pub durable: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub auto_delete: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub internal: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Arguments,
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub message_stats: ExchangeStats,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ExchangeStats {
    /// What clients published to it. That leaves out dead letters, and what other exchanges routed here.
    pub publish_in: u64,
    pub publish_in_details: Rate,
}

/// Only what a declaration sets is ever stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueInfo {
    pub name: String,
    #[serde(skip_serializing)]
    pub vhost: Option<String>,
    #[serde(rename = "type", skip_serializing)]
    pub kind: Option<String>,
    #[serde(default = "yes", deserialize_with = "lenient")]
    pub durable: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub auto_delete: bool,
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub exclusive: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Arguments,
    // The rest is absent from exports, and until the broker has first reported on the queue.
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub policy: Option<String>,
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub operator_policy: Option<String>,
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub effective_policy_definition: Option<Arguments>,
    /// A number, or `unlimited`. Reported for quorum queues from RabbitMQ 4.0.
    #[serde(skip_serializing)]
    pub delivery_limit: Option<Json>,
    /// The nodes that a quorum queue or a stream is on.
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub members: Vec<String>,
    #[serde(skip_serializing)]
    pub consumers: Option<u64>,
    #[serde(skip_serializing)]
    pub messages: Option<u64>,
    #[serde(skip_serializing)]
    pub messages_ready: Option<u64>,
    #[serde(skip_serializing)]
    pub messages_unacknowledged: Option<u64>,
    #[serde(skip_serializing)]
    pub message_bytes: Option<u64>,
    #[serde(skip_serializing)]
    pub consumer_utilisation: Option<Json>,
    #[serde(default, deserialize_with = "lenient", skip_serializing)]
    pub message_stats: Stats,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub publish: u64,
    pub publish_details: Rate,
    pub deliver_get: u64,
    pub deliver_get_details: Rate,
    /// The part of `deliver_get` that was fetched and not yet acked, as by a look in the management UI.
    pub get: u64,
    pub get_details: Rate,
    pub get_no_ack_details: Rate,
    pub get_empty_details: Rate,
    pub ack: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Rate {
    pub rate: f64,
}

impl QueueInfo {
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(String::as_str)
    }

    /// `classic`, `quorum` or `stream`.
    pub fn kind(&self) -> &str {
        let argument = self.arguments.get("x-queue-type").and_then(Json::as_str);
        self.kind.as_deref().or(argument).unwrap_or("classic")
    }

    /// Whether it is gone when its consumer is, so that a mapping cannot name it.
    pub fn is_temporary(&self) -> bool {
        self.exclusive || self.name.starts_with("amq.gen-")
    }

    pub fn depth(&self) -> Option<u64> {
        Some(self.messages_ready? + self.messages_unacknowledged?)
    }

    /// The mean size of the bodies that it holds.
    pub fn mean_size(&self) -> Option<u64> {
        self.message_bytes?.checked_div(self.depth()?)
    }

    /// Whether a consumer polls it with `basic.get`. Such a consumer is in no list.
    pub fn is_polled(&self) -> bool {
        let Stats { get_details, get_no_ack_details, get_empty_details, .. } = self.message_stats;
        [get_details, get_no_ack_details, get_empty_details].iter().any(|calls| calls.rate > 0.0)
    }

    /// The queue without the broker's figures.
    pub fn as_declared(&self) -> Self {
        let Self { name, durable, auto_delete, arguments, .. } = self.clone();
        Self { name, durable, auto_delete, arguments, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BindingInfo {
    pub source: String,
    #[serde(skip_serializing)]
    pub vhost: Option<String>,
    pub destination: String,
    #[serde(default, deserialize_with = "lenient")]
    pub destination_type: String,
    #[serde(default, deserialize_with = "lenient")]
    pub routing_key: String,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Arguments,
    /// How the management API names this binding among those of the same two ends.
    #[serde(default, skip_serializing)]
    pub properties_key: String,
}

impl BindingInfo {
    pub fn to_exchange(&self) -> bool {
        self.destination_type == "exchange"
    }

    pub fn rule(&self, kind: &ExchangeKind) -> Result<Rule, String> {
        rule(kind, &self.routing_key, &self.arguments)
    }
}

/// What a binding means on an exchange of this type, or why a mapping cannot say it.
pub fn rule(kind: &ExchangeKind, key: &str, arguments: &Arguments) -> Result<Rule, String> {
    let key = key.to_owned();
    Ok(match kind {
        ExchangeKind::Fanout => Rule::Fanout,
        ExchangeKind::Direct => Rule::Direct(key),
        ExchangeKind::Topic => Rule::Topic(key),
        ExchangeKind::Plugin(_) => Rule::Plugin(key),
        ExchangeKind::Headers => {
            let mode = arguments.get("x-match").map_or(Ok(Match::All), Match::deserialize);
            let mode = mode.map_err(|_| "its x-match is not one that RabbitMQ knows")?;
            let compared = arguments.iter().filter(|(name, _)| mode.compares(name));
            let values = compared.map(|(name, value)| match value {
                // The management API's spelling of a void value.
                Json::String(text) if text == "undefined" => Ok((name.clone(), Scalar::Present)),
                _ => Scalar::try_from(value.clone()).map(|value| (name.clone(), value)),
            });
            let values = values.collect::<Result<_, _>>().map_err(|_| "it compares a header with a list or a table")?;
            Rule::Headers(HeaderRule::new(mode, values))
        }
    })
}

#[derive(Clone, Debug, Deserialize)]
pub struct ConsumerInfo {
    pub consumer_tag: String,
    #[serde(default)]
    pub exclusive: bool,
    pub queue: Named,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Named {
    pub name: String,
}

/// Whether hopgate made the queue, exchange or consumer of this name.
pub fn is_ours(name: &str) -> bool {
    name.starts_with("hopgate.")
}
