//! Spring AMQP to Spring Cloud AWS. The body is the same, and attributes become the listener's headers.

use super::{
    framework::{Codec, Framework, Recognition},
    wire::{add_other_headers, envelope, persistent, text_body, texts},
};
use crate::{
    attribute,
    envelope::Envelope,
    message::{Message, Property, Value},
};

pub const FRAMEWORK: Framework = Framework {
    key: "spring",
    title: "Spring",
    codec: Some(Codec { encode, decode, passes_filters: true }),
    recognise: |clues| {
        Recognition::of(["connectionfactory#", "springamqp#"].iter().any(|name| clues.clients.contains(name)), false)
    },
    is_request: |message| message.property(Property::ReplyTo).is_some(),
    worker: |_, queue| format!("@SqsListener(\"{queue}\")   // in place of @RabbitListener"),
    delayed_work: "a message in a wait queue of yours moves when it is due",
    ..Framework::USUAL
};

const CONTENT_TYPE: &str = "contentType";
const JAVA_TYPE: &str = "JavaType";
const TYPE_ID: &str = "__TypeId__";
/// Spring's names for properties.
const PROPERTIES: [(&str, Property); 3] = [
    (CONTENT_TYPE, Property::ContentType),
    ("amqp_messageId", Property::MessageId),
    ("amqp_correlationId", Property::CorrelationId),
];
/// Spring gives every message these itself, and fails on values of another kind.
const RESERVED: [&str; 2] = ["id", "timestamp"];

fn encode(message: &Message) -> Result<Envelope, String> {
    if message.text(Property::ContentType) == Some("application/x-java-serialized-object") {
        return Err("it is a serialized Java object, which Spring Cloud AWS does not read; use a JSON converter".into());
    }
    // An alias is no class, and the class of a container would lose the type of what it holds.
    let class = message.text_header(TYPE_ID).filter(|id| id.contains('.') && !id.starts_with("java."));
    let properties = PROPERTIES.into_iter().filter_map(|(name, property)| Some((name, message.text(property)?)));
    let key = str::from_utf8(&message.routing_key).map(|key| (attribute::ROUTING_KEY, key));
    let headers = message.text_headers().filter(|(name, _)| !RESERVED.contains(name));
    let (tracing, others): (Vec<_>, Vec<_>) = headers.partition(|(name, _)| *name == "traceparent");
    let attributes =
        class.map(|class| (JAVA_TYPE, class)).into_iter().chain(properties).chain(tracing).chain(key).chain(others);
    Ok(envelope(text_body(message)?, attributes))
}

fn decode(envelope: &Envelope) -> anyhow::Result<Option<Message>> {
    let mut message = persistent(envelope.body.clone(), []);
    message.set_text(Property::ContentType, "application/json");
    add_other_headers(&mut message, envelope);
    for (name, text) in texts(envelope) {
        match (name, PROPERTIES.iter().find(|(known, _)| *known == name)) {
            (_, Some((_, property))) => message.set_text(*property, text),
            (attribute::ROUTING_KEY, _) => message.routing_key = text.to_owned().into(),
            (JAVA_TYPE, _) if envelope.attribute(TYPE_ID).is_some() => {}
            _ => {
                message.add_header(if name == JAVA_TYPE { TYPE_ID } else { name }.to_owned().into(), Value::text(text))
            }
        }
    }
    Ok(Some(message))
}
