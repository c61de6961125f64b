//! Sizes as people write them, such as `64 MiB`, for serde's `with`.

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serializer, de::Error};

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = String::deserialize(deserializer)?;
    let size = text.parse::<ByteSize>().ok().map(|size| size.as_u64()).filter(|size| (1..=1 << 40).contains(size));
    size.ok_or_else(|| D::Error::custom(format!("{text:?} is not a size between 1 B and 1 TiB\nwrite it like 64 MiB")))
}

pub fn serialize<S: Serializer>(size: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(size)
}
