//! The difference between the wanted AWS resources and those that were found.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::{
    delivery::blockage,
    finding::{Action, Change},
    found::{Attributes, Found, TAG, filters_on_body, has_aws_managed_key, kms_key, owner, parsed, statements},
    resources::{Account, Arn, DELIVERY_STATEMENT, Ends, Resources, SubscriptionSpec, TLS_STATEMENT, TopicSpec},
    state::Applied,
};
use crate::{
    mapping::{Queue, Tags},
    routing::Filter,
};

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

    /// Whether it changes the topic, the queue or the subscription between them.
    pub fn touches(&self, ends: &Ends) -> bool {
        match self {
            Self::Topic { name, .. } => *name == ends.0,
            Self::Queue { name, .. } => *name == ends.1,
            Self::Subscription { topic, queue, .. } | Self::Unsubscribe { topic, queue, .. } => {
                (topic, queue) == (&ends.0, &ends.1)
            }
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

/// The queue's policy with these of hopgate's statements as they are wanted, unless it has them so already.
fn mended_policy(wanted: &Json, found: &Attributes, ids: &[&str]) -> Option<Json> {
    let is_compared = |statement: &Json| ids.iter().any(|id| statement["Sid"] == *id);
    let wanted_statements =
        Vec::from_iter(wanted["Statement"].as_array()?.iter().filter(|one| is_compared(one)).cloned());
    let (ours, others): (Vec<_>, Vec<_>) = statements(found).into_iter().partition(is_compared);
    if canonical(&ours.into()) == canonical(&wanted_statements.clone().into()) {
        return None;
    }
    let mut policy = wanted.clone();
    policy["Statement"] = others.into_iter().chain(wanted_statements).collect();
    owner(found).into_iter().for_each(|owner| policy["Id"] = json!(owner));
    Some(policy)
}

/// What a comparison insists on.
#[derive(Clone, Copy, PartialEq)]
pub enum Rigour {
    Everything,
    /// Not tags, nor the refusal of plain HTTP. Where other tools own the AWS side, those are their matter.
    Function,
}

/// The wanted attributes and tags that the resource lacks. No tag and no key is ever removed.
fn to_set(wanted: BTreeMap<&str, Json>, tags: &Tags, found: Option<&Attributes>, rigour: Rigour) -> Attributes {
    let is_strict = rigour == Rigour::Everything;
    let needed = |key: &str, value: Json| match (key, found) {
        (_, None) => Some(value),
        ("FilterPolicy", Some(found)) => (parsed(found, key) != value).then_some(value),
        ("SqsManagedSseEnabled", Some(found)) if kms_key(found).is_some() && !has_aws_managed_key(found) => None,
        ("Policy", Some(found)) if is_strict => mended_policy(&value, found, &[DELIVERY_STATEMENT, TLS_STATEMENT]),
        ("Policy", Some(found)) => mended_policy(&value, found, &[DELIVERY_STATEMENT]),
        (_, Some(found)) => (canonical(&parsed(found, key)) != canonical(&value)).then_some(value),
    };
    let attributes = wanted.into_iter().filter_map(|(key, value)| Some((key.to_owned(), text(&needed(key, value)?))));
    let tags = tags.iter().map(|(key, value)| (format!("{TAG}{key}"), value.clone()));
    attributes
        .chain(tags.filter(|(key, value)| is_strict && found.and_then(|found| found.get(key)) != Some(value)))
        .collect()
}

/// The wanted resources, and what the state's taps need besides to deliver what they still hold.
pub fn with_taps(wanted: &Resources, state: &Applied, found: &Found) -> Resources {
    let mut resources = wanted.clone();
    for (tap, member) in state.taps.iter().flat_map(|tap| tap.members.iter().map(move |member| (tap, member))) {
        let (name, ends) = (&member.sqs_name, tap.path_to(member));
        let is_blocked =
            !wanted.subscriptions.contains_key(&ends) && blockage(tap, member, found, &state.account).is_some();
        if is_blocked && !resources.queues.contains_key(name) {
            let (stem, end) = name.split_at(name.find('.').unwrap_or(name.len()));
            let dead_letters = match state.layout.queues.contains_key(&member.queue) {
                true => state.layout.queue_names(&member.queue, tap.side)[1].clone(),
                false => format!("{stem}-dlq{end}"),
            };
            resources.add_queue(&state.layout, [name.clone(), dead_letters], &Queue::default(), BTreeMap::new(), false);
        }
        let Some((dead_letters, _)) = resources.queues.get(name).and_then(|queue| queue.redrive.clone()) else {
            continue;
        };
        for name in [name, &dead_letters] {
            resources.queues.get_mut(name).map(|queue| queue.topics.insert(tap.topic.clone()));
        }
        if is_blocked {
            let topic = TopicSpec::new(&state.layout, tap.order_by.is_some(), tap.max_message_size);
            resources.topics.entry(tap.topic.clone()).or_insert(topic);
            let filter = Some(Filter::bridged_policy(&member.label));
            resources.subscriptions.insert(ends, SubscriptionSpec { filter, dead_letters });
        }
    }
    resources
}

/// What makes AWS as wanted. It never deletes a topic or a queue, and removes a subscription only if
/// it is ours and no tap of the state sends through it.
pub fn diff(wanted: &Resources, found: &Found, state: &Applied, rigour: Rigour) -> Vec<AwsChange> {
    let account: &Account = &state.account;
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
        let set = to_set(attributes, &topic.tags, existing, rigour);
        if existing.is_none() || !set.is_empty() {
            changes.push(AwsChange::Topic { name: name.clone(), exists: existing.is_some(), set });
        }
    }
    for (name, queue) in &wanted.queues {
        let existing = found.queues.get(name);
        let mut set = to_set(queue.attributes(name, &refer), &queue.tags, existing, rigour);
        // A queue has one kind of encryption at a time.
        if existing.is_some() && set.contains_key("KmsMasterKeyId") {
            set.insert("SqsManagedSseEnabled".into(), "false".into());
        } else if existing.is_some_and(has_aws_managed_key) {
            set.insert("KmsMasterKeyId".into(), String::new());
        }
        if !set.is_empty() {
            changes.push(AwsChange::Queue { name: name.clone(), exists: existing.is_some(), set });
        }
    }
    for (ends, subscription) in &wanted.subscriptions {
        let existing = found.subscriptions.get(ends);
        let mut set =
            to_set(subscription.attributes(&refer), &Tags::new(), existing.map(|found| &found.attributes), rigour);
        if existing.is_some_and(|found| filters_on_body(&found.attributes)) {
            set.insert("FilterPolicyScope".into(), "MessageAttributes".into());
        }
        if !set.is_empty() {
            let (topic, queue) = ends.clone();
            changes.push(AwsChange::Subscription { topic, queue, arn: existing.map(|found| found.arn.clone()), set });
        }
    }
    let in_use = state.tap_subscriptions();
    for ends in state.subscribed.ends() {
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
