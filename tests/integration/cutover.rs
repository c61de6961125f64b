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

/// The steps that the switch under way has recorded.
async fn steps_done(world: &World) -> Option<u64> {
    let parts = world.api(Method::GET, "exchanges/VHOST/hopgate.state/bindings/source", Json::Null).await;
    let states = parts
        .as_array()?
        .iter()
        .flat_map(|part| serde_json::from_str::<Json>(part["arguments"]["x-hopgate-data"].as_str()?).ok());
    states.filter_map(|state| state["switches"][0]["done"].as_u64()).max()
}

#[tokio::test]
async fn a_handover_killed_after_each_step_is_finished_by_running_it_again() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let _gateway = world.run(&world.simple("quorum", "100%").await).await;
    let mut load = world.load(Pace(400.0));
    for stage in ["sqs", "100%"] {
        for step in 1..=6 {
            let mut cutover = world
                .command(&format!("cutover q {stage} --yes --json"))
                .stdout(std::process::Stdio::null())
                .spawn()
                .unwrap();
            eventually("the step is done", async || {
                steps_done(&world).await >= Some(step) || cutover.try_wait().unwrap().is_some()
            })
            .await;
            cutover.kill().await.unwrap();
            let confirmed = load.confirmed();
            eventually("traffic still flows", async || world.proxy.accepted("q").len() > confirmed + 100).await;
        }
        let ((), second) = tokio::join!(world.cutover(if stage == "sqs" { "q sqs" } else { "q 100%" }), async {
            eventually("the first has the lock", async || !world.names("queues", "hopgate.lock").await.is_empty())
                .await;
            world.hopgate("cutover q mirror --yes").await
        });
        second.expect(3, "another hopgate command");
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
async fn a_binding_declared_again_causes_no_loss_and_no_repeat() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let gateway = world.run(&world.simple("quorum", "100%").await).await;
    let mut load = world.load(Pace(300.0));
    world.cutover("q sqs").await;
    world.bind("q", "x", "a.#").await;
    world.publish("", "q", "1000000").await;
    gateway.await_metric("drift_bindings", 1).await;
    let status = world.status().await;
    assert!(status["drift_bindings"] == 1 && status["drift_messages"].as_u64() > Some(0), "{status}");
    world.hopgate("plan").await.expect(3, "declared again");
    world.cutover("q 100%").await;
    load.advance(300).await;
    assert_eq!(load.settle(|| world.proxy.accepted("q")).await, Tally::default());
    assert!(world.proxy.accepted("q").contains(&"1000000".into()), "what is sent to the queue by name is no drift");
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
        .expect(0, "only grows")
        .expect(0, "reply_to")
        .expect(0, "may go native")
        .expect(0, "hopgate cutover q sqs");
    world.cutover("q sqs").await;
    world.hopgate("finish --yes").await.expect(3, "publish to RabbitMQ").expect(3, "q-mirror-dlq");

    world.edit("type: topic", "type: topic, producers: native");
    world.hopgate("apply --yes").await.ok();
    world.hopgate("rollback q --yes").await.expect(3, "are native");
    world.hopgate("finish --yes").await.expect(3, "still running");
    gateway.stop().await;
    world.hopgate("finish --yes").await.ok();
    assert_eq!(
        (world.names("queues", "").await, world.names("exchanges", "hopgate").await.len()),
        (vec!["q".into()], 0)
    );
    assert_eq!((world.sqs_depth("q").await, world.subscriptions("x").await.len()), (1, 1));
    world.publish("x", "a", "from a producer that was overlooked").await;
    assert_eq!(world.ready("q").await, 1);
}

#[tokio::test]
async fn what_reaches_only_the_old_queue_is_never_taken_for_drift() {
    let world = World::new().await;
    let _gateway = world.run(&world.simple("classic", "100%").await).await;
    world.cutover("q sqs").await;
    // The exchange comes back without the tap's binding, and an application binds the old queue.
    world.api(Method::DELETE, "exchanges/VHOST/x", Json::Null).await;
    world.simple("classic", "100%").await;
    world.publish("x", "a", "only here").await;
    assert_eq!(world.bodies("q", 1).await, ["only here"]);
    world.hopgate("status").await.expect(0, "lost its bindings");
    world.hopgate("apply --yes").await.ok();
    world.publish("x", "a", "tapped again").await;
    assert_eq!(world.bodies("q", 1).await, ["tapped again"]);
    world.hopgate("plan").await.ok();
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
