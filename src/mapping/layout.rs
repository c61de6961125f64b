//! Exchanges, queues and bindings. The applied state stores these same types, so a key that is
//! added here needs a default.

use std::{collections::BTreeMap, fmt, str::FromStr, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::thresholds::Thresholds;
use crate::{
    contract::SNS_MAX_BYTES,
    envelope::OrderBy,
    flow::duration,
    format::Format,
    routing::{HeaderRule, Match, Rule, Scalar},
};

/// AWS tags, by key.
pub type Tags = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub prefix: String,
    /// For every topic and queue.
    #[serde(default, skip_serializing_if = "Tags::is_empty")]
    pub tags: Tags,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kms_key: Option<String>,
    pub exchanges: BTreeMap<String, Exchange>,
    pub queues: BTreeMap<String, Queue>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    #[serde(rename = "type")]
    pub kind: ExchangeKind,
    /// Stands for the RabbitMQ name in AWS names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Makes the topic and its queues FIFO, by this key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_by: Option<OrderBy>,
    /// Feed the -inbound topic into this exchange.
    #[serde(default)]
    pub inbound: bool,
    /// Where its producers publish.
    #[serde(default)]
    pub producers: Producers,
    /// The exchanges that feed this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bindings: Vec<Binding>,
    /// Its alternate exchange.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alternate: Option<String>,
    /// The largest message that its topic takes.
    #[serde(default = "Exchange::default_size", with = "super::size")]
    #[schemars(with = "String")]
    pub max_message_size: u64,
}

impl Exchange {
    pub fn new(kind: ExchangeKind) -> Self {
        Self {
            kind,
            name: None,
            order_by: None,
            inbound: false,
            producers: Producers::default(),
            bindings: Vec::new(),
            alternate: None,
            max_message_size: Self::default_size(),
        }
    }

    pub fn default_size() -> u64 {
        SNS_MAX_BYTES as u64
    }

    pub fn order(&self) -> Option<&OrderBy> {
        self.order_by.as_ref().filter(|order| **order != OrderBy::None)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Queue {
    /// How far it has moved: a share is 1% to 100%.
    pub stage: Stage,
    /// Stands for the RabbitMQ name in AWS names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What its SQS consumer expects.
    #[serde(skip_serializing_if = "Format::is_raw")]
    pub format: Format,
    /// Who owns it. Commands select by this with --team, and it becomes a tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<String>,
    /// For its SQS queues, on top of aws.tags.
    #[serde(skip_serializing_if = "Tags::is_empty")]
    pub tags: Tags,
    /// The bindings, as the broker has them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bindings: Vec<Binding>,
    /// Makes it FIFO, by this key; none opts out of its exchange's order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_by: Option<OrderBy>,
    /// Headers that always get an attribute of their own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pin_headers: Vec<String>,
    /// Vouches that a queue with a TTL, a dead-letter exchange and no consumer is not a wait queue.
    pub consumed: bool,
    /// Receives before a message goes to the dead-letter queue.
    pub max_receives: u32,
    /// How long a received message is hidden.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub visibility_timeout: Duration,
    /// How long SQS keeps a message.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub retention: Duration,
    /// How long a batch of its messages may wait to fill. Default: gateway.linger.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub linger: Option<Linger>,
    /// What its SQS consumer must do to count as healthy.
    #[serde(skip_serializing_if = "Thresholds::is_default")]
    pub health: Thresholds,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Linger(
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub Duration,
);

impl Queue {
    /// Well within the time that a gateway has to stop.
    pub const MAX_LINGER: Duration = Duration::from_secs(5);
    pub const MAX_RETENTION: Duration = Duration::from_secs(14 * 24 * 3600);
    pub const MAX_VISIBILITY: Duration = Duration::from_secs(12 * 3600);
    pub const MIN_RETENTION: Duration = Duration::from_secs(60);
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            stage: Stage::RabbitMq,
            name: None,
            bindings: Vec::new(),
            order_by: None,
            pin_headers: Vec::new(),
            consumed: false,
            max_receives: 10,
            visibility_timeout: Duration::from_secs(30),
            retention: Self::MAX_RETENTION,
            format: Format::default(),
            team: None,
            linger: None,
            tags: Tags::new(),
            health: Thresholds::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    /// Its source.
    pub exchange: String,
    /// The routing key or pattern. Quote one that starts with # or *.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// For a headers exchange.
    #[serde(rename = "match", skip_serializing_if = "Option::is_none")]
    pub mode: Option<Match>,
    /// For a headers exchange. null matches any value.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>")]
    pub headers: Option<BTreeMap<String, Scalar>>,
}

impl Binding {
    pub fn new(exchange: &str, rule: &Rule) -> Self {
        let (key, mode, headers) = match rule {
            Rule::Fanout => (None, None, None),
            Rule::Headers(rule) => (None, Some(rule.mode), Some(rule.headers.clone())),
            _ => (Some(rule.key().into()), None, None),
        };
        Self { exchange: exchange.into(), key, mode, headers }
    }

    /// What the binding means on an exchange of this type.
    pub fn rule(&self, kind: &ExchangeKind) -> Rule {
        let key = || self.key.clone().unwrap_or_default();
        match kind {
            ExchangeKind::Fanout => Rule::Fanout,
            ExchangeKind::Direct => Rule::Direct(key()),
            ExchangeKind::Topic => Rule::Topic(key()),
            ExchangeKind::Headers => {
                Rule::Headers(HeaderRule::new(self.mode.unwrap_or_default(), self.headers.clone().unwrap_or_default()))
            }
            ExchangeKind::Plugin(_) => Rule::Plugin(key()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(extend("examples" = ["direct", "topic", "fanout", "headers"]))]
pub enum ExchangeKind {
    Direct,
    Topic,
    Fanout,
    Headers,
    Plugin(String),
}

impl FromStr for ExchangeKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "direct" => Ok(Self::Direct),
            "topic" => Ok(Self::Topic),
            "fanout" => Ok(Self::Fanout),
            "headers" => Ok(Self::Headers),
            plugin if plugin.starts_with("x-") => Ok(Self::Plugin(text.into())),
            _ => Err(format!(
                "{text:?} is not an exchange type\nwrite direct, topic, fanout, headers, or a plugin's x-… type"
            )),
        }
    }
}

impl fmt::Display for ExchangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "direct",
            Self::Topic => "topic",
            Self::Fanout => "fanout",
            Self::Headers => "headers",
            Self::Plugin(name) => name,
        })
    }
}

crate::as_text!(ExchangeKind);

/// Where an exchange's producers publish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Producers {
    #[default]
    RabbitMq,
    Native,
}

/// How far a queue has moved. Later stages compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(extend("examples" = ["rabbitmq", "mirror", "5%", "25%", "100%", "sqs"]))]
pub enum Stage {
    RabbitMq,
    Mirror,
    /// From 1 to 100 per cent.
    Share(u8),
    Sqs,
}

impl Stage {
    pub const FULL: Self = Self::Share(100);
}

impl FromStr for Stage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percent = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        match (text.to_lowercase().as_str(), percent) {
            ("rabbitmq", _) => Ok(Self::RabbitMq),
            ("mirror", _) => Ok(Self::Mirror),
            ("sqs", _) => Ok(Self::Sqs),
            (_, Some(percent @ 1..=100)) => Ok(Self::Share(percent)),
            _ => Err(format!("{text:?} is not a stage\nwrite rabbitmq, mirror, a whole share from 1% to 100%, or sqs")),
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RabbitMq => f.write_str("rabbitmq"),
            Self::Mirror => f.write_str("mirror"),
            Self::Share(percent) => write!(f, "{percent}%"),
            Self::Sqs => f.write_str("sqs"),
        }
    }
}

crate::as_text!(Stage);

impl Layout {
    /// Bindings as rules by exchange, each once and in the order written.
    pub fn rules<'a>(&self, bindings: &'a [Binding]) -> BTreeMap<&'a str, Vec<Rule>> {
        let mut seen = std::collections::HashSet::new();
        let mut rules: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for binding in bindings {
            let rule = binding.rule(&self.exchanges[&binding.exchange].kind);
            if seen.insert((&binding.exchange, rule.clone())) {
                rules.entry(binding.exchange.as_str()).or_default().push(rule);
            }
        }
        rules
    }

    /// The key that orders a queue: its own, or else that of its exchanges.
    pub fn order<'a>(&'a self, queue: &'a Queue) -> Option<&'a OrderBy> {
        match &queue.order_by {
            Some(OrderBy::None) => None,
            Some(own) => Some(own),
            None => queue.bindings.iter().find_map(|binding| self.exchanges[&binding.exchange].order()),
        }
    }

    /// Whether the queue is FIFO in a way that no one topic can feed.
    pub fn orders_alone(&self, queue: &Queue) -> bool {
        let differs = |binding: &Binding| {
            binding.exchange != queue.bindings[0].exchange
                || self.exchanges[&binding.exchange].order() != self.order(queue)
        };
        self.order(queue).is_some() && queue.bindings.iter().any(differs)
    }
}
