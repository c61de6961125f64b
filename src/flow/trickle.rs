//! What a take may send while it has stepped back from a broken consumer: a few messages now and then,
//! which show when the consumer works again.

use std::time::{Duration, Instant};

const MESSAGES: u16 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

pub struct Trickle {
    resumes_at: Instant,
    pause: Duration,
    left: u16,
}

impl Trickle {
    pub fn new(now: Instant) -> Self {
        Self { resumes_at: now + FIRST_PAUSE, pause: FIRST_PAUSE, left: MESSAGES }
    }

    /// The messages that may be taken now.
    pub fn allowance(&self, now: Instant) -> u16 {
        if now < self.resumes_at { 0 } else { self.left }
    }

    pub fn took_one(&mut self, now: Instant) {
        self.left -= u16::from(now >= self.resumes_at);
        if self.left == 0 {
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
            (self.resumes_at, self.left) = (now + self.pause, MESSAGES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pauses_double_up_to_a_limit() {
        let (start, mut taken) = (Instant::now(), Vec::new());
        let mut trickle = Trickle::new(start);
        for second in 0..400 {
            let now = start + Duration::from_secs(second);
            let allowance = trickle.allowance(now);
            (0..allowance).for_each(|_| trickle.took_one(now));
            taken.extend((allowance > 0).then_some((second, allowance)));
        }
        assert_eq!(taken, [15, 45, 105, 225, 345].map(|second| (second, MESSAGES)));
    }
}
