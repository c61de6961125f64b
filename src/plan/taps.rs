//! The taps that a layout needs, and the switches that lead to them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Action, Applied, Bind, Change, End, Member, QueueRecord, Seen, Switch, Tap, drift::rebound};
use crate::mapping::{Layout, MirrorBound, Side, Stage};

/// The state after the plan, and the broker changes that it takes.
pub fn next_state(layout: &Layout, bound: MirrorBound, seen: &Seen, changes: &mut Vec<Change>) -> Applied {
    let applied = seen.applied;
    let mut next =
        Applied { layout: layout.clone(), numbers: seen.topology.numbers(), switches: Vec::new(), ..applied.clone() };
    next.queues.values_mut().for_each(|record| record.drained = false);
    for name in layout.queues.keys() {
        next.queues.insert(name.clone(), record(name, layout, seen));
    }
    // What the old queue got while its tap was unbound is in no tap.
    for member in applied.damaged_taps(seen.topology).filter(|tap| tap.side == Side::Live).flat_map(|tap| &tap.members)
    {
        next.queues.entry(member.queue.clone()).or_default().drained = false;
    }
    let mut wanted = wanted_taps(&next, bound);
    let mut old = BTreeMap::new();
    for tap in next.taps.iter_mut().filter(|tap| !tap.retired) {
        let place = (tap.exchange.clone(), tap.side);
        if wanted.get(&place).is_some_and(|new| *tap == Tap { name: tap.name.clone(), ..new.clone() }) {
            wanted.remove(&place);
        } else {
            tap.retired = true;
            changes.push(Change::broker(Action::Remove, format!("tap {}, once it has drained", tap.name)));
            old.insert(place, tap.end());
        }
    }
    let mut handovers = handovers(layout, seen, changes);
    let places: BTreeSet<_> = wanted.keys().chain(old.keys()).cloned().collect();
    for place in places {
        next.last_id += 1;
        let (exchange, side) = &place;
        let (mut before, mut after) = if *side == Side::Live {
            handovers.remove(exchange.as_str()).unwrap_or_default()
        } else {
            Default::default()
        };
        before.extend(old.remove(&place));
        if let Some(mut tap) = wanted.remove(&place) {
            tap.name = seen.names.tap_name(*side, exchange, next.last_id);
            let members: Vec<_> = tap.members.iter().map(|member| member.queue.as_str()).collect();
            changes.push(Change::broker(Action::Create, format!("tap {}, for {members:?}", tap.name)));
            after.push(tap.end());
            next.taps.push(tap);
        }
        let kind = layout.exchanges.get(exchange).unwrap_or_else(|| &applied.layout.exchanges[exchange]).kind.clone();
        next.switches.push(Switch { id: next.last_id, exchange: exchange.clone(), kind, before, after, done: 0 });
    }
    repairs(&next, seen, changes);
    next
}

fn record(name: &str, layout: &Layout, seen: &Seen) -> QueueRecord {
    let (applied, queue) = (seen.applied, &layout.queues[name]);
    let (was, mut record) = (applied.stage(name), applied.record(name));
    // What is returned to RabbitMQ and then taken again must not look like a duplicate.
    record.rollbacks += u32::from(was > Stage::Mirror && queue.stage <= Stage::Mirror);
    let real = seen.topology.queues.get(name);
    record.on_broker = real.is_some();
    record.delivery_limit = real.and_then(|real| seen.topology.settings(real).delivery_limit());
    record.repeats_on_cancel = real.is_some_and(|real| seen.topology.settings(real).repeats_on_cancel());
    let same_bindings = || applied.layout.rules(&applied.layout.queues[name].bindings) == layout.rules(&queue.bindings);
    record.drained = record.drained && queue.stage == Stage::Sqs && record.on_broker && same_bindings();
    match (was, queue.stage) {
        (Stage::Sqs, Stage::Sqs) => {}
        (_, Stage::Sqs) => record.unbound = seen.topology.bindings_of(name).to_vec(),
        _ => record.unbound.clear(),
    }
    record
}

/// Unnamed taps, by exchange and side.
fn wanted_taps(state: &Applied, bound: MirrorBound) -> BTreeMap<(String, Side), Tap> {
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
            });
        }
    }
    taps
}

/// By exchange: the user's queues that stop getting its messages, and those that start again.
fn handovers<'a>(
    layout: &'a Layout,
    seen: &Seen,
    changes: &mut Vec<Change>,
) -> BTreeMap<&'a str, (Vec<End>, Vec<End>)> {
    let mut ends: BTreeMap<_, (Vec<_>, Vec<_>)> = BTreeMap::new();
    for (name, queue) in layout.queues.iter().filter(|(name, _)| seen.topology.queues.contains_key(*name)) {
        let (was_tapped, forwards) = (seen.applied.stage(name) == Stage::Sqs, queue.stage == Stage::Sqs);
        if !was_tapped && !forwards {
            continue;
        }
        let (before, unbound) = (&seen.applied.layout, seen.applied.record(name).unbound);
        let tapped = if was_tapped { before.rules(&before.queues[name].bindings) } else { BTreeMap::new() };
        for (exchange, mut rules) in layout.rules(&queue.bindings) {
            let (leaving, returning) = ends.entry(exchange).or_default();
            if forwards {
                // A queue that is at `sqs` already hands over only a binding that the mapping now adopts.
                let real = seen.topology.rules_between(exchange, name);
                rules.retain(|rule| {
                    real.contains(rule) && tapped.get(exchange).is_none_or(|tapped| !tapped.contains(rule))
                });
                if rules.is_empty() {
                    continue;
                }
                changes.push(Change::broker(
                    Action::Remove,
                    format!("bindings of queue {name:?} on {exchange:?}, in one switch to the tap"),
                ));
                leaving.push(End::new(name, &rules));
                continue;
            }
            changes.push(Change::broker(
                Action::Create,
                format!("bindings of queue {name:?} on {exchange:?}, in one switch from the tap"),
            ));
            let restore = |rule| {
                let original = unbound
                    .iter()
                    .find(|binding| binding.source == exchange && seen.topology.rule(binding).as_ref() == Ok(rule));
                original.map_or_else(|| Bind::of(rule), |binding| Bind::restoring(binding, rule))
            };
            returning.push(End { queue: name.clone(), binds: rules.iter().map(restore).collect() });
        }
    }
    ends
}

/// What should already exist, and does not.
fn repairs(next: &Applied, seen: &Seen, changes: &mut Vec<Change>) {
    let Seen { names, applied, topology, .. } = seen;
    let mut add = |action, what| changes.push(Change::broker(action, what));
    for exchange in names.exchanges().iter().filter(|name| !topology.exchanges.contains_key(*name)) {
        add(Action::Create, format!("exchange {exchange}"));
    }
    if topology.bindings_of(&names.parked()).is_empty() {
        add(Action::Create, format!("parking queue {}", names.parked()));
    }
    for tap in applied.damaged_taps(topology) {
        add(Action::Update, format!("tap {}, which has lost bindings or was deleted", tap.name));
    }
    for (name, record) in
        next.queues.iter().filter(|(name, _)| next.stage(name) == Stage::Sqs && applied.stage(name) == Stage::Sqs)
    {
        if !rebound(applied, topology, name).is_empty() {
            add(Action::Remove, format!("bindings of queue {name:?} that were declared again after its handover"));
        }
        match (record.on_broker, record.drained) {
            (true, false) => {
                add(Action::Update, format!("queue {name:?}: take what is left in RabbitMQ, and then watch for drift"))
            }
            (true, true) if !topology.queues.contains_key(&names.drift_licence(name).name) => {
                add(Action::Create, format!("queue {}", names.drift_licence(name).name));
            }
            _ => {}
        }
    }
    if applied.numbers != next.numbers && !applied.taps.is_empty() {
        add(Action::Update, "header matching, to follow the broker's new version".into());
    }
}
