//! The gateway stands in for the old consumers, and keeps the broker as it was applied.

use std::time::Instant;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn what_a_new_binding_brings_to_the_old_queue_is_forwarded_and_reported() {
    let world = World::new().await;
    world.exchange("a", "fanout").await;
    let mapping = world.simple("classic", "100%").await;
    let feed = json!({"routing_key": "", "arguments": {}});
    world.api(Method::POST, "bindings/VHOST/e/a/e/x", feed).await;
    let gateway = world
        .run(&mapping.replace("x: {type: topic}", "a: {type: fanout}\n  x: {type: topic, bindings: [{exchange: a}]}"))
        .await;
    world.cutover("q sqs").await;
    world.api(Method::DELETE, "bindings/VHOST/e/a/e/x/~", Json::Null).await;
    world.bind("q", "a", "").await;
    world.fill_numbers("a", 10).await;
    world.receive("q", 10).await;
    gateway.await_log("q: the broker has bindings that the mapping lacks").await;
    gateway.await_log("x: the mapping has bindings that the broker lacks").await;
    world.hopgate("status").await.expect(0, "the broker has bindings that the mapping lacks");
    assert_eq!((world.bindings_of("q").await, world.bindings_of("x").await), (vec!["a ".into()], vec![]));
}

#[tokio::test]
async fn bindings_come_back_with_their_exchange_and_until_then_it_is_not_ready() {
    for stage in ["100%", "sqs"] {
        let world = World::new().await;
        let gateway = world.run(&world.simple("classic", "100%").await).await;
        world.cutover(&format!("q {stage}")).await;
        let (bound, lock) = (if stage == "sqs" { world.live_tap().await } else { "q".into() }, world.hold_lock().await);
        world.api(Method::DELETE, "exchanges/VHOST/x", Json::Null).await;
        world.exchange("x", "topic").await;
        gateway.await_ready(false).await;
        assert_eq!(world.bindings_of(&bound).await, [""; 0], "nothing is changed without the lock");
        let freed = Instant::now();
        lock.close(200, "done".into()).await.unwrap();
        gateway.await_ready(true).await;
        println!("at {stage}, ready again after {:?}", freed.elapsed());
        world.publish("x", "a", "arrives").await;
        assert_eq!(world.bodies("q", 1).await, ["arrives"]);
    }
}

#[tokio::test]
async fn only_what_the_broker_forgets_by_itself_is_declared_again() {
    let world = World::new().await;
    let (channel, arguments) = (world.channel().await, json!({"x-expires": 600_000, "x-max-priority": 3}));
    channel
        .exchange_declare(
            "x".into(),
            lapin::ExchangeKind::Topic,
            ExchangeDeclareOptions::default(),
            table(&json!({"x-note": "kept"})),
        )
        .await
        .unwrap();
    channel
        .queue_declare("q".into(), QueueDeclareOptions { durable: true, ..Default::default() }, table(&arguments))
        .await
        .unwrap();
    world.exchange("lasting", "fanout").await;
    world.bind("q", "x", "a").await;
    world.bind("q", "lasting", "").await;
    let exchanges = "exchanges: {x: {type: topic}, lasting: {type: fanout}}";
    let gateway = world
        .run(&format!(
            "{exchanges}\nqueues: {{q: {{stage: 100%, bindings: [{{exchange: x, key: a}}, {{exchange: lasting}}]}}}}"
        ))
        .await;
    let declared = async || {
        let paths = ["exchanges/VHOST/x", "queues/VHOST/q"]
            .map(|path| format!("{path}?columns=type,durable,auto_delete,arguments"));
        [world.api(Method::GET, &paths[0], Json::Null).await, world.api(Method::GET, &paths[1], Json::Null).await]
    };
    let before = declared().await;
    for path in ["exchanges/VHOST/x", "exchanges/VHOST/lasting", "queues/VHOST/q"] {
        world.api(Method::DELETE, path, Json::Null).await;
    }
    eventually("the queue is bound again", async || world.bindings_of("q").await == ["x a"]).await;
    assert_eq!((declared().await, world.names("exchanges", "lasting").await.len()), (before, 0));
    world.publish("x", "a", "arrives").await;
    assert_eq!(world.bodies("q", 1).await, ["arrives"]);
    eventually("it says what is missing", async || {
        gateway.get("readyz").await.1.contains("\"lasting\" does not exist")
    })
    .await;
}

#[tokio::test]
async fn a_binding_declared_again_is_removed_and_nothing_is_lost() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let gateway = world.run(&world.simple("quorum", "100%").await).await;
    let mut load = world.load(Pace(300.0));
    world.cutover("q sqs").await;
    let before = load.confirmed();
    world.bind("q", "x", "a.#").await;
    eventually("the binding is gone", async || world.bindings_of("q").await.is_empty()).await;
    load.advance(30).await;
    let meanwhile = load.confirmed() - before;
    load.advance(600).await;
    let tally = load.settle(|| world.proxy.accepted("q")).await;
    assert!(tally.lost == 0 && tally.repeated <= meanwhile, "{tally:?} of {meanwhile}");
    gateway.await_log("declared again after its handover").await;
}

#[tokio::test]
async fn without_the_permission_it_forwards_and_says_what_it_needs() {
    let mut world = World::new().await;
    let first = world.run(&world.simple("classic", "100%").await).await;
    world.cutover("q sqs").await;
    first.stop().await;
    let (user, own) = (world.id.clone(), "^hopgate[.-].*");
    world.api(Method::PUT, &format!("users/{user}"), json!({"password": "p", "tags": "management"})).await;
    let permissions = json!({"configure": own, "write": own, "read": format!("{own}|^q$")});
    world.api(Method::PUT, &format!("permissions/VHOST/{user}"), permissions).await;
    world.env.push(("RABBITMQ_URL", world.url(world.port).replace("guest:guest", &format!("{user}:p"))));
    let gateway = world.start("").await;
    world.bind("q", "x", "a.#").await;
    gateway.await_log("write on the mapped queues").await;
    world.publish("x", "a", "twice").await;
    assert_eq!(world.bodies("q", 2).await, ["twice", "twice"]);
    gateway.await_metric("drift_bindings", 1).await;
    gateway.await_ready(true).await;
    world.api(Method::DELETE, &format!("users/{user}"), Json::Null).await;
}

/// Leaves a quorum queue as a crash just after its declaration can: listed, and with no process.
async fn spoil(world: &World, queue: &str) {
    let call = format!("ra:force_delete_server(quorum_queues, {{'{}_{queue}', node()}}).", world.id);
    Ran::of(world.program(project("localstack/stack.py")).args(["ctl", "eval", &call])).await.ok();
}

#[tokio::test]
async fn a_tap_is_proven_before_traffic_depends_on_it() {
    let world = World::new().await;
    let _gateway = world.run(&world.simple("classic", "100%").await).await;
    world.interrupt_cutover("q sqs", 1).await;
    spoil(&world, &world.live_tap().await).await;
    world.cutover("q sqs").await;
    tokio::time::timeout(PATIENCE, world.fill_numbers("x", 100)).await.expect("the tap confirms nothing");
    world.receive("q", 100).await;
}

#[tokio::test]
async fn a_dead_tap_is_reported_and_replaced() {
    let world = World::new().await;
    world.queue("work").await;
    let gateway = world.run(&(world.simple("classic", "sqs").await + "  work: {stage: 100%}")).await;
    spoil(&world, &world.live_tap().await).await;
    eventually("it is not ready", async || gateway.get("readyz").await.1.contains("does not answer")).await;
    world.publish("", "work", "unaffected").await;
    eventually("the other queue flows", async || world.sqs_depth("work").await > 0).await;
    world.hopgate("status").await.expect(0, "does not answer");
    world.hopgate("plan").await.expect(3, "this tap does not answer");
    world.hopgate("apply --yes").await.ok();
    gateway.await_ready(true).await;
    world.publish("x", "a", "arrives").await;
    assert_eq!(world.bodies("q", 1).await, ["arrives"]);
    world.hopgate("plan").await.ok();
    // Leaving a dead queue makes the broker end the whole connection, which repeats what is in flight then.
    assert!(world.sqs_depth("work").await <= 2);
}

#[tokio::test]
async fn a_forgotten_chain_of_exchanges_comes_back_and_so_does_an_old_queue() {
    let world = World::new().await;
    let channel = world.channel().await;
    world.exchange("top", "fanout").await;
    for (name, feeder) in [("middle", "top"), ("x", "middle")] {
        let (kind, none) = (lapin::ExchangeKind::Fanout, || table(&json!({})));
        channel.exchange_declare(name.into(), kind, Default::default(), none()).await.unwrap();
        channel.exchange_bind(name.into(), feeder.into(), "".into(), Default::default(), none()).await.unwrap();
    }
    world.queue_with("q", json!({"x-expires": 600_000})).await;
    world.bind("q", "x", "").await;
    let fed_by = |feeder| format!("{{type: fanout, bindings: [{{exchange: {feeder}}}]}}");
    let exchanges = format!("exchanges: {{top: {{type: fanout}}, middle: {}, x: {}}}", fed_by("top"), fed_by("middle"));
    let gateway = world.run(&(exchanges + "\nqueues:\n  q: {stage: 100%, bindings: [{exchange: x}]}")).await;
    world.cutover("q sqs").await;

    let lock = world.hold_lock().await;
    for path in ["exchanges/VHOST/x", "exchanges/VHOST/middle", "queues/VHOST/q"] {
        world.api(Method::DELETE, path, Json::Null).await;
    }
    eventually("it is not ready", async || gateway.get("readyz").await.1.contains("restore the queue")).await;
    lock.close(200, "done".into()).await.unwrap();
    gateway.await_ready(true).await;
    world.publish("top", "", "through the chain").await;
    world.publish("", "q", "by name").await;
    assert_eq!(world.bodies("q", 2).await, ["by name", "through the chain"]);
}

#[tokio::test]
async fn a_forgotten_queue_is_not_handed_over_as_if_it_existed_only_on_sqs() {
    let world = World::new().await;
    world.queue_with("q", json!({"x-expires": 600_000})).await;
    world.apply("queues:\n  q: {stage: 100%}").await;
    world.api(Method::DELETE, "queues/VHOST/q", Json::Null).await;
    world.hopgate("cutover q sqs --yes").await.expect(3, "has forgotten this queue");
}
