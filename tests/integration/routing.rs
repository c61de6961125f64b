//! RabbitMQ's own routing is the oracle.

use aws_sdk_sns::types::MessageAttributeValue;
use fastrand::Rng;

use crate::support::*;

const KINDS: [&str; 4] = ["topic", "direct", "fanout", "headers"];

fn dotted(rng: &mut Rng, words: &[&str]) -> String {
    (0..rng.usize(..4)).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(".")
}

fn headers(rng: &mut Rng) -> Json {
    let values = [json!("v"), json!("1"), json!(1), json!(1.0), json!(true), json!(null)];
    Json::Object(
        (0..rng.usize(..3))
            .map(|_| (["g", "h", "x-i"][rng.usize(..3)].into(), values[rng.usize(..6)].clone()))
            .collect(),
    )
}

/// Declares an exchange of each type, and random queues. Each has a twin with the same bindings.
async fn random_topology(world: &World, rng: &mut Rng, stages: &[&str]) -> Vec<String> {
    let modes = if setting("RABBITMQ_VERSION").starts_with("3.8") {
        &["all", "any"][..]
    } else {
        &["all", "any", "all-with-x", "any-with-x"]
    };
    let (mut queues, mut sqs_names) = (json!({}), Vec::new());
    for kind in KINDS {
        world.exchange(kind, kind).await;
    }
    for (number, stage) in stages.iter().cycle().take(12).enumerate() {
        let (name, twin, mut bindings) = (format!("q{number}"), format!("twin{number}"), Vec::new());
        let real = if *stage == "sqs" { vec![&twin] } else { vec![&twin, &name] };
        for _ in 0..rng.usize(1..5) {
            let exchange = KINDS[[0, 0, 0, 0, 1, 1, 2, 3, 3, 3][rng.usize(..10)]];
            let (key, mode, wanted) =
                (dotted(rng, &["a", "b", "", "*", "#"]), modes[rng.usize(..modes.len())], headers(rng));
            let mut arguments = json!({});
            bindings.push(json!({"exchange": exchange, "key": key}));
            if exchange == "headers" {
                (arguments, bindings.last_mut().unwrap()["headers"]) = (wanted.clone(), wanted);
                (arguments["x-match"], bindings.last_mut().unwrap()["match"]) = (json!(mode), json!(mode));
            }
            for queue in &real {
                world.queue(queue).await;
                world.bind_with(queue, exchange, &key, &arguments).await;
            }
        }
        queues[&name] = json!({"stage": stage, "bindings": bindings});
        sqs_names.push(if *stage == "mirror" { name + "-mirror" } else { name });
    }
    let exchanges = Json::Object(KINDS.iter().map(|kind| ((*kind).into(), json!({"type": kind}))).collect());
    world.mapping(&format!("exchanges: {exchanges}\nqueues: {queues}"));
    sqs_names
}

#[tokio::test]
async fn each_sqs_queue_holds_what_rabbitmq_gave_its_twin() {
    for seed in 1..=3 {
        let (world, rng) = (World::new().await, &mut Rng::with_seed(seed));
        let queues = random_topology(&world, rng, &["mirror", "100%", "sqs"]).await;
        let _gateway = world.gateway().await;
        for number in 0..200 {
            let mut headers = headers(rng);
            if rng.usize(..4) == 0 {
                headers["CC"] = json!([dotted(rng, &["a", "b", ""]), "b"]);
            }
            world
                .publish_with(
                    KINDS[rng.usize(..4)],
                    &dotted(rng, &["a", "b", "", "*"]),
                    with_headers(headers),
                    number.to_string(),
                )
                .await;
        }
        let compare = queues.iter().enumerate().map(async |(number, queue)| {
            let expected = world.drain_bodies(&format!("twin{number}")).await;
            assert_eq!(world.bodies(queue, expected.len()).await, expected, "seed {seed}, {queue}");
            expected.len()
        });
        assert!(futures_util::future::join_all(compare).await.iter().sum::<usize>() > 100);
        assert_eq!(world.ready("hopgate.parked").await, 0);
        world.hopgate("plan").await.expect(0, "No changes");
    }
}

#[tokio::test]
async fn a_plain_sns_client_reaches_the_same_queues_with_no_gateway() {
    let (world, rng) = (World::new().await, &mut Rng::with_seed(4));
    let queues = random_topology(&world, rng, &["100%"]).await;
    world.hopgate("apply --yes").await.ok();
    let (notes, mut exchanges) = (world.hopgate("check --json").await.json()["notes"].take(), Vec::new());
    for number in 0..120 {
        let (exchange, key, mut headers) = (KINDS[rng.usize(..4)], dotted(rng, &["a", "b", ""]), headers(rng));
        headers.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        world.publish_with(exchange, &key, with_headers(headers.clone()), number.to_string()).await;
        let flags = headers.as_object().unwrap().iter().map(|(name, value)| format!("-H{name}:={value}"));
        let route = Ran::of(world.command("route --json").args([exchange, &key]).args(flags)).await.ok().json();
        let mut request = world.sns.publish().topic_arn(world.topic_arn(exchange)).message(number.to_string());
        for (name, value) in route["attributes"].as_object().unwrap() {
            let (kind, text) = value.as_str().map_or(("Number", value.to_string()), |text| ("String", text.into()));
            request = request.message_attributes(
                name,
                MessageAttributeValue::builder().data_type(kind).string_value(text).build().unwrap(),
            );
        }
        request.send().await.unwrap();
        exchanges.push((exchange, route["queues"].clone()));
    }
    let compare = queues.iter().enumerate().map(async |(number, queue)| {
        let mut expected = world.drain_bodies(&format!("twin{number}")).await;
        let routed =
            exchanges.iter().enumerate().filter(|(_, (_, queues))| queues.as_array().unwrap().contains(&json!(queue)));
        assert_eq!(routed.count(), expected.len(), "`route` and {queue}");
        let absent = |exchange: &str| {
            notes.as_array().unwrap().iter().any(|note| {
                note["about"] == *queue && note["text"].as_str().unwrap().contains(&format!("on \"{exchange}\""))
            })
        };
        expected.retain(|body| !absent(exchanges[body.parse::<usize>().unwrap()].0));
        assert_eq!(world.bodies(queue, expected.len()).await, expected, "{queue}");
        expected.len()
    });
    assert!(futures_util::future::join_all(compare).await.iter().sum::<usize>() > 80);
}

#[tokio::test]
async fn a_tap_follows_exchange_bindings_and_parks_what_it_cannot_explain() {
    let world = World::new().await;
    world.exchange("front", "fanout").await;
    let mapping = world
        .simple("classic", "sqs")
        .await
        .replace("{type: topic}", "{type: topic, bindings: [{exchange: front}]}\n  front: {type: fanout}");
    world
        .channel()
        .await
        .exchange_bind("x".into(), "front".into(), "".into(), Default::default(), Default::default())
        .await
        .unwrap();
    let _gateway = world.run(&mapping).await;
    world.publish("front", "a.b", "through").await;
    world.publish_with("x", "z", with_headers(json!({"BCC": ["a"]})), "blind").await;
    assert_eq!(world.receive("q", 1).await[0].decode().unwrap().exchange, "front");
    world.await_ready("hopgate.parked", 1).await;
    world.hopgate("parked replay --yes").await.expect(3, "--to");
    world.hopgate("parked replay --yes --to q").await.expect(0, "Replayed 1 message");
    assert_eq!(world.bodies("q", 1).await, ["blind"]);
}
