//! hopgate's values as lapin's.

use anyhow::{Context, ensure};
use lapin::{
    BasicProperties,
    types::{AMQPValue, DecimalValue, FieldTable, ShortString},
};
use serde_json::Value as Json;

use crate::{
    message::{Field, Message, Property, Table, Value, Width},
    topology::Arguments,
};

pub fn short(bytes: impl AsRef<[u8]>) -> anyhow::Result<ShortString> {
    let text = str::from_utf8(bytes.as_ref()).ok().filter(|text| !text.contains('\0'));
    text.and_then(|text| ShortString::try_new(text).ok())
        .context("a name, key or property is not text of up to 255 bytes")
}

pub fn arguments(arguments: &Arguments) -> anyhow::Result<FieldTable> {
    fn value(json: &Json) -> anyhow::Result<AMQPValue> {
        Ok(match json {
            Json::Null => AMQPValue::Void,
            Json::Bool(value) => AMQPValue::Boolean(*value),
            Json::Number(number) => {
                number.as_i64().map_or(AMQPValue::Double(number.as_f64().unwrap_or_default()), AMQPValue::LongLongInt)
            }
            Json::String(text) => AMQPValue::LongString(text.as_str().into()),
            Json::Array(items) => AMQPValue::FieldArray(items.iter().map(value).collect::<Result<Vec<_>, _>>()?.into()),
            Json::Object(entries) => AMQPValue::FieldTable(self::arguments(entries)?),
        })
    }
    let mut table = FieldTable::default();
    for (name, json) in arguments {
        table.insert(short(name)?, value(json)?);
    }
    Ok(table)
}

/// `size` grows by at least the bytes that the table takes on the wire.
fn table(entries: &Table, size: &mut usize) -> anyhow::Result<FieldTable> {
    let mut table = FieldTable::default();
    for (name, entry) in entries {
        *size += 1 + name.len();
        table.insert(short(name)?, value(entry, size)?);
    }
    Ok(table)
}

fn value(value: &Value, size: &mut usize) -> anyhow::Result<AMQPValue> {
    *size += match value {
        Value::Text(bytes) | Value::Bytes(bytes) => 5 + bytes.len(),
        _ => 9,
    };
    Ok(match value {
        Value::Void => AMQPValue::Void,
        Value::Bool(value) => AMQPValue::Boolean(*value),
        &Value::Int(width, number) => match width {
            Width::I8 => AMQPValue::ShortShortInt(number.try_into()?),
            Width::U8 => AMQPValue::ShortShortUInt(number.try_into()?),
            Width::I16 => AMQPValue::ShortInt(number.try_into()?),
            Width::U16 => AMQPValue::ShortUInt(number.try_into()?),
            Width::I32 => AMQPValue::LongInt(number.try_into()?),
            Width::U32 => AMQPValue::LongUInt(number.try_into()?),
            Width::I64 => AMQPValue::LongLongInt(number),
        },
        Value::F32(bits) => AMQPValue::Float(f32::from_bits(*bits)),
        Value::F64(bits) => AMQPValue::Double(f64::from_bits(*bits)),
        &Value::Decimal(scale, value) => AMQPValue::DecimalValue(DecimalValue { scale, value }),
        Value::Timestamp(seconds) => AMQPValue::Timestamp(*seconds),
        Value::Text(bytes) => AMQPValue::LongString(bytes.to_vec().into()),
        Value::Bytes(bytes) => AMQPValue::ByteArray(bytes.to_vec().into()),
        Value::Array(items) => AMQPValue::FieldArray(
            items.iter().map(|item| self::value(item, size)).collect::<Result<Vec<_>, _>>()?.into(),
        ),
        Value::Table(entries) => AMQPValue::FieldTable(table(entries, size)?),
    })
}

/// Fails for what lapin cannot send, and for what would end the connection by not fitting a frame.
pub fn properties(message: &Message, frame_max: usize) -> anyhow::Result<BasicProperties> {
    let (mut all, mut size) = (BasicProperties::default(), 64);
    if !message.headers.is_empty() {
        all = all.with_headers(table(&message.headers, &mut size)?);
    }
    for property in Property::ALL {
        all = match (property, message.property(property)) {
            (_, None) => all,
            (Property::DeliveryMode, Some(&Field::Number(mode))) => all.with_delivery_mode(mode.try_into()?),
            (Property::Priority, Some(&Field::Number(priority))) => all.with_priority(priority.try_into()?),
            (_, Some(&Field::Number(seconds))) => all.with_timestamp(seconds),
            (_, Some(Field::Text(text))) => {
                size += 1 + text.len();
                let with = match property {
                    Property::ContentType => BasicProperties::with_content_type,
                    Property::ContentEncoding => BasicProperties::with_content_encoding,
                    Property::CorrelationId => BasicProperties::with_correlation_id,
                    Property::ReplyTo => BasicProperties::with_reply_to,
                    Property::Expiration => BasicProperties::with_expiration,
                    Property::MessageId => BasicProperties::with_message_id,
                    Property::UserId => BasicProperties::with_user_id,
                    Property::AppId => BasicProperties::with_app_id,
                    Property::ClusterId => BasicProperties::with_cluster_id,
                    _ => BasicProperties::with_type,
                };
                with(all, short(text)?)
            }
        };
    }
    ensure!(size <= frame_max, "its headers are larger than the broker's frame size, {frame_max} bytes");
    Ok(all)
}
