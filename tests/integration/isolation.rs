//! Trouble stays local: one message, queue or route never holds up another.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering::Relaxed},
};

use axum::{
    http::{HeaderMap, StatusCode, Uri},
    response::IntoResponse,
};
use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn an_entry_that_always_fails_holds_nobody_up_and_is_parked_in_the_end() {
    let suffer = async |stage| {
        let world = World::new().await;
        world.proxy.absorb(0);
        let gateway = world.run(&world.simple("classic", stage).await).await;
        world.proxy.inject(Fault::FailEntry("poison", usize::MAX));
        world.publish("x", "a", "poison").await;
        let tries = || world.proxy.state().calls.iter().filter(|call| call.bodies == ["poison"]).count();
        eventually("it has failed again and again", async || tries() >= 8).await;
        assert_eq!((gateway.get("readyz").await.0, world.ready("hopgate.parked").await), (503, 0));
        let mut load = world.load(Pace(10.0));
        world.await_ready("hopgate.parked", 1).await;
        assert_eq!(load.settle(|| world.proxy.accepted("q")).await, Tally::default());
        gateway.await_ready(true).await;
    };
    tokio::join!(suffer("100%"), suffer("sqs"));
}

#[tokio::test]
async fn an_alarm_holds_up_only_what_must_be_parked() {
    let stack = OwnStack::start(30, 1).await;
    let (world, mut mapping) =
        (World::on(stack.port).await, String::from("gateway: {max_buffered: 16 MiB}\nqueues:\n"));
    world.proxy.absorb(0);
    for queue in ["big0", "big1", "big2", "small"] {
        world.queue(queue).await;
        mapping += &format!("  {queue}: {{stage: 100%}}\n");
    }
    world.apply(&mapping).await;
    world.edit("aws:", "  timeout: 2s\naws:");
    world.fill("", 60, |number| (format!("big{}", number % 3), Default::default(), vec![b'a'; 1_200_000])).await;
    world.fill("", 5000, |number| ("small".into(), Default::default(), number.to_string().into())).await;
    stack.run(&["ctl", "set_disk_free_limit", "1000000GB"]).await;
    let gateway = world.start("").await;
    eventually("the small ones drain", async || world.proxy.accepted("small").len() >= 5000).await;
    eventually("it is not ready", async || gateway.get("readyz").await.1.contains("alarm")).await;
    // Longer than a publish is waited for without an alarm.
    sleep(seconds(8.0)).await;
    let status = world.hopgate("status").await.expect(0, "1 gateway").expect(0, "alarm");
    assert!(!status.stdout.contains("no gateway is reporting"));
    assert_eq!(
        gateway
            .log()
            .lines()
            .filter(|line| line.contains("WARN"))
            .map(|line| line.contains("alarm"))
            .collect::<Vec<_>>(),
        [true]
    );

    stack.run(&["ctl", "set_disk_free_limit", "50MB"]).await;
    gateway.await_metric("parked_messages_total", 60).await;
    gateway.await_ready(true).await;
    assert_eq!((world.ready("hopgate.parked").await, world.proxy.accepted("small").len()), (60, 5000));
}

#[tokio::test]
async fn a_management_address_that_shows_nothing_leaves_the_routes_running() {
    let (mut world, answer) = (World::new().await, Arc::new(AtomicU16::new(0)));
    let (listener, port, chosen) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), world.port + 1, answer.clone());
    world.apply(&world.simple("classic", "100%").await).await;
    world.env.push(("RABBITMQ_MANAGEMENT_URL", format!("http://{}", listener.local_addr().unwrap())));
    let handle = move |uri: Uri, headers: HeaderMap| async move {
        if let Ok(status) = StatusCode::from_u16(chosen.load(Relaxed)) {
            return (status, "[]").into_response();
        }
        let reply = http().get(format!("http://127.0.0.1:{port}{uri}")).headers(headers).send().await.unwrap();
        (reply.status(), reply.bytes().await.unwrap()).into_response()
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
    let gateway = world.start("").await;
    gateway.await_ready(true).await;
    for status in [404, 200] {
        answer.store(status, Relaxed);
        sleep(seconds(3.0)).await;
        world.publish("x", "a", "flows").await;
        assert_eq!(world.bodies("q", 1).await, ["flows"]);
    }
    eventually("it is not ready on an old reading", async || gateway.get("readyz").await.1.contains("was last read"))
        .await;
    answer.store(0, Relaxed);
    gateway.await_ready(true).await;
}

#[tokio::test]
async fn an_idle_route_recovers_by_itself() {
    let world = World::new().await;
    let mapping = world.simple("classic", "100%").await;
    let old = world.old_consumer("q", std::time::Duration::ZERO).await;
    let gateway = world.run(&(mapping + "gateway: {breaker: {open_for: 1s}}")).await;
    world.proxy.inject(Fault::Down);
    world.fill_numbers("x", 3).await;
    eventually("the old consumer has them", async || old.handled().len() == 3).await;
    gateway.await_ready(false).await;
    world.proxy.inject(Fault::None);
    gateway.await_ready(true).await;
}

#[tokio::test]
async fn a_deleted_queue_blocks_no_other() {
    let world = World::new().await;
    world.queue("work").await;
    world.queue("bound").await;
    let mapping = world.simple("classic", "mirror").await
        + "  work: {stage: 100%}\n  bound: {stage: 100%, bindings: [{exchange: x, key: b}]}";
    world.bind("bound", "x", "b").await;
    let gateway = world.run(&mapping).await;
    for queue in ["work", "bound"] {
        world.api(Method::DELETE, &format!("queues/VHOST/{queue}"), Json::Null).await;
    }
    world.cutover("q 100%").await;
    world.hopgate("rollback q --yes").await.ok();
    world.hopgate("apply --yes").await.ok();
    let status = world.hopgate("status --json").await.ok().json();
    assert_eq!(
        [&status["queues"][0]["next"], &status["queues"][2]["next"]],
        ["missing from the broker: start the application that declares it", "done"]
    );
    gateway.await_ready(true).await;
}

#[tokio::test]
async fn sixteen_channels_are_enough_for_fifty_queues() {
    let (mut world, mut mapping) = (World::new().await, String::from("exchanges: {x: {type: fanout}}\nqueues:\n"));
    world.proxy.absorb(0);
    world.exchange("x", "fanout").await;
    let queues = Vec::from_iter((0..50).map(|number| format!("q{number}")));
    for queue in &queues {
        world.queue(queue).await;
        world.bind(queue, "x", "").await;
        mapping += &format!("  {queue}: {{stage: 100%, bindings: [{{exchange: x}}]}}\n");
    }
    world.env.push(("RABBITMQ_URL", world.url(world.port) + "?channel_max=16"));
    world.apply(&mapping).await;
    let _gateway = world.gateway().await;
    world.publish("x", "", "taken").await;
    world.cutover(&format!("{} sqs", queues.join(" "))).await;
    world.publish("x", "", "tapped").await;
    eventually("each has both", async || queues.iter().all(|queue| world.proxy.accepted(queue) == ["taken", "tapped"]))
        .await;
}

#[tokio::test]
async fn a_full_buffer_stops_neither_heartbeats_nor_replies() {
    let mut world = World::new().await;
    world.proxy.absorb(0);
    world.queue("full").await;
    world.queue("late").await;
    let ordered = "full: {stage: 100%, order_by: routing_key}";
    world
        .apply(&format!("  attempt_timeout: 5m\ngateway: {{max_buffered: 1 MiB}}\nqueues: {{{ordered}, late: {{}}}}"))
        .await;
    world.fill("", 400, |_| ("full".into(), Default::default(), vec![b'a'; 100_000])).await;
    world.env.push(("RABBITMQ_URL", world.url(world.port) + "?heartbeat=2"));
    world.proxy.inject(Fault::Stall);
    let gateway = world.start("").await;
    eventually("a send hangs", async || world.proxy.state().calls.iter().any(|call| !call.bodies.is_empty())).await;
    world.proxy.inject(Fault::None);
    sleep(seconds(8.0)).await;
    world.cutover("late 100%").await;
    world.publish("", "late", "flows").await;
    eventually("the new route reads", async || world.proxy.accepted("late") == ["flows"]).await;
    assert!(!gateway.log().contains("WARN"), "{}", gateway.log());
}
