//! Looking at topics, queues and subscriptions, and changing them.

use std::collections::{BTreeSet, HashMap};

use aws_sdk_sns::types::Tag;
use aws_sdk_sqs::types::QueueAttributeName;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::client::{Aws, CONCURRENCY, retried};
use crate::{
    plan::{Account, Arn, Attributes, AwsChange, Found, FoundSubscription, Sought, TAG},
    request::Failure,
};

/// `None` where AWS says that there is no such thing.
pub(super) fn existing<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match result {
        Err(failure) if failure.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}

/// Looks up each key, several at a time, and keeps those that exist.
async fn each<K: Eq + std::hash::Hash, V, F>(
    keys: Vec<K>,
    step: &(dyn Fn() + Sync),
    find: impl Fn(K) -> F,
) -> Result<HashMap<K, V>, Failure>
where
    F: Future<Output = Result<Option<(K, V)>, Failure>>,
{
    let found = stream::iter(keys).map(find).buffer_unordered(CONCURRENCY).inspect(|_| step());
    Ok(found.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

pub(super) fn named(attributes: Option<HashMap<QueueAttributeName, String>>) -> Attributes {
    attributes.into_iter().flatten().map(|(key, value)| (key.as_str().into(), value)).collect()
}

/// The attributes and the tags, each `None` if there are none.
fn apart(set: &Attributes) -> [Option<Attributes>; 2] {
    let attributes =
        set.iter().filter(|(key, _)| !key.starts_with(TAG)).map(|(key, value)| (key.clone(), value.clone()));
    let tags = set.iter().filter_map(|(key, value)| Some((key.strip_prefix(TAG)?.to_owned(), value.clone())));
    [attributes.collect(), tags.collect()].map(|part: Attributes| Some(part).filter(|part| !part.is_empty()))
}

impl Aws {
    async fn tags(&self, account: &Account, resource: Arn<'_>) -> Result<Attributes, Failure> {
        let tags: Vec<_> = match resource {
            Arn::Topic(name) => {
                let call = || self.sns.list_tags_for_resource().resource_arn(account.arn(resource)).send();
                let reply = retried("sns:ListTagsForResource", name, Some(&self.tagging), call).await?;
                reply.tags.into_iter().flatten().map(|tag| (tag.key, tag.value)).collect()
            }
            Arn::Queue(name) => {
                let url = self.queue_url(account, name).await?;
                let call = || self.sqs.list_queue_tags().queue_url(&url).send();
                retried("sqs:ListQueueTags", name, Some(&self.queue_tagging), call)
                    .await?
                    .tags
                    .into_iter()
                    .flatten()
                    .collect()
            }
        };
        Ok(tags.into_iter().map(|(key, value)| (format!("{TAG}{key}"), value)).collect())
    }

    pub(super) async fn queue_attributes(&self, account: &Account, name: &str) -> Result<Option<Attributes>, Failure> {
        let Some(url) = existing(self.queue_url(account, name).await)? else {
            return Ok(None);
        };
        let call = || self.sqs.get_queue_attributes().queue_url(&url).attribute_names(QueueAttributeName::All).send();
        let reply = existing(retried("sqs:GetQueueAttributes", name, None, call).await)?;
        Ok(reply.map(|reply| named(reply.attributes)))
    }

    /// The topic's attributes, and its subscriptions' ARNs by endpoint.
    async fn topic(&self, account: &Account, name: &str) -> Result<(Attributes, HashMap<String, String>), Failure> {
        let arn = account.arn(Arn::Topic(name));
        let call = || self.sns.get_topic_attributes().topic_arn(&arn).send();
        let attributes = retried("sns:GetTopicAttributes", name, Some(&self.other_sns), call).await?.attributes;
        let (mut subscriptions, mut token) = (HashMap::new(), None);
        loop {
            let call = || self.sns.list_subscriptions_by_topic().topic_arn(&arn).set_next_token(token.clone()).send();
            let page = retried("sns:ListSubscriptionsByTopic", name, Some(&self.listing), call).await?;
            subscriptions.extend(
                page.subscriptions.into_iter().flatten().filter_map(|found| found.endpoint.zip(found.subscription_arn)),
            );
            token = page.next_token;
            if token.is_none() {
                return Ok((attributes.unwrap_or_default(), subscriptions));
            }
        }
    }

    /// Finds what exists of the sought resources. `step` is called once for each.
    pub async fn find(&self, account: &Account, sought: &Sought, step: &(dyn Fn() + Sync)) -> Result<Found, Failure> {
        let owned = |names: &BTreeSet<String>| names.iter().cloned().collect();
        let queue = async |name: String| {
            let Some(mut found) = self.queue_attributes(account, &name).await? else { return Ok(None) };
            if sought.tagged_queues.contains(&name) {
                found.extend(self.tags(account, Arn::Queue(&name)).await?);
            }
            Ok(Some((name, found)))
        };
        let topic = async |name: String| {
            let Some(mut found) = existing(self.topic(account, &name).await)? else { return Ok(None) };
            if sought.tagged_topics.contains(&name) {
                found.0.extend(self.tags(account, Arn::Topic(&name)).await?);
            }
            Ok(Some((name, found)))
        };
        let (topics, mut queues) =
            tokio::try_join!(each(owned(&sought.topics), step, &topic), each(owned(&sought.queues), step, &queue))?;
        let subscription = async |ends: (String, String)| {
            let arn =
                topics.get(&ends.0).and_then(|(_, subscriptions)| subscriptions.get(&account.arn(Arn::Queue(&ends.1))));
            let Some(arn) = arn.filter(|arn| arn.starts_with("arn:")).cloned() else {
                return Ok(None);
            };
            let call = || self.sns.get_subscription_attributes().subscription_arn(&arn).send();
            let reply = existing(retried("sns:GetSubscriptionAttributes", &ends.0, Some(&self.other_sns), call).await)?;
            Ok(reply.map(|reply| (ends, FoundSubscription { arn, attributes: reply.attributes.unwrap_or_default() })))
        };
        let subscriptions = each(sought.subscriptions.iter().cloned().collect(), step, subscription).await?;
        let dead_letter_queues: BTreeSet<_> =
            subscriptions.values().filter_map(FoundSubscription::dead_letter_queue).collect();
        queues.extend(each(dead_letter_queues.difference(&sought.queues).cloned().collect(), &|| (), &queue).await?);
        Ok(Found {
            topics: topics.into_iter().map(|(name, (attributes, _))| (name, attributes)).collect(),
            queues,
            subscriptions,
        })
    }

    /// Makes the changes, each after those that it depends on.
    pub async fn change(
        &self,
        account: &Account,
        changes: &[AwsChange],
        step: &(dyn Fn() + Sync),
    ) -> Result<(), Failure> {
        for rank in 0..=2 {
            let now: Vec<_> = changes.iter().filter(|change| change.rank() == rank).cloned().collect();
            // A new queue can be used after a second.
            let has_new_queue = now.iter().any(|change| matches!(change, AwsChange::Queue { exists: false, .. }));
            let made = stream::iter(now).map(async |change| self.change_one(account, &change).await);
            made.buffer_unordered(CONCURRENCY).inspect(|_| step()).try_collect::<()>().await?;
            if has_new_queue {
                tokio::time::sleep(self.delays(account).settle.min(std::time::Duration::from_secs(1))).await;
            }
        }
        Ok(())
    }

    async fn change_topic(&self, account: &Account, name: &str, exists: bool, set: &Attributes) -> Result<(), Failure> {
        let (sns, pace, arn, [attributes, tags]) =
            (&self.sns, Some(&self.other_sns), account.arn(Arn::Topic(name)), apart(set));
        let tags = tags.map(|tags| {
            Vec::from_iter(tags.into_iter().flat_map(|(key, value)| Tag::builder().key(key).value(value).build()))
        });
        if !exists {
            let request = sns.create_topic().name(name).set_attributes(attributes).set_tags(tags);
            return retried("sns:CreateTopic", name, pace, || request.clone().send()).await.map(drop);
        }
        for (key, value) in attributes.into_iter().flatten() {
            let request = sns.set_topic_attributes().topic_arn(&arn).attribute_name(key).attribute_value(value);
            retried("sns:SetTopicAttributes", name, pace, || request.clone().send()).await?;
        }
        if tags.is_some() {
            let request = sns.tag_resource().resource_arn(arn).set_tags(tags);
            retried("sns:TagResource", name, Some(&self.tagging), || request.clone().send()).await?;
        }
        Ok(())
    }

    async fn change_queue(&self, account: &Account, name: &str, exists: bool, set: &Attributes) -> Result<(), Failure> {
        let (sqs, [attributes, tags]) = (&self.sqs, apart(set));
        let attributes =
            attributes.map(|all| all.into_iter().map(|(key, value)| (key.as_str().into(), value)).collect());
        if !exists {
            let request = sqs.create_queue().queue_name(name).set_attributes(attributes).set_tags(tags);
            return retried("sqs:CreateQueue", name, None, || request.clone().send()).await.map(drop);
        }
        let url = self.queue_url(account, name).await?;
        if attributes.is_some() {
            let request = sqs.set_queue_attributes().queue_url(&url).set_attributes(attributes);
            retried("sqs:SetQueueAttributes", name, None, || request.clone().send()).await?;
        }
        if tags.is_some() {
            let request = sqs.tag_queue().queue_url(url).set_tags(tags);
            retried("sqs:TagQueue", name, Some(&self.queue_tagging), || request.clone().send()).await?;
        }
        Ok(())
    }

    async fn change_one(&self, account: &Account, change: &AwsChange) -> Result<(), Failure> {
        let (sns, pace) = (&self.sns, Some(&self.other_sns));
        match change {
            AwsChange::Topic { name, exists, set } => self.change_topic(account, name, *exists, set).await?,
            AwsChange::Queue { name, exists, set } => self.change_queue(account, name, *exists, set).await?,
            AwsChange::Subscription { topic, queue, arn: None, set } => {
                let request = sns
                    .subscribe()
                    .topic_arn(account.arn(Arn::Topic(topic)))
                    .protocol("sqs")
                    .endpoint(account.arn(Arn::Queue(queue)));
                retried("sns:Subscribe", topic, Some(&self.subscribing), || {
                    request.clone().set_attributes(Some(set.clone())).send()
                })
                .await?;
            }
            AwsChange::Subscription { topic, arn: Some(arn), set, .. } => {
                for (key, value) in std::collections::BTreeMap::from_iter(set) {
                    let request = sns
                        .set_subscription_attributes()
                        .subscription_arn(arn)
                        .attribute_name(key)
                        .attribute_value(value);
                    retried("sns:SetSubscriptionAttributes", topic, pace, || request.clone().send()).await?;
                }
            }
            AwsChange::Unsubscribe { topic, arn, .. } => {
                existing(
                    retried("sns:Unsubscribe", topic, Some(&self.subscribing), || {
                        sns.unsubscribe().subscription_arn(arn).send()
                    })
                    .await,
                )?;
            }
        }
        Ok(())
    }

    /// Deletes a topic with its subscriptions, or a queue with its messages, if it exists.
    pub async fn delete(&self, account: &Account, resource: Arn<'_>) -> Result<(), Failure> {
        let deleted = async {
            match resource {
                Arn::Topic(name) => {
                    let call = || self.sns.delete_topic().topic_arn(account.arn(resource)).send();
                    retried("sns:DeleteTopic", name, Some(&self.other_sns), call).await.map(drop)
                }
                Arn::Queue(name) => {
                    let url = self.queue_url(account, name).await?;
                    retried("sqs:DeleteQueue", name, None, || self.sqs.delete_queue().queue_url(&url).send())
                        .await
                        .map(drop)
                }
            }
        };
        existing(deleted.await).map(drop)
    }
}
