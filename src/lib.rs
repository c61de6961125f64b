//! hopgate moves a running system from RabbitMQ to Amazon SNS and SQS, one queue at a time.
//!
//! Each module imports only from the groups above its own.

// Decisions: no I/O, and time is an argument.
pub mod assess;
pub mod attribute;
pub mod change;
pub mod consumer;
pub mod contract;
pub mod envelope;
pub mod export;
pub mod flow;
pub mod format;
pub mod mapping;
pub mod message;
pub mod plan;
pub mod problem;
pub mod request;
pub mod route;
pub mod routing;
pub mod topology;

// Thin adapters.
pub mod aws;
pub mod locked;
pub mod rabbitmq;

// The work.
pub mod bridge;
pub mod migrate;

// What people see.
pub mod admin;
pub mod cli;

#[cfg(test)]
mod simulation;

/// The text with escapes for whatever could break a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let unsafe_char = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{fffe}' | '\u{ffff}');
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if unsafe_char(c) {
            safe.extend(c.escape_default())
        } else {
            safe.push(c)
        }
        safe
    })
}

/// The SHA-256 of the bytes, as 64 hex digits.
pub fn hex_digest(bytes: impl AsRef<[u8]>) -> String {
    <sha2::Sha256 as sha2::Digest>::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// This machine's name, for telling replicas and commands apart.
pub fn host_name() -> String {
    let name = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/proc/sys/kernel/hostname"));
    name.map_or_else(|_| "hopgate".into(), |name| name.trim().into())
}

/// Seconds since 1970.
pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn unix_millis() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// A time in seconds since 1970, as people read it.
pub fn utc(seconds: u64) -> String {
    let time = i64::try_from(seconds).ok().and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
    time.map_or_else(|| seconds.to_string(), |time| time.to_string())
}

/// Lets serde store a type as the text that its `Display` and `FromStr` agree on.
macro_rules! as_text {
    ($name:ty) => {
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    };
}
pub(crate) use as_text;
