//! Durations as people write them, such as `250ms`, `30s` or `14d`, for serde's `with`.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer, Serializer, de::Error};

/// Far from any overflow when it is added to the time.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

pub fn parse(text: &str) -> Result<Duration, String> {
    let signed = text.trim().parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let duration =
        signed.ok().and_then(|signed| Duration::try_from(signed).ok()).filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| {
        format!("{text:?} is not a duration of up to a year\nwrite it with a unit, like 250ms, 30s, 5m or 14d")
    })
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{}s", duration.as_secs_f64()))
}
