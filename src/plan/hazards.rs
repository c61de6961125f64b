//! Settings of a queue under which hopgate could cause a loss. Commands refuse them, and the gateway
//! goes on looking for them.

use serde_json::json;

use super::names::NO_DELIVERY_LIMIT;
use crate::{
    problem::Problem,
    topology::{Arguments, BindingInfo, QueueInfo, Topology},
};

const OWN_QUEUES: &str = r"^hopgate\.(verify\.[^.]+\.)?(live\.|mirror\.|parked$)";

fn no_limit() -> Arguments {
    Arguments::from_iter([("delivery-limit".into(), json!(NO_DELIVERY_LIMIT))])
}

/// A policy under which this queue of hopgate's could drop or hide messages, or refuse a producer's.
pub fn harmful_policy(topology: &Topology, declared: &QueueInfo) -> Option<Problem> {
    let settings = topology.settings(topology.queues.get(&declared.name).unwrap_or(declared));
    let (key, harm) = if declared.arguments.contains_key("x-max-length") {
        settings.policy_rejects_publishes().then_some(("overflow", "a full mirror tap would refuse your publishes"))?
    } else if settings.delays_returns() {
        ("delayed-retry-type", "it could look empty while it holds messages")
    } else {
        let limits = ["max-length", "max-length-bytes", "message-ttl", "expires"];
        let key = limits.into_iter().find(|key| settings.number(key).is_some());
        (key.or(settings.delivery_limit_in_reach().map(|_| "delivery-limit"))?, "it could drop messages")
    };
    let by_operator = settings.operator_policy.filter(|policy| policy.definition.contains_key(key));
    let policy = by_operator.or(settings.policy)?;
    let command = settings.override_command(by_operator.is_some(), "hopgate", OWN_QUEUES, no_limit());
    Some(Problem::new(
        format!("the policy {:?} sets {key}, so {harm}", policy.name),
        format!("exempt hopgate's queues: {command}"),
    ))
}

/// Why hopgate must not consume this queue at all. `former` has the bindings that its handover removed.
pub fn untakeable(topology: &Topology, queue: &QueueInfo, former: &[BindingInfo]) -> Option<Problem> {
    const STAY: &str = "leave it at rabbitmq or mirror";
    if queue.kind() == "stream" {
        return Some(Problem::new("it is a stream, whose consumers each read everything", STAY));
    }
    if queue.exclusive || queue.auto_delete {
        return Some(Problem::new("it is exclusive or auto-delete, so it lives and dies with its consumer", STAY));
    }
    let settings = topology.settings(queue);
    let limit = settings.delivery_limit_in_reach().filter(|_| !topology.keeps_dead_letters(queue, former))?;
    let cause =
        format!("it drops a message after {limit} redeliveries, and hopgate's restarts would count towards that");
    let is_fixed = queue.arguments.contains_key("x-delivery-limit")
        || settings.operator_policy.is_some_and(|policy| policy.definition.contains_key("delivery-limit"));
    if is_fixed && let Some(exchange) = queue.arguments.get("x-dead-letter-exchange") {
        let remedy =
            format!("no policy can raise that limit, so bind a queue to {exchange} that gets all of its dead letters");
        return Some(Problem::new(cause, remedy));
    }
    let (how, change) = match is_fixed {
        true => (
            "no policy can raise that limit, so keep what exceeds it",
            Arguments::from_iter([("dead-letter-exchange".into(), json!("hopgate.parked"))]),
        ),
        false => ("lift the limit", no_limit()),
    };
    // Only one policy applies to a queue, so the new one repeats the one that is in force.
    let mut definition = settings.policy.map(|policy| policy.definition.clone()).unwrap_or_default();
    definition.extend(change);
    let (name, pattern) = (format!("hopgate-take-{}", queue.name), format!("^{}$", fancy_regex::escape(&queue.name)));
    Some(Problem::new(cause, format!("{how}: {}", settings.override_command(false, &name, &pattern, definition))))
}
