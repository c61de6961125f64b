//! A seeded schedule of faults under load, with a ledger of what was confirmed and what arrived.

use std::time::Instant;

use fastrand::Rng;

use crate::support::*;

const KEYS: usize = 500;
const MAPPING: &str = "  attempt_timeout: 3s
exchanges: {x: {type: topic}, fifo: {type: topic, order_by: routing_key}}
queues:
  tapped: {stage: sqs, bindings: [{exchange: x, key: '#'}]}
  taken: {stage: 100%, bindings: [{exchange: x, key: '#'}]}
  ordered: {stage: sqs, bindings: [{exchange: fifo, key: '#'}]}
";

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Kill,
    Cut,
    StalledBroker,
    ServerErrors,
    Throttling,
    FailedEntries,
    LostReplies,
    StalledAws,
    DeadValkey,
    MemoryAlarm,
    NodeLoss,
    BrokerRestart,
}

use Trouble::*;

const LIGHT: [Trouble; 9] =
    [Kill, Cut, StalledBroker, ServerErrors, Throttling, FailedEntries, LostReplies, StalledAws, DeadValkey];

struct Rig<'a> {
    world: World,
    /// The cluster, where the test has one of its own.
    stack: Option<&'a OwnStack>,
    relays: Vec<Relay>,
    store: Valkey,
    replicas: Vec<Gateway>,
}

impl Rig<'_> {
    async fn suffer(&mut self, trouble: Trouble, rng: &mut Rng) {
        let (world, time) = (&self.world, seconds(0.5 + 2.0 * rng.f64()));
        let aws = async |fault| {
            world.proxy.inject(fault);
            sleep(time).await;
            world.proxy.inject(Fault::None);
        };
        let stack = async |arguments: &[&str]| self.stack.unwrap().run(arguments).await;
        match trouble {
            ServerErrors => aws(Fault::Down).await,
            Throttling => aws(Fault::Throttle(10)).await,
            FailedEntries => aws(Fault::FailEntries(0.2)).await,
            LostReplies => aws(Fault::LoseReplies(0.1)).await,
            StalledAws => aws(Fault::Stall).await,
            Kill => {
                self.replicas.swap_remove(rng.usize(..2)).crash().await;
                self.replicas.push(world.start("").await);
            }
            Cut => self.relays.iter().for_each(Relay::cut),
            StalledBroker => {
                self.relays.iter().for_each(|relay| relay.stall(true));
                sleep(time * 3).await;
                self.relays.iter().for_each(|relay| relay.stall(false));
            }
            DeadValkey => {
                self.store.crash().await;
                sleep(time).await;
                self.store.revive(world).await;
            }
            MemoryAlarm => {
                stack(&["ctl", "set_vm_memory_high_watermark", "0.00001"]).await;
                sleep(time).await;
                stack(&["ctl", "set_vm_memory_high_watermark", "0.6"]).await;
            }
            NodeLoss | BrokerRestart => {
                for node in if matches!(trouble, NodeLoss) { vec![rng.usize(..3)] } else { vec![0, 1, 2] } {
                    stack(&["crash", &node.to_string()]).await;
                }
                sleep(time).await;
                stack(&["up"]).await;
            }
        }
    }
}

/// Goes through the schedule in a seeded order, and then on until `messages` are confirmed.
async fn run(stack: Option<&OwnStack>, mut schedule: Vec<Trouble>, rate: f64, messages: usize) {
    let seed = std::env::var("HOPGATE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (rng, world) = (
        &mut Rng::with_seed(seed),
        if let Some(stack) = stack { World::on(stack.port).await } else { World::new().await },
    );
    let ports = stack.map_or(vec![world.port], OwnStack::ports);
    let relays = futures_util::future::join_all(ports.iter().map(|port| Relay::start(*port, &[]))).await;
    let store = Valkey::start(&world).await;
    world.proxy.absorb(10);
    world.exchange("x", "topic").await;
    world.exchange("fifo", "topic").await;
    world.typed_queue("taken", "quorum").await;
    world.bind("taken", "x", "#").await;
    // A fifth of a second's messages, so that the bound on repeats is far below what one fault could repeat.
    let (prefetch, dedup) = (rate as usize / 5, format!("{{key: message_id, store: '{}'}}", store.url()));
    world.mapping(&format!("{MAPPING}gateway: {{prefetch: {prefetch}, breaker: {{open_for: 1s}}, dedup: {dedup}}}"));
    world.edit(
        "${RABBITMQ_URL}",
        &json!(Vec::from_iter(relays.iter().map(|relay| world.url(relay.port) + "?heartbeat=2"))).to_string(),
    );
    world.edit(
        "${RABBITMQ_MANAGEMENT_URL}",
        &json!(Vec::from_iter(ports.iter().map(|port| format!("http://127.0.0.1:{}", port + 1)))).to_string(),
    );
    let replicas = vec![world.gateway().await, world.gateway().await];
    let mut plain = world.load_with(Pace(rate * 0.8), &ports, |number| {
        ("x", "a".into(), if number % 2 == 0 { with_id(&number.to_string()) } else { BasicProperties::default() })
    });
    let mut keyed = world.load_with(Pace(rate * 0.2), &ports, |number| {
        ("fifo", (number % KEYS).to_string(), BasicProperties::default())
    });

    let (mut rig, started) = (Rig { world, stack, relays, store, replicas }, Instant::now());
    let (mut seen, mut read, mut worst) = (std::collections::HashSet::new(), 0, 0);
    rng.shuffle(&mut schedule);
    for trouble in &schedule {
        rig.suffer(*trouble, rng).await;
        plain.advance(rate as usize).await;
        let (state, mut repeats) = (rig.world.proxy.state(), std::collections::HashMap::<String, usize>::new());
        for (label, body, _) in &state.accepted[std::mem::replace(&mut read, state.accepted.len())..] {
            *repeats.entry(label.clone()).or_default() += usize::from(!seen.insert((label.clone(), body.clone())));
        }
        // A lost reply repeats its own request, however small the prefetch is.
        if !matches!(trouble, LostReplies) {
            worst = repeats.into_values().fold(worst, usize::max);
        }
    }
    while plain.confirmed() + keyed.confirmed() < messages {
        plain.advance(rate as usize).await;
    }
    let proxy = &rig.world.proxy;
    keyed.stop().await;
    let tallies = [
        plain.settle(|| proxy.accepted("tapped")).await,
        plain.settle(|| proxy.accepted("taken")).await,
        keyed.settle(|| proxy.accepted("ordered")).await,
    ];
    let (confirmed, overtaken) =
        (plain.confirmed() + keyed.confirmed(), Load::overtaken(&proxy.accepted("ordered"), KEYS));
    println!(
        "seed {seed}: {confirmed} messages, {} faults, {:?}: {tallies:?}; at most {worst} repeats at a fault; {overtaken} overtaken",
        schedule.len(),
        started.elapsed()
    );
    assert!(tallies.iter().all(|tally| tally.lost == 0) && overtaken == 0);
    assert!(worst <= 2 * prefetch, "two replicas have no more than that in flight for one queue");
    assert_eq!(rig.world.ready("hopgate.parked").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_run_loses_nothing() {
    run(None, [&LIGHT[..], &[Kill, Cut]].concat(), 500.0, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a quarter of an hour"]
async fn the_long_run_loses_nothing() {
    let stack = OwnStack::start(60, 3).await;
    let heavy =
        [MemoryAlarm, MemoryAlarm, MemoryAlarm, NodeLoss, NodeLoss, NodeLoss, NodeLoss, BrokerRestart, Kill, Kill];
    run(Some(&stack), [LIGHT.repeat(10), heavy.to_vec()].concat(), 2500.0, 1_000_000).await;
}
