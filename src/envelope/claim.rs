//! The claim check for a body that is kept in S3, in the form that Amazon's extended clients read.

use serde::{Deserialize, Serialize};

use super::{Data, Deadline, Envelope, FREE_ATTRIBUTES};
use crate::{attribute, contract::MAX_ATTRIBUTES, message::Message};

const POINTER_CLASS: &str = "software.amazon.payloadoffloading.PayloadS3Pointer";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(rename = "s3BucketName")]
    pub bucket: String,
    #[serde(rename = "s3Key")]
    pub key: String,
}

/// A body that must be in S3 before its envelope is sent.
pub type Upload = (Claim, bytes::Bytes);

/// What a topic or queue takes, and where the bodies go that are larger.
#[derive(Clone, Copy)]
pub struct Room<'a> {
    pub max_bytes: usize,
    pub bucket: Option<&'a str>,
}

impl Envelope {
    /// Encodes a message so that it fits, or says why it cannot. With an upload, the envelope is for
    /// the first of `to` alone: each queue gets an object of its own, since its consumer may delete it.
    pub fn fit(
        message: &Message,
        to: &[&str],
        pins: &[String],
        deadline: Option<Deadline>,
        room: Room,
    ) -> Result<(Self, Option<Upload>), String> {
        let mut envelope = Self::encode_within(message, to.iter().copied(), pins, deadline, FREE_ATTRIBUTES);
        let full = envelope.attributes.len() == MAX_ATTRIBUTES;
        envelope.show_deadline(deadline);
        let size = envelope.size();
        let too_large =
            |remedy| format!("it is {size} bytes as encoded, and the limit is {}; {remedy}", room.max_bytes);
        if size <= room.max_bytes {
            return Ok((envelope, None));
        }
        let bucket = room.bucket.ok_or_else(|| {
            too_large("`parked replay` sends up to 1 MiB straight to SQS, and with aws.bucket any size")
        })?;
        envelope = Self::encode_within(message, [to[0]], pins, deadline, FREE_ATTRIBUTES - usize::from(full));
        let claim = Claim { bucket: bucket.into(), key: format!("hopgate/{}/{:032x}", to[0], fastrand::u128(..)) };
        envelope.attributes.push((attribute::CLAIM_SIZE.into(), Data::Number(envelope.body.len().to_string())));
        envelope.show_deadline(deadline);
        let body = std::mem::replace(&mut envelope.body, serde_json::json!([POINTER_CLASS, claim]).to_string().into());
        if envelope.size() > room.max_bytes {
            return Err(too_large("its headers alone are too large"));
        }
        Ok((envelope, Some((claim, body))))
    }

    /// The bytes of the body, here or in S3.
    pub fn body_size(&self) -> usize {
        let claimed = |size: &Data| str::from_utf8(size.bytes()).ok()?.parse().ok();
        self.attribute(attribute::CLAIM_SIZE).and_then(claimed).unwrap_or(self.body.len())
    }

    /// Where the body is, if it is in S3.
    pub fn claim(&self) -> Option<Claim> {
        self.attribute(attribute::CLAIM_SIZE)?;
        serde_json::from_slice::<(String, Claim)>(&self.body).ok().map(|(_, claim)| claim)
    }
}
