//! A share of a queue's flow.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;

use crate::support::*;

/// The seconds between the broker's reports.
fn statistics_interval() -> f64 {
    std::env::var("RABBITMQ_STATISTICS_SECONDS").map_or(5.0, |seconds| seconds.parse().unwrap())
}

/// Fetches one message after another, as Symfony and Laravel do, and counts them.
async fn poll(world: &World, handled: &AtomicUsize) {
    let channel = world.channel().await;
    loop {
        match channel.basic_get("q".into(), Default::default()).await.unwrap() {
            Some(message) => {
                message.ack(Default::default()).await.unwrap();
                handled.fetch_add(1, Relaxed);
            }
            None => sleep(seconds(0.1)).await,
        }
    }
}

/// Checks the share of five bursts of 500, and what `status` says of it.
async fn bursts(percent: u8, period: f64, has_pollers: bool) {
    let (world, polled) = (World::new().await, AtomicUsize::new(0));
    world.proxy.absorb(20);
    let mapping = world.simple("classic", &format!("{percent}%")).await;
    let old = if has_pollers { None } else { Some(world.old_consumer("q", Duration::ZERO).await) };
    let _gateway = world.run(&mapping).await;
    let publish = async {
        for _ in 0..5 {
            sleep(seconds(period)).await;
            world.fill_numbers("x", 500).await;
        }
        let handled = || polled.load(Relaxed) + old.as_ref().map_or(0, |old| old.handled().len());
        eventually("all are handled", async || handled() + world.proxy.accepted("q").len() == 2500).await;
        sleep(seconds(statistics_interval() + 3.0)).await;
    };
    tokio::select! { () = publish => {}, () = poll(&world, &polled), if has_pollers => {} }
    let (share, shown) = (world.proxy.accepted("q").len() as f64 / 25.0, world.status().await["share"].as_f64());
    println!("{percent}% of bursts every {period} s, with pollers {has_pollers}: {share:.1}%; status says {shown:.1?}");
    assert!(
        (share - f64::from(percent)).abs() <= 3.0
            && shown.is_some_and(|shown| (shown - f64::from(percent)).abs() <= 5.0)
    );
}

#[tokio::test]
async fn a_share_holds_over_five_bursts() {
    tokio::join!(bursts(25, 15.0, false), bursts(90, 15.0, false), bursts(25, 15.0, true));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn shares_hold_over_five_bursts_a_minute_apart() {
    join_all([5, 25, 90].into_iter().flat_map(|percent| [bursts(percent, 60.0, false), bursts(percent, 60.0, true)]))
        .await;
}

#[tokio::test]
async fn a_consumer_that_polls_counts_as_an_old_consumer() {
    let (world, polled) = (World::new().await, AtomicUsize::new(0));
    world.proxy.absorb(20);
    let _gateway = world.run(&world.simple("classic", "25%").await).await;
    let _load = world.load(Pace(100.0));
    let measure = async {
        sleep(seconds(4.0 * statistics_interval())).await;
        let counts = || [world.proxy.accepted("q").len() as f64, polled.load(Relaxed) as f64];
        let before = counts();
        sleep(seconds(6.0 * statistics_interval())).await;
        let [ours, theirs] = [0, 1].map(|side| counts()[side] - before[side]);
        println!("25% beside a poller: {:.1}%", 100.0 * ours / (ours + theirs));
        assert!((100.0 * ours / (ours + theirs) - 25.0).abs() <= 3.0, "{ours} and {theirs}");
        assert_eq!(world.status().await["old_consumers"], 1);
        world.cutover("q 100%").await;
        world.hopgate("cutover q sqs --yes").await.expect(3, "old consumers are still attached");
    };
    tokio::select! { () = measure => {}, () = poll(&world, &polled) => {} }
}

/// The per cent that went to SQS in the measured time.
async fn measure(percent: u8, replicas: usize, backlog: usize, measured: f64) -> f64 {
    let world = World::new().await;
    world.proxy.absorb(20);
    world.apply(&world.simple(if replicas == 1 { "classic" } else { "quorum" }, "rabbitmq").await).await;
    world.fill_numbers("x", backlog).await;
    let old = world.old_consumer("q", if backlog > 0 { seconds(0.02) } else { Duration::ZERO }).await;
    let _gateways = join_all((0..replicas).map(|_| world.gateway())).await;
    let _load = world.load(Pace(210.0));
    world.cutover(&format!("q {percent}%")).await;
    // The broker's counters take a few of their rounds to show a new load.
    sleep(seconds(4.0 * statistics_interval())).await;
    let counts = || [world.proxy.accepted("q").len() as f64, old.handled().len() as f64];
    let before = counts();
    sleep(seconds(measured)).await;
    let [ours, theirs] = [0, 1].map(|side| counts()[side] - before[side]);
    let share = 100.0 * ours / (ours + theirs);
    println!(
        "{percent}% with {replicas} replicas and a backlog of {backlog}: {share:.1}% of {}; status says {}",
        ours + theirs,
        world.status().await["share"]
    );
    share
}

#[tokio::test]
async fn a_share_holds() {
    let (light, behind) = tokio::join!(measure(25, 2, 0, 20.0), measure(90, 1, 20_000, 20.0));
    assert!((light - 25.0).abs() < 5.0 && (behind - 90.0).abs() < 5.0, "{light} and {behind}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn shares_hold_within_two_points_for_a_minute() {
    for backlog in [0, 100_000] {
        let cases = [5, 25, 90].into_iter().flat_map(|percent| [(percent, 1), (percent, 3)]);
        let misses = join_all(cases.map(async |(percent, replicas)| {
            (measure(percent, replicas, backlog, 60.0).await - f64::from(percent)).abs()
        }))
        .await;
        // When a minute is only one of the broker's rounds, no error in it has been made up for yet.
        let bound = if statistics_interval() < 60.0 { 2.0 } else { 3.0 };
        assert!(misses.iter().all(|miss| *miss <= bound), "{misses:?}");
    }
}

#[tokio::test]
async fn the_old_consumers_get_everything_when_aws_or_the_management_api_fails() {
    let mut world = World::new().await;
    world.proxy.absorb(5);
    let management = Relay::start(world.port + 1, &[]).await;
    world.env.push(("RABBITMQ_MANAGEMENT_URL", format!("http://127.0.0.1:{}", management.port)));
    world.exchange("x", "topic").await;
    world.queue("dead").await;
    world.queue_with("q", json!({"x-queue-type": "quorum", "x-delivery-limit": 4, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})).await;
    world.bind("q", "x", "a").await;
    let old = world.old_consumer("q", Duration::ZERO).await;
    let gateway =
        world.run("exchanges: {x: {type: topic}}\nqueues: {q: {stage: 25%, bindings: [{exchange: x, key: a}]}}").await;
    let mut load = world.load(Pace(200.0));
    eventually("the share flows", async || world.proxy.accepted("q").len() > 50).await;

    management.stall(true);
    load.advance(1400).await;
    let taken = world.proxy.accepted("q").len();
    load.advance(400).await;
    assert_eq!(world.proxy.accepted("q").len(), taken);
    management.stall(false);
    eventually("the share flows again", async || world.proxy.accepted("q").len() > taken + 50).await;

    world.proxy.inject(Fault::Down);
    gateway.await_log("the circuit breaker is open").await;
    load.advance(2400).await;
    assert_eq!(load.settle(|| [old.handled(), world.proxy.accepted("q")].concat()).await, Tally::default());
    assert_eq!(world.ready("dead").await, 0);
}

#[tokio::test]
async fn with_no_old_consumer_an_outage_does_not_count_towards_the_delivery_limit() {
    let world = World::new().await;
    world.queue("dead").await;
    world.queue_with("q", json!({"x-queue-type": "quorum", "x-delivery-limit": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})).await;
    let gateway = world.run("queues: {q: {stage: 100%}}\ngateway: {breaker: {open_for: 200ms}}").await;
    world.proxy.inject(Fault::Down);
    world.publish("", "q", "patient").await;
    eventually("the breaker has opened many times", async || gateway.log().matches("breaker is open").count() > 6)
        .await;
    world.proxy.inject(Fault::None);
    assert_eq!(world.bodies("q", 1).await, ["patient"]);
}
