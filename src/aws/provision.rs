//! Looking at topics, queues and subscriptions, and changing them.

use std::collections::{BTreeSet, HashMap};

use aws_sdk_sqs::types::QueueAttributeName;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::client::{Aws, CONCURRENCY, retried};
use crate::{
    plan::{Account, Arn, Attributes, AwsChange, Found, FoundSubscription, Sought},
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

impl Aws {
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
        let queue = async |name: String| Ok(self.queue_attributes(account, &name).await?.map(|found| (name, found)));
        let (topics, mut queues) = tokio::try_join!(
            each(owned(&sought.topics), step, async |name: String| Ok(
                existing(self.topic(account, &name).await)?.map(|found| (name, found))
            )),
            each(owned(&sought.queues), step, &queue),
        )?;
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

    async fn change_one(&self, account: &Account, change: &AwsChange) -> Result<(), Failure> {
        let (sns, sqs, pace) = (&self.sns, &self.sqs, Some(&self.other_sns));
        let for_sqs =
            |set: &Attributes| Some(set.iter().map(|(key, value)| (key.as_str().into(), value.clone())).collect());
        match change {
            AwsChange::Topic { name, exists: false, set } => {
                retried("sns:CreateTopic", name, pace, || {
                    sns.create_topic().name(name).set_attributes(Some(set.clone())).send()
                })
                .await?;
            }
            AwsChange::Topic { name, set, .. } => {
                for (key, value) in set {
                    let request = sns
                        .set_topic_attributes()
                        .topic_arn(account.arn(Arn::Topic(name)))
                        .attribute_name(key)
                        .attribute_value(value);
                    retried("sns:SetTopicAttributes", name, pace, || request.clone().send()).await?;
                }
            }
            AwsChange::Queue { name, exists: false, set } => {
                let call = || sqs.create_queue().queue_name(name).set_attributes(for_sqs(set)).send();
                retried("sqs:CreateQueue", name, None, call).await?;
            }
            AwsChange::Queue { name, set, .. } => {
                let request = sqs
                    .set_queue_attributes()
                    .queue_url(self.queue_url(account, name).await?)
                    .set_attributes(for_sqs(set));
                retried("sqs:SetQueueAttributes", name, None, || request.clone().send()).await?;
            }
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
