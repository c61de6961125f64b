use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::{
    contract,
    message::{Field, MAX_NESTING, Message, Property, Raw, Value, Width},
};

fn bytes(rng: &mut Rng) -> Bytes {
    let pieces: [&[u8]; 14] = [
        b"a",
        b"b",
        b"7",
        b".",
        b"\"",
        b"\\",
        b"\t",
        b"\xff",
        b"\0",
        "😀".as_bytes(),
        b"AWS.",
        b"type",
        b"hopgate_to",
        b"routing_key",
    ];
    let choice = if rng.bool() { 3 } else { pieces.len() };
    (0..rng.usize(..3)).flat_map(|_| pieces[rng.usize(..choice)].to_vec()).collect()
}

fn value(rng: &mut Rng, depth: usize) -> Value {
    match rng.usize(..if depth < 2 { 16 } else { 14 }) {
        0 => Value::Void,
        1 => Value::Bool(rng.bool()),
        2 => Value::Int(Width::I8, rng.i8(..).into()),
        3 => Value::Int(Width::U32, rng.u32(..).into()),
        4 => Value::Int(Width::I64, rng.i64(..)),
        5 => Value::F32([rng.f32(), f32::NAN, f32::INFINITY][rng.usize(..3)].to_bits()),
        6 => Value::F64((rng.f64() * 1e300).to_bits()),
        7 => Value::Decimal(rng.u8(..), rng.u32(..)),
        8 => Value::Timestamp(rng.u64(..)),
        9 => Value::Bytes(bytes(rng)),
        14 => Value::Array((0..rng.usize(..3)).map(|_| value(rng, depth + 1)).collect()),
        15 => Value::Table((0..rng.usize(..3)).map(|_| (bytes(rng), value(rng, depth + 1))).collect()),
        _ => Value::Text(bytes(rng)),
    }
}

pub fn message(rng: &mut Rng) -> Message {
    let mut message = Message { exchange: bytes(rng), routing_key: bytes(rng), body: bytes(rng), ..Message::default() };
    for property in Property::ALL {
        if rng.usize(..3) == 0 {
            message
                .set(property, if property.is_number() { Field::Number(rng.u64(..)) } else { Field::Text(bytes(rng)) });
        }
    }
    (0..rng.usize(..14)).for_each(|_| message.add_header(bytes(rng), value(rng, 0)));
    message
}

fn names(envelope: &Envelope) -> Vec<&str> {
    envelope.attributes.iter().map(|(name, _)| &**name).collect()
}

#[test]
fn any_message_is_legal_and_can_be_rebuilt() {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..5000 {
        let original = message(rng);
        let envelope = Envelope::encode(&original, ["a", "b"], &["b".into()]);
        assert_eq!(envelope.decode().unwrap(), original);
        assert_eq!(envelope.attribute("hopgate_to"), Some(&Data::Array(r#"["a","b"]"#.into())));
        assert!(!contract::body_text(&envelope.body).unwrap().is_empty());
        let unique: std::collections::HashSet<_> = names(&envelope).into_iter().collect();
        assert!(unique.len() == envelope.attributes.len() && unique.len() <= 10);
        for (name, data) in &envelope.attributes {
            assert!(contract::is_attribute_name(name) && !data.bytes().is_empty());
            assert!(!matches!(data, Data::String(text) if text.contains(['"', '\\', '\t', '\0', '😀'])));
        }
    }
}

#[test]
fn pins_come_first_whatever_the_body() {
    let mut message = Message { routing_key: "k".into(), body: "text".into(), ..Message::default() };
    message.set(Property::MessageId, Field::Text("1".into()));
    (1..=12).for_each(|i| message.add_header(format!("h{i:02}").into(), Value::text("v")));
    let pins = ["h12".to_owned()];
    let chosen = ["routing_key", "h12", "message_id", "h01", "h02", "h03", "h04", "hopgate_amqp"];
    assert_eq!(names(&Envelope::encode(&message, ["q"], &pins))[1..], chosen);
    message.body = Bytes::from_static(b"\xff");
    assert_eq!(names(&Envelope::encode(&message, ["q"], &pins))[2..], chosen);
}

#[test]
fn format_one_is_stable() {
    let mut message = Message { exchange: "orders".into(), routing_key: "a\"b".into(), ..Message::default() };
    message.set(Property::DeliveryMode, Field::Number(2));
    message.add_header("n".into(), Value::Int(Width::I32, 5));
    message.add_header("my list".into(), Value::Array(vec![Value::Text(Bytes::from_static(b"\xff"))]));
    let stored = r#"{"v":1,"exchange":"orders","routing_key":"a\"b","delivery_mode":2,"headers":[["my list","array",[["text",{"base64":"/w=="}]]]],"types":{"n":"i32"}}"#;
    let envelope = Envelope::encode(&message, ["q"], &[]);
    assert_eq!(envelope.attribute("hopgate_amqp"), Some(&Data::Binary(stored.into())));
    assert_eq!(envelope.attribute("n"), Some(&Data::Number("5".into())));
    assert_eq!(envelope.decode().unwrap(), message);
}

#[test]
fn the_deepest_headers_can_be_rebuilt() {
    let mut message = Message::default();
    message
        .add_header("h".into(), (0..MAX_NESTING).fold(Value::Void, |inner, _| Value::Table(vec![("t".into(), inner)])));
    assert_eq!(Envelope::encode(&message, ["q"], &[]).decode().unwrap(), message);
}

#[test]
fn identity_needs_an_id_and_covers_the_content() {
    let identity = |message: &Message| Identity::of(message, &Key::Property(Property::MessageId), true);
    let mut message = Message { body: "b".into(), ..Message::default() };
    assert_eq!(identity(&message), None);
    message.set(Property::MessageId, Field::Text("".into()));
    assert_eq!(identity(&message), None);
    message.set(Property::MessageId, Field::Text("1".into()));
    let changed = |change: fn(&mut Message)| {
        let mut other = message.clone();
        change(&mut other);
        other.take_delivery_count();
        identity(&other) != identity(&message)
    };
    assert!(changed(|m| m.body = "c".into()));
    assert!(changed(|m| m.exchange = "x".into()));
    assert!(changed(|m| m.routing_key = "k".into()));
    assert!(changed(|m| m.set(Property::Type, Field::Text("refund".into()))));
    assert!(changed(|m| m.add_header("x-death".into(), Value::Array(vec![]))));
    assert!(!changed(|m| m.set(Property::Timestamp, Field::Number(5))));
    assert!(!changed(|m| m.add_header("x-delivery-count".into(), Value::Int(Width::I64, 2))));
    let identity = identity(&message).unwrap();
    assert_eq!(identity.delivery_id([1]), identity.delivery_id([1]));
    assert_ne!(identity.delivery_id([1]), identity.delivery_id([2]));
}

#[test]
fn group_ids_are_legal_stable_and_distinct() {
    let group = |key: &str| {
        let body = serde_json::json!({"account": {"id": key}}).to_string();
        "json:/account/id".parse::<OrderBy>().unwrap().group(&Message { body: body.into(), ..Message::default() })
    };
    let keys = ["a-1", "two words", "två", &"k".repeat(300), ""];
    assert_eq!(group("a-1"), "a-1");
    assert!(keys.iter().all(|key| contract::is_group_id(group(key).as_bytes()) && group(key) == group(key)));
    assert_eq!(keys.map(group).iter().collect::<std::collections::HashSet<_>>().len(), keys.len());
}

#[test]
fn a_parked_message_keeps_every_byte() {
    for size in [10, 140_000] {
        let original = Raw { head: vec![0xff; size].into(), body: "body".into() };
        let parked = Parked { reason: "why".into(), source: "q".into(), to: vec!["q".into()], original };
        assert_eq!(Parked::unwrap(&parked.clone().wrap()).unwrap(), parked);
    }
}

#[test]
fn a_damaged_attribute_is_an_error_and_never_a_panic() {
    let rng = &mut Rng::with_seed(6);
    let refused = (0..5000).filter(|_| {
        let mut envelope = Envelope::encode(&message(rng), ["q"], &[]);
        let Some((_, Data::Binary(json))) = envelope.attributes.last_mut() else { unreachable!() };
        let at = rng.usize(..json.len());
        json[at] = b"[]{}\",:-0a"[rng.usize(..10)];
        envelope.decode().is_err()
    });
    assert!(refused.count() > 1000);
}
