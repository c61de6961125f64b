//! Groups entries into requests. A batch leaves when it is full, by count or by bytes, or when its
//! oldest entry has lingered long enough.
//!
//! A broker that drains many queues at once gives each only a few messages a second. So while more of a
//! backlog is known to be coming, a batch waits longer for it.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::contract::MAX_BATCH_ENTRIES;

const BACKLOG_LINGER: Duration = Duration::from_secs(1);
/// Other consumers may get the backlog, so it is expected for only this long.
const BACKLOG_PATIENCE: Duration = Duration::from_secs(30);
/// Fewer messages than this are ordinary traffic.
const LEAST_BACKLOG: u64 = 2 * MAX_BATCH_ENTRIES as u64;

pub struct Batcher<T> {
    /// Each entry with its size and the time by which it should leave.
    waiting: VecDeque<(T, usize, Instant)>,
    max_bytes: usize,
    linger: Duration,
    /// How much of a backlog is still to come, and until when.
    expected: Option<(u64, Instant)>,
}

impl<T> Batcher<T> {
    pub fn new(max_bytes: usize, linger: Duration) -> Self {
        Self { waiting: VecDeque::new(), max_bytes, linger, expected: None }
    }

    pub fn expect(&mut self, backlog: u64, now: Instant) {
        self.expected = (backlog >= LEAST_BACKLOG).then_some((backlog, now + BACKLOG_PATIENCE));
    }

    pub fn push(&mut self, entry: T, size: usize, now: Instant) {
        self.expected =
            self.expected.filter(|&(left, until)| left > 1 && now < until).map(|(left, until)| (left - 1, until));
        self.waiting.push_back((entry, size, now + self.linger));
    }

    /// Adds an entry that must have a request to itself.
    pub fn push_alone(&mut self, entry: T, now: Instant) {
        self.waiting.push_back((entry, self.max_bytes, now));
    }

    /// When the next batch is due, or `None` if nothing waits.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let (_, size, due) = self.waiting.front()?;
        let waits_longer = self.expected.is_some() && *size < self.max_bytes;
        let longer = if waits_longer { BACKLOG_LINGER.saturating_sub(self.linger) } else { Duration::ZERO };
        let count = self.fitting();
        Some(if count == MAX_BATCH_ENTRIES || count < self.waiting.len() { now } else { *due + longer })
    }

    /// The next batch, whether or not it is due.
    pub fn pop(&mut self) -> Vec<T> {
        self.waiting.drain(..self.fitting()).map(|(entry, ..)| entry).collect()
    }

    pub fn entries(&self) -> impl Iterator<Item = &T> {
        self.waiting.iter().map(|(entry, ..)| entry)
    }

    /// Takes one entry out of turn, by its place among `entries`.
    pub fn remove(&mut self, at: usize) -> Option<T> {
        self.waiting.remove(at).map(|(entry, ..)| entry)
    }

    fn fitting(&self) -> usize {
        let mut bytes = 0;
        let sizes = self.waiting.iter().take(MAX_BATCH_ENTRIES).enumerate();
        sizes
            .take_while(|(index, (_, size, _))| {
                bytes += size;
                *index == 0 || bytes <= self.max_bytes
            })
            .count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINGER: Duration = Duration::from_millis(5);

    #[test]
    fn a_batch_leaves_when_full_or_after_lingering() {
        let (now, mut batcher) = (Instant::now(), Batcher::new(100, LINGER));
        assert_eq!(batcher.due(now), None);
        (0..9).for_each(|entry| batcher.push(entry, 1, now));
        assert_eq!(batcher.due(now), Some(now + LINGER));
        batcher.push(9, 1, now);
        assert_eq!(batcher.due(now), Some(now));
        assert_eq!(batcher.pop().len(), 10);
        (0..2).for_each(|entry| batcher.push(entry, 60, now));
        assert_eq!((batcher.due(now), batcher.pop()), (Some(now), vec![0]));
    }

    #[test]
    fn a_batch_waits_for_the_rest_of_a_backlog_but_not_for_ever() {
        for (backlog, arriving, wait) in [(25, 23, BACKLOG_LINGER), (25, 25, LINGER), (5, 3, LINGER)] {
            let (now, mut batcher) = (Instant::now(), Batcher::new(100, LINGER));
            batcher.expect(backlog, now);
            (0..arriving).for_each(|entry| batcher.push(entry, 1, now));
            (0..arriving / 10).for_each(|_| assert_eq!((batcher.due(now), batcher.pop().len()), (Some(now), 10)));
            assert_eq!(batcher.due(now), Some(now + wait));
            batcher.pop();
            let later = now + BACKLOG_PATIENCE;
            batcher.push(0, 1, later);
            assert_eq!(batcher.due(later), Some(later + LINGER));
        }
    }

    #[test]
    fn batches_keep_the_order_and_the_limits() {
        let (now, mut batcher, mut rng) = (Instant::now(), Batcher::new(100, LINGER), fastrand::Rng::with_seed(1));
        let sizes: Vec<_> = (0..2000).map(|_| if rng.usize(..9) == 0 { rng.usize(1..=100) } else { 1 }).collect();
        for (entry, &size) in sizes.iter().enumerate() {
            if size > 90 { batcher.push_alone(entry, now) } else { batcher.push(entry, size, now) }
        }
        let mut sent = Vec::new();
        while batcher.due(now).is_some() {
            let batch = batcher.pop();
            assert!(batch.len() <= 10 && batch.iter().map(|&entry| sizes[entry]).sum::<usize>() <= 100);
            assert!(batch.len() == 1 || batch.iter().all(|&entry| sizes[entry] <= 90));
            sent.extend(batch);
        }
        assert!(sent.into_iter().eq(0..2000));
    }
}
