//! NServiceBus. All headers go as JSON in one attribute. A body that is not text goes in the transport's
//! other form: a JSON body with the headers, and the payload in base64.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    framework::{Codec, Framework, Machinery, Recognition},
    wire::{persistent, text_body, texts, with_json},
};
use crate::{
    contract,
    envelope::Envelope,
    message::{Message, Property},
};

pub const FRAMEWORK: Framework = Framework {
    key: "nservicebus",
    title: "NServiceBus",
    codec: Some(Codec { encode, decode, passes_filters: false }),
    recognise: |clues| {
        let is_endpoint = (clues.has_name)("nsb.") && clues.exchanges.contains(&clues.queue);
        Recognition::of(clues.clients.contains("nservicebus") || is_endpoint, false)
    },
    machinery: |clues| match clues.queue {
        "nsb.v2.verify-stream-flag-enabled" => Some(Machinery::Control),
        name => is_for_delays(name).then_some(Machinery::Delay),
    },
    delivers_delayed: is_for_delays,
    worker: |prefix, _| {
        format!("endpointConfiguration.UseTransport(new SqsTransport {{ QueueNamePrefix = \"{prefix}\" }});")
    },
    delayed_work: "a delayed message or a timeout waits in RabbitMQ's delay levels, and moves when it is due",
    ..Framework::USUAL
};

const HEADERS: &str = "NServiceBus.AmazonSQS.Headers";
const TYPES: &str = "NServiceBus.EnclosedMessageTypes";
const EMPTY: &str = "empty message";
/// The headers that its RabbitMQ transport also writes to, and reads from, a property.
const PROPERTIES: [(&str, Property); 5] = [
    ("NServiceBus.MessageId", Property::MessageId),
    ("NServiceBus.CorrelationId", Property::CorrelationId),
    ("NServiceBus.ContentType", Property::ContentType),
    ("NServiceBus.ReplyToAddress", Property::ReplyTo),
    (TYPES, Property::Type),
];

fn is_for_delays(name: &str) -> bool {
    name.starts_with("nsb.delay-") || name.starts_with("nsb.v2.delay-")
}

type Headers = BTreeMap<String, Option<String>>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Wrapped {
    headers: Headers,
    body: Option<String>,
    #[serde(skip_serializing)]
    s3_body_key: Option<String>,
}

fn encode(message: &Message) -> Result<Envelope, String> {
    let properties = PROPERTIES.into_iter().filter_map(|(name, property)| Some((name, message.text(property)?)));
    let headers: Headers =
        properties.chain(message.text_headers()).map(|(name, text)| (name.into(), Some(text.into()))).collect();
    match text_body(message) {
        _ if message.body.is_empty() => with_json(EMPTY.into(), HEADERS, &headers),
        Ok(body) if body != EMPTY => with_json(body, HEADERS, &headers),
        _ => {
            let wrapped = Wrapped { headers, body: Some(BASE64.encode(&message.body)), s3_body_key: None };
            let body = serde_json::to_vec(&wrapped).map_err(|error| error.to_string())?;
            contract::body_text(&body).ok_or("a header has a character that SQS forbids")?;
            Ok(Envelope { body: body.into(), attributes: Vec::new() })
        }
    }
}

fn decode(envelope: &Envelope) -> anyhow::Result<Option<Message>> {
    let text = |wanted| texts(envelope).find(|(name, _)| *name == wanted).map(|(_, text)| text);
    let plain = || if envelope.body == EMPTY { Bytes::new() } else { envelope.body.clone() };
    let mut is_in_s3 = text("S3BodyKey").is_some();
    let (headers, body): (Headers, _) = if let Some(json) = text(HEADERS) {
        (serde_json::from_str(json).context("its NServiceBus headers are damaged")?, plain())
    } else if let Some(kind) = text("MessageTypeFullName") {
        ([(TYPES.into(), Some(kind.into()))].into(), plain())
    } else {
        let Ok(Wrapped { headers, body, s3_body_key }) = serde_json::from_slice(&envelope.body) else {
            return Ok(None);
        };
        is_in_s3 |= s3_body_key.is_some_and(|key| !key.is_empty());
        let body = body.filter(|body| body != EMPTY).unwrap_or_default();
        (headers, BASE64.decode(body).context("its NServiceBus body is not base64")?.into())
    };
    ensure!(!is_in_s3 && !headers.contains_key("S3BodyKey"), "NServiceBus has put its body in S3");
    let header = |name: &str| headers.get(name)?.as_deref();
    let mut message = persistent(body, headers.keys().filter_map(|name| Some((name.as_str(), header(name)?))));
    for (name, property) in PROPERTIES {
        // A property holds 255 bytes, and so only the first type, without its assembly.
        let text =
            header(name).map(|text| if name == TYPES { text.split([',', ';']).next().unwrap_or(text) } else { text });
        text.filter(|text| text.len() < 256).inspect(|text| message.set_text(property, text));
    }
    Ok(Some(message))
}
