//! Consumers of many habits, against a model of SQS whose counts lag and jitter.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::*;
use crate::mapping::{Queue, Stage};

/// The simulation's step is one second.
const VISIBILITY: usize = 30;

#[derive(Clone, Copy, Debug)]
struct Habit {
    /// The most messages that it holds, and the seconds that it takes over each.
    capacity: usize,
    work: usize,
    /// It receives only in the first second of each such period.
    period: usize,
    /// The chance that one attempt fails, and that a message can never be handled.
    flaky: f64,
    poison: f64,
    /// Whether it makes a message visible again as soon as that has failed.
    releases: bool,
}

const PROMPT: Habit = Habit { capacity: usize::MAX, work: 0, period: 1, flaky: 0.0, poison: 0.0, releases: false };
const THROWS: Habit = Habit { flaky: 1.0, ..PROMPT };
const GONE: Habit = Habit { capacity: 0, ..PROMPT };

#[derive(Clone, Copy, Debug)]
struct Setting {
    /// Messages a second, and the seconds between the bursts that they come in.
    rate: f64,
    burst: usize,
    /// The same from another producer.
    foreign: f64,
    /// The counts are between these many seconds old.
    lag: (usize, usize),
    is_aws: bool,
    poll: usize,
    retention: usize,
    has_old_consumers: bool,
}

const LOCAL: Setting = Setting {
    rate: 5.0,
    burst: 1,
    foreign: 0.0,
    lag: (0, 0),
    is_aws: false,
    poll: 2,
    retention: 1_000_000,
    has_old_consumers: true,
};

impl Setting {
    fn random(rng: &mut Rng) -> Self {
        let (is_aws, most) = (rng.u8(..4) > 0, rng.usize(..=60));
        let lag = if is_aws { (if rng.bool() { most } else { rng.usize(..=most) }, most) } else { (0, 0) };
        Self { rate: 0.2 * 100_f64.powf(rng.f64()), lag, is_aws, poll: if is_aws { 10 } else { 2 }, ..LOCAL }
    }
}

#[derive(Clone, Copy)]
struct Message {
    sent_at: usize,
    receives: u32,
    is_poison: bool,
}

#[derive(Default)]
struct Sqs {
    waiting: VecDeque<Message>,
    /// Each with the times at which the consumer is done with it, and at which it shows again if that failed.
    in_flight: Vec<(Message, usize, Option<usize>)>,
    dead_letters: u64,
}

impl Sqs {
    fn step(&mut self, habit: Habit, retention: usize, now: usize, rng: &mut Rng) -> Counts {
        let Self { waiting, in_flight, dead_letters } = self;
        in_flight.retain(|(message, done, shows)| match shows {
            Some(shows) if now >= *shows => {
                waiting.push_front(*message);
                false
            }
            _ => shows.is_some() || now < *done,
        });
        if retention <= now {
            waiting.retain(|message| now - message.sent_at < retention);
            in_flight.retain(|(message, ..)| now - message.sent_at < retention);
        }
        let busy = in_flight.iter().filter(|(_, done, _)| now < *done).count();
        let room = if now.is_multiple_of(habit.period) { habit.capacity.saturating_sub(busy) } else { 0 };
        for mut message in waiting.drain(..room.min(waiting.len())) {
            let (done, fails) = (now + habit.work, message.is_poison || rng.f64() < habit.flaky);
            message.receives += 1;
            if message.receives > Queue::default().max_receives {
                *dead_letters += 1;
            } else if fails || habit.work > 0 {
                in_flight.push((message, done, fails.then_some(if habit.releases { done } else { now + VISIBILITY })));
            }
        }
        let depth = Depth { visible: waiting.len() as u64, held: in_flight.len() as u64, delayed: 0 };
        Counts { depth, dead_letters: *dead_letters }
    }
}

/// Each judgement with its second. A take steps back from a suspect consumer, and sends it a trickle.
fn play(setting: Setting, habit_at: impl Fn(usize) -> Habit, seconds: usize, rng: &mut Rng) -> Vec<(usize, Judgement)> {
    let queue = Queue { retention: Duration::from_secs(setting.retention as u64), ..Queue::default() };
    let terms = Terms::new(&queue, Duration::from_secs(if setting.is_aws { 63 } else { 1 }), false);
    let start = Instant::now();
    let time = |second: usize| start + Duration::from_secs(second as u64);
    let (mut sqs, mut observer) = (Sqs::default(), Observer::new(Stage::FULL, 0, None, start));
    let (mut sent, mut counts, mut judgements) = (0, Vec::new(), Vec::<(usize, Judgement)>::new());
    for now in 1..=seconds {
        let habit = habit_at(now);
        let mut arrivals = |mean: f64| (mean * (0.5 + rng.f64()) + rng.f64()) as usize;
        let own = match judgements.last() {
            Some((_, last)) if last.is_suspect && setting.has_old_consumers => 3 * usize::from(now % 60 == 0),
            _ if now.is_multiple_of(setting.burst) => arrivals(setting.rate * setting.burst as f64),
            _ => 0,
        };
        for _ in 0..own + arrivals(setting.foreign) {
            sqs.waiting.push_back(Message { sent_at: now, receives: 0, is_poison: rng.f64() < habit.poison });
        }
        sent += own as u64;
        counts.push(sqs.step(habit, setting.retention, now, rng));
        observer.follow(Stage::FULL, sent, &terms, time(now));
        // A look is taken in two seconds after it was made.
        if now > 2 && now.is_multiple_of(setting.poll) {
            let mut late = || now.checked_sub(3 + rng.usize(setting.lag.0..=setting.lag.1)).map(|then| counts[then]);
            let seen = Counts { depth: late().unwrap_or_default().depth, ..late().unwrap_or_default() };
            judgements.push((now, observer.look(seen, &terms, time(now - 2))));
        }
    }
    judgements
}

fn healthy_habit(rate: f64, rng: &mut Rng) -> Habit {
    let habit = match rng.u8(..4) {
        0 => PROMPT,
        1 => Habit { period: rng.usize(2..=60), work: rng.usize(..3), ..PROMPT },
        2 => Habit { work: rng.usize(1..VISIBILITY), ..PROMPT },
        _ => {
            let work = rng.usize(1..10);
            Habit { work, capacity: (rate * work as f64 * (1.3 + rng.f64())).ceil() as usize, ..PROMPT }
        }
    };
    let mut sometimes = |most: f64| if rng.u8(..3) == 0 { most * rng.f64() } else { 0.0 };
    Habit { flaky: sometimes(0.1), poison: sometimes(0.003), releases: rng.bool(), ..habit }
}

#[test]
fn no_healthy_consumer_is_ever_called_broken() {
    let (count, mut proven, mut suspected) = (2000, 0, 0);
    for seed in 0..count {
        let mut rng = Rng::with_seed(seed);
        let mut setting = Setting::random(&mut rng);
        match rng.u8(..10) {
            0 => setting.burst = rng.usize(10..300),
            1 => setting.rate /= 10.0,
            2 => setting.foreign = setting.rate * rng.f64(),
            3 => setting.retention = rng.usize(300..900),
            4 => setting = Setting { poll: setting.poll * 3, has_old_consumers: false, ..setting },
            _ => {}
        }
        let habit = healthy_habit(setting.rate + setting.foreign, &mut rng);
        let judgements = play(setting, |_| habit, 1200, &mut rng);
        let broken = judgements.iter().find(|(_, judgement)| judgement.verdict.is_broken());
        assert_eq!(broken, None, "seed {seed}: {habit:?} in {setting:?}");
        let would_advance =
            |(_, judgement): &(_, Judgement)| judgement.verdict == Verdict::Healthy && judgement.is_working;
        proven += u64::from(judgements.iter().any(would_advance));
        suspected += u64::from(judgements.iter().any(|(_, judgement)| judgement.is_suspect));
    }
    println!("of {count} healthy consumers, {proven} were proven in 20 minutes, and {suspected} were ever suspected");
    assert!(proven * 100 >= count * 97 && suspected * 100 <= count, "{proven} proven, {suspected} suspected");
}

#[test]
fn a_broken_consumer_loses_its_traffic_within_two_minutes_and_the_lag_and_stays_suspect() {
    let mut slowest = [0, 0];
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let mut setting = Setting::random(&mut rng);
        setting.rate += 0.5;
        if rng.u8(..5) == 0 {
            setting.retention = rng.usize(60..300);
        }
        let slow_thrower = Habit { capacity: 1, work: 2, ..THROWS };
        let broken = rng.choice([GONE, THROWS, Habit { releases: true, ..THROWS }, slow_thrower]).unwrap();
        let breaks_at = if rng.bool() { 0 } else { rng.usize(..400) };
        let judgements = play(setting, |now| if now < breaks_at { PROMPT } else { broken }, breaks_at + 900, &mut rng);
        let about = format!("seed {seed}: {broken:?} from {breaks_at} in {setting:?}");
        let first = judgements.iter().position(|(_, judgement)| judgement.is_suspect).expect(&about);
        let (took, lag) = (judgements[first].0 - breaks_at, if setting.is_aws { 63 } else { 1 });
        assert!(took <= 120 + lag, "{about} took {took} s");
        let relapse = judgements[first..].iter().find(|(_, judgement)| !judgement.is_suspect);
        assert_eq!(relapse, None, "{about}");
        let (_, last) = judgements.last().unwrap();
        // Messages that expire take evidence with them.
        let is_convicted = last.is_confirmed || setting.retention < LOCAL.retention;
        assert!(is_convicted && (broken.capacity > 0 || last.verdict == Verdict::Absent), "{about}: {last:?}");
        slowest[usize::from(setting.is_aws)] = slowest[usize::from(setting.is_aws)].max(took);
    }
    println!("the slowest took {} s with exact counts, and {} s with late ones", slowest[0], slowest[1]);
}

#[test]
fn a_consumer_that_is_mended_gets_its_traffic_back() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (setting, broken) =
            (Setting::random(&mut rng), rng.choice([GONE, THROWS, Habit { releases: true, ..THROWS }]));
        let judgements = play(setting, |now| if now < 400 { broken.unwrap() } else { PROMPT }, 1100, &mut rng);
        assert!(judgements.iter().any(|(_, judgement)| judgement.verdict.is_broken()), "seed {seed}");
        assert!(!judgements.last().unwrap().1.is_suspect, "seed {seed}: {broken:?} in {setting:?}");
    }
}

#[test]
fn a_consumer_that_cannot_keep_up_is_behind_and_is_never_confirmed_broken() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let setting = Setting { rate: 10.0, has_old_consumers: rng.bool(), ..Setting::random(&mut rng) };
        let habit = Habit { capacity: rng.usize(3..8), work: 1, ..PROMPT };
        let judgements = play(setting, |_| habit, 900, &mut rng);
        assert!(judgements.iter().any(|(_, judgement)| judgement.verdict == Verdict::Behind), "seed {seed}");
        let wrong = judgements.iter().find(|(_, judgement)| judgement.is_confirmed);
        assert_eq!(wrong, None, "seed {seed}: {habit:?} in {setting:?}");
    }
}

#[test]
fn a_consumer_that_deletes_in_batches_and_pauses_is_healthy_at_every_look() {
    let judgements = play(LOCAL, |_| Habit { period: 20, ..PROMPT }, 600, &mut Rng::with_seed(0));
    assert!(judgements.iter().all(|(now, judgement)| *now < 90 || judgement.verdict == Verdict::Healthy));
}

#[test]
fn a_consumer_that_dead_letters_a_fifth_is_failing() {
    let judgements = play(LOCAL, |_| Habit { poison: 0.2, ..PROMPT }, 400, &mut Rng::with_seed(0));
    assert!(judgements.last().unwrap().1.evidence.contains("dead-lettered"));
    assert!(judgements.iter().all(|(now, judgement)| *now < 40 || judgement.verdict != Verdict::Healthy));
}

#[test]
fn a_new_stage_needs_its_own_proof_and_a_new_observer_upholds_a_bad_verdict() {
    let (start, terms) = (Instant::now(), Terms::new(&Queue::default(), Duration::from_secs(1), false));
    let look = |observer: &mut Observer, stage, sent, second| {
        let now = start + Duration::from_secs(second);
        observer.follow(stage, sent, &terms, now);
        observer.look(Counts::default(), &terms, now)
    };
    let mut observer = Observer::new(Stage::Share(5), 0, None, start);
    let verdicts = [(5, 30, 1), (5, 30, 3), (50, 30, 5), (50, 60, 7), (50, 60, 9)]
        .map(|(share, sent, second)| look(&mut observer, Stage::Share(share), sent, second).verdict);
    assert_eq!(verdicts.map(|verdict| verdict == Verdict::Healthy), [false, true, false, false, true]);

    let earlier = Judgement { verdict: Verdict::Absent, is_suspect: true, ..look(&mut observer, Stage::FULL, 60, 10) };
    let mut successor = Observer::new(Stage::FULL, 60, Some(&earlier), start);
    assert_eq!(look(&mut successor, Stage::FULL, 60, 20).verdict, Verdict::Absent);
}

#[test]
fn emptying_the_dead_letter_queue_proves_nothing() {
    let (start, terms) = (Instant::now(), Terms::new(&Queue::default(), Duration::from_secs(1), false));
    let mut observer = Observer::new(Stage::FULL, 0, None, start);
    let judgements = (1..200).map(|second| {
        let (now, sent) = (start + Duration::from_secs(second), (second * 10).min(100));
        observer.follow(Stage::FULL, sent, &terms, now);
        observer.look(Counts { dead_letters: if second < 20 { sent } else { 0 }, ..Counts::default() }, &terms, now)
    });
    assert!(judgements.skip(5).all(|judgement| judgement.verdict == Verdict::Failing && judgement.handled == 0));
}
