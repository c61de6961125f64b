//! What release 0.1 stored opens whole. `release-0.1.json` is a recording of what that release's binary
//! left in RabbitMQ and in LocalStack, with `q` at `sqs`, `copied` at `mirror` and `work` at `100%`.

use std::collections::HashMap;

use aws_sdk_sqs::types::MessageAttributeValue;
use hopgate::message::{Field, Property, Value};
use reqwest::Method;

use crate::support::*;

fn texts(attributes: &Json) -> HashMap<String, String> {
    serde_json::from_value(attributes.clone()).unwrap()
}

/// Puts the mapping, the broker's objects and the AWS resources in place, and returns the recording.
pub async fn restore_first_release(world: &World) -> Json {
    let stored: Json = serde_json::from_str(&include_str!("release-0.1.json").replace("release1", &world.id)).unwrap();
    world.write("hopgate.yaml", stored["mapping"].as_str().unwrap());
    world.api(Method::POST, "definitions/VHOST", stored["definitions"].clone()).await;
    world.sns.create_topic().name(format!("{}-x", world.id)).send().await.unwrap();
    // In reverse, so that a dead-letter queue comes before its source.
    for (name, attributes) in stored["sqs_queues"].as_object().unwrap().iter().rev() {
        let attributes = texts(attributes).into_iter().map(|(key, value)| (key.as_str().into(), value));
        world.sqs.create_queue().queue_name(name).set_attributes(Some(attributes.collect())).send().await.unwrap();
    }
    for (queue, attributes) in stored["subscriptions"].as_object().unwrap() {
        let request = world.sns.subscribe().topic_arn(world.topic_arn("x")).protocol("sqs").endpoint(queue);
        request.set_attributes(Some(texts(attributes))).send().await.unwrap();
    }
    stored
}

#[tokio::test]
async fn the_mapping_the_state_and_all_messages_of_the_first_release_open() {
    let world = World::new().await;
    let mut stored = restore_first_release(&world).await;
    stored["parked"]["routing_key"] = "".into();
    world.api(Method::POST, "exchanges/VHOST/hopgate.parked/publish", stored["parked"].take()).await;
    world.publish("x", "a", "in the tap").await;
    world.publish("x", "b", "copy").await;
    world.publish("", "work", "job").await;

    // A new gateway needs no `apply` first.
    let gateway = world.start("").await;
    gateway.await_ready(true).await;
    for (queue, body) in [("q", "in the tap"), ("copied-mirror", "copy"), ("work", "job")] {
        assert_eq!(world.bodies(queue, 1).await, [body]);
    }
    world.hopgate("parked list").await.expect(0, "m-2").expect(0, "it may have come by BCC");
    world.hopgate("parked replay --to q --yes").await.expect(0, "Replayed 1 message");
    assert_eq!(world.bodies("q", 1).await, ["parked"]);

    let changes = world.hopgate("apply --yes --json").await.ok().json()["changes"].to_string();
    assert!(changes.contains("hopgate.drift.q, which is no longer used"), "{changes}");
    assert_eq!(changes.matches("\"aws\"").count(), changes.matches(": Policy\"").count(), "only plain HTTP is refused");
    world.hopgate("plan").await.ok();

    let mut request = world
        .sqs
        .send_message()
        .queue_url(world.queue_url("q"))
        .message_body(stored["sqs_message"]["Body"].as_str().unwrap());
    for (name, value) in stored["sqs_message"]["MessageAttributes"].as_object().unwrap() {
        let mut value = texts(value);
        let attribute = MessageAttributeValue::builder()
            .set_data_type(value.remove("DataType"))
            .set_string_value(value.remove("StringValue"));
        let attribute = attribute.set_binary_value(value.remove("BinaryValue").map(|text| text.into_bytes().into()));
        request = request.message_attributes(name, attribute.build().unwrap());
    }
    request.send().await.unwrap();
    world.hopgate("rollback q --yes").await.expect(0, "Returned 1 message");
    let returned = world.drain("q").await.remove(0);
    assert_eq!((&returned.body[..], &returned.routing_key[..]), (&b"\xff\0"[..], &b"a.b"[..]));
    assert_eq!(
        (returned.property(Property::Priority), returned.header("a b")),
        (Some(&Field::Number(3)), Some(&Value::text("c")))
    );
    assert_eq!(world.bindings_of("q").await, ["x a.#"]);
}
