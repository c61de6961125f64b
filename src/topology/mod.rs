//! One virtual host of a broker, as a definitions export or the management API describes it.

mod export;
mod policy;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value as Json};

use crate::{
    mapping::Kind,
    routing::{HeaderRule, Match, Numbers, Rule, Scalar},
};

pub use export::{Definitions, MAX_EXPORT_BYTES};
pub use policy::{Policy, Settings, shell_quote};

pub type Arguments = Map<String, Json>;

/// Old brokers write an empty table as `[]`, and hand-written exports leave things `null`.
fn lenient<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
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

#[derive(Clone, Debug, Deserialize)]
pub struct ExchangeInfo {
    pub name: String,
    pub vhost: Option<String>,
    #[serde(rename = "type", default, deserialize_with = "lenient")]
    pub kind: String,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Arguments,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct QueueInfo {
    pub name: String,
    pub vhost: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    #[serde(default, deserialize_with = "lenient")]
    pub auto_delete: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub exclusive: bool,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Arguments,
    // The figures are absent from exports, and until the broker has first reported on the queue.
    pub consumers: Option<u64>,
    pub messages_ready: Option<u64>,
    pub messages_unacknowledged: Option<u64>,
    pub message_bytes: Option<u64>,
    pub consumer_utilisation: Option<Json>,
    #[serde(default, deserialize_with = "lenient")]
    pub message_stats: Stats,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub publish: u64,
    pub publish_details: Rate,
    pub deliver_get: u64,
    pub deliver_get_details: Rate,
    pub ack: u64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rate {
    pub rate: f64,
}

impl QueueInfo {
    /// `classic`, `quorum` or `stream`.
    pub fn kind(&self) -> &str {
        let argument = self.arguments.get("x-queue-type").and_then(Json::as_str);
        self.kind.as_deref().or(argument).unwrap_or("classic")
    }

    pub fn depth(&self) -> Option<u64> {
        Some(self.messages_ready? + self.messages_unacknowledged?)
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

    pub fn rule(&self, kind: &Kind) -> Result<Rule, String> {
        rule(kind, &self.routing_key, &self.arguments)
    }
}

/// What a binding means on an exchange of this type, or why a mapping cannot say it.
pub fn rule(kind: &Kind, key: &str, arguments: &Arguments) -> Result<Rule, String> {
    let key = key.to_owned();
    Ok(match kind {
        Kind::Fanout => Rule::Fanout,
        Kind::Direct => Rule::Direct(key),
        Kind::Topic => Rule::Topic(key),
        Kind::Plugin(_) => Rule::Plugin(key),
        Kind::Headers => {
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

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub vhost: String,
    /// Major and minor, where known.
    pub version: Option<(u32, u32)>,
    pub exchanges: BTreeMap<String, ExchangeInfo>,
    pub queues: BTreeMap<String, QueueInfo>,
    /// By destination. The default exchange's implicit bindings are left out.
    pub queue_bindings: BTreeMap<String, Vec<BindingInfo>>,
    pub exchange_bindings: BTreeMap<String, Vec<BindingInfo>>,
    policies: policy::Policies,
    operator_policies: policy::Policies,
    /// By queue, how many consumers are listed, hopgate's included.
    pub listed_consumers: HashMap<String, u64>,
    /// By queue, the consumers that are not hopgate's. `None` for an export.
    pub old_consumers: Option<HashMap<String, Vec<ConsumerInfo>>>,
}

impl Topology {
    /// The type of an exchange, be it declared or built in.
    pub fn kind(&self, exchange: &str) -> Option<Kind> {
        let built_in = match exchange {
            "amq.direct" => Some(Kind::Direct),
            "amq.fanout" => Some(Kind::Fanout),
            "amq.headers" | "amq.match" => Some(Kind::Headers),
            "amq.topic" | "amq.rabbitmq.trace" | "amq.rabbitmq.log" | "amq.rabbitmq.event" => Some(Kind::Topic),
            _ => None,
        };
        let declared = self.exchanges.get(exchange).map(|info| match info.kind.as_str() {
            "" => Kind::Direct,
            kind => kind.parse().unwrap_or_else(|_| Kind::Plugin(format!("x-{kind}"))),
        });
        declared.or(built_in)
    }

    pub fn bindings_of(&self, queue: &str) -> &[BindingInfo] {
        self.queue_bindings.get(queue).map_or(&[], Vec::as_slice)
    }

    pub fn feeders_of(&self, exchange: &str) -> &[BindingInfo] {
        self.exchange_bindings.get(exchange).map_or(&[], Vec::as_slice)
    }

    pub fn rule(&self, binding: &BindingInfo) -> Result<Rule, String> {
        binding.rule(
            &self.kind(&binding.source).ok_or_else(|| format!("the exchange {:?} is not declared", binding.source))?,
        )
    }

    pub fn rules_between(&self, exchange: &str, queue: &str) -> HashSet<Rule> {
        self.bindings_of(queue)
            .iter()
            .filter(|binding| binding.source == exchange)
            .flat_map(|binding| self.rule(binding))
            .collect()
    }

    pub fn old_consumers_of(&self, queue: &str) -> &[ConsumerInfo] {
        self.old_consumers.as_ref().and_then(|all| all.get(queue)).map_or(&[], Vec::as_slice)
    }

    pub fn numbers(&self) -> Numbers {
        if self.version.is_some_and(|version| version < (3, 13)) { Numbers::Loose } else { Numbers::Strict }
    }

    /// Whether a message with a TTL waits here to be dead-lettered, with nobody meant to consume it.
    pub fn looks_like_wait_queue(&self, queue: &QueueInfo) -> bool {
        let settings = self.settings(queue);
        settings.number("message-ttl").is_some()
            && settings.text("dead-letter-exchange").is_some()
            && self.old_consumers_of(&queue.name).is_empty()
    }

    /// Whether what the queue dead-letters can reach another queue.
    pub fn keeps_dead_letters(&self, queue: &QueueInfo) -> bool {
        let settings = self.settings(queue);
        let key = settings.text("dead-letter-routing-key");
        match settings.text("dead-letter-exchange") {
            None => false,
            Some("") => key.is_some_and(|key| self.queues.contains_key(key)),
            Some(exchange) => self
                .queue_bindings
                .values()
                .chain(self.exchange_bindings.values())
                .flatten()
                .any(|binding| binding.source == exchange),
        }
    }
}
