//! A company's AWS account: tags, keys, pins and quotas.

use std::time::Instant;

use futures_util::future::join_all;

use crate::support::*;

const KEY: &str = "arn:aws:kms:eu-west-1:000000000000:key/11111111-2222-3333-4444-555555555555";

#[tokio::test]
async fn tags_and_the_key_reach_what_exists_and_what_is_new() {
    let world = World::new().await;
    let mapping = world.simple("classic", "100%").await;
    world.apply(&mapping).await;
    assert!(world.sqs_attribute("q", "Policy").await.contains("aws:SecureTransport"));
    let settings = format!("  kms_key: {KEY}\n  tags: {{env: prod, team: all}}\n");
    world.apply(&format!("{settings}{mapping}    team: R&D\n    tags: {{tier: 1}}\n  new: {{stage: sqs}}")).await;
    world.hopgate("plan").await.expect(0, "No changes");
    let tags =
        async |queue| json!(world.sqs.list_queue_tags().queue_url(world.queue_url(queue)).send().await.unwrap().tags);
    assert_eq!(tags("q-dlq").await, json!({"env": "prod", "team": "R-D", "tier": "1"}));
    assert_eq!(tags("new").await, json!({"env": "prod", "team": "all"}));
    assert_eq!(
        world.sns.list_tags_for_resource().resource_arn(world.topic_arn("x")).send().await.unwrap().tags().len(),
        2
    );
    let topic = world.sns.get_topic_attributes().topic_arn(world.topic_arn("x")).send().await.unwrap();
    assert_eq!(
        [&topic.attributes.unwrap()["KmsMasterKeyId"], &world.sqs_attribute("q", "KmsMasterKeyId").await],
        [KEY; 2]
    );

    world.proxy.state().calls.clear();
    world.hopgate("verify").await.ok();
    let made = Vec::from_iter(world.proxy.state().calls.drain(..).filter(|call| call.action.starts_with("Create")));
    assert!(!made.is_empty() && made.iter().all(|call| call.has_tags && call.settings["KmsMasterKeyId"] == KEY));
    for (bad, cause) in [
        ("kms_key: alias/aws/sqs", "SNS cannot deliver"),
        ("tags: {'aws:x': y}", "does not allow the tag"),
        ("account: 12", "12 digits"),
    ] {
        world.mapping(&format!("  {bad}"));
        world.hopgate("check").await.expect(2, cause);
    }
}

#[tokio::test]
async fn verify_rehearses_with_the_deployed_queues_policy_and_key() {
    let world = World::new().await;
    world.apply(&world.simple("classic", "100%").await).await;
    let mut policy: Json = serde_json::from_str(&world.sqs_attribute("q", "Policy").await).unwrap();
    let outside = json!({"StringNotEquals": {"aws:SourceVpce": "vpce-1"}});
    let statement =
        json!({"Sid": "OnlyOurs", "Effect": "Deny", "Principal": "*", "Action": "sqs:*", "Condition": outside});
    policy["Statement"].as_array_mut().unwrap().push(statement);
    let change = world
        .sqs
        .set_queue_attributes()
        .queue_url(world.queue_url("q"))
        .attributes("Policy".into(), policy.to_string());
    change
        .attributes("KmsMasterKeyId".into(), KEY)
        .attributes("SqsManagedSseEnabled".into(), "false")
        .send()
        .await
        .unwrap();
    world.hopgate("verify").await.expect(3, "OnlyOurs");
    let has_key = |call: &proxy::Call| {
        call.target.contains("verify") && call.settings.get("KmsMasterKeyId").is_some_and(|key| key == KEY)
    };
    assert!(world.proxy.state().calls.iter().any(has_key));
}

#[tokio::test]
async fn another_account_or_virtual_host_is_refused_before_anything_is_applied() {
    let (world, other) = (World::new().await, World::new().await);
    let mapping = world.simple("classic", "100%").await;
    world.mapping(&format!("  account: 123456789012\n{mapping}"));
    for command in ["apply --yes", "verify", "doctor"] {
        world.hopgate(command).await.expect(3, "is for account 123456789012");
    }
    assert!(world.proxy.state().calls.iter().all(|call| call.action == "GetCallerIdentity"));
    world.apply(&format!("  account: 000000000000\n{mapping}")).await;

    other.simple("classic", "100%").await;
    other.write("hopgate.yaml", world.read("hopgate.yaml"));
    other.hopgate("apply --yes").await.expect(3, "belongs to the mapping of another virtual host");
    other.write("hopgate.yaml", world.hopgate("import").await.ok().stdout);
    other.hopgate("plan").await.expect(3, &format!("is for the virtual host {:?}", world.id));
}

#[tokio::test]
async fn a_profile_from_aws_login_is_understood() {
    let mut world = World::new().await;
    world.mapping("");
    world.write("config", "[default]\nlogin_session = arn:aws:iam::000000000000:user/u\n");
    let home = world.path("").display().to_string();
    world.env.extend([("AWS_CONFIG_FILE", format!("{home}/config")), ("HOME", home)]);
    let mut doctor = world.command("doctor");
    let ran = Ran::of(doctor.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY"))
        .await
        .expect(3, ".aws/login/cache/");
    assert!(!ran.stdout.contains("feature"), "{}", ran.stdout);
}

#[tokio::test]
async fn replicas_share_the_publish_rate() {
    let world = World::new().await;
    world.proxy.absorb(1);
    let mapping = format!("  max_publish_rate: 200\n{}", world.simple("classic", "sqs").await);
    let _gateways = [world.run(&mapping).await, world.gateway().await];
    eventually("they hear each other", async || world.hopgate("status --json").await.json()["replicas"][1].is_string())
        .await;
    sleep(seconds(2.0)).await;
    world.fill_numbers("x", 1000).await;
    eventually("all are sent", async || world.proxy.state().accepted.len() == 1000).await;
    let times = Vec::from_iter(world.proxy.state().accepted.iter().map(|(_, _, at)| *at));
    assert!(times[999] - times[0] > seconds(4.0), "{:?}", times[999] - times[0]);
}

#[tokio::test]
async fn a_413_splits_the_batch_and_a_bucket_elsewhere_is_named() {
    let world = World::new().await;
    world.proxy.absorb(1);
    world.apply(&format!("  bucket: elsewhere\n{}", world.simple("classic", "100%").await)).await;
    world.fill_numbers("x", 50).await;
    world.proxy.inject(Fault::MaxEntries(2));
    let gateway = world.gateway().await;
    gateway.await_metric("forwarded_messages_total", 50).await;
    world.proxy.inject(Fault::BucketElsewhere);
    world.hopgate("doctor").await.expect(3, "in another region");
    world.publish("x", "a", "x".repeat(2 << 20)).await;
    gateway.await_log("in another region").await;
}

#[tokio::test]
async fn viewers_of_the_board_add_no_calls() {
    let world = World::new().await;
    let (started, gateway) = (Instant::now(), world.run(&world.simple("classic", "100%").await).await);
    world.proxy.state().calls.clear();
    while started.elapsed() < seconds(12.0) || world.proxy.state().calls.is_empty() {
        let views = join_all((0..10).map(|_| gateway.get("status"))).await;
        assert!(views.iter().all(|(status, _)| *status == 200));
        sleep(seconds(0.2)).await;
    }
    // The poller alone makes two calls in 4.8 s at most.
    let calls = world.proxy.state().calls.len();
    assert!(calls as f64 <= 2.0 * (started.elapsed().as_secs_f64() / 4.8 + 1.0), "{calls} calls");
}

/// In a region where SNS allows 30 calls a second for each kind of check.
#[tokio::test]
#[ignore = "takes minutes"]
async fn three_replicas_check_three_hundred_queues_within_the_quotas() {
    let world = World::new().await;
    let mut mapping = "  region: eu-west-3\n  emulator: false\n  delays: {filter: 0s}\nexchanges:\n".to_owned();
    for at in 0..30 {
        world.exchange(&format!("x{at}"), "fanout").await;
        mapping += &format!("  x{at}: {{type: fanout}}\n");
    }
    let queues = (0..300).map(|at| format!("  q{at}: {{stage: sqs, bindings: [{{exchange: x{}}}]}}\n", at / 10));
    world.apply(&format!("{mapping}queues:\n{}", String::from_iter(queues))).await;
    world.proxy.state().calls.clear();
    let gateways = join_all((0..3).map(|_| world.start(""))).await;
    join_all(gateways.iter().map(|gateway| gateway.await_ready(true))).await;
    sleep(seconds(60.0)).await;
    for action in ["GetSubscriptionAttributes", "GetTopicAttributes", "ListSubscriptionsByTopic"] {
        let times =
            Vec::from_iter(world.proxy.state().calls.iter().filter(|call| call.action == action).map(|call| call.at));
        let within_five_seconds = |at: usize| times[at..].partition_point(|time| *time < times[at] + seconds(5.0));
        let peak = (0..times.len()).map(within_five_seconds).max().unwrap() as f64 / 5.0;
        println!("{action}: {} calls, at most {peak} a second", times.len());
        assert!(peak <= 30.0, "{action}");
    }
}
