//! When a route may make a request: the circuit breaker, the request limit, and the last failure.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{counters::Counters, job::Outgoing};
use crate::{
    flow::{Breaker, BreakerState, Held, Limit, Meter, Permit},
    mapping::GatewaySettings,
    problem::one_line,
    request::{Failure, FailureKind, Sent, Target},
};

/// How soon to ask again after a refusal.
const ASK_AGAIN: Duration = Duration::from_millis(100);

/// One attempt at up to ten entries.
pub struct Request {
    pub target: Target,
    pub jobs: Vec<Outgoing>,
    permit: Permit,
    started: Instant,
    _slot: Held,
}

pub struct Outlet {
    breaker: Breaker,
    limit: Limit,
    slots: Arc<Meter>,
    in_flight: usize,
    last_failure: Option<Failure>,
    logged_code: Option<String>,
    /// Whether the last request spoke against the target, and not against a message.
    is_failing: bool,
}

impl Outlet {
    pub fn new(settings: &GatewaySettings, slots: Arc<Meter>, now: Instant) -> Self {
        let (breaker, limit) = (Breaker::new(settings.breaker), Limit::new(settings.max_in_flight.get(), now));
        Self { breaker, limit, slots, in_flight: 0, last_failure: None, logged_code: None, is_failing: false }
    }

    pub fn breaker(&self, now: Instant) -> BreakerState {
        self.breaker.state(now)
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }

    pub fn last_failure(&self) -> Option<&Failure> {
        self.last_failure.as_ref()
    }

    /// Starts an empty request, or says when to ask again. With no time, a request must end first.
    pub fn start(&mut self, target: &Target, now: Instant) -> Result<Request, Option<Instant>> {
        // A route may always have one request, so that others which hang cannot stop it.
        let has_slot = self.is_idle() || !self.slots.is_full();
        match self.limit.next_start(self.in_flight).filter(|_| has_slot) {
            Some(start) if start <= now => {}
            later => return Err(later),
        }
        let permit = self.breaker.permit(now).ok_or(self.is_idle().then_some(now + ASK_AGAIN))?;
        self.in_flight += 1;
        Ok(Request { target: target.clone(), jobs: Vec::new(), permit, started: now, _slot: self.slots.hold(1) })
    }

    /// Counts a request's result, and gives back its jobs.
    pub fn finish(&mut self, request: Request, sent: &Sent, counters: &Counters, now: Instant) -> Vec<Outgoing> {
        let Request { target, jobs, permit, started, .. } = request;
        self.in_flight -= 1;
        let failures = || sent.iter().flatten().filter_map(|result| result.as_ref().err()).chain(sent.as_ref().err());
        failures().for_each(|failure| _ = counters.failures[failure.kind as usize].inc());
        let is_throttled = failures().any(|failure| failure.kind == FailureKind::Throttled);
        let is_at_lowest_rate = self.limit.record(started, is_throttled, self.in_flight, now);
        // In a request that AWS answers, an entry may well be at fault itself if it has failed before. A
        // probe may have done so on an earlier channel.
        let is_probe = self.breaker(now) != BreakerState::Closed;
        let is_known_bad = sent.is_ok() && (is_probe || jobs.iter().all(|job| job.history.failures > 0));
        let speaks_against_target = |failure: &Failure| match failure.kind {
            FailureKind::BadMessage => false,
            FailureKind::Throttled => is_at_lowest_rate,
            FailureKind::Transient => !is_known_bad,
            FailureKind::Operator => true,
        };
        self.is_failing = !sent.iter().flatten().any(Result::is_ok) && failures().any(speaks_against_target);
        if let Some(failure) = failures().find(|failure| failure.kind != FailureKind::BadMessage) {
            if self.is_failing && self.logged_code.replace(failure.code.clone()).as_ref() != Some(&failure.code) {
                warn!("{}", one_line(failure));
            }
            self.last_failure = Some(failure.clone());
        }
        match self.breaker.record(permit, self.is_failing, now) {
            Some(BreakerState::Closed) => {
                self.logged_code = None;
                info!(target = target.name(), "the circuit breaker closed");
            }
            Some(_) => warn!(target = target.name(), "the circuit breaker is open; messages wait in RabbitMQ"),
            None => {}
        }
        jobs
    }
}
