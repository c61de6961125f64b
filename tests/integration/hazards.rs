//! Queues and policies under which taking or tapping could lose or reorder messages.

use std::time::{Duration, Instant};

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn the_brokers_own_delivery_limit_decides_now_and_while_running() {
    let world = World::new().await;
    world.proxy.absorb(0);
    world.queue_with("q", json!({"x-queue-type": "quorum"})).await;
    // RabbitMQ 3 has no limit by default, so there a second policy sets one.
    world
        .api(
            Method::PUT,
            "policies/VHOST/limit",
            json!({"pattern": "^q$", "priority": -1, "definition": {"delivery-limit": 20}}),
        )
        .await;
    world.policy("lazy", ".*", json!({"queue-mode": "lazy"})).await;
    world.mapping("queues: {q: {stage: 100%}}");
    world.follow_advice(world.hopgate("apply --yes").await.expect(3, "after 20 redeliveries")).await;
    world.hopgate("apply --yes").await.ok();
    world.fill("", 5, |number| ("q".into(), Default::default(), number.to_string().into())).await;
    world.proxy.inject(Fault::Stall);
    for _ in 0..23 {
        let (started, gateway) = (Instant::now(), world.start("").await);
        let is_sending =
            async || world.proxy.state().calls.iter().any(|call| call.at > started && !call.bodies.is_empty());
        eventually("a send is in flight", is_sending).await;
        gateway.crash().await;
    }
    world.proxy.inject(Fault::None);
    let gateway = world.gateway().await;
    eventually("all five arrive", async || world.proxy.accepted("q").len() == 5).await;

    world.api(Method::DELETE, "policies/VHOST/hopgate-take-q", Json::Null).await;
    eventually("it stops taking", async || gateway.get("readyz").await.1.contains("after 20 redeliveries")).await;
    world.publish("", "q", "waits").await;
    world.hopgate("plan").await.expect(3, "--fix-policies");
    assert_eq!((world.ready("q").await, world.proxy.accepted("q").len()), (1, 5));
}

#[tokio::test]
async fn a_queue_that_delays_by_each_messages_expiration_is_a_wait_queue() {
    let world = World::new().await;
    world.queue("work").await;
    for queue in ["delay", "stopped"] {
        world.queue_with(queue, json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work"})).await;
    }
    world.apply("queues: {delay: {}, stopped: {}}").await;
    world.publish_with("", "delay", BasicProperties::default().with_expiration("600000".into()), "later").await;
    world.hopgate("cutover delay 100% --yes").await.expect(3, "wait queue");

    let consumer = world.old_consumer("stopped", Duration::ZERO).await;
    world.publish("", "stopped", "handled").await;
    let acks = async || world.api(Method::GET, "queues/VHOST/stopped", Json::Null).await["message_stats"]["ack"] == 1;
    eventually("the broker has counted", acks).await;
    consumer.stop().await;
    world.cutover("stopped 100%").await;
}

#[tokio::test]
async fn a_dead_letter_exchange_counts_only_if_the_dead_letters_match_a_binding() {
    let world = World::new().await;
    world.exchange("graveyard", "direct").await;
    world.queue("dead").await;
    world.bind("dead", "graveyard", "other").await;
    world
        .queue_with(
            "q",
            json!({"x-queue-type": "quorum", "x-delivery-limit": 3, "x-dead-letter-exchange": "graveyard"}),
        )
        .await;
    world.mapping("queues: {q: {stage: 100%}}");
    world.hopgate("apply --yes").await.expect(3, "gets all of its dead letters");
    world.bind("dead", "graveyard", "q").await;
    world.hopgate("apply --yes").await.ok();
}

#[tokio::test]
async fn an_outage_of_any_length_costs_a_bounded_number_of_deliveries() {
    let stack = OwnStack::start(50, 1).await;
    stack.shorten_consumer_timeout().await;
    for outage in [Fault::Down, Fault::Refuse("-q", 403, "AccessDenied", "no")] {
        let world = World::on(stack.port).await;
        world.proxy.absorb(0);
        world.queue("dead").await;
        let limited = json!({"x-queue-type": "quorum", "x-delivery-limit": 2, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"});
        world.queue_with("q", limited).await;
        let mapping = "queues: {q: {stage: 100%, order_by: queue}}\ngateway: {breaker: {open_for: 500ms}}";
        let _replicas = [world.run(mapping).await, world.gateway().await];
        world.proxy.inject(outage);
        world.fill("", 20, |number| ("q".into(), with_id(&number.to_string()), number.to_string().into())).await;
        // Time for six timeouts, where three would dead-letter the messages.
        sleep(seconds(20.0)).await;
        world.proxy.inject(Fault::None);
        eventually("all are sent or dead", async || world.proxy.accepted("q").len() + world.ready("dead").await >= 20)
            .await;
        // The message that one replica kept trying repeats if the other then takes over.
        let mut accepted = world.proxy.accepted("q");
        assert!(accepted.len() <= 21, "{accepted:?}");
        accepted.dedup();
        assert_eq!(accepted, Vec::from_iter((0..20).map(|number| number.to_string())));
    }
}

#[tokio::test]
async fn priorities_block_the_handover_of_an_ordered_queue_and_are_reported_after_it() {
    let world = World::new().await;
    let gateway = world
        .run(&world.simple("classic", "100%").await.replace("type: topic", "type: topic, order_by: routing_key"))
        .await;
    let publish = async || {
        for priority in [0, 9, 0, 9] {
            world.publish_with("x", "a", BasicProperties::default().with_priority(priority), "m").await;
        }
        world.receive("q.fifo", 4).await;
    };
    publish().await;
    gateway.await_log("with a priority").await;
    world.hopgate("cutover q sqs --yes").await.expect(3, "with a priority");
    world.cutover("q sqs --forget-unexplained").await;
    assert_eq!(world.status().await["warnings"], json!([]));
    publish().await;
    eventually("it is reported", async || world.status().await["warnings"].to_string().contains("with a priority"))
        .await;
}

#[tokio::test]
async fn a_replay_waits_for_the_lock() {
    let world = World::new().await;
    let _gateway = world.run(&world.simple("classic", "sqs").await).await;
    world.publish_with("x", "z", with_headers(json!({"BCC": ["a"]})), "blind").await;
    world.await_ready("hopgate.parked", 1).await;
    let (lock, log) = (world.hold_lock().await, std::fs::File::create(world.path("replay.log")).unwrap());
    let mut replay =
        world.command("parked replay --to q --yes").stdout(std::process::Stdio::null()).stderr(log).spawn().unwrap();
    eventually("it waits or ends", async || {
        world.read("replay.log").contains("Waiting for the lock") || replay.try_wait().unwrap().is_some()
    })
    .await;
    assert_eq!(world.sqs_depth("q").await, 0);
    lock.close(200, "done".into()).await.unwrap();
    assert_eq!((replay.wait().await.unwrap().code(), world.sqs_depth("q").await), (Some(0), 1));
}

#[tokio::test]
async fn headers_named_like_snss_operators_get_filters_that_work() {
    let world = World::new().await;
    let queue = |name| {
        format!(
            "  {name}: {{stage: sqs, bindings: [{{exchange: x, headers: {{{name}: {}}}}}]}}\n",
            if name == "exists" { "null" } else { "v" }
        )
    };
    world.exchange("x", "headers").await;
    world.mapping(&format!(
        "exchanges: {{x: {{type: headers}}}}\nqueues:\n{}",
        ["prefix", "suffix", "numeric", "exists", "cidr"].map(queue).concat()
    ));
    // The proxy judges each filter, and the rehearsal sends through it on both paths.
    world.hopgate("verify").await.expect(0, "SQS got exactly what RabbitMQ routed");
    assert_eq!(world.hopgate("check --json").await.ok().json()["notes"], json!([]));
}

#[tokio::test]
async fn dead_letters_still_count_as_kept_after_the_handover_has_unbound_the_queue() {
    let world = World::new().await;
    world.exchange("x", "direct").await;
    world.exchange("graveyard", "direct").await;
    world.queue("dead").await;
    world.bind("dead", "graveyard", "a").await;
    world
        .queue_with(
            "q",
            json!({"x-queue-type": "quorum", "x-delivery-limit": 5, "x-dead-letter-exchange": "graveyard"}),
        )
        .await;
    world.bind("q", "x", "a").await;
    let _gateway = world
        .run("exchanges: {x: {type: direct}}\nqueues:\n  q: {stage: 100%, bindings: [{exchange: x, key: a}]}")
        .await;
    world.cutover("q sqs").await;
    sleep(seconds(3.0)).await;
    world.publish("", "q", "late").await;
    assert_eq!(world.bodies("q", 1).await, ["late"]);
}
