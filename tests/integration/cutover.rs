//! Stages, forwards and backwards, under live traffic.

use std::time::Duration;

use reqwest::Method;

use crate::support::*;

/// Walks `q` through every stage and back, and returns what the old side handled.
async fn walk(world: &World, load: &Load, step: usize) -> (Vec<String>, OldConsumer) {
    let old = world.old_consumer("q", Duration::ZERO).await;
    for stage in ["mirror", "25%", "100%"] {
        world.cutover(&format!("q {stage}")).await;
        load.advance(step * if stage == "25%" { 5 } else { 1 }).await;
    }
    world.hopgate("cutover q sqs --yes").await.expect(3, "old consumers are still attached");
    let handled = old.stop().await;
    for stage in ["sqs", "100%"] {
        world.cutover(&format!("q {stage}")).await;
        assert!(world.read("hopgate.yaml").contains(&format!("stage: {stage} # moving")));
        load.advance(step).await;
    }
    (handled, world.old_consumer("q", Duration::ZERO).await)
}

async fn every_message_is_handled_once(kind: &str) {
    let world = World::new().await;
    world.proxy.absorb(10);
    let _replicas = [world.run(&world.simple(kind, "rabbitmq").await).await, world.gateway().await];
    let (started, mut load) = (std::time::Instant::now(), world.load(Pace(2100.0)));
    let (handled, old) = walk(&world, &load, 4000).await;
    world.cutover("q rabbitmq").await;
    load.advance(4000).await;
    let rate = load.confirmed() as f64 / started.elapsed().as_secs_f64();
    assert_eq!(
        load.settle(|| [handled.clone(), old.handled(), world.proxy.accepted("q")].concat()).await,
        Tally::default()
    );
    assert_eq!(load.tally(&world.proxy.accepted("q-mirror")).repeated, 0);
    assert!(
        [handled.len(), old.handled().len(), world.proxy.accepted("q").len(), world.proxy.accepted("q-mirror").len()]
            .iter()
            .all(|count| *count > 500)
    );
    println!("{kind}: {} messages at {rate:.0} a second, each handled once", load.confirmed());
    world.hopgate("plan").await.expect(0, "No changes");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_walk_handles_every_message_once_on_a_classic_queue() {
    every_message_is_handled_once("classic").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_walk_handles_every_message_once_on_a_quorum_queue() {
    every_message_is_handled_once("quorum").await;
}

#[tokio::test]
async fn the_walk_on_localstack_ends_in_a_rollback() {
    let world = World::new().await;
    let _replicas = [world.run(&world.simple("quorum", "rabbitmq").await).await, world.gateway().await];
    let mut load = world.load(Pace(25.0));
    let (handled, old) = walk(&world, &load, 40).await;
    let returned = world.hopgate("rollback q --yes --json").await.ok().json();
    assert!(returned["returned"].as_u64() > Some(100));
    assert_eq!(load.settle(|| [handled.clone(), old.handled()].concat()).await, Tally::default());
    assert_eq!(world.sqs_depth("q").await, 0);
}

#[tokio::test]
async fn queues_on_all_four_exchange_types_move_together_while_others_have_moved() {
    let world = World::new().await;
    world.proxy.absorb(5);
    for kind in ["topic", "direct", "fanout", "headers"] {
        world.exchange(kind, kind).await;
        for queue in ["q", "r"] {
            world.queue(queue).await;
            world
                .bind_with(
                    queue,
                    kind,
                    "a",
                    &if kind == "headers" { json!({"n": 1, "h": null, "x-note": "kept"}) } else { json!({}) },
                )
                .await;
        }
    }
    let bindings = async || {
        world.api(Method::GET, "queues/VHOST/q/bindings?columns=source,routing_key,arguments", Json::Null).await
    };
    let before = bindings().await;
    let queue = |stage| {
        format!(
            "{{stage: {stage}, bindings: [{{exchange: topic, key: a}}, {{exchange: direct, key: a}}, {{exchange: fanout}}, {{exchange: headers, headers: {{n: 1, h: null}}}}]}}"
        )
    };
    let exchanges =
        "exchanges: {topic: {type: topic}, direct: {type: direct}, fanout: {type: fanout}, headers: {type: headers}}";
    let _gateway = world
        .run(&format!("{exchanges}\nqueues: {{early: {}, q: {full}, r: {full}}}", queue("sqs"), full = queue("100%")))
        .await;
    let mut load = world.load_with(Pace(500.0), &[world.port], |number| {
        (["topic", "direct", "fanout", "headers"][number % 4], "a".into(), with_headers(json!({"n": 1, "h": "v"})))
    });
    world.cutover("q r sqs").await;
    assert_eq!(bindings().await.as_array().unwrap().len(), 1, "only the default exchange's is left");
    // Editing the mapping is the same as a cutover.
    world.edit("q: {stage: sqs", "q: {stage: 100%");
    world.hopgate("apply --yes").await.ok();
    for label in ["early", "q", "r"] {
        assert_eq!(load.settle(|| world.proxy.accepted(label)).await, Tally::default(), "{label}");
    }
    let sorted =
        |all: Json| all.as_array().unwrap().iter().map(Json::to_string).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(sorted(bindings().await), sorted(before));
}

#[tokio::test]
async fn a_handover_killed_after_each_step_is_finished_by_running_it_again() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let _gateway = world.run(&world.simple("quorum", "100%").await).await;
    let mut load = world.load(Pace(400.0));
    for stage in ["sqs", "100%"] {
        for step in 1..=6 {
            world.interrupt_cutover(&format!("q {stage}"), step).await;
            let confirmed = load.confirmed();
            eventually("traffic still flows", async || world.proxy.accepted("q").len() > confirmed + 100).await;
        }
        world.cutover(&format!("q {stage}")).await;
    }
    assert_eq!(load.settle(|| world.proxy.accepted("q")).await, Tally::default());
    assert_eq!(world.names("exchanges", "hopgate.").await.len(), 4);
}

#[tokio::test]
async fn a_stale_mapping_changes_no_stage() {
    let world = World::new().await;
    world.queue("work").await;
    world.apply(&(world.simple("classic", "rabbitmq").await + "  work: {}")).await;
    let stale = world.read("hopgate.yaml");
    world.cutover("q 100%").await;
    world.write("hopgate.yaml", stale + "  new: {stage: sqs}");
    let _gateway = world.gateway().await;
    world.cutover("work 100%").await;
    world.publish("x", "a", "still taken").await;
    assert_eq!(world.bodies("q", 1).await, ["still taken"]);
    assert_eq!(world.sqs_depth("new").await, 0);
    world.hopgate("status").await.expect(0, "the mapping differs from what is applied");
}

#[tokio::test]
async fn each_gate_refuses_with_its_reason() {
    let world = World::new().await;
    let mapping = world.simple("classic", "rabbitmq").await;
    world.queue_with("single", json!({"x-single-active-consumer": true})).await;
    world.queue_with("wait", json!({"x-message-ttl": 5000, "x-dead-letter-exchange": "x"})).await;
    world.queue("ordered").await;
    world.queue("guarded").await;
    let exclusive = lapin::options::BasicConsumeOptions { exclusive: true, ..Default::default() };
    let _consumer = world
        .channel()
        .await
        .basic_consume("guarded".into(), "old".into(), exclusive, Default::default())
        .await
        .unwrap();
    let old = world.old_consumer("single", Duration::ZERO).await;
    world.apply(&(mapping + "  single: {}\n  wait: {}\n  guarded: {}\n  log: {}\n  ordered: {order_by: queue}")).await;
    for (line, reason) in [
        ("q sqs", "reached from 100%"),
        ("single 5%", "cannot be shared"),
        ("single 100%", "moves whole"),
        ("guarded 5%", "exclusive consumer"),
        ("ordered 5%", "ordered queue"),
        ("wait 100%", "wait queue"),
    ] {
        world.hopgate(&format!("cutover --yes {line}")).await.expect(3, reason);
    }
    if !setting("RABBITMQ_VERSION").starts_with("3.8") {
        world.typed_queue("log", "stream").await;
        world.hopgate("cutover --yes log 100%").await.expect(3, "stream");
    }
    world.hopgate("cutover --yes qq 5%").await.expect(2, "no queue \"qq\"");
    old.stop().await;
    world.cutover("q single 100%").await;
    world.hopgate("cutover --yes q sqs").await.expect(3, "no gateway is running");

    let gateway = world.gateway().await;
    world.publish_with("x", "z", with_headers(json!({"BCC": ["a"]})), "blind").await;
    assert_eq!(world.bodies("q", 1).await, ["blind"]);
    gateway.await_log("blocks the handover").await;
    gateway.stop().await;
    let _gateway = world.gateway().await;
    world.hopgate("cutover --yes q sqs").await.expect(3, "BCC");
    world.cutover("q sqs --forget-unexplained").await;
}

#[tokio::test]
async fn a_command_waits_for_the_lock_and_names_its_holder() {
    let world = World::new().await;
    world.queue("work").await;
    let _gateway = world.run(&(world.simple("classic", "100%").await + "  work: {}")).await;
    let second = async {
        eventually("the first is switching", async || world.switch_steps_done().await.is_some()).await;
        tokio::join!(world.hopgate("cutover work 100% --yes"), world.hopgate("finish --yes --lock-timeout 0s"))
    };
    let ((), (patient, hasty)) = tokio::join!(world.cutover("q sqs"), second);
    patient.expect(0, "which `hopgate cutover q sqs` (process ");
    hasty.expect(3, "`hopgate cutover q sqs` (process ");
    for _ in 0..10 {
        world.hopgate("apply --yes").await.ok();
    }
}

#[tokio::test]
async fn a_switch_can_be_finished_after_its_queue_or_exchange_was_deleted() {
    for (deleted, stage) in [("queues/VHOST/q", "100%"), ("exchanges/VHOST/x", "100%"), ("queues/VHOST/q", "sqs")] {
        let world = World::new().await;
        let gateway = world.run(&world.simple("classic", "100%").await).await;
        if stage == "100%" {
            world.cutover("q sqs").await;
        }
        world.interrupt_cutover(&format!("q {stage}"), 2).await;
        world.api(Method::DELETE, deleted, Json::Null).await;
        world.cutover(&format!("q {stage}")).await;
        assert_eq!((world.switch_steps_done().await, world.names("exchanges", "hopgate.").await.len()), (None, 4));
        if stage == "100%" {
            world.simple("classic", "100%").await;
        }
        gateway.await_ready(true).await;
        world.publish("x", "a", "arrives").await;
        assert_eq!(world.bodies("q", 1).await, ["arrives"]);
    }
}

#[tokio::test]
async fn an_ordered_queue_does_not_turn_again_before_its_last_tap_has_drained() {
    let world = World::new().await;
    world.proxy.absorb(0);
    let mapping = world.simple("classic", "100%").await.replace("type: topic", "type: topic, order_by: queue");
    let _gateway = world.run(&(mapping + "gateway: {breaker: {open_for: 1s}}")).await;
    world.cutover("q sqs").await;
    world.proxy.inject(Fault::Refuse("-x", 500, "InternalError", "no"));
    world.publish("x", "a", "0").await;
    world.cutover("q 100%").await;
    world.publish("x", "a", "1").await;
    world.hopgate("cutover q sqs --yes").await.expect(3, "ordered messages from the last move");
    world.proxy.inject(Fault::None);
    eventually("both are sent", async || world.proxy.accepted("q").len() == 2).await;
    world.cutover("q sqs").await;
    world.publish("x", "a", "2").await;
    eventually("all are sent", async || world.proxy.accepted("q").len() == 3).await;
    assert_eq!(world.proxy.accepted("q"), ["0", "1", "2"]);
}

#[tokio::test]
async fn order_holds_through_the_handover_both_ways() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let mapping = world.simple("quorum", "100%").await.replace("type: topic", "type: topic, order_by: routing_key");
    let _replicas = [world.run(&mapping).await, world.gateway().await];
    let mut load = world.load_with(Pace(300.0), &[world.port], |number| {
        ("x", format!("a.{}", number % 10), BasicProperties::default())
    });
    for line in ["q sqs", "q 100%"] {
        world.cutover(line).await;
        load.advance(600).await;
    }
    assert_eq!(load.settle(|| world.proxy.accepted("q")).await, Tally::default());
    assert_eq!(Load::overtaken(&world.proxy.accepted("q"), 10), 0);
}

#[tokio::test]
async fn status_says_what_is_wrong_and_finish_what_is_still_needed() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "mirror").await).await;
    assert_eq!(world.status().await["next"], "hopgate cutover q 5%");
    world.hopgate("status").await.expect(0, "must stay, for the queue \"q\": it is at mirror");
    world.hopgate("finish --yes").await.expect(3, "it is at mirror");
    world.cutover("q 100%").await;
    world.publish_with("x", "a", BasicProperties::default().with_reply_to("answers".into()), "question").await;
    eventually("it arrives", async || world.sqs_depth("q").await == 1).await;
    world
        .hopgate("status")
        .await
        .expect(0, "wait for a reply")
        .expect(0, "may go native")
        .expect(0, "hopgate cutover q sqs");
    world.cutover("q sqs").await;
    world.hopgate("finish --yes").await.expect(3, "publish to RabbitMQ").expect(3, "q-mirror-dlq");

    world.edit("type: topic", "type: topic, producers: native");
    world.hopgate("apply --yes").await.ok();
    world.hopgate("rollback q --yes").await.expect(3, "are native");
    world.hopgate("finish --yes --quiet-period 0s").await.expect(3, "still running");
    gateway.stop().await;
    world.hopgate("finish --yes --quiet-period 0s").await.ok();
    assert_eq!(
        (world.names("queues", "").await, world.names("exchanges", "hopgate").await.len()),
        (vec!["q".into()], 0)
    );
    assert_eq!((world.sqs_depth("q").await, world.subscriptions("x").await.len()), (1, 1));
    world.publish("x", "a", "from a producer that was overlooked").await;
    assert_eq!(world.ready("q").await, 1);
}

#[tokio::test]
async fn a_refused_finish_leaves_no_gap() {
    let world = World::new().await;
    world.proxy.absorb(0);
    let mapping = world.simple("classic", "100%").await + "  new: {stage: sqs, bindings: [{exchange: x, key: '#'}]}";
    let gateway = world.run(&mapping).await;
    world.cutover("q sqs").await;
    world.edit("type: topic", "type: topic, producers: native");
    world.hopgate("apply --yes").await.ok();
    gateway.stop().await;
    // Someone who reads the parking queue makes `finish` refuse at the last moment.
    let reader = world.old_consumer("hopgate.parked", Duration::ZERO).await;
    let (mut finish, mut published) = (
        world.command("finish --yes --json --quiet-period 0s").stdout(std::process::Stdio::null()).spawn().unwrap(),
        0,
    );
    while finish.try_wait().unwrap().is_none() {
        if published > 0 || !world.bindings_of("q").await.is_empty() {
            world.publish("x", "a", published.to_string()).await;
            published += 1;
        }
    }
    assert_eq!((finish.wait().await.unwrap().code(), world.bindings_of("q").await.len()), (Some(3), 0));
    reader.stop().await;
    let _gateway = world.start("").await;
    let distinct = |queue| world.proxy.accepted(queue).into_iter().collect::<std::collections::HashSet<_>>().len();
    eventually("both queues have every message", async || distinct("q") == published && distinct("new") == published)
        .await;
}

#[tokio::test]
async fn an_ordered_queue_is_not_handed_over_while_producers_address_it_by_name() {
    let world = World::new().await;
    let mapping = world.simple("classic", "100%").await.replace("type: topic", "type: topic, order_by: queue");
    world.mapping(&mapping.replace("100%", "sqs"));
    world.hopgate("plan").await.expect(3, "reached from 100%");
    let gateway = world.run(&mapping).await;
    world.publish("", "q", "by name").await;
    gateway.await_log("blocks the handover").await;
    world.hopgate("cutover q sqs --yes").await.expect(3, "by name");
}
