//! What a route reads, and where it sends. A change to any of this replaces the route.

use std::time::Duration;

use crate::{
    contract::SQS_MAX_BYTES,
    envelope::OrderBy,
    mapping::{Arrivals, Paths, Side, Stage},
    plan::{Applied, Member, Tap},
    request::Target,
    routing::Numbers,
};

/// Nobody waits for a copy, and full batches cost a tenth.
const MIRROR_LINGER: Duration = Duration::from_secs(1);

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
    /// In place of the gateway's. An ordered route and a share have none, since they hold too few messages to wait for more.
    pub linger: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Tap(Tap),
    Take {
        member: Member,
        /// The per cent to take, if that is not everything.
        share: Option<u8>,
        arrivals: Arrivals,
    },
    /// From an SQS queue into this exchange. No machine runs it.
    Inbound(String),
}

impl Route {
    pub(super) fn tap(applied: &Applied, tap: &Tap) -> Self {
        let usual = (tap.side == Side::Mirror).then_some(MIRROR_LINGER);
        let chosen = |member: &Member| Some(applied.layout.queues.get(&member.queue)?.linger?.0);
        Self {
            linger: tap
                .members
                .iter()
                .map(|member| chosen(member).or(usual))
                .min()
                .flatten()
                .filter(|_| tap.order_by.is_none()),
            queue: tap.name.clone(),
            // A tap that retires goes on with the same route.
            role: Role::Tap(Tap { retired: false, ..tap.clone() }),
            target: Target::Topic(tap.topic.clone()),
            max_bytes: tap.max_message_size as usize,
            order_by: tap.order_by.clone(),
            pins: tap.pins.clone(),
            numbers: applied.numbers,
        }
    }

    pub(super) fn take(applied: &Applied, paths: &Paths, name: &str) -> Self {
        let layout = &applied.layout;
        let (queue, sqs_name) = (&layout.queues[name], layout.queue_name(name, Side::Live));
        let member = Member {
            queue: name.into(),
            sqs_name: sqs_name.clone(),
            label: layout.label(name, Side::Live),
            rollbacks: applied.record(name).rollbacks,
            rules: Vec::new(),
            format: queue.format,
        };
        let share = if let Stage::Share(percent @ ..100) = queue.stage { Some(percent) } else { None };
        Self {
            queue: name.into(),
            linger: queue.linger.map(|linger| linger.0).filter(|_| share.is_none() && layout.order(queue).is_none()),
            role: Role::Take { member, share, arrivals: Arrivals::new(paths, queue) },
            target: Target::Queue(sqs_name),
            max_bytes: SQS_MAX_BYTES,
            order_by: layout.order(queue).cloned(),
            pins: queue.pin_headers.clone(),
            numbers: applied.numbers,
        }
    }

    pub(super) fn inbound(applied: &Applied, exchange: &str) -> Self {
        let [_, queue, _] = applied.layout.inbound_names(exchange);
        Self {
            queue: format!("sqs:{queue}"),
            role: Role::Inbound(exchange.into()),
            target: Target::Queue(queue),
            max_bytes: SQS_MAX_BYTES,
            order_by: None,
            linger: None,
            pins: Vec::new(),
            numbers: applied.numbers,
        }
    }

    /// A tap's route to one member's SQS queue, without SNS.
    pub(super) fn straight_to(&self, tap: &Tap, member: &Member) -> Self {
        Self {
            role: Role::Tap(Tap { members: vec![member.clone()], ..tap.clone() }),
            target: Target::Queue(member.sqs_name.clone()),
            order_by: self.order_by.clone().filter(|_| member.sqs_name.ends_with(".fifo")),
            ..self.clone()
        }
    }

    pub fn members(&self) -> &[Member] {
        match &self.role {
            Role::Tap(tap) => &tap.members,
            Role::Take { member, .. } => std::slice::from_ref(member),
            Role::Inbound(_) => &[],
        }
    }

    pub fn as_tap(&self) -> Option<&Tap> {
        if let Role::Tap(tap) = &self.role { Some(tap) } else { None }
    }

    pub fn is_take(&self) -> bool {
        matches!(self.role, Role::Take { .. })
    }

    pub fn share(&self) -> Option<u8> {
        if let Role::Take { share, .. } = self.role { share } else { None }
    }

    pub fn is_mirror(&self) -> bool {
        self.as_tap().is_some_and(|tap| tap.side == Side::Mirror)
    }

    /// Whether one replica at a time reads it, under a lease. The broker sees to that for an ordered tap.
    pub fn needs_lease(&self) -> bool {
        self.share().is_some() || self.is_take() && self.order_by.is_some()
    }

    /// The labels of its metrics, which outlast a tap.
    pub fn labels(&self) -> (&'static str, &str) {
        match &self.role {
            Role::Tap(tap) => (if tap.side == Side::Live { "live" } else { "mirror" }, &tap.exchange),
            Role::Take { .. } => ("take", &self.queue),
            Role::Inbound(exchange) => ("inbound", exchange),
        }
    }
}
