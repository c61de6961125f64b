//! Celery. Its SQS transport reads one JSON envelope in base64, which holds the body, the headers and the properties.

use std::time::Duration;

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Map, Value as Json, json};

use super::{
    framework::{Codec, Framework, Machinery, Recognition},
    wire::persistent,
};
use crate::{
    envelope::Envelope,
    message::{Field, Message, Property, Value, Width},
};

pub const FRAMEWORK: Framework = Framework {
    key: "celery",
    title: "Celery",
    codec: Some(Codec { encode, decode, passes_filters: true }),
    sqs_name: |_, queue| queue.replace('.', "-").replace(|c: char| c.is_ascii_punctuation() && c != '-', "_"),
    visibility_timeout: Some(Duration::from_secs(30 * 60)),
    recognise: |clues| {
        let is_in_use = ["celery.pidbox", "celeryev", "reply.celery.pidbox"].into_iter().any(clues.has_name);
        let has_its_client = clues.clients.contains("py-amqp");
        // By default each queue has a direct exchange of its own name.
        let has_its_shape = clues.exchanges.iter().any(|exchange| [clues.queue, "celery"].contains(exchange));
        Recognition::of(
            clues.queue == "celery" || is_in_use && has_its_client,
            has_its_client || is_in_use && has_its_shape,
        )
    },
    machinery: |clues| match clues.queue {
        name if name.ends_with("celery.pidbox") || name.split('.').next() == Some("celeryev") => {
            Some(Machinery::Control)
        }
        name => name.starts_with("celery_delayed_").then_some(Machinery::Delay),
    },
    delivers_delayed: |exchange| exchange.starts_with("celery_delayed_"),
    sends_by_name: true,
    retries_by_origin: true,
    worker: |prefix, _| {
        format!(
            "broker_url = \"sqs://\"\nbroker_transport_options = {{\"queue_name_prefix\": \"{prefix}\", \"region\": REGION}}"
        )
    },
    delayed_work: "a task with a countdown or an eta moves like any other, and a worker holds it until it is due; \
        keep that below visibility_timeout, or it runs again",
    ..Framework::USUAL
};

/// Those that are not in `properties` under their own name.
const CONTENT: [(Property, &str); 2] =
    [(Property::ContentType, "content-type"), (Property::ContentEncoding, "content-encoding")];

fn to_json(value: &Value) -> Option<Json> {
    Some(match value {
        Value::Void => Json::Null,
        Value::Bool(value) => json!(value),
        Value::Int(_, number) => json!(number),
        Value::F32(bits) => serde_json::Number::from_f64(f32::from_bits(*bits).into())?.into(),
        Value::F64(bits) => serde_json::Number::from_f64(f64::from_bits(*bits))?.into(),
        Value::Text(text) => str::from_utf8(text).ok()?.into(),
        Value::Array(items) => items.iter().map(to_json).collect::<Option<_>>()?,
        Value::Table(entries) => {
            let entries =
                entries.iter().map(|(name, value)| str::from_utf8(name).ok().map(String::from).zip(to_json(value)));
            Json::Object(entries.collect::<Option<_>>()?)
        }
        Value::Decimal(..) | Value::Timestamp(_) | Value::Bytes(_) => return None,
    })
}

fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::Void,
        Json::Bool(value) => Value::Bool(*value),
        Json::Number(number) => match number.as_i64() {
            Some(whole) => Value::Int(if i32::try_from(whole).is_ok() { Width::I32 } else { Width::I64 }, whole),
            None => Value::F64(number.as_f64().unwrap_or_default().to_bits()),
        },
        Json::String(text) => Value::text(text),
        Json::Array(items) => Value::Array(items.iter().map(from_json).collect()),
        Json::Object(entries) => {
            Value::Table(entries.iter().map(|(name, json)| (name.clone().into(), from_json(json))).collect())
        }
    }
}

fn encode(message: &Message) -> Result<Envelope, String> {
    let (mut headers, text) = (Map::new(), String::from_utf8_lossy);
    for (name, value) in &message.headers {
        match to_json(value) {
            Some(json) => _ = headers.insert(text(name).into(), json),
            // The broker's own, such as x-death, mean nothing to a worker.
            None if name.starts_with(b"x-") => {}
            None => return Err(format!("JSON has nothing like the value of the header {:?}", text(name))),
        }
    }
    let mut properties = json!({
        "body_encoding": "base64",
        "delivery_info": {"exchange": text(&message.exchange), "routing_key": text(&message.routing_key)},
        "delivery_tag": "",
    });
    let mut envelope = json!({"body": BASE64.encode(&message.body)});
    for (property, field) in
        Property::ALL.into_iter().filter_map(|property| Some((property, message.property(property)?)))
    {
        let place = match CONTENT.iter().find(|(content, _)| *content == property) {
            Some((_, name)) => &mut envelope[name],
            None => &mut properties[property.name()],
        };
        *place = match field {
            Field::Text(value) => text(value).into(),
            Field::Number(number) => json!(number),
        };
    }
    (envelope["headers"], envelope["properties"]) = (headers.into(), properties);
    Ok(Envelope { body: BASE64.encode(envelope.to_string()).into(), attributes: Vec::new() })
}

fn decode(envelope: &Envelope) -> anyhow::Result<Option<Message>> {
    let text = BASE64.decode(&envelope.body).unwrap_or_else(|_| envelope.body.to_vec());
    let json: Json = serde_json::from_slice(&text).unwrap_or_default();
    let properties = &json["properties"];
    let Some(body) = json["body"].as_str().filter(|_| properties["delivery_info"].is_object()) else { return Ok(None) };
    let body = match properties["body_encoding"] == "base64" {
        true => BASE64.decode(body).context("the body in its Celery envelope is not base64")?,
        false => body.into(),
    };
    let mut message = persistent(body.into(), []);
    [message.exchange, message.routing_key] = ["exchange", "routing_key"]
        .map(|name| properties["delivery_info"][name].as_str().unwrap_or_default().to_owned().into());
    for property in Property::ALL {
        let content = CONTENT.iter().find(|(content, _)| *content == property);
        match content.map_or(&properties[property.name()], |(_, name)| &json[name]) {
            Json::String(text) if !property.is_number() => message.set_text(property, text),
            number if property.is_number() => {
                _ = number.as_u64().inspect(|number| message.set(property, Field::Number(*number)))
            }
            _ => {}
        }
    }
    for (name, value) in json["headers"].as_object().into_iter().flatten() {
        message.add_header(name.clone().into(), from_json(value));
    }
    Ok(Some(message))
}
