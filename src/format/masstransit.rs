//! MassTransit. The body is the same on SQS, and the attribute `Content-Type` chooses the deserializer.

use super::{
    framework::{Codec, Framework, Machinery, Recognition},
    wire::{add_other_headers, envelope, persistent, text_body, texts},
};
use crate::{
    envelope::Envelope,
    message::{Message, Property},
};

pub const FRAMEWORK: Framework = Framework {
    key: "masstransit",
    title: "MassTransit",
    codec: Some(Codec { encode, decode, passes_filters: true }),
    recognise: |clues| {
        let has_its_queues = (clues.has_name)(&format!("{}_skipped", clues.queue));
        let has_its_shape = clues.exchanges.contains(&clues.queue);
        let is_in_use = (clues.has_name)("MassTransit:") || (clues.has_name)(&format!("{}_error", clues.queue));
        Recognition::of(
            clues.clients.contains("masstransit") || has_its_shape && has_its_queues,
            has_its_shape && is_in_use,
        )
    },
    // Each of its queues has a fanout of the same name.
    machinery: |clues| match clues.queue.rsplit_once('_').filter(|_| clues.exchanges == [clues.queue])? {
        (endpoint, "error" | "skipped") if clues.has_queue(endpoint) => Some(Machinery::Failed),
        (start, id) => (start.ends_with("_bus") && id.len() == BUS_ID_CHARS).then_some(Machinery::Control),
    },
    is_request: |message| {
        let envelope = || serde_json::from_slice::<Request>(&message.body).ok();
        message.header("RequestId").is_some() || message.property(Property::ReplyTo).is_some() || envelope().is_some()
    },
    worker: |_, queue| {
        format!(
            "x.UsingAmazonSqs((context, sqs) => sqs.ReceiveEndpoint(\"{queue}\", endpoint => {{\n    endpoint.ConfigureConsumeTopology = false;\n    endpoint.ConfigureConsumers(context);\n}}));"
        )
    },
    delayed_work: "a scheduled message moves when RabbitMQ delivers it. On SQS a delay is at most 15 minutes",
    ..Framework::USUAL
};

/// The random end of the name of a process's own queue.
const BUS_ID_CHARS: usize = 26;
const CONTENT_TYPE: &str = "Content-Type";
const ENVELOPE: &str = "application/vnd.masstransit+json";
/// Without an envelope in the body, this header says what the message is.
const MESSAGE_TYPE: &str = "MT-MessageType";

/// An envelope that has one is a request.
#[derive(serde::Deserialize)]
struct Request<'a> {
    #[serde(rename = "requestId")]
    _id: &'a str,
}

fn encode(message: &Message) -> Result<Envelope, String> {
    let header = |name| Some((name, message.text_header(name)?));
    let content_type = message.text(Property::ContentType).or(message.text_header(CONTENT_TYPE)).unwrap_or(ENVELOPE);
    let ids = [("MessageId", Property::MessageId), ("CorrelationId", Property::CorrelationId)];
    let ids = ids.map(|(name, property)| header(name).or(message.text(property).map(|id| (name, id))));
    let needed = [Some((CONTENT_TYPE, content_type)), header(MESSAGE_TYPE)].into_iter().flatten();
    let envelope =
        envelope(text_body(message)?, needed.clone().chain(ids.into_iter().flatten()).chain(message.text_headers()));
    match needed.into_iter().find(|(name, _)| envelope.attribute(name).is_none()) {
        Some((name, _)) => Err(format!("its {name} cannot be an attribute")),
        None => Ok(envelope),
    }
}

fn decode(envelope: &Envelope) -> anyhow::Result<Option<Message>> {
    let text = |names: &[&str]| texts(envelope).find(|(name, _)| names.contains(name)).map(|(_, text)| text);
    let mut message = persistent(envelope.body.clone(), texts(envelope));
    add_other_headers(&mut message, envelope);
    message.set_text(Property::ContentType, text(&[CONTENT_TYPE, "ContentType"]).unwrap_or(ENVELOPE));
    text(&["MessageId"]).inspect(|id| message.set_text(Property::MessageId, id));
    text(&["CorrelationId"]).inspect(|id| message.set_text(Property::CorrelationId, id));
    Ok(Some(message))
}
