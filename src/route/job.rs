//! A delivery on its way, with a type for each phase:
//!
//! ```text
//! Incoming ─► Outgoing ─► acked
//!     └───────────┴─► Parking ─► acked
//! ```

use std::sync::Arc;

use super::dedup::Destinations;
use crate::{
    envelope::{Identity, Parked, Upload},
    flow::Held,
    message::{Message, Raw},
    request::Entry,
};

/// What it takes to finish a delivery: its tag, and the lines in which it holds up others.
#[derive(Default)]
pub(super) struct Ticket {
    pub tag: u64,
    pub group: Option<String>,
    pub identity: Option<Identity>,
}

/// Decoded and routed. It may be waiting for an earlier message with its ordering key or its identity.
#[derive(Default)]
pub(super) struct Incoming {
    pub ticket: Ticket,
    pub raw: Raw,
    pub message: Message,
    /// The route's members that have yet to get it, by index.
    pub to: Vec<usize>,
    /// The ids of those that have it.
    pub served: Vec<u64>,
    pub held: Option<Held>,
}

/// Encoded. It waits for a request, is in one, or waits for a retry.
pub struct Outgoing {
    pub(super) incoming: Box<Incoming>,
    pub entry: Entry,
    /// A body that must be in S3 before the entry is sent.
    pub upload: Option<Upload>,
    /// Set by the sender if the cache that replicas share knows it, so that it was not sent.
    pub is_duplicate: bool,
    /// Who the entry is for.
    pub(super) destinations: Destinations,
    pub(super) history: History,
}

impl Outgoing {
    /// What the cache that replicas share knows it by, if that cache is in use.
    pub fn shared_id(&self) -> Option<String> {
        Some(self.incoming.ticket.identity?.delivery_id(&self.destinations))
    }
}

/// How an entry has fared.
#[derive(Default)]
pub(super) struct History {
    pub failures: u32,
    /// Whether it gets a request to itself, because it may be what spoils the requests that it is in.
    pub goes_alone: bool,
    /// The failures that came while other messages were being accepted.
    pub own_failures: u32,
    /// The failures that came while other messages waited for this one.
    pub blocking_failures: u32,
    /// The route's score at its last failure.
    pub score: Score,
    /// Held while it counts as stuck.
    pub stuck: Option<Arc<()>>,
}

/// The messages of a route that were accepted, and that failed at their first try.
#[derive(Clone, Copy, Default)]
pub(super) struct Score {
    pub accepted: u64,
    pub failed: u64,
}

/// It cannot be sent, and goes to the parking queue.
pub struct Parking {
    pub(super) ticket: Ticket,
    pub parked: Parked,
    pub(super) _held: Option<Held>,
}
