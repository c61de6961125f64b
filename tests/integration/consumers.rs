//! The verdict on an SQS consumer, the guard, and dead letters.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::support::*;

async fn await_verdict(world: &World, verdict: &str) {
    eventually(&format!("the verdict is {verdict}"), async || world.status().await["verdict"] == verdict).await;
}

#[tokio::test]
async fn a_take_steps_back_from_a_broken_consumer_and_returns_when_it_is_mended() {
    let world = World::new().await;
    let settings = "    visibility_timeout: 2s\n    max_receives: 1000\n    health: {min_messages: 3, patience: 8s}";
    let first = world.run(&(world.simple("classic", "100%").await + settings)).await;
    let second = world.gateway().await;
    let (old, new) = (world.old_consumer("q", Duration::ZERO).await, world.new_consumer("q", Habit::Pausing));
    let mut load = world.load(Pace(3.0));
    await_verdict(&world, "healthy").await;
    world.hopgate("status --check").await.expect(0, "it has handled");

    new.turn(Habit::Throwing);
    await_verdict(&world, "failing").await;
    for gateway in [&first, &second] {
        gateway.await_metric("stepped_back", 1).await;
        assert!(
            gateway
                .get("metrics")
                .await
                .1
                .contains(r#"hopgate_consumer_verdict{verdict="failing",queue="q",side="live"} 1"#)
        );
        assert!(gateway.metric("sqs_in_flight_messages").await + gateway.metric("sqs_waiting_messages").await > 2.0);
    }
    world.hopgate("status --check").await.expect(3, "has stepped back").expect(3, "mend its SQS consumer");
    world.hopgate("cutover q sqs --yes").await.expect(3, "its SQS consumer is failing");

    // The first is the one that polls, and the second takes over its suspicion.
    first.stop().await;
    let before = (old.handled().len(), second.metric("forwarded_messages_total").await);
    eventually("the old consumer gets the messages", async || old.handled().len() >= before.0 + 30).await;
    assert!(second.metric("forwarded_messages_total").await <= before.1 + 6.0);
    assert_eq!(second.get("readyz").await.0, 200);

    new.turn(Habit::Good);
    await_verdict(&world, "healthy").await;
    second.await_metric("stepped_back", 0).await;
    assert_eq!(load.settle(|| [old.handled(), new.handled()].concat()).await, Tally::default());
}

#[tokio::test]
async fn one_replica_polls_and_force_overrules_an_absent_consumer() {
    let world = World::new().await;
    let first = world.run(&(world.simple("classic", "100%").await + "    health: {patience: 6s}")).await;
    let replicas = [first, world.start("").await, world.start("").await];
    join_all(replicas.iter().map(|replica| replica.await_ready(true))).await;
    let started = Instant::now();
    world.fill_numbers("x", 2).await;
    // Any of them may have become the poller.
    let has_judged = |replica: &Gateway| replica.log().contains("its SQS consumer is absent: 2 messages wait");
    eventually("one has judged the consumer", async || replicas.iter().any(has_judged)).await;
    let polls =
        world.proxy.state().calls.iter().filter(|call| call.at >= started && call.target.ends_with("-q-dlq")).count();
    assert!(polls as f64 <= started.elapsed().as_secs_f64() / 1.6 + 2.0, "{polls} polls");
    world.hopgate("cutover q sqs --yes").await.expect(3, "add --force");
    world.edit("100%", "sqs");
    world.hopgate("plan --check").await.expect(3, "is absent");
    world.hopgate("cutover q sqs --yes --force").await.ok();
    world.hopgate("history").await.expect(0, "cutover --force");
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn with_default_thresholds_a_broken_consumer_loses_its_traffic_in_time() {
    let run = async |habit, lag: u64| {
        let world = World::new().await;
        world.proxy.state().count_lag = Duration::from_secs(lag);
        let emulator = if lag > 0 { "  delays: {filter: 0s}\n" } else { "" };
        let gateway = world.run(&(emulator.to_owned() + &world.simple("classic", "25%").await)).await;
        let (_old, _new) = (world.old_consumer("q", Duration::ZERO).await, world.new_consumer("q", habit));
        let (_load, started) = (world.load(Pace(10.0)), Instant::now());
        while gateway.metric("stepped_back").await == 0.0 {
            assert!(started.elapsed().as_secs() < 120 + lag, "{habit:?} still gets traffic");
            sleep(seconds(1.0)).await;
        }
        println!("{habit:?} with counts up to {lag} s late: stepped back after {:.0?}", started.elapsed());
    };
    tokio::join!(run(Habit::Throwing, 0), run(Habit::Absent, 0), run(Habit::Throwing, 60), run(Habit::Absent, 60));
}

/// Publishes messages, and receives them until all are dead letters.
async fn dead_letter(world: &World, [queue, dead_letters]: [&str; 2], count: usize) {
    world
        .fill("x", count, |number| {
            (format!("a.{}", number % 2), with_id(&format!("id{number}")), vec![0xff, number as u8])
        })
        .await;
    eventually("they are dead letters", async || {
        let request = world.sqs.receive_message().queue_url(world.queue_url(queue)).max_number_of_messages(10);
        request.visibility_timeout(0).wait_time_seconds(0).send().await.unwrap();
        world.sqs_depth(dead_letters).await == count
    })
    .await;
}

#[tokio::test]
async fn dead_letters_are_listed_replayed_and_rolled_back_whole() {
    for (order, queues) in [("", ["q", "q-dlq"]), ("    order_by: routing_key", ["q.fifo", "q-dlq.fifo"])] {
        let world = World::new().await;
        let _gateway = world.run(&(world.simple("classic", "100%").await + "    max_receives: 1\n" + order)).await;
        world.hopgate("dlq list").await.expect(0, "No dead letters");
        dead_letter(&world, queues, 25).await;
        world.hopgate("status --check").await.expect(3, "25 dead letters: hopgate dlq list q");
        let listed = world.hopgate("dlq list q* --limit 3 --json").await.ok().json();
        assert_eq!((&listed["total"], listed["queues"][0]["messages"].as_array().unwrap().len()), (&json!(25), 3));
        world.hopgate("dlq list").await.expect(0, "id").expect(0, "q: 25 dead letters");

        world.hopgate("dlq replay q").await.expect(2, "add --yes");
        world.hopgate("dlq replay q --yes").await.expect(0, "Replayed 25 messages");
        let again =
            Vec::from_iter(world.receive(queues[0], 25).await.iter().map(|envelope| envelope.decode().unwrap()));
        assert!(again.iter().all(|message| message.id_as_text() == Some(format!("id{}", message.body[1]))));

        dead_letter(&world, queues, 4).await;
        world.hopgate("rollback q --yes").await.expect(0, "keeps 4");
        world.hopgate("status").await.expect(0, "4 dead letters in SQS: hopgate rollback --include-dlq q");
        let command = if order.is_empty() { "rollback q --include-dlq --yes" } else { "dlq replay q --yes" };
        world.hopgate(command).await.expect(0, "4 messages");
        assert_eq!((world.ready("q").await, world.sqs_depth(queues[1]).await), (4, 0));
    }
}

#[tokio::test]
async fn dead_letters_are_replayed_in_the_format_that_their_queue_has_now() {
    let world = World::new().await;
    let _gateway = world.run(&(world.simple("classic", "100%").await + "    max_receives: 1\n    format: raw")).await;
    dead_letter(&world, ["q", "q-dlq"], 1).await;
    world.edit("format: raw", "format: celery");
    world.hopgate("apply --yes --force").await.ok();
    world.hopgate("dlq replay q --yes").await.expect(0, "Replayed 1 message");
    let replayed = world.receive("q", 1).await.remove(0);
    assert_eq!(replayed.remainder().unwrap().unwrap().format.as_deref(), Some("celery"));
}
