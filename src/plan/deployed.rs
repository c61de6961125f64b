//! What a rehearsal's queue takes over from the deployed queue that it stands for.

use serde_json::{Value as Json, json};

use super::{
    access::{Applies, SnsRequest},
    found::{Attributes, has_aws_managed_key, kms_key, statements},
    resources::{Account, Arn, DELIVERY_STATEMENT, QueueSpec, TLS_STATEMENT},
};

/// Gives the copy the deployed queue's key, and those of its statements that concern SNS. They are
/// narrowed to sending, so that none keeps the rehearsal from reading or deleting the copy.
/// Each pair is a deployed name and that of its copy.
pub fn imitate(
    copy: &mut QueueSpec,
    deployed: &Attributes,
    account: &Account,
    (queue, copied): (&str, &str),
    topics: &[(&str, &str)],
) {
    copy.kms_key = copy.kms_key.take().or(kms_key(deployed).filter(|_| !has_aws_managed_key(deployed)).cloned());
    let concerns_sns = |statement: &Json| {
        topics.iter().any(|(topic, _)| SnsRequest { account, topic, queue }.meets(statement) > Applies::No)
    };
    let is_foreign = |statement: &Json| statement["Sid"] != DELIVERY_STATEMENT && statement["Sid"] != TLS_STATEMENT;
    let quoted = |topic: &str| json!(account.arn(Arn::Topic(topic))).to_string();
    let renamed = statements(deployed).into_iter().filter(is_foreign).filter(concerns_sns).filter_map(|statement| {
        let text =
            topics.iter().fold(statement.to_string(), |text, (from, to)| text.replace(&quoted(from), &quoted(to)));
        let mut statement: serde_json::Map<_, _> = serde_json::from_str(&text).ok()?;
        statement.retain(|element, _| element != "NotAction" && element != "NotResource");
        statement.extend([
            ("Action".into(), json!("sqs:SendMessage")),
            ("Resource".into(), json!(account.arn(Arn::Queue(copied)))),
        ]);
        Some(statement.into())
    });
    copy.copied_statements = renamed.collect();
}
