//! Decides which deliveries are duplicates. A cache that forgets causes a repeat, never a loss.
//!
//! By default it removes only the repeats that hopgate itself would cause. It remembers a message
//! that AWS accepted after its channel was lost: no ack for that was sent, so it is certain to come
//! back. That memory cancels one redelivery, and is then gone. A message whose ack was sent is not
//! remembered, since a redelivery that looks the same may be a later message with the same content.
//!
//! With an idempotency key, every accepted message is remembered, and every delivery is looked up.

use std::sync::Arc;

use moka::{policy::EvictionPolicy, sync::Cache};

use crate::{
    envelope::{Identity, digest},
    mapping::Dedup,
    message::Message,
    plan::Member,
};

/// The ids of some of a route's members.
pub type Destinations = Arc<[u64]>;

/// It covers the count of rollbacks, so that a message which was returned and is taken again passes.
pub fn destination_id(member: &Member) -> u64 {
    digest((&member.sqs_name, member.rollbacks), &[]) as u64
}

/// One for each replica.
pub struct Deduplicator {
    settings: Dedup,
    /// By message and by the queue that it was read from.
    served: Cache<(Identity, u64), Destinations>,
}

impl Deduplicator {
    /// `None` if deduplication is off.
    pub fn new(settings: &Dedup) -> Option<Self> {
        // The default policy turns new keys away when the cache is full.
        let builder = Cache::builder().eviction_policy(EvictionPolicy::lru());
        let served = builder.max_capacity(settings.max_entries).time_to_live(settings.window).build();
        settings.enabled.then(|| Self { settings: settings.clone(), served })
    }

    pub(super) fn has_key(&self) -> bool {
        self.settings.key.is_some()
    }

    /// What to look a delivery up by. `None` if it cannot be a duplicate.
    pub(super) fn identify(&self, message: &Message, redelivered: bool) -> Option<Identity> {
        match &self.settings.key {
            Some(key) => Identity::of(message, key, self.settings.content),
            None => redelivered.then(|| Identity::whole(message))?,
        }
    }

    /// A key means the same in every queue. A redelivery comes from the queue that it went back to.
    fn entry(&self, identity: Identity, source: u64) -> (Identity, u64) {
        (identity, if self.has_key() { 0 } else { source })
    }

    /// Who has the message already.
    pub(super) fn served(&self, identity: Identity, source: u64) -> Option<Destinations> {
        let entry = self.entry(identity, source);
        let served = self.served.contains_key(&entry).then(|| self.served.get(&entry))??;
        if !self.has_key() {
            self.served.invalidate(&entry);
        }
        Some(served)
    }

    /// Forgets the redeliveries that were expected from this queue. If another replica sends one, the
    /// memory of it would cancel a later message with the same content, which changes the order.
    pub(super) fn expect_no_redelivery(&self, source: u64) {
        if !self.has_key() {
            let expected = self.served.iter().filter(|(entry, _)| entry.1 == source);
            expected.for_each(|(entry, _)| self.served.invalidate(&*entry));
        }
    }

    /// Notes that AWS has accepted the message, which all of `served` now have.
    pub(super) fn record(
        &self,
        message: &Message,
        identity: Option<Identity>,
        source: u64,
        can_ack: bool,
        served: impl FnOnce() -> Destinations,
    ) {
        let identity = if self.has_key() { identity } else { (!can_ack).then(|| Identity::whole(message)).flatten() };
        identity.inspect(|identity| self.served.insert(self.entry(*identity, source), served()));
    }
}
