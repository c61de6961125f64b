//! Messages that break other bridges.

use hopgate::{
    envelope::{Data, Envelope, Parked},
    message::{Field, Property, Value},
};
use lapin::types::{AMQPValue, DecimalValue};
use reqwest::Method;

use crate::support::*;

/// The queue `taken` at 100% and the queue `tapped` at `sqs`, on the fanout exchange `x`. RabbitMQ's
/// queue `twin` gets the same.
async fn both_paths(world: &World, aws: &str) -> Gateway {
    world.exchange("x", "fanout").await;
    for queue in ["taken", "twin"] {
        world.queue(queue).await;
        world.bind(queue, "x", "").await;
    }
    let queue = |stage| format!("{{stage: {stage}, bindings: [{{exchange: x}}], pin_headers: [h12]}}");
    world
        .run(&format!(
            "{aws}exchanges: {{x: {{type: fanout}}}}\nqueues: {{taken: {}, tapped: {}}}",
            queue("100%"),
            queue("sqs")
        ))
        .await
}

fn text<'a>(envelope: &'a Envelope, name: &str) -> Option<&'a str> {
    envelope.attribute(name).map(|data| str::from_utf8(data.bytes()).unwrap())
}

fn awkward() -> Vec<(&'static str, &'static str, BasicProperties, Vec<u8>)> {
    let plain = BasicProperties::default;
    let mut typed = table(
        &json!({"x-death": [{"count": 2, "queue": "q", "routing-keys": ["a"]}], "void": null, "flag": true, "n": 7, "f": 1.5}),
    );
    typed.insert("decimal".into(), AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 }));
    typed.insert("bytes".into(), AMQPValue::ByteArray(vec![0, 255].into()));
    typed.insert("long".into(), AMQPValue::LongString(b"\0\x53\x73\xc0\xff".to_vec().into()));
    typed.insert("big".into(), AMQPValue::LongLongInt(i64::MIN));
    let twelve = Json::Object((1..=12).map(|at| (format!("h{at:02}"), json!("v"))).collect());
    let names = json!({":authority": "a", "AWS.x": "b", "a..b": "c", "my header": "d", "routing_key": "e", "hopgate_to": "[\"x\"]", "message_id": "f"});
    let all = plain()
        .with_content_type("text/plain".into())
        .with_content_encoding("utf-8".into())
        .with_delivery_mode(2)
        .with_priority(3);
    let all = all
        .with_correlation_id("c".into())
        .with_reply_to("r".into())
        .with_expiration("600000".into())
        .with_type("t".into())
        .with_user_id("guest".into());
    vec![
        ("binary", "k", plain(), b"\xff\xfe\0".into()),
        ("protobuf", "k", plain(), b"\x08\x01".into()),
        ("noncharacter", "k", plain(), b"a\xef\xbf\xbf".into()),
        (
            "gzip",
            "k",
            plain().with_content_encoding("gzip".into()),
            b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0".into(),
        ),
        ("empty", "", with_headers(json!({"blank": ""})), Vec::new()),
        ("text", "k", plain(), " a\r\nb & <c> %2F + 😀\n".into()),
        ("twelve", "k", with_headers(twelve), "b".into()),
        ("names", "k", with_headers(names), "b".into()),
        ("unsafe", "a\"b\\c\t😀", with_headers(json!({"q": "\"", "s": "\\", "t": "\t", "e": "😀"})), "b".into()),
        ("typed", "k", plain().with_headers(typed), "b".into()),
        ("millis", "k", plain().with_timestamp(1_700_000_000_000), "b".into()),
        ("all", "k", all.with_app_id("app".into()).with_cluster_id("c".into()), "b".into()),
        (
            "latin",
            "dev.~",
            plain().with_correlation_id("<~>".into()).with_headers(table(&json!({"<~>": 1}))),
            "b".into(),
        ),
    ]
}

#[tokio::test]
async fn awkward_messages_arrive_and_can_be_rebuilt_on_both_paths() {
    let world = World::new().await;
    let gateway = both_paths(&world, "").await;
    let relay = Relay::start(world.port, &[(b"<~>", b"\xff\0\x81"), (b"dev.~", b"dev.\xff")]).await;
    world.connect_through(relay.port).await;
    let cases = awkward();
    for (id, key, properties, body) in cases.clone() {
        world.publish_with("x", key, properties.with_message_id(id.into()), body).await;
    }
    // No AMQP client sends headers larger than a frame.
    let huge = json!({"routing_key": "k", "payload": "b", "payload_encoding": "string", "properties": {"message_id": "huge", "headers": {"a b": "v".repeat(140_000)}}});
    world.api(Method::POST, "exchanges/VHOST/x/publish", huge).await;

    let originals = world.drain("twin").await;
    let (taken, tapped) =
        tokio::join!(world.receive("taken", cases.len() + 1), world.receive("tapped", cases.len() + 1));
    let find = |all: &[Envelope], id: &str| {
        all.iter().find(|envelope| text(envelope, "message_id") == Some(id)).unwrap().clone()
    };
    for (original, id) in originals.iter().zip(cases.iter().map(|case| case.0).chain(["huge"])) {
        let [mut taken, mut tapped] = [find(&taken, id), find(&tapped, id)];
        assert_eq!([&taken.decode().unwrap(), &tapped.decode().unwrap()], [original; 2], "{id}");
        for envelope in [&mut taken, &mut tapped] {
            // Each path reads the clock for a deadline by itself.
            let has_deadline = envelope.attribute("expires_at").is_some();
            let may_differ = |name: &str| has_deadline && ["expires_at", "hopgate_amqp"].contains(&name);
            envelope.attributes.retain(|(name, _)| name != "hopgate_to" && !may_differ(name));
        }
        assert_eq!(taken, tapped, "{id} has one format on both paths");
    }
    let one = |id| find(&tapped, id);
    for (id, encoding) in [
        ("binary", Some("base64")),
        ("protobuf", Some("base64")),
        ("noncharacter", Some("base64")),
        ("gzip", Some("base64")),
        ("empty", Some("empty")),
        ("text", None),
    ] {
        assert_eq!(text(&one(id), "hopgate_encoding"), encoding, "{id}");
    }
    assert_eq!((one("binary").body, one("text").body), ("//4A".into(), cases[5].3.clone().into()));
    assert_eq!((text(&one("empty"), "routing_key"), text(&one("names"), "routing_key")), (None, Some("k")));
    assert_eq!((text(&one("twelve"), "h12"), text(&one("millis"), "timestamp")), (Some("v"), Some("1700000000000")));
    assert_eq!(one("typed").attribute("n"), Some(&Data::Number("7".into())));
    let [typed, latin] = ["typed", "latin"].map(|id| one(id).decode().unwrap());
    assert_eq!((typed.header("decimal"), typed.header("void")), (Some(&Value::Decimal(2, 1999)), Some(&Value::Void)));
    assert_eq!(latin.routing_key, b"dev.\xff"[..]);
    assert_eq!(latin.property(Property::CorrelationId), Some(&Field::Text(b"\xff\0\x81"[..].into())));
    assert!(!gateway.log().contains("WARN"), "no connection broke: {}", gateway.log());
}

#[tokio::test]
async fn large_messages_are_split_by_size_or_parked() {
    let world = World::new().await;
    let _gateway = both_paths(&world, "").await;
    world.fill("x", 10, |number| ("k".into(), BasicProperties::default(), vec![b'a' + number as u8; 200 * 1024])).await;
    tokio::join!(world.receive("taken", 10), world.receive("tapped", 10));

    // These fit SQS, and fit SNS only until they are encoded or get their attributes.
    world.publish("x", "k", vec![0xff; 200 * 1024]).await;
    world.publish("x", "k", vec![b'a'; 262_144]).await;
    world.fill("x", 10, |_| ("k".into(), BasicProperties::default(), vec![b'a'; 4 << 20])).await;
    world.publish("x", "k", "small").await;
    assert_eq!(world.bodies("tapped", 1).await, ["small"]);
    world.receive("taken", 3).await;
    world.await_ready("hopgate.parked", 22).await;
    let listed = world.hopgate("parked list --json").await.ok().json();
    let parked = listed["messages"].as_array().unwrap();
    assert!(parked.iter().all(|message| message["reason"].as_str().unwrap().contains("aws.bucket")));
    assert_eq!(parked.iter().filter(|message| message["to"] == json!(["tapped"])).count(), 12);

    // SQS itself takes the two smaller ones, and only the queue that missed them gets them.
    world.hopgate("parked replay --yes").await.expect(3, "Replayed 2 messages; 20 still parked");
    tokio::join!(world.receive("tapped", 2), world.receive("taken", 0));
}

#[tokio::test]
async fn a_long_replay_keeps_the_order_and_passes_what_must_stay() {
    let (world, count) = (World::new().await, 2500);
    world.proxy.absorb(1);
    world.queue("back").await;
    world.apply(&(world.simple("classic", "100%").await + "    order_by: routing_key\n  back: {}\n")).await;
    let to = |number: usize| [&["q"][..], &["q", "back"], &[], &["back", "gone"]][number % 4];
    world.park((0..count).map(|number| (to(number), number.to_string()))).await;
    world.proxy.inject(Fault::Poison("8"));
    world.hopgate("parked replay --yes").await.expect(3, "Replayed 1249 messages; 1251 still parked");

    let meant_for =
        |queue| (0..count).filter(move |number| to(*number).contains(&queue)).map(|number| number.to_string());
    let sent = Vec::from_iter(world.proxy.state().accepted.iter().map(|(_, body, _)| body.clone()));
    assert_eq!(sent, Vec::from_iter(meant_for("q").filter(|body| body != "8")));
    assert!(
        world
            .drain("back")
            .await
            .iter()
            .map(|message| &message.body[..])
            .eq(Vec::from_iter(meant_for("back")).iter().map(String::as_bytes))
    );
    world.proxy.inject(Fault::None);
    world.hopgate("parked replay --to back --yes").await.expect(3, "Replayed 626 messages; 625 still parked");
    assert_eq!((world.ready("back").await, world.proxy.state().accepted.len()), (625, 1250));
    world.await_ready("hopgate.parked", 625).await;
}

#[tokio::test]
async fn a_replay_to_a_fifo_queue_holds_back_the_batches_behind_a_failed_entry() {
    let world = World::new().await;
    world.proxy.absorb(1);
    world.apply(&(world.simple("classic", "100%").await + "    order_by: routing_key\n")).await;
    world.park((0..50).map(|number| (&["q"][..], number.to_string()))).await;
    world.proxy.inject(Fault::FailEntry("19", 1));
    world.hopgate("parked replay --yes").await.expect(3, "Replayed 19 messages; 31 still parked");
    world.await_ready("hopgate.parked", 31).await;
    let sent = Vec::from_iter(world.proxy.state().accepted.iter().map(|(_, body, _)| body.clone()));
    assert_eq!(sent, Vec::from_iter((0..19).map(|number| number.to_string())));
}

#[tokio::test]
async fn a_parked_message_stays_parked_whatever_its_properties() {
    let world = World::new().await;
    let _gateway = world.run(&world.simple("classic", "sqs").await).await;
    let user = &world.id;
    world.api(Method::PUT, &format!("users/{user}"), json!({"password": "p", "tags": ""})).await;
    world
        .api(Method::PUT, &format!("permissions/VHOST/{user}"), json!({"configure": "", "write": ".*", "read": ""}))
        .await;
    world.queue("elsewhere").await;
    let connection = lapin::Connection::connect(
        &world.url(world.port).replace("guest:guest", &format!("{user}:p")),
        Default::default(),
    )
    .await
    .unwrap();
    let properties =
        with_headers(json!({"CC": ["elsewhere"]})).with_expiration("1500".into()).with_user_id(user.as_str().into());
    let body = vec![b'a'; 300_000];
    connection
        .create_channel()
        .await
        .unwrap()
        .basic_publish("x".into(), "a".into(), Default::default(), &body, properties)
        .await
        .unwrap();
    world.await_ready("hopgate.parked", 1).await;
    sleep(seconds(2.0)).await;
    let original = Parked::unwrap(&world.drain("hopgate.parked").await[0]).unwrap().original.decode().unwrap();
    assert_eq!(
        (original.property(Property::UserId), &original.body[..]),
        (Some(&Field::Text(user.clone().into())), &body[..])
    );
    assert_eq!(world.ready("elsewhere").await, 0);
    world.api(Method::DELETE, &format!("users/{user}"), Json::Null).await;
}

#[tokio::test]
async fn a_message_that_expires_in_a_tap_or_nests_too_deep_is_parked() {
    let world = World::new().await;
    world.apply(&world.simple("classic", "sqs").await).await;
    world.publish_with("x", "a", BasicProperties::default().with_expiration("1".into()), "late").await;
    world.await_ready("hopgate.parked", 1).await;
    world.publish_with("x", "a", with_headers((0..40).fold(json!({}), |inner, _| json!({"h": inner}))), "deep").await;
    let _gateway = world.gateway().await;
    world.await_ready("hopgate.parked", 2).await;
    world.hopgate("parked list").await.expect(0, "expired").expect(0, "levels deep");
    world.hopgate("parked replay --yes").await.expect(3, "Replayed 1 message; 1 still parked");
    assert_eq!(world.bodies("q", 1).await, ["late"]);
}

#[tokio::test]
async fn a_message_that_expired_in_a_tap_is_replayed_to_a_queue_that_has_left_the_tap_since() {
    let world = World::new().await;
    world
        .apply(&(world.simple("classic", "sqs").await + "  other: {stage: sqs, bindings: [{exchange: x, key: a}]}"))
        .await;
    world.publish_with("x", "a", BasicProperties::default().with_expiration("1".into()), "late").await;
    world.await_ready("hopgate.parked", 1).await;
    world.queue("q").await;
    world.cutover("q 100%").await;
    world.hopgate("parked replay --yes").await.ok();
    assert_eq!([world.bodies("q", 1).await, world.bodies("other", 1).await], [["late"], ["late"]]);
}

#[tokio::test]
async fn by_default_a_message_that_is_published_again_arrives_again() {
    for (order, queue) in [("", "q"), ("    order_by: routing_key", "q.fifo")] {
        let world = World::new().await;
        let _gateway = world.run(&(world.simple("classic", "100%").await + order)).await;
        for state in ["on", "off", "on"] {
            world.publish_with("x", "a", with_id("device-7"), state).await;
        }
        eventually("the third is handled", async || world.ready("q").await == 0 && world.sqs_depth(queue).await >= 2)
            .await;
        assert_eq!(world.bodies(queue, 3).await, ["off", "on", "on"]);
    }
}

#[tokio::test]
async fn a_named_key_merges_only_the_same_id_with_the_same_content() {
    let world = World::new().await;
    world.exchange("y", "fanout").await;
    both_paths(&world, "").await.stop().await;
    world.edit("exchanges:", "gateway: {dedup: {key: message_id}}\nexchanges:");
    let gateway = world.gateway().await;
    world.bind("taken", "y", "").await;
    let died = |count| with_headers(json!({"x-death": [{"count": count}]})).with_message_id("1".into());
    for (properties, body) in [(BasicProperties::default(), "no id"), (with_id("1"), "same")] {
        tokio::join!(
            world.publish_with("x", "k", properties.clone(), body),
            world.publish_with("x", "k", properties, body)
        );
    }
    for (exchange, properties, body) in
        [("x", with_id("1"), "other"), ("x", died(1), "same"), ("x", died(2), "same"), ("y", with_id("1"), "same")]
    {
        world.publish_with(exchange, "k", properties, body).await;
    }
    assert_eq!(world.bodies("tapped", 6).await, ["no id", "no id", "other", "same", "same", "same"]);
    world.receive("taken", 7).await;
    assert_eq!(gateway.metric("deduplicated_messages_total").await, 2.0);
}

#[tokio::test]
async fn the_mapping_chooses_the_key_and_the_window() {
    let world = World::new().await;
    let _gateway = world
        .run(
            &(world.simple("classic", "100%").await
                + "gateway: {dedup: {key: 'header:op', content: false, window: 2s}}"),
        )
        .await;
    for (pause, body) in [(0.0, "first"), (0.0, "second"), (4.0, "third")] {
        sleep(seconds(pause)).await;
        world.publish_with("x", "a", with_headers(json!({"op": 7})), body).await;
    }
    assert_eq!(world.bodies("q", 2).await, ["first", "third"]);
}

#[tokio::test]
async fn amazons_extended_client_reads_a_large_message_from_each_queue() {
    let world = World::new().await;
    let s3 =
        aws_sdk_s3::Client::from_conf(aws_sdk_s3::config::Builder::from(&world.aws).force_path_style(true).build());
    let place = aws_sdk_s3::types::CreateBucketConfiguration::builder().location_constraint("eu-west-1".into()).build();
    s3.create_bucket().bucket(&world.id).create_bucket_configuration(place).send().await.unwrap();
    let mapping = format!(
        "  bucket: {}\n{}  r: {{stage: sqs, bindings: [{{exchange: x, key: 'a.#'}}]}}",
        world.id,
        world.simple("classic", "sqs").await
    );
    let _gateway = world.run(&mapping).await;
    let body = "größe ".repeat(5 << 17);
    assert_eq!(body.len(), 5 << 20);
    world.publish("x", "a", &body).await;
    // Each read deletes its object, as the Java client does by default.
    for queue in ["q", "r"] {
        let mut read = world.program(tool("clients", "python"));
        assert!(
            Ran::of(read.arg(project("tests/clients/extended_client.py")).arg(world.queue_url(queue)))
                .await
                .ok()
                .stdout
                == body
        );
    }
    world.fill("x", 10, |_| ("a".into(), BasicProperties::default(), vec![0xff; 4 << 20])).await;
    world.publish("x", "a", "small").await;
    assert_eq!(world.receive("q", 11).await.iter().filter(|envelope| envelope.claim().is_some()).count(), 10);
    assert_eq!(world.ready("hopgate.parked").await, 0);
}

#[tokio::test]
async fn a_topic_takes_larger_messages_where_the_mapping_asks() {
    let world = World::new().await;
    // LocalStack ignores the topic's size, so the proxy's contract is the judge.
    world.proxy.absorb(0);
    let _gateway = world
        .run(&world.simple("classic", "sqs").await.replace("type: topic", "type: topic, max_message_size: 1 MiB"))
        .await;
    world.fill("x", 3, |_| ("a".into(), BasicProperties::default(), vec![b'a'; 900_000])).await;
    eventually("all three are sent", async || world.proxy.accepted("q").len() == 3).await;
}
