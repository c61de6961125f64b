//! The topics, queues and subscriptions that a layout needs. `plan`, `apply`, `export` and `verify`
//! all read this one model.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{
    contract::SQS_MAX_BYTES,
    mapping::{Exchange, Layout, Paths, Queue, Side, Stage, Tags},
    routing::Filter,
};

/// The ids of the statements of a queue policy that are hopgate's. Others are left alone.
pub const DELIVERY_STATEMENT: &str = "hopgate";
pub const TLS_STATEMENT: &str = "hopgateRequiresTls";
/// What a queue policy's `Id` starts with, if it says which virtual host the queue belongs to.
pub const OWNER: &str = "hopgate-vhost-";

/// The policy `Id` of a virtual host's queues.
pub fn owner_id(vhost: &str) -> String {
    let readable: String = vhost.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
    format!("{OWNER}{readable}-{}", &crate::hex_digest(vhost)[..8])
}

/// A subscription's topic and SQS queue.
pub type Ends = (String, String);

/// Where the resources are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub partition: String,
    pub region: String,
    pub id: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Arn<'a> {
    Topic(&'a str),
    Queue(&'a str),
}

impl Account {
    pub fn arn(&self, resource: Arn) -> String {
        let (service, name) = match resource {
            Arn::Topic(name) => ("sns", name),
            Arn::Queue(name) => ("sqs", name),
        };
        format!("arn:{}:{service}:{}:{}:{name}", self.partition, self.region, self.id)
    }
}

/// Attribute values by their AWS names. An export writes ARNs as references, so the caller says how.
type Values = BTreeMap<&'static str, Json>;
type Refer<'a> = &'a dyn Fn(Arn) -> Json;

#[derive(Clone, Debug, PartialEq)]
pub struct TopicSpec {
    pub fifo: bool,
    pub max_message_size: u64,
    pub kms_key: Option<String>,
    pub tags: Tags,
}

impl TopicSpec {
    pub fn new(layout: &Layout, fifo: bool, max_message_size: u64) -> Self {
        Self { fifo, max_message_size, kms_key: layout.kms_key.clone(), tags: layout.tags.clone() }
    }

    pub fn is_large(&self) -> bool {
        self.max_message_size != Exchange::default_size()
    }

    pub fn attributes(&self) -> Values {
        let mut values = Values::new();
        if self.fifo {
            values.extend([("FifoTopic", json!(true)), ("FifoThroughputScope", json!("MessageGroup"))]);
        }
        values.extend(self.is_large().then(|| ("MaximumMessageSize", json!(self.max_message_size))));
        values.extend(self.kms_key.iter().map(|key| ("KmsMasterKeyId", json!(key))));
        values
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct QueueSpec {
    pub retention: Duration,
    pub visibility_timeout: Duration,
    /// The dead-letter queue, and the receives that send a message there.
    pub redrive: Option<(String, u32)>,
    /// The topics that may send to it.
    pub topics: BTreeSet<String>,
    pub kms_key: Option<String>,
    pub tags: Tags,
    /// Its policy's `Id`.
    pub owner: Option<String>,
    /// Statements that are not hopgate's, for a rehearsal's copy of a deployed queue.
    pub copied_statements: Vec<Json>,
}

impl QueueSpec {
    pub fn attributes(&self, name: &str, refer: Refer) -> Values {
        let mut values = Values::from([
            ("MessageRetentionPeriod", json!(self.retention.as_secs())),
            ("VisibilityTimeout", json!(self.visibility_timeout.as_secs())),
            ("ReceiveMessageWaitTimeSeconds", json!(20)),
            ("MaximumMessageSize", json!(SQS_MAX_BYTES)),
            ("Policy", self.policy(name, refer)),
            // Not the AWS-managed KMS key, under which SNS cannot deliver.
            self.kms_key.as_ref().map_or(("SqsManagedSseEnabled", json!(true)), |key| ("KmsMasterKeyId", json!(key))),
        ]);
        if name.ends_with(".fifo") {
            values.extend([
                ("FifoQueue", json!(true)),
                ("DeduplicationScope", json!("messageGroup")),
                ("FifoThroughputLimit", json!("perMessageGroupId")),
            ]);
        }
        if let Some((dead_letters, receives)) = &self.redrive {
            values.insert(
                "RedrivePolicy",
                json!({"deadLetterTargetArn": refer(Arn::Queue(dead_letters)), "maxReceiveCount": receives}),
            );
        }
        values
    }

    fn policy(&self, name: &str, refer: Refer) -> Json {
        let topics: Vec<_> = self.topics.iter().map(|topic| refer(Arn::Topic(topic))).collect();
        let delivery = json!({
            "Sid": DELIVERY_STATEMENT,
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": refer(Arn::Queue(name)),
            "Condition": {"ArnEquals": {"aws:SourceArn": topics}},
        });
        // AWS's own services are exempt, since what they say of their transport may be left out.
        let tls = json!({
            "Sid": TLS_STATEMENT,
            "Effect": "Deny",
            "Principal": "*",
            "Action": "sqs:*",
            "Resource": refer(Arn::Queue(name)),
            "Condition": {"Bool": {"aws:SecureTransport": "false", "aws:PrincipalIsAWSService": "false"}},
        });
        let ours = (!self.topics.is_empty()).then_some(delivery).into_iter().chain([tls]);
        let mut policy =
            json!({"Version": "2012-10-17", "Statement": Vec::from_iter(ours.chain(self.copied_statements.clone()))});
        self.owner.iter().for_each(|owner| policy["Id"] = json!(owner));
        policy
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SubscriptionSpec {
    pub filter: Option<Json>,
    pub dead_letters: String,
}

impl SubscriptionSpec {
    pub fn attributes(&self, refer: Refer) -> Values {
        let redrive = json!({"deadLetterTargetArn": refer(Arn::Queue(&self.dead_letters))});
        let mut values = Values::from([("RawMessageDelivery", json!(true)), ("RedrivePolicy", redrive)]);
        values.extend(self.filter.clone().map(|filter| ("FilterPolicy", filter)));
        values
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub topics: BTreeMap<String, TopicSpec>,
    pub queues: BTreeMap<String, QueueSpec>,
    pub subscriptions: BTreeMap<Ends, SubscriptionSpec>,
}

impl Resources {
    /// What the layout needs at its stages. With `ahead`, each queue also gets what that stage needs.
    pub fn of(layout: &Layout, ahead: &[Stage]) -> Self {
        let (paths, mut resources) = (Paths::new(layout), Self::default());
        for (name, exchange) in &layout.exchanges {
            let spec = TopicSpec::new(layout, exchange.order().is_some(), exchange.max_message_size);
            if exchange.inbound {
                let [topic, queue, dead_letters] = layout.inbound_names(name);
                resources.topics.insert(topic.clone(), spec.clone());
                // A receive that RabbitMQ then fails to confirm must not bring a message near the limit.
                let settings = Queue { max_receives: 100, ..Queue::default() };
                resources.add_queue(layout, [queue, dead_letters], &settings, BTreeMap::from([(topic, None)]), true);
            }
            resources.topics.insert(layout.topic_name(name), spec);
        }
        for (name, queue) in &layout.queues {
            let stages = || ahead.iter().chain([&queue.stage]);
            let subscribed = stages().any(|stage| *stage >= Stage::FULL);
            resources.add_queue(
                layout,
                layout.queue_names(name, Side::Live),
                queue,
                live_filters(&paths, name),
                subscribed,
            );
            if stages().any(|stage| *stage == Stage::Mirror)
                && !queue.bindings.is_empty()
                && paths.untappable(queue).is_none()
            {
                let filter = Filter::bridged_policy(&layout.label(name, Side::Mirror));
                let filters =
                    queue.bindings.iter().map(|binding| (layout.topic_name(&binding.exchange), Some(filter.clone())));
                resources.add_queue(layout, layout.queue_names(name, Side::Mirror), queue, filters.collect(), true);
            }
        }
        resources
    }

    /// Marks the queues as those of this virtual host.
    pub fn owned_by(mut self, vhost: Option<&str>) -> Self {
        let owner = vhost.map(owner_id);
        self.queues.values_mut().for_each(|queue| queue.owner.clone_from(&owner));
        self
    }

    /// The queue policy names its topics from the start, since a change to it takes a minute.
    pub(super) fn add_queue(
        &mut self,
        layout: &Layout,
        [name, dead_letters]: [String; 2],
        queue: &Queue,
        filters: BTreeMap<String, Option<Json>>,
        subscribed: bool,
    ) {
        let topics = filters.keys().cloned().collect();
        for (topic, filter) in filters.into_iter().filter(|_| subscribed) {
            self.subscriptions
                .insert((topic, name.clone()), SubscriptionSpec { filter, dead_letters: dead_letters.clone() });
        }
        let last_resort = QueueSpec {
            retention: Queue::MAX_RETENTION,
            visibility_timeout: queue.visibility_timeout,
            redrive: None,
            topics,
            kms_key: layout.kms_key.clone(),
            tags: layout.tags_of(queue),
            owner: None,
            copied_statements: Vec::new(),
        };
        let redrive = Some((dead_letters.clone(), queue.max_receives));
        self.queues.insert(name, QueueSpec { retention: queue.retention, redrive, ..last_resort.clone() });
        self.queues.insert(dead_letters, last_resort);
    }
}

/// By topic. A queue subscribes to its own exchanges, and to those upstream that a filter can follow.
fn live_filters(paths: &Paths, name: &str) -> BTreeMap<String, Option<Json>> {
    let (layout, queue) = (paths.layout, &paths.layout.queues[name]);
    if paths.take_only(queue).is_some() {
        return BTreeMap::new();
    }
    let label = layout.label(name, Side::Live);
    let filters = paths.native(queue).into_iter().filter_map(|(exchange, filter)| {
        let own = queue.bindings.iter().any(|binding| binding.exchange == exchange);
        let native = filter.ok().filter(|filter| !filter.is_nothing()).and_then(|filter| filter.policy(&label).ok());
        let policy = native.or_else(|| own.then(|| Filter::bridged_policy(&label)))?;
        Some((layout.topic_name(exchange), Some(policy)))
    });
    filters.collect()
}
