//! The CloudWatch alarms that catch what hopgate cannot see.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::plan::Resources;

pub struct Alarm<'a> {
    /// The topic or queue, and the dimension that names it.
    pub resource: &'a str,
    pub dimension: &'static str,
    namespace: &'static str,
    metric: &'static str,
    statistic: &'static str,
}

impl Alarm<'_> {
    pub fn name(&self) -> String {
        format!("{}-{}", &self.resource[..self.resource.len().min(200)], self.metric)
    }

    /// By their AWS names, without the dimension. `notified` has the ARNs of the topics that are told.
    pub fn properties(&self, notified: &[String]) -> BTreeMap<&'static str, Json> {
        BTreeMap::from([
            ("AlarmName", json!(self.name())),
            ("AlarmActions", json!(notified)),
            ("Namespace", json!(self.namespace)),
            ("MetricName", json!(self.metric)),
            ("Statistic", json!(self.statistic)),
            ("Period", json!(300)),
            ("EvaluationPeriods", json!(1)),
            ("ComparisonOperator", json!("GreaterThanThreshold")),
            ("Threshold", json!(0)),
            ("TreatMissingData", json!("notBreaching")),
        ])
    }
}

/// For each topic's failed deliveries, and each dead-letter queue's depth.
pub fn alarms(resources: &Resources) -> impl Iterator<Item = Alarm<'_>> {
    let failures = resources.topics.keys().flat_map(|resource| {
        ["NumberOfNotificationsFailed", "NumberOfNotificationsFailedToRedriveToDlq"].map(|metric| Alarm {
            resource,
            dimension: "TopicName",
            namespace: "AWS/SNS",
            metric,
            statistic: "Sum",
        })
    });
    failures.chain(resources.queues.values().filter_map(|queue| queue.redrive.as_ref()).map(|(resource, _)| Alarm {
        resource,
        dimension: "QueueName",
        namespace: "AWS/SQS",
        metric: "ApproximateNumberOfMessagesVisible",
        statistic: "Maximum",
    }))
}
