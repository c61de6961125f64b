//! The taps that a layout needs, and the switches that lead to them.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    gates::only_retreats,
    hazards::harmful_policy,
    inputs::{Reach, Seen, Wanted},
    op::End,
    state::{Applied, Member, QueueRecord, Tap},
    switch::Switch,
};
use crate::mapping::{Layout, MirrorBound, Side, Stage};

/// The state to store, with the switches that lead to it.
pub fn next_state(wanted: &Wanted, seen: &Seen) -> Applied {
    let (layout, applied) = (wanted.layout, &seen.state.applied);
    let mut next = Applied {
        account: seen.account.clone(),
        layout: layout.clone(),
        numbers: seen.topology.numbers(),
        forgettable: applied.forgettable.updated(layout, seen.topology),
        switches: Vec::new(),
        ..applied.clone()
    };
    next.queues.extend(layout.queues.keys().map(|name| (name.clone(), record(name, layout, seen))));
    let is_whole = wanted.reach == Reach::Everything;
    let bound_in_force = applied.taps.iter().rev().find_map(|tap| tap.bound).filter(|_| !is_whole);
    let mut new = wanted_taps(&next, bound_in_force.unwrap_or(wanted.mirror_bound), seen.topology.nodes.is_cluster());
    let mut old = BTreeMap::new();
    for tap in next.taps.iter_mut().filter(|tap| !tap.retired) {
        let place = (tap.exchange.clone(), tap.side);
        let is_as_wanted = new.get(&place).is_some_and(|new| {
            let replicated = tap.replicated || new.replicated && is_whole;
            *tap == Tap { name: tap.name.clone(), replicated, ..new.clone() }
        });
        if is_as_wanted && !seen.dead_taps.contains(&tap.name) {
            new.remove(&place);
        } else {
            tap.retired = true;
            old.insert(place, tap.end());
        }
    }
    let is_retreat = only_retreats(applied, &next);
    let mut handovers = handovers(layout, seen);
    let places: BTreeSet<_> = new.keys().chain(old.keys()).cloned().collect();
    for place in places {
        next.last_id += 1;
        let (exchange, side) = &place;
        let (mut before, mut after) = if *side == Side::Live {
            handovers.remove(exchange.as_str()).unwrap_or_default()
        } else {
            Default::default()
        };
        before.extend(old.remove(&place));
        if let Some(mut tap) = new.remove(&place) {
            tap.name = seen.names.tap_name(*side, exchange, next.last_id);
            // The gates let a step back pass, and a policy cannot make a classic tap refuse publishes.
            tap.replicated &= !is_retreat || harmful_policy(seen.topology, &tap.declaration(seen.names)).is_none();
            after.push(tap.end());
            next.taps.push(tap);
        }
        let kind = layout.exchanges.get(exchange).unwrap_or_else(|| &applied.layout.exchanges[exchange]).kind.clone();
        next.switches.push(Switch { id: next.last_id, exchange: exchange.clone(), kind, before, after, done: 0 });
    }
    next
}

fn record(name: &str, layout: &Layout, seen: &Seen) -> QueueRecord {
    let (applied, queue) = (&seen.state.applied, &layout.queues[name]);
    let (was, mut record) = (applied.stage(name), applied.record(name));
    // What is returned to RabbitMQ and then taken again must not look like a duplicate.
    record.rollbacks += u32::from(was > Stage::Mirror && queue.stage <= Stage::Mirror);
    if was == Stage::Sqs && queue.stage != Stage::Sqs {
        record.tapped_until = Some(applied.last_id);
    }
    record.on_broker = seen.topology.queues.contains_key(name);
    let same_bindings = || applied.layout.rules(&applied.layout.queues[name].bindings) == layout.rules(&queue.bindings);
    record.drained = record.drained && was == Stage::Sqs && queue.stage == Stage::Sqs && same_bindings();
    let real = seen.topology.bindings_of(name);
    match (was, queue.stage) {
        (Stage::Sqs, Stage::Sqs) => {}
        (_, Stage::Sqs) if !real.is_empty() => record.original_bindings = real.to_vec(),
        (_, Stage::Sqs) => {}
        (_, Stage::FULL) => {
            if was != Stage::Sqs && !real.is_empty() {
                record.original_bindings = real.to_vec();
            }
            record.original_bindings.retain(|binding| !binding.arguments.is_empty());
        }
        _ => record.original_bindings.clear(),
    }
    record
}

/// Unnamed taps, by exchange and side.
fn wanted_taps(state: &Applied, bound: MirrorBound, is_cluster: bool) -> BTreeMap<(String, Side), Tap> {
    let (layout, mut taps) = (&state.layout, BTreeMap::new());
    for (name, queue) in &layout.queues {
        let side = match queue.stage {
            Stage::Mirror => Side::Mirror,
            Stage::Sqs => Side::Live,
            _ => continue,
        };
        for (exchange, rules) in layout.rules(&queue.bindings) {
            let spec = &layout.exchanges[exchange];
            let tap = taps.entry((exchange.to_owned(), side)).or_insert_with(|| Tap {
                name: String::new(),
                exchange: exchange.into(),
                side,
                topic: layout.topic_name(exchange),
                max_message_size: spec.max_message_size,
                order_by: spec.order().cloned(),
                bound: (side == Side::Mirror).then_some(bound),
                // A publish is refused if it goes to a classic queue whose node is down.
                replicated: side == Side::Mirror && is_cluster,
                pins: Vec::new(),
                members: Vec::new(),
                retired: false,
            });
            for pin in &queue.pin_headers {
                if !tap.pins.contains(pin) {
                    tap.pins.push(pin.clone());
                }
            }
            let (sqs_name, label) = (layout.queue_name(name, side), layout.label(name, side));
            tap.members.push(Member {
                queue: name.clone(),
                sqs_name,
                label,
                rollbacks: state.queues[name].rollbacks,
                rules,
                format: queue.format,
            });
        }
    }
    taps
}

/// By exchange: the user's queues that stop getting its messages, and those that start again.
fn handovers<'a>(layout: &'a Layout, seen: &Seen) -> BTreeMap<&'a str, (Vec<End>, Vec<End>)> {
    let (applied, mut ends) = (&seen.state.applied, BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
    for (name, queue) in layout.queues.iter().filter(|(name, _)| seen.topology.queues.contains_key(*name)) {
        let (was_tapped, is_tapped) = (applied.stage(name) == Stage::Sqs, queue.stage == Stage::Sqs);
        if !was_tapped && !is_tapped {
            continue;
        }
        let tapped =
            if was_tapped { applied.layout.rules(&applied.layout.queues[name].bindings) } else { BTreeMap::new() };
        for (exchange, mut rules) in layout.rules(&queue.bindings) {
            let (leaving, returning) = ends.entry(exchange).or_default();
            if !is_tapped {
                returning.push(applied.record(name).restoring(name, exchange, layout, &rules));
                continue;
            }
            if let Some(tapped) = tapped.get(exchange) {
                rules.retain(|rule| !tapped.contains(rule));
            }
            // A queue that is at `sqs` already hands over only a binding that the mapping now adopts.
            let real = seen.topology.rules_between(exchange, name);
            rules.retain(|rule| !was_tapped || real.contains(rule));
            leaving.extend((!rules.is_empty()).then(|| End::new(name, &rules)));
        }
    }
    ends
}
