//! Symfony Messenger. The body is the same on SQS, and all headers go as JSON in one attribute. A worker
//! deletes what it cannot decode, so nothing doubtful is sent.

use std::collections::BTreeMap;

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};

use super::{
    framework::{Codec, Framework, Machinery, Recognition},
    wire::{persistent, text_body, texts, with_json},
};
use crate::{
    attribute,
    envelope::{Data, Envelope},
    message::{Message, Property},
};

pub const FRAMEWORK: Framework = Framework {
    key: "symfony",
    title: "Symfony Messenger",
    codec: Some(Codec { encode, decode, passes_filters: false }),
    recognise: |clues| {
        let has_delays = clues.exchanges.iter().any(|exchange| (clues.has_name)(&format!("delay_{exchange}_")));
        let is_default = clues.queue == "messages" && clues.exchanges == ["messages"];
        let has_its_shape = clues.exchanges.contains(&clues.queue) && (clues.has_name)("delays");
        Recognition::of(has_delays || is_default, has_its_shape || clues.is_polled && !clues.exchanges.is_empty())
    },
    machinery: |clues| (clues.queue.starts_with("delay_") && clues.exchanges == ["delays"]).then_some(Machinery::Delay),
    worker: |_, queue| {
        format!("MESSENGER_TRANSPORT_DSN=https://sqs.REGION.amazonaws.com/ACCOUNT/{queue}?auto_setup=false")
    },
    delayed_work: "a delayed message or a retry waits in RabbitMQ and moves when it is due. On SQS a delay is at most 15 minutes",
    ..Framework::USUAL
};

const HEADERS: &str = "X-Symfony-Messenger";
const CONTENT_TYPE: &str = "Content-Type";
/// How the default serializer's output starts.
const PHP_OBJECT: &[u8] = b"O:";

fn encode(message: &Message) -> Result<Envelope, String> {
    let content_type = message.text(Property::ContentType).map(|kind| (CONTENT_TYPE, kind));
    let headers: BTreeMap<_, _> = content_type.into_iter().chain(message.text_headers()).collect();
    // The default serializer reads base64 too.
    let needs_base64 =
        text_body(message).is_err() && message.body.starts_with(PHP_OBJECT) && !headers.contains_key("type");
    let body = if needs_base64 { BASE64.encode(&message.body).into() } else { text_body(message)? };
    let mut envelope = with_json(body, HEADERS, &headers)?;
    envelope.attributes.extend(needs_base64.then(|| (attribute::ENCODING.into(), Data::String("base64".into()))));
    Ok(envelope)
}

fn decode(envelope: &Envelope) -> anyhow::Result<Option<Message>> {
    let mut headers: BTreeMap<String, String> =
        texts(envelope).map(|(name, text)| (name.into(), text.into())).collect();
    if let Some(json) = headers.remove(HEADERS) {
        headers.extend(serde_json::from_str::<BTreeMap<_, _>>(&json).context("its Symfony headers are damaged")?);
    }
    let body = match envelope.attribute(attribute::ENCODING) {
        Some(_) => BASE64.decode(&envelope.body).context("its body is not base64")?.into(),
        None => envelope.body.clone(),
    };
    let content_type = headers.remove(CONTENT_TYPE);
    let mut message = persistent(body, headers.iter().map(|(name, text)| (name.as_str(), text.as_str())));
    content_type.inspect(|kind| message.set_text(Property::ContentType, kind));
    Ok(Some(message))
}
