//! Takes the deliveries out of what the broker sends, and leaves every other frame to lapin.
//!
//! lapin ends the connection on a routing key, header name or property that is not UTF-8, and the
//! broker then delivers that message again for ever. So deliveries reach hopgate as plain bytes.

use std::{collections::BTreeMap, io};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::message::{Delivery, Raw};

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const FRAME_START: usize = 7;
const FRAME_END: u8 = 0xce;
const MAX_FRAME: usize = 16 * 1024 * 1024;
pub const HEARTBEAT: &[u8] = &[8, 0, 0, 0, 0, 0, 0, FRAME_END];
const DELIVER: [u8; 4] = [0, 60, 0, 60];
const GET_OK: [u8; 4] = [0, 60, 0, 71];
/// Answers lapin's `basic.get`, once the message has been taken out.
const GET_EMPTY: &[u8] = &[0, 60, 0, 72, 0];

/// A channel's delivery whose frames are still arriving.
#[derive(Default)]
struct Partial {
    consumer: u32,
    tag: u64,
    redelivered: bool,
    answers_get: bool,
    /// The exchange and the routing key.
    address: Vec<u8>,
    /// The head and then the body.
    bytes: Vec<u8>,
    head_size: usize,
    /// The bytes of the body that are still to come, once the header has said.
    missing: Option<usize>,
}

impl Partial {
    fn start(&mut self, method: &[u8]) -> Option<()> {
        let after_text = |at: usize| Some(at + 1 + usize::from(*method.get(at)?));
        self.answers_get = method.starts_with(&GET_OK);
        // Only `basic.deliver` has a consumer tag.
        let at = if self.answers_get { GET_OK.len() } else { after_text(DELIVER.len())? };
        let mut numbers = method.get(at..at + 9)?;
        let digits = method[DELIVER.len()..at].rsplit(|byte| *byte == b'.').next()?;
        self.consumer = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).unwrap_or(0);
        (self.tag, self.redelivered) = (numbers.get_u64(), numbers.get_u8() & 1 != 0);
        self.address.extend_from_slice(method.get(at + 9..after_text(after_text(at + 9)?)?)?);
        Some(())
    }

    fn header(&mut self, payload: &[u8]) -> Option<()> {
        // The class and the weight come before the body's size.
        let mut properties = payload.get(4..)?;
        let size = usize::try_from(properties.try_get_u64().ok()?).ok()?;
        self.head_size = self.address.len() + properties.len();
        self.bytes.try_reserve_exact(self.head_size.checked_add(size)?).ok()?;
        self.bytes.extend_from_slice(&self.address);
        self.bytes.extend_from_slice(properties);
        self.missing = Some(size);
        Some(())
    }

    fn body(&mut self, payload: &[u8]) -> Option<()> {
        self.missing = Some(self.missing?.checked_sub(payload.len())?);
        self.bytes.extend_from_slice(payload);
        Some(())
    }

    fn finish(&mut self) -> Option<Delivery> {
        self.missing.take_if(|missing| *missing == 0)?;
        self.address.clear();
        let mut body = Bytes::from(std::mem::take(&mut self.bytes));
        let head = body.split_to(self.head_size);
        Some(Delivery {
            tag: self.tag,
            consumer: self.consumer,
            redelivered: self.redelivered,
            raw: Raw { head, body },
        })
    }
}

fn put_frame(output: &mut BytesMut, kind: u8, channel: u16, payload: &[u8]) {
    output.put_u8(kind);
    output.put_u16(channel);
    output.put_u32(payload.len() as u32);
    output.put_slice(payload);
    output.put_u8(FRAME_END);
}

#[derive(Default)]
pub struct Sorter {
    input: BytesMut,
    partial: BTreeMap<u16, Partial>,
}

impl Sorter {
    /// Takes bytes, however they are cut. Each finished delivery goes to `deliver` with its
    /// channel, and the whole frames that are for lapin are returned.
    pub fn push(&mut self, bytes: &[u8], mut deliver: impl FnMut(u16, Delivery)) -> io::Result<Bytes> {
        let foreign = || io::Error::new(io::ErrorKind::InvalidData, "the other end does not speak AMQP 0-9-1");
        let mut others = BytesMut::new();
        self.input.put_slice(bytes);
        while let Some(mut start) = self.input.get(..FRAME_START) {
            let (kind, channel, size) = (start.get_u8(), start.get_u16(), start.get_u32() as usize);
            if size > MAX_FRAME {
                return Err(foreign());
            }
            let Some([payload @ .., end]) = self.input.get(FRAME_START..=FRAME_START + size) else { break };
            let partial = self.partial.entry(channel).or_default();
            let starts = kind == METHOD_FRAME && (payload.starts_with(&DELIVER) || payload.starts_with(&GET_OK));
            let understood = match (kind, partial.address.is_empty()) {
                _ if *end != FRAME_END => None,
                (_, true) if starts => partial.start(payload),
                (_, true) => {
                    put_frame(&mut others, kind, channel, payload);
                    Some(())
                }
                (HEADER_FRAME, false) if partial.missing.is_none() => partial.header(payload),
                (BODY_FRAME, false) => partial.body(payload),
                _ => None,
            };
            understood.ok_or_else(foreign)?;
            if let Some(delivery) = partial.finish() {
                deliver(channel, delivery);
                if partial.answers_get {
                    put_frame(&mut others, METHOD_FRAME, channel, GET_EMPTY);
                }
            }
            self.input.advance(FRAME_START + size + 1);
        }
        Ok(others.freeze())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(frames: &[(u8, u16, &[u8])]) -> BytesMut {
        let mut bytes = BytesMut::new();
        frames.iter().for_each(|(kind, channel, payload)| put_frame(&mut bytes, *kind, *channel, payload));
        bytes
    }

    const DELIVERED: &[u8] = b"\0\x3c\0\x3c\x03c.2\0\0\0\0\0\0\0\x07\x01\x01x\x02k\xff";
    const GOT: &[u8] = b"\0\x3c\0\x47\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\x09";
    const RETURNED: &[u8] = b"\0\x3c\0\x32\x01\x38\0\0\0";
    const HEADER: &[u8] = b"\0\x3c\0\0\0\0\0\0\0\0\0\x02\x04\0\x01\xff";
    const NO_BODY: &[u8] = b"\0\x3c\0\0\0\0\0\0\0\0\0\0\0\0";

    #[test]
    fn deliveries_come_out_whole_and_other_frames_unchanged_however_the_bytes_are_cut() {
        let returned = frames(&[(1, 6, RETURNED), (2, 6, HEADER), (3, 6, b"no"), (8, 0, b"")]);
        let input = [
            frames(&[(1, 5, DELIVERED), (1, 4, GOT), (2, 5, HEADER), (3, 5, b"h")]),
            returned.clone(),
            frames(&[(3, 5, b"i"), (2, 4, NO_BODY)]),
        ]
        .concat();
        let delivery = |tag, redelivered, head: &'static [u8], body: &'static str| Delivery {
            tag,
            consumer: if redelivered { 2 } else { 0 },
            redelivered,
            raw: Raw { head: head.into(), body: body.into() },
        };
        for size in 1..=input.len() {
            let (mut sorter, mut taken, mut others) = (Sorter::default(), Vec::new(), Vec::new());
            for piece in input.chunks(size) {
                others.extend(sorter.push(piece, |channel, delivery| taken.push((channel, delivery))).unwrap());
            }
            let head = b"\x01x\x02k\xff\x04\0\x01\xff";
            assert_eq!(taken, [(5, delivery(7, true, head, "hi")), (4, delivery(8, false, b"\0\0\0\0", ""))]);
            assert_eq!(others, [returned.clone(), frames(&[(1, 4, GET_EMPTY)])].concat());
        }
    }

    #[test]
    fn a_delivery_that_is_cut_short_or_overlong_ends_the_connection() {
        for next in [(1, 5, DELIVERED), (2, 5, HEADER), (3, 5, &b"long"[..])] {
            let input = frames(&[(1, 5, DELIVERED), (2, 5, HEADER), next]);
            assert!(Sorter::default().push(&input, |_, _| panic!("nothing is whole")).is_err());
        }
    }

    #[test]
    fn damaged_frames_never_panic() {
        let input = frames(&[(1, 5, DELIVERED), (2, 5, HEADER), (3, 5, b"hi"), (1, 5, GOT), (2, 5, NO_BODY)]);
        let mut rng = fastrand::Rng::with_seed(2);
        let refused = (0..50_000).filter(|_| {
            let mut input = input.to_vec();
            for _ in 0..2 {
                let at = rng.usize(..input.len());
                input[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..20) };
            }
            Sorter::default().push(&input, |_, _| ()).is_err()
        });
        assert!(refused.count() > 0);
    }
}
