//! What a plan is made from.

use std::collections::BTreeSet;

use super::{
    found::Found,
    names::Names,
    resources::{Account, Resources},
    snapshot::Snapshot,
};
use crate::{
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
    }
    layout.exchanges.extend(applied.exchanges.clone());
    layout.queues.extend(applied.queues.clone());
    layout
}
