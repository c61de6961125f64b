//! Drives the pipeline with seeded sequences of deliveries, results and waits.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use super::*;
use crate::{
    aws::Failure,
    bridge::Metrics,
    mapping::tests::layout,
    plan::{Applied, QueueRecord},
};

const COUNT: u64 = 300;

/// A message whose routing key is its ordering key, with an id or without.
fn delivery(tag: u64, key: u8, id: Option<u8>, body: u64) -> Delivery {
    let head = [&[0, 1, key][..], &id.map_or(vec![0, 0], |id| vec![0, 0x80, 1, id])].concat();
    Delivery { tag, redelivered: false, raw: Raw { head: head.into(), body: body.to_string().into() } }
}

fn route(queue: &str, drained: bool) -> Route {
    let queues = [("q".to_owned(), QueueRecord { on_broker: true, drained, ..QueueRecord::default() })].into();
    let layout = layout(&format!("exchanges: {{x: {{type: fanout}}}}\nqueues: {{q: {queue}}}"));
    Route::all(&Applied { layout, queues, ..Applied::default() }).remove("q").unwrap()
}

fn run(seed: u64, ordered: bool) {
    let route = route(if ordered { "{stage: 100%, order_by: routing_key}" } else { "{stage: 100%}" }, false);
    let (settings, mut rng, mut now) = (mapping::Gateway::default(), fastrand::Rng::with_seed(seed), Instant::now());
    let (cache, metrics) = (Cache::new(&settings.dedup), Metrics::default().route(&route));
    let session = |now| Pipeline::new(&route, &settings, Some(&cache), None, &metrics, now);
    let numbered = |tag, number| delivery(tag, b'a' + (number % 7) as u8, (number % 2 == 0).then_some(b'i'), number);
    let mut pipeline = session(now);
    let failure = |code| Failure::new("send", "q", code, "", false);
    // By tag, the number in the body. A twin repeats the number of the message before it.
    let (mut numbers, mut unacked, mut safe) = (HashMap::new(), BTreeSet::new(), BTreeSet::new());
    let (mut in_flight, mut accepted, mut tag) = (Vec::<Batch>::new(), Vec::new(), 0);
    let is_bad = |number: u64| number % 37 == 5;
    for _ in 0..100_000 {
        match rng.u8(..5) {
            0 if tag < COUNT => {
                tag += 1;
                let number = if tag % 2 == 1 && tag > 1 && rng.bool() { tag - 1 } else { tag };
                pipeline.accept(numbered(tag, number), None, now);
                numbers.insert(tag, number);
                unacked.insert(tag);
            }
            1 if pipeline.batcher.due(now).is_some_and(|due| due <= now) => in_flight.push(pipeline.batcher.pop()),
            2 if !in_flight.is_empty() => {
                let batch = in_flight.swap_remove(rng.usize(..in_flight.len()));
                let sent = match rng.u8(..5) {
                    _ if batch.iter().any(|job| is_bad(numbers[&job.tag])) => Err(failure("ParameterValueInvalid")),
                    0 => Err(failure(["InternalError", "NotFound", "Throttled"][rng.usize(..3)])),
                    _ => Ok(batch
                        .iter()
                        .map(|_| if rng.u8(..5) == 0 { Err(failure("InternalError")) } else { Ok(()) })
                        .collect::<Vec<_>>()),
                };
                for (job, _) in batch.iter().zip(sent.iter().flatten()).filter(|(_, result)| result.is_ok()) {
                    assert!(safe.insert(numbers[&job.tag]), "seed {seed}: sent twice");
                    accepted.push(numbers[&job.tag]);
                    cache.record(job);
                }
                pipeline.sent(batch, sent, now);
            }
            3 => {
                if let Some((job, _)) = pipeline.to_park.pop() {
                    assert!(is_bad(numbers[&job.tag]), "seed {seed}: a good message was parked");
                    safe.insert(numbers[&job.tag]);
                    pipeline.parked(&job, now);
                }
            }
            4 if rng.u8(..100) == 0 => pipeline.let_go(now),
            _ => now += Duration::from_millis(rng.u64(..30)),
        }
        pipeline.retry(now);
        let ends = pipeline.is_spent(now) && in_flight.is_empty() && pipeline.to_park.is_empty();
        for ack in if ends { pipeline.ledger.final_acks() } else { pipeline.ledger.acks(now) } {
            let covered: Vec<_> = unacked.range(if ack.multiple { 0 } else { ack.tag }..=ack.tag).copied().collect();
            assert!(
                covered.iter().all(|tag| safe.contains(&numbers[tag]) && unacked.remove(tag)),
                "seed {seed}: acked too early"
            );
        }
        if ends {
            pipeline = session(now);
            unacked.iter().for_each(|tag| pipeline.accept(numbered(*tag, numbers[tag]), None, now));
        }
        if tag == COUNT && unacked.is_empty() {
            let in_order = |key| accepted.iter().filter(|number| *number % 7 == key).is_sorted();
            return assert!(!ordered || (0..7).all(in_order), "seed {seed}: overtaken");
        }
    }
    panic!("seed {seed}: {unacked:?} were never acked");
}

#[test]
fn everything_is_acked_and_only_once_it_is_safe() {
    (0..40).for_each(|seed| run(seed, seed % 2 == 0));
}

#[test]
fn only_a_first_delivery_through_the_bindings_is_acked_as_drift() {
    let (route, settings) = (route("{stage: sqs, bindings: [{exchange: x}]}", true), mapping::Gateway::default());
    let metrics = Metrics::default().route(&route);
    for (licensed, exchange, redelivered, tap_is_bound, sent) in [
        (true, "x", false, false, 1),
        (true, "x", false, true, 0),
        (true, "x", true, true, 1),
        (true, "y", false, true, 1),
        (true, "", false, true, 1),
        (false, "x", false, true, 1),
    ] {
        let mut pipeline = Pipeline::new(&route, &settings, None, None, &metrics, Instant::now());
        pipeline.acks_drift = licensed;
        let head = [&[exchange.len() as u8], exchange.as_bytes(), &[0, 0, 0]].concat();
        pipeline.accept(
            Delivery { tag: 1, redelivered, raw: Raw { head: head.into(), body: "b".into() } },
            None,
            Instant::now(),
        );
        let drifted = std::mem::take(&mut pipeline.drifted);
        pipeline.drift_checked(drifted, tap_is_bound, Instant::now());
        assert_eq!((pipeline.batcher.pop().len(), pipeline.ledger.unfinished()), (sent, sent));
    }
}
