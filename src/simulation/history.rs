//! One history: traffic, commands and faults that a seed chooses, then calm, and then the check.

use std::{
    cell::{Cell, RefCell},
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::join;
use serde_json::json;

use super::{
    aws::Weather,
    broker::{DELIVERY_LIMIT, Message},
    command::apply,
    promises::{Excused, Ledger, QUEUES},
    replica::Replica,
    world::World,
};
use crate::{
    mapping::{ExchangeKind, GatewaySettings, Layout, Stage, tests::layout},
    plan::{Bind, End, Op},
    route::Event,
    topology::{ExchangeInfo, QueueInfo},
};

const MAPPING: &str = "
exchanges: {x: {type: topic}, fifo: {type: topic, order_by: routing_key}}
queues:
  some: {consumed: true, bindings: [{exchange: x, key: a}]}
  all: {stage: 100%, bindings: [{exchange: x, key: '#'}]}
  ordered: {stage: 100%, consumed: true, bindings: [{exchange: fifo, key: '#'}]}
";
const TRAFFIC: Duration = Duration::from_secs(25);
const CONSUMER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    // These excuse nothing.
    Restart,
    Blind,
    NodeDown,
    DeadTap,
    Poison,
    Alarm,
    // These may repeat messages.
    Crash,
    Cut,
    LongOutage,
    /// Only lost replies may, and an outage that keeps a tap from settling its copies.
    Aws(Weather),
    // These may also reorder them.
    Rebind,
    ExchangeLost,
    Unsubscribe,
}

use Trouble::*;

const TROUBLES: [Trouble; 17] = [
    Restart,
    Aws(Weather::Down),
    Aws(Weather::Denied),
    Aws(Weather::Throttled),
    Aws(Weather::Patchy),
    Aws(Weather::Deaf),
    Blind,
    NodeDown,
    DeadTap,
    Poison,
    Alarm,
    Crash,
    Cut,
    LongOutage,
    Rebind,
    ExchangeLost,
    Unsubscribe,
];

struct History {
    world: Rc<World>,
    settings: GatewaySettings,
    replicas: RefCell<Vec<Replica>>,
    ledger: RefCell<Ledger>,
    excused: Cell<Excused>,
    published: Cell<u32>,
}

fn binding(queue: &str, exchange: &str, key: &str) -> Op {
    Op::BindQueue {
        source: exchange.into(),
        end: End { queue: queue.into(), binds: vec![Bind { key: key.into(), ..Bind::default() }] },
    }
}

fn exchange(name: &str, durable: bool) -> Op {
    Op::DeclareExchange(ExchangeInfo { name: name.into(), kind: "topic".into(), durable, ..ExchangeInfo::default() })
}

impl History {
    fn new(seed: u64) -> Self {
        let (world, mut settings) = (Rc::new(World::new(seed)), GatewaySettings::default());
        settings.prefetch = world.pick(&[2, 10, 4000]).try_into().unwrap();
        settings.max_buffered = world.pick(&[4000, 1 << 27]);
        settings.breaker.open_for = Duration::from_millis(world.pick(&[500, 2000]));
        settings.retry.max = Duration::from_secs(1);
        let (replicas, ledger, excused, published) = Default::default();
        Self { world, settings, replicas, ledger, excused, published }
    }

    fn excuse(&self, repeats: bool, disorder: bool, unrouted: bool) {
        let old = self.excused.get();
        self.excused.set(Excused {
            repeats: old.repeats || repeats,
            disorder: old.disorder || disorder,
            unrouted: old.unrouted || unrouted,
        });
    }

    fn declare(&self) {
        let mut broker = self.world.broker();
        let limited =
            json!({"x-queue-type": "quorum", "x-delivery-limit": DELIVERY_LIMIT, "x-dead-letter-exchange": "dead"});
        let graveyard = [
            Op::own_exchange("dead", &ExchangeKind::Fanout, "dead", false),
            exchange("x", true),
            exchange("fifo", false),
        ];
        graveyard.iter().for_each(|op| broker.perform(op));
        for (name, exchange, key) in QUEUES.into_iter().chain([("dead letters", "dead", "")]) {
            let arguments =
                limited.as_object().cloned().filter(|_| ["some", "ordered"].contains(&name)).unwrap_or_default();
            broker.perform(&Op::DeclareQueue(QueueInfo {
                name: name.into(),
                durable: true,
                arguments,
                ..QueueInfo::default()
            }));
            broker.perform(&binding(name, exchange, key));
        }
    }

    fn set_old_consumer(&self, queue: &str, is_attached: bool) {
        let mut broker = self.world.broker();
        broker.queues.get_mut(queue).unwrap().has_old_consumer = is_attached;
        broker.changed();
        broker.dispatch(queue);
    }

    fn publish(&self, exchange: &'static str, key: &'static str, is_oversized: bool) -> Message {
        let number = self.published.replace(self.published.get() + 1);
        let message = Message { number, exchange, key, has_id: self.world.one_in(2), is_oversized, deliveries: 0 };
        self.ledger.borrow_mut().publish(&self.world, &message, self.excused.get());
        message
    }

    async fn produce(&self) {
        let (world, mut last) = (&self.world, None::<Message>);
        while world.clock.elapsed() < TRAFFIC {
            for _ in 0..if world.one_in(10) { 8 } else { 1 } {
                match &last {
                    // A device that says the same again, with the same id.
                    Some(twin) if world.one_in(8) => self.ledger.borrow_mut().publish(world, twin, self.excused.get()),
                    _ if world.one_in(2) => _ = self.publish("fifo", world.pick(&["a", "b", "c"]), false),
                    _ => last = Some(self.publish("x", world.pick(&["a", "b"]), false)),
                }
            }
            world.wait(600).await;
        }
    }

    /// Commands that each move a queue or two. Some are killed, and the next may start before one ends.
    async fn migrate(&self) {
        let world = &self.world;
        while world.clock.elapsed() < TRAFFIC {
            let next_move = || {
                let (queue, ..) = world.pick(&QUEUES);
                let stage = match world.state.borrow().applied.stage(queue) {
                    Stage::Sqs if queue == "ordered" => Stage::FULL,
                    Stage::FULL if queue == "ordered" || !world.one_in(3) => Stage::Sqs,
                    _ => world.pick(&[
                        Stage::RabbitMq,
                        Stage::Mirror,
                        Stage::Share(50),
                        Stage::FULL,
                        Stage::FULL,
                        Stage::FULL,
                    ]),
                };
                (queue, stage)
            };
            let moves = [next_move(), next_move()];
            for (queue, stage) in moves {
                self.set_old_consumer(queue, stage < Stage::FULL);
            }
            let command = async {
                let result = apply(world, None, &moves).await;
                world.note(format_args!("the command ended: {result:?}"));
            };
            let lifetime = world.wait(if world.one_in(3) { 5000 } else { 60_000 });
            tokio::select! { biased; () = command => {}, () = lifetime => world.note("the command was killed") }
            world.wait(1500).await;
        }
    }

    /// Ends a replica's channels. First its connection stalls, so deliveries and acks get lost on the way.
    async fn cut(&self, replica: u64) {
        let world = &self.world;
        let pipes: Vec<_> = {
            let mut broker = world.broker();
            let channels = broker.channels.iter_mut().filter(|(_, channel)| channel.replica == replica);
            channels.filter_map(|(id, channel)| Some((*id, channel.pipe.take()?))).collect()
        };
        let leases: Vec<_> = world.broker().leases.values().filter(|(holder, _)| *holder == replica).copied().collect();
        world.wait(600).await;
        pipes.iter().for_each(|(id, _)| world.broker().close(*id));
        world.broker().leases.retain(|_, lease| !leases.contains(lease));
        for (id, pipe) in pipes {
            let _ = (pipe.send((id, Event::Lost("the connection was cut".into()))), pipe.send((id, Event::LeaseLost)));
        }
    }

    async fn weather(&self, weather: Weather, lasts: impl Future) {
        self.world.aws.borrow_mut().weather = weather;
        lasts.await;
        self.world.aws.borrow_mut().weather = Weather::Fine;
    }

    async fn suffer(&self, trouble: Trouble) {
        let (world, at) = (&self.world, self.world.below(2));
        let (replica, (queue, source, key)) = (self.replicas.borrow()[at].id, world.pick(&QUEUES));
        let replace = || std::mem::replace(&mut self.replicas.borrow_mut()[at], Replica::start(world, &self.settings));
        world.note(format_args!("{trouble:?}, with replica {replica} and {queue}"));
        let may_reorder = [Rebind, ExchangeLost, Unsubscribe].contains(&trouble);
        self.excuse(
            may_reorder || [Crash, Cut, LongOutage, Aws(Weather::Deaf), Aws(Weather::Down)].contains(&trouble),
            may_reorder,
            trouble == ExchangeLost,
        );
        match trouble {
            Restart => {
                let mut old = replace();
                old.stop();
                while !old.has_stopped() {
                    world.wait(500).await;
                }
            }
            Crash => {
                drop(replace());
                self.cut(replica).await;
            }
            Cut => self.cut(replica).await,
            Aws(weather) => self.weather(weather, world.wait(8000)).await,
            LongOutage => {
                let time_out = async {
                    for _ in 0..60 {
                        world.clock.sleep(Duration::from_secs(1)).await;
                        world.broker().close_slow_channels(CONSUMER_TIMEOUT);
                    }
                };
                self.weather(world.pick(&[Weather::Down, Weather::Denied]), time_out).await;
            }
            Blind => {
                world.blind.borrow_mut().insert(replica);
                world.wait(10_000).await;
                world.blind.borrow_mut().clear();
            }
            NodeDown => {
                for is_down in [true, false] {
                    world.broker().is_node_down = is_down;
                    world.broker().changed();
                    world.wait(4000).await;
                }
            }
            DeadTap => world.spoils_tap.set(true),
            Poison => _ = world.aws.borrow_mut().poison.get_or_insert(self.published.get() + 1),
            Alarm => {
                (0..3).for_each(|_| _ = self.publish(source, "a", true));
                world.has_alarm.set(true);
                world.wait(8000).await;
                world.has_alarm.set(false);
            }
            Rebind => world.broker().perform(&binding(queue, source, key)),
            ExchangeLost => {
                world.broker().perform(&Op::DeleteExchange(source.into()));
                // The gateway declares the transient one again. The queues that it does not stand in for bind themselves.
                world.wait(500).await;
                let applied = world.state.borrow().applied.clone();
                if source == "x" {
                    world.broker().perform(&exchange(source, true));
                }
                for (queue, _, key) in
                    QUEUES.into_iter().filter(|(queue, to, _)| *to == source && applied.stage(queue) < Stage::FULL)
                {
                    world.broker().perform(&binding(queue, source, key));
                }
            }
            Unsubscribe => world.aws.borrow_mut().resources.subscriptions.retain(|(_, to), _| !to.starts_with(queue)),
        }
    }

    async fn cause_trouble(&self) {
        let world = &self.world;
        let mut troubles: Vec<_> = (0..world.below(5)).map(|_| world.pick(&TROUBLES)).collect();
        // What SNS dropped is sent again from memory, so that needs a replica which lives to see AWS work.
        if troubles.contains(&Unsubscribe) {
            troubles.retain(|trouble| !matches!(trouble, Crash | LongOutage | Aws(_)));
        }
        for trouble in &troubles {
            world.wait(TRAFFIC.as_millis() as usize / troubles.len()).await;
            self.suffer(*trouble).await;
        }
    }

    /// With the faults over and an operator who runs `apply`, everything must drain and become healthy.
    async fn settle(&self) {
        let world = &self.world;
        world.spoils_tap.set(false);
        let problems = || Vec::from_iter(self.replicas.borrow().iter().flat_map(|replica| replica.problems(world)));
        for round in 0.. {
            assert!(round < 25, "it never settles: {:?} hold messages; {:?}", world.broker().busy_queues(), problems());
            let applied = world.state.borrow().applied.clone();
            for (queue, source, key) in QUEUES.into_iter().filter(|(queue, ..)| *queue != "ordered") {
                self.set_old_consumer(queue, applied.stage(queue) < Stage::FULL);
                if applied.stage(queue) < Stage::FULL && applied.switches.is_empty() && self.excused.get().unrouted {
                    world.broker().perform(&binding(queue, source, key));
                }
            }
            let is_applied = apply(world, None, &[]).await.unwrap_or(false);
            // An entry that always fails is parked only beside others that are accepted.
            for _ in
                0..if world.broker().busy_queues().is_empty() || world.aws.borrow().poison.is_none() { 0 } else { 20 }
            {
                let _ = (self.publish("x", "a", false), self.publish("fifo", world.pick(&["a", "b", "c"]), false));
                world.wait(500).await;
            }
            world.clock.sleep(Duration::from_secs(2)).await;
            // The old consumers above declare their bindings only while no switch is under way.
            if is_applied
                && applied.switches.is_empty()
                && world.broker().busy_queues().is_empty()
                && problems().is_empty()
            {
                break;
            }
        }
        // Every binding is in place again, and a drain leaves nothing behind.
        self.excused.set(Excused { unrouted: false, ..self.excused.get() });
        world.aws.borrow_mut().poison.take_if(|poison| *poison >= self.published.get());
        let _ = (self.publish("x", "a", false), self.publish("fifo", "a", false));
        while !world.broker().busy_queues().is_empty() {
            assert!(
                world.clock.elapsed() < TRAFFIC * 40,
                "the last messages stay in {:?}",
                world.broker().busy_queues()
            );
            world.wait(1000).await;
        }
        self.replicas.borrow_mut().iter_mut().for_each(Replica::stop);
        while !self.replicas.borrow().iter().all(Replica::has_stopped) {
            assert!(world.clock.elapsed() < TRAFFIC * 40, "a replica never stops");
            world.wait(500).await;
        }
    }

    async fn run(&self, layout: &Layout) {
        self.declare();
        self.set_old_consumer("some", true);
        apply(&self.world, Some(layout), &[]).await.unwrap();
        self.replicas
            .replace(vec![Replica::start(&self.world, &self.settings), Replica::start(&self.world, &self.settings)]);
        join(join(self.produce(), self.migrate()), self.cause_trouble()).await;
        self.settle().await;
        self.ledger.borrow().check(&self.world, self.excused.get());
    }
}

/// Whether the promises held, and what happened.
fn play(seed: u64, layout: &Layout) -> (bool, Vec<String>) {
    let history = History::new(seed);
    let held = catch_unwind(AssertUnwindSafe(|| history.world.clock.run(history.run(layout)))).is_ok();
    history.replicas.take();
    history.world.note(format_args!("SQS got {:?}", history.world.aws.borrow().arrived));
    (held, history.world.story.take())
}

#[test]
fn the_promises_hold_in_every_history() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (first, count) = (setting("HOPGATE_SEED", 0), setting("HOPGATE_HISTORIES", 2000));
    let (next, failed, layout, started) =
        (AtomicU64::new(first), AtomicU64::new(u64::MAX), layout(MAPPING), Instant::now());
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for seed in seeds.take_while(|seed| *seed < first + count && failed.load(Relaxed) == u64::MAX) {
            let (held, story) = play(seed, &layout);
            if count == 1 {
                println!("{}", story.join("\n"));
            }
            if !held {
                failed.fetch_min(seed, Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    let seed = failed.into_inner();
    assert!(
        seed == u64::MAX,
        "a promise was broken after {:?}; to see how, set HOPGATE_SEED={seed} HOPGATE_HISTORIES=1",
        started.elapsed()
    );
    println!("{count} histories in {:?}", started.elapsed());
}

#[test]
fn a_tap_whose_copies_fill_their_room_during_an_outage_recovers() {
    let (held, story) = play(23189, &layout(MAPPING));
    assert!(held, "{}", story.join("\n"));
}

#[test]
fn a_seed_always_gives_the_same_history() {
    let layout = layout(MAPPING);
    for seed in 0..20 {
        assert_eq!(play(seed, &layout), play(seed, &layout));
    }
}
