//! The `hopgate_amqp` attribute: as JSON, whatever no ordinary attribute carries.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use bytes::Bytes;
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::Value as Json;

use super::{Data, Deadline};
use crate::{
    attribute, contract,
    message::{Field, Message, Property, Table, Value, Width},
};

const FORMAT: u64 = 1;
const WIDTHS: [(Width, &str); 7] = [
    (Width::I8, "i8"),
    (Width::U8, "u8"),
    (Width::I16, "i16"),
    (Width::U16, "u16"),
    (Width::I32, "i32"),
    (Width::U32, "u32"),
    (Width::I64, "i64"),
];

/// A message, less the parts that were taken out as attributes.
pub struct Rest<'a> {
    message: &'a Message,
    with_key: bool,
    taken_properties: [bool; Property::ALL.len()],
    taken_headers: Vec<usize>,
    /// The types of the taken headers that are not text.
    types: BTreeMap<&'a str, &'static str>,
    pub deadline: Option<Deadline>,
    /// The framework whose form the body has, if it is not raw.
    pub format: Option<&'static str>,
}

/// What the attribute says.
pub struct Remainder {
    /// The part of the message that it holds.
    pub message: Message,
    /// The types of the headers that are attributes and not text.
    pub types: BTreeMap<String, String>,
    pub deadline: Option<Deadline>,
    pub format: Option<String>,
}

impl<'a> Rest<'a> {
    pub fn of(message: &'a Message, with_key: bool) -> Self {
        Self {
            message,
            with_key,
            taken_properties: Default::default(),
            taken_headers: Vec::new(),
            types: BTreeMap::new(),
            deadline: None,
            format: None,
        }
    }

    /// Takes the property out, if it would survive as an attribute.
    pub fn take_property(&mut self, property: Property) -> Option<Data> {
        let text = match self.message.property(property)? {
            Field::Text(text) => contract::attribute_text(text)?.to_owned(),
            // A timestamp is beyond the range of an SNS Number.
            Field::Number(number) => number.to_string(),
        };
        self.taken_properties[property as usize] = true;
        Some(Data::String(text))
    }

    /// Takes the header out, if it would survive as an attribute. Of several of one name, the last.
    pub fn take_header(&mut self, name: &str) -> Option<Data> {
        let headers = &self.message.headers;
        let at = headers.partition_point(|(key, _)| &key[..] <= name.as_bytes()).checked_sub(1)?;
        let (key, value) = &headers[at];
        if key != name.as_bytes() || self.taken_headers.contains(&at) || !attribute::suits_header(name) {
            return None;
        }
        let data = match value {
            Value::Text(text) => Data::String(contract::attribute_text(text)?.into()),
            Value::Int(_, number) if contract::NUMBERS.contains(number) => Data::Number(number.to_string()),
            Value::Int(_, number) => Data::String(number.to_string()),
            Value::Bool(value) => Data::String(value.to_string()),
            _ => return None,
        };
        if !matches!(value, Value::Text(_)) {
            self.types.insert(str::from_utf8(key).ok()?, type_name(value));
        }
        self.taken_headers.push(at);
        Some(data)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("every key is a string")
    }
}

impl Serialize for Rest<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let message = self.message;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("v", &FORMAT)?;
        map.serialize_entry("exchange", &Text(&message.exchange))?;
        if self.with_key && !message.routing_key.is_empty() {
            map.serialize_entry(attribute::ROUTING_KEY, &Text(&message.routing_key))?;
        }
        for property in Property::ALL.into_iter().filter(|&property| !self.taken_properties[property as usize]) {
            match message.property(property) {
                Some(Field::Text(value)) => map.serialize_entry(property.name(), &Text(value))?,
                Some(Field::Number(value)) => map.serialize_entry(property.name(), value)?,
                None => {}
            }
        }
        if self.taken_headers.len() < message.headers.len() {
            let left = message.headers.iter().enumerate().filter(|(at, _)| !self.taken_headers.contains(at));
            map.serialize_entry("headers", &Vec::from_iter(left.map(|(_, header)| table_entry(header))))?;
        }
        if !self.types.is_empty() {
            map.serialize_entry("types", &self.types)?;
        }
        if let Some(deadline) = self.deadline {
            map.serialize_entry(attribute::EXPIRES_AT, &deadline)?;
        }
        if let Some(format) = self.format {
            map.serialize_entry("format", format)?;
        }
        map.end()
    }
}

/// A string, or base64 in an object if the bytes are not UTF-8.
struct Text<'a>(&'a [u8]);

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.collect_map([("base64", BASE64.encode(self.0))]),
        }
    }
}

fn table_entry((name, value): &(Bytes, Value)) -> (Text<'_>, &'static str, Content<'_>) {
    (Text(name), type_name(value), Content(value))
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Void => "void",
        Value::Bool(_) => "bool",
        Value::Int(width, _) => WIDTHS[*width as usize].1,
        Value::F32(_) => "f32",
        Value::F64(_) => "f64",
        Value::Decimal(..) => "decimal",
        Value::Timestamp(_) => "timestamp",
        Value::Text(_) => "text",
        Value::Bytes(_) => "bytes",
        Value::Array(_) => "array",
        Value::Table(_) => "table",
    }
}

/// A header's value without its type.
struct Content<'a>(&'a Value);

impl Serialize for Content<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Void => serializer.serialize_unit(),
            Value::Bool(value) => value.serialize(serializer),
            Value::Int(_, number) => number.serialize(serializer),
            // As text, because JSON has no NaN or infinity.
            Value::F32(bits) => format!("{:?}", f32::from_bits(*bits)).serialize(serializer),
            Value::F64(bits) => format!("{:?}", f64::from_bits(*bits)).serialize(serializer),
            Value::Decimal(scale, digits) => (scale, digits).serialize(serializer),
            Value::Timestamp(seconds) => seconds.serialize(serializer),
            Value::Text(bytes) => Text(bytes).serialize(serializer),
            Value::Bytes(bytes) => BASE64.encode(bytes).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(|item| (type_name(item), Content(item)))),
            Value::Table(entries) => serializer.collect_seq(entries.iter().map(table_entry)),
        }
    }
}

pub fn from_json(bytes: &[u8]) -> anyhow::Result<Remainder> {
    let json: BTreeMap<String, Json> = serde_json::from_slice(bytes).context("hopgate_amqp is not a JSON object")?;
    ensure!(json.get("v") == Some(&FORMAT.into()), "hopgate_amqp has a format that only a later hopgate reads");
    let (mut message, mut types) = (Message::default(), BTreeMap::new());
    for (name, value) in &json {
        match (name.as_str(), Property::named(name)) {
            ("exchange", _) => message.exchange = read_text(value)?,
            (attribute::ROUTING_KEY, _) => message.routing_key = read_text(value)?,
            ("headers", _) => message.headers = read_table(value)?,
            ("types", _) => types = read(value)?,
            (_, Some(property)) if property.is_number() => message.set(property, Field::Number(read(value)?)),
            (_, Some(property)) => message.set(property, Field::Text(read_text(value)?)),
            _ => {}
        }
    }
    let (deadline, format) = (json.get(attribute::EXPIRES_AT).map(read), json.get("format").map(read));
    Ok(Remainder { message, types, deadline: deadline.transpose()?, format: format.transpose()? })
}

fn read<'a, T: serde::Deserialize<'a>>(json: &'a Json) -> anyhow::Result<T> {
    T::deserialize(json).context("hopgate_amqp is damaged")
}

fn read_text(json: &Json) -> anyhow::Result<Bytes> {
    Ok(match json.get("base64") {
        Some(encoded) => BASE64.decode(read::<&str>(encoded)?)?.into(),
        None => read::<String>(json)?.into(),
    })
}

fn read_list<T>(json: &Json, item: impl Fn(&Json) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
    json.as_array().context("hopgate_amqp is damaged")?.iter().map(item).collect()
}

fn read_table(json: &Json) -> anyhow::Result<Table> {
    read_list(json, |entry| Ok((read_text(&entry[0])?, typed(read(&entry[1])?, &entry[2])?)))
}

/// The header value with this type name and content.
pub fn typed(kind: &str, json: &Json) -> anyhow::Result<Value> {
    Ok(match kind {
        "void" => Value::Void,
        "bool" => Value::Bool(read(json)?),
        "f32" => Value::F32(read::<&str>(json)?.parse::<f32>()?.to_bits()),
        "f64" => Value::F64(read::<&str>(json)?.parse::<f64>()?.to_bits()),
        "decimal" => Value::Decimal(read(&json[0])?, read(&json[1])?),
        "timestamp" => Value::Timestamp(read(json)?),
        "text" => Value::Text(read_text(json)?),
        "bytes" => Value::Bytes(BASE64.decode(read::<&str>(json)?)?.into()),
        "array" => Value::Array(read_list(json, |item| typed(read(&item[0])?, &item[1]))?),
        "table" => Value::Table(read_table(json)?),
        _ => match WIDTHS.iter().find(|(_, name)| *name == kind) {
            Some((width, _)) => Value::Int(*width, read(json)?),
            None => bail!("the header type {kind:?} is unknown"),
        },
    })
}
