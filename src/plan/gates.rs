//! The gates: what must hold before a change is made. They judge only what the change touches, so
//! that trouble with one queue never holds up another.

use super::{
    delivery::denial,
    drift,
    finding::Finding,
    found::owner,
    hazards::{harmful_policy, untakeable},
    inputs::Seen,
    repairs::Repair,
    resources::{Ends, OWNER, owner_id},
    state::Applied,
    switch::unreachable_node,
};
use crate::{
    mapping::{Layout, Paths, Producers, Queue, Side, Stage},
    problem::command,
    topology::{ENABLE_STATISTICS, QueueInfo, Topology},
};

struct Gates<'a> {
    paths: &'a Paths<'a>,
    applied: &'a Applied,
    next: &'a Applied,
    seen: &'a Seen<'a>,
    repairs: &'a [Repair],
    refusals: Vec<Finding>,
}

/// The reasons to refuse the change from the applied state to `next`.
pub fn check(paths: &Paths, next: &Applied, repairs: &[Repair], seen: &Seen) -> Vec<Finding> {
    let applied = &seen.state.applied;
    let mut gates = Gates { paths, applied, next, seen, repairs, refusals: Vec::new() };
    gates.exchanges();
    gates.removals();
    gates.own_queues();
    gates.nodes();
    for name in paths.layout.queues.keys() {
        gates.ownership(name);
        gates.statistics(name);
        gates.queue(name);
    }
    gates.refusals
}

/// Whether the change takes some queue back, and none forwards. Little may stand in the way of that.
pub fn only_retreats(applied: &Applied, next: &Applied) -> bool {
    let moves = || next.layout.queues.iter().map(|(name, queue)| queue.stage.cmp(&applied.stage(name)));
    moves().any(|order| order.is_lt()) && !moves().any(|order| order.is_gt())
}

/// Why the queue cannot be shared, if it cannot.
pub fn moves_whole(layout: &Layout, queue: &Queue, topology: &Topology, real: &QueueInfo) -> Option<&'static str> {
    let reasons = [
        (layout.order(queue).is_some(), "is ordered"),
        (topology.settings(real).single_active_consumer(), "has a single active consumer"),
        (topology.old_consumers_of(&real.name).iter().any(|consumer| consumer.exclusive), "has an exclusive consumer"),
    ];
    reasons.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why)
}

impl Gates<'_> {
    fn refuse_for_now(&mut self, about: &str, text: impl Into<String>, remedy: impl Into<String>) {
        self.refusals.push(Finding::new(about, text, remedy).passing());
    }

    fn refuse(&mut self, about: &str, text: impl Into<String>, remedy: impl Into<String>) {
        self.refusals.push(Finding::new(about, text, remedy));
    }

    /// Whether the queue goes forwards, or gets other bindings.
    fn asks_more(&self, name: &str) -> bool {
        let (layout, before) = (self.paths.layout, &self.applied.layout);
        let queue = &layout.queues[name];
        queue.stage > self.applied.stage(name)
            || before.queues.get(name).is_some_and(|old| before.rules(&old.bindings) != layout.rules(&queue.bindings))
    }

    fn own_queues(&mut self) {
        let names = self.seen.names;
        let taps = self.next.taps.iter().filter(|tap| !tap.retired && self.next.switch_of(&tap.name).is_some());
        let mut queues: Vec<_> = taps.map(|tap| tap.declaration(names)).collect();
        queues.insert(0, names.parking_queue());
        // One policy usually covers them all, and one command fixes it.
        let harm =
            queues.iter().find_map(|queue| Some(Finding::of(&queue.name, harmful_policy(self.seen.topology, queue)?)));
        self.refusals.extend(harm.filter(|_| !only_retreats(self.applied, self.next)));
    }

    /// Queues of the same name in two virtual hosts must not become one.
    fn ownership(&mut self, name: &str) {
        if self.applied.layout.queues.contains_key(name) && !self.asks_more(name) {
            return;
        }
        let sqs_name = self.paths.layout.queue_name(name, Side::Live);
        let owner = self.seen.found.queues.get(&sqs_name).and_then(owner);
        if let Some(other) = owner.filter(|owner| *owner != owner_id(&self.seen.topology.vhost)) {
            self.refuse(
                name,
                format!("the SQS queue {sqs_name} belongs to the mapping of another virtual host, {}", &other[OWNER.len()..]),
                "give this mapping an aws.prefix of its own; if the other one is gone, remove the Id from that queue's policy",
            );
        }
    }

    /// Without statistics, the broker lists no consumers and counts no deliveries.
    fn statistics(&mut self, name: &str) {
        let (layout, topology) = (self.paths.layout, self.seen.topology);
        let (queue, was) = (&layout.queues[name], self.applied.stage(name));
        let is_changed = topology.lacks_statistics && queue.stage != was && topology.queues.contains_key(name);
        let what = match queue.stage {
            Stage::Share(..100) if is_changed => "a share cannot be measured",
            Stage::Sqs if is_changed => "old consumers cannot be seen to have stopped",
            _ => return,
        };
        self.refuse(
            name,
            format!("the broker keeps no statistics, so {what}"),
            format!("{ENABLE_STATISTICS}, or use 100%"),
        );
    }

    fn nodes(&mut self) {
        let switch = self.next.switches.iter().find(|switch| self.next.switches_live_traffic(switch));
        if let Some((switch, node)) = switch.zip(self.seen.topology.nodes.unreachable()) {
            self.refusals.push(Finding::of(&switch.exchange, unreachable_node(node)).passing());
        }
    }

    fn exchanges(&mut self) {
        let (layout, before) = (self.paths.layout, &self.applied.layout);
        for (name, exchange) in &layout.exchanges {
            let mut taps = self.next.taps.iter().filter(|tap| tap.exchange == *name && !tap.retired);
            let needed = exchange.inbound && before.exchanges.get(name).is_none_or(|old| !old.inbound)
                || taps.any(|tap| tap.members.iter().any(|member| self.asks_more(&member.queue)));
            match self.seen.topology.kind(name) {
                None if self.repairs.iter().any(|repair| repair.about == *name) => {}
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
            let tapped = self.applied.taps.iter().any(|tap| tap.exchange == *name);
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
            fed.filter(|(queue, _)| !layout.queues.contains_key(*queue) && !self.seen.topology.is_incidental(queue))
        {
            self.refuse(
                exchange,
                format!("the queue {queue:?} is bound to it, and is not in the mapping"),
                "move that queue too, or unbind it",
            );
        }
        for (name, _) in layout.queues.iter().filter(|(_, queue)| self.paths.native(queue).contains_key(exchange)) {
            self.subscription(name, &topic);
        }
    }

    /// Traffic is about to depend on the queue's subscription to the topic.
    fn subscription(&mut self, queue: &str, topic: &str) {
        let Seen { now, filter_delay, found, account, .. } = self.seen;
        let sqs_names = self.paths.layout.queue_names(queue, Side::Live);
        let ends: Ends = (topic.into(), sqs_names[0].clone());
        let wait = self.next.filtered_at(&ends).map_or(0, |since| (since + filter_delay).saturating_sub(*now));
        if wait > 0 && *filter_delay > 0 {
            let text = format!("AWS takes up to 15 minutes to apply the new filter of its subscription to {topic}");
            self.refuse_for_now(
                queue,
                text,
                format!("apply with the queue at 100%, and try again in {} minutes", wait.div_ceil(60)),
            );
        }
        let denials = sqs_names.iter().filter_map(|name| denial(found, account, topic, name));
        self.refusals.extend(denials.map(|problem| Finding::of(queue, problem)));
    }

    fn removals(&mut self) {
        let before = &self.applied.layout;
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
        let (layout, applied, topology) = (self.paths.layout, self.applied, self.seen.topology);
        let (queue, was) = (&layout.queues[name], applied.stage(name));
        let old = applied.layout.queues.get(name);
        let rebinds = old.is_some_and(|old| applied.layout.rules(&old.bindings) != layout.rules(&queue.bindings));
        if was > Stage::Mirror {
            let identity =
                |layout: &Layout| (layout.queue_name(name, Side::Live), layout.order(&layout.queues[name]).cloned());
            if identity(&applied.layout) != identity(layout) {
                let text = format!(
                    "its SQS queue {} is in use, so its name and order_by are fixed",
                    identity(&applied.layout).0
                );
                self.refuse(name, text, format!("restore them, or first run `{}`", command("rollback", name)));
            }
        }
        if was == Stage::Sqs && queue.stage != Stage::Sqs && rebinds {
            self.refuse(name, "its bindings and its stage both change", "apply one, and then the other");
        }
        if queue.stage == was && !rebinds {
            return;
        }
        let broken = self.seen.judgements.get(name).filter(|judgement| judgement.verdict.is_broken());
        if let Some(broken) = broken.filter(|_| was > Stage::Mirror && queue.stage > was) {
            let text = format!("its SQS consumer is {}: {}", broken.verdict, broken.evidence);
            self.refuse_for_now(name, text, "mend the consumer, or add --force");
        }
        let Some(real) = topology.queues.get(name) else {
            let only_on_sqs = queue.stage == Stage::Sqs || queue.stage == Stage::RabbitMq && was != Stage::Sqs;
            if queue.stage > Stage::Mirror
                && queue.stage != was
                && self.repairs.iter().any(|repair| repair.about == name)
            {
                let remedy = "run `hopgate apply` with its present stage first, which declares it again";
                self.refuse(name, "the broker has forgotten this queue", remedy);
            } else if !only_on_sqs && queue.stage != was {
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
            let (extra, mut missing) = drift::compare(layout, &queue.bindings, topology, topology.bindings_of(name));
            missing.retain(|_| rebinds || !self.repairs.iter().any(|repair| repair.about == name));
            self.refusals.extend(drift::findings(name, (extra, missing)));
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
        if queue.stage > Stage::Mirror && queue.stage != was {
            self.take(real, was);
        }
        if queue.stage == Stage::Sqs && was != Stage::Sqs {
            self.handover(name, was);
        }
    }

    fn take(&mut self, real: &QueueInfo, was: Stage) {
        let (layout, topology, name) = (self.paths.layout, self.seen.topology, &real.name);
        let queue = &layout.queues[name];
        if let Some(problem) = untakeable(topology, real, &[]).filter(|_| queue.stage > was) {
            self.refuse(name, format!("hopgate will not take from it: {}", problem.cause), problem.remedy);
        }
        if was <= Stage::Mirror && !queue.consumed && topology.looks_like_wait_queue(real) {
            let text = "it looks like a wait queue, with a dead-letter exchange and no consumer, and taking from it would steal the delayed messages";
            self.refuse(name, text, "leave it at rabbitmq; if its consumers are merely stopped, say consumed: true");
        }
        if let Some(why) = moves_whole(layout, queue, topology, real) {
            if queue.stage < Stage::FULL {
                self.refuse(
                    name,
                    format!("it {why}, so it cannot be shared"),
                    "stop its old consumers, and go to 100%",
                );
            } else if was < Stage::FULL && topology.old_consumer_count(name) > 0 {
                self.refuse_for_now(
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
                format!("run `{} 100%` first", command("cutover", name)),
            );
        }
        if seen.gateways == 0 {
            self.refuse_for_now(
                name,
                "no gateway is running, so nothing would read the new tap",
                "start `hopgate run`",
            );
        }
        let attached = seen.topology.old_consumer_count(name);
        if attached > 0 {
            let remedy = "stop them; one that polls with basic.get is counted for some seconds after that";
            self.refuse_for_now(name, format!("{attached} of its old consumers are still attached"), remedy);
        }
        for traffic in seen.state.traffic(name) {
            let remedy = "leave it at 100%, or once those producers have changed, use `cutover --forget-unexplained`";
            self.refuse(name, traffic.description(), remedy);
        }
        for exchange in layout.rules(&layout.queues[name].bindings).into_keys() {
            self.subscription(name, &layout.topic_name(exchange));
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
