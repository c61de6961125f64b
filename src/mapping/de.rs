//! Lets serde read the YAML tree. The wanted type decides what a scalar is, and every fault
//! remembers its node.

use std::fmt::Display;

use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use super::{
    Fault, suggest,
    yaml::{Content, Node},
};

impl de::Error for Fault {
    /// A second line, if there is one, is the remedy.
    fn custom<T: Display>(message: T) -> Self {
        let message = message.to_string();
        let (cause, remedy) =
            message.split_once('\n').unwrap_or((&message, "see docs/mapping.md for what belongs here"));
        Self::new(cause, remedy)
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::new(
            format!("unknown key {key:?}"),
            suggest(key, known.iter().copied(), format!("use one of {}", known.join(", "))),
        )
    }

    fn unknown_variant(value: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("unknown value {value:?}"), format!("use one of {}", known.join(", ")))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("the key {key:?} is missing"), format!("add {key}: here"))
    }
}

impl Node {
    fn scalar(&self) -> Result<&str, Fault> {
        match &self.content {
            _ if self.is_blank() => Err(Fault::new(
                "there is no value here; YAML reads # as the start of a comment",
                r##"quote the value, as in "#", or write "" for empty text"##,
            )),
            Content::Scalar(text, _) => Ok(text),
            _ => Err(Fault::new(
                "a single value belongs here, not a list or a map",
                "write one value, in quotes if it starts with [ or {",
            )),
        }
    }

    /// Reads this node, and places here any fault that has no place yet.
    fn read<'de, S: DeserializeSeed<'de>>(&'de self, seed: S) -> Result<S::Value, Fault> {
        seed.deserialize(self).map_err(|fault| fault.at(self.id))
    }
}

struct Entries<'a>(&'a [(Node, Node)]);

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = Fault;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Fault> {
        self.0.first().map(|(key, _)| key.read(seed)).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Fault> {
        let (_, value) = self.0.split_off_first().expect("a key comes before its value");
        value.read(seed)
    }
}

struct Items<'a>(&'a [Node]);

impl<'de> de::SeqAccess<'de> for Items<'de> {
    type Error = Fault;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Fault> {
        self.0.split_off_first().map(|item| item.read(seed)).transpose()
    }
}

macro_rules! numbers {
    ($($method:ident => $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            let text = self.scalar()?;
            visitor.$visit(text.trim().parse().map_err(|_| {
                Fault::new(format!("{text:?} is not a number that fits here"), "write digits only, with no separator or unit")
            })?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = self.scalar()?;
        match &self.content {
            Content::Scalar(_, Some(typed)) if !typed.is_string() => {
                typed.deserialize_any(visitor).map_err(de::Error::custom)
            }
            _ => visitor.visit_str(text),
        }
    }

    numbers!(deserialize_u16 => visit_u16, deserialize_u32 => visit_u32, deserialize_u64 => visit_u64, deserialize_f64 => visit_f64);

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.scalar()?.to_lowercase().as_str() {
            "true" | "yes" | "on" => visitor.visit_bool(true),
            "false" | "no" | "off" => visitor.visit_bool(false),
            other => Err(de::Error::unknown_variant(other, &["true", "false"])),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_str(self.scalar()?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_str(visitor)
    }

    /// A key that is there has a value, so that `key: #` is never taken for no key.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_some(self)
    }

    /// One item stands for a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_seq(Items(match &self.content {
            Content::List(items) => items,
            Content::Scalar(_, Some(serde_json::Value::Null)) => &[],
            _ => std::slice::from_ref(self),
        }))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_map(Entries(match &self.content {
            Content::Map(entries) => entries,
            Content::Scalar(_, Some(serde_json::Value::Null)) => &[],
            _ => {
                return Err(Fault::new(
                    "a map belongs here",
                    "write `name: value` lines, with a space after each colon and no leading dash",
                ));
            }
        }))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_enum(self.scalar()?.to_lowercase().into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 char bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct ignored_any
    }
}
