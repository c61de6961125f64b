//! The difference between the wanted AWS resources and those that were found.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value as Json, json};

use super::{Account, Action, Applied, Arn, Change, Resources, Tap, resources::STATEMENT_ID};
use crate::routing::Filter;

pub type Attributes = HashMap<String, String>;

/// The resources to look for.
#[derive(Clone, Debug, Default)]
pub struct Sought {
    pub topics: BTreeSet<String>,
    pub queues: BTreeSet<String>,
    pub subscriptions: BTreeSet<(String, String)>,
}

impl Sought {
    /// What is wanted, and the subscriptions that may no longer be.
    pub fn for_plan(wanted: &Resources, state: &Applied) -> Self {
        let subscriptions: BTreeSet<_> = wanted.subscriptions.keys().cloned().chain(state.subscriptions()).collect();
        let topics = wanted.topics.keys().chain(subscriptions.iter().map(|(topic, _)| topic)).cloned().collect();
        Self { topics, queues: wanted.queues.keys().cloned().collect(), subscriptions }
    }

    /// What a tap's messages pass through.
    pub fn for_tap(tap: &Tap) -> Self {
        let queues: BTreeSet<_> = tap.members.iter().map(|member| member.sqs_name.clone()).collect();
        let subscriptions = queues.iter().map(|queue| (tap.topic.clone(), queue.clone())).collect();
        Self { topics: BTreeSet::from([tap.topic.clone()]), queues, subscriptions }
    }

    pub fn count(&self) -> usize {
        self.topics.len() + self.queues.len() + self.subscriptions.len()
    }
}

/// What exists, of the resources that were looked for.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub topics: HashMap<String, Attributes>,
    pub queues: HashMap<String, Attributes>,
    /// By topic and queue.
    pub subscriptions: HashMap<(String, String), FoundSubscription>,
}

#[derive(Clone, Debug, Default)]
pub struct FoundSubscription {
    pub arn: String,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AwsChange {
    Topic {
        name: String,
        exists: bool,
        set: Attributes,
    },
    Queue {
        name: String,
        exists: bool,
        set: Attributes,
    },
    /// `arn` is that of the subscription, if it exists.
    Subscription {
        topic: String,
        queue: String,
        arn: Option<String>,
        set: Attributes,
    },
    Unsubscribe {
        topic: String,
        queue: String,
        arn: String,
    },
}

impl AwsChange {
    /// Changes of one rank are independent, and need only those of lower ranks.
    pub fn rank(&self) -> u8 {
        match self {
            Self::Queue { set, .. } if set.contains_key("RedrivePolicy") => 1,
            Self::Topic { .. } | Self::Queue { .. } => 0,
            Self::Subscription { .. } | Self::Unsubscribe { .. } => 2,
        }
    }

    pub fn describe(&self) -> Change {
        let (what, exists, set) = match self {
            Self::Topic { name, exists, set } => (format!("SNS topic {name}"), *exists, set),
            Self::Queue { name, exists, set } => (format!("SQS queue {name}"), *exists, set),
            Self::Subscription { topic, queue, arn, set } => {
                (format!("subscription {topic} -> {queue}"), arn.is_some(), set)
            }
            Self::Unsubscribe { topic, queue, .. } => {
                return Change {
                    action: Action::Remove,
                    system: "aws",
                    what: format!("subscription {topic} -> {queue}"),
                };
            }
        };
        if !exists {
            return Change { action: Action::Create, system: "aws", what };
        }
        let shown = BTreeMap::from_iter(set)
            .into_iter()
            .map(|(key, value)| if key == "Policy" { key.clone() } else { format!("{key} = {value}") });
        Change {
            action: Action::Update,
            system: "aws",
            what: format!("{what}: {}", shown.collect::<Vec<_>>().join(", ")),
        }
    }
}

fn parsed(attributes: &Attributes, key: &str) -> Json {
    attributes.get(key).map_or(Json::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| json!(text)))
}

fn text(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// A policy as AWS may rewrite it: a list of one is its item, order is lost, and a number may be text.
fn canonical(value: &Json) -> Json {
    match value {
        Json::Array(items) if items.len() == 1 => canonical(&items[0]),
        Json::Array(items) => {
            let mut items: Vec<_> = items.iter().map(canonical).collect();
            items.sort_by_cached_key(Json::to_string);
            items.into()
        }
        Json::Object(entries) => entries.iter().map(|(key, value)| (key.clone(), canonical(value))).collect(),
        scalar => text(scalar).replace("SQS:", "sqs:").into(),
    }
}

fn statements(attributes: &Attributes) -> Vec<Json> {
    match parsed(attributes, "Policy").get_mut("Statement").map(Json::take) {
        Some(Json::Array(all)) => all,
        one => Vec::from_iter(one),
    }
}

/// The wanted attributes that the resource lacks.
fn to_set(wanted: BTreeMap<&str, Json>, found: Option<&Attributes>) -> Attributes {
    let mut set = Attributes::new();
    for (key, mut value) in wanted {
        let equal = found.is_some_and(|found| match key {
            "FilterPolicy" => parsed(found, key) == value,
            "SqsManagedSseEnabled" if has_own_key(found) => true,
            "Policy" => {
                let (ours, others): (Vec<_>, Vec<_>) =
                    statements(found).into_iter().partition(|statement| statement["Sid"] == STATEMENT_ID);
                let equal = canonical(&ours.into()) == canonical(&value["Statement"]);
                value["Statement"] = others.into_iter().chain([value["Statement"][0].take()]).collect();
                equal
            }
            _ => canonical(&parsed(found, key)) == canonical(&value),
        });
        if !equal {
            set.insert(key.into(), text(&value));
        }
    }
    set
}

fn kms_key(queue: &Attributes) -> Option<&String> {
    queue.get("KmsMasterKeyId").filter(|key| !key.is_empty())
}

fn has_own_key(queue: &Attributes) -> bool {
    kms_key(queue).is_some_and(|key| !key.ends_with("alias/aws/sqs"))
}

/// What makes AWS as wanted. It never deletes a topic or a queue, and removes a subscription only if
/// it is ours and no tap still sends through it.
pub fn diff(wanted: &Resources, found: &Found, account: &Account, state: &Applied) -> Vec<AwsChange> {
    let refer = |resource: Arn| json!(account.arn(resource));
    let mut changes = Vec::new();
    for (name, topic) in &wanted.topics {
        let existing = found.topics.get(name);
        let mut attributes = topic.attributes();
        // Left higher than the mapping's size, since a tap may hold messages from before it was lowered.
        attributes.retain(|key, _| {
            *key != "MaximumMessageSize"
                || existing.is_none_or(|found| parsed(found, key).as_u64() < Some(topic.max_message_size))
        });
        let set = to_set(attributes, existing);
        if existing.is_none() || !set.is_empty() {
            changes.push(AwsChange::Topic { name: name.clone(), exists: existing.is_some(), set });
        }
    }
    for (name, queue) in &wanted.queues {
        let existing = found.queues.get(name);
        let mut set = to_set(queue.attributes(name, &refer), existing);
        if existing.is_some_and(|found| kms_key(found).is_some() && !has_own_key(found)) {
            set.insert("KmsMasterKeyId".into(), String::new());
        }
        if !set.is_empty() {
            changes.push(AwsChange::Queue { name: name.clone(), exists: existing.is_some(), set });
        }
    }
    for (ends, subscription) in &wanted.subscriptions {
        let existing = found.subscriptions.get(ends);
        let mut set = to_set(subscription.attributes(&refer), existing.map(|found| &found.attributes));
        if existing.is_some_and(|found| filters_on_body(&found.attributes)) {
            set.insert("FilterPolicyScope".into(), "MessageAttributes".into());
        }
        if !set.is_empty() {
            let (topic, queue) = ends.clone();
            changes.push(AwsChange::Subscription { topic, queue, arn: existing.map(|found| found.arn.clone()), set });
        }
    }
    let in_use = state.tap_subscriptions();
    for ends in state.subscriptions() {
        if let Some(found) = found
            .subscriptions
            .get(&ends)
            .filter(|_| !wanted.subscriptions.contains_key(&ends) && !in_use.contains(&ends))
        {
            changes.push(AwsChange::Unsubscribe { topic: ends.0, queue: ends.1, arn: found.arn.clone() });
        }
    }
    changes
}

fn filters_on_body(subscription: &Attributes) -> bool {
    parsed(subscription, "FilterPolicyScope") == "MessageBody"
}

/// Why SNS would accept the tap's messages and then fail to deliver them, if it would.
pub fn undeliverable(tap: &Tap, found: &Found, account: &Account) -> Option<String> {
    let topic = &tap.topic;
    if !found.topics.contains_key(topic) {
        return Some(format!("the topic {topic} does not exist"));
    }
    let arn = json!(account.arn(Arn::Topic(topic))).to_string();
    // Anything that a person or their tools may have written in place of hopgate's own statement.
    let admits = |statement: &Json| {
        let condition = statement["Condition"].to_string();
        let action = statement["Action"].to_string().to_lowercase();
        let scoped = condition.to_lowercase().contains("aws:sourcearn") && !condition.contains('*');
        statement["Effect"] == "Allow"
            && (action.contains("sqs:sendmessage") || action.contains('*'))
            && (!scoped || condition.contains(&arn))
    };
    tap.members.iter().find_map(|member| {
        let name = &member.sqs_name;
        let Some(queue) = found.queues.get(name) else {
            return Some(format!("the SQS queue {name} does not exist"));
        };
        let Some(FoundSubscription { attributes, .. }) = found.subscriptions.get(&(topic.clone(), name.clone())) else {
            return Some(format!("{name} is not subscribed to {topic}"));
        };
        let (filter, bridged) = (parsed(attributes, "FilterPolicy"), Filter::bridged_policy(&member.label));
        let passes = filter == bridged || filter["$or"].as_array().is_some_and(|branches| branches.contains(&bridged));
        let faults = [
            (!passes || filters_on_body(attributes), "its subscription's filter was changed"),
            (parsed(attributes, "RawMessageDelivery") != true, "its subscription is not raw"),
            (!statements(queue).iter().any(admits), "its queue policy does not let the topic send"),
            (kms_key(queue).is_some() && !has_own_key(queue), "SNS cannot use its KMS key"),
        ];
        faults
            .into_iter()
            .find(|(faulty, _)| *faulty)
            .map(|(_, why)| format!("{topic} cannot deliver to {name}: {why}"))
    })
}
