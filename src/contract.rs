//! What SNS and SQS accept.

pub const MAX_ATTRIBUTES: usize = 10;
pub const MAX_BATCH_ENTRIES: usize = 10;
/// The size of one SNS message, and of a whole batch.
pub const SNS_MAX_BYTES: usize = 256 * 1024;
/// The size of one SQS message, and of a whole batch.
pub const SQS_MAX_BYTES: usize = 1024 * 1024;
pub const MAX_QUEUE_NAME: usize = 80;
pub const MAX_TOPIC_NAME: usize = 256;
/// The range that SNS documents for a Number attribute.
pub const NUMBERS: std::ops::RangeInclusive<i64> = -1_000_000_000..=1_000_000_000;
/// How long a new or changed filter policy may take to apply.
pub const FILTER_DELAY: std::time::Duration = std::time::Duration::from_secs(15 * 60);

/// The part of an ARN that follows from its region.
pub fn partition(region: &str) -> &'static str {
    let partitions = [
        ("cn-", "aws-cn"),
        ("us-gov-", "aws-us-gov"),
        ("eusc-", "aws-eusc"),
        ("us-iso-", "aws-iso"),
        ("us-isob-", "aws-iso-b"),
        ("eu-isoe-", "aws-iso-e"),
        ("us-isof-", "aws-iso-f"),
    ];
    partitions.into_iter().find(|(start, _)| region.starts_with(start)).map_or("aws", |(_, name)| name)
}

/// The messages a second that an account may publish to its topics by default.
pub fn publish_quota(region: &str, fifo: bool) -> u32 {
    const LARGE: [&str; 8] = [
        "us-east-2",
        "us-west-1",
        "eu-central-1",
        "ap-south-1",
        "ap-northeast-2",
        "ap-southeast-1",
        "ap-southeast-2",
        "ap-northeast-1",
    ];
    match region {
        "us-east-1" => 30_000,
        "us-west-2" | "eu-west-1" => 9000,
        _ if fifo => 3000,
        _ if LARGE.contains(&region) => 1500,
        _ => 300,
    }
}

/// The messages a second that one high-throughput FIFO queue takes, in full batches.
pub fn fifo_queue_quota(region: &str) -> u32 {
    match region {
        "us-east-1" | "us-west-2" | "eu-west-1" => 700_000,
        "us-east-2" | "eu-central-1" => 190_000,
        "ap-south-1" | "ap-southeast-1" | "ap-southeast-2" | "ap-northeast-1" => 90_000,
        "eu-west-2" | "sa-east-1" => 45_000,
        _ => 24_000,
    }
}

/// The body as text, if SQS allows it.
pub fn body_text(body: &[u8]) -> Option<&str> {
    // No early exit, so that the scan is vectorised.
    let (mut control, mut high) = (false, false);
    for &byte in body {
        control |= (byte < 0x20) & (byte != b'\t') & (byte != b'\n') & (byte != b'\r');
        high |= byte == 0xef;
    }
    let text = str::from_utf8(body).ok().filter(|_| !control)?;
    (!(high && text.contains(['\u{fffe}', '\u{ffff}']))).then_some(text)
}

/// The value as text, if it is safe in a String attribute. SNS refuses characters above U+FFFF,
/// and its filters silently drop a message whose attribute is not valid inside a JSON string.
pub fn attribute_text(value: &[u8]) -> Option<&str> {
    let safe = |c: char| !c.is_control() && c != '"' && c != '\\' && c <= '\u{fffd}';
    str::from_utf8(value).ok().filter(|text| !text.is_empty() && text.chars().all(safe))
}

pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

pub fn is_attribute_name(name: &str) -> bool {
    let mut words = name.split('.');
    let first = words.clone().next().unwrap_or_default();
    let amazons = ["aws", "amazon"].iter().any(|prefix| first.eq_ignore_ascii_case(prefix));
    name.len() <= 256
        && !(amazons && first != name)
        && words.all(|word| !word.is_empty() && word.chars().all(is_name_char))
}

/// Whether the text can be a FIFO group id as it is.
pub fn is_group_id(id: &[u8]) -> bool {
    (1..=128).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic)
}
