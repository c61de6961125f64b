//! What a plan is made from.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    finding::Finding,
    found::Found,
    journal::Moves,
    names::Names,
    resources::{Account, Resources},
    snapshot::Snapshot,
};
use crate::{
    consumer::Judgement,
    mapping::{Layout, MirrorBound},
    topology::Topology,
};

/// How much a command may change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Everything,
    /// The queues that it names. Other taps keep their settings.
    SomeQueues,
    /// Only what does not exist yet.
    Additions,
}

pub struct Wanted<'a> {
    pub layout: &'a Layout,
    pub resources: &'a Resources,
    pub mirror_bound: MirrorBound,
    /// When false, the AWS side is checked and never changed.
    pub provision: bool,
    pub reach: Reach,
    /// The queues that the command names. The layout has their stages already.
    pub moves: &'a Moves,
    /// The held queues that the mapping would move forwards, and that the layout leaves where they are.
    pub held: &'a [Finding],
    /// Who asks, and why for a queue that is not named.
    pub by: &'a str,
    pub why: &'a str,
}

#[cfg(test)]
impl<'a> Wanted<'a> {
    /// As a plain `apply` wants it.
    pub fn everything(layout: &'a Layout, resources: &'a Resources) -> Self {
        let (mirror_bound, moves) = (MirrorBound::default(), const { &Moves::new() });
        Self {
            layout,
            resources,
            mirror_bound,
            provision: true,
            reach: Reach::Everything,
            moves,
            held: &[],
            by: "",
            why: "",
        }
    }
}

/// What was seen of the broker, of AWS and of the gateways.
pub struct Seen<'a> {
    pub names: &'a Names,
    pub state: &'a Snapshot,
    pub topology: &'a Topology,
    /// The taps that exist and do not answer.
    pub dead_taps: &'a BTreeSet<String>,
    pub account: &'a Account,
    pub found: &'a Found,
    /// The replicas that are running.
    pub gateways: usize,
    /// By queue, the verdicts on the SQS consumers that the gates are to go by.
    pub judgements: &'a BTreeMap<String, Judgement>,
    /// The queues that have lately got requests.
    pub requested: &'a BTreeSet<String>,
    /// The seconds that a new or changed filter needs before traffic depends on it.
    pub filter_delay: u64,
    /// Seconds since 1970.
    pub now: u64,
}

/// The applied layout with what only the mapping has added to it, so that a stale mapping undoes nothing.
pub fn extended(applied: &Layout, wanted: &Layout) -> Layout {
    let mut layout = wanted.clone();
    if !applied.queues.is_empty() || !applied.exchanges.is_empty() {
        layout.prefix.clone_from(&applied.prefix);
        layout.tags.extend(applied.tags.clone());
        layout.kms_key = applied.kms_key.clone().or(layout.kms_key);
    }
    layout.exchanges.extend(applied.exchanges.clone());
    layout.queues.extend(applied.queues.clone());
    layout
}
