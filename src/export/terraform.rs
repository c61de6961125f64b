//! Terraform and OpenTofu, laid out as their formatter would.

use std::fmt::Write;

use serde_json::{Value as Json, json};

use super::{alarms::alarms, cloudformation, fingerprint::fingerprint};
use crate::{
    mapping::Tags,
    plan::{Arn, Resources},
};

/// The only key of an object that stands for an expression. No attribute can have this name.
const EXPRESSION: &str = "$expression";

const HEADER: &str = r#"# Written by `hopgate export terraform`. With provision: false under aws: in the mapping,
# hopgate checks these resources and never changes them.

terraform {
  required_providers {
    aws = {
      source  = "registry.terraform.io/hashicorp/aws"
      version = ">= 6.8"
    }
  }
}
"#;

fn label(name: &str) -> String {
    // An AWS name has a dot only before `fifo`, and a label cannot start with a digit or a dash.
    format!(
        "hopgate_{}",
        name.strip_suffix(".fifo").map_or(name.into(), |stem| format!("{stem}_fifo_{}", fingerprint(name)))
    )
}

fn expression(text: String) -> Json {
    json!({EXPRESSION: text})
}

fn arn(resources: &Resources, resource: Arn) -> Json {
    expression(match resource {
        Arn::Topic(name) if resources.topics[name].is_large() => {
            format!("aws_cloudformation_stack.{}.outputs.Arn", label(name))
        }
        Arn::Topic(name) => format!("aws_sns_topic.{}.arn", label(name)),
        Arn::Queue(name) => format!("aws_sqs_queue.{}.arn", label(name)),
    })
}

/// An object that stays one, where others become JSON text.
fn map(value: &Json) -> Json {
    expression(hcl(value))
}

fn tags(tags: &Tags) -> Option<(&'static str, Json)> {
    (!tags.is_empty()).then(|| ("tags", map(&json!(tags))))
}

fn hcl(value: &Json) -> String {
    let join = |parts: Vec<String>| parts.join(", ");
    match value {
        Json::Array(items) => format!("[{}]", join(items.iter().map(hcl).collect())),
        Json::Object(entries) => match entries.get(EXPRESSION).and_then(Json::as_str) {
            Some(expression) => expression.into(),
            None => format!(
                "{{ {} }}",
                join(entries.iter().map(|(key, value)| format!("{} : {}", hcl(&json!(key)), hcl(value))).collect())
            ),
        },
        // `${` and `%{` would start a template. As code points, no `$` or `%` before them matters.
        scalar => scalar.to_string().replace("${", "\\u0024{").replace("%{", "\\u0025{"),
    }
}

/// The provider's name for an attribute.
fn argument(attribute: &str) -> String {
    match attribute {
        "MessageRetentionPeriod" => "message_retention_seconds".into(),
        "VisibilityTimeout" => "visibility_timeout_seconds".into(),
        "ReceiveMessageWaitTimeSeconds" => "receive_wait_time_seconds".into(),
        _ => attribute.chars().fold(String::new(), |mut name, c| {
            name.extend((c.is_uppercase() && !name.is_empty()).then_some('_').into_iter().chain(c.to_lowercase()));
            name
        }),
    }
}

fn block<'a>(text: &mut String, kind: &str, label: &str, attributes: impl IntoIterator<Item = (&'a str, Json)>) {
    let rendered = |value: Json| {
        if value.is_object() && value.get(EXPRESSION).is_none() {
            format!("jsonencode({})", hcl(&value))
        } else {
            hcl(&value)
        }
    };
    let lines: Vec<_> = attributes.into_iter().map(|(name, value)| (argument(name), rendered(value))).collect();
    let width = lines.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    let _ = writeln!(text, "\nresource \"{kind}\" \"{label}\" {{");
    lines.iter().for_each(|(name, value)| _ = writeln!(text, "  {name:width$} = {value}"));
    if kind == "aws_sqs_queue" {
        *text += "\n  lifecycle {\n    prevent_destroy = true\n  }\n";
    }
    *text += "}\n";
}

/// With `notified`, there are alarms too, which tell those topics.
pub fn terraform(resources: &Resources, notified: Option<&[String]>) -> String {
    let (mut text, arn) = (HEADER.to_owned(), |resource: Arn| arn(resources, resource));
    for (name, topic) in &resources.topics {
        if topic.is_large() {
            text += "\n# The provider cannot set a topic's largest message, and CloudFormation can.";
            let template = json!({"Resources": {"Topic": cloudformation::topic(name, topic)}, "Outputs": {"Arn": {"Value": {"Ref": "Topic"}}}});
            let arguments =
                [("name", json!(format!("hopgate-topic-{}", fingerprint(name)))), ("template_body", template)];
            block(&mut text, "aws_cloudformation_stack", &label(name), arguments);
        } else {
            let arguments = [("name", json!(name))].into_iter().chain(topic.attributes()).chain(tags(&topic.tags));
            block(&mut text, "aws_sns_topic", &label(name), arguments);
        }
    }
    for alarm in alarms(resources).filter(|_| notified.is_some()) {
        let dimensions = ("dimensions", map(&json!({alarm.dimension: alarm.resource})));
        let arguments = alarm.properties(notified.unwrap_or_default()).into_iter().chain([dimensions]);
        block(&mut text, "aws_cloudwatch_metric_alarm", &label(&alarm.name().replace('.', "_")), arguments);
    }
    for (name, queue) in &resources.queues {
        let mut attributes = queue.attributes(name, &arn);
        let policy = attributes.remove("Policy");
        let size = attributes.remove("MaximumMessageSize").map(|size| ("max_message_size", size));
        block(
            &mut text,
            "aws_sqs_queue",
            &label(name),
            [("name", json!(name))].into_iter().chain(attributes).chain(size).chain(tags(&queue.tags)),
        );
        if let Some(policy) = policy {
            let url = expression(format!("aws_sqs_queue.{}.url", label(name)));
            block(&mut text, "aws_sqs_queue_policy", &label(name), [("queue_url", url), ("policy", policy)]);
        }
    }
    for ((topic, queue), subscription) in &resources.subscriptions {
        let ends =
            [("topic_arn", arn(Arn::Topic(topic))), ("protocol", json!("sqs")), ("endpoint", arn(Arn::Queue(queue)))];
        let policies =
            [queue, &subscription.dead_letters].map(|name| expression(format!("aws_sqs_queue_policy.{}", label(name))));
        let attributes = ends.into_iter().chain(subscription.attributes(&arn)).chain([("depends_on", json!(policies))]);
        block(&mut text, "aws_sns_topic_subscription", &format!("{}_{}", label(queue), fingerprint(topic)), attributes);
    }
    text
}
