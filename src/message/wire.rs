//! Reads a message from the bytes that the broker sent.

use bytes::{Buf, Bytes, TryGetError};

use super::{Field, Message, Property, Table, Value, Width};

/// How deep tables and arrays may nest inside headers.
pub const MAX_NESTING: usize = 32;

/// A delivery before it is decoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Raw {
    /// The exchange and the routing key as short strings, then the property flags and list.
    pub head: Bytes,
    pub body: Bytes,
}

/// A message as one channel got it.
#[derive(Debug, PartialEq)]
pub struct Delivery {
    pub tag: u64,
    /// The number of the channel's consumer that it went to, or zero if it was fetched.
    pub consumer: u32,
    pub redelivered: bool,
    pub raw: Raw,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("its properties end too early")]
    Truncated,
    #[error("a header has the unknown type {0:#04x}")]
    UnknownType(u8),
    #[error("its headers nest more than {MAX_NESTING} levels deep")]
    TooDeep,
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self::Truncated
    }
}

impl Raw {
    pub fn decode(&self) -> Result<Message, Malformed> {
        let input = &mut self.head.clone();
        let mut message = Message {
            exchange: short(input)?,
            routing_key: short(input)?,
            body: self.body.clone(),
            ..Message::default()
        };
        let mut flags = input.try_get_u16()?;
        let mut present = || {
            let set = flags & 0x8000 != 0;
            flags <<= 1;
            set
        };
        for property in Property::ALL {
            // The headers come third on the wire, just before the delivery mode.
            if property == Property::DeliveryMode && present() {
                message.headers = table(input, 0)?;
                message.headers.sort_by(|a, b| a.0.cmp(&b.0));
            }
            if present() {
                let field = match property {
                    Property::Timestamp => Field::Number(input.try_get_u64()?),
                    _ if property.is_number() => Field::Number(input.try_get_u8()?.into()),
                    _ => Field::Text(short(input)?),
                };
                message.set(property, field);
            }
        }
        Ok(message)
    }
}

fn take(input: &mut Bytes, length: usize) -> Result<Bytes, Malformed> {
    if length > input.len() {
        return Err(Malformed::Truncated);
    }
    Ok(input.split_to(length))
}

fn short(input: &mut Bytes) -> Result<Bytes, Malformed> {
    let length = input.try_get_u8()?;
    take(input, length.into())
}

fn long(input: &mut Bytes) -> Result<Bytes, Malformed> {
    let length = input.try_get_u32()?;
    take(input, length as usize)
}

/// Reads items until the length-prefixed block that holds them is used up.
fn items<T>(
    input: &mut Bytes,
    depth: usize,
    item: impl Fn(&mut Bytes) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    if depth > MAX_NESTING {
        return Err(Malformed::TooDeep);
    }
    let (mut block, mut items) = (long(input)?, Vec::new());
    while !block.is_empty() {
        items.push(item(&mut block)?);
    }
    Ok(items)
}

fn table(input: &mut Bytes, depth: usize) -> Result<Table, Malformed> {
    items(input, depth, |block| Ok((short(block)?, value(block, depth + 1)?)))
}

fn value(input: &mut Bytes, depth: usize) -> Result<Value, Malformed> {
    Ok(match input.try_get_u8()? {
        b'V' => Value::Void,
        b't' => Value::Bool(input.try_get_u8()? != 0),
        b'b' => Value::Int(Width::I8, input.try_get_i8()?.into()),
        b'B' => Value::Int(Width::U8, input.try_get_u8()?.into()),
        b's' => Value::Int(Width::I16, input.try_get_i16()?.into()),
        b'u' => Value::Int(Width::U16, input.try_get_u16()?.into()),
        b'I' => Value::Int(Width::I32, input.try_get_i32()?.into()),
        b'i' => Value::Int(Width::U32, input.try_get_u32()?.into()),
        b'l' | b'L' => Value::Int(Width::I64, input.try_get_i64()?),
        b'f' => Value::F32(input.try_get_u32()?),
        b'd' => Value::F64(input.try_get_u64()?),
        b'D' => Value::Decimal(input.try_get_u8()?, input.try_get_u32()?),
        b'T' => Value::Timestamp(input.try_get_u64()?),
        b'S' => Value::Text(long(input)?),
        b'x' => Value::Bytes(long(input)?),
        b'A' => Value::Array(items(input, depth, |block| value(block, depth + 1))?),
        b'F' => Value::Table(table(input, depth)?),
        other => return Err(Malformed::UnknownType(other)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &[u8] = b"\x01x\x05dev.\xff\x34\x00\0\0\0\x0a\x01nI\0\0\0\x07\x01aV\x02\x03\xff\0\x81";

    fn decode(head: &[u8]) -> Result<Message, Malformed> {
        Raw { head: Bytes::copy_from_slice(head), body: Bytes::new() }.decode()
    }

    #[test]
    fn bytes_that_are_not_text_survive() {
        let message = decode(HEAD).unwrap();
        assert_eq!(message.routing_key, b"dev.\xff"[..]);
        assert_eq!(message.headers, [("a".into(), Value::Void), ("n".into(), Value::Int(Width::I32, 7))]);
        assert_eq!(message.property(Property::DeliveryMode), Some(&Field::Number(2)));
        let id = Field::Text(Bytes::from_static(b"\xff\0\x81"));
        assert_eq!(message.property(Property::CorrelationId), Some(&id));
    }

    #[test]
    fn damaged_input_is_an_error_and_never_a_panic() {
        let head = HEAD.to_vec();
        for length in 0..head.len() {
            assert_eq!(decode(&head[..length]), Err(Malformed::Truncated));
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let refused = (0..20_000).filter(|_| {
            let mut head = head.clone();
            let at = rng.usize(..head.len());
            head[at] = rng.u8(..);
            decode(&head).is_err()
        });
        assert!(refused.count() > 0);
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |levels: usize| {
            let wrap = |prefix: &[u8], inner: Vec<u8>| [prefix, &(inner.len() as u32).to_be_bytes(), &inner].concat();
            let value = (0..levels).fold(b"V".to_vec(), |inner, _| wrap(b"A", inner));
            decode(&wrap(b"\0\0\x20\0", [b"\x01h", &value[..]].concat()))
        };
        assert!(nested(MAX_NESTING).is_ok());
        assert_eq!(nested(MAX_NESTING + 1), Err(Malformed::TooDeep));
    }
}
