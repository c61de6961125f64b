//! Managed brokers: their policies, their users, and `doctor`.

use reqwest::Method;

use crate::support::*;

/// From now on, hopgate logs in as a user with these tags, and the permissions that the manual asks for.
async fn restrict(world: &mut World, tags: &str, read: &str) {
    let (user, own) = (world.id.clone(), r"^hopgate[.-].*");
    world.api(Method::PUT, &format!("users/{user}"), json!({"password": "p", "tags": tags})).await;
    let permissions = json!({"configure": own, "write": format!("{own}|^q$"), "read": format!("{own}|^({read})$")});
    world.api(Method::PUT, &format!("permissions/VHOST/{user}"), permissions).await;
    world.env.push(("RABBITMQ_URL", world.url(world.port).replace("guest:guest", &format!("{user}:p"))));
}

/// `policies` are the provider's, each for all queues.
async fn walk(policies: &[Json]) {
    let mut world = World::new().await;
    world.mapping(&world.simple("quorum", "sqs").await.replace("sqs", "rabbitmq"));
    world.queue_with("q", json!({"x-queue-type": "quorum"})).await;
    world.bind("q", "x", "a.#").await;
    for (at, definition) in policies.iter().enumerate() {
        let policy = json!({"pattern": ".*", "apply-to": "all", "priority": -(at as i64), "definition": definition});
        world.api(Method::PUT, &format!("policies/VHOST/provider-{at}"), policy).await;
    }
    restrict(&mut world, "monitoring,policymaker", "q|x").await;
    let old = world.old_consumer("q", seconds(0.0)).await;
    world.hopgate("cutover q 25% --yes").await.expect(3, "--fix-policies");
    world.hopgate("doctor").await.expect(3, "FAIL  policies");
    world.hopgate("cutover q mirror --yes --fix-policies").await.ok();
    let gateway = world.start("").await;
    world.hopgate("cutover q 25% --yes --fix-policies").await.expect(0, "hopgate-take-q");
    world.hopgate("doctor").await.ok();
    let in_force = world.api(Method::GET, "queues/VHOST/q", Json::Null).await["effective_policy_definition"].take();
    let suited = policies.iter().find(|policy| policy.get("queue-mode").is_none()).and_then(Json::as_object);
    assert!(suited.into_iter().flatten().all(|(key, value)| in_force[key] == *value), "{in_force}");

    world.cutover("q 100% --force").await;
    old.stop().await;
    world.cutover("q sqs --force").await;
    world.fill_numbers("x", 20).await;
    eventually("all arrive", async || world.sqs_depth("q").await == 20).await;
    world.hopgate("rollback q --yes").await.expect(0, "Returned 20 messages");
    gateway.stop().await;
    world.hopgate("finish --yes --quiet-period 0s").await.expect(0, "- policy hopgate-take-q");
    assert_eq!((world.names("policies", "").await.len(), world.ready("q").await), (policies.len(), 20));
}

#[tokio::test]
async fn the_walk_works_under_the_policies_of_amazon_mq() {
    let lazy = json!({"queue-mode": "lazy", "max-length": 8_000_000, "overflow": "reject-publish"});
    tokio::join!(async { walk(std::slice::from_ref(&lazy)).await }, async {
        walk(&[lazy.clone(), json!({"max-length": 8_000_000, "overflow": "reject-publish"})]).await
    });
}

#[tokio::test]
async fn the_walk_works_under_the_policy_of_cloudamqps_shared_plans() {
    walk(&[json!({"expires": 2_419_200_000_u64, "max-length": 10_000})]).await;
}

#[tokio::test]
async fn doctor_names_each_cause_and_changes_nothing() {
    let mut world = World::new().await;
    world.mapping(&world.simple("classic", "25%").await);
    let before = world.api(Method::GET, "definitions/VHOST", Json::Null).await;
    world.hopgate("doctor").await.expect(0, "ok    AWS access");
    world.proxy.inject(Fault::Deny("GetTopicAttributes"));
    world.hopgate("doctor").await.expect(3, "hopgate export iam");
    world.proxy.inject(Fault::None);

    world.env = vec![("RABBITMQ_URL", world.url(free_port()))];
    world.hopgate("doctor").await.expect(3, "FAIL  AMQP");
    world.hopgate("plan").await.expect(1, "cannot connect");
    world.env = vec![("RABBITMQ_MANAGEMENT_URL", format!("http://127.0.0.1:{}/wrong", world.port + 1))];
    world.hopgate("doctor").await.expect(3, "there is no management API at");
    world.hopgate("plan").await.expect(1, "there is no management API at");

    world.env.clear();
    restrict(&mut world, "management", "q").await;
    let _old = world.old_consumer("q", seconds(0.0)).await;
    world.hopgate("doctor").await.expect(3, r#"the user lacks read on "x""#).expect(3, "monitoring tag");
    world.hopgate("apply --yes").await.expect(3, "monitoring tag");
    assert_eq!(world.api(Method::GET, "definitions/VHOST", Json::Null).await, before);
}

#[tokio::test]
async fn without_statistics_all_works_that_needs_none() {
    let stack = OwnStack::start(20, 1).await;
    stack.run(&["ctl", "eval", "application:set_env(rabbitmq_management, disable_management_stats, true)."]).await;
    let world = World::on(stack.port).await;
    let _gateway = world.run(&world.simple("classic", "mirror").await).await;
    world.hopgate("plan").await.ok();
    world.hopgate("doctor").await.expect(3, "management.disable_stats");
    world.hopgate("cutover q 25% --yes").await.expect(3, "management.disable_stats");
    world.cutover("q 100%").await;
    world.fill_numbers("x", 5).await;
    eventually("all arrive", async || world.status().await["sqs_depth"]["visible"] == 5).await;
    world.hopgate("cutover q sqs --yes").await.expect(3, "management.disable_stats");
    world.hopgate("finish --yes").await.expect(3, "management.disable_stats");
    world.hopgate("rollback q --yes").await.expect(0, "Returned 5 messages");
}
