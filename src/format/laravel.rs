//! Laravel. Its SQS queue reads the same JSON, so it needs no format of its own.

use std::time::Duration;

use super::framework::{Framework, Machinery, Recognition};

pub const FRAMEWORK: Framework = Framework {
    key: "laravel",
    title: "Laravel",
    // Above a worker's default timeout of 60 s.
    visibility_timeout: Some(Duration::from_secs(90)),
    // It counts attempts by receives, and fails a job by itself when its tries are used up.
    max_receives: Some(1000),
    recognise: |clues| {
        let has_delays =
            (clues.queue_endings)(&format!("{}.delay.", clues.queue)).iter().any(|millis| is_delay(millis));
        Recognition::of(has_delays && (clues.clients.is_empty() || clues.clients.contains("amqplib")), false)
    },
    machinery: |clues| {
        let (queue, millis) = clues.queue.rsplit_once(".delay.")?;
        (is_delay(millis) && clues.has_queue(queue)).then_some(Machinery::Delay)
    },
    sends_by_name: true,
    worker: |_, queue| {
        format!("QUEUE_CONNECTION=sqs\nSQS_PREFIX=https://sqs.REGION.amazonaws.com/ACCOUNT\nSQS_QUEUE={queue}")
    },
    delayed_work: "a delayed job waits in RabbitMQ and moves when it is due. A job's attempts start again on SQS",
    ..Framework::USUAL
};

/// Its delays are whole seconds.
fn is_delay(millis: &str) -> bool {
    millis.parse::<u64>().is_ok_and(|millis| millis % 1000 == 0)
}
