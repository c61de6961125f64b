//! Which parts of a message become attributes, and how the message is rebuilt from them.

use std::borrow::Cow;

use anyhow::{Context, bail};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use bytes::Bytes;

use super::{
    data::Data,
    deadline::Deadline,
    rest::{self, Remainder, Rest},
};
use crate::{
    attribute, contract,
    message::{Field, Message, Property, Value, Width},
};

/// The attributes left for properties and headers. The other four are always set aside, so that
/// the choice depends on neither the body nor the routing key.
pub const FREE_ATTRIBUTES: usize = contract::MAX_ATTRIBUTES - 4;
/// SQS refuses an empty body, so this stands in for it.
const EMPTY_BODY: &str = "-";
/// Stands in for the `hopgate_amqp` that a native producer does not set.
const NATIVE: &[u8] = br#"{"v":1,"delivery_mode":2}"#;

enum Candidate<'a> {
    Property(Property),
    Header(&'a str),
}

/// After pinned headers, these get the free attributes first. Other headers follow by name.
const PREFERRED: [Candidate<'static>; 8] = [
    Candidate::Property(Property::MessageId),
    Candidate::Property(Property::ContentType),
    Candidate::Property(Property::ContentEncoding),
    Candidate::Header("traceparent"),
    Candidate::Property(Property::CorrelationId),
    Candidate::Property(Property::Type),
    Candidate::Property(Property::ReplyTo),
    Candidate::Header("tracestate"),
];
/// These get what is left after the headers.
const LAST: [Candidate<'static>; 2] = [Candidate::Property(Property::Timestamp), Candidate::Property(Property::AppId)];

/// A message in the form that SNS and SQS carry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// Text that SQS allows.
    pub body: Bytes,
    pub attributes: Vec<(Cow<'static, str>, Data)>,
}

/// The value of `hopgate_to`. Labels need no escapes.
pub fn array<'a>(labels: impl IntoIterator<Item = &'a str>) -> String {
    let mut text = String::with_capacity(64);
    text.push('[');
    for label in labels {
        text.extend([if text.len() > 1 { ",\"" } else { "\"" }, label, "\""]);
    }
    text + "]"
}

impl Envelope {
    /// Wraps a message for the queues labelled `to`. Headers named in `pins` come first.
    pub fn encode<'a>(message: &Message, to: impl IntoIterator<Item = &'a str>, pins: &[String]) -> Self {
        Self::encode_within(message, to, pins, None, FREE_ATTRIBUTES)
    }

    pub(super) fn encode_within<'a>(
        message: &Message,
        to: impl IntoIterator<Item = &'a str>,
        pins: &[String],
        deadline: Option<Deadline>,
        free: usize,
    ) -> Self {
        let mut attributes = Vec::with_capacity(contract::MAX_ATTRIBUTES);
        attributes.push((attribute::TO.into(), Data::Array(array(to))));
        let (body, encoding) = match contract::body_text(&message.body) {
            Some("") => (EMPTY_BODY.into(), Some("empty")),
            Some(_) => (message.body.clone(), None),
            None => (BASE64.encode(&message.body).into(), Some("base64")),
        };
        attributes.extend(encoding.map(|name| (attribute::ENCODING.into(), Data::String(name.into()))));
        let key = contract::attribute_text(&message.routing_key);
        attributes.extend(key.map(|key| (attribute::ROUTING_KEY.into(), Data::String(key.into()))));

        let mut rest = Rest::of(message, key.is_none());
        rest.deadline = deadline;
        let names = message.headers.iter().filter_map(|(name, _)| str::from_utf8(name).ok());
        let candidates = (pins.iter().map(|name| Candidate::Header(name)))
            .chain(PREFERRED)
            .chain(names.map(Candidate::Header))
            .chain(LAST);
        let chosen = candidates.filter_map(|candidate| match candidate {
            Candidate::Property(property) => Some((property.name().into(), rest.take_property(property)?)),
            Candidate::Header(name) => rest.take_header(name).map(|data| (name.to_owned().into(), data)),
        });
        attributes.extend(chosen.take(free));
        attributes.push((attribute::AMQP.into(), Data::Binary(rest.to_json())));
        Self { body, attributes }
    }

    /// Shows the deadline to the consumer, if an attribute is free.
    pub fn show_deadline(&mut self, deadline: Option<Deadline>) {
        let has_room = self.attributes.len() < contract::MAX_ATTRIBUTES;
        if let Some(deadline) = deadline.filter(|_| has_room && self.attribute(attribute::EXPIRES_AT).is_none()) {
            self.attributes.push((attribute::EXPIRES_AT.into(), Data::String(deadline.text())));
        }
    }

    /// What `hopgate_amqp` says, if hopgate sent this. Beside a framework's body it is base64 text.
    pub fn remainder(&self) -> anyhow::Result<Option<Remainder>> {
        let json = match self.attribute(attribute::AMQP) {
            None => return Ok(None),
            Some(Data::String(text)) => &BASE64.decode(text).context("hopgate_amqp is damaged")?,
            Some(data) => data.bytes(),
        };
        rest::from_json(json).map(Some)
    }

    /// The size that AWS counts against its limit.
    pub fn size(&self) -> usize {
        let attributes = self.attributes.iter();
        self.body.len()
            + attributes.map(|(name, data)| name.len() + data.type_name().len() + data.bytes().len()).sum::<usize>()
    }

    pub fn attribute(&self, name: &str) -> Option<&Data> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, data)| data)
    }

    /// Rebuilds the message that `encode` was given. A native producer's message becomes a
    /// persistent one, with its attributes as the routing key, properties and headers.
    pub fn decode(&self) -> anyhow::Result<Message> {
        let Remainder { mut message, types, deadline, .. } =
            self.remainder()?.map_or_else(|| rest::from_json(NATIVE), Ok)?;
        message.body = match self.attribute(attribute::ENCODING).map(Data::bytes) {
            None => self.body.clone(),
            Some(b"empty") => Bytes::new(),
            Some(b"base64") => BASE64.decode(&self.body).context("its body is not base64")?.into(),
            Some(other) => bail!("its encoding {:?} is unknown", String::from_utf8_lossy(other)),
        };
        for (name, data) in &self.attributes {
            let bytes = Bytes::copy_from_slice(data.bytes());
            match (&**name, Property::named(name)) {
                (
                    attribute::TO
                    | attribute::ENCODING
                    | attribute::AMQP
                    | attribute::CLAIM_SIZE
                    | attribute::ROUTING_PATH,
                    _,
                ) => {}
                (name, _) if name.starts_with(attribute::ROUTING_TAIL) || name.starts_with(attribute::TYPED) => {}
                (attribute::EXPIRES_AT, _) if deadline.is_some_and(|deadline| deadline.text().as_bytes() == bytes) => {}
                (attribute::ROUTING_KEY, _) => message.routing_key = bytes,
                (_, Some(property)) if property.is_number() => {
                    message.set(property, Field::Number(str::from_utf8(&bytes)?.parse()?));
                }
                (_, Some(property)) => message.set(property, Field::Text(bytes)),
                (name, None) => {
                    let value = match (types.get(name), data) {
                        (Some(kind), _) => rest::typed(kind, &serde_json::from_slice(&bytes)?)?,
                        (None, Data::Binary(_)) => Value::Bytes(bytes),
                        (None, Data::Number(text)) => {
                            text.parse().map_or(Value::Text(bytes), |whole| Value::Int(Width::I64, whole))
                        }
                        (None, _) => Value::Text(bytes),
                    };
                    message.add_header(name.to_owned().into(), value);
                }
            }
        }
        Ok(message)
    }
}
