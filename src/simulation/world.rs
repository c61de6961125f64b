//! All that the simulated processes share.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::BTreeSet,
    time::Duration,
};

use super::{aws::Aws, broker::Broker, clock::Clock};
use crate::plan::{Account, Names, Snapshot};

pub struct World {
    pub clock: Clock,
    pub rng: RefCell<fastrand::Rng>,
    broker: RefCell<Broker>,
    pub aws: RefCell<Aws>,
    pub names: Names,
    pub account: Account,
    pub state: RefCell<Snapshot>,
    pub is_locked: Cell<bool>,
    pub has_alarm: Cell<bool>,
    /// Whether the next tap that is declared never starts.
    pub spoils_tap: Cell<bool>,
    /// The replicas that cannot reach the management API.
    pub blind: RefCell<BTreeSet<u64>>,
    /// Each parked message, with the queues that missed it.
    pub parked: RefCell<Vec<(u32, Vec<String>)>>,
    pub story: RefCell<Vec<String>>,
    ids: Cell<u64>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let account = Account { partition: "aws".into(), region: "r".into(), id: "1".into() };
        let (broker, aws, names, state, is_locked, has_alarm, spoils_tap, blind, parked, story, ids) =
            Default::default();
        let (clock, rng) = (Clock::new(), fastrand::Rng::with_seed(seed).into());
        Self {
            clock,
            rng,
            broker,
            aws,
            names,
            account,
            state,
            is_locked,
            has_alarm,
            spoils_tap,
            blind,
            parked,
            story,
            ids,
        }
    }

    pub fn broker(&self) -> RefMut<'_, Broker> {
        let mut broker = self.broker.borrow_mut();
        broker.now = self.clock.elapsed();
        broker
    }

    pub fn new_id(&self) -> u64 {
        self.ids.replace(self.ids.get() + 1) + 1
    }

    pub fn below(&self, limit: usize) -> usize {
        self.rng.borrow_mut().usize(..limit)
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Sleeps for up to this many milliseconds.
    pub async fn wait(&self, most: usize) {
        self.clock.sleep(Duration::from_millis(self.below(most) as u64 + 1)).await;
    }

    /// As long as a request takes, which is now and then much longer.
    pub async fn latency(&self) {
        self.wait(if self.one_in(40) { 300 } else { 10 }).await;
    }

    pub fn note(&self, what: impl std::fmt::Display) {
        self.story.borrow_mut().push(format!("{:8.3} {what}", self.clock.elapsed().as_secs_f64()));
    }
}
