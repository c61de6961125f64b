//! Runs pumps until their SQS queues have nothing more to give.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::migration::Migration;
use crate::{
    bridge::{Left, Pump, Pumped},
    change::for_each,
    contract::MAX_BATCH_ENTRIES,
};

/// The readers to start with, over all the queues of one command.
const READERS: usize = 16;

/// How a queue is read.
#[derive(Clone, Copy)]
pub struct Effort {
    readers: usize,
    poll: Duration,
    /// It ends once nothing has been moved for this long.
    pub quiet: Duration,
}

impl Effort {
    /// Against a consumer that receives each message again as soon as it shows, only more pollers help.
    pub const CONTEST: Self = Self { readers: 4, poll: Duration::from_secs(5), quiet: Duration::ZERO };

    pub fn among(queues: usize) -> Self {
        Self { readers: READERS.div_ceil(queues.max(1)), poll: Duration::from_secs(1), quiet: Duration::ZERO }
    }
}

/// A pump, and what it has done.
pub struct Transfer<'a> {
    pump: Pump<'a>,
    moved: Cell<usize>,
    expired: Cell<usize>,
    /// By message id, since they show again after a while.
    left: RefCell<HashMap<String, Left>>,
}

impl<'a> Transfer<'a> {
    pub fn new(pump: Pump<'a>) -> Self {
        Self { pump, moved: Cell::new(0), expired: Cell::new(0), left: RefCell::default() }
    }

    pub fn moved(&self) -> usize {
        self.moved.get()
    }

    pub fn expired(&self) -> usize {
        self.expired.get()
    }

    /// How many messages can never be moved, and why one of them cannot.
    pub fn stuck(&self) -> Option<(usize, String)> {
        let left = self.left.borrow();
        let mut reasons = left.values().filter_map(|left| left.why.as_ref());
        reasons.next().map(|first| (1 + reasons.count(), crate::problem::one_line(first)))
    }

    /// Until a poll brings nothing new. A batch that was begun is always finished, or it would repeat.
    async fn read(&self, migration: &Migration, effort: Effort, stop: &CancellationToken) -> anyhow::Result<()> {
        let mut failure = None;
        let goes_on = |result| match result {
            Ok(pumped) => self.note(pumped, migration) && failure.is_none() && !stop.is_cancelled(),
            Err(error) => {
                failure.get_or_insert(error);
                false
            }
        };
        self.pump.run(if stop.is_cancelled() { 0 } else { effort.readers }, effort.poll, goes_on).await;
        failure.map_or(Ok(()), Err)
    }

    /// Counts a batch, and says whether it brought anything new.
    fn note(&self, pumped: Pumped, migration: &Migration) -> bool {
        (0..pumped.moved).for_each(|_| migration.progress.step());
        self.moved.set(self.moved.get() + pumped.moved);
        self.expired.set(self.expired.get() + pumped.expired);
        let mut left = self.left.borrow_mut();
        let known = left.len();
        left.extend(pumped.left.into_iter().map(|one| (one.id.clone(), one)));
        pumped.moved > 0 || left.len() > known
    }

    /// Makes visible again the messages that were not meant to move.
    async fn release(&self) -> anyhow::Result<()> {
        let Pump { aws, account, queue, .. } = self.pump;
        let others = Vec::from_iter(
            self.left.borrow().values().filter(|left| left.why.is_none()).map(|left| left.receipt.clone()),
        );
        let release = async |batch: &[String]| {
            Ok(aws.hide(account, queue, &Vec::from_iter(batch.iter().map(String::as_str)), Duration::ZERO).await?)
        };
        for_each(others.chunks(MAX_BATCH_ENTRIES), &release).await.map(drop)
    }
}

impl Migration {
    /// Runs the transfers until they have nothing more to move.
    pub(super) async fn transfer(
        &self,
        transfers: &[Transfer<'_>],
        mut effort: Effort,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let (moved, mut quiet_since) = (|| transfers.iter().map(Transfer::moved).sum::<usize>(), Instant::now());
        loop {
            let (before, reading) = (moved(), transfers.iter().map(|one| one.read(self, effort, stop)));
            join_all(reading).await.into_iter().collect::<anyhow::Result<()>>()?;
            if moved() > before {
                quiet_since = Instant::now();
            }
            if quiet_since.elapsed() >= effort.quiet || stop.is_cancelled() {
                return for_each(transfers, Transfer::release).await.map(drop);
            }
            effort.readers = 1;
        }
    }
}
