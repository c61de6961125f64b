//! The way from SNS to SQS, the account, and the delays that only AWS has.

use std::time::Instant;

use aws_sdk_sqs::types::QueueAttributeName;

use crate::support::*;

async fn unsubscribe(world: &World, topic: &str) {
    world.sns.unsubscribe().subscription_arn(&world.subscriptions(topic).await[0]).send().await.unwrap();
}

async fn set_filter(world: &World, filter: &str) {
    let request = world.sns.set_subscription_attributes().subscription_arn(&world.subscriptions("x").await[0]);
    request.attribute_name("FilterPolicy").attribute_value(filter).send().await.unwrap();
}

/// Gives the queue hopgate's own statement, and this one.
async fn add_statement(world: &World, queue: &str, statement: &Json) {
    let mut policy: Json = serde_json::from_str(&world.sqs_attribute(queue, "Policy").await).unwrap();
    policy["Statement"] = json!([policy["Statement"][0], policy["Statement"][1], statement]);
    let request = world.sqs.set_queue_attributes().queue_url(world.queue_url(queue));
    request.attributes(QueueAttributeName::Policy, policy.to_string()).send().await.unwrap();
}

#[tokio::test]
async fn credentials_for_another_account_stop_the_route() {
    let mut world = World::new().await;
    world.apply(&world.simple("classic", "100%").await).await;
    let credentials = aws_sdk_sqs::config::Credentials::new("111111111111", "test", None, None, "tests");
    let other = aws_sdk_sqs::Client::from_conf(
        aws_sdk_sqs::config::Builder::from(&world.aws).credentials_provider(credentials).build(),
    );
    let twin = other.create_queue().queue_name(format!("{}-q", world.id)).send().await.unwrap().queue_url.unwrap();
    world.publish("x", "a", "ours").await;
    world.env.push(("AWS_ACCESS_KEY_ID", "111111111111".into()));
    let gateway = world.start("").await;
    eventually("it says so", async || gateway.get("readyz").await.1.contains("these credentials are for 111111111111"))
        .await;
    assert_eq!(world.ready("q").await, 1);
    gateway.stop().await;

    // Without an answer from STS, the send still goes to the applied account.
    world.proxy.inject(Fault::Deny("GetCallerIdentity"));
    let _gateway = world.start("").await;
    assert_eq!(world.bodies("q", 1).await, ["ours"]);
    assert_eq!(other.receive_message().queue_url(twin).wait_time_seconds(0).send().await.unwrap().messages(), []);
}

#[tokio::test]
async fn a_deny_that_may_stop_sns_pauses_the_tap_and_a_harmless_one_does_not() {
    let world = World::new().await;
    world.apply(&world.simple("classic", "sqs").await).await;
    let deny = |condition: Json| json!({"Effect": "Deny", "Principal": "*", "Action": "sqs:*", "Resource": "*", "Condition": condition});
    let (outside_vpc, plain_http) = (
        deny(json!({"StringNotEquals": {"aws:sourceVpce": "vpce-1"}})),
        deny(json!({"Bool": {"aws:SecureTransport": "false"}})),
    );
    world.publish("x", "a", "kept").await;
    for queue in ["q", "q-dlq"] {
        add_statement(&world, queue, &outside_vpc).await;
        let gateway = world.start("").await;
        let words = format!("policy of {}-{queue} may stop", world.id);
        world.hopgate("plan").await.expect(3, &words);
        eventually("it is paused", async || gateway.get("readyz").await.1.contains(&words)).await;
        gateway.stop().await;
        assert_eq!(world.sqs_depth("q").await, 0);
        add_statement(&world, queue, &plain_http).await;
    }
    let _gateway = world.gateway().await;
    assert_eq!(world.bodies("q", 1).await, ["kept"]);
    world.hopgate("plan").await.ok();
}

#[tokio::test]
async fn a_retired_tap_gets_its_subscription_back_and_drains() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "100%").await).await;
    world.cutover("q sqs").await;
    gateway.stop().await;
    world.fill_numbers("x", 3).await;
    world.hopgate("rollback q --yes").await.expect(3, "still holds messages");
    unsubscribe(&world, "x").await;
    let gateway = world.start("").await;
    gateway.await_log("is not subscribed").await;
    world.hopgate("apply --yes").await.ok();
    eventually("the tap has drained", async || world.sqs_depth("q").await == 3).await;
    world.hopgate("rollback q --yes").await.expect(0, "Returned 3");
    assert_eq!((world.drain_bodies("q").await.len(), world.subscriptions("x").await.len()), (3, 0));
    world.hopgate("plan").await.ok();
}

#[tokio::test]
async fn what_was_sent_while_the_way_was_broken_arrives() {
    let lose = async |damage: &str| {
        let world = World::new().await;
        let gateway = world.run(&world.simple("classic", "sqs").await).await;
        match damage {
            "filter" => set_filter(&world, r#"{"a": ["b"]}"#).await,
            _ => unsubscribe(&world, "x").await,
        }
        world.fill_numbers("x", 25).await;
        gateway.await_metric("forwarded_messages_total", 25).await;
        // Mended before the next check, or found by the last one before a stop.
        if damage == "stop" {
            gateway.stop().await
        } else {
            _ = world.hopgate("apply --yes").await.ok()
        }
        world.receive("q", 25).await;
    };
    tokio::join!(lose("subscription"), lose("filter"), lose("stop"));
}

#[tokio::test]
async fn a_check_that_fails_is_reported_and_comes_sooner_when_the_copies_fill_their_room() {
    let world = World::new().await;
    world.proxy.absorb(0);
    let gateway = world.run(&(world.simple("classic", "sqs").await + "gateway: {max_buffered: 200 KiB}")).await;
    world.proxy.inject(Fault::Deny("GetTopicAttributes"));
    world.fill("x", 1000, |_| ("a".into(), Default::default(), vec![b'm'; 1000])).await;
    eventually("it says so", async || gateway.get("readyz").await.1.contains("delivery cannot be checked")).await;
    assert!(world.proxy.accepted("q").len() < 1000, "it sends no more than it can keep copies of");
    world.proxy.inject(Fault::None);
    eventually("all are sent", async || world.proxy.accepted("q").len() == 1000).await;
    gateway.await_ready(true).await;
}

const DELAYS: &str = "  delays: {filter: 12s, delivery: 1s, settle: 6s}\n";

#[tokio::test]
async fn a_new_or_changed_filter_is_waited_for() {
    let world = World::new().await;
    let _gateway = world.run(&format!("{DELAYS}{}", world.simple("classic", "100%").await)).await;
    sleep(seconds(12.0)).await;
    world.bind("q", "x", "b").await;
    world.edit("'a.#'}", "'a.#'}, {exchange: x, key: b}");
    world.hopgate("cutover q sqs --yes").await.expect(3, "new filter");
    let changed = Instant::now();
    world.hopgate("apply --yes").await.ok();
    eventually("the handover is allowed", async || world.hopgate("cutover q sqs --yes").await.code == 0).await;
    assert!(changed.elapsed() > seconds(11.0));

    let (added, mapping) = (Instant::now(), world.read("hopgate.yaml"));
    world.write("hopgate.yaml", mapping + "  new: {stage: sqs, bindings: [{exchange: x, key: c}]}");
    world.hopgate("apply --yes").await.expect(0, "wait for the filter").expect(0, "Waiting up to");
    assert!(added.elapsed() > seconds(11.0));
}

#[tokio::test]
async fn a_restarted_replica_still_waits_for_a_repair_that_others_made() {
    let world = World::new().await;
    world.apply(&format!("{DELAYS}{}", world.simple("classic", "sqs").await)).await;
    set_filter(&world, r#"{"a": ["b"]}"#).await;
    let gateway = world.start("").await;
    gateway.await_log("filter was changed").await;
    gateway.crash().await;
    let repaired = Instant::now();
    set_filter(&world, r#"{"hopgate_to": ["q"]}"#).await;
    world.publish("x", "a", "patient").await;
    for _ in 0..2 {
        let gateway = world.start("").await;
        gateway.await_log("until AWS has applied the repair").await;
        gateway.crash().await;
    }
    let _gateway = world.gateway().await;
    assert!(repaired.elapsed() > seconds(11.0));
    assert_eq!(world.bodies("q", 1).await, ["patient"]);
}

#[tokio::test]
async fn a_rollback_outwaits_counts_and_polls_that_lag() {
    let world = World::new().await;
    let gateway = world.run(&format!("{DELAYS}{}", world.simple("classic", "100%").await)).await;
    world.fill_numbers("x", 5).await;
    eventually("they are in SQS", async || world.sqs_depth("q").await == 5).await;
    gateway.stop().await;
    let started = Instant::now();
    world.proxy.inject(Fault::Lag(started + PATIENCE));
    let catch_up = async {
        let polls = || world.proxy.state().calls.iter().filter(|call| call.action == "ReceiveMessage").count();
        eventually("it has polled in vain", async || polls() > 17).await;
        world.proxy.inject(Fault::None);
    };
    let (rollback, ()) = tokio::join!(world.hopgate("rollback q --yes"), catch_up);
    rollback.expect(0, "Returned 5").expect(0, "Giving SNS time");
    assert_eq!(world.ready("q").await, 5);
}
