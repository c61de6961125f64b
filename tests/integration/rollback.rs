//! From SQS back into RabbitMQ: rollbacks and early producers.

use aws_sdk_sns::types::MessageAttributeValue;
use futures_util::future::join_all;
use hopgate::{
    message::{Field, Message, Property, Value, Width},
    rabbitmq::Publisher,
};

use crate::support::*;

#[tokio::test]
async fn a_rollback_returns_messages_whole_to_that_one_queue() {
    let world = World::new().await;
    let _gateway = world.run(&world.simple("classic", "100%").await).await;
    world.queue("twin").await;
    world.bind("twin", "x", "#").await;
    world.cutover("q sqs").await;
    let properties = with_headers(json!({"n": 7, "CC": ["twin"], "a b": [1]}))
        .with_user_id("guest".into())
        .with_priority(4)
        .with_expiration("600000".into());
    world.publish_with("x", "a.b", properties, b"\xff\0").await;
    eventually("it is in SQS", async || world.sqs_depth("q").await == 1).await;
    world.hopgate("rollback q").await.expect(2, "land behind the newer ones");
    world.hopgate("rollback q --yes").await.expect(0, "Returned 1 message");

    let (mut returned, mut twins) = (world.drain("q").await.remove(0), world.drain("twin").await);
    assert_eq!(returned.header("hopgate_user_id"), Some(&Value::text("guest")));
    assert!(hopgate::envelope::returned::unwrap(&mut returned));
    assert!(returned.text(Property::Expiration).unwrap().parse::<u64>().unwrap() < 600_000);
    returned.set_text(Property::Expiration, "600000");
    assert_eq!((returned, twins.len()), (twins.remove(0), 1));
    world.publish("x", "a", "bound again").await;
    assert_eq!((world.ready("q").await, world.sqs_depth("q").await), (1, 0));
    assert!(world.read("hopgate.yaml").contains("stage: rabbitmq"));
}

#[tokio::test]
async fn a_rollback_followed_at_once_by_a_cutover_loses_nothing() {
    for (order, name) in [("", "q"), ("    order_by: routing_key", "q.fifo")] {
        let world = World::new().await;
        let _gateway = world.run(&(world.simple("classic", "100%").await + order)).await;
        world
            .fill("x", 25, |number| {
                (format!("a.{}", number % 2), with_id(&number.to_string()), number.to_string().into())
            })
            .await;
        eventually("they are in SQS", async || world.sqs_depth(name).await == 25).await;
        world.hopgate("rollback q --yes").await.expect(0, "Returned 25 messages");
        world.cutover("q 100%").await;
        let again: Vec<_> = world.receive(name, 25).await.iter().map(|envelope| envelope.decode().unwrap()).collect();
        assert!(again.iter().all(|message| message.exchange == "x" && message.headers.is_empty()));
        let bodies: Vec<_> = again.iter().map(|message| String::from_utf8_lossy(&message.body).into_owned()).collect();
        assert!(order.is_empty() || Load::overtaken(&bodies, 2) == 0, "{bodies:?}");
        assert_eq!(world.status().await["warnings"], json!([]));
    }
}

#[tokio::test]
async fn what_reaches_no_queue_is_never_taken_for_confirmed_beside_other_batches() {
    let world = World::new().await;
    world.queue("q").await;
    let publisher = Publisher::new(&world.as_hopgate().connector, "test");
    let batch = async |number: usize| {
        let (queue, is_routed) = [("q", true), ("deleted", false)][number % 2];
        let messages = vec![Message { routing_key: queue.into(), ..Message::default() }; 10];
        let results = publisher.publish_all("", &messages, true).await;
        assert!(results.iter().all(|result| result.is_ok() == is_routed), "{queue}: {results:?}");
    };
    join_all((0..1000).map(&batch)).await;
}

#[tokio::test]
async fn a_rollback_says_what_it_could_not_return() {
    let world = World::new().await;
    let gateway = world.run(&world.simple("classic", "100%").await).await;
    world.cutover("q sqs").await;
    world.fill_numbers("x", 3).await;
    eventually("they are in SQS", async || world.sqs_depth("q").await == 3).await;
    gateway.stop().await;
    world.publish("x", "a", "in the tap").await;
    world.policy("short", "^q$", json!({"max-length": 2})).await;
    world.hopgate("rollback q --yes").await.expect(3, "length limit could drop");
    world.policy("short", "^q$", json!({"max-length": 100})).await;
    let held = world
        .sqs
        .receive_message()
        .queue_url(world.queue_url("q"))
        .visibility_timeout(600)
        .send()
        .await
        .unwrap()
        .messages
        .unwrap();
    world
        .hopgate("rollback q --yes")
        .await
        .expect(3, "a consumer holds 1")
        .expect(3, "still holds messages")
        .expect(3, "Returned 2");

    let release = world
        .sqs
        .change_message_visibility()
        .queue_url(world.queue_url("q"))
        .receipt_handle(held[0].receipt_handle().unwrap());
    release.visibility_timeout(0).send().await.unwrap();
    let _gateway = world.gateway().await;
    world.hopgate("rollback q --yes").await.expect(0, "Returned 2");
    assert_eq!(world.drain_bodies("q").await, ["0", "1", "2", "in the tap"]);
}

#[tokio::test]
async fn an_early_producer_reaches_the_consumers_on_both_sides_once() {
    let world = World::new().await;
    world.queue("old").await;
    let mapping = world.simple("classic", "sqs").await.replace("type: topic", "type: topic, inbound: true");
    world.bind("old", "x", "a.*").await;
    let gateway = world.run(&mapping).await;
    let value = |kind, text| MessageAttributeValue::builder().data_type(kind).string_value(text).build().unwrap();
    for number in 0..30 {
        let request = world
            .sns
            .publish()
            .topic_arn(world.topic_arn("x-inbound"))
            .message(number.to_string())
            .message_attributes("routing_key", value("String", "a.b"));
        request
            .message_attributes("n", value("Number", "7"))
            .message_attributes("type", value("String", "order"))
            .send()
            .await
            .unwrap();
    }
    world.receive("q", 30).await;
    gateway.stop().await;
    let old = world.drain("old").await;
    assert_eq!((old.len(), old[0].header("n")), (30, Some(&Value::Int(Width::I64, 7))));
    assert_eq!(
        (old[0].property(Property::Type), old[0].property(Property::DeliveryMode)),
        (Some(&Field::Text("order".into())), Some(&Field::Number(2)))
    );
    assert_eq!(
        (
            world.sqs_depth("x-inbound").await,
            &*world.sqs_attribute("x-inbound", "ApproximateNumberOfMessagesNotVisible").await
        ),
        (0, "0")
    );
}
