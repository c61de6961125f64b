//! The stream that lapin reads from. It does two things that lapin cannot.
//!
//! lapin ends the connection on a routing key, header name or property that is not UTF-8, and the
//! broker then delivers that message again for ever. So every delivery's exchange, routing key and
//! properties are packed into one opaque header, which hopgate decodes itself.
//!
//! A prefetch limit counts messages, not bytes. So reading pauses while too many bytes are held.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, BufMut, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};

/// The name of the one header that lapin sees.
pub const PACKED: &str = "h";
const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const FRAME_START: usize = 7;
const FRAME_END: u8 = 0xce;
/// A content header's class, weight and body size, which come before its properties.
const HEADER_START: usize = 12;
const MAX_FRAME: usize = 16 * 1024 * 1024;

/// The bytes of the deliveries that this process holds.
pub struct Buffered {
    limit: usize,
    held: AtomicUsize,
    readers: Mutex<Vec<Waker>>,
}

/// Counts towards the limit until it is dropped.
pub struct Held(Arc<Buffered>, usize);

impl Buffered {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicUsize::new(0), readers: Mutex::default() })
    }

    pub fn hold(self: &Arc<Self>, bytes: usize) -> Held {
        self.held.fetch_add(bytes, SeqCst);
        Held(self.clone(), bytes)
    }

    fn poll_room(&self, context: &Context) -> Poll<()> {
        if self.held.load(SeqCst) >= self.limit {
            let mut readers = self.readers.lock().expect("no holder panics");
            if self.held.load(SeqCst) >= self.limit {
                readers.retain(|reader| !reader.will_wake(context.waker()));
                readers.push(context.waker().clone());
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.0.held.fetch_sub(self.1, SeqCst) >= self.0.limit {
            self.0.readers.lock().expect("no holder panics").drain(..).for_each(Waker::wake);
        }
    }
}

/// Rewrites whole frames, in whatever pieces they arrive.
#[derive(Default)]
struct Packer {
    input: BytesMut,
    output: BytesMut,
    /// By channel: the exchange and routing key of the delivery whose properties come next.
    addresses: HashMap<u16, Vec<u8>>,
}

/// Where the exchange and the routing key lie in a `basic.deliver` or `basic.get-ok`.
fn address(method: &[u8]) -> Option<std::ops::Range<usize>> {
    let after_text = |at: usize| Some(at + 1 + usize::from(*method.get(at)?));
    // Between the consumer tag and the exchange are the delivery tag and the redelivered flag.
    let start = match method.first_chunk()? {
        [0, 60, 0, 60] => after_text(4)? + 9,
        [0, 60, 0, 71] => 4 + 9,
        _ => return None,
    };
    Some(start..after_text(after_text(start)?)?).filter(|range| range.end <= method.len())
}

fn put_frame(output: &mut BytesMut, kind: u8, channel: u16, parts: &[&[u8]]) {
    output.put_u8(kind);
    output.put_u16(channel);
    output.put_u32(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| output.put_slice(part));
    output.put_u8(FRAME_END);
}

impl Packer {
    fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.input.put_slice(bytes);
        while let Some(mut start) = self.input.get(..FRAME_START) {
            let (kind, channel, size) = (start.get_u8(), start.get_u16(), start.get_u32() as usize);
            if size > MAX_FRAME {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "the other end does not speak AMQP 0-9-1"));
            }
            let Some(frame) = self.input.get(..FRAME_START + size + 1) else { break };
            let payload = &frame[FRAME_START..FRAME_START + size];
            if let (METHOD_FRAME, Some(range)) = (kind, address(payload)) {
                self.addresses.entry(channel).or_default().extend_from_slice(&payload[range.clone()]);
                put_frame(&mut self.output, kind, channel, &[&payload[..range.start], &[0, 0], &payload[range.end..]]);
            } else if kind == HEADER_FRAME
                && let Some(address) = self.addresses.get_mut(&channel).filter(|address| !address.is_empty())
                && let Some((start, properties)) = payload.split_at_checked(HEADER_START)
            {
                let length = (address.len() + properties.len()) as u32;
                let entry = [1, PACKED.as_bytes()[0], b'x'];
                let only_headers = [0x20, 0];
                let parts = [
                    start,
                    &only_headers,
                    &(length + 7).to_be_bytes(),
                    &entry,
                    &length.to_be_bytes(),
                    address,
                    properties,
                ];
                put_frame(&mut self.output, kind, channel, &parts);
                address.clear();
            } else {
                self.output.put_slice(frame);
            }
            self.input.advance(FRAME_START + size + 1);
        }
        Ok(())
    }
}

pub struct Packed<S> {
    socket: S,
    packer: Packer,
    buffered: Option<Arc<Buffered>>,
}

impl<S> Packed<S> {
    pub fn new(socket: S, buffered: Option<Arc<Buffered>>) -> Self {
        Self { socket, packer: Packer::default(), buffered }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Packed<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        while self.packer.output.is_empty() {
            if let Some(buffered) = &self.buffered {
                ready!(buffered.poll_room(context));
            }
            match ready!(Pin::new(&mut self.socket).poll_read(context, buffer))? {
                0 => return Poll::Ready(Ok(0)),
                count => self.packer.push(&buffer[..count])?,
            }
        }
        let count = buffer.len().min(self.packer.output.len());
        self.packer.output.copy_to_slice(&mut buffer[..count]);
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Packed<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(frames: &[(u8, u16, &[u8])]) -> BytesMut {
        let mut bytes = BytesMut::new();
        frames.iter().for_each(|(kind, channel, payload)| put_frame(&mut bytes, *kind, *channel, &[payload]));
        bytes
    }

    const DELIVER: &[u8] = b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\0\x07\0\x01x\x02k\xff";
    const HEADER: &[u8] = b"\0\x3c\0\0\0\0\0\0\0\0\0\x02\x04\0\x01\xff";

    #[test]
    fn only_a_deliverys_frames_change_however_the_bytes_are_cut() {
        let input = frames(&[(1, 5, DELIVER), (2, 6, HEADER), (2, 5, HEADER), (3, 5, b"hi"), (8, 0, b"")]);
        let deliver = b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\0\x07\0\0\0";
        let header = b"\0\x3c\0\0\0\0\0\0\0\0\0\x02\x20\0\0\0\0\x10\x01hx\0\0\0\x09\x01x\x02k\xff\x04\0\x01\xff";
        for size in 1..input.len() {
            let mut packer = Packer::default();
            input.chunks(size).for_each(|piece| packer.push(piece).unwrap());
            assert_eq!(
                packer.output,
                frames(&[(1, 5, deliver), (2, 6, HEADER), (2, 5, header), (3, 5, b"hi"), (8, 0, b"")])
            );
        }
    }

    #[test]
    fn damaged_frames_never_panic() {
        let (input, mut rng) = (frames(&[(1, 5, DELIVER), (2, 5, HEADER)]), fastrand::Rng::with_seed(2));
        let refused = (0..50_000).filter(|_| {
            let mut input = input.to_vec();
            for _ in 0..2 {
                let at = rng.usize(..input.len());
                input[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..20) };
            }
            Packer::default().push(&input).is_err()
        });
        assert!(refused.count() > 0);
    }
}
