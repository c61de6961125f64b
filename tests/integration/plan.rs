//! `plan` and `apply`.

use aws_sdk_sqs::types::QueueAttributeName;
use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn apply_makes_what_plan_shows_and_can_be_repeated() {
    let world = World::new().await;
    world.mapping(&(world.simple("classic", "100%").await + "    max_receives: 5"));
    world.hopgate("plan").await.expect(3, &format!("+ subscription {0}-x -> {0}-q", world.id));
    world.hopgate("apply").await.expect(2, "--yes");
    assert_eq!(world.names("exchanges", "hopgate").await, [""; 0]);
    world.hopgate("apply --yes").await.expect(0, "Applied");
    world.hopgate("plan").await.expect(0, "No changes");
    assert_eq!(world.hopgate("apply --json").await.ok().json()["changes"], json!([]));

    for (queue, attribute, value) in [
        ("q", "MessageRetentionPeriod", "1209600"),
        ("q-dlq", "MessageRetentionPeriod", "1209600"),
        ("q", "ReceiveMessageWaitTimeSeconds", "20"),
        ("q", "SqsManagedSseEnabled", "true"),
    ] {
        assert_eq!(world.sqs_attribute(queue, attribute).await, value);
    }
    let parse = |text: &str| serde_json::from_str::<Json>(text).unwrap();
    assert_eq!(parse(&world.sqs_attribute("q", "RedrivePolicy").await)["maxReceiveCount"], 5);
    let statement = parse(&world.sqs_attribute("q", "Policy").await)["Statement"][0].take();
    assert_eq!(statement["Condition"], json!({"ArnEquals": {"aws:SourceArn": [world.topic_arn("x")]}}));
    let subscription = world
        .sns
        .get_subscription_attributes()
        .subscription_arn(&world.subscriptions("x").await[0])
        .send()
        .await
        .unwrap()
        .attributes
        .unwrap();
    let filter = json!({"$or": [{"hopgate_to": ["q"]}, {"hopgate_to": [{"exists": false}], "routing_key": [{"prefix": "a."}, "a"]}]});
    assert_eq!((parse(&subscription["FilterPolicy"]), &*subscription["RawMessageDelivery"]), (filter, "true"));
}

#[tokio::test]
async fn plan_reports_drift_and_apply_mends_only_what_is_hopgates() {
    let world = World::new().await;
    world.apply(&world.simple("classic", "mirror").await).await;
    let foreign = json!({"Sid": "theirs", "Effect": "Allow", "Principal": {"AWS": "1"}, "Action": "sqs:ReceiveMessage", "Resource": "*"});
    let policy = world.sqs.set_queue_attributes().queue_url(world.queue_url("q-mirror"));
    policy.attributes(QueueAttributeName::Policy, json!({"Statement": [foreign]}).to_string()).send().await.unwrap();
    let filter = world.sns.set_subscription_attributes().subscription_arn(&world.subscriptions("x").await[0]);
    filter.attribute_name("FilterPolicy").attribute_value(r#"{"a": ["b"]}"#).send().await.unwrap();
    let tap = world.names("queues", "hopgate.mirror").await.remove(0);
    world.api(Method::DELETE, &format!("queues/VHOST/{tap}"), Json::Null).await;
    world.hopgate("plan").await.expect(3, "FilterPolicy").expect(3, "q-mirror: Policy").expect(3, "was deleted");
    world.hopgate("apply --yes").await.ok();
    world.hopgate("plan").await.ok();
    assert!(world.sqs_attribute("q-mirror", "Policy").await.contains("theirs"));

    world.bind("q", "x", "b").await;
    world.hopgate("plan").await.expect(3, r#"the broker has bindings that the mapping lacks: "x" with key "b""#);
    world.hopgate("cutover q 100% --yes").await.expect(3, "the mapping lacks");
    world.edit("'a.#'}", "'a.#'}, {exchange: x, key: b}, {exchange: x, key: c}");
    world.hopgate("apply --yes").await.expect(3, r#"the mapping has bindings that the broker lacks: "x" with key "c""#);
}

#[tokio::test]
async fn apply_never_deletes_messages_or_declares_the_users_objects() {
    let world = World::new().await;
    let mapping = world.simple("classic", "mirror").await;
    world.apply(&mapping).await;
    world.publish("x", "a", "copy").await;
    world.apply("").await;
    assert_eq!(world.ready(&world.names("queues", "hopgate.mirror").await[0]).await, 1);
    let gateway = world.gateway().await;
    assert_eq!(world.bodies("q-mirror", 1).await, ["copy"]);
    world.hopgate("apply --yes").await.ok();
    assert_eq!((world.names("queues", "hopgate.mirror").await.len(), world.subscriptions("x").await.len()), (0, 0));
    gateway.stop().await;

    world.mapping(&mapping.replace("  q:", "  typo:"));
    world.hopgate("apply --yes").await.expect(3, "never declares");
    world.mapping(&mapping.replace("type: topic", "type: direct"));
    world.hopgate("run --apply --listen 127.0.0.1:0 -c missing.yaml").await.expect(2, "missing.yaml");
    world.hopgate("apply --yes").await.expect(3, "as topic, not direct");
}

#[tokio::test]
async fn a_limit_that_could_drop_messages_is_refused_with_the_command_that_lifts_it() {
    let world = World::new().await;
    let name = "it's (a) q";
    world.queue_with(name, json!({"x-queue-type": "quorum"})).await;
    world.policy("limits", "^it", json!({"delivery-limit": 5, "max-length": 1000})).await;
    world.mapping(&format!("queues: {{\"{name}\": {{stage: 100%}}}}"));
    let refusal = world.hopgate("apply --yes").await.expect(3, "after 5 redeliveries");
    assert_eq!(world.hopgate("export policies").await.ok().json()["policies"][0]["definition"]["max-length"], 1000);
    world.follow_advice(refusal).await;
    world.hopgate("apply --yes").await.ok();

    world.policy("limits", ".*", json!({"message-ttl": 60_000})).await;
    world.hopgate("plan").await.expect(3, "hopgate.parked: the policy \"limits\" sets message-ttl");
    world.follow_advice(world.hopgate("apply --yes").await).await;
    world.hopgate("plan").await.ok();
}

#[tokio::test]
async fn sqs_only_queues_join_and_leave_a_busy_tap_without_a_loss_or_a_repeat() {
    let world = World::new().await;
    world.proxy.absorb(5);
    let mapping = world.simple("classic", "sqs").await;
    let _gateway = world.run(&mapping).await;
    let mut load = world.load(Pace(500.0));
    load.advance(200).await;
    world.apply(&format!("{mapping}  r: {{stage: sqs, bindings: [{{exchange: x, key: '#'}}]}}")).await;
    world.mapping(&mapping);
    world.hopgate("apply --yes").await.expect(3, "no longer has it");
    world.apply(&format!("{mapping}  r: {{stage: sqs}}")).await;
    world.apply(&mapping).await;
    assert_eq!(load.settle(|| world.proxy.accepted("q")).await, Tally::default());
    assert!(!world.proxy.accepted("r").is_empty());
    assert_eq!(
        (world.names("queues", "hopgate.live").await.len(), world.names("exchanges", "hopgate.gate").await.len()),
        (1, 0)
    );
}

#[tokio::test]
async fn a_state_of_many_parts_is_stored_and_a_later_format_is_refused() {
    let world = World::new().await;
    let keys: Vec<_> = (0..1500).map(|at| json!({"exchange": "x", "key": format!("größe.{at:060}")})).collect();
    world.exchange("x", "direct").await;
    world.apply(&format!("exchanges: {{x: {{type: direct}}}}\nqueues: {{q: {}}}", json!({"bindings": keys}))).await;
    assert!(
        world
            .api(Method::GET, "exchanges/VHOST/hopgate.state/bindings/source", Json::Null)
            .await
            .as_array()
            .unwrap()
            .len()
            > 1
    );
    world.hopgate("plan").await.expect(0, "No changes");
    let later = json!({"routing_key": "99.h.0.1", "arguments": {"x-hopgate-format": 2, "x-hopgate-data": "{}"}});
    world.api(Method::POST, "bindings/VHOST/e/hopgate.state/e/hopgate.state", later).await;
    world.hopgate("apply --yes").await.expect(1, "upgrade hopgate");
}
