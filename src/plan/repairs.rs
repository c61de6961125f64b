//! What the applied state relies on in the broker, and no longer finds there.
//!
//! An AMQP consumer declares its topology whenever it connects. From `100%` on only hopgate does, so
//! `apply` and the running gateway both carry out this list.

use std::collections::BTreeSet;

use super::{
    finding::{Action, Change},
    names::Names,
    op::{Bind, End, Op},
    state::{Applied, Phase, Tap},
};
use crate::{
    mapping::{ExchangeKind, Layout, Paths, Producers, Side, Stage},
    topology::{BindingInfo, Topology},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Until it is made, messages do not arrive.
    MissesMessages,
    /// Until it is made, messages arrive twice.
    RepeatsMessages,
    Housekeeping,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Repair {
    /// The queue, tap or exchange.
    pub about: String,
    pub urgency: Urgency,
    pub change: Change,
    pub ops: Vec<Op>,
}

impl Repair {
    /// Why a gateway is not ready until this is made. `None` if messages arrive meanwhile.
    pub fn defect(&self) -> Option<String> {
        (self.urgency == Urgency::MissesMessages)
            .then(|| format!("hopgate has yet to restore the {}", self.change.what))
    }
}

fn restoring(about: &str, what: String, ops: Vec<Op>) -> Repair {
    Repair { about: about.into(), urgency: Urgency::MissesMessages, change: Change::broker(Action::Create, what), ops }
}

/// The bindings that an application has declared again since the queue's handover, and that its tap has too.
pub fn rebound<'a>(applied: &Applied, topology: &'a Topology, queue: &str) -> Vec<&'a BindingInfo> {
    let bindings = topology.bindings_of(queue);
    if bindings.is_empty() || applied.stage(queue) != Stage::Sqs || applied.switch_of(queue).is_some() {
        return Vec::new();
    }
    let rules = applied.layout.rules(&applied.layout.queues[queue].bindings);
    let tapped = |binding: &&BindingInfo| {
        topology
            .rule(binding)
            .is_ok_and(|rule| rules.get(binding.source.as_str()).is_some_and(|rules| rules.contains(&rule)))
    };
    bindings.iter().filter(tapped).collect()
}

struct Survey<'a> {
    names: &'a Names,
    applied: &'a Applied,
    wanted: &'a Layout,
    topology: &'a Topology,
    /// The exchanges that the old consumers no longer declare.
    relied_on: BTreeSet<&'a str>,
}

/// In the order in which they must be made. What `wanted` no longer has is not restored, and an old
/// queue keeps its bindings while its tap is not known to answer.
pub fn repairs(
    names: &Names,
    applied: &Applied,
    wanted: &Layout,
    topology: &Topology,
    answers: &dyn Fn(&str) -> bool,
) -> Vec<Repair> {
    let survey =
        Survey { names, applied, wanted, topology, relied_on: Paths::leading_to_moved_queues(&applied.layout) };
    let mut repairs = survey.installation();
    repairs.extend(survey.forgotten_exchanges());
    repairs.extend(survey.relied_on.iter().filter_map(|name| survey.exchange_bindings(name)));
    repairs.extend(applied.taps_in_service().filter_map(|tap| survey.tap(tap)));
    repairs.extend(survey.taken().flat_map(|name| survey.taken_queue(name)));
    repairs.extend(survey.forgotten_old_queues());
    let working = applied.taps_in_service().filter(|tap| tap.side == Side::Live && answers(&tap.name));
    repairs.extend(working.flat_map(|tap| survey.old_queues(tap)));
    repairs
}

impl Survey<'_> {
    fn installation(&self) -> Vec<Repair> {
        let Self { names, topology, .. } = self;
        let missing = names.exchanges().into_iter().filter(|name| !topology.exchanges.contains_key(name));
        let declare = |name: &String| Op::own_exchange(name, &ExchangeKind::Fanout, name, *name == names.state());
        let mut repairs: Vec<_> =
            missing.map(|name| restoring(&name, format!("exchange {name}"), vec![declare(&name)])).collect();
        let parked = names.parked();
        if topology.bindings_of(&parked).is_empty() {
            let end = End { queue: parked.clone(), binds: vec![Bind::default()] };
            let ops = vec![Op::DeclareQueue(names.parking_queue()), Op::BindQueue { source: parked.clone(), end }];
            repairs.push(restoring(&parked, format!("parking queue {parked}"), ops));
        }
        // Release 0.1 kept one empty queue of this name for each queue at `sqs`.
        let unused = names.of("drift.");
        repairs.extend(topology.queues.keys().filter(|name| name.starts_with(&unused)).map(|name| Repair {
            about: name.clone(),
            urgency: Urgency::Housekeeping,
            change: Change::broker(Action::Remove, format!("queue {name}, which is no longer used")),
            ops: vec![Op::DeleteQueue(name.clone())],
        }));
        repairs
    }

    /// The queues at `100%` that stay there or go on, and that no switch is binding.
    fn taken(&self) -> impl Iterator<Item = &String> {
        let stays = |name: &String| self.wanted.queues.get(name).is_some_and(|queue| queue.stage >= Stage::FULL);
        self.applied.layout.queues.keys().filter(move |name| {
            self.applied.phase(name) == Phase::Taken && self.applied.switch_of(name).is_none() && stays(name)
        })
    }

    /// Whether the exchange is gone, is one that the broker forgets, and still has producers.
    fn is_forgotten(&self, exchange: &str) -> bool {
        let layout = &self.applied.layout;
        self.topology.kind(exchange).is_none()
            && self.applied.forgettable.exchanges.contains_key(exchange)
            && layout.exchanges.get(exchange).is_some_and(|exchange| exchange.producers != Producers::Native)
            && self.relied_on.contains(exchange)
    }

    fn forgotten_exchanges(&self) -> impl Iterator<Item = Repair> {
        let recorded = self.applied.forgettable.exchanges.iter();
        recorded.filter(|(name, _)| self.is_forgotten(name)).map(|(name, exchange)| {
            let what = format!("exchange {name:?}, which the broker has forgotten");
            restoring(name, what, vec![Op::DeclareExchange(exchange.clone())])
        })
    }

    /// Whether the exchange is there as it is mapped, or is about to be.
    fn can_bind_to(&self, exchange: &str) -> bool {
        let mapped = self.applied.layout.exchanges.get(exchange).map(|exchange| &exchange.kind);
        mapped.is_some() && self.topology.kind(exchange).as_ref() == mapped || self.is_forgotten(exchange)
    }

    /// The bindings that feed this exchange, if they went with one of their ends. One that was
    /// removed on its own is the user's doing, and is reported as drift.
    fn exchange_bindings(&self, name: &str) -> Option<Repair> {
        let Self { applied, topology, .. } = self;
        let is_forgettable = |exchange: &str| applied.forgettable.exchanges.contains_key(exchange);
        let leads_nowhere = || {
            let mut all = topology.queue_bindings.values().chain(topology.exchange_bindings.values()).flatten();
            !all.any(|binding| binding.source == name)
        };
        let (wanted, mut ops) = (self.wanted.rules(&self.wanted.exchanges.get(name)?.bindings), Vec::new());
        for (source, mut rules) in applied.layout.rules(&applied.layout.exchanges[name].bindings) {
            let real = topology.feeders_of(name).iter().filter(|binding| binding.source == source);
            let real: Vec<_> = real.flat_map(|binding| topology.rule(binding)).collect();
            rules.retain(|rule| !real.contains(rule) && wanted.get(source).is_some_and(|wanted| wanted.contains(rule)));
            let went_with_an_end = || is_forgettable(source) || is_forgettable(name) || leads_nowhere();
            if !rules.is_empty() && self.can_bind_to(source) && self.can_bind_to(name) && went_with_an_end() {
                let binds = rules.iter().map(Bind::of).collect();
                ops.push(Op::BindExchange { source: source.into(), destination: name.into(), binds });
            }
        }
        (!ops.is_empty()).then(|| restoring(name, format!("bindings that feed exchange {name:?}"), ops))
    }

    /// An old queue at `sqs` has no bindings, but producers may still address it by name.
    fn forgotten_old_queues(&self) -> impl Iterator<Item = Repair> {
        let is_due = |name: &String| {
            let stays = self.wanted.queues.get(name).is_some_and(|queue| queue.stage >= Stage::FULL);
            stays && self.applied.stage(name) == Stage::Sqs && !self.topology.queues.contains_key(name)
        };
        self.applied.forgettable.queues.iter().filter(move |(name, _)| is_due(name)).map(|(name, queue)| {
            restoring(
                name,
                format!("queue {name:?}, which the broker has forgotten"),
                vec![Op::DeclareQueue(queue.clone())],
            )
        })
    }

    fn tap(&self, tap: &Tap) -> Option<Repair> {
        let bound = self.topology.rules_between(&tap.exchange, &tap.name);
        // A mirror tap with a binding that its queue lacks would change what producers see returned.
        let missing = tap.members.iter().flat_map(|member| {
            let own = (tap.side == Side::Mirror).then(|| self.topology.rules_between(&tap.exchange, &member.queue));
            member.rules.iter().filter(move |rule| own.as_ref().is_none_or(|own| own.contains(rule)))
        });
        let end = End::new(&tap.name, missing.filter(|rule| !bound.contains(rule)));
        (!end.binds.is_empty() && self.can_bind_to(&tap.exchange)).then(|| {
            let ops = vec![
                Op::DeclareQueue(tap.declaration(self.names)),
                Op::BindQueue { source: tap.exchange.clone(), end },
            ];
            restoring(&tap.name, format!("tap {}, which has lost its bindings or was deleted", tap.name), ops)
        })
    }

    fn taken_queue(&self, name: &str) -> Option<Repair> {
        let (layout, record) = (&self.applied.layout, self.applied.record(name));
        let forgotten = match self.topology.queues.contains_key(name) {
            true => None,
            false => Some(self.applied.forgettable.queues.get(name)?),
        };
        let mut ops = Vec::from_iter(forgotten.cloned().map(Op::DeclareQueue));
        let wanted = self.wanted.rules(&self.wanted.queues[name].bindings);
        for (exchange, mut rules) in layout.rules(&layout.queues[name].bindings) {
            let bound = self.topology.rules_between(exchange, name);
            rules.retain(|rule| {
                !bound.contains(rule) && wanted.get(exchange).is_some_and(|wanted| wanted.contains(rule))
            });
            if !rules.is_empty() && self.can_bind_to(exchange) {
                ops.push(Op::BindQueue {
                    source: exchange.into(),
                    end: record.restoring(name, exchange, layout, &rules),
                });
            }
        }
        let what = match forgotten {
            Some(_) => format!("queue {name:?}, which the broker has forgotten"),
            None => format!("bindings of queue {name:?}, which are mapped and missing"),
        };
        (!ops.is_empty()).then(|| restoring(name, what, ops))
    }

    fn old_queues(&self, tap: &Tap) -> Vec<Repair> {
        let unbind = |name: &String| {
            let kind = self.topology.kind(&tap.exchange).filter(|_| self.can_bind_to(&tap.exchange))?;
            let bindings =
                rebound(self.applied, self.topology, name).into_iter().filter(|binding| binding.source == tap.exchange);
            let end = End::new(name, &bindings.flat_map(|binding| binding.rule(&kind)).collect::<Vec<_>>());
            let what =
                format!("bindings of queue {name:?} on {:?} that were declared again after its handover", tap.exchange);
            (!end.binds.is_empty()).then(|| Repair {
                about: name.clone(),
                urgency: Urgency::RepeatsMessages,
                change: Change::broker(Action::Remove, what),
                // The tap is bound first, so that the messages always have one way.
                ops: self
                    .tap(tap)
                    .into_iter()
                    .flat_map(|repair| repair.ops)
                    .chain([Op::UnbindQueue { source: tap.exchange.clone(), kind, end }])
                    .collect(),
            })
        };
        tap.members.iter().filter_map(|member| unbind(&member.queue)).collect()
    }
}
