//! Pieces that several formats use.

use bytes::Bytes;

use crate::{
    attribute, contract,
    envelope::{Data, Envelope},
    message::{Field, Message, Property, Value, Width},
};

/// hopgate adds `hopgate_to`, `hopgate_amqp` and `expires_at`.
pub const OWN_ATTRIBUTES: usize = contract::MAX_ATTRIBUTES - 3;

/// The body, for a framework that reads it as it is.
pub fn text_body(message: &Message) -> Result<Bytes, String> {
    match contract::body_text(&message.body) {
        Some("") => Err("its body is empty".into()),
        Some(_) => Ok(message.body.clone()),
        None => Err("its body is not text that SQS allows".into()),
    }
}

/// With the first of the attributes that fit, and that would survive SNS's filters.
pub fn envelope<'a>(body: Bytes, attributes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Envelope {
    let mut envelope = Envelope { body, attributes: Vec::new() };
    for (name, text) in attributes {
        let is_free = envelope.attributes.len() < OWN_ATTRIBUTES && envelope.attribute(name).is_none();
        let is_legal = name == attribute::ROUTING_KEY || attribute::suits_header(name);
        if is_free && is_legal && contract::attribute_text(text.as_bytes()).is_some() {
            envelope.attributes.push((name.to_owned().into(), Data::String(text.into())));
        }
    }
    envelope
}

/// With one attribute that holds JSON.
pub fn with_json(body: Bytes, name: &'static str, json: &impl serde::Serialize) -> Result<Envelope, String> {
    let text = serde_json::to_string(json).map_err(|error| error.to_string())?;
    contract::body_text(text.as_bytes()).ok_or("a header has a character that SQS forbids")?;
    Ok(Envelope { body, attributes: vec![(name.into(), Data::String(text))] })
}

/// The String attributes that are not hopgate's.
pub fn texts(envelope: &Envelope) -> impl Iterator<Item = (&str, &str)> {
    envelope.attributes.iter().filter_map(|(name, data)| match data {
        Data::String(text) if !name.starts_with("hopgate_") => Some((&**name, text.as_str())),
        _ => None,
    })
}

/// The Number and Binary attributes.
pub fn add_other_headers(message: &mut Message, envelope: &Envelope) {
    for (name, data) in &envelope.attributes {
        let value = match data {
            Data::Number(text) => {
                text.parse().map_or_else(|_| Value::text(text), |whole| Value::Int(Width::I64, whole))
            }
            Data::Binary(bytes) => Value::Bytes(bytes.clone().into()),
            _ => continue,
        };
        message.add_header(name.to_string().into(), value);
    }
}

pub fn persistent<'a>(body: Bytes, headers: impl IntoIterator<Item = (&'a str, &'a str)>) -> Message {
    let mut message = Message { body, ..Message::default() };
    message.set(Property::DeliveryMode, Field::Number(2));
    headers.into_iter().for_each(|(name, text)| message.add_header(name.to_owned().into(), Value::text(text)));
    message
}
