//! One fault at a time. `faults` mixes them.

use std::time::Instant;

use aws_sdk_sqs::types::QueueAttributeName;
use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn a_minute_of_outage_opens_the_breaker_and_loses_nothing() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let gateway = world.run(&world.simple("quorum", "sqs").await).await;
    let mut load = world.load(Pace(400.0));
    load.advance(1000).await;
    world.proxy.inject(Fault::Down);
    let outage = Instant::now();
    gateway.await_metric("breaker_state", 2).await;
    let opened = Instant::now();
    assert_eq!((gateway.get("readyz").await.0, gateway.get("healthz").await.0), (503, 200));
    sleep(seconds(60.0).saturating_sub(outage.elapsed())).await;
    let (calls, open_for) = (world.proxy.calls_since(opened), opened.elapsed().as_secs_f64());
    assert!(calls as f64 <= 2.0 * open_for, "{calls} calls in {open_for} s");
    let (tap, before) = (world.names("queues", "hopgate.live").await.remove(0), world.proxy.accepted("q").len());
    assert!(world.ready(&tap).await > load.confirmed() - before - 1000, "the backlog is in RabbitMQ");

    world.proxy.inject(Fault::None);
    let recovered = Instant::now();
    eventually("forwarding resumes", async || world.proxy.accepted("q").len() > before + 100).await;
    println!(
        "opened after {:?}; {calls} calls in {open_for:.0} s; resumed after {:?}",
        opened - outage,
        recovered.elapsed()
    );
    assert!(recovered.elapsed() < seconds(30.0));
    assert_eq!(load.settle(|| world.proxy.accepted("q")).await, Tally::default());
    assert_eq!(world.ready("hopgate.parked").await, 0);
}

#[tokio::test]
async fn thirty_crashes_with_messages_in_flight_lose_nothing() {
    let world = World::new().await;
    world.apply(&world.simple("quorum", "sqs").await).await;
    world.proxy.absorb(5);
    let mut load = world.load(Pace(200.0));
    for crash in 0..30 {
        // Mostly nothing is answered, so the same messages are in flight more often than 4.x's default limit.
        world.proxy.inject(if crash < 25 { Fault::Stall } else { Fault::None });
        let (started, gateway) = (Instant::now(), world.start("").await);
        eventually("a send is in flight", async || {
            world.proxy.state().calls.iter().any(|call| call.at > started && !call.bodies.is_empty())
        })
        .await;
        gateway.crash().await;
    }
    let _gateway = world.gateway().await;
    assert_eq!(load.settle(|| world.proxy.accepted("q")).await.lost, 0);
    assert_eq!(world.ready("hopgate.parked").await, 0);
}

#[tokio::test]
async fn sigterm_drains_without_a_repeat_and_kill_loses_nothing() {
    for (kind, stage) in [("quorum", "100%"), ("classic", "100%"), ("quorum", "sqs")] {
        let world = World::new().await;
        world.proxy.absorb(200);
        world.apply(&(world.simple(kind, stage).await + "gateway: {prefetch: 200}")).await;
        let mut load = world.load(Pace(600.0));
        for _ in 0..2 {
            let gateway = world.gateway().await;
            load.advance(500).await;
            gateway.stop().await;
        }
        let gateway = world.gateway().await;
        load.advance(500).await;
        assert_eq!(load.tally(&world.proxy.accepted("q")).repeated, 0, "{kind} at {stage}");
        gateway.crash().await;
        let _gateway = world.gateway().await;
        let tally = load.settle(|| world.proxy.accepted("q")).await;
        assert!(tally.lost == 0 && tally.repeated <= 200, "{tally:?}");
    }
}

#[tokio::test]
async fn only_the_failed_entry_is_retried_and_a_bad_entry_goes_alone() {
    let world = World::new().await;
    world.proxy.absorb(0);
    world.apply(&(world.simple("classic", "sqs").await + "gateway: {linger: 500ms}")).await;
    world.proxy.inject(Fault::FailEntry("1", 1));
    world.fill_numbers("x", 3).await;
    let _gateway = world.gateway().await;
    eventually("all three are accepted", async || world.proxy.accepted("q").len() == 3).await;
    let sends: Vec<_> = world
        .proxy
        .state()
        .calls
        .iter()
        .map(|call| call.bodies.join(" "))
        .filter(|bodies| !bodies.is_empty())
        .collect();
    assert_eq!(sends, ["0 1 2", "1"]);

    world.proxy.inject(Fault::Poison("4"));
    world.fill_numbers("x", 10).await;
    world.await_ready("hopgate.parked", 1).await;
    eventually("the other nine are accepted", async || world.proxy.accepted("q").len() == 12).await;
    world.hopgate("parked list").await.expect(0, "ParameterValueInvalid");
}

#[tokio::test]
async fn a_fault_of_the_setup_pauses_that_route_alone_and_parks_nothing() {
    for (status, code, message, remedy) in [
        (400, "InvalidParameter", "Invalid parameter: TopicArn", "check that the region"),
        (403, "AuthorizationError", "no", "export iam"),
    ] {
        let world = World::new().await;
        world.queue("work").await;
        let gateway = world.run(&(world.simple("classic", "sqs").await + "  work: {stage: 100%}")).await;
        world.proxy.inject(Fault::Refuse("-x", status, code, message));
        world.fill_numbers("x", 30).await;
        gateway.await_log("the circuit breaker is open").await;
        let (code, why) = gateway.get("readyz").await;
        assert!(code == 503 && why.contains(remedy) && why.contains("sns:Publish"), "{why}");
        world.publish("", "work", "unaffected").await;
        assert_eq!(world.bodies("work", 1).await, ["unaffected"]);
        world.proxy.inject(Fault::None);
        world.receive("q", 30).await;
        assert_eq!(world.ready("hopgate.parked").await, 0);
    }
}

#[tokio::test]
async fn a_route_that_cannot_send_leaves_the_buffer_to_the_others() {
    let world = World::new().await;
    world.proxy.absorb(0);
    world.typed_queue("stuck", "quorum").await;
    world.queue("work").await;
    let queues = "queues:\n  stuck: {stage: 100%, order_by: routing_key}\n  work: {stage: 100%}\n";
    world.apply(&format!("{queues}gateway: {{max_buffered: 1 MiB, breaker: {{open_for: 1s}}}}")).await;
    let body = |number| format!("{number:03}{}", "-".repeat(50_000));
    world.fill("", 100, |number| ("stuck".into(), Default::default(), body(number).into())).await;
    world.proxy.inject(Fault::Refuse("-stuck", 403, "AccessDenied", "no"));
    let gateway = world.start("").await;
    gateway.await_log("the circuit breaker is open").await;
    world.publish("", "work", "unaffected").await;
    eventually("the other route sends", async || world.proxy.accepted("work") == ["unaffected"]).await;
    let since = Instant::now();
    eventually("the breaker has probed", async || world.proxy.calls_since(since) >= 3).await;
    assert_eq!(world.ready("stuck").await, 0, "nothing is returned, so no delivery limit comes nearer");

    world.proxy.inject(Fault::None);
    eventually("the backlog is sent", async || world.proxy.accepted("stuck").len() >= 100).await;
    let numbers: Vec<usize> = world.proxy.accepted("stuck").iter().map(|body| body[..3].parse().unwrap()).collect();
    assert_eq!(numbers, Vec::from_iter(0..100));
}

#[tokio::test]
async fn a_backlog_looks_its_queue_up_once() {
    let world = World::new().await;
    world.proxy.absorb(0);
    world.apply(&world.simple("classic", "100%").await).await;
    world.fill_numbers("x", 1000).await;
    let (started, _gateway) = (Instant::now(), world.start("").await);
    eventually("all get through", async || world.proxy.accepted("q").len() == 1000).await;
    let calls = &world.proxy.state().calls;
    assert_eq!(calls.iter().filter(|call| call.at > started && call.action == "GetQueueUrl").count(), 1);
}

#[tokio::test]
async fn many_busy_routes_share_their_requests_and_hold_up_no_other() {
    let (world, mut mapping) = (World::new().await, String::from("  attempt_timeout: 5m\nqueues:\n"));
    for queue in 0..=5 {
        world.queue(&format!("q{queue}")).await;
        mapping += &format!("  q{queue}: {{stage: 100%}}\n");
    }
    world.apply(&mapping).await;
    world.fill("", 20_000, |number| (format!("q{}", number % 5), Default::default(), b"busy".into())).await;
    world.proxy.inject(Fault::Stall);
    let with_few_files = r#"ulimit -Sn 128 && exec "$0" run --listen 127.0.0.1:0 --log-level error"#;
    let _gateway = world.program("sh").args(["-c", with_few_files, &binary()]).spawn().unwrap();
    let stalled = || world.proxy.state().calls.iter().filter(|call| call.bodies.contains(&"busy".into())).count();
    eventually("the requests are used up", async || stalled() >= 1000).await;
    world.proxy.inject(Fault::None);
    world.publish("", "q5", "quiet").await;
    assert_eq!(world.bodies("q5", 1).await, ["quiet"]);
    assert!(stalled() <= 1005, "{} requests", stalled());
}

#[tokio::test]
async fn throttling_lowers_the_request_rate_which_then_recovers() {
    let world = World::new().await;
    world.proxy.absorb(20);
    world.apply(&format!("  attempt_timeout: 5m\n{}", world.simple("classic", "100%").await)).await;
    world.fill_numbers("x", 8000).await;
    world.proxy.inject(Fault::Throttle(3));
    let gateway = world.start("").await;
    eventually("some get through", async || world.proxy.accepted("q").len() > 300).await;
    let (since, accepted, throttled) =
        (Instant::now(), world.proxy.accepted("q").len(), gateway.metric("aws_errors_total").await);
    eventually("more get through", async || world.proxy.accepted("q").len() > accepted + 600).await;
    let refused = gateway.metric("aws_errors_total").await - throttled;
    assert!(
        refused < 0.5 * world.proxy.calls_since(since) as f64 && !gateway.log().contains("breaker"),
        "{refused} refused"
    );
    world.proxy.inject(Fault::None);
    // With no answers, the requests that pile up show the limit, however slow the machine is.
    eventually("most get through", async || world.proxy.accepted("q").len() >= 6000).await;
    world.proxy.inject(Fault::Stall);
    let stalled = Instant::now();
    world.fill_numbers("x", 1000).await;
    eventually("many requests are in flight again", async || world.proxy.calls_since(stalled) >= 20).await;
}

#[tokio::test]
async fn a_route_pauses_when_sns_would_accept_and_not_deliver() {
    let world = World::new().await;
    world.apply(&world.simple("classic", "sqs").await).await;
    world
        .sqs
        .set_queue_attributes()
        .queue_url(world.queue_url("q"))
        .attributes(QueueAttributeName::Policy, "")
        .send()
        .await
        .unwrap();
    world.publish("x", "a", "first").await;
    let gateway = world.start("").await;
    gateway.await_log("its queue policy does not let the topic send").await;
    assert_eq!(world.sqs_depth("q").await, 0);
    world.hopgate("apply --yes").await.ok();
    assert_eq!(world.bodies("q", 1).await, ["first"]);

    world.sns.unsubscribe().subscription_arn(&world.subscriptions("x").await[0]).send().await.unwrap();
    gateway.await_log("is not subscribed").await;
    gateway.await_ready(false).await;
    world.publish("x", "a", "second").await;
    world.hopgate("apply --yes").await.ok();
    // No good check came between the first message and the damage, so it may have been missed.
    assert_eq!(world.bodies("q", 2).await, ["first", "second"]);
}

#[tokio::test]
async fn a_redelivery_after_a_lost_ack_is_suppressed() {
    let mut world = World::new().await;
    let relay = Relay::start(world.port, &[]).await;
    world.env.push(("RABBITMQ_URL", world.url(relay.port)));
    world.proxy.absorb(1500);
    let gateway = world.run(&world.simple("quorum", "100%").await).await;
    world.publish_with("x", "a", with_id("1"), "once").await;
    eventually("AWS has it", async || world.proxy.accepted("q").len() == 1).await;
    relay.cut();
    gateway.await_metric("deduplicated_messages_total", 1).await;
    gateway.stop().await;
    assert_eq!((world.proxy.accepted("q").len(), world.ready("q").await), (1, 0));
}

#[tokio::test]
async fn consuming_resumes_when_a_deleted_queue_is_declared_again() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "100%").await).await;
    world.api(Method::DELETE, "queues/VHOST/q", Json::Null).await;
    gateway.await_ready(false).await;
    world.simple("classic", "100%").await;
    gateway.await_ready(true).await;
    world.publish("x", "a", "again").await;
    assert_eq!(world.bodies("q", 1).await, ["again"]);
}

#[tokio::test]
async fn an_ordering_key_keeps_its_order_through_failures_and_failover() {
    for (kind, stage, from, to) in [
        ("quorum", "sqs", "type: topic", "type: topic, order_by: routing_key"),
        ("classic", "100%", "  q:\n", "  q:\n    order_by: routing_key\n"),
    ] {
        let world = World::new().await;
        world.proxy.absorb(2);
        let first = world.run(&world.simple(kind, stage).await.replace(from, to)).await;
        let _second = world.gateway().await;
        world.proxy.inject(Fault::FailEntries(0.05));
        let mut load = world.load_with(Pace(300.0), &[world.port], |number| {
            ("x", format!("a.key {} é", number % 20), BasicProperties::default())
        });
        load.advance(900).await;
        first.crash().await;
        load.advance(900).await;
        assert_eq!(load.settle(|| world.proxy.accepted("q")).await.lost, 0);
        assert_eq!(Load::overtaken(&world.proxy.accepted("q"), 20), 0, "at {stage}");
    }
}

#[tokio::test]
async fn a_stuck_key_holds_up_only_itself() {
    let world = World::new().await;
    world.proxy.absorb(0);
    let _gateway = world
        .run(&(world.simple("classic", "100%").await + "    order_by: 'header:account'\ngateway: {prefetch: 20}"))
        .await;
    world.proxy.inject(Fault::FailEntry("0", usize::MAX));
    let account = |number| {
        if number == 1 {
            json!({"account": 0})
        } else if number == 2 {
            json!({})
        } else {
            json!({"account": number})
        }
    };
    world.fill("x", 100, |number| ("a".into(), with_headers(account(number)), number.to_string().into())).await;
    eventually("the other keys pass", async || world.proxy.accepted("q").len() == 98).await;
    world.proxy.inject(Fault::None);
    eventually("the stuck key follows", async || world.proxy.accepted("q").len() == 100).await;
    assert_eq!(world.proxy.accepted("q")[98..], ["0", "1"]);
}

#[tokio::test]
async fn replicas_share_a_cache_and_go_on_without_it() {
    let world = World::new().await;
    let store = Valkey::start(&world).await;
    let mapping = world.simple("classic", "100%").await
        + &format!("gateway: {{dedup: {{key: message_id, store: '{}'}}}}", store.url());
    for _ in 0..2 {
        let gateway = world.run(&mapping).await;
        world.publish_with("x", "a", with_id("1"), "once").await;
        eventually("it is handled", async || {
            gateway.metric("forwarded_messages_total").await + gateway.metric("deduplicated_messages_total").await
                == 1.0
        })
        .await;
        gateway.stop().await;
    }
    world.receive("q", 1).await;
    let gateway = world.gateway().await;
    drop(store);
    world.publish_with("x", "a", with_id("2"), "flows").await;
    assert_eq!(world.bodies("q", 1).await, ["flows"]);
    assert!(gateway.log().contains("may repeat") && !gateway.log().contains("sesame"));
}

#[tokio::test]
async fn a_drain_that_times_out_repeats_nothing() {
    let world = World::new().await;
    world.proxy.absorb(300);
    world
        .apply(&(world.simple("classic", "100%").await + "    order_by: queue\ngateway: {drain_timeout: 500ms}"))
        .await;
    world.fill_numbers("x", 30).await;
    let gateway = world.start("").await;
    eventually("the first is sent", async || !world.proxy.accepted("q").is_empty()).await;
    gateway.stop().await;
    assert_eq!(world.proxy.accepted("q").len() + world.ready("q").await, 30);
}

#[tokio::test]
async fn a_topic_that_comes_back_without_its_subscription_gets_nothing() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "sqs").await).await;
    world.sns.delete_topic().topic_arn(world.topic_arn("x")).send().await.unwrap();
    world.publish("x", "a", "kept").await;
    gateway.await_log("NotFound").await;
    world.sns.create_topic().name(format!("{}-x", world.id)).send().await.unwrap();
    gateway.await_log("is not subscribed").await;
    world.hopgate("apply --yes").await.ok();
    assert_eq!(world.bodies("q", 1).await, ["kept"]);
}

#[tokio::test]
async fn order_holds_when_probes_fail_and_the_tap_gets_its_messages_back() {
    let world = World::new().await;
    world.proxy.absorb(0);
    let mapping = world.simple("quorum", "sqs").await.replace("type: topic", "type: topic, order_by: queue");
    let gateway = world.run(&(mapping + "gateway: {breaker: {open_for: 300ms}}")).await;
    world.proxy.inject(Fault::Down);
    world.fill_numbers("x", 50).await;
    eventually("probes have failed", async || gateway.log().matches("breaker is open").count() > 3).await;
    world.proxy.inject(Fault::None);
    eventually("all are sent", async || world.proxy.accepted("q").len() == 50).await;
    assert_eq!(Load::overtaken(&world.proxy.accepted("q"), 1), 0);
}
