//! Whether SNS will deliver what it accepts. It reports success even when it cannot.

use super::{
    access::{Applies, SnsRequest},
    found::{Found, filters_on_body, has_aws_managed_key, parsed, statements},
    resources::{Account, Ends},
    snapshot::Snapshot,
    state::{Member, Tap},
};
use crate::{problem::Problem, routing::Filter};

const APPLY: &str = "run `hopgate apply`";

/// Why SNS may not deliver a tap's messages to one queue.
#[derive(Clone, Debug, PartialEq)]
pub struct Blockage {
    pub problem: Problem,
    /// False if only the dead-letter queue is affected, so that nothing can have been missed yet.
    pub misses_messages: bool,
}

/// What a check found on the way from a tap to one member.
#[derive(Clone, Debug, PartialEq)]
pub struct PathCheck {
    pub blockage: Option<Blockage>,
    /// Differs from the last check's if the way was broken and mended in between.
    pub edition: String,
    /// Whether it was repaired so recently that AWS may not have applied the repair.
    pub is_settling: bool,
}

/// A `Deny` in the queue's policy that may stop the topic. `apply` leaves it, since it is not hopgate's.
pub fn denial(found: &Found, account: &Account, topic: &str, queue: &str) -> Option<Problem> {
    let request = SnsRequest { account, topic, queue };
    let statement = statements(found.queues.get(queue)?)
        .into_iter()
        .find(|statement| statement["Effect"] == "Deny" && request.meets(statement) > Applies::No)?;
    let name = statement["Sid"].as_str().map(|id| format!(" {id:?}")).unwrap_or_default();
    Some(Problem::new(
        format!("the Deny statement{name} in the policy of {queue} may stop {topic} from sending to it"),
        r#"remove it, or exempt SNS with the condition "Bool": {"aws:PrincipalIsAWSService": "false"}"#,
    ))
}

fn queue_problem(found: &Found, account: &Account, topic: &str, queue: &str) -> Option<Problem> {
    let Some(attributes) = found.queues.get(queue) else {
        return Some(Problem::new(format!("the SQS queue {queue} does not exist"), APPLY));
    };
    let request = SnsRequest { account, topic, queue };
    let allows =
        |statement: &serde_json::Value| statement["Effect"] == "Allow" && request.meets(statement) == Applies::Yes;
    let why = if !statements(attributes).iter().any(allows) {
        "its queue policy does not let the topic send"
    } else if has_aws_managed_key(attributes) {
        "SNS cannot use its KMS key"
    } else {
        return denial(found, account, topic, queue);
    };
    Some(Problem::new(format!("{topic} cannot deliver to {queue}: {why}"), APPLY))
}

fn subscription_problem(found: &Found, ends: &Ends, label: &str) -> Option<Problem> {
    let (topic, queue) = ends;
    let cause = match found.subscriptions.get(ends).map(|found| &found.attributes) {
        _ if !found.topics.contains_key(topic) => format!("the topic {topic} does not exist"),
        None => format!("{queue} is not subscribed to {topic}"),
        Some(attributes) if parsed(attributes, "RawMessageDelivery") != true => {
            format!("{topic} cannot deliver to {queue}: its subscription is not raw")
        }
        Some(attributes) => {
            let (filter, bridged) = (parsed(attributes, "FilterPolicy"), Filter::bridged_policy(label));
            let passes =
                filter == bridged || filter["$or"].as_array().is_some_and(|branches| branches.contains(&bridged));
            if passes && !filters_on_body(attributes) {
                return None;
            }
            format!("{topic} cannot deliver to {queue}: its subscription's filter was changed")
        }
    };
    Some(Problem::new(cause, APPLY))
}

pub fn blockage(tap: &Tap, member: &Member, found: &Found, account: &Account) -> Option<Blockage> {
    let (topic, ends) = (&tap.topic, tap.path_to(member));
    let direct =
        subscription_problem(found, &ends, &member.label).or_else(|| queue_problem(found, account, topic, &ends.1));
    if let Some(problem) = direct {
        return Some(Blockage { problem, misses_messages: true });
    }
    let problem = queue_problem(found, account, topic, &found.subscriptions.get(&ends)?.dead_letter_queue()?)?;
    Some(Blockage { problem, misses_messages: false })
}

/// One result for each of the tap's members. `filter_delay` and `now` are in seconds.
pub fn check_paths(tap: &Tap, found: &Found, state: &Snapshot, filter_delay: u64, now: u64) -> Vec<PathCheck> {
    let check = |member: &Member| {
        let ends = tap.path_to(member);
        let subscribed = state.applied.subscribed.get(&ends);
        let arn = found.subscriptions.get(&ends).map(|found| &found.arn);
        let created = found.queues.get(&member.sqs_name).and_then(|queue| queue.get("CreatedTimestamp"));
        let repaired = state.repairs_seen(&ends).into_iter().map(|(_, time)| time).chain(subscribed).max();
        PathCheck {
            blockage: blockage(tap, member, found, &state.applied.account),
            edition: format!("{arn:?} {created:?} {subscribed:?}"),
            is_settling: filter_delay > 0 && repaired.is_some_and(|time| now < time + filter_delay),
        }
    };
    tap.members.iter().map(check).collect()
}
