//! Running alongside is harmless.

use lapin::Confirmation;

use crate::support::*;

/// What producers and old consumers see of 60 routable and 2 unroutable messages.
async fn observe(world: &World) -> (Vec<(bool, bool)>, [Vec<String>; 3]) {
    let mut confirms = Vec::new();
    for (exchange, key) in [("x", "a"); 60].into_iter().chain([("x", "z"), ("strict", "z")]) {
        let confirm = world.publish(exchange, key, key).await;
        confirms.push((confirm.is_ack(), matches!(confirm, Confirmation::Ack(Some(_)))));
    }
    (confirms, [world.drain_bodies("q").await, world.drain_bodies("unrouted").await, world.drain_bodies("dead").await])
}

#[tokio::test]
async fn a_full_mirror_tap_changes_nothing_under_catch_all_policies() {
    let world = World::new().await;
    for (exchange, queue) in [("rest", "unrouted"), ("graveyard", "dead")] {
        world.exchange(exchange, "fanout").await;
        world.queue(queue).await;
        world.bind(queue, exchange, "").await;
    }
    let mapping =
        world.simple("classic", "mirror").await.replace("{type: topic}", "{type: topic}\n  strict: {type: direct}");
    world.exchange_with("strict", "direct", json!({"alternate-exchange": "strict"})).await;
    world.bind("q", "strict", "k").await;
    world
        .policy(
            "all",
            ".*",
            json!({"dead-letter-exchange": "graveyard", "overflow": "reject-publish", "alternate-exchange": "rest"}),
        )
        .await;
    let before = observe(&world).await;
    assert_eq!((before.0[61], before.1.each_ref().map(Vec::len)), ((true, true), [60, 1, 0]));

    world
        .apply(
            &(mapping.replace("'a.#'}", "'a.#'}, {exchange: strict, key: k}")
                + "gateway: {mirror: {max_messages: 10}}"),
        )
        .await;
    assert_eq!(observe(&world).await, before);
    let tap = &world.names("queues", "hopgate.mirror.x").await[0];
    assert_eq!(world.ready(tap).await, 10, "with hopgate stopped, the tap stays within its bound");

    let figures = format!("queues/VHOST/{tap}");
    eventually("the broker has counted", async || {
        let tap = world.api(reqwest::Method::GET, &figures, Json::Null).await;
        tap["message_stats"]["publish"] == 60 && tap["messages"] == 10
    })
    .await;
    world.proxy.inject(Fault::Down);
    let gateway = world.start("").await;
    gateway.await_metric("shed_messages_total", 50).await;
    world.proxy.inject(Fault::None);
    world.receive("q-mirror", 10).await;
    assert_eq!(world.sqs_depth("q").await, 0);
}

#[tokio::test]
async fn a_copy_that_cannot_be_sent_is_counted_and_never_parked() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "mirror").await).await;
    world.publish("x", "a", "x".repeat(300_000)).await;
    world.publish("x", "a", "small").await;
    assert_eq!(world.bodies("q-mirror", 1).await, ["small"]);
    gateway.await_metric("unsendable_messages_total", 1).await;
    assert_eq!((world.ready("q").await, world.ready("hopgate.parked").await), (2, 0));
}

#[tokio::test]
async fn batches_fill_on_a_mirror_and_with_a_queues_own_linger() {
    let batches = async |stage: &str, setting: &str| {
        let world = World::new().await;
        world.proxy.absorb(1);
        let _gateway = world.run(&(world.simple("classic", stage).await + setting)).await;
        for number in 0..50 {
            world.publish("x", "a", number.to_string()).await;
            sleep(seconds(0.02)).await;
        }
        let sizes =
            || Vec::from_iter(world.proxy.state().calls.iter().map(|call| call.bodies.len()).filter(|size| *size > 0));
        eventually("all are sent", async || sizes().iter().sum::<usize>() == 50).await;
        sizes().len()
    };
    let (mirror, chosen) = tokio::join!(batches("mirror", ""), batches("100%", "    linger: 2s"));
    assert!(mirror <= 15 && chosen <= 15, "{mirror} and {chosen} calls");
}
