//! A migration that runs itself.

use std::time::{Duration, Instant};

use crate::support::*;

const HABITS: [Habit; 5] = [Habit::Good, Habit::Slow, Habit::Throwing, Habit::Absent, Habit::Good];
/// The last of those throws from 50% on.
const TURNCOAT: usize = 4;
const PROMOTE: &str = "promote app.* --to 100% --steps 25,50 --soak 8s --timeout 5m --yes --json";

/// With `is_rough`, there are two replicas, SQS's counts lag and jitter, and the command is killed at random.
async fn promote_many(count: usize, is_rough: bool) {
    let world = World::new().await;
    world.exchange("x", "topic").await;
    let mut mapping = String::from(if is_rough { "  delays: {filter: 0s, delivery: 1s, settle: 10s}\n" } else { "" });
    mapping += "exchanges: {x: {type: topic}}\nqueues:\n";
    let names = Vec::from_iter((0..count).map(|at| format!("app.{at:03}")));
    for (at, name) in names.iter().enumerate() {
        world.queue(name).await;
        let mut bindings = String::new();
        for key in (at..100).step_by(count) {
            world.bind(name, "x", &key.to_string()).await;
            bindings += &format!("{{exchange: x, key: '{key}'}}, ");
        }
        // Half of the consumers that throw dead-letter before their patience is over, and half after.
        let retries = format!("visibility_timeout: 12s, max_receives: {}", if at % 10 < 5 { 1 } else { 100 });
        mapping +=
            &format!("  {name}: {{{retries}, health: {{min_messages: 3, patience: 20s}}, bindings: [{bindings}]}}\n");
    }
    world.proxy.state().count_lag = Duration::from_secs(if is_rough { 10 } else { 0 });
    let mut gateways = vec![world.run(&mapping).await];
    if is_rough {
        gateways.push(world.gateway().await);
    }
    let (mut old, mut new) = (Vec::new(), Vec::new());
    for (at, name) in names.iter().enumerate() {
        old.push(world.old_consumer(name, Duration::ZERO).await);
        new.push(world.new_consumer(&name.replace('.', "-"), HABITS[at % 5]));
    }
    let pace = Pace(count as f64 * if count < 100 { 4.0 } else { 1.5 });
    let mut load =
        world.load_with(pace, &[world.port], |number| ("x", (number % 100).to_string(), BasicProperties::default()));

    let betray = async {
        loop {
            let mapping = world.read("hopgate.yaml");
            let turncoats = names.iter().zip(&new).skip(TURNCOAT).step_by(5);
            turncoats
                .filter(|(name, _)| mapping.contains(&format!("{name}: {{stage: 50%")))
                .for_each(|(_, new)| new.turn(Habit::Throwing));
            sleep(seconds(0.1)).await;
        }
    };
    let (started, mut rng, mut kills) = (Instant::now(), fastrand::Rng::with_seed(count as u64), 0);
    let promote = async {
        loop {
            let lifetime = seconds(if is_rough && kills < 8 { 2.0 + 18.0 * rng.f64() } else { 1200.0 });
            match tokio::time::timeout(lifetime, world.command(PROMOTE).output()).await {
                Ok(output) => break output.unwrap(),
                Err(_) => kills += 1,
            }
            assert!(kills <= 8, "it never ends");
        }
    };
    let output = tokio::select! { output = promote => output, never = betray => never };
    let (result, log) =
        (serde_json::from_slice::<Json>(&output.stdout).unwrap(), String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.status.code(), Some(3), "{log}");
    let status = world.hopgate("status --json").await.ok().json();
    for (at, name) in names.iter().enumerate() {
        let (standing, queue) = (&result["queues"][name], &status["queues"][at]);
        let expected = if at % 5 < 2 { ["arrived", "100%"] } else { ["taken_back", "rabbitmq"] };
        assert_eq!([&standing["outcome"], &queue["stage"]], expected, "{name}: {standing}\n{log}");
        assert_eq!(
            queue["hold"]["from"].as_str(),
            [None, None, Some("25%"), Some("25%"), Some("50%")][at % 5],
            "{queue}"
        );
        assert_eq!(queue["promoting_to"], Json::Null);
    }
    let took = started.elapsed();
    let handled =
        || old.iter().flat_map(OldConsumer::handled).chain(new.iter().flat_map(NewConsumer::handled)).collect();
    let tally = load.settle(handled).await;
    println!("{count} queues in {took:.0?}, with {kills} kills and {} messages: {tally:?}", load.confirmed());
    assert_eq!(tally, Tally::default());
    world.hopgate("plan").await.expect(0, "No changes");
}

#[tokio::test]
async fn one_promote_brings_the_good_and_the_slow_to_the_goal_and_takes_the_others_back() {
    promote_many(10, false).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_hundred_queues_are_promoted() {
    promote_many(100, false).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_hundred_queues_are_promoted_through_kills_and_late_counts() {
    promote_many(100, true).await;
}

#[tokio::test]
async fn a_promotion_waits_for_the_old_consumers_to_stop_and_goes_on_after_a_kill() {
    let world = World::new().await;
    let _gateway = world.run(&(world.simple("classic", "100%").await + "    health: {min_messages: 3}")).await;
    let (old, _new, _load) =
        (world.old_consumer("q", Duration::ZERO).await, world.new_consumer("q", Habit::Pausing), world.load(Pace(3.0)));
    let promote = "promote q --to sqs --soak 1s --yes";
    world.hopgate("promote q --to sqs").await.expect(2, "add --yes");
    let mut first = world
        .command(promote)
        .stdout(std::process::Stdio::null())
        .stderr(std::fs::File::create(world.path("log")).unwrap())
        .spawn()
        .unwrap();
    eventually("it says so", async || world.read("log").contains("waiting: stop its old consumers")).await;
    world.hopgate("apply --yes --lock-timeout 10s").await.ok();
    first.kill().await.unwrap();
    assert_eq!(world.status().await["promoting_to"], "sqs");
    old.stop().await;
    world.hopgate(promote).await.expect(0, "1 arrived");
    assert!(world.read("hopgate.yaml").contains("stage: sqs # moving"));
    world.hopgate(promote).await.expect(0, "it was there already");
}

#[tokio::test]
async fn a_queue_with_no_traffic_times_out_and_one_that_cannot_move_is_refused() {
    let world = World::new().await;
    let _gateway = world.run(&(world.simple("classic", "rabbitmq").await + "  missing: {}")).await;
    for _ in 0..2 {
        let ran = world.hopgate("promote * --steps 100 --soak 1s --timeout 3s --yes --json").await.expect(3, "");
        let queues = &ran.json()["queues"];
        assert_eq!(
            [&queues["q"]["outcome"], &queues["q"]["stage"], &queues["missing"]["outcome"]],
            ["timed_out", "100%", "refused"]
        );
    }
}

#[tokio::test]
async fn a_promotion_returns_only_the_dead_letters_that_are_new() {
    let world = World::new().await;
    let settings = "    visibility_timeout: 1s\n    max_receives: 1";
    let _gateway = world.run(&(world.simple("classic", "rabbitmq").await + settings)).await;
    world.sqs.send_message().queue_url(world.queue_url("q-dlq")).message_body("old").send().await.unwrap();
    sleep(seconds(1.1)).await;
    world.fill_numbers("x", 8).await;
    let _new = world.new_consumer("q", Habit::Throwing);
    world.hopgate("promote q --steps 100 --yes").await.expect(3, "dead-lettered").expect(3, "1 taken back");
    assert_eq!((world.ready("q").await, world.bodies("q-dlq", 1).await), (8, vec!["old".into()]));
}

#[tokio::test]
async fn a_promotion_respects_what_others_do_meanwhile() {
    let world = World::new().await;
    world.queue("idle").await;
    let mapping = world.simple("classic", "rabbitmq").await + "    health: {min_messages: 3}\n  idle: {}";
    let _gateway = world.run(&mapping).await;
    let (_old, _new) = (world.old_consumer("q", Duration::ZERO).await, world.new_consumer("q", Habit::Good));
    let meanwhile = async {
        eventually("it has begun", async || world.read("hopgate.yaml").contains("stage: 50% # moving")).await;
        world.edit("    health:", "    max_receives: 7\n    health:");
        world.hopgate("apply --yes").await.ok();
        let _load = world.load(Pace(10.0));
        eventually("it is at its goal", async || world.read("hopgate.yaml").contains("stage: 100% # moving")).await;
        assert!(world.sqs_attribute("q", "RedrivePolicy").await.contains('7'));
        world.cutover("q idle rabbitmq").await;
    };
    let (ran, ()) = tokio::join!(world.hopgate("promote * --steps 50 --soak 1s --yes"), meanwhile);
    ran.expect(3, "2 taken back");
}
