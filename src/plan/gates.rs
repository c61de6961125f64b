//! What must hold before anything is changed.

use serde_json::json;

use super::{Applied, Finding, OwnQueue, Seen, drift, names::NO_DELIVERY_LIMIT};
use crate::{
    mapping::{Paths, Producers, Side, Stage},
    topology::{Arguments, QueueInfo, Topology, shell_quote},
};

/// A delivery limit that crashes and outages will not reach.
const SAFE_DELIVERY_LIMIT: i64 = 10_000;

struct Gates<'a> {
    paths: &'a Paths<'a>,
    seen: &'a Seen<'a>,
    refusals: &'a mut Vec<Finding>,
}

pub fn check(paths: &Paths, next: &Applied, seen: &Seen, refusals: &mut Vec<Finding>) {
    let mut gates = Gates { paths, seen, refusals };
    gates.exchanges(next);
    gates.removals();
    paths.layout.queues.keys().for_each(|name| gates.queue(name));
    let taps = next.taps.iter().filter(|tap| tap.side == Side::Live).map(|tap| tap.declaration(seen.names));
    // One policy usually covers them all, and one command fixes it.
    if let Some(finding) =
        [seen.names.parking_queue()].into_iter().chain(taps).find_map(|queue| lossy_policy(seen, &queue))
    {
        refusals.push(finding);
    }
}

fn no_limit() -> Arguments {
    Arguments::from_iter([("delivery-limit".into(), json!(NO_DELIVERY_LIMIT))])
}

/// A policy that would let a queue of ours drop or expire messages.
fn lossy_policy(seen: &Seen, queue: &OwnQueue) -> Option<Finding> {
    let settings = seen.topology.settings(queue);
    let limited =
        settings.delivery_limit().is_some_and(|limit| limit < SAFE_DELIVERY_LIMIT).then_some("delivery-limit");
    let key = ["max-length", "max-length-bytes", "message-ttl", "expires"]
        .into_iter()
        .find(|key| settings.number(key).is_some())
        .or(limited)?;
    let by_operator = settings.operator_policy.filter(|policy| policy.definition.contains_key(key));
    let policy = by_operator.or(settings.policy)?;
    let command = settings.override_command(
        by_operator.is_some(),
        "hopgate",
        r"^hopgate\.(verify\.[^.]+\.)?(live\.|parked$)",
        no_limit(),
    );
    Some(Finding::new(
        &queue.name,
        format!("the policy {:?} sets {key}, so it could drop messages", policy.name),
        format!("exempt hopgate's queues: {command}"),
    ))
}

/// Why hopgate must not consume this queue at all, and what to do instead.
pub fn untakeable(topology: &Topology, queue: &QueueInfo) -> Option<(String, String)> {
    let stay = || "leave it at rabbitmq or mirror".to_owned();
    if queue.kind() == "stream" {
        return Some(("it is a stream, whose consumers each read everything".into(), stay()));
    }
    if queue.exclusive || queue.auto_delete {
        return Some(("it is exclusive or auto-delete, so it lives and dies with its consumer".into(), stay()));
    }
    let settings = topology.settings(queue);
    let limit = settings
        .delivery_limit()
        .filter(|limit| *limit < SAFE_DELIVERY_LIMIT && !topology.keeps_dead_letters(queue))?;
    // Only one policy applies to a queue, so the new one repeats the present one.
    let mut definition = settings.policy.map(|policy| policy.definition.clone()).unwrap_or_default();
    let fixed = queue.arguments.contains_key("x-delivery-limit")
        || settings.operator_policy.is_some_and(|policy| policy.definition.contains_key("delivery-limit"));
    let (how, change) = match fixed {
        true => (
            "no policy can raise that limit, so keep what exceeds it",
            Arguments::from_iter([("dead-letter-exchange".into(), json!("hopgate.parked"))]),
        ),
        false => ("lift the limit", no_limit()),
    };
    definition.extend(change);
    let command = settings.override_command(
        false,
        &format!("hopgate-take-{}", queue.name),
        &format!("^{}$", fancy_regex::escape(&queue.name)),
        definition,
    );
    Some((
        format!("it drops a message after {limit} redeliveries, and hopgate's restarts would count towards that"),
        format!("{how}: {command}"),
    ))
}

impl Gates<'_> {
    fn refuse(&mut self, about: &str, text: impl Into<String>, remedy: impl Into<String>) {
        self.refusals.push(Finding::new(about, text, remedy));
    }

    fn exchanges(&mut self, next: &Applied) {
        let (layout, before) = (self.paths.layout, &self.seen.applied.layout);
        for (name, exchange) in &layout.exchanges {
            let needed = exchange.inbound || next.taps.iter().any(|tap| tap.exchange == *name && !tap.retired);
            match self.seen.topology.kind(name) {
                None if needed => self.refuse(
                    name,
                    "the broker has no such exchange, and hopgate never declares yours",
                    "check the name and the virtual host, or start the application that declares it",
                ),
                Some(kind) if needed && kind != exchange.kind => self.refuse(
                    name,
                    format!("the broker has it as {kind}, not {}", exchange.kind),
                    "correct its type in the mapping",
                ),
                _ => {}
            }
            let Some(old) = before.exchanges.get(name) else { continue };
            let tapped = self.seen.applied.taps.iter().any(|tap| tap.exchange == *name);
            let in_use = tapped || old.inbound || old.producers == Producers::Native;
            if in_use && (old.order() != exchange.order() || before.topic_name(name) != layout.topic_name(name)) {
                let text =
                    format!("its topic {} is in use, so its name and order_by are fixed", before.topic_name(name));
                self.refuse(name, text, "restore them, or first move its queues back to rabbitmq");
            }
            if exchange.producers == Producers::Native && old.producers != Producers::Native {
                self.going_native(name);
            }
        }
    }

    /// Native producers reach only the queues whose filters are in force.
    fn going_native(&mut self, exchange: &str) {
        let layout = self.paths.layout;
        let topic = layout.topic_name(exchange);
        let fed = self
            .seen
            .topology
            .queue_bindings
            .iter()
            .filter(|(_, bindings)| bindings.iter().any(|binding| binding.source == exchange));
        for (queue, _) in
            fed.filter(|(queue, _)| !layout.queues.contains_key(*queue) && !crate::topology::is_ours(queue))
        {
            self.refuse(
                exchange,
                format!("the queue {queue:?} is bound to it, and is not in the mapping"),
                "move that queue too, or unbind it",
            );
        }
        for (name, _) in layout.queues.iter().filter(|(_, queue)| self.paths.native(queue).contains_key(exchange)) {
            self.settled(name, &topic);
        }
    }

    fn settled(&mut self, queue: &str, topic: &str) {
        let Seen { applied, now, filter_delay, .. } = self.seen;
        let since = applied.subscribed_at(topic, &self.paths.layout.queue_name(queue, Side::Live)).unwrap_or(*now);
        let wait = (since + filter_delay).saturating_sub(*now);
        if wait > 0 {
            let remedy = format!("apply with the queue at 100%, and try again in {} minutes", wait.div_ceil(60));
            self.refuse(
                queue,
                format!("AWS takes up to 15 minutes to apply the filter of its new subscription to {topic}"),
                remedy,
            );
        }
    }

    fn removals(&mut self) {
        let before = &self.seen.applied.layout;
        for (name, old) in before.queues.iter().filter(|(name, _)| !self.paths.layout.queues.contains_key(*name)) {
            let idle = old.stage <= Stage::Mirror
                || old.stage == Stage::Sqs && old.bindings.is_empty() && !self.seen.topology.queues.contains_key(name);
            if !idle {
                let remedy = "put it back, and first apply stage rabbitmq or, if it exists only on SQS, no bindings";
                self.refuse(name, format!("it is at {}, and the mapping no longer has it", old.stage), remedy);
            }
        }
    }

    fn queue(&mut self, name: &str) {
        let (layout, Seen { applied, topology, .. }) = (self.paths.layout, self.seen);
        let (queue, was) = (&layout.queues[name], applied.stage(name));
        let old = applied.layout.queues.get(name);
        let rebinds = old.is_some_and(|old| applied.layout.rules(&old.bindings) != layout.rules(&queue.bindings));
        if was > Stage::Mirror {
            let identity = |layout: &crate::mapping::Layout| {
                (layout.queue_name(name, Side::Live), layout.order(&layout.queues[name]).cloned())
            };
            if identity(&applied.layout) != identity(layout) {
                let text = format!(
                    "its SQS queue {} is in use, so its name and order_by are fixed",
                    identity(&applied.layout).0
                );
                self.refuse(name, text, format!("restore them, or first run `hopgate rollback {}`", shell_quote(name)));
            }
        }
        if was == Stage::Sqs && queue.stage != Stage::Sqs && rebinds {
            self.refuse(name, "its bindings and its stage both change", "apply one, and then the other");
        }
        let Some(real) = topology.queues.get(name) else {
            let only_on_sqs = queue.stage == Stage::Sqs || queue.stage == Stage::RabbitMq && was != Stage::Sqs;
            if !only_on_sqs {
                self.refuse(
                    name,
                    "the broker has no such queue, and hopgate never declares yours",
                    "start the application that declares it, or use stage sqs for a queue that exists only on SQS",
                );
            }
            return;
        };
        let advances = queue.stage > was;
        // A mirror tap with a binding of its own would change what producers see returned.
        if (advances || rebinds && queue.stage == Stage::Mirror) && applied.switch_of(name).is_none() {
            self.refusals.extend(drift::findings(
                name,
                drift::compare(layout, &queue.bindings, topology, topology.bindings_of(name)),
            ));
        }
        let unmappable = topology
            .bindings_of(name)
            .iter()
            .find_map(|binding| Some((&binding.source, topology.rule(binding).err()?)));
        if let Some((source, why)) =
            unmappable.filter(|_| advances && matches!(queue.stage, Stage::Mirror | Stage::Sqs))
        {
            self.refuse(name, format!("no tap can copy its binding on {source:?}: {why}"), "use a share or 100%");
        }
        if queue.stage > Stage::Mirror {
            self.take(real, was);
        }
        if queue.stage == Stage::Sqs && was != Stage::Sqs {
            self.handover(name, was);
        }
    }

    fn take(&mut self, real: &QueueInfo, was: Stage) {
        let (layout, topology, name) = (self.paths.layout, self.seen.topology, &real.name);
        let queue = &layout.queues[name];
        if let Some((why, remedy)) = untakeable(topology, real) {
            self.refuse(name, format!("hopgate will not take from it: {why}"), remedy);
        }
        if was <= Stage::Mirror && !queue.consumed && topology.looks_like_wait_queue(real) {
            let text = "it looks like a wait queue, with a TTL, a dead-letter exchange and no consumer, and taking from it would steal the retries";
            self.refuse(name, text, "leave it at rabbitmq; if its consumers are merely stopped, say consumed: true");
        }
        let consumers = topology.old_consumers_of(name);
        let whole = [
            (layout.order(queue).is_some(), "is ordered"),
            (topology.settings(real).single_active_consumer(), "has a single active consumer"),
            (consumers.iter().any(|consumer| consumer.exclusive), "has an exclusive consumer"),
        ];
        if let Some((_, why)) = whole.into_iter().find(|(applies, _)| *applies) {
            if queue.stage < Stage::FULL {
                self.refuse(
                    name,
                    format!("it {why}, so it cannot be shared"),
                    "stop its old consumers, and go to 100%",
                );
            } else if was < Stage::FULL && !consumers.is_empty() {
                self.refuse(
                    name,
                    format!("it {why}, so it moves whole, and old consumers are still attached"),
                    "stop them first; messages wait in the queue meanwhile",
                );
            }
        }
    }

    fn handover(&mut self, name: &str, was: Stage) {
        let (layout, seen) = (self.paths.layout, self.seen);
        if was != Stage::FULL {
            return self.refuse(
                name,
                format!("sqs is reached from 100%, and it is at {was}"),
                format!("run `hopgate cutover {} 100%` first", shell_quote(name)),
            );
        }
        if seen.gateways == 0 {
            self.refuse(name, "no gateway is running, so nothing would read the new tap", "start `hopgate run`");
        }
        let attached = seen.topology.old_consumers_of(name).len();
        if attached > 0 {
            self.refuse(name, format!("{attached} of its old consumers are still attached"), "stop them");
        }
        if seen.unexplained.contains(name) {
            let text = "it got messages that a tap would miss, such as by BCC, or that were sent by name although it is ordered";
            self.refuse(
                name,
                text,
                "leave it at 100%, or once those producers have changed, use `cutover --forget-unexplained`",
            );
        }
        for exchange in layout.rules(&layout.queues[name].bindings).into_keys() {
            self.settled(name, &layout.topic_name(exchange));
        }
        // Whether two taps could both get one message depends on exchange bindings being as mapped.
        for exchange in self.paths.native(&layout.queues[name]).into_keys() {
            let differences = drift::compare(
                layout,
                &layout.exchanges[exchange].bindings,
                seen.topology,
                seen.topology.feeders_of(exchange),
            );
            self.refusals.extend(drift::findings(exchange, differences));
        }
    }
}
