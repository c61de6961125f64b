//! Three nodes, of which one goes down.

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn a_mirror_refuses_no_publish_and_no_switch_goes_ahead_while_a_node_is_down() {
    let stack = OwnStack::start(60, 3).await;
    let mut world = World::on(stack.port).await;
    world.proxy.absorb(0);
    let mapping = world.simple("quorum", "mirror").await;
    world.typed_queue("r", "quorum").await;
    world.bind("r", "x", "b").await;
    world.mapping(&(mapping + "  r: {stage: 100%, bindings: [{exchange: x, key: b}]}"));

    world.policy("strict", "^hopgate.mirror", json!({"overflow": "reject-publish"})).await;
    world.hopgate("apply --yes").await.expect(3, "would refuse your publishes");
    world.api(Method::DELETE, "policies/VHOST/strict", Json::Null).await;

    // The tap is declared through the last node, which is then stopped.
    world.env.push(("RABBITMQ_URL", world.url(stack.ports()[2])));
    world.hopgate("apply --yes").await.ok();
    world.env.pop();
    let _gateway = world.gateway().await;
    stack.run(&["crash", "2"]).await;
    for number in 0..20 {
        assert!(world.publish("x", "a", number.to_string()).await.is_ack());
    }
    eventually("the copies arrive", async || world.proxy.accepted("q-mirror").len() >= 20).await;
    world.hopgate("cutover r sqs --yes").await.expect(3, "is unreachable");
    stack.run(&["up"]).await;
    world.cutover("r sqs").await;

    // The first release made classic mirror taps.
    let earlier = World::on(stack.port).await;
    crate::upgrade::restore_first_release(&earlier).await;
    earlier.hopgate("apply --yes").await.expect(0, "+ tap hopgate.mirror.x.");
    let taps = earlier.api(Method::GET, "queues/VHOST?columns=name,type", Json::Null).await;
    let mirrors = taps.as_array().unwrap().iter().filter(|queue| queue["name"].as_str().unwrap().contains(".mirror."));
    assert_eq!(Vec::from_iter(mirrors.map(|queue| &queue["type"])), ["quorum"]);
}
