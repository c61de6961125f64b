//! What goes into a route's machine, and what comes out.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use serde::{Deserialize, Serialize};

use super::{conditions::Conditions, dedup::Deduplicator, job::Parking, outlet::Request};
use crate::{
    flow::{Ack, Allowance, BreakerState, Deliveries, Meter},
    mapping::GatewaySettings,
    message::Delivery,
    plan::PathCheck,
    request::{Failure, Sent},
};

/// Why parking fails while the broker blocks publishers.
pub const BLOCKED_BY_ALARM: &str = "messages wait to be parked, and RabbitMQ has a memory or disk alarm";

/// Requests in flight over all routes, since each takes a connection of its own.
const REQUESTS: u16 = 1000;

/// What all of a replica's routes share.
pub struct Shared {
    pub settings: GatewaySettings,
    pub bucket: Option<String>,
    pub dedup: Option<Deduplicator>,
    /// The bytes of the deliveries that are not finished.
    pub buffer: Arc<Meter>,
    /// The bytes of the copies that live taps keep until their next check.
    pub kept: Arc<Meter>,
    pub requests: Arc<Meter>,
    allowance: Mutex<Allowance>,
    /// One moment, also in milliseconds since 1970.
    epoch: (Instant, u64),
}

impl Shared {
    pub fn new(settings: &GatewaySettings, bucket: Option<String>, epoch: (Instant, u64)) -> Arc<Self> {
        Arc::new(Self {
            settings: settings.clone(),
            bucket,
            dedup: Deduplicator::new(&settings.dedup),
            buffer: Meter::new(settings.max_buffered as usize),
            kept: Meter::new((settings.max_buffered as usize).div_ceil(2)),
            requests: Meter::new(REQUESTS.max(settings.max_in_flight.get()).into()),
            allowance: Mutex::new(Allowance::new(epoch.0)),
            epoch,
        })
    }

    pub fn allowance(&self) -> MutexGuard<'_, Allowance> {
        self.allowance.lock().expect("no holder panics")
    }

    pub fn unix_millis(&self, now: Instant) -> u64 {
        self.epoch.1 + (now - self.epoch.0).as_millis() as u64
    }
}

pub struct Opening {
    /// These queues must have drained first.
    pub after: Vec<String>,
    /// Whether to leave an empty queue alone.
    pub only_if_ready: bool,
    /// Whether the queue must be seen to answer, since consuming one that does not ends the connection.
    pub needs_proof: bool,
}

pub enum Action {
    /// Opens a channel, and takes the lease if the route needs one.
    Open(Opening),
    /// Starts the channel's next consumer, with this prefetch. They are numbered from 1.
    Consume(u16),
    Cancel,
    Ack(Ack),
    /// Closes the channel, which returns all that is not acked, gives up the lease, and abandons
    /// whatever is being opened or parked.
    Close,
    Send(Request),
    /// Looks the target up, to see whether AWS answers. The request has no entries.
    Probe(Request),
    Park(Parking),
    /// Checks that SNS can deliver to the tap's members.
    Check,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opened {
    Ready,
    /// The queues before it have not drained.
    OutOfTurn,
    /// Another replica has the lease, or there is nothing to read.
    NotNeeded,
    Missing,
}

pub enum Event {
    Conditions(Conditions),
    Opened(Opened),
    Consuming,
    Delivered(Delivery),
    Cancelled,
    /// The channel could not be opened, or has gone. The broker has back all that was not acked.
    Lost(String),
    LeaseLost,
    Closed,
    /// Answers `Send` and `Probe`.
    Sent(Request, Sent),
    /// `Ok` once the broker has confirmed the parked copy.
    Parked(Parking, Result<(), String>),
    Checked(Result<Vec<PathCheck>, Failure>),
    /// For a share: the broker's counters.
    Counters(Deliveries),
    /// The messages that are ready when a channel has opened, and for a share from then on.
    Backlog(u64),
    Stop,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    #[default]
    Starting,
    Working,
    /// Another replica has the route, or it is not the route's turn, or there is nothing to drain.
    StandingBy,
    Failing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Health {
    pub activity: Activity,
    pub breaker: BreakerState,
    pub problem: Option<String>,
    /// For a share: the per cent that it has really got.
    pub share: Option<f64>,
    /// For a take: whether it leaves the messages to the old consumers, because of its SQS consumer.
    #[serde(default)]
    pub has_stepped_back: bool,
}

impl Health {
    pub fn new(activity: Activity, problem: Option<String>) -> Self {
        Self { activity, breaker: BreakerState::Closed, problem, share: None, has_stepped_back: false }
    }

    pub fn is_good(&self) -> bool {
        self.problem.is_none() && self.activity != Activity::Starting
    }
}
