//! The way from a tap's topic to its SQS queues. SNS reports success even when that way is broken,
//! so it is checked apart from the sends. A live tap keeps a copy of all that it has sent since the
//! last good check, for the members that turn out to have missed it.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::warn;

use super::dedup::Destinations;
use crate::{
    flow::{Held, Meter},
    message::Raw,
    plan::PathCheck,
    problem::one_line,
    request::Failure,
};

/// How often the way is checked, and how often while something is wrong. Each wait is up to a fifth
/// shorter, so that taps and replicas do not all check at once.
const CHECK_EVERY: Duration = Duration::from_secs(30);
const RECHECK_EVERY: Duration = Duration::from_secs(5);
/// SNS delivers a moment after it accepts. So while there is room, a copy outlasts a check this soon after it.
const DELIVERY_TIME: Duration = Duration::from_secs(3);
/// What a copy takes in memory besides its bytes.
const OVERHEAD: usize = 160;
/// Each tap may use this part of the room for copies, whatever the others hold.
const OWN_PART: usize = 64;

struct Copy {
    sent_at: Instant,
    raw: Raw,
    to: Destinations,
    held: Held,
}

pub struct Path {
    is_live: bool,
    /// False until the first check, and after SNS said that the topic is gone.
    is_known: bool,
    blockage: Option<String>,
    check_failure: Option<String>,
    next_check: Instant,
    /// When the check that is under way began.
    checking_since: Option<Instant>,
    editions: Vec<String>,
    /// The members that may have missed the copies, by index.
    missed_by: BTreeSet<usize>,
    /// Those that have been sent the present copies.
    made_good: BTreeSet<usize>,
    copies: VecDeque<Copy>,
    bytes: usize,
    room: Arc<Meter>,
    jitter: fastrand::Rng,
}

impl Path {
    pub fn new(is_live: bool, room: Arc<Meter>, jitter: fastrand::Rng, now: Instant) -> Self {
        Self {
            is_live,
            is_known: false,
            blockage: None,
            check_failure: None,
            next_check: now,
            checking_since: None,
            editions: Vec::new(),
            missed_by: BTreeSet::new(),
            made_good: BTreeSet::new(),
            copies: VecDeque::new(),
            bytes: 0,
            room,
            jitter,
        }
    }

    /// Whether the tap may read and send.
    pub fn is_open(&self) -> bool {
        self.is_known && self.blockage.is_none() && self.missed_by.is_empty()
    }

    fn takes_much_room(&self) -> bool {
        self.bytes > self.room.limit() / OWN_PART
    }

    /// Whether there is room for more copies. If not, sending waits for the next check.
    pub fn has_room(&self) -> bool {
        !self.takes_much_room() || !self.room.is_full()
    }

    /// Whether it has copies that a check could still settle.
    pub fn awaits_check(&self) -> bool {
        self.is_open() && !self.copies.is_empty() && self.check_failure.is_none()
    }

    pub fn problem(&self) -> Option<String> {
        let resending = || (!self.missed_by.is_empty()).then(|| "it is sending again what SNS may have dropped".into());
        self.blockage.clone().or(self.check_failure.clone()).or_else(resending)
    }

    /// Notes what SNS has accepted.
    pub fn keep(&mut self, raw: Raw, to: Destinations, now: Instant) {
        if self.is_live {
            let held = self.room.hold(raw.head.len() + raw.body.len() + OVERHEAD);
            self.bytes += held.amount();
            self.copies.push_back(Copy { sent_at: now, raw, to, held });
        }
    }

    /// Its subscriptions may have gone first. A topic that comes back has none, so it must be checked
    /// before it is used.
    pub fn topic_is_gone(&mut self, now: Instant) {
        if self.is_known && !self.copies.is_empty() {
            self.missed_by.extend(0..self.editions.len());
        }
        (self.is_known, self.next_check) = (false, now);
    }

    /// Whether to start a check now. With `is_leaving`, the route waits for its copies to be settled.
    pub fn starts_check(&mut self, is_leaving: bool, now: Instant) -> bool {
        let is_filling = self.takes_much_room() && self.room.load() >= 0.5;
        let is_due = now >= self.next_check || self.awaits_check() && (is_leaving || is_filling);
        let starts = is_due && self.checking_since.is_none();
        self.checking_since = self.checking_since.or(starts.then_some(now));
        starts
    }

    pub fn checked(&mut self, result: Result<Vec<PathCheck>, Failure>, is_leaving: bool, now: Instant) {
        let (began, said) = (self.checking_since.take().unwrap_or(now), self.problem());
        match result {
            Err(failure) => self.check_failure = Some(format!("delivery cannot be checked: {}", one_line(&failure))),
            Ok(checks) => self.judge(&checks),
        }
        if self.awaits_check() {
            while let Some(copy) = self.copies.front() {
                let margin = if is_leaving || self.room.load() > 0.25 { Duration::ZERO } else { DELIVERY_TIME };
                if copy.sent_at + margin > began {
                    break;
                }
                self.bytes -= copy.held.amount();
                self.copies.pop_front();
            }
        }
        let every = if self.problem().is_some() { RECHECK_EVERY } else { CHECK_EVERY };
        self.next_check = now + every.mul_f64(1.0 - self.jitter.f64() / 5.0);
        self.problem().filter(|problem| said.as_ref() != Some(problem)).inspect(|problem| warn!("{problem}"));
    }

    fn judge(&mut self, checks: &[PathCheck]) {
        let may_have_sent = self.is_live && (self.is_open() || !self.copies.is_empty());
        for (member, check) in
            checks.iter().enumerate().filter(|(member, _)| may_have_sent && !self.made_good.contains(member))
        {
            let was_mended = self.editions.get(member).is_some_and(|edition| *edition != check.edition);
            if was_mended || check.blockage.as_ref().is_some_and(|blockage| blockage.misses_messages) {
                self.missed_by.insert(member);
            }
        }
        self.editions = checks.iter().map(|check| check.edition.clone()).collect();
        let blockage = checks.iter().find_map(|check| check.blockage.as_ref());
        let is_settling = self.is_live && checks.iter().any(|check| check.is_settling);
        self.blockage = blockage
            .map(|blockage| format!("paused, because {}", one_line(&blockage.problem)))
            .or(is_settling.then(|| "paused for up to 15 minutes, until AWS has applied the repair".into()));
        (self.is_known, self.check_failure) = (true, None);
    }

    /// The first member that may have missed messages.
    pub fn missed_by(&self) -> Option<usize> {
        self.missed_by.first().copied()
    }

    /// What was sent to the member with this id since the last good check, oldest first.
    pub fn copies_for(&self, id: u64) -> impl Iterator<Item = Raw> {
        self.copies.iter().filter(move |copy| copy.to.contains(&id)).map(|copy| copy.raw.clone())
    }

    /// The member has its copies now, or they are parked.
    pub fn made_good(&mut self, member: usize) {
        self.missed_by.remove(&member);
        self.made_good.insert(member);
        if self.missed_by.is_empty() {
            (self.copies, self.bytes, self.made_good) = Default::default();
        }
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        if !self.copies.is_empty() {
            warn!("it stops with no check of the way since the last {} messages that SNS accepted", self.copies.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{plan::Blockage, problem::Problem};

    fn checks(is_blocked: bool) -> Vec<PathCheck> {
        let blockage =
            || is_blocked.then(|| Blockage { problem: Problem::new("it is gone", ""), misses_messages: true });
        Vec::from_iter((0..2).map(|_| PathCheck { blockage: blockage(), edition: String::new(), is_settling: false }))
    }

    /// A live path to two members, with one copy.
    fn path_with_a_copy(now: Instant) -> Path {
        let mut path = Path::new(true, Meter::new(1 << 20), fastrand::Rng::with_seed(0), now);
        path.checked(Ok(checks(false)), false, now);
        path.keep(Raw::default(), [1, 2].into(), now);
        path
    }

    #[test]
    fn each_member_gets_the_copies_once_however_often_the_damage_is_seen() {
        let (now, mut served) = (Instant::now(), Vec::new());
        let mut path = path_with_a_copy(now);
        for _ in 0..5 {
            path.checked(Ok(checks(true)), false, now);
            path.missed_by().inspect(|member| served.push(*member)).inspect(|member| path.made_good(*member));
        }
        assert_eq!(served, [0, 1]);
    }

    #[test]
    fn the_copies_are_sent_again_when_the_topic_is_gone_even_if_no_check_answers() {
        let now = Instant::now();
        let mut path = path_with_a_copy(now);
        path.topic_is_gone(now);
        assert_eq!((path.missed_by(), path.copies_for(1).count()), (Some(0), 1));
    }
}
