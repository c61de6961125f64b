//! Formats on a tap, expiry, and what a mirror can see.

use std::time::Duration;

use hopgate::{format::Format, message::Property};

use crate::support::*;

#[tokio::test]
async fn a_tap_gives_each_queue_its_format_and_parks_only_for_the_one_that_cannot_have_it() {
    let world = World::new().await;
    world.exchange("x", "fanout").await;
    let formats = ["celery", "spring", "raw", "dramatiq", "masstransit"];
    let queues =
        formats.map(|format| format!("  {format}: {{stage: sqs, format: {format}, bindings: [{{exchange: x}}]}}\n"));
    let gateway = world.run(&format!("exchanges: {{x: {{type: fanout}}}}\nqueues:\n{}", queues.concat())).await;
    let bodies = [&b"{}"[..], b"\xff"];
    for body in bodies {
        world.publish_with("x", "k", with_headers(json!({"task": "add"})), body).await;
    }
    gateway.await_metric("parked_messages_total", 1).await;
    for format in formats {
        let takes_binary = !["spring", "masstransit"].contains(&format);
        for envelope in world.receive(format, 1 + usize::from(takes_binary)).await {
            assert_eq!(envelope.remainder().unwrap().unwrap().format.unwrap_or("raw".into()), format);
            assert!(bodies.contains(&&Format::default().decode(&envelope).unwrap().message.body[..]));
        }
    }
    let parked = world.hopgate("parked list --json").await.expect(0, "cannot express it: its body is not text").json();
    assert_eq!(parked["messages"][0]["to"].as_array().unwrap().len(), 2);

    world.edit("format: spring", "format: dramatiq");
    world.hopgate("apply --yes").await.ok();
    world.hopgate("parked replay --yes").await.expect(3, "masstransit");
    assert_eq!(world.bodies("spring", 1).await, ["/w=="]);
    world.edit("format: raw", "format: symfony");
    world.hopgate("check").await.expect(2, "filters would drop");
}

#[tokio::test]
async fn a_rollback_keeps_what_is_left_of_an_expiration_and_the_broker_expires_the_rest() {
    let world = World::new().await;
    world.queue("dead").await;
    world.queue_with("otp", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})).await;
    let _gateway = world.run("queues: {otp: {stage: 100%, consumed: true}}").await;
    for (millis, body) in [("1500", "late"), ("600000", "in time")] {
        world.publish_with("", "otp", BasicProperties::default().with_expiration(millis.into()), body).await;
    }
    eventually("they are in SQS", async || world.sqs_depth("otp").await == 2).await;
    sleep(seconds(2.0)).await;
    // A consumer that is waiting would get even a message with no time left.
    let old = world.old_consumer("otp", Duration::ZERO).await;
    world.hopgate("rollback otp --yes").await.expect(0, "Returned 2 messages, of which 1 had expired");
    assert_eq!((old.stop().await, world.drain_bodies("dead").await), (vec!["in time".into()], vec!["late".into()]));
    assert!(world.names("queues", "hopgate.return").await.is_empty());

    world.cutover("otp 100%").await;
    world.publish_with("", "otp", BasicProperties::default().with_expiration("600000".into()), "again").await;
    eventually("it is in SQS", async || world.sqs_depth("otp").await == 1).await;
    world.hopgate("rollback otp --yes").await.ok();
    let left: u64 = world.drain("otp").await[0].text(Property::Expiration).unwrap().parse().unwrap();
    assert!((1..599_000).contains(&left), "{left}");
}

#[tokio::test]
async fn a_mirror_says_what_it_cannot_see_and_warns_of_requests_before_they_move() {
    let world = World::new().await;
    let _gateway = world.run(&world.simple("classic", "mirror").await).await;
    for number in 0..30 {
        let (exchange, key) = if number < 10 { ("x", "a") } else { ("", "q") };
        world.publish_with(exchange, key, BasicProperties::default().with_reply_to("answers".into()), "question").await;
    }
    eventually("status says so", async || world.hopgate("status").await.stdout.contains("cannot see 66% or more"))
        .await;
    world.hopgate("cutover q 5%").await.expect(2, "wait for a reply");
    eventually("the warning clears", async || !world.hopgate("status").await.stdout.contains("wait for a reply")).await;
}
