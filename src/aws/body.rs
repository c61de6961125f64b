//! The bodies of the two batch requests. The SDK's serialisers allocate for every field and grow
//! their output as they go, which makes them the largest cost of a send. The SDK still resolves, signs
//! and sends the request, and reads the reply.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};

use super::Entry;
use crate::envelope::Data;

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
    use std::collections::HashMap;

    use super::*;
    use crate::envelope::Envelope;

    #[test]
    fn any_text_reads_back_from_both_bodies() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text: String =
                (0..rng.usize(1..300)).map(|_| if rng.bool() { rng.char(..'\u{80}') } else { rng.char(..) }).collect();
            let attributes =
                vec![("s".into(), Data::String(text.clone())), ("b".into(), Data::Binary(text.clone().into()))];
            let entry = Entry {
                envelope: Envelope { body: text.clone().into(), attributes },
                fifo: Some((text.clone(), "d".into())),
            };
            let expected = [text.clone(), text.clone(), text.clone(), BASE64.encode(&text)];

            let body = publish_batch("arn", &[&entry; 10]);
            let form: HashMap<_, _> = form_urlencoded::parse(&body).collect();
            let fields = [
                "Message",
                "MessageGroupId",
                "MessageAttributes.entry.1.Value.StringValue",
                "MessageAttributes.entry.2.Value.BinaryValue",
            ];
            assert_eq!(fields.map(|field| &*form[&*format!("PublishBatchRequestEntries.member.10.{field}")]), expected);
            assert_eq!(form.len(), 3 + 10 * 10);

            let json: serde_json::Value = serde_json::from_slice(&send_message_batch("url", &[&entry; 10])).unwrap();
            let fields =
                ["MessageBody", "MessageGroupId", "MessageAttributes/s/StringValue", "MessageAttributes/b/BinaryValue"];
            assert_eq!(
                fields.map(|field| json.pointer(&format!("/Entries/9/{field}")).unwrap().as_str().unwrap()),
                expected
            );
        }
    }
}
