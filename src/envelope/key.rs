//! The part of a message that orders it or identifies it.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{
    contract,
    message::{Field, Message, Property, Value},
};

/// The group of every message that has no key.
const NO_KEY: &str = "hopgate-no-key";
const KEYS: &str = "routing_key, message_id, correlation_id, header:NAME or json:/path/to/field";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(extend("examples" = ["message_id", "correlation_id", "routing_key", "header:NAME", "json:/path"]))]
pub enum Key {
    RoutingKey,
    Property(Property),
    Header(String),
    /// A JSON Pointer into the body.
    Json(String),
}

impl Key {
    /// The key's value, which is empty if the message has none.
    pub fn of<'a>(&self, message: &'a Message) -> Cow<'a, [u8]> {
        match self {
            Self::RoutingKey => message.routing_key[..].into(),
            Self::Property(property) => match message.property(*property) {
                Some(Field::Text(text)) => text[..].into(),
                _ => Cow::default(),
            },
            Self::Header(name) => match message.header(name) {
                Some(Value::Text(text) | Value::Bytes(text)) => text[..].into(),
                Some(Value::Int(_, number)) => number.to_string().into_bytes().into(),
                _ => Cow::default(),
            },
            Self::Json(pointer) => {
                match serde_json::from_slice::<Json>(&message.body).unwrap_or_default().pointer(pointer) {
                    None | Some(Json::Null) => Cow::default(),
                    Some(Json::String(text)) => text.clone().into_bytes().into(),
                    Some(other) => other.to_string().into_bytes().into(),
                }
            }
        }
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, argument) = text.split_once(':').unwrap_or((text, ""));
        match (kind.to_lowercase().as_str(), argument.trim()) {
            ("routing_key", "") => Ok(Self::RoutingKey),
            ("message_id", "") => Ok(Self::Property(Property::MessageId)),
            ("correlation_id", "") => Ok(Self::Property(Property::CorrelationId)),
            ("header", name) if !name.is_empty() => Ok(Self::Header(name.into())),
            ("json", pointer) if pointer.starts_with('/') => Ok(Self::Json(pointer.into())),
            _ => Err(format!("{text:?} is not a part of a message\nwrite {KEYS}")),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RoutingKey => f.write_str("routing_key"),
            Self::Property(property) => f.write_str(property.name()),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Json(pointer) => write!(f, "json:{pointer}"),
        }
    }
}

crate::as_text!(Key);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(extend("examples" = ["queue", "none", "routing_key", "message_id", "header:NAME", "json:/path"]))]
pub enum OrderBy {
    /// A queue opts out of its exchange's order.
    None,
    Queue,
    Key(Key),
}

impl OrderBy {
    /// A legal FIFO group id that is the same for every message with the same key.
    pub fn group(&self, message: &Message) -> String {
        let Self::Key(key) = self else {
            return "queue".into();
        };
        match &*key.of(message) {
            [] => NO_KEY.into(),
            key if contract::is_group_id(key) => String::from_utf8_lossy(key).into(),
            key => crate::hex_digest(key),
        }
    }
}

impl FromStr for OrderBy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "none" => Ok(Self::None),
            "queue" => Ok(Self::Queue),
            _ => text
                .parse()
                .map(Self::Key)
                .map_err(|_| format!("{text:?} is not an ordering key\nwrite queue, none, {KEYS}")),
        }
    }
}

impl fmt::Display for OrderBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Queue => f.write_str("queue"),
            Self::Key(key) => key.fmt(f),
        }
    }
}

crate::as_text!(OrderBy);
