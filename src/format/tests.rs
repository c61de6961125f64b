use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::*;
use crate::{
    attribute, contract,
    envelope::{Data, Deadline, Envelope, Room, tests::message},
    message::{Message, Property, Value},
};

fn send(format: Format, message: &Message) -> Result<Envelope, String> {
    let (deadline, room) =
        (Deadline::of(message, || 1_800_000_000_000), Room { max_bytes: 1 << 16, bucket: Some("b") });
    let sending = Sending { to: &["q"], queue: "q", is_filtered: format.passes_filters(), pins: &[], deadline, room };
    format.encode(message, &sending).map(|(envelope, _)| envelope)
}

fn named(key: &str) -> Format {
    key.parse().unwrap()
}

fn text_of<'a>(envelope: &'a Envelope, name: &str) -> &'a str {
    str::from_utf8(envelope.attribute(name).unwrap_or_else(|| panic!("no {name}")).bytes()).unwrap()
}

fn with(body: &[u8], content_type: &str, headers: &[(&str, &str)]) -> Message {
    let mut message = wire::persistent(body.to_vec().into(), headers.iter().copied());
    message.set_text(Property::ContentType, content_type);
    message
}

fn from_others(body: &str, attributes: &[(&str, &str)]) -> Envelope {
    let attributes = attributes.iter().map(|(name, text)| ((*name).to_owned().into(), Data::String((*text).into())));
    Envelope { body: body.to_owned().into(), attributes: attributes.collect() }
}

#[test]
fn whatever_a_format_accepts_is_legal_and_comes_back_whole_whatever_the_format_is_by_then() {
    for format in Format::all() {
        let (rng, mut accepted) = (&mut Rng::with_seed(7), 0);
        for _ in 0..4000 {
            let mut original = message(rng);
            original.headers.truncate(rng.usize(..14));
            let Ok(envelope) = send(format, &original) else { continue };
            accepted += 1;
            let rebuilt = rng.choice(Vec::from_iter(Format::all())).unwrap().decode(&envelope).unwrap();
            assert_eq!(
                (&rebuilt.message, rebuilt.deadline),
                (&original, Deadline::of(&original, || 1_800_000_000_000))
            );
            assert!(!contract::body_text(&envelope.body).unwrap().is_empty() && envelope.attributes.len() <= 10);
            for (at, (name, data)) in envelope.attributes.iter().enumerate() {
                assert!(
                    contract::is_attribute_name(name)
                        && envelope.attributes[..at].iter().all(|(other, _)| other != name)
                );
                let is_safe =
                    !matches!(data, Data::String(text) if contract::attribute_text(text.as_bytes()).is_none());
                assert!(is_safe || !format.passes_filters(), "{format}: {name}");
            }
        }
        assert!(accepted > 1000, "{format} accepted {accepted}");
    }
}

/// As when a worker enqueues a retry in its own form.
#[test]
fn the_frameworks_own_form_alone_keeps_the_body_and_the_headers() {
    for format in Format::all().filter(|format| !format.is_raw()) {
        let rng = &mut Rng::with_seed(8);
        for _ in 0..1000 {
            let mut word = || String::from_iter((0..rng.usize(1..9)).map(|_| rng.alphanumeric()));
            let (body, names, value) =
                (format!("{{\"é\": \"{}\"}}", word()), [format!("a{}", word()), format!("b{}", word())], word());
            let original = with(body.as_bytes(), "application/json", &[(&names[0], &value), (&names[1], "2")]);
            let mut envelope = send(format, &original).unwrap();
            envelope.attributes.retain(|(name, _)| name != attribute::AMQP);
            let back = format.decode(&envelope).unwrap().message;
            assert_eq!(back.body, original.body);
            if format.key() != "dramatiq" {
                assert!(original.headers.iter().all(|header| back.headers.contains(header)), "{format}: {back:?}");
                assert_eq!(back.text(Property::ContentType), Some("application/json"));
            }
        }
    }
}

#[test]
fn celery_gets_its_envelope() {
    let mut task = with(b"\x80pickled", "application/x-python-serialize", &[("task", "add")]);
    task.add_header("timelimit".into(), Value::Array(vec![Value::Void, Value::F64(1.5_f64.to_bits())]));
    task.add_header("x-death".into(), Value::Timestamp(1));
    task.routing_key = "celery".into();
    let envelope: Json =
        serde_json::from_slice(&BASE64.decode(send(named("celery"), &task).unwrap().body).unwrap()).unwrap();
    assert_eq!(envelope["headers"], json!({"task": "add", "timelimit": [null, 1.5]}));
    assert_eq!(
        [&envelope["body"], &envelope["properties"]["delivery_info"]["routing_key"]],
        ["gHBpY2tsZWQ=", "celery"]
    );
    task.add_header("when".into(), Value::Timestamp(1));
    assert!(send(named("celery"), &task).unwrap_err().contains("\"when\""));
    assert_eq!(named("celery").decode(&from_others("not a task", &[])).unwrap().message.body, "not a task");
}

#[test]
fn a_celery_task_from_another_exchange_is_retried_by_its_queues_name_and_comes_back_as_it_was() {
    let task = Message { exchange: "tasks".into(), routing_key: "a.b".into(), ..with(b"[]", "application/json", &[]) };
    let sent = send(named("celery"), &task).unwrap();
    let envelope: Json = serde_json::from_slice(&BASE64.decode(&sent.body).unwrap()).unwrap();
    assert_eq!(envelope["properties"]["delivery_info"], json!({"exchange": "", "routing_key": "q"}));
    assert_eq!(named("celery").decode(&sent).unwrap().message, task);
}

#[test]
fn numbers_and_bytes_that_a_worker_enqueued_come_back_as_headers() {
    let attributes = vec![("tries".into(), Data::Number("3".into())), ("raw".into(), Data::Binary(vec![0xff]))];
    for format in ["spring", "masstransit"].map(named) {
        let back = format.decode(&Envelope { body: "{}".into(), attributes: attributes.clone() }).unwrap().message;
        assert!(matches!(back.header("tries"), Some(Value::Int(_, 3))), "{format}");
        assert_eq!(back.header("raw"), Some(&Value::Bytes(vec![0xff].into())), "{format}");
    }
}

#[test]
fn masstransit_gets_its_content_type_and_for_raw_json_the_message_type() {
    let mut raw = with(b"{}", "application/json", &[("MT-MessageType", "urn:message:Shop:Paid")]);
    (0..12).for_each(|at| raw.add_header(format!("A{at}").into(), Value::text("v")));
    raw.set_text(Property::MessageId, "7");
    let envelope = send(named("masstransit"), &raw).unwrap();
    assert_eq!(
        ["Content-Type", "MT-MessageType", "MessageId"].map(|name| text_of(&envelope, name)),
        ["application/json", "urn:message:Shop:Paid", "7"]
    );
    assert!(send(named("masstransit"), &with(b"\xff", "application/vnd.masstransit+bson", &[])).is_err());
    let is_request = |body: &str| named("masstransit").is_request(&with(body.as_bytes(), "", &[]));
    assert!(is_request(r#"{"requestId": "1"}"#) && !is_request(r#"{"requestId": null, "responseAddress": null}"#));
}

#[test]
fn nservicebus_gets_every_header_and_each_of_its_forms_is_read() {
    let (format, types) = (named("nservicebus"), "NServiceBus.EnclosedMessageTypes");
    let mut message =
        with(b"", "application/json", &[(types, "Shop.Paid, Shop;Shop.IEvent"), ("NServiceBus.SagaId", "s")]);
    message.set_text(Property::MessageId, "7");
    message.set_text(Property::ReplyTo, "Sales");
    let envelope = send(format, &message).unwrap();
    let headers: Json = serde_json::from_str(text_of(&envelope, "NServiceBus.AmazonSQS.Headers")).unwrap();
    assert_eq!([&headers["NServiceBus.MessageId"], &headers["NServiceBus.SagaId"]], ["7", "s"]);
    assert!(envelope.body == "empty message" && !format.is_request(&message));

    let wrapped = json!({"Headers": {types: "Shop.Paid, Shop", "none": null}, "Body": "e30="}).to_string();
    for native in [from_others(&wrapped, &[]), from_others("{}", &[("MessageTypeFullName", "Shop.Paid")])] {
        let back = format.decode(&native).unwrap().message;
        assert_eq!((&back.body[..], back.text(Property::Type)), (&b"{}"[..], Some("Shop.Paid")));
    }
    assert!(format.decode(&from_others(r#"{"Headers": {}, "Body": "", "S3BodyKey": "k"}"#, &[])).is_err());
}

#[test]
fn spring_and_symfony_get_their_types_and_nothing_that_they_would_fail_on() {
    let order = with(b"{}", "application/json", &[("__TypeId__", "shop.Order"), ("id", "7"), ("type", r"App\Order")]);
    let envelope = send(named("spring"), &order).unwrap();
    assert_eq!(
        (text_of(&envelope, "JavaType"), text_of(&envelope, "contentType"), envelope.attribute("id")),
        ("shop.Order", "application/json", None)
    );
    assert!(send(named("spring"), &with(b"text", "application/x-java-serialized-object", &[])).is_err());

    let headers: Json =
        serde_json::from_str(text_of(&send(named("symfony"), &order).unwrap(), "X-Symfony-Messenger")).unwrap();
    assert_eq!(headers["type"], r"App\Order");
    let serialized = with(b"O:1:\x01}", "text/plain", &[]);
    let envelope = send(named("symfony"), &serialized).unwrap();
    assert_eq!(
        (&envelope.body[..], named("symfony").decode(&envelope).unwrap().message),
        (&b"TzoxOgF9"[..], serialized)
    );
}

#[test]
fn a_large_body_is_refused_where_no_worker_could_fetch_it() {
    for format in Format::all() {
        let result = send(format, &with(&[b'x'; 70_000], "text/plain", &[]));
        assert_eq!(result.is_err_and(|why| why.contains("S3")), !format.is_raw());
    }
}

#[test]
fn a_deadline_never_takes_the_place_of_a_header() {
    let mut message = with(b"otp", "text/plain", &[]);
    message.set_text(Property::Expiration, "3000");
    let shown = "2027-01-15T08:00:03.000Z";
    assert_eq!(text_of(&send(Format::default(), &message).unwrap(), "expires_at"), shown);
    message.add_header("expires_at".into(), Value::text(shown));
    assert_eq!(Format::default().decode(&send(Format::default(), &message).unwrap()).unwrap().message, message);
}
