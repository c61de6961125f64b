//! The AWS resources to look for, and what was found of them.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value as Json, json};

use super::{
    resources::{Ends, OWNER, Resources},
    state::{Applied, Tap},
};

/// A resource's attributes, and under `TAG` and their keys, its tags.
pub type Attributes = HashMap<String, String>;

pub const TAG: &str = "tag ";

/// The resources to look for. Each subscription's dead-letter queue is looked for with it.
#[derive(Clone, Debug, Default)]
pub struct Sought {
    pub topics: BTreeSet<String>,
    pub queues: BTreeSet<String>,
    pub subscriptions: BTreeSet<Ends>,
    /// The topics and queues whose tags are read too.
    pub tagged_topics: BTreeSet<String>,
    pub tagged_queues: BTreeSet<String>,
}

impl Sought {
    /// What is wanted, what taps use, and the subscriptions that may no longer be needed.
    pub fn for_plan(wanted: &Resources, state: &Applied) -> Self {
        let mut sought = Self::for_taps(&state.taps);
        sought.subscriptions.extend(wanted.subscriptions.keys().cloned().chain(state.subscribed.ends()));
        sought.topics.extend(wanted.topics.keys().chain(sought.subscriptions.iter().map(|(topic, _)| topic)).cloned());
        sought.queues.extend(wanted.queues.keys().cloned());
        sought
            .tagged_topics
            .extend(wanted.topics.iter().filter(|(_, spec)| !spec.tags.is_empty()).map(|(name, _)| name.clone()));
        sought
            .tagged_queues
            .extend(wanted.queues.iter().filter(|(_, spec)| !spec.tags.is_empty()).map(|(name, _)| name.clone()));
        sought
    }

    /// What the taps' messages pass through.
    pub fn for_taps<'a>(taps: impl IntoIterator<Item = &'a Tap>) -> Self {
        let paths = taps.into_iter().flat_map(|tap| tap.members.iter().map(|member| tap.path_to(member)));
        let subscriptions: BTreeSet<_> = paths.collect();
        let (topics, queues) = subscriptions.iter().cloned().unzip();
        Self { topics, queues, subscriptions, ..Self::default() }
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
    pub subscriptions: HashMap<Ends, FoundSubscription>,
}

#[derive(Clone, Debug, Default)]
pub struct FoundSubscription {
    pub arn: String,
    pub attributes: Attributes,
}

impl FoundSubscription {
    /// The name of the queue that gets what SNS cannot deliver.
    pub fn dead_letter_queue(&self) -> Option<String> {
        Some(parsed(&self.attributes, "RedrivePolicy")["deadLetterTargetArn"].as_str()?.rsplit(':').next()?.into())
    }
}

pub fn parsed(attributes: &Attributes, key: &str) -> Json {
    attributes.get(key).map_or(Json::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| json!(text)))
}

pub fn statements(attributes: &Attributes) -> Vec<Json> {
    match parsed(attributes, "Policy").get_mut("Statement").map(Json::take) {
        Some(Json::Array(all)) => all,
        one => Vec::from_iter(one),
    }
}

/// The `Id` of its policy, if that names a virtual host.
pub fn owner(queue: &Attributes) -> Option<String> {
    parsed(queue, "Policy")["Id"].as_str().filter(|id| id.starts_with(OWNER)).map(Into::into)
}

pub fn kms_key(queue: &Attributes) -> Option<&String> {
    queue.get("KmsMasterKeyId").filter(|key| !key.is_empty())
}

/// SNS cannot use a key that AWS manages for another service.
pub fn has_aws_managed_key(queue: &Attributes) -> bool {
    kms_key(queue).is_some_and(|key| key.contains("alias/aws/"))
}

pub fn filters_on_body(subscription: &Attributes) -> bool {
    parsed(subscription, "FilterPolicyScope") == "MessageBody"
}
