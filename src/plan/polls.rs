//! Which SQS queues are polled for their counts, and how often.

use std::{collections::BTreeMap, time::Duration};

use super::state::Applied;
use crate::{
    consumer::Terms,
    mapping::{Delays, Producers, Side, Stage},
};

/// Calls a second, over all queues. Past that, all are polled less often.
const MAX_CALLS: f64 = 50.0;
/// For a queue from which a take could step back, or that is being promoted.
const CLOSELY: Duration = Duration::from_secs(10);
const USUALLY: Duration = Duration::from_secs(30);
/// For a queue that gets no traffic any more, and may still hold messages.
const SELDOM: Duration = Duration::from_secs(60);
/// Counts that do not lag are worth this many times more polls.
const WITHOUT_LAG: u32 = 5;

pub struct Poll {
    pub queue: String,
    pub side: Side,
    pub dead_letter_queue: String,
    pub every: Duration,
    /// For the SQS queue that gets the queue's traffic.
    pub terms: Option<Terms>,
}

/// By SQS queue.
pub fn polls(applied: &Applied, delays: Delays, has_old_consumers: impl Fn(&str) -> bool) -> BTreeMap<String, Poll> {
    let (layout, mut polls) = (&applied.layout, BTreeMap::new());
    for (name, queue) in &layout.queues {
        let mut exchanges = queue.bindings.iter().map(|binding| &layout.exchanges[&binding.exchange]);
        let is_fed_natively = exchanges.any(|exchange| exchange.producers == Producers::Native)
            || queue.stage == Stage::Sqs && queue.bindings.is_empty();
        let is_promoted = applied.queues.get(name).is_some_and(|record| record.promotion.is_some());
        for side in applied.sides_in_use(name) {
            let has_traffic = side == Side::Mirror || queue.stage > Stage::Mirror;
            let every = match queue.stage {
                _ if !has_traffic => SELDOM,
                _ if is_promoted => CLOSELY,
                Stage::Share(_) if has_old_consumers(name) => CLOSELY,
                _ => USUALLY,
            };
            let every = if delays.settle.is_zero() { every / WITHOUT_LAG } else { every };
            let terms = has_traffic.then(|| Terms::new(queue, delays.of_counts(), is_fed_natively));
            let [sqs_name, dead_letter_queue] = layout.queue_names(name, side);
            // Short patience needs several looks within it too.
            let every =
                if has_traffic { every.min(queue.health.patience / 3).max(Duration::from_secs(1)) } else { every };
            polls.insert(sqs_name, Poll { queue: name.clone(), side, dead_letter_queue, every, terms });
        }
    }
    let calls: f64 = polls.values().map(|poll| 2.0 / poll.every.as_secs_f64()).sum();
    polls.values_mut().for_each(|poll| poll.every = poll.every.mul_f64((calls / MAX_CALLS).max(1.0)));
    polls
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mapping::tests::layout;

    #[test]
    fn the_rate_suits_the_stage_and_has_a_limit() {
        let seconds = |queues: &str| {
            let mut applied = Applied { layout: layout(&format!("queues: {{{queues}}}")), ..Applied::default() };
            applied.queues.entry("back".into()).or_default().rollbacks = 1;
            Vec::from_iter(
                polls(&applied, Delays::default(), |name| name != "alone").values().map(|poll| poll.every.as_secs()),
            )
        };
        assert_eq!(seconds("alone: {stage: 100%}, back: {}, never: {}, share: {stage: 5%}"), [30, 60, 10]);
        let many: String = (0..1000).map(|number| format!("q{number}: {{stage: 5%}},")).collect();
        assert!(seconds(&many).iter().all(|every| (39..=40).contains(every)));
    }
}
