//! Turns finished deliveries into few acks. A finished run at the front takes one cumulative ack.
//! A delivery that finished behind a slow one waits briefly for that, and is then acked alone, so
//! that the slow one cannot use up the prefetch window.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Deliveries that finish within this time of each other share an ack.
const COALESCE: Duration = Duration::from_millis(3);
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub tag: u64,
    /// Covers every earlier delivery too.
    pub multiple: bool,
}

/// The deliveries of one channel that the broker has no ack for.
#[derive(Default)]
pub struct Ledger {
    /// By ascending tag, whether each has finished.
    open: VecDeque<(u64, bool)>,
    /// Finished deliveries, by the time when they are acked alone.
    finished: VecDeque<(Instant, u64)>,
    flush_at: Option<Instant>,
    unfinished: usize,
}

impl Ledger {
    /// Tags must ascend, as they do on a channel.
    pub fn open(&mut self, tag: u64) {
        self.open.push_back((tag, false));
        self.unfinished += 1;
    }

    /// Records that the delivery is safe elsewhere.
    pub fn finish(&mut self, tag: u64, now: Instant) {
        let at = self.position(tag).expect("only an open delivery finishes");
        self.open[at].1 = true;
        self.unfinished -= 1;
        self.finished.push_back((now + PATIENCE, tag));
        if at == 0 {
            self.flush_at.get_or_insert(now + COALESCE);
        }
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    pub fn due(&self) -> Option<Instant> {
        self.flush_at.or(self.finished.front().map(|(due, _)| *due))
    }

    /// The acks that are due, to be sent in this order.
    pub fn acks(&mut self, now: Instant) -> Vec<Ack> {
        if self.due().is_none_or(|due| now < due) { Vec::new() } else { self.flush(|due| due <= now) }
    }

    /// Acks for everything that has finished.
    pub fn final_acks(&mut self) -> Vec<Ack> {
        self.flush(|_| true)
    }

    fn flush(&mut self, overdue: impl Fn(Instant) -> bool) -> Vec<Ack> {
        self.flush_at = None;
        let run = self.open.iter().take_while(|(_, finished)| *finished).count();
        let mut acks = Vec::from_iter(self.open.drain(..run).next_back().map(|(tag, _)| Ack { tag, multiple: true }));
        while let Some(&(due, tag)) = self.finished.front() {
            if let Some(at) = self.position(tag) {
                if !overdue(due) {
                    break;
                }
                self.open.remove(at);
                acks.push(Ack { tag, multiple: false });
            }
            self.finished.pop_front();
        }
        acks
    }

    fn position(&self, tag: u64) -> Option<usize> {
        self.open.binary_search_by_key(&tag, |(tag, _)| *tag).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_finished_run_takes_one_ack_and_a_slow_delivery_holds_nobody_up() {
        let (now, mut ledger) = (Instant::now(), Ledger::default());
        (1..=5).for_each(|tag| ledger.open(tag));
        [2, 1, 5].into_iter().for_each(|tag| ledger.finish(tag, now));
        assert_eq!(ledger.acks(now), []);
        assert_eq!(ledger.acks(now + COALESCE), [Ack { tag: 2, multiple: true }]);
        assert_eq!(ledger.acks(now + PATIENCE), [Ack { tag: 5, multiple: false }]);
        assert_eq!((ledger.due(), ledger.unfinished()), (None, 2));
    }

    #[test]
    fn acks_cover_exactly_what_has_finished_and_name_no_tag_twice() {
        for seed in 0..200 {
            let (mut now, mut ledger, mut rng) = (Instant::now(), Ledger::default(), fastrand::Rng::with_seed(seed));
            let (mut unacked, mut unfinished) = (BTreeSet::new(), Vec::new());
            for tag in 1..=300 {
                ledger.open(tag);
                unacked.insert(tag);
                unfinished.push(tag);
                while !unfinished.is_empty() && rng.bool() {
                    ledger.finish(unfinished.swap_remove(rng.usize(..unfinished.len())), now);
                }
                now += Duration::from_millis(rng.u64(..40));
                for ack in if tag == 300 { ledger.final_acks() } else { ledger.acks(now) } {
                    assert!(unacked.remove(&ack.tag), "the broker would close the channel");
                    unacked.retain(|&tag| !ack.multiple || tag > ack.tag);
                }
                assert!(unfinished.iter().all(|tag| unacked.contains(tag)), "acked too early");
            }
            assert_eq!(unacked, unfinished.into_iter().collect());
        }
    }
}
