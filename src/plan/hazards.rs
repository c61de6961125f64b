//! Settings of a queue under which hopgate could cause a loss. Commands refuse them, and the gateway
//! goes on looking for them.

use serde_json::json;

use super::names::{NO_DELIVERY_LIMIT, Names};
use crate::{
    mapping::{MirrorBound, Side},
    problem::Problem,
    topology::{Arguments, BindingInfo, NewPolicy, QueueInfo, Topology},
};

const OWN_QUEUES: &str = r"^hopgate\.(verify\.[^.]+\.)?(live\.|mirror\.|parked$)";

/// The names of the policies that hopgate adds: for its own queues, and with a taken queue's name, for that.
const OWN_POLICY: &str = "hopgate";
const TAKE_POLICY: &str = "hopgate-take-";
pub const FIX_POLICIES: &str = "add --fix-policies to apply, cutover or promote, or import the output of `hopgate export policies` in the management UI";

/// A problem, and the policy that ends it if one can.
type Hazard = (Problem, Option<NewPolicy>);

fn no_limit() -> Arguments {
    Arguments::from_iter([("delivery-limit".into(), json!(NO_DELIVERY_LIMIT))])
}

/// A policy under which this queue of hopgate's could drop or hide messages, or refuse a producer's.
pub fn harmful_policy(topology: &Topology, declared: &QueueInfo) -> Option<Problem> {
    own_queue_hazard(topology, declared).map(|(problem, _)| problem)
}

fn own_queue_hazard(topology: &Topology, declared: &QueueInfo) -> Option<Hazard> {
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
    let fix = settings.overriding(by_operator.is_some(), OWN_POLICY.into(), OWN_QUEUES.into(), no_limit());
    Some((Problem::new(format!("the policy {:?} sets {key}, so {harm}", policy.name), FIX_POLICIES), Some(fix)))
}

/// Why hopgate must not consume this queue at all. `former` has the bindings that its handover removed.
pub fn untakeable(topology: &Topology, queue: &QueueInfo, former: &[BindingInfo]) -> Option<Problem> {
    take_hazard(topology, queue, former).map(|(problem, _)| problem)
}

fn take_hazard(topology: &Topology, queue: &QueueInfo, former: &[BindingInfo]) -> Option<Hazard> {
    const STAY: &str = "leave it at rabbitmq or mirror";
    if queue.kind() == "stream" {
        return Some((Problem::new("it is a stream, whose consumers each read everything", STAY), None));
    }
    if queue.exclusive || queue.auto_delete {
        return Some((
            Problem::new("it is exclusive or auto-delete, so it lives and dies with its consumer", STAY),
            None,
        ));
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
        return Some((Problem::new(cause, remedy), None));
    }
    // No policy can raise a fixed limit, so what exceeds it is kept instead.
    let keep = || Arguments::from_iter([("dead-letter-exchange".into(), json!("hopgate.parked"))]);
    let change = if is_fixed { keep() } else { no_limit() };
    // Only one policy applies to a queue, so the new one repeats the one that is in force.
    let mut definition = settings.policy.map(|policy| policy.definition.clone()).unwrap_or_default();
    definition.extend(change);
    let (name, pattern) = (format!("{TAKE_POLICY}{}", queue.name), format!("^{}$", fancy_regex::escape(&queue.name)));
    Some((Problem::new(cause, FIX_POLICIES), Some(settings.overriding(false, name, pattern, definition))))
}

/// The policies that make hopgate's own queues safe, and let it take from these queues.
/// Each queue comes with the bindings that its handover removed.
pub fn policy_fixes<'a>(
    names: &Names,
    topology: &Topology,
    taken: impl Iterator<Item = (&'a String, Vec<BindingInfo>)>,
) -> Vec<NewPolicy> {
    let new_tap =
        |side, bound, is_replicated| names.tap_queue(&names.tap_name(side, "any", 0), bound, is_replicated, false);
    let mirror = new_tap(Side::Mirror, Some(MirrorBound::default()), topology.nodes.is_cluster());
    let own = [names.parking_queue(), new_tap(Side::Live, None, true), mirror];
    let mut fixes = Vec::from_iter(own.iter().filter_map(|queue| own_queue_hazard(topology, queue)?.1));
    fixes.sort_by_key(|fix| fix.is_operator);
    fixes.dedup();
    fixes.extend(taken.filter_map(|(name, former)| take_hazard(topology, topology.queues.get(name)?, &former)?.1));
    fixes
}

/// The policies that hopgate added or asked for, each with whether it is an operator policy.
pub fn added_policies(topology: &Topology) -> Vec<(String, bool)> {
    let ours = topology.policies.all().filter(|(policy, _)| {
        policy.name == OWN_POLICY && policy.pattern.starts_with("^hopgate") || policy.name.starts_with(TAKE_POLICY)
    });
    ours.map(|(policy, is_operator)| (policy.name.clone(), is_operator)).collect()
}
