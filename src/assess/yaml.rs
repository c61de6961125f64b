//! Writes an imported mapping, with comments.

use super::{Assessment, Fit, QueueAssessment};
use crate::{
    mapping::{Binding, Entry, Exchange, Queue},
    routing::Scalar,
};

/// The text as a YAML scalar that reads back the same, in a mapping and to other tools.
fn scalar(text: &str) -> String {
    const WORDS: [&str; 9] = ["true", "false", "null", "yes", "no", "on", "off", "y", "n"];
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if plain && !WORDS.contains(&text.to_lowercase().as_str()) {
        return text.into();
    }
    let escaped = text.replace("${", "$${").chars().fold(String::new(), |escaped, c| match c {
        '"' | '\\' => escaped + "\\" + c.encode_utf8(&mut [0; 4]),
        _ if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}') => {
            escaped + &format!("\\u{:04x}", u32::from(c))
        }
        _ => escaped + c.encode_utf8(&mut [0; 4]),
    });
    format!("\"{escaped}\"")
}

pub(super) fn bindings(bindings: &[Binding]) -> Vec<String> {
    let line = |binding: &Binding| {
        let mut parts = vec![format!("exchange: {}", scalar(&binding.exchange))];
        parts.extend(binding.key.iter().map(|key| format!("key: {}", scalar(key))));
        parts.extend(binding.mode.map(|mode| format!("match: {}", mode.name())));
        if let Some(headers) = &binding.headers {
            let value = |value: &Scalar| {
                if let Scalar::Text(text) = value { scalar(text) } else { serde_json::json!(value).to_string() }
            };
            let pairs: Vec<_> =
                headers.iter().map(|(name, wanted)| format!("{}: {}", scalar(name), value(wanted))).collect();
            parts.push(format!("headers: {{{}}}", pairs.join(", ")));
        }
        format!("{{{}}}", parts.join(", "))
    };
    bindings.iter().map(line).collect()
}

pub(super) fn exchange_entry(name: &str, exchange: &Exchange) -> Entry {
    let mut settings = vec![format!("type: {}", scalar(&exchange.kind.to_string()))];
    settings.extend(exchange.name.iter().map(|name| format!("name: {}", scalar(name))));
    settings.extend(exchange.alternate.iter().map(|name| format!("alternate: {}", scalar(name))));
    let (bindings, is_short) = (bindings(&exchange.bindings), exchange.bindings.is_empty());
    Entry { comments: Vec::new(), name: scalar(name), settings, bindings, is_short }
}

pub(super) fn queue_entry(assessed: &QueueAssessment, queue: &Queue) -> Entry {
    let comments = assessed.reasons.iter().filter(|reason| reason.verdict > Fit::Moves).map(|reason| {
        let lead = if reason.verdict == Fit::Stays { "Stays" } else { "Changes" };
        format!("{lead}: {}.", crate::printable(&reason.reason))
    });
    let why =
        if queue.format.is_raw() { "its own would collide in AWS" } else { "as its SQS transport will look for it" };
    let (mut settings, default) = (vec![format!("stage: {}", queue.stage)], Queue::default());
    settings.extend(queue.name.iter().map(|name| format!("name: {}   # {why}", scalar(name))));
    settings.extend((!queue.format.is_raw()).then(|| format!("format: {}", queue.format)));
    settings.extend(
        (queue.visibility_timeout != default.visibility_timeout)
            .then(|| format!("visibility_timeout: {}s", queue.visibility_timeout.as_secs())),
    );
    settings.extend(queue.order_by.iter().map(|order| format!("order_by: {order}")));
    settings
        .extend((queue.max_receives != default.max_receives).then(|| format!("max_receives: {}", queue.max_receives)));
    settings
        .extend((queue.retention != default.retention).then(|| format!("retention: {}s", queue.retention.as_secs())));
    let (name, bindings) = (scalar(&assessed.name), bindings(&queue.bindings));
    Entry { comments: comments.collect(), name, settings, bindings, is_short: false }
}

fn indented(entries: impl Iterator<Item = Entry>) -> String {
    entries.flat_map(|entry| entry.lines()).map(|line| format!("  {line}\n")).collect()
}

/// It holds no credential: the URLs are variables.
pub fn mapping_text(assessment: &Assessment, region: Option<&str>) -> String {
    let layout = &assessment.layout;
    let region = region
        .map_or("# region: eu-west-1   # default: AWS_REGION".into(), |region| format!("region: {}", scalar(region)));
    let head = format!(
        "# Every queue starts at rabbitmq, where nothing changes for it.\n\
         # Next: hopgate doctor and hopgate verify, then hopgate apply.\n\
         rabbitmq:\n  vhost: {}\n  url: ${{RABBITMQ_URL}}   # its path must name that virtual host\n  \
         management_url: ${{RABBITMQ_MANAGEMENT_URL:-}}   # default: port 15672 of the same host\n\
         aws:\n  {region}\n  prefix: {}   # starts every AWS name; give each virtual host its own\n\nexchanges:\n",
        scalar(&assessment.vhost),
        scalar(&layout.prefix),
    );
    let exchanges = layout.exchanges.iter().map(|(name, exchange)| exchange_entry(name, exchange));
    let queues =
        assessment.queues.iter().filter_map(|assessed| Some(queue_entry(assessed, layout.queues.get(&assessed.name)?)));
    format!("{head}{}\nqueues:\n{}", indented(exchanges), indented(queues))
}
