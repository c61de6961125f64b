//! The parts of a mapping that belong to one process: connections and tuning.

use std::{fmt, num::NonZero, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use lapin::uri::{AMQPScheme, AMQPUri};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use url::Url;

use super::{Tags, size};
use crate::{
    contract::FILTER_DELAY,
    envelope::Key,
    flow::{BreakerSettings, RetrySettings, duration},
};

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RabbitMq {
    /// The nodes of one cluster.
    #[serde(rename = "url", deserialize_with = "nodes")]
    #[schemars(with = "Vec<String>")]
    pub nodes: Vec<AMQPUri>,
    /// The virtual host that this mapping is for. A URL for another one is refused.
    #[serde(rename = "vhost", default)]
    pub recorded_vhost: Option<String>,
    /// The management API. Default: port 15672 of each node, or 443 on Amazon MQ and CloudAMQP.
    #[serde(rename = "management_url", default, deserialize_with = "management_urls")]
    #[schemars(with = "Vec<String>")]
    management: Vec<Url>,
    /// For connecting to a node.
    #[serde(default = "RabbitMq::default_timeout", with = "duration")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// PEM files, for AMQP and the management API.
    #[serde(default)]
    pub tls: Tls,
}

/// PEM files, for AMQP and the management API alike.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// A private authority.
    pub ca_file: Option<PathBuf>,
    /// The client certificate.
    pub cert_file: Option<PathBuf>,
    /// Its key, in PKCS#8.
    pub key_file: Option<PathBuf>,
}

/// Leaves out the URLs, which hold passwords.
impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq").field("vhost", &self.vhost()).finish_non_exhaustive()
    }
}

impl RabbitMq {
    fn default_timeout() -> Duration {
        Duration::from_secs(10)
    }

    pub fn vhost(&self) -> &str {
        &self.nodes[0].vhost
    }

    /// As given, or else the usual port of each node.
    pub fn management_urls(&self) -> Vec<Url> {
        let usual = |node: &AMQPUri| {
            let host = &node.authority.host;
            let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.clone() };
            Url::parse(&match node.scheme {
                _ if is_managed(&host) => format!("https://{host}"),
                AMQPScheme::AMQP => format!("http://{host}:15672"),
                AMQPScheme::AMQPS => format!("https://{host}:15671"),
            })
        };
        if self.management.is_empty() { self.nodes.iter().flat_map(usual).collect() } else { self.management.clone() }
    }
}

/// Whether the host is one of Amazon MQ's or CloudAMQP's.
fn is_managed(host: &str) -> bool {
    let host = host.to_lowercase();
    let is_amazons = [".amazonaws.com", ".amazonaws.com.cn", ".on.aws"].iter().any(|domain| host.ends_with(domain));
    is_amazons && host.contains(".mq.") || host.ends_with(".cloudamqp.com")
}

/// The URL, unless an unescaped character in the password has pushed part of that past the host.
fn url_with(text: &str, schemes: &[&str]) -> Option<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| schemes.contains(&url.scheme()) && !url[url::Position::BeforePath..].contains('@'))
}

const ESCAPING: &str = "with any of : / ? # @ % in the password percent-encoded";

// No error repeats the URL or the parser's own message, since either may show the password.
fn nodes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<AMQPUri>, D::Error> {
    let parse = |text: &String| {
        url_with(text, &["amqp", "amqps"])?;
        let mut node: AMQPUri = text.trim().parse().ok()?;
        if node.vhost.is_empty() {
            node.vhost = "/".into();
        }
        Some(node)
    };
    let nodes: Option<Vec<_>> = Vec::deserialize(deserializer)?.iter().map(parse).collect();
    let nodes = nodes.filter(|nodes| !nodes.is_empty());
    let nodes = nodes.ok_or_else(|| {
        D::Error::custom(format!("this is not an AMQP URL\nwrite amqp://user:password@host:5672/vhost, {ESCAPING}"))
    })?;
    if nodes.iter().any(|node| node.vhost != nodes[0].vhost) {
        return Err(D::Error::custom("the URLs name different virtual hosts\nwrite one mapping for each virtual host"));
    }
    Ok(nodes)
}

fn management_urls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Url>, D::Error> {
    let parse = |text: &String| url_with(text, &["http", "https"]);
    let urls: Option<_> =
        Vec::<String>::deserialize(deserializer)?.iter().filter(|text| !text.is_empty()).map(parse).collect();
    urls.ok_or_else(|| D::Error::custom(format!("this is not an HTTP URL\nwrite http://host:15672, {ESCAPING}")))
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AwsSettings {
    /// Default: AWS_REGION.
    pub region: Option<String>,
    /// Starts every AWS name.
    pub(crate) prefix: String,
    /// The account's id. Credentials for another one are refused.
    pub account: Option<String>,
    /// For every topic and queue.
    pub(crate) tags: Tags,
    /// A KMS key of your own, for every topic and queue: its ARN, its id or an alias.
    pub(crate) kms_key: Option<String>,
    /// The messages a second that all replicas together may publish to SNS. By default only mirrors
    /// are limited, to half of the region's default quota.
    pub max_publish_rate: Option<NonZero<u32>>,
    /// When false, other tools own the AWS side, and hopgate only checks it.
    pub provision: bool,
    /// Where bodies go that are too large for SNS or SQS.
    pub bucket: Option<String>,
    /// For a connection.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub connect_timeout: Duration,
    /// For one request.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub attempt_timeout: Duration,
    /// Whether the endpoint is an emulator, which needs none of AWS's delays. By default, one on
    /// loopback or with LocalStack's account is.
    pub emulator: Option<bool>,
    /// Replaces the delays that go with the endpoint.
    pub delays: Option<Delays>,
}

/// How long AWS takes to show the effect of a request.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Delays {
    /// Until a new or changed filter is in force.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub filter: Duration,
    /// Until SNS has normally delivered what it accepted.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub delivery: Duration,
    /// Until a queue's counts are right, and SNS has made its late deliveries too.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub settle: Duration,
}

impl Delays {
    pub const EMULATOR: Self =
        Self { filter: Duration::ZERO, delivery: Duration::from_secs(1), settle: Duration::ZERO };

    /// Until what was sent shows in a queue's counts.
    pub fn of_counts(self) -> Duration {
        self.delivery + self.settle
    }
}

impl Default for Delays {
    fn default() -> Self {
        Self { filter: FILTER_DELAY, delivery: Duration::from_secs(3), settle: Duration::from_secs(60) }
    }
}

impl Default for AwsSettings {
    fn default() -> Self {
        Self {
            region: None,
            prefix: String::new(),
            account: None,
            tags: Tags::new(),
            kms_key: None,
            max_publish_rate: None,
            provision: true,
            bucket: None,
            connect_timeout: Duration::from_secs(3),
            attempt_timeout: Duration::from_secs(10),
            emulator: None,
            delays: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct GatewaySettings {
    /// Unacked deliveries for each tap or taken queue.
    pub prefetch: NonZero<u16>,
    /// Requests in flight for each tap or taken queue.
    pub max_in_flight: NonZero<u16>,
    /// The bytes of unacked deliveries at which reading from the broker pauses.
    #[serde(with = "size")]
    #[schemars(with = "String")]
    pub max_buffered: u64,
    /// How long a batch waits to fill.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub linger: Duration,
    /// How long stopping may take.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub drain_timeout: Duration,
    /// Backoff with full jitter.
    pub retry: RetrySettings,
    /// The circuit breaker of each topic and queue.
    pub breaker: BreakerSettings,
    /// The idempotency cache.
    pub dedup: Dedup,
    /// What a mirror tap holds before it sheds its oldest copies.
    pub mirror: MirrorBound,
}

impl Default for GatewaySettings {
    fn default() -> Self {
        Self {
            prefetch: const { NonZero::new(4000).unwrap() },
            max_in_flight: const { NonZero::new(400).unwrap() },
            max_buffered: ByteSize::mib(128).as_u64(),
            linger: Duration::from_millis(4),
            drain_timeout: Duration::from_secs(20),
            retry: RetrySettings::default(),
            breaker: BreakerSettings::default(),
            dedup: Dedup::default(),
            mirror: MirrorBound::default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Dedup {
    /// Whether to suppress repeats.
    pub enabled: bool,
    /// An idempotency key. Naming one merges a producer's retries too.
    pub key: Option<Key>,
    /// With a key: whether the headers and the body must be equal too.
    pub content: bool,
    /// How long a message is remembered.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub window: Duration,
    /// The most that a replica remembers.
    pub max_entries: u64,
    /// A Redis or Valkey server that the replicas share.
    #[serde(deserialize_with = "store_url")]
    #[schemars(with = "String")]
    pub store: Option<StoreUrl>,
}

impl Default for Dedup {
    fn default() -> Self {
        Self {
            enabled: true,
            key: None,
            content: true,
            window: Duration::from_secs(600),
            max_entries: 50_000,
            store: None,
        }
    }
}

#[derive(Clone)]
pub struct StoreUrl(pub Url);

/// Leaves out the password.
impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0[url::Position::BeforeHost..url::Position::AfterPort])
    }
}

fn store_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<StoreUrl>, D::Error> {
    let text = Some(String::deserialize(deserializer)?).filter(|text| !text.is_empty());
    let parse = |text: String| {
        let url = url_with(&text, &["redis", "rediss"]).map(StoreUrl);
        url.ok_or_else(|| {
            D::Error::custom(format!("this is not a Redis URL\nwrite redis://:password@host:6379/0, {ESCAPING}"))
        })
    };
    text.map(parse).transpose()
}

/// What a mirror tap holds before it sheds its oldest copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct MirrorBound {
    /// In messages.
    pub max_messages: NonZero<u32>,
    /// In bytes.
    #[serde(with = "size")]
    #[schemars(with = "String")]
    pub max_bytes: u64,
}

impl Default for MirrorBound {
    fn default() -> Self {
        Self { max_messages: const { NonZero::new(50_000).unwrap() }, max_bytes: ByteSize::mib(64).as_u64() }
    }
}
