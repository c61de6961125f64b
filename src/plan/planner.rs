//! Puts a plan together: its steps in order, the reasons to refuse it, and what else the user should know.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{
    cautions::{REQUESTS, cautions},
    delivery::{blockage, denial},
    diff::{AwsChange, Rigour, diff, with_taps},
    drift::drift,
    finding::{Action, Change, Finding},
    gates,
    hazards::{harmful_policy, untakeable},
    holds,
    inputs::{Reach, Seen, Wanted},
    repairs::repairs,
    resources::{Ends, Resources},
    state::{Applied, Phase},
    step::Step,
    taps,
    unmapped::{newly_bound, unmapped},
};
use crate::{
    consumer::Depth,
    mapping::{Paths, Producers, Side, Stage},
    problem::command,
};

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    #[serde(skip)]
    pub steps: Vec<Step>,
    /// The steps, as they are printed.
    pub changes: Vec<Change>,
    /// Reasons why nothing will be changed.
    pub refusals: Vec<Finding>,
    /// Differences that only the user can settle.
    pub drift: Vec<Finding>,
    pub notes: Vec<Finding>,
    /// The state that the steps lead to.
    #[serde(skip)]
    pub next: Applied,
}

impl Plan {
    pub fn new(wanted: &Wanted, seen: &Seen) -> Self {
        let (applied, paths) = (&seen.state.applied, Paths::new(wanted.layout));
        let mut next = taps::next_state(wanted, seen);
        let lifted = holds::record(&mut next, wanted, seen);
        next.unmapped = unmapped(wanted.layout, seen.topology);
        if wanted.reach != Reach::Everything {
            next.unmapped.extend(applied.unmapped.clone());
        }
        let (provision, mut refusals) = provision(wanted, seen, &mut next);
        let answers = |tap: &str| !seen.dead_taps.contains(tap);
        let repairs = repairs(seen.names, applied, wanted.layout, seen.topology, &answers);
        refusals.extend(gates::check(&paths, &next, &repairs, seen));

        let old_taps = next.taps.iter().filter(|tap| tap.retired && answers(&tap.name));
        let old_taps: Vec<_> = old_taps.map(|tap| tap.name.clone()).collect();
        let tidy = tidy(wanted, seen, &next, &old_taps, &provision);
        let mut steps = vec![
            Step::Resume(applied.switches.clone()),
            Step::RequireDrained(out_of_turn(applied, &next)),
            Step::Repair(repairs),
            provision,
            Step::AwaitFilters(young_filters(applied, &next, seen)),
            Step::Record { next: Box::new(next.clone()), differences: differences(applied, &next) },
            Step::Switch(next.switches.clone()),
            Step::finish_handovers(&next),
            Step::DeleteTaps(old_taps),
            Step::Tidy(tidy),
        ];
        steps.retain(Step::has_work);
        let mut drift = drift(wanted.layout, applied, seen.topology);
        drift.extend(hazards(wanted, seen).filter(|hazard| {
            !refusals.iter().any(|refusal| refusal.about == hazard.about || refusal.text == hazard.text)
        }));
        drift.extend(newly_bound(wanted.layout, applied, seen.topology).into_iter().chain(wanted.held.to_vec()));
        let changes = steps.iter().flat_map(Step::describe).collect();
        Self { steps, changes, refusals, drift, notes: [lifted, notes(&paths, seen)].concat(), next }
    }

    /// Whether both systems are as the mapping says.
    pub fn is_settled(&self) -> bool {
        self.changes.is_empty() && self.refusals.is_empty() && self.drift.is_empty()
    }
}

/// The step that adds to AWS, or where hopgate may not, the refusals. It dates the subscriptions in `next`.
fn provision(wanted: &Wanted, seen: &Seen, next: &mut Applied) -> (Step, Vec<Finding>) {
    let (applied, found) = (&seen.state.applied, seen.found);
    let resources = with_taps(wanted.resources, next, found);
    let mut changes =
        diff(&resources, found, next, if wanted.provision { Rigour::Everything } else { Rigour::Function });
    changes.retain(|change| match change.describe().action {
        Action::Create => true,
        Action::Update => wanted.reach != Reach::Additions,
        Action::Remove => false,
    });
    let paths = applied.taps.iter().flat_map(|tap| tap.members.iter().map(move |member| (tap, member)));
    let broken =
        paths.filter(|(tap, member)| blockage(tap, member, found, seen.account).is_some_and(|why| why.misses_messages));
    let broken: BTreeSet<_> = broken.map(|(tap, member)| tap.path_to(member)).collect();
    let earlier = Resources::of(&applied.layout, &[]);
    let (mut renewed, mut refiltered) = (Vec::new(), Vec::new());
    for (ends, spec) in &resources.subscriptions {
        let is_changed = |change: &AwsChange| change.touches(ends);
        let is_repaired = broken.contains(ends) && wanted.provision && changes.iter().any(is_changed);
        let filter = found.subscriptions.get(ends).map(|found| super::found::parsed(&found.attributes, "FilterPolicy"));
        let was_other = earlier.subscriptions.get(ends).is_some_and(|earlier| earlier.filter != spec.filter);
        if filter.is_none() || is_repaired || applied.subscribed.get(ends).is_none() {
            next.subscribed.set(ends, seen.now);
            renewed.push(ends.clone());
        } else if was_other || spec.filter.is_some() && filter != spec.filter {
            next.refiltered.set(ends, seen.now);
            refiltered.push(ends.clone());
        }
    }
    // A subscription that hopgate has yet to remove stays on record until then.
    let in_use = next.tap_subscriptions();
    next.retain_subscriptions(|ends| {
        resources.subscriptions.contains_key(ends)
            || in_use.contains(ends)
            || wanted.provision && found.subscriptions.contains_key(ends)
    });
    if wanted.provision {
        return (Step::Provision { changes, renewed, refiltered }, Vec::new());
    }
    let refusal = |change: Change| {
        let state = if change.action == Action::Create { "is missing" } else { "differs" };
        let remedy = "provision is false, so deploy the output of `hopgate export terraform` or `cloudformation`";
        Finding::new("aws", format!("{} {state}", change.what), remedy)
    };
    let refusals =
        changes.iter().map(AwsChange::describe).map(refusal).filter(|_| !gates::only_retreats(applied, next));
    (Step::Provision { changes: Vec::new(), renewed, refiltered }, refusals.collect())
}

/// What AWS no longer needs once the old taps are gone.
fn tidy(wanted: &Wanted, seen: &Seen, next: &Applied, old_taps: &[String], provision: &Step) -> Vec<AwsChange> {
    let Step::Provision { changes: earlier, .. } = provision else { return Vec::new() };
    if !wanted.provision || wanted.reach == Reach::Additions {
        return Vec::new();
    }
    let mut last = next.clone();
    last.taps.retain(|tap| !old_taps.contains(&tap.name));
    let mut changes = diff(&with_taps(wanted.resources, &last, seen.found), seen.found, &last, Rigour::Everything);
    changes.retain(|change| !earlier.contains(change) && change.describe().action != Action::Create);
    changes
}

/// An ordered queue's messages are in its old queue and in its taps, and the gateway reads the older
/// place first. So before the queue's traffic turns, the place that it left last time must be empty.
fn out_of_turn(applied: &Applied, next: &Applied) -> Vec<String> {
    let mut queues = BTreeSet::new();
    for name in next.layout.queues.keys().filter(|name| next.is_ordered(name)) {
        match (applied.phase(name), next.stage(name)) {
            (Phase::Taken, Stage::Sqs) => {
                let taps = applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(name));
                queues.extend(taps.map(|tap| tap.name.clone()));
            }
            (Phase::Draining, Stage::FULL) => _ = queues.insert(name.clone()),
            _ => {}
        }
    }
    queues.into_iter().collect()
}

/// A queue that starts at `sqs` has had no time at `100%` for its filter to come into force.
fn young_filters(applied: &Applied, next: &Applied, seen: &Seen) -> Vec<Ends> {
    let in_use = applied.tap_subscriptions();
    let live = next.taps.iter().filter(|tap| tap.side == Side::Live);
    let is_young = |ends: &Ends| next.subscribed.get(ends).is_some_and(|since| seen.now < since + seen.filter_delay);
    live.flat_map(|tap| tap.members.iter().map(|member| tap.path_to(member)))
        .filter(|ends| !in_use.contains(ends) && is_young(ends))
        .collect()
}

/// Settings that stop or endanger what has been applied.
fn hazards(wanted: &Wanted, seen: &Seen) -> impl Iterator<Item = Finding> {
    let Seen { names, state, topology, found, account, .. } = *seen;
    let taps = state.applied.taps_in_service().map(|tap| tap.declaration(names));
    let mut own = taps.chain([names.parking_queue()]);
    let policy = own.find_map(|queue| Some(Finding::of(&queue.name, harmful_policy(topology, &queue)?)));
    let taken = topology.queues.values().filter(|queue| matches!(state.applied.stage(&queue.name), Stage::Share(_)));
    let limits = taken.filter_map(|queue| Some(Finding::of(&queue.name, untakeable(topology, queue, &[])?)));
    let denials = wanted.resources.subscriptions.iter().flat_map(move |((topic, queue), spec)| {
        [queue, &spec.dead_letters].map(|name| Some(Finding::of(name, denial(found, account, topic, name)?)))
    });
    policy.into_iter().chain(limits).chain(denials.flatten())
}

fn notes(paths: &Paths, seen: &Seen) -> Vec<Finding> {
    let (layout, topology, mut notes) = (paths.layout, seen.topology, Vec::new());
    for name in layout.exchanges.keys().filter(|name| topology.kind(name).is_none()) {
        notes.push(Finding::new(name, "the broker has no such exchange", ""));
    }
    for (name, _) in layout.exchanges.iter().filter(|(_, exchange)| exchange.producers == Producers::Native) {
        let rate = topology.exchanges.get(name).map_or(0.0, |real| real.message_stats.publish_in_details.rate);
        let text =
            format!("its producers count as native, and {rate:.1} messages a second are still published over AMQP");
        notes.extend((rate > 0.0).then(|| Finding::new(name, text, "keep the gateway running until they have moved")));
    }
    for (name, queue) in &layout.queues {
        let (applied, remedy) = (&seen.state.applied, format!("`{}` returns them", command("rollback", name)));
        let left =
            seen.found.queues.get(&layout.queue_name(name, Side::Live)).map_or(0, |found| Depth::of(found).total());
        if queue.stage <= Stage::Mirror && applied.stage(name) > Stage::Mirror {
            notes.push(Finding::new(name, "messages that are already in SQS stay there", remedy));
        } else if queue.stage <= Stage::Mirror && left > 0 && applied.sides_in_use(name).contains(&Side::Live) {
            notes.push(Finding::new(name, format!("{left} messages from an earlier stage are still in SQS"), remedy));
        }
        if !topology.queues.contains_key(name) && queue.stage != Stage::Sqs && !paths.may_be_deleted(name) {
            notes.push(Finding::new(
                name,
                "the broker has no such queue",
                "a queue that exists only on SQS is at stage sqs",
            ));
        }
        if queue.stage > applied.stage(name) {
            notes.extend(cautions(paths, topology, name, applied.stage(name)));
            let remedy = "have its SQS consumer publish those replies to RabbitMQ, or move the senders with it";
            notes.extend(seen.requested.contains(name).then(|| Finding::new(name, REQUESTS, remedy)));
        }
        notes.extend(paths.limits(name).into_iter().map(|limit| Finding::new(name, limit, "")));
    }
    let remedy = "it is replaced, and kept in case it recovers with messages; if it does not, delete it in RabbitMQ";
    notes.extend(seen.dead_taps.iter().map(|tap| Finding::new(tap, "this tap does not answer", remedy)));
    notes
}

/// What the next state records that the applied one does not.
fn differences(applied: &Applied, next: &Applied) -> Vec<Change> {
    let (before, layout, mut changes) = (&applied.layout, &next.layout, Vec::new());
    let mut add = |action, what| changes.push(Change::broker(action, what));
    for (name, exchange) in &layout.exchanges {
        match before.exchanges.get(name) {
            None => add(Action::Create, format!("record of exchange {name:?}")),
            Some(old) if old.producers != exchange.producers && exchange.producers == Producers::Native => {
                add(
                    Action::Update,
                    format!("exchange {name:?}: its producers go native, so its queues can no longer go below 100%"),
                );
            }
            Some(old) if old != exchange || before.prefix != layout.prefix => {
                add(Action::Update, format!("settings of exchange {name:?}"))
            }
            Some(_) => {}
        }
    }
    for (name, queue) in &layout.queues {
        match before.queues.get(name) {
            None => add(Action::Create, format!("queue {name:?} at stage {}", queue.stage)),
            Some(old) if old.stage != queue.stage => {
                add(Action::Update, format!("queue {name:?}: stage {} -> {}", old.stage, queue.stage));
            }
            Some(old) if old != queue || before.prefix != layout.prefix => {
                add(Action::Update, format!("bindings or settings of queue {name:?}"))
            }
            Some(_) => {}
        }
    }
    let exchanges = before
        .exchanges
        .keys()
        .filter(|name| !layout.exchanges.contains_key(*name))
        .map(|name| ("exchange", name, "SNS topic"));
    let queues = before
        .queues
        .keys()
        .filter(|name| !layout.queues.contains_key(*name))
        .map(|name| ("queue", name, "SQS queues"));
    for (kind, name, kept) in exchanges.chain(queues) {
        add(Action::Remove, format!("record of {kind} {name:?}, leaving it and its {kept} in place"));
    }
    for tap in &next.taps[applied.taps.len()..] {
        let members: Vec<_> = tap.members.iter().map(|member| &member.queue).collect();
        add(Action::Create, format!("tap {}, for {members:?}", tap.name));
    }
    if applied.numbers != next.numbers && !applied.taps.is_empty() {
        add(Action::Update, "header matching, to follow the broker's new version".into());
    }
    changes
}
