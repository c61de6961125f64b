//! What the applied state asks a gateway to do.

use std::collections::BTreeMap;

use crate::{
    aws::Target,
    contract::SQS_MAX_BYTES,
    envelope::OrderBy,
    mapping::{Arrivals, Paths, Side, Stage},
    plan::{Applied, Member, Tap},
    routing::Numbers,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The queue that is read.
    pub queue: String,
    pub role: Role,
    pub target: Target,
    pub max_bytes: usize,
    pub order_by: Option<OrderBy>,
    pub pins: Vec<String>,
    pub numbers: Numbers,
    pub turn: Turn,
    /// Attach only while there is something to read, so that others can tell when it has drained.
    pub until_idle: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Tap(Tap),
    Take(Take),
    /// From an SQS queue into this exchange.
    Inbound(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Take {
    pub member: Member,
    pub stage: Stage,
    pub arrivals: Arrivals,
    /// Whether a delivery that the live tap provably has too may be acked as drift.
    pub acks_drift: bool,
    pub delivery_limit: Option<i64>,
    pub repeats_on_cancel: bool,
}

/// When an ordered route may start, so that it overtakes nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum Turn {
    /// Traffic is still going the old way.
    NotYet,
    /// Once these queues have drained.
    After(Vec<String>),
}

impl Route {
    /// By a name that is unique among them.
    pub fn all(applied: &Applied) -> BTreeMap<String, Self> {
        let (layout, paths) = (&applied.layout, Paths::new(&applied.layout));
        let taps = applied.declared_taps().map(|tap| Self::tap(applied, tap));
        let taken = |name: &&String| match applied.stage(name) {
            Stage::Sqs => applied.record(name).on_broker,
            stage => stage > Stage::Mirror,
        };
        let takes = layout.queues.keys().filter(taken).map(|name| Self::take(applied, &paths, name));
        let inbound = layout.exchanges.iter().filter(|(_, exchange)| exchange.inbound).map(|(name, exchange)| {
            let [_, queue, _] = layout.inbound_names(name);
            let order_by = exchange.order().cloned();
            Self {
                order_by,
                ..Self::new(applied, format!("sqs:{queue}"), Role::Inbound(name.clone()), Target::Queue(queue))
            }
        });
        taps.chain(takes).chain(inbound).map(|route| (route.queue.clone(), route)).collect()
    }

    fn new(applied: &Applied, queue: String, role: Role, target: Target) -> Self {
        let (numbers, turn) = (applied.numbers, Turn::After(Vec::new()));
        Self {
            queue,
            role,
            target,
            max_bytes: SQS_MAX_BYTES,
            order_by: None,
            pins: Vec::new(),
            numbers,
            turn,
            until_idle: false,
        }
    }

    fn tap(applied: &Applied, tap: &Tap) -> Self {
        let mut route = Self {
            max_bytes: tap.max_message_size as usize,
            order_by: tap.order_by.clone(),
            pins: tap.pins.clone(),
            until_idle: tap.retired && !switching(applied, &tap.name),
            // Left out, so that the route does not restart while the tap still has all the traffic.
            ..Self::new(
                applied,
                tap.name.clone(),
                Role::Tap(Tap { retired: false, ..tap.clone() }),
                Target::Topic(tap.topic.clone()),
            )
        };
        if route.order_by.is_some() {
            let older = applied.taps.iter().take_while(|other| other.name != tap.name);
            let older = older
                .filter(|other| (&other.exchange, other.side) == (&tap.exchange, tap.side))
                .map(|other| &other.name);
            let ordered = |queue: &&String| applied.layout.order(&applied.layout.queues[*queue]).is_some();
            let handed_over =
                applied.draining().filter(|queue| tap.side == Side::Live && tap.serves(queue)).filter(ordered);
            route.turn = turn(applied, older.chain(handed_over), !tap.retired);
        }
        route
    }

    fn take(applied: &Applied, paths: &Paths, name: &str) -> Self {
        let (layout, record) = (&applied.layout, applied.record(name));
        let (queue, sqs_name) = (&layout.queues[name], layout.queue_name(name, Side::Live));
        let take = Take {
            member: Member {
                queue: name.into(),
                sqs_name: sqs_name.clone(),
                label: layout.label(name, Side::Live),
                rollbacks: record.rollbacks,
                rules: Vec::new(),
            },
            stage: if record.drained { Stage::Sqs } else { queue.stage.min(Stage::FULL) },
            arrivals: Arrivals::new(paths, queue),
            acks_drift: record.drained,
            delivery_limit: record.delivery_limit,
            repeats_on_cancel: record.repeats_on_cancel,
        };
        let mut route = Self {
            order_by: layout.order(queue).cloned(),
            pins: queue.pin_headers.clone(),
            ..Self::new(applied, name.into(), Role::Take(take), Target::Queue(sqs_name))
        };
        if route.order_by.is_some() && queue.stage == Stage::Sqs {
            route.until_idle = !record.drained && !switching(applied, name);
        } else if route.order_by.is_some() {
            let taps = applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(name));
            route.turn = turn(applied, taps.map(|tap| &tap.name), true);
        }
        route
    }

    pub fn members(&self) -> &[Member] {
        match &self.role {
            Role::Tap(tap) => &tap.members,
            Role::Take(take) => std::slice::from_ref(&take.member),
            Role::Inbound(_) => &[],
        }
    }

    pub fn as_take(&self) -> Option<&Take> {
        if let Role::Take(take) = &self.role { Some(take) } else { None }
    }

    /// The per cent to take, if that is not everything.
    pub fn share(&self) -> Option<u8> {
        if let Stage::Share(percent @ ..100) = self.as_take()?.stage { Some(percent) } else { None }
    }

    pub fn is_mirror(&self) -> bool {
        matches!(&self.role, Role::Tap(tap) if tap.side == Side::Mirror)
    }

    /// A take cancels its consumer to stop, and so returns nothing to the user's queue. The others
    /// stay attached for as long as they hold anything, which is how a drained queue is recognised.
    pub fn cancels(&self) -> bool {
        self.as_take().is_some() && !self.until_idle
    }

    /// The labels of its metrics, which outlast a tap.
    pub fn labels(&self) -> (&'static str, &str) {
        match &self.role {
            Role::Tap(tap) => (if tap.side == Side::Live { "live" } else { "mirror" }, &tap.exchange),
            Role::Take(_) => ("take", &self.queue),
            Role::Inbound(exchange) => ("inbound", exchange),
        }
    }
}

/// Whether a switch has yet to turn the traffic of this queue or tap.
fn switching(applied: &Applied, queue: &str) -> bool {
    applied.switch_of(queue).is_some_and(|switch| !switch.has_turned())
}

fn turn<'a>(applied: &Applied, earlier: impl Iterator<Item = &'a String>, newest: bool) -> Turn {
    let earlier: Vec<_> = earlier.cloned().collect();
    if newest && earlier.iter().any(|queue| switching(applied, queue)) { Turn::NotYet } else { Turn::After(earlier) }
}
