//! A queue's `format:`, and what hopgate adds to every framework's form so that the original can be rebuilt.

use std::{fmt, str::FromStr};

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    FRAMEWORKS,
    framework::{Clues, Codec, Framework, Machinery, Recognition},
};
use crate::{
    attribute,
    envelope::{Data, Deadline, Envelope, Rest, Room, Upload, array},
    message::{Message, Property},
};

/// Raw, or the form of a framework that has a codec.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(extend("examples" = Format::all().map(|format| format.key()).collect::<Vec<_>>()))]
pub struct Format(Option<&'static Framework>);

/// Where a message is going.
pub struct Sending<'a> {
    /// The labels of its queues.
    pub to: &'a [&'a str],
    /// The RabbitMQ name of the first of them.
    pub queue: &'a str,
    /// Whether it goes through a topic, whose filters need those labels.
    pub is_filtered: bool,
    pub pins: &'a [String],
    pub deadline: Option<Deadline>,
    pub room: Room<'a>,
}

/// A message that has come back from SQS.
pub struct Rebuilt {
    pub message: Message,
    /// As it was when hopgate sent the message.
    pub deadline: Option<Deadline>,
}

impl Format {
    pub fn all() -> impl Iterator<Item = Self> {
        let translated = FRAMEWORKS.iter().filter(|framework| framework.codec.is_some());
        [Self(None)].into_iter().chain(translated.map(|framework| Self(Some(framework))))
    }

    /// The one that the framework's SQS transport reads.
    pub fn of(framework: &'static Framework) -> Self {
        Self(framework.codec.as_ref().map(|_| framework))
    }

    pub fn key(self) -> &'static str {
        self.0.map_or("raw", |framework| framework.key)
    }

    pub fn framework(self) -> Option<&'static Framework> {
        self.0
    }

    pub fn is_raw(&self) -> bool {
        self.0.is_none()
    }

    fn codec(self) -> Option<&'static Codec> {
        self.0?.codec.as_ref()
    }

    pub fn passes_filters(self) -> bool {
        self.codec().is_none_or(|codec| codec.passes_filters)
    }

    pub fn retries_by_origin(self) -> bool {
        self.0.is_some_and(|framework| framework.retries_by_origin)
    }

    /// Whether hopgate made this envelope, and in another format.
    pub fn differs_from(self, envelope: &Envelope) -> bool {
        let made_in = envelope.remainder().ok().flatten().map(|remainder| remainder.format);
        made_in.is_some_and(|key| key.as_deref().unwrap_or("raw") != self.key())
    }

    pub fn is_request(self, message: &Message) -> bool {
        self.0
            .map_or_else(|| message.property(Property::ReplyTo).is_some(), |framework| (framework.is_request)(message))
    }

    /// Encodes a message so that it fits, or says why it cannot. Only a raw one can have an upload.
    pub fn encode(self, message: &Message, sending: &Sending) -> Result<(Envelope, Option<Upload>), String> {
        let &Sending { to, queue, is_filtered, pins, deadline, room } = sending;
        let Some(codec) = self.codec() else { return Envelope::fit(message, to, pins, deadline, room) };
        let by_name =
            || Message { exchange: Default::default(), routing_key: queue.to_owned().into(), ..message.clone() };
        let by_name = (self.retries_by_origin() && !message.exchange.is_empty()).then(by_name);
        let mut envelope = (codec.encode)(by_name.as_ref().unwrap_or(message))
            .map_err(|why| format!("the format {self} cannot express it: {why}"))?;
        let mut rest = Rest::of(message, true);
        (rest.deadline, rest.format) = (deadline, Some(self.key()));
        // As text, since some of these transports fail on an attribute of another type.
        envelope.attributes.push((attribute::AMQP.into(), Data::String(BASE64.encode(rest.to_json()))));
        envelope.attributes.extend(is_filtered.then(|| (attribute::TO.into(), Data::Array(array(to.iter().copied())))));
        envelope.show_deadline(deadline);
        match envelope.size() {
            size if size <= room.max_bytes => Ok((envelope, None)),
            size => Err(format!(
                "it is {size} bytes in the format {self}, whose workers read no S3 pointer, and the limit is {}",
                room.max_bytes
            )),
        }
    }

    /// What hopgate sent is read in the format that it was sent in. What others sent is read in this one
    /// if it has that form, and otherwise as raw.
    pub fn decode(self, envelope: &Envelope) -> anyhow::Result<Rebuilt> {
        let read = |format: Self| format.codec().map_or(Ok(None), |codec| (codec.decode)(envelope));
        let Some(remainder) = envelope.remainder()? else {
            return Ok(Rebuilt { message: read(self)?.map_or_else(|| envelope.decode(), Ok)?, deadline: None });
        };
        let message = match remainder.format {
            None => envelope.decode()?,
            Some(key) => {
                let format = key.parse().ok().context("it has a format that only a later hopgate reads")?;
                Message { body: read(format)?.context("its body is damaged")?.body, ..remainder.message }
            }
        };
        Ok(Rebuilt { message, deadline: remainder.deadline })
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.0.map(|framework| framework.key) == other.0.map(|framework| framework.key)
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::all().find(|format| format.key().eq_ignore_ascii_case(text)).ok_or_else(|| {
            format!("{text:?} is not a format\nwrite one of {}", Vec::from_iter(Self::all().map(Self::key)).join(", "))
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())
    }
}

crate::as_text!(Format);

/// The framework that the queue most likely belongs to.
pub fn recognise(clues: &Clues) -> Option<(&'static Framework, Recognition)> {
    let all = FRAMEWORKS.iter().rev().map(|framework| (*framework, (framework.recognise)(clues)));
    all.filter(|(_, recognition)| *recognition > Recognition::No).max_by_key(|(_, recognition)| *recognition)
}

/// Whose machinery the queue is, if anyone's.
pub fn machinery(clues: &Clues) -> Option<(&'static Framework, Machinery)> {
    FRAMEWORKS.iter().find_map(|framework| Some((*framework, (framework.machinery)(clues)?)))
}

/// Whether the exchange is one through which a framework delivers delayed messages. A mapping need not have those.
pub fn delivers_delayed(exchange: &str) -> bool {
    FRAMEWORKS.iter().any(|framework| (framework.delivers_delayed)(exchange))
}
