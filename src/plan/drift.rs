//! Drift: where the broker and a layout disagree in a way that only the user can settle.

use std::collections::HashSet;

use super::{finding::Finding, repairs::rebound, state::Applied};
use crate::{
    format::delivers_delayed,
    mapping::{Binding, Layout, Stage},
    topology::{BindingInfo, Topology, is_ours},
};

/// The bindings that only the broker has, and those that only the mapping has.
pub fn compare(
    layout: &Layout,
    mapped: &[Binding],
    topology: &Topology,
    real: &[BindingInfo],
) -> (Vec<String>, Vec<String>) {
    let mapped: Vec<_> = layout
        .rules(mapped)
        .into_iter()
        .flat_map(|(exchange, rules)| rules.into_iter().map(move |rule| (exchange, rule)))
        .collect();
    let (known, mut present, mut extra) = (HashSet::<_>::from_iter(&mapped), HashSet::new(), Vec::new());
    let is_left_out =
        |source: &String| is_ours(source) || delivers_delayed(source) && !layout.exchanges.contains_key(source);
    for binding in real.iter().filter(|binding| !is_left_out(&binding.source)) {
        match topology.rule(binding).map(|rule| (binding.source.as_str(), rule)) {
            Ok(pair) if known.contains(&pair) => _ = present.insert(pair),
            Ok((exchange, rule)) => extra.push(format!("{exchange:?} with {rule}")),
            // No mapping can say it. Take does not need to, and the gates keep taps away.
            Err(_) => {}
        }
    }
    let missing = mapped
        .iter()
        .filter(|pair| !present.contains(pair))
        .map(|(exchange, rule)| format!("{exchange:?} with {rule}"));
    (extra, missing.collect())
}

/// One finding for each direction in which the bindings differ.
pub fn findings(name: &str, (extra, missing): (Vec<String>, Vec<String>)) -> impl Iterator<Item = Finding> {
    let sides = [
        (extra, "the broker has bindings that the mapping lacks", "add them to the mapping, or unbind them"),
        (
            missing,
            "the mapping has bindings that the broker lacks",
            "remove them from the mapping, or bind them in RabbitMQ",
        ),
    ];
    sides.into_iter().filter(|(bindings, ..)| !bindings.is_empty()).map(move |(bindings, text, remedy)| {
        let more = if bindings.len() > 5 { format!(", and {} more", bindings.len() - 5) } else { String::new() };
        Finding::new(name, format!("{text}: {}{more}", bindings[..bindings.len().min(5)].join(", ")), remedy)
    })
}

pub fn drift(layout: &Layout, applied: &Applied, topology: &Topology) -> Vec<Finding> {
    let mut drift = Vec::new();
    for (name, exchange) in &layout.exchanges {
        match topology.kind(name) {
            None => {}
            Some(kind) if kind != exchange.kind => drift.push(Finding::new(
                name,
                format!("the broker has it as {kind}, not {}", exchange.kind),
                "correct its type in the mapping",
            )),
            Some(_) => {
                drift.extend(findings(name, compare(layout, &exchange.bindings, topology, topology.feeders_of(name))))
            }
        }
        let alternate = topology.alternate(name).filter(|alternate| layout.exchanges.contains_key(*alternate));
        if let Some(alternate) = alternate.filter(|real| exchange.alternate.as_deref() != Some(real)) {
            let text = format!("its alternate exchange is {alternate:?}");
            drift.push(Finding::new(name, text, "say so in the mapping, with alternate:"));
        }
    }
    for (name, queue) in &layout.queues {
        if topology.queues.contains_key(name) && applied.switch_of(name).is_none() {
            let mut real = topology.bindings_of(name).to_vec();
            let removed_anyway = rebound(applied, topology, name);
            real.retain(|binding| !removed_anyway.contains(&binding));
            let (extra, mut missing) = compare(layout, &queue.bindings, topology, &real);
            missing.retain(|_| applied.stage(name) != Stage::Sqs);
            drift.extend(findings(name, (extra, missing)));
        }
    }
    drift
}
