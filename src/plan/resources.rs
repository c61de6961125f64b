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
    mapping::{Exchange, Layout, Paths, Queue, Side, Stage},
    routing::Filter,
};

/// Marks the statement of a queue policy that is hopgate's. Others are left alone.
pub const STATEMENT_ID: &str = "hopgate";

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
}

impl TopicSpec {
    pub fn attributes(&self) -> Values {
        let mut values = Values::new();
        if self.fifo {
            values.extend([("FifoTopic", json!(true)), ("FifoThroughputScope", json!("MessageGroup"))]);
        }
        if self.max_message_size != Exchange::default_size() {
            values.insert("MaximumMessageSize", json!(self.max_message_size));
        }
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
}

impl QueueSpec {
    pub fn attributes(&self, name: &str, refer: Refer) -> Values {
        let mut values = Values::from([
            ("MessageRetentionPeriod", json!(self.retention.as_secs())),
            ("VisibilityTimeout", json!(self.visibility_timeout.as_secs())),
            ("ReceiveMessageWaitTimeSeconds", json!(20)),
            ("MaximumMessageSize", json!(SQS_MAX_BYTES)),
            // SNS cannot deliver to a queue under the AWS-managed KMS key.
            ("SqsManagedSseEnabled", json!(true)),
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
        if !self.topics.is_empty() {
            let topics: Vec<_> = self.topics.iter().map(|topic| refer(Arn::Topic(topic))).collect();
            let statement = json!({
                "Sid": STATEMENT_ID,
                "Effect": "Allow",
                "Principal": {"Service": "sns.amazonaws.com"},
                "Action": "sqs:SendMessage",
                "Resource": refer(Arn::Queue(name)),
                "Condition": {"ArnEquals": {"aws:SourceArn": topics}},
            });
            values.insert("Policy", json!({"Version": "2012-10-17", "Statement": [statement]}));
        }
        values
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
            let spec = TopicSpec { fifo: exchange.order().is_some(), max_message_size: exchange.max_message_size };
            if exchange.inbound {
                let [topic, queue, dead_letters] = layout.inbound_names(name);
                resources.topics.insert(topic.clone(), spec.clone());
                // A receive that RabbitMQ then fails to confirm must not bring a message near the limit.
                let settings = Queue { max_receives: 100, ..Queue::default() };
                resources.add_queue([queue, dead_letters], &settings, BTreeMap::from([(topic, None)]), true);
            }
            resources.topics.insert(layout.topic_name(name), spec);
        }
        for (name, queue) in &layout.queues {
            let stages = || ahead.iter().chain([&queue.stage]);
            let subscribed = stages().any(|stage| *stage >= Stage::FULL);
            resources.add_queue(layout.queue_names(name, Side::Live), queue, live_filters(&paths, name), subscribed);
            if stages().any(|stage| *stage == Stage::Mirror)
                && !queue.bindings.is_empty()
                && paths.untappable(queue).is_none()
            {
                let filter = Filter::bridged_policy(&layout.label(name, Side::Mirror));
                let filters =
                    queue.bindings.iter().map(|binding| (layout.topic_name(&binding.exchange), Some(filter.clone())));
                resources.add_queue(layout.queue_names(name, Side::Mirror), queue, filters.collect(), true);
            }
        }
        resources
    }

    /// The queue policy names its topics from the start, since a change to it takes a minute.
    pub(super) fn add_queue(
        &mut self,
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
