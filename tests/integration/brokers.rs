//! Brokers as they are really run: with TLS, other protocols, narrow permissions, alarms and restarts.

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn tls_with_a_private_authority_a_client_certificate_and_external_login() {
    let mut world = World::new().await;
    world.mapping(&world.simple("classic", "100%").await);
    let (port, folder) = (world.port, setting("RABBITMQ_CERTIFICATES"));
    world
        .env
        .push(("RABBITMQ_URL", format!("amqps://nobody@localhost:{}/{}?auth_mechanism=external", port + 5, world.id)));
    world.env.push(("RABBITMQ_MANAGEMENT_URL", format!("https://guest:guest@localhost:{}/api/", port + 6)));
    world.hopgate("plan").await.expect(1, "certificate");
    world.edit(
        "aws:",
        &format!(
            "  tls: {{ca_file: {folder}/ca.pem, cert_file: {folder}/client.pem, key_file: {folder}/client.key}}\naws:"
        ),
    );
    let _gateway = world.gateway().await;
    world.publish("x", "a", "private").await;
    assert_eq!(world.bodies("q", 1).await, ["private"]);
}

#[tokio::test]
async fn mqtt_devices_reach_sqs() {
    let world = World::new().await;
    let _gateway = world.run("exchanges: {amq.topic: {type: topic}}\nqueues: {readings: {stage: sqs, bindings: [{exchange: amq.topic, key: 'devices.*.heat'}]}}").await;
    let mut publish = world.program(tool("clients", "python"));
    Ran::of(
        publish.arg(project("tests/clients/mqtt_device.py")).args([(world.port + 7).to_string(), world.id.clone()]),
    )
    .await
    .ok();
    assert_eq!(world.bodies("readings", 2).await, ["qos 0", "qos 1"]);
}

#[tokio::test]
async fn the_documented_permissions_suffice_and_no_password_is_shown() {
    let mut world = World::new().await;
    world.mapping(&world.simple("classic", "100%").await);
    let (user, url) = (world.id.clone(), world.url(world.port));
    let grant = async |world: &World, write: &str, read: &str| {
        let pattern = |extra: &str| format!(r"^(hopgate[.-].*{extra})$");
        world
            .api(
                Method::PUT,
                &format!("permissions/VHOST/{user}"),
                json!({"configure": pattern(""), "write": pattern(write), "read": pattern(read)}),
            )
            .await;
    };
    world.api(Method::PUT, &format!("users/{user}"), json!({"password": "s3cr:et", "tags": "monitoring"})).await;
    world.env.push(("RABBITMQ_URL", url.replace("guest:guest", &format!("{user}:wr0ng"))));
    let refused = world.hopgate("apply --yes").await.expect(1, "password");
    world.env.push(("RABBITMQ_URL", url.replace("guest:guest", &format!("{user}:s3cr%3Aet"))));

    grant(&world, "|q", "|q|x").await;
    world.hopgate("apply --yes").await.ok();
    let gateway = world.start("--log-level trace --json").await;
    gateway.await_ready(true).await;
    world.cutover("q sqs").await;
    grant(&world, "", "|q").await;
    world.publish("x", "a", "confidential").await;
    eventually("it is forwarded", async || world.sqs_depth("q").await == 1).await;
    world.status().await;
    grant(&world, "|q", "|q|x").await;
    world.hopgate("rollback q --yes").await.expect(0, "Returned 1 message");

    assert!(gateway.log().lines().all(|line| serde_json::from_str::<Json>(line).is_ok()));
    for shown in [refused.stderr, gateway.log(), gateway.get("status").await.1, gateway.get("metrics").await.1] {
        assert!(["wr0ng", "s3cr", "confidential"].iter().all(|secret| !shown.contains(secret)), "{shown}");
    }
    world.api(Method::DELETE, &format!("users/{user}"), Json::Null).await;
}

#[tokio::test]
async fn a_stalled_node_is_noticed_by_heartbeats_and_left_for_the_next() {
    let world = World::new().await;
    let relay = Relay::start(world.port, &[]).await;
    world.mapping(&world.simple("classic", "100%").await);
    world.edit(
        "${RABBITMQ_URL}",
        &format!("['{}?heartbeat=2', '{}']\n  timeout: 2s", world.url(relay.port), world.url(world.port)),
    );
    let _gateway = world.gateway().await;
    relay.stall(true);
    world.publish("x", "a", "moved on").await;
    assert_eq!(world.bodies("q", 1).await, ["moved on"]);
}

#[tokio::test]
async fn an_alarm_a_consumer_timeout_and_a_restart_need_no_restart_of_hopgate() {
    let stack = OwnStack::start(40, 1).await;
    stack.shorten_consumer_timeout().await;
    let world = World::on(stack.port).await;
    world.proxy.absorb(0);
    world.apply(&world.simple("quorum", "sqs").await).await;

    // Parking has to wait for the alarm to end. The message behind it does not.
    world.publish("x", "a", vec![b'a'; 300_000]).await;
    world.publish("x", "a", "0").await;
    stack.run(&["ctl", "set_vm_memory_high_watermark", "0.00001"]).await;
    let gateway = world.start("").await;
    eventually("the small one is sent", async || world.proxy.accepted("q") == ["0"]).await;
    stack.run(&["ctl", "set_vm_memory_high_watermark", "0.6"]).await;
    eventually("the large one is parked", async || world.ready("hopgate.parked").await > 0).await;

    world.proxy.inject(Fault::Stall);
    world.publish("x", "a", "1").await;
    gateway.await_log("timed out").await;
    world.proxy.inject(Fault::None);
    eventually("it is sent after all", async || world.proxy.accepted("q") == ["0", "1"]).await;

    gateway.await_ready(true).await;
    stack.run(&["crash", "0"]).await;
    gateway.await_ready(false).await;
    stack.run(&["up"]).await;
    gateway.await_ready(true).await;
    world.publish("x", "a", "2").await;
    eventually("consuming has resumed", async || world.proxy.accepted("q").contains(&"2".into())).await;
}
