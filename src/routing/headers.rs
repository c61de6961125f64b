//! Bindings of a headers exchange.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::message::{Message, Value, Width};

/// A binding's `x-match`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Match {
    #[default]
    All,
    Any,
    AllWithX,
    AnyWithX,
}

impl Match {
    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Any => "any",
            Self::AllWithX => "all-with-x",
            Self::AnyWithX => "any-with-x",
        }
    }

    /// Whether the broker compares the binding's argument of this name with a header.
    pub fn compares(self, name: &str) -> bool {
        name != "x-match" && (matches!(self, Self::AllWithX | Self::AnyWithX) || !name.starts_with("x-"))
    }

    pub fn needs_all(self) -> bool {
        matches!(self, Self::All | Self::AllWithX)
    }
}

/// What a binding compares a header with.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, try_from = "Json")]
pub enum Scalar {
    /// Any value will do.
    Present,
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
}

impl TryFrom<Json> for Scalar {
    type Error = &'static str;

    fn try_from(json: Json) -> Result<Self, Self::Error> {
        match json {
            Json::Null => Ok(Self::Present),
            Json::Bool(value) => Ok(Self::Bool(value)),
            Json::Number(value) if value.is_i64() || value.is_f64() => Ok(Self::Number(value)),
            Json::String(value) => Ok(Self::Text(value)),
            _ => Err("a header is compared with text, a 64-bit number, true, false or null"),
        }
    }
}

impl Scalar {
    /// A header value that this matches.
    pub fn to_value(&self) -> Value {
        match self {
            Self::Present => Value::Void,
            Self::Bool(value) => Value::Bool(*value),
            Self::Text(text) => Value::text(text),
            Self::Number(number) => match number.as_i64() {
                Some(whole) => Value::Int(Width::I64, whole),
                None => Value::F64(number.as_f64().unwrap_or_default().to_bits()),
            },
        }
    }

    fn matches(&self, header: &Value, numbers: Numbers) -> bool {
        let loose = numbers == Numbers::Loose;
        let float = |wanted: &serde_json::Number, value| (loose || wanted.is_f64()) && wanted.as_f64() == Some(value);
        let whole = |wanted: &serde_json::Number, value: i128| match wanted.as_i128() {
            Some(wanted) => wanted == value,
            None => loose && float(wanted, value as f64),
        };
        match (self, header) {
            (Self::Present, _) => true,
            (Self::Bool(wanted), Value::Bool(value)) => wanted == value,
            (Self::Text(wanted), Value::Text(value) | Value::Bytes(value)) => wanted.as_bytes() == value,
            (Self::Number(wanted), Value::Int(_, value)) => whole(wanted, (*value).into()),
            (Self::Number(wanted), Value::F32(bits)) => float(wanted, f32::from_bits(*bits).into()),
            (Self::Number(wanted), Value::F64(bits)) => float(wanted, f64::from_bits(*bits)),
            (Self::Number(wanted), Value::Timestamp(seconds)) => {
                whole(wanted, i128::from(*seconds) * if loose { 1 } else { 1000 })
            }
            _ => false,
        }
    }
}

/// How the broker compares numbers in headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Numbers {
    /// From 3.13: `1` differs from `1.0`, and a timestamp counts in milliseconds.
    #[default]
    Strict,
    /// Up to 3.12: `1` equals `1.0`, and a timestamp counts in seconds.
    Loose,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeaderRule {
    #[serde(rename = "match")]
    pub mode: Match,
    pub headers: BTreeMap<String, Scalar>,
}

impl HeaderRule {
    /// Keeps only the headers that the broker compares, so that equal rules look equal.
    pub fn new(mode: Match, mut headers: BTreeMap<String, Scalar>) -> Self {
        headers.retain(|name, _| mode.compares(name));
        Self { mode, headers }
    }

    pub fn matches(&self, message: &Message, numbers: Numbers) -> bool {
        let mut results = self
            .headers
            .iter()
            .map(|(name, wanted)| message.header(name).is_some_and(|value| wanted.matches(value, numbers)));
        if self.mode.needs_all() { results.all(|matched| matched) } else { results.any(|matched| matched) }
    }
}

impl fmt::Display for HeaderRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of the headers {}", self.mode.name(), serde_json::json!(self.headers))
    }
}
