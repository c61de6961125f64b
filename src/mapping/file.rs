//! The sections of a mapping.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{AwsSettings, Exchange, GatewaySettings, Layout, Queue, RabbitMq};
use crate::problem::Problem;

/// The largest mapping file: room for about 300,000 bindings.
pub const MAX_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone, Debug)]
pub struct Mapping {
    pub rabbitmq: RabbitMq,
    pub aws: AwsSettings,
    pub gateway: GatewaySettings,
    pub layout: Layout,
}

impl Mapping {
    /// Settings that are valid, and do not do what they seem to.
    pub fn warnings(&self) -> Vec<Problem> {
        let dedup = &self.gateway.dedup;
        let needs_key = dedup.key.is_none() && (dedup.store.is_some() || !dedup.content);
        Vec::from_iter(needs_key.then(|| {
            Problem::new(
                "dedup.store and dedup.content have no effect without dedup.key",
                "add key: message_id if that is an idempotency key, or remove them",
            )
        }))
    }
}

/// One virtual host's move to SNS and SQS. Any value may be ${VAR} or ${VAR:-default}.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "hopgate mapping")]
pub struct File {
    /// The broker.
    pub rabbitmq: RabbitMq,
    /// The AWS side. Credentials are read as in any AWS tool.
    #[serde(default)]
    pub aws: AwsSettings,
    /// Tuning. The defaults suit most uses.
    #[serde(default)]
    pub gateway: GatewaySettings,
    /// By RabbitMQ name.
    #[serde(default)]
    pub exchanges: BTreeMap<String, Exchange>,
    /// By RabbitMQ name.
    #[serde(default)]
    pub queues: BTreeMap<String, Queue>,
}
