//! The two halves of native routing: the filter that stands for a binding, and the attributes that
//! a native producer sets. A translation is exact or absent.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::{
    HeaderRule, Rule, Scalar,
    filter::{Filter, Test},
    topic::{is_wildcard, words},
};
use crate::{
    attribute::{self, ROUTING_KEY, ROUTING_PATH, ROUTING_TAIL, TYPED},
    contract,
    message::{Message, Value},
};

/// Stands for a header whose value no attribute can hold, so that a presence test still sees it.
const OTHER_VALUE: &str = "hopgate_other";
/// SNS does not recognise a `$or` that has a key with an operator's name.
const OPERATORS: [&str; 12] = [
    "prefix",
    "suffix",
    "numeric",
    "exists",
    "cidr",
    "anything-but",
    "equals-ignore-case",
    "wildcard",
    "exactly",
    "regex",
    "not-wildcard",
    "anything-but-ignore-case",
];
/// Each number of leading stars costs native producers one attribute.
const MAX_LEADING_STARS: usize = 3;

/// The filter that passes exactly what the binding matches, or why there is none.
pub fn translate(rule: &Rule) -> Result<Filter, String> {
    let filter = match rule {
        _ if !rule.key().is_empty() && contract::attribute_text(rule.key().as_bytes()).is_none() => {
            Err("has a character that no attribute can hold".into())
        }
        Rule::Fanout => Ok(Filter::everything()),
        Rule::Direct(key) => Ok(literal(key)),
        Rule::Topic(pattern) => topic(pattern).ok_or("has wildcards that no SNS filter can state".into()),
        Rule::Headers(rule) => headers(rule),
        Rule::Plugin(_) => Err("is evaluated by a plugin".into()),
    };
    filter.map_err(|why: String| format!("the binding with {rule} {why}"))
}

fn path(count: usize, words: &[&str]) -> String {
    format!("{count}.{}.{count}", words.join("."))
}

fn literal(key: &str) -> Filter {
    match key {
        "" => Filter::test(ROUTING_PATH, Test::Is(path(0, &[]))),
        _ => Filter::test(ROUTING_KEY, Test::Is(key.into())),
    }
}

/// A pattern, as its literal words at either end and what lies between.
fn split<'a>(words: &'a [&'a str]) -> (&'a [&'a str], &'a [&'a str], &'a [&'a str]) {
    let start = words.iter().position(|word| is_wildcard(word)).unwrap_or(words.len());
    let end = words.iter().rposition(|word| is_wildcard(word)).map_or(start, |last| last + 1);
    (&words[..start], &words[start..end], &words[end..])
}

/// For stars, then literal words, then stars: the number of leading stars, and the literal words.
fn between_stars<'a>(words: &'a [&'a str]) -> Option<(usize, &'a [&'a str])> {
    let start = words.iter().position(|word| *word != "*")?;
    let end = words.iter().rposition(|word| *word != "*")? + 1;
    let inner = &words[start..end];
    let fits = (1..=MAX_LEADING_STARS).contains(&start) && end < words.len();
    (fits && !inner.iter().any(|word| is_wildcard(word))).then_some((start, inner))
}

fn topic(pattern: &str) -> Option<Filter> {
    let words = words(pattern);
    let count = words.len();
    if let Some((skipped, inner)) = between_stars(&words) {
        let start = format!("{count}.{}.", inner.join("."));
        return Some(Filter::test(&format!("{ROUTING_TAIL}{skipped}"), Test::Prefix(start)));
    }
    let (head, middle, tail) = split(&words);
    if middle.is_empty() {
        return Some(literal(pattern));
    }
    if !middle.iter().all(|word| is_wildcard(word)) {
        return None;
    }
    let (start, end) = (head.join("."), tail.join("."));
    let starts = Filter::test(ROUTING_KEY, Test::Prefix(format!("{start}.")));
    let ends = Filter::test(ROUTING_KEY, Test::Suffix(format!(".{end}")));
    if !middle.contains(&"#") {
        let counted_end = Filter::test(ROUTING_PATH, Test::Suffix(format!(".{end}.{count}")));
        return match (head, tail) {
            ([], []) => Some(Filter::test(ROUTING_PATH, Test::Prefix(format!("{count}.")))),
            (_, []) => Some(Filter::test(ROUTING_PATH, Test::Prefix(format!("{count}.{start}.")))),
            ([], _) => Some(counted_end),
            _ => starts.and(&counted_end).ok(),
        };
    }
    // `#` may take no word. No key consists of one empty word, so that case adds nothing.
    let alone = |key: &str| if key.is_empty() { Filter::default() } else { literal(key) };
    match (head, middle.iter().filter(|word| **word == "*").count(), tail) {
        ([], 0, []) => Some(Filter::everything()),
        ([], 1, []) => Some(Filter::test(ROUTING_KEY, Test::Exists)),
        (_, 0, []) => Some(starts.or(alone(&start))),
        (_, 1, []) => Some(starts),
        ([], 0, _) => Some(ends.or(alone(&end))),
        ([], 1, _) => Some(ends),
        _ => None,
    }
}

fn headers(rule: &HeaderRule) -> Result<Filter, String> {
    let all = rule.mode.needs_all();
    let mut filter = if all { Filter::everything() } else { Filter::default() };
    for (name, wanted) in &rule.headers {
        if !attribute::suits_header(name) {
            return Err(format!("tests {name:?}, which cannot be an attribute's name"));
        }
        let one = match wanted {
            Scalar::Present if OPERATORS.contains(&name.as_str()) => {
                Filter::test(&format!("{TYPED}{name}"), Test::Exists)
            }
            Scalar::Present => Filter::test(name, Test::Exists),
            _ => comparable(name, &wanted.to_value())
                .map(|(attribute, text)| Filter::test(&attribute, Test::Is(text)))
                .ok_or_else(|| format!("compares {name:?} with a value that no attribute can hold"))?,
        };
        filter = if all { filter.and(&one)? } else { filter.or(one) };
    }
    Ok(filter)
}

/// The attribute and the text by which a filter recognises this header value. Whatever reads as a
/// number or a boolean gets an attribute that names its type, since RabbitMQ tells `1` from `"1"`
/// and LocalStack does not. So does any value of a header with an operator's name.
fn comparable(name: &str, value: &Value) -> Option<(String, String)> {
    let typed = match value {
        Value::Int(_, number) => format!("integer:{number}"),
        Value::Bool(value) => format!("bool:{value}"),
        Value::Text(text) | Value::Bytes(text) => {
            match contract::attribute_text(text).filter(|text| *text != OTHER_VALUE)? {
                text if OPERATORS.contains(&name) || text.parse::<i64>().is_ok() || text.parse::<bool>().is_ok() => {
                    format!("text:{text}")
                }
                text => return Some((name.into(), text.into())),
            }
        }
        _ => return None,
    };
    Some((format!("{TYPED}{name}"), typed)).filter(|(attribute, _)| contract::is_attribute_name(attribute))
}

/// A header as its consumers see it.
fn plain(value: &Value) -> Json {
    match value {
        Value::Int(_, number) if contract::NUMBERS.contains(number) => json!(number),
        Value::Int(_, number) => json!(number.to_string()),
        Value::Bool(value) => json!(value.to_string()),
        Value::Text(text) | Value::Bytes(text) => json!(contract::attribute_text(text).unwrap_or(OTHER_VALUE)),
        _ => json!(OTHER_VALUE),
    }
}

/// The attributes that take this message through the filters for `rules`, or why it cannot be
/// published natively. Text is a String attribute, and a number is a Number attribute.
pub fn native_attributes<'a>(
    rules: impl IntoIterator<Item = &'a Rule>,
    message: &Message,
) -> Result<BTreeMap<String, Json>, String> {
    if message.routing_keys().count() > 1 {
        return Err("SNS has nothing like CC: publish once for each key".into());
    }
    let mut attributes = BTreeMap::new();
    let mut key = "";
    if !message.routing_key.is_empty() {
        key = contract::attribute_text(&message.routing_key)
            .ok_or("the routing key has a quote, backslash, control character or emoji, which no attribute can hold")?;
        attributes.insert(ROUTING_KEY.into(), json!(key));
    }
    let key = words(key);
    attributes.insert(ROUTING_PATH.into(), json!(path(key.len(), &key)));
    for rule in rules {
        match rule {
            Rule::Topic(pattern) => {
                if let Some((skipped, _)) = between_stars(&words(pattern)) {
                    let tail = path(key.len(), key.get(skipped..).unwrap_or_default());
                    attributes.insert(format!("{ROUTING_TAIL}{skipped}"), json!(tail));
                }
            }
            Rule::Headers(rule) => {
                for (name, wanted) in rule.headers.iter().filter(|(name, _)| attribute::suits_header(name)) {
                    let Some(value) = message.header(name) else { continue };
                    attributes.insert(name.clone(), plain(value));
                    let tested = comparable(name, value)
                        .filter(|actual| comparable(name, &wanted.to_value()).as_ref() == Some(actual));
                    if OPERATORS.contains(&name.as_str()) {
                        attributes.entry(format!("{TYPED}{name}")).or_insert(json!(OTHER_VALUE));
                    }
                    attributes.extend(tested.map(|(attribute, text)| (attribute, json!(text))));
                }
            }
            _ => {}
        }
    }
    if attributes.len() > contract::MAX_ATTRIBUTES {
        return Err(format!(
            "it would need {} attributes, and SQS takes {}",
            attributes.len(),
            contract::MAX_ATTRIBUTES
        ));
    }
    Ok(attributes)
}
