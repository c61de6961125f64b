//! The least that hopgate needs to be allowed.

use serde_json::{Value as Json, json};

use crate::{
    mapping::{Mapping, Stage},
    plan::{Account, Arn, Resources},
};

/// A managed policy holds 6,144 characters, and lists its resources a few times.
const MAX_LIST_BYTES: usize = 1800;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The gateway, and the board that it serves.
    Run,
    /// Every other command.
    Apply,
}

/// Covers every stage, so that a cutover needs no change to it.
pub fn iam(mapping: &Mapping, account: &Account, role: Role) -> Json {
    let (layout, resources) = (&mapping.layout, Resources::of(&mapping.layout, &[Stage::Mirror, Stage::FULL]));
    let arns = |names: Vec<&String>, arn: fn(&str) -> Arn| {
        let each: Vec<_> = names.iter().map(|name| account.arn(arn(name))).collect();
        let too_long = each.iter().map(String::len).sum::<usize>() > MAX_LIST_BYTES && !layout.prefix.is_empty();
        if too_long { vec![account.arn(arn(&format!("{}*", layout.prefix)))] } else { each }
    };
    let (topics, queues) = (
        arns(resources.topics.keys().collect(), |name| Arn::Topic(name)),
        arns(resources.queues.keys().collect(), |name| Arn::Queue(name)),
    );
    let mut statements = Vec::new();
    let mut allow = |id: &str, actions: &[&str], resources: &[String]| {
        statements.extend(
            (!resources.is_empty())
                .then(|| json!({"Sid": id, "Effect": "Allow", "Action": actions, "Resource": resources})),
        );
    };
    let look = ["sns:GetTopicAttributes", "sns:ListSubscriptionsByTopic", "sns:GetSubscriptionAttributes"];
    let send = ["sqs:GetQueueUrl", "sqs:GetQueueAttributes", "sqs:SendMessage"];
    let read = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:ChangeMessageVisibility"];
    let objects = Vec::from_iter(
        mapping.aws.bucket.iter().map(|bucket| format!("arn:{}:s3:::{bucket}/hopgate/*", account.partition)),
    );
    if role == Role::Run {
        let inbound: Vec<_> = layout
            .exchanges
            .iter()
            .filter(|(_, exchange)| exchange.inbound)
            .map(|(name, _)| layout.inbound_names(name))
            .collect();
        allow("Topics", &[&look[..], &["sns:Publish"]].concat(), &topics);
        allow("Queues", &send, &queues);
        allow("Inbound", &read, &arns(inbound.iter().map(|[_, queue, _]| queue).collect(), |name| Arn::Queue(name)));
        allow("LargeBodies", &["s3:PutObject"], &objects);
    } else {
        let make_topics = [
            "sns:CreateTopic",
            "sns:SetTopicAttributes",
            "sns:Subscribe",
            "sns:SetSubscriptionAttributes",
            "sns:Unsubscribe",
        ];
        let make_queues = ["sqs:CreateQueue", "sqs:SetQueueAttributes"];
        let provision = |actions: &[&'static str]| if mapping.aws.provision { actions.to_vec() } else { Vec::new() };
        allow("Topics", &[&look[..], &provision(&make_topics)].concat(), &topics);
        allow("Queues", &[&send[..], &read, &provision(&make_queues)].concat(), &queues);
        allow("LargeBodies", &["s3:GetObject", "s3:PutObject"], &objects);
        let named = |pattern: &str, arn: fn(&str) -> Arn| account.arn(arn(&format!("{}{pattern}", layout.prefix)));
        allow(
            "Finish",
            &["sqs:DeleteQueue"],
            &Vec::from_iter(mapping.aws.provision.then(|| named("*-mirror*", |name| Arn::Queue(name)))),
        );
        let rehearse = [
            &look[..],
            &make_topics,
            &["sns:Publish", "sns:DeleteTopic", "sqs:DeleteQueue"],
            &send,
            &read,
            &make_queues,
        ]
        .concat();
        allow(
            "Verify",
            &rehearse,
            &[named("verify-*", |name| Arn::Topic(name)), named("verify-*", |name| Arn::Queue(name))],
        );
    }
    json!({"Version": "2012-10-17", "Statement": statements})
}
