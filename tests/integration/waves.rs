//! Many queues at once, and a mapping that lives in git.

use crate::support::*;

#[tokio::test]
async fn a_refused_queue_does_not_stop_the_rest_of_its_wave() {
    let world = World::new().await;
    for name in ["a.1", "a.2", "a.3", "b"] {
        world.queue(name).await;
    }
    let queues =
        "queues:\n  a.1: {team: red}\n  a.2: {order_by: queue}\n  a.3: {team: red}\n  a.gone: {team: red}\n  b: {}";
    let _gateway = world.run(queues).await;
    let stages = async |selection: &str| {
        let status = world.hopgate(&format!("status --json {selection}")).await.ok().json();
        Vec::from_iter(
            status["queues"].as_array().unwrap().iter().map(|queue| queue["stage"].as_str().unwrap().to_owned()),
        )
        .join(" ")
    };
    world
        .hopgate("cutover a.* 25% --yes")
        .await
        .expect(3, "a.2: a share would split")
        .expect(3, "a.gone: the broker has no")
        .expect(3, "a.3 is at 25%");
    assert_eq!(stages("").await, "25% rabbitmq 25% rabbitmq rabbitmq");
    world.hopgate("cutover --team red 100% --yes").await.expect(3, "a.1 is at 100%");
    assert_eq!(stages("--team red").await, "100% 100% rabbitmq");
    assert_eq!(world.read("hopgate.yaml").matches("stage: 100%").count(), 2);

    for name in ["a.1", "a.3", "a.3"] {
        world.publish("", name, "work").await;
    }
    eventually("they are in SQS", async || world.sqs_depth("a-1").await + world.sqs_depth("a-3").await == 3).await;
    let result = world.hopgate("rollback --team red --yes --json").await.expect(3, "no such queue").json();
    assert_eq!([&result["returned"], &result["queues"]["a.3"]["returned"]], [3, 2]);
    assert_eq!((world.ready("a.1").await, world.ready("a.3").await), (1, 2));

    for (line, cause) in [
        ("cutover c* 5%", "no queue \"c*\""),
        ("cutover 5%", "no queue is named"),
        ("cutover a.1", "not a stage"),
        ("rollback", "--team"),
        ("dlq list --team rde", "red"),
    ] {
        world.hopgate(line).await.expect(2, cause);
    }
}

#[tokio::test]
async fn a_merge_cannot_undo_a_rollback() {
    let world = World::new().await;
    world.queue("other").await;
    let _gateway = world.run(&(world.simple("classic", "100%").await + "  other: {stage: rabbitmq}")).await;
    let in_git = world.read("hopgate.yaml").replace("stage: rabbitmq", "stage: 100%");
    world.hopgate("rollback q --yes --actor on-call --reason totals").await.ok();
    world.write("hopgate.yaml", &in_git);
    world.hopgate("plan").await.expect(3, "on-call took it back from 100%");
    world
        .hopgate("plan --check --format markdown")
        .await
        .expect(0, "#### Drift\n\n- q: it is held at rabbitmq")
        .expect(0, "```diff\nRabbitMQ\n! queue \"other\"");
    world.hopgate("apply --yes").await.expect(0, "it is held");
    let status = world.hopgate("status --json --check").await.expect(3, "it is held").json();
    assert_eq!([&status["queues"][0]["stage"], &status["queues"][1]["stage"]], ["100%", "rabbitmq"]);

    // A mapping that agrees lifts the hold, and so does a cutover.
    world.edit("100% # moving", "rabbitmq");
    world.hopgate("apply --yes").await.expect(0, "lifts its hold");
    world.write("hopgate.yaml", &in_git);
    world.hopgate("apply --yes").await.expect(0, "rabbitmq -> 100%");
    world.cutover("q 5%").await;
    world.hopgate("cutover q 100% --yes").await.expect(0, "lifts its hold");

    let history = world.hopgate("history q --json").await.ok().json();
    let column = |name: &str| Vec::from_iter(history.as_array().unwrap().iter().map(|one| one[name].as_str().unwrap()));
    assert_eq!(column("to"), ["100%", "rabbitmq", "100%", "5%", "100%"]);
    assert_eq!((column("by")[1], &column("why")[..3]), ("on-call", &["run --apply", "rollback: totals", "apply"][..]));

    world.edit("stage: 100% # moving", "stage: 100%\n    name: renamed");
    world.hopgate("plan --check --format markdown").await.expect(3, "would be refused");
}

#[tokio::test]
async fn what_a_lowered_stage_leaves_in_sqs_stays_visible() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "100%").await).await;
    world.fill_numbers("x", 3).await;
    eventually("they are in SQS", async || world.sqs_depth("q").await == 3).await;
    world.edit("100%", "mirror");
    world.hopgate("apply --yes").await.ok();
    world.hopgate("status --check").await.expect(3, "left 3 messages");
    world.hopgate("plan").await.expect(0, "3 messages from an earlier stage");
    eventually("the board shows it", async || gateway.get("status").await.1.contains("left 3 messages")).await;
    world.publish("x", "a", "copied").await;
    eventually("the mirror has a copy", async || world.sqs_depth("q-mirror").await == 1).await;
    world.cutover("q rabbitmq").await;
    gateway.stop().await;
    world.hopgate("finish --yes").await.expect(3, "still in SQS").expect(3, "--purge-mirrors");
    world.hopgate("rollback q --yes").await.expect(0, "Returned 3");
    world.hopgate("finish --yes --purge-mirrors").await.expect(0, "q-mirror");
}

#[tokio::test]
async fn a_newly_bound_queue_is_reported_and_imported_in_place() {
    let world = World::new().await;
    let mapping = world.simple("classic", "100%").await;
    world.queue("left.out").await;
    world.bind("left.out", "x", "#").await;
    world.apply(&mapping).await;
    world.hopgate("plan").await.expect(0, "No changes");
    world.queue("new").await;
    world.bind("new", "x", "n").await;
    world.cutover("q 50%").await;
    assert!(!world.hopgate("plan").await.expect(3, "new: it is newly bound to \"x\"").stdout.contains("left.out"));

    world.bind("q", "x", "more").await;
    world
        .hopgate("import --update --queues ^(new|q)$")
        .await
        .expect(0, "+ queue \"new\"")
        .expect(0, "+ 1 binding of \"q\"");
    assert!(world.read("hopgate.yaml").contains("stage: 50% # moving"));
    world.hopgate("apply --yes").await.ok();
    world.hopgate("plan").await.expect(0, "No changes");
    world.hopgate("import --update --queues ^(new|q)$").await.expect(0, "has everything already");
}

#[tokio::test]
async fn finish_waits_for_producers_and_for_delayed_messages() {
    let world = World::new().await;
    world.queue("work").await;
    world.queue_with("delay", json!({"x-dead-letter-exchange": "x", "x-dead-letter-routing-key": "a"})).await;
    let mapping = world.simple("classic", "100%").await.replace("type: topic", "type: topic, producers: native");
    let gateway = world.run(&(mapping + "  work: {}")).await;
    let mut load = world.load(Pace(5.0));
    eventually("status has the rate", async || world.hopgate("status").await.stdout.contains("some still use AMQP"))
        .await;
    world.hopgate("plan").await.expect(0, "still published over AMQP");
    world.publish("", "work", "job").await;
    let refused = world.hopgate("finish --yes").await.expect(3, "x: it got a message over AMQP");
    assert!(!refused.stdout.contains("nothing else needs it"));

    load.stop().await;
    eventually("status says when", async || world.hopgate("status").await.stdout.matches("last seen 2").count() == 2)
        .await;
    world.hopgate("finish --yes").await.expect(3, "shorten --quiet-period");
    world.publish("", "delay", "later").await;
    world.hopgate("finish --yes --quiet-period 0s").await.expect(3, "delay: it holds 1 messages");
    world.drain("delay").await;
    world.hopgate("finish --yes --quiet-period 10s").await.expect(3, "nothing else needs it");
    gateway.stop().await;
    world.hopgate("finish --yes --quiet-period 10s").await.expect(0, "Nothing of hopgate's is left");
}

#[tokio::test]
async fn a_delayed_message_that_came_through_a_tap_breaks_the_quiet() {
    let world = World::new().await;
    let delayed = json!({"x-message-ttl": 1, "x-dead-letter-exchange": "x", "x-dead-letter-routing-key": "a"});
    world.queue_with("delay", delayed).await;
    let mapping = world.simple("classic", "sqs").await.replace("type: topic", "type: topic, producers: native");
    let _gateway = world.run(&mapping).await;
    world.hopgate("finish --yes --quiet-period 2s").await.expect(3, "nothing else needs it");
    world.publish("", "delay", "later").await;
    eventually("finish knows of it", async || {
        world.hopgate("finish --yes").await.stdout.contains("got a message over AMQP")
    })
    .await;
}
