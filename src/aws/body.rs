//! The bodies of the two batch requests. The SDK's serialisers allocate for every field and grow
//! their output as they go, which makes them the largest cost of a send. The SDK still resolves, signs
//! and sends the request, and reads the reply.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};

use crate::{envelope::Data, request::Entry};

/// For each byte, what stands for it, and in the last place how many bytes that is.
type Escapes = [[u8; 8]; 256];

const fn escapes(json: bool) -> Escapes {
    const HEX: &[u8; 16] = b"0123456789ABCDEF";
    let (mut table, mut at) = ([[0; 8]; 256], 0);
    while at < 256 {
        let (byte, high, low) = (at as u8, HEX[at >> 4], HEX[at & 15]);
        table[at] = match (json, byte) {
            (true, b'"' | b'\\') => [b'\\', byte, 0, 0, 0, 0, 0, 2],
            (true, ..0x20) => [b'\\', b'u', b'0', b'0', high, low, 0, 6],
            (true, _) | (_, b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'.' | b'_' | b'~') => {
                [byte, 0, 0, 0, 0, 0, 0, 1]
            }
            _ => [b'%', high, low, 0, 0, 0, 0, 3],
        };
        at += 1;
    }
    table
}

static FORM: Escapes = escapes(false);
static JSON: Escapes = escapes(true);

struct Writer {
    bytes: Vec<u8>,
    escapes: &'static Escapes,
}

impl Writer {
    fn new(escapes: &'static Escapes, entries: &[&Entry]) -> Self {
        let estimate: usize = entries
            .iter()
            .map(|entry| entry.envelope.body.len() * 7 / 4 + entry.envelope.attributes.len() * 320 + 256)
            .sum();
        Self { bytes: Vec::with_capacity(estimate), escapes }
    }

    fn raw(&mut self, parts: &[&str]) -> &mut Self {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part.as_bytes()));
        self
    }

    /// Copies a whole table entry for each byte and keeps what counts, so there is no branch to mispredict.
    fn text(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        const CHUNK: usize = 64;
        let mut staged = [0; 8 * CHUNK + 8];
        for chunk in text.as_ref().chunks(CHUNK) {
            let mut length = 0;
            for &byte in chunk {
                let (escape, at) = (&self.escapes[usize::from(byte)], length % (8 * CHUNK));
                staged[at..at + 8].copy_from_slice(escape);
                length += usize::from(escape[7]);
            }
            self.bytes.extend_from_slice(&staged[..length]);
        }
        self
    }

    /// An attribute's value, after the name of the field that holds it.
    fn value(&mut self, data: &Data, separator: &str) -> &mut Self {
        match data {
            Data::Binary(bytes) => self.raw(&["BinaryValue", separator]).text(BASE64.encode(bytes)),
            _ => self.raw(&["StringValue", separator]).text(data.bytes()),
        }
    }
}

/// Entry ids, and positions in a form's lists.
pub const NUMBERS: [&str; 10] = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10"];

pub fn publish_batch(topic_arn: &str, entries: &[&Entry]) -> Vec<u8> {
    let mut form = Writer::new(&FORM, entries);
    form.raw(&["Action=PublishBatch&Version=2010-03-31&TopicArn="]).text(topic_arn);
    for (Entry { envelope, fifo }, id) in entries.iter().zip(NUMBERS) {
        let entry = "&PublishBatchRequestEntries.member.";
        form.raw(&[entry, id, ".Id=", id, entry, id, ".Message="]).text(&envelope.body);
        if let Some((group, deduplication)) = fifo {
            form.raw(&[entry, id, ".MessageGroupId="]).text(group);
            form.raw(&[entry, id, ".MessageDeduplicationId="]).text(deduplication);
        }
        for ((name, data), at) in envelope.attributes.iter().zip(NUMBERS) {
            let attribute = [entry, id, ".MessageAttributes.entry.", at];
            form.raw(&attribute).raw(&[".Name="]).text(&**name);
            form.raw(&attribute).raw(&[".Value.DataType=", data.type_name()]);
            form.raw(&attribute).raw(&[".Value."]).value(data, "=");
        }
    }
    form.bytes
}

pub fn send_message_batch(queue_url: &str, entries: &[&Entry]) -> Vec<u8> {
    let mut json = Writer::new(&JSON, entries);
    let comma = |position| if position == NUMBERS[0] { "" } else { "," };
    json.raw(&[r#"{"QueueUrl":""#]).text(queue_url).raw(&[r#"","Entries":["#]);
    for (Entry { envelope, fifo }, id) in entries.iter().zip(NUMBERS) {
        json.raw(&[comma(id), r#"{"Id":""#, id, r#"","MessageBody":""#]).text(&envelope.body);
        if let Some((group, deduplication)) = fifo {
            json.raw(&[r#"","MessageGroupId":""#])
                .text(group)
                .raw(&[r#"","MessageDeduplicationId":""#])
                .text(deduplication);
        }
        json.raw(&[r#"","MessageAttributes":{"#]);
        for ((name, data), at) in envelope.attributes.iter().zip(NUMBERS) {
            json.raw(&[comma(at), "\""]).text(&**name).raw(&[r#"":{"DataType":""#, data.type_name(), r#"",""#]);
            json.value(data, r#"":""#).raw(&[r#""}"#]);
        }
        json.raw(&["}}"]);
    }
    json.raw(&["]}"]);
    json.bytes
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::mpsc};

    use aws_sdk_sns::{config::Credentials, primitives::Blob, types as sns};
    use aws_sdk_sqs::types as sqs;
    use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
    use serde_json::Value as Json;

    use super::*;
    use crate::envelope::Envelope;

    fn entries(rng: &mut fastrand::Rng) -> Vec<Entry> {
        let entry = |rng: &mut fastrand::Rng| {
            let text: String =
                (0..rng.usize(1..300)).map(|_| if rng.bool() { rng.char(..'\u{80}') } else { rng.char(..) }).collect();
            let data = [Data::String, Data::Array, Data::Number, |text: String| Data::Binary(text.into())];
            let attributes =
                (0..rng.usize(1..=10)).map(|at| (format!("a.{at}").into(), data[rng.usize(..4)](text.clone())));
            let envelope = Envelope { body: text.clone().into(), attributes: attributes.collect() };
            Entry { envelope, fifo: rng.bool().then(|| (text.clone(), text)) }
        };
        (0..rng.usize(1..=10)).map(|_| entry(rng)).collect()
    }

    /// The entries as the SDK's types, which the two services spell alike.
    macro_rules! sdk_entries {
        ($service:ident, $entry:ident, $body:ident, $entries:expr) => {
            Some(Vec::from_iter($entries.iter().zip(NUMBERS).map(|(Entry { envelope, fifo }, id)| {
                let attributes = envelope.attributes.iter().map(|(name, data)| {
                    let value = $service::MessageAttributeValue::builder().data_type(data.type_name());
                    let value = match data {
                        Data::Binary(bytes) => value.binary_value(Blob::new(bytes.clone())),
                        _ => value.string_value(str::from_utf8(data.bytes()).unwrap()),
                    };
                    (name.to_string(), value.build().unwrap())
                });
                let (group, deduplication) = fifo.clone().unzip();
                let entry = $service::$entry::builder().id(id).$body(str::from_utf8(&envelope.body).unwrap());
                let entry = entry.set_message_group_id(group).set_message_deduplication_id(deduplication);
                entry.set_message_attributes(Some(attributes.collect())).build().unwrap()
            })))
        };
    }

    /// A form's fields, with each attribute's position replaced by its name, since the SDK's order is random.
    fn fields(form: &[u8]) -> BTreeMap<String, String> {
        let all: BTreeMap<_, _> = form_urlencoded::parse(form).into_owned().collect();
        let renamed = all.iter().map(|(key, value)| match key.split_once(".entry.") {
            None => (key.clone(), value.clone()),
            Some((entry, rest)) => {
                let (position, field) = rest.split_once('.').unwrap();
                (format!("{entry}.{}.{field}", all[&format!("{entry}.entry.{position}.Name")]), value.clone())
            }
        });
        renamed.collect()
    }

    #[tokio::test]
    async fn both_bodies_say_what_the_sdks_own_serialisers_say() {
        let config = aws_config::SdkConfig::builder()
            .behavior_version(aws_config::BehaviorVersion::latest())
            .region(aws_config::Region::new("eu-west-1"))
            .endpoint_url("http://127.0.0.1:9")
            .credentials_provider(aws_sdk_sns::config::SharedCredentialsProvider::new(Credentials::new(
                "a", "b", None, None, "test",
            )))
            .build();
        let (topics, queues) = (aws_sdk_sns::Client::new(&config), aws_sdk_sqs::Client::new(&config));
        let (mut rng, (captured, bodies)) = (fastrand::Rng::with_seed(1), mpsc::channel());
        // Takes the body, and stops the request before it is sent.
        let capture = move |request: HttpRequest| {
            captured.send(request.body().bytes().unwrap().to_vec()).unwrap();
            Err::<HttpRequest, _>(std::fmt::Error)
        };
        for _ in 0..100 {
            let entries = entries(&mut rng);
            let ours: Vec<_> = entries.iter().collect();

            let request = topics.publish_batch().topic_arn("a:b&c").set_publish_batch_request_entries(sdk_entries!(
                sns,
                PublishBatchRequestEntry,
                message,
                entries
            ));
            request.customize().map_request(capture.clone()).send().await.unwrap_err();
            assert_eq!(fields(&publish_batch("a:b&c", &ours)), fields(&bodies.try_iter().last().unwrap()));

            let request = queues.send_message_batch().queue_url("a/b").set_entries(sdk_entries!(
                sqs,
                SendMessageBatchRequestEntry,
                message_body,
                entries
            ));
            request.customize().map_request(capture.clone()).send().await.unwrap_err();
            let json = |body: Vec<u8>| serde_json::from_slice::<Json>(&body).unwrap();
            assert_eq!(json(send_message_batch("a/b", &ours)), json(bodies.try_iter().last().unwrap()));
        }
    }
}
