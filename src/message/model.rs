//! The parts of a message.

use bytes::Bytes;

/// A header table. Names may repeat.
pub type Table = Vec<(Bytes, Value)>;

/// A typed header value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Void,
    Bool(bool),
    Int(Width, i64),
    /// The bits of an `f32`.
    F32(u32),
    /// The bits of an `f64`.
    F64(u64),
    /// Scale and digits.
    Decimal(u8, u32),
    Timestamp(u64),
    Text(Bytes),
    Bytes(Bytes),
    Array(Vec<Value>),
    Table(Table),
}

impl Value {
    pub fn text(text: &str) -> Self {
        Self::Text(Bytes::copy_from_slice(text.as_bytes()))
    }
}

/// The type that an integer was published with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
}

/// A message property other than the headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Property {
    ContentType,
    ContentEncoding,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

impl Property {
    /// Every property, in the protocol's order.
    pub const ALL: [Self; 13] = [
        Self::ContentType,
        Self::ContentEncoding,
        Self::DeliveryMode,
        Self::Priority,
        Self::CorrelationId,
        Self::ReplyTo,
        Self::Expiration,
        Self::MessageId,
        Self::Timestamp,
        Self::Type,
        Self::UserId,
        Self::AppId,
        Self::ClusterId,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ContentType => "content_type",
            Self::ContentEncoding => "content_encoding",
            Self::DeliveryMode => "delivery_mode",
            Self::Priority => "priority",
            Self::CorrelationId => "correlation_id",
            Self::ReplyTo => "reply_to",
            Self::Expiration => "expiration",
            Self::MessageId => "message_id",
            Self::Timestamp => "timestamp",
            Self::Type => "type",
            Self::UserId => "user_id",
            Self::AppId => "app_id",
            Self::ClusterId => "cluster_id",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|property| property.name() == name)
    }

    pub fn is_number(self) -> bool {
        matches!(self, Self::DeliveryMode | Self::Priority | Self::Timestamp)
    }
}

/// The value of a property.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    Text(Bytes),
    Number(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// The exchange that it was published to, which need not be the one that routed it last.
    pub exchange: Bytes,
    pub routing_key: Bytes,
    pub properties: [Option<Field>; Property::ALL.len()],
    /// Sorted by name.
    pub headers: Table,
    pub body: Bytes,
}

impl Message {
    /// Its `message_id`, for people.
    pub fn id_as_text(&self) -> Option<String> {
        let Field::Text(id) = self.property(Property::MessageId)? else { return None };
        Some(String::from_utf8_lossy(id).into_owned())
    }

    /// The property, if it is UTF-8 text.
    pub fn text(&self, property: Property) -> Option<&str> {
        if let Field::Text(text) = self.property(property)? { str::from_utf8(text).ok() } else { None }
    }

    /// The headers that are UTF-8 text.
    pub fn text_headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().filter_map(|(name, value)| match value {
            Value::Text(text) => str::from_utf8(name).ok().zip(str::from_utf8(text).ok()),
            _ => None,
        })
    }

    pub fn text_header(&self, name: &str) -> Option<&str> {
        if let Value::Text(text) = self.header(name)? { str::from_utf8(text).ok() } else { None }
    }

    pub fn set_text(&mut self, property: Property, text: &str) {
        self.set(property, Field::Text(Bytes::copy_from_slice(text.as_bytes())));
    }

    pub fn property(&self, property: Property) -> Option<&Field> {
        self.properties[property as usize].as_ref()
    }

    pub fn set(&mut self, property: Property, field: Field) {
        self.properties[property as usize] = Some(field);
    }

    /// The header of that name. Of several, the last, as in RabbitMQ.
    pub fn header(&self, name: &str) -> Option<&Value> {
        let found = self.headers.iter().rfind(|(key, _)| key == name.as_bytes());
        found.map(|(_, value)| value)
    }

    /// Adds a header, keeping the table sorted.
    pub fn add_header(&mut self, name: Bytes, value: Value) {
        let at = self.headers.partition_point(|(key, _)| *key <= name);
        self.headers.insert(at, (name, value));
    }

    /// Removes the counters that a quorum queue adds on redelivery, and returns the highest.
    pub fn take_delivery_count(&mut self) -> i64 {
        let mut highest = 0;
        self.headers.retain(|(name, value)| match (&name[..], value) {
            (b"x-delivery-count" | b"x-acquired-count", Value::Int(_, count)) => {
                highest = highest.max(*count);
                false
            }
            _ => true,
        });
        highest
    }

    /// The routing key, then those of the `CC` header.
    pub fn routing_keys(&self) -> impl Iterator<Item = &[u8]> {
        let copies = match self.header("CC") {
            Some(Value::Array(keys)) => keys.as_slice(),
            _ => &[],
        };
        std::iter::once(&self.routing_key[..]).chain(copies.iter().filter_map(|key| match key {
            Value::Text(key) => Some(&key[..]),
            _ => None,
        }))
    }
}
