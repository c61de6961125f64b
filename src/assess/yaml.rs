//! Writes an imported mapping, with comments.

use std::fmt::Write;

use super::{Assessment, Verdict};
use crate::{
    mapping::{Binding, Queue},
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

fn bindings(bindings: &[Binding]) -> Vec<String> {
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
        format!("  - {{{}}}", parts.join(", "))
    };
    bindings.first().map(|_| "bindings:".to_owned()).into_iter().chain(bindings.iter().map(line)).collect()
}

fn entry(text: &mut String, name: &str, lines: Vec<String>) {
    let _ = writeln!(text, "  {}:", scalar(name));
    lines.iter().for_each(|line| _ = writeln!(text, "    {line}"));
}

/// It holds no credential: the URLs are variables.
pub fn mapping_text(assessment: &Assessment, region: Option<&str>) -> String {
    let (layout, default) = (&assessment.layout, Queue::default());
    let region = region
        .map_or("# region: eu-west-1   # default: AWS_REGION".into(), |region| format!("region: {}", scalar(region)));
    let mut text = format!(
        "# The virtual host {:?}. Every queue starts at rabbitmq, where nothing changes for it.\n\
         # Next: hopgate verify, then hopgate apply.\n\
         rabbitmq:\n  url: ${{RABBITMQ_URL}}   # its path must name that virtual host\n  \
         management_url: ${{RABBITMQ_MANAGEMENT_URL:-}}   # default: port 15672 of the same host\n\
         aws:\n  {region}\n  prefix: {}   # starts every AWS name; give each virtual host its own\n\nexchanges:\n",
        assessment.vhost,
        scalar(&layout.prefix),
    );
    for (name, exchange) in &layout.exchanges {
        let mut lines = vec![format!("type: {}", scalar(&exchange.kind.to_string()))];
        lines.extend(exchange.name.iter().map(|name| format!("name: {}", scalar(name))));
        lines.extend(exchange.alternate.iter().map(|name| format!("alternate: {}", scalar(name))));
        match exchange.bindings.is_empty() {
            true => _ = writeln!(text, "  {}: {{{}}}", scalar(name), lines.join(", ")),
            false => entry(&mut text, name, [lines, bindings(&exchange.bindings)].concat()),
        }
    }
    text += "\nqueues:\n";
    for (assessed, queue) in
        assessment.queues.iter().filter_map(|assessed| Some((assessed, layout.queues.get(&assessed.name)?)))
    {
        for reason in assessed.reasons.iter().filter(|reason| reason.verdict > Verdict::Moves) {
            let lead = if reason.verdict == Verdict::Stays { "Stays" } else { "Changes" };
            let _ = writeln!(text, "  # {lead}: {}.", crate::printable(&reason.reason));
        }
        let mut lines = vec![format!("stage: {}", queue.stage)];
        lines.extend(queue.name.iter().map(|name| format!("name: {}   # its own would collide in AWS", scalar(name))));
        lines.extend(queue.order_by.iter().map(|order| format!("order_by: {order}")));
        lines.extend(
            (queue.max_receives != default.max_receives).then(|| format!("max_receives: {}", queue.max_receives)),
        );
        lines.extend(
            (queue.retention != default.retention).then(|| format!("retention: {}s", queue.retention.as_secs())),
        );
        entry(&mut text, &assessed.name, [lines, bindings(&queue.bindings)].concat());
    }
    text
}
