//! Dramatiq. Its SQS broker reads the same body in base64, and no attribute.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};

use super::{
    framework::{Clues, Codec, Framework, Machinery, Recognition},
    wire::persistent,
};
use crate::envelope::Envelope;

pub const FRAMEWORK: Framework = Framework {
    key: "dramatiq",
    title: "Dramatiq",
    codec: Some(Codec {
        encode: |message| match message.body.is_empty() {
            true => Err("its body is empty".into()),
            false => Ok(Envelope { body: BASE64.encode(&message.body).into(), attributes: Vec::new() }),
        },
        decode: |envelope| Ok(BASE64.decode(&envelope.body).ok().map(|body| persistent(body.into(), []))),
        passes_filters: true,
    }),
    // It looks for NAMESPACE_QUEUE.
    sqs_name: |prefix, queue| {
        if prefix.is_empty() || prefix.ends_with('_') { queue.into() } else { format!("_{queue}") }
    },
    // An actor's default time limit, for which a worker may hold a message.
    visibility_timeout: Some(std::time::Duration::from_secs(600)),
    recognise: |clues| Recognition::of(has_its_queues(clues, clues.queue), false),
    machinery: |clues| match clues.queue.rsplit_once('.').filter(|(queue, _)| has_its_queues(clues, queue))? {
        (_, "DQ") => Some(Machinery::Delay),
        (_, "XQ") => Some(Machinery::Failed),
        _ => None,
    },
    sends_by_name: true,
    worker: |prefix, _| {
        format!(
            "dramatiq.set_broker(dramatiq_sqs.SQSBroker(namespace={:?}, visibility_timeout=None))",
            prefix.strip_suffix('_').unwrap_or(prefix)
        )
    },
    delayed_work: "a message that is sent to RabbitMQ with a delay waits in the .DQ queue, which only an old worker empties; \
        keep one running until the producers have moved and that is empty. On SQS a delay is at most 15 minutes",
    ..Framework::USUAL
};

/// It always declares these three together.
fn has_its_queues(clues: &Clues, queue: &str) -> bool {
    ["", ".DQ", ".XQ"].iter().all(|ending| clues.has_queue(&format!("{queue}{ending}")))
}
