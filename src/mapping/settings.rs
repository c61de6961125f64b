//! The parts of a mapping that belong to one process: connections and tuning.

use std::{fmt, num::NonZero, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use lapin::uri::{AMQPScheme, AMQPUri};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use url::Url;

use super::size;
use crate::{
    envelope::Key,
    flow::{BreakerSettings, RetrySettings, duration},
    message::Property,
};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RabbitMq {
    /// The nodes of one cluster.
    #[serde(rename = "url", deserialize_with = "nodes")]
    pub nodes: Vec<AMQPUri>,
    #[serde(rename = "management_url", default, deserialize_with = "management_urls")]
    management: Vec<Url>,
    #[serde(default = "RabbitMq::default_timeout", with = "duration")]
    pub timeout: Duration,
    #[serde(default)]
    pub tls: Tls,
}

/// PEM files, for AMQP and the management API alike.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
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
                AMQPScheme::AMQP => format!("http://{host}:15672"),
                AMQPScheme::AMQPS => format!("https://{host}:15671"),
            })
        };
        if self.management.is_empty() { self.nodes.iter().flat_map(usual).collect() } else { self.management.clone() }
    }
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

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Aws {
    pub region: Option<String>,
    pub(super) prefix: String,
    /// When false, other tools own the AWS side, and hopgate only checks it.
    pub provision: bool,
    /// Where bodies go that are too large for SNS or SQS.
    pub bucket: Option<String>,
    #[serde(with = "duration")]
    pub connect_timeout: Duration,
    #[serde(with = "duration")]
    pub attempt_timeout: Duration,
}

impl Default for Aws {
    fn default() -> Self {
        Self {
            region: None,
            prefix: String::new(),
            provision: true,
            bucket: None,
            connect_timeout: Duration::from_secs(3),
            attempt_timeout: Duration::from_secs(10),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Gateway {
    /// Unacked deliveries for each tap or taken queue.
    pub prefetch: NonZero<u16>,
    /// Requests in flight for each tap or taken queue.
    pub max_in_flight: NonZero<u16>,
    /// The bytes of unacked deliveries at which reading from the broker pauses.
    #[serde(with = "size")]
    pub max_buffered: u64,
    #[serde(with = "duration")]
    pub linger: Duration,
    #[serde(with = "duration")]
    pub drain_timeout: Duration,
    pub retry: RetrySettings,
    pub breaker: BreakerSettings,
    pub dedup: Dedup,
    pub mirror: MirrorBound,
}

impl Default for Gateway {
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

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Dedup {
    pub enabled: bool,
    pub key: Key,
    /// Whether the headers and the body must be equal too.
    pub content: bool,
    #[serde(with = "duration")]
    pub window: Duration,
    pub max_entries: u64,
    /// A Redis or Valkey server that the replicas share.
    #[serde(deserialize_with = "store_url")]
    pub store: Option<StoreUrl>,
}

impl Default for Dedup {
    fn default() -> Self {
        Self {
            enabled: true,
            key: Key::Property(Property::MessageId),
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct MirrorBound {
    pub max_messages: NonZero<u32>,
    #[serde(with = "size")]
    pub max_bytes: u64,
}

impl Default for MirrorBound {
    fn default() -> Self {
        Self { max_messages: const { NonZero::new(50_000).unwrap() }, max_bytes: ByteSize::mib(64).as_u64() }
    }
}
