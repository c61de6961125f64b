//! The routes that a gateway runs, and what its latest reading of the broker means for each.

use std::collections::BTreeMap;

use super::spec::Route;
use crate::{
    mapping::{Paths, Producers, Side, Stage},
    plan::{Applied, Names, Phase, Tap, harmful_policy, repairs, untakeable},
    problem::Problem,
    topology::Topology,
};

/// When an ordered route may read, so that it overtakes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Turn {
    #[default]
    Now,
    /// Traffic is still going the old way.
    NotYet,
    /// Once these queues have drained.
    After(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conditions {
    pub turn: Turn,
    /// Attach only while there is something to read, so that others can tell when it has drained.
    pub until_idle: bool,
    /// Why it must not read.
    pub obstacle: Option<Problem>,
    /// Why it is not healthy although it may read.
    pub defect: Option<Problem>,
    /// The broker has no such queue.
    pub is_missing: bool,
    /// Nothing is wrong if the queue is missing.
    pub is_optional: bool,
    /// The live tap has the queue's traffic.
    pub is_handed_over: bool,
    pub has_old_consumers: bool,
    /// The queue's delivery limit, if returns could reach it.
    pub delivery_limit: Option<i64>,
    /// Whether cancelling a consumer can make the queue send again what that consumer holds.
    pub repeats_on_cancel: bool,
    pub mean_size: Option<u64>,
    /// A memory or disk alarm blocks publishing, and so parking.
    pub has_alarm: bool,
    /// The queue's SQS consumer is broken, or may be.
    pub has_suspect_consumer: bool,
}

/// By the queue that each reads.
pub fn routes(names: &Names, applied: &Applied, topology: &Topology) -> BTreeMap<String, (Route, Conditions)> {
    let (layout, paths) = (&applied.layout, Paths::new(&applied.layout));
    let taps = applied.declared_taps().map(|tap| (Route::tap(applied, tap), of_tap(names, applied, topology, tap)));
    let is_taken = |name: &&String| match applied.stage(name) {
        Stage::Sqs => topology.queues.contains_key(*name),
        stage => stage > Stage::Mirror,
    };
    let takes = layout.queues.keys().filter(is_taken);
    let takes = takes.map(|name| (Route::take(applied, &paths, name), of_take(applied, &paths, topology, name)));
    let inbound = layout.exchanges.iter().filter(|(_, exchange)| exchange.inbound);
    let inbound = inbound.map(|(name, _)| (Route::inbound(applied, name), Conditions::default()));
    let mut routes: BTreeMap<_, _> =
        taps.chain(takes).chain(inbound).map(|route| (route.0.queue.clone(), route)).collect();
    for repair in repairs(names, applied, layout, topology, &|_| false) {
        if let Some(((_, conditions), defect)) = routes.get_mut(&repair.about).zip(repair.defect()) {
            conditions.defect = Some(Problem::new(defect, ""));
        }
    }
    routes
}

fn turn_after<'a>(earlier: impl Iterator<Item = &'a String>) -> Turn {
    let earlier: Vec<_> = earlier.cloned().collect();
    if earlier.is_empty() { Turn::Now } else { Turn::After(earlier) }
}

/// Why the exchange brings nothing, if it should.
fn broken_exchange(applied: &Applied, topology: &Topology, name: &str) -> Option<Problem> {
    let mapped = applied.layout.exchanges.get(name).filter(|exchange| exchange.producers != Producers::Native)?;
    match topology.kind(name) {
        None => Some(Problem::new(
            format!("the exchange {name:?} does not exist"),
            "start the application that declares it, or remove its bindings from the mapping",
        )),
        Some(kind) if kind != mapped.kind => Some(Problem::new(
            format!("the broker has the exchange {name:?} as {kind}, not {}", mapped.kind),
            "correct its type in the mapping",
        )),
        Some(_) => None,
    }
}

fn of_tap(names: &Names, applied: &Applied, topology: &Topology, tap: &Tap) -> Conditions {
    let older = applied.taps.iter().take_while(|other| other.name != tap.name);
    let older =
        older.filter(|other| (&other.exchange, other.side) == (&tap.exchange, tap.side)).map(|other| &other.name);
    let has_backlog = |queue: &&String| tap.side == Side::Live && applied.phase(queue) == Phase::Draining;
    let old_queues = tap.members.iter().map(|member| &member.queue).filter(has_backlog);
    let switch = applied.switch_of(&tap.name);
    let turn = match switch {
        _ if tap.order_by.is_none() => Turn::Now,
        Some(switch) if !tap.retired && switch.has_junction() && !switch.has_turned() => Turn::NotYet,
        _ => turn_after(older.chain(old_queues)),
    };
    let is_exposed = tap.side == Side::Mirror && !tap.replicated && topology.nodes.is_cluster();
    let defects = [
        broken_exchange(applied, topology, &tap.exchange),
        switch
            .filter(|switch| switch.has_junction() && switch.is_cut_off(names, topology))
            .map(|_| Problem::new("its exchange lost its bindings during a switch", "run `hopgate apply`")),
        harmful_policy(topology, &tap.declaration(names)),
        is_exposed.then(|| {
            Problem::new(
                "this tap is on one node of a cluster, and publishes fail while that is down",
                "run `hopgate apply`",
            )
        }),
    ];
    let real = topology.queues.get(&tap.name);
    Conditions {
        turn,
        until_idle: tap.retired && !applied.awaits_turn(&tap.name),
        defect: defects.into_iter().flatten().next().filter(|_| !tap.retired),
        is_optional: tap.retired,
        mean_size: real.and_then(|real| real.mean_size()),
        ..Conditions::default()
    }
}

fn of_take(applied: &Applied, paths: &Paths, topology: &Topology, name: &str) -> Conditions {
    let (phase, is_ordered, is_optional) = (applied.phase(name), applied.is_ordered(name), paths.may_be_deleted(name));
    let Some(real) = topology.queues.get(name) else {
        return Conditions { is_missing: true, is_optional, ..Conditions::default() };
    };
    let taps = applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(name));
    let turn = match phase {
        Phase::HandingBack if is_ordered => Turn::NotYet,
        Phase::Taken if is_ordered => turn_after(taps.map(|tap| &tap.name)),
        _ => Turn::Now,
    };
    let obstacle =
        untakeable(topology, real, &applied.record(name).original_bindings).map(|Problem { cause, remedy }| {
            Problem::new(format!("hopgate has stopped taking from it, because {cause}"), remedy)
        });
    // An old queue that cannot be read matters only once it holds something.
    let is_unused = phase == Phase::HandedOver && obstacle.is_some() && real.depth().unwrap_or(0) == 0;
    let exchanges = applied.layout.queues[name].bindings.iter().map(|binding| &binding.exchange);
    let settings = topology.settings(real);
    Conditions {
        turn,
        until_idle: phase == Phase::Draining,
        obstacle: obstacle.filter(|_| !is_unused),
        defect: exchanges.filter(|_| phase == Phase::Taken).find_map(|name| broken_exchange(applied, topology, name)),
        is_missing: is_unused,
        is_optional,
        is_handed_over: phase == Phase::HandedOver,
        has_old_consumers: topology.old_consumer_count(name) > 0,
        delivery_limit: settings.delivery_limit_in_reach(),
        repeats_on_cancel: settings.repeats_on_cancel(),
        mean_size: real.mean_size(),
        ..Conditions::default()
    }
}
