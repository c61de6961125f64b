//! `verify`.

use crate::support::*;

const EXCHANGES: &str = "exchanges:
  front: {type: topic, alternate: rest}
  back: {type: topic, bindings: [{exchange: front, key: 'a.#'}]}
  rest: {type: fanout}
  docs: {type: headers}
  fifo: {type: direct, order_by: routing_key}
queues:
  q: {stage: 100%, bindings: [{exchange: front, key: '*.orange.*'}, {exchange: front, key: 'lazy.#'}]}
  down: {bindings: [{exchange: back, key: '*.b'}]}
  odd: {bindings: [{exchange: front, key: 'x.#.y'}]}
  twice: {bindings: [{exchange: front, key: a.b}, {exchange: back, key: a.c}]}
  unrouted: {bindings: [{exchange: rest}]}
  typed: {bindings: [{exchange: docs, match: any, headers: {n: 1, s: '1'}}]}
  ordered: {bindings: [{exchange: fifo, key: k}]}
  work: {}
";

/// Only `q` and its exchange are on the broker. Returns what `verify` must leave as it is.
async fn shop(world: &World) -> (Vec<String>, Vec<String>, usize) {
    world.exchange("rest", "fanout").await;
    world.exchange_with("front", "topic", json!({"alternate-exchange": "rest"})).await;
    world.queue("q").await;
    world.bind("q", "front", "*.orange.*").await;
    world.bind("q", "front", "lazy.#").await;
    world.apply(EXCHANGES).await;
    inventory(world).await
}

async fn inventory(world: &World) -> (Vec<String>, Vec<String>, usize) {
    let queues = world.sqs.list_queues().queue_name_prefix(&world.id).send().await.unwrap().queue_urls().len();
    let topics = world.sns.list_topics().into_paginator().items().send().try_collect().await.unwrap();
    let topics = topics.iter().filter(|topic| topic.topic_arn().unwrap().contains(&world.id)).count();
    (world.names("queues", "").await, world.names("exchanges", "").await, queues + topics)
}

#[tokio::test]
async fn a_right_mapping_passes_and_nothing_live_is_touched() {
    let world = World::new().await;
    world.exchange("catch", "fanout").await;
    world.queue("caught").await;
    world.bind("caught", "catch", "").await;
    world.policy("all", "^(?!rest|catch)", json!({"alternate-exchange": "catch"})).await;
    let before = shop(&world).await;
    let verdict = world.hopgate("verify --json").await.ok().json();
    assert!(
        verdict["queues"] == 8 && verdict["probes"].as_u64() > Some(50) && verdict["deliveries"].as_u64() > Some(20),
        "{verdict}"
    );
    assert_eq!(inventory(&world).await, before);
    assert_eq!((world.ready("q").await, world.ready("caught").await, world.sqs_depth("q").await), (0, 0, 0));
}

#[tokio::test]
async fn a_broken_filter_and_a_missing_binding_fail_with_the_smallest_example() {
    let world = World::new().await;
    shop(&world).await;
    let mut filters = Vec::new();
    for arn in world.subscriptions("front").await {
        filters.push(world.sns.set_subscription_attributes().subscription_arn(arn).attribute_name("FilterPolicy"));
    }
    let too_wide = json!({"$or": [{"hopgate_to": ["q"]}, {"hopgate_to": [{"exists": false}], "$or": [{"routing_key": [{"prefix": "lazy"}]}, {"routing_tail_1": [{"prefix": "3.orange."}]}]}]});
    filters.remove(0).attribute_value(too_wide.to_string()).send().await.unwrap();
    world
        .hopgate("verify")
        .await
        .expect(3, r#"mismatch: q: for "front" with the key "lazyz"#)
        .expect(3, "RabbitMQ delivered 0 and its native filter 1");

    world.hopgate("apply --yes").await.ok();
    world.bind("q", "front", "extra").await;
    let first = world.hopgate("verify --json").await.expect(3, "").json()["mismatches"][0].take();
    assert_eq!(
        first,
        json!({"queue": "q", "path": "bridge", "exchange": "front", "routing_key": "extra", "headers": {}, "expected": 1, "got": 0})
    );
}

#[tokio::test]
async fn ctrl_c_cleans_up() {
    let world = World::new().await;
    let before = shop(&world).await;
    let mut verify = world.command("verify --json").stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("it is under way", async || inventory(&world).await.2 > before.2).await;
    Ran::of(world.program("kill").args(["-INT", &verify.id().unwrap().to_string()])).await.ok();
    assert_eq!(verify.wait().await.unwrap().code(), Some(1));
    assert_eq!(inventory(&world).await, before);
}
