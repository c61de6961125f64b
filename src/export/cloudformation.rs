//! CloudFormation, as JSON.

use serde_json::{Map, Value as Json, json};

use super::{alarms::alarms, fingerprint::fingerprint};
use crate::mapping::Tags;
use crate::plan::{Arn, Resources, TopicSpec};
use crate::problem::Problem;

const MAX_RESOURCES: usize = 500;

fn logical_id(kind: &str, name: &str) -> String {
    let letters: String = name.chars().filter(char::is_ascii_alphanumeric).take(100).collect();
    format!("{kind}{letters}{}", fingerprint(name))
}

/// The policy as a string, which CloudFormation passes on untouched. `${` and `{{` would mean
/// something to it, and occur only inside JSON strings, where an escape can stand for them.
fn opaque(policy: &Json) -> Json {
    policy.to_string().replace("${", "\\u0024{").replace("{{", "\\u007b\\u007b").into()
}

fn tags(tags: &Tags) -> Option<(&'static str, Json)> {
    (!tags.is_empty()).then(|| ("Tags", tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect()))
}

pub(super) fn topic(name: &str, topic: &TopicSpec) -> Json {
    let mut properties = topic.attributes();
    // CloudFormation takes a number as text too, and LocalStack only so.
    properties.entry("MaximumMessageSize").and_modify(|size| *size = size.to_string().into());
    properties.extend(tags(&topic.tags).into_iter().chain([("TopicName", json!(name))]));
    json!({"Type": "AWS::SNS::Topic", "Properties": properties})
}

/// The topics and queues that `included` accepts, with those queues' subscriptions. A resource that
/// is left out is named by its ARN, so that a large mapping can be several stacks. With `notified`,
/// there are alarms too, which tell those topics.
pub fn cloudformation(
    resources: &Resources,
    included: &dyn Fn(&str) -> bool,
    notified: Option<&[String]>,
) -> Result<Json, Problem> {
    let arn = |resource: Arn| match resource {
        Arn::Topic(name) if included(name) => json!({"Ref": logical_id("Topic", name)}),
        Arn::Queue(name) if included(name) => json!({"Fn::GetAtt": [logical_id("Queue", name), "Arn"]}),
        Arn::Topic(name) => {
            json!({"Fn::Sub": format!("arn:${{AWS::Partition}}:sns:${{AWS::Region}}:${{AWS::AccountId}}:{name}")})
        }
        Arn::Queue(name) => {
            json!({"Fn::Sub": format!("arn:${{AWS::Partition}}:sqs:${{AWS::Region}}:${{AWS::AccountId}}:{name}")})
        }
    };
    let mut all = Map::new();
    for (name, spec) in resources.topics.iter().filter(|(name, _)| included(name)) {
        all.insert(logical_id("Topic", name), topic(name, spec));
    }
    for alarm in alarms(resources).filter(|alarm| notified.is_some() && included(alarm.resource)) {
        let mut properties = alarm.properties(notified.unwrap_or_default());
        properties.insert("Dimensions", json!([{"Name": alarm.dimension, "Value": alarm.resource}]));
        all.insert(
            logical_id("Alarm", &alarm.name()),
            json!({"Type": "AWS::CloudWatch::Alarm", "Properties": properties}),
        );
    }
    for (name, queue) in resources.queues.iter().filter(|(name, _)| included(name)) {
        let mut properties = queue.attributes(name, &arn);
        if let Some(policy) = properties.remove("Policy") {
            let properties = json!({"Queues": [{"Ref": logical_id("Queue", name)}], "PolicyDocument": policy});
            all.insert(logical_id("Policy", name), json!({"Type": "AWS::SQS::QueuePolicy", "Properties": properties}));
        }
        properties.extend(tags(&queue.tags).into_iter().chain([("QueueName", json!(name))]));
        let queue = json!({"Type": "AWS::SQS::Queue", "DeletionPolicy": "Retain", "UpdateReplacePolicy": "Retain", "Properties": properties});
        all.insert(logical_id("Queue", name), queue);
    }
    for ((topic, queue), subscription) in resources.subscriptions.iter().filter(|((_, queue), _)| included(queue)) {
        let mut properties = subscription.attributes(&arn);
        properties.entry("FilterPolicy").and_modify(|filter| *filter = opaque(filter));
        properties.extend([
            ("TopicArn", arn(Arn::Topic(topic))),
            ("Protocol", json!("sqs")),
            ("Endpoint", arn(Arn::Queue(queue))),
        ]);
        let policies: Vec<_> = [queue, &subscription.dead_letters]
            .into_iter()
            .filter(|name| included(name))
            .map(|name| logical_id("Policy", name))
            .collect();
        let id = logical_id("Subscription", &format!("{queue} {topic}"));
        all.insert(id, json!({"Type": "AWS::SNS::Subscription", "DependsOn": policies, "Properties": properties}));
    }
    match all.len() {
        0 => Err(Problem::new("there is nothing to export", "add an exchange or a queue, or widen --only")),
        count if count > MAX_RESOURCES => Err(Problem::new(
            format!("this is {count} resources, and a stack holds {MAX_RESOURCES}"),
            "export several stacks with --only PATTERN, the topics first, or use terraform",
        )),
        _ => Ok(
            json!({"AWSTemplateFormatVersion": "2010-09-09", "Description": "Topics, queues and subscriptions for hopgate", "Resources": all}),
        ),
    }
}
