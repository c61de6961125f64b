//! Queues that are bound to a mapped exchange and are not in the mapping.

use std::collections::{BTreeMap, BTreeSet};

use super::{finding::Finding, state::Applied};
use crate::{mapping::Layout, topology::Topology};

/// By exchange.
pub type Unmapped = BTreeMap<String, BTreeSet<String>>;

/// Every exchange of the layout is listed. Queues that go with their consumer are left out.
pub fn unmapped(layout: &Layout, topology: &Topology) -> Unmapped {
    let mut unmapped: Unmapped = layout.exchanges.keys().map(|name| (name.clone(), BTreeSet::new())).collect();
    let is_unmapped = |name: &String| !layout.queues.contains_key(name) && !topology.is_incidental(name);
    for queue in topology.queues.values().filter(|queue| is_unmapped(&queue.name) && !queue.is_temporary()) {
        for binding in topology.bindings_of(&queue.name) {
            unmapped.get_mut(&binding.source).map(|queues| queues.insert(queue.name.clone()));
        }
    }
    unmapped
}

/// Those that were not bound when the mapping was last applied.
pub fn newly_bound(layout: &Layout, applied: &Applied, topology: &Topology) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (exchange, queues) in unmapped(layout, topology) {
        let Some(known) = applied.unmapped.get(&exchange) else { continue };
        findings.extend(queues.difference(known).filter(|name| !applied.layout.queues.contains_key(*name)).map(
            |name| {
                let remedy = "add it with `hopgate import --update`, or run `hopgate apply` to leave it out";
                Finding::new(name, format!("it is newly bound to {exchange:?}, and is not in the mapping"), remedy)
            },
        ));
    }
    findings
}
