//! YAML as a tree that keeps each scalar's text as typed, so that `1.10` stays `1.10`.
//!
//! serde_yaml gives a scalar's type or its text, but not both, and a position only with an error.
//! So one walk finds the shape, a second fetches the text of what was not a string, and a third,
//! made only to report a fault, stops at the node in question.
//!
//! A parser with spans would need one walk, but the safe ones either refuse indentation that this one
//! accepts, and that stored mappings may have, or panic on some input.

use std::{cell::Cell, collections::HashSet, fmt};

use serde::de::{self, DeserializeSeed, Deserializer, Visitor};
use serde_json::Value as Json;

use super::{Fault, MappingError, vars};
use crate::problem::Problem;

/// These bound what aliases can expand to.
const MAX_NODES: usize = 4_000_000;
const MAX_TEXT_BYTES: usize = 64 * 1024 * 1024;
const EXPANDED: &str = "with its aliases expanded";
/// Generous, because the count includes stray brackets in text and comments.
const MAX_OPEN_BRACKETS: usize = 2000;

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// Its number in reading order.
    pub id: usize,
    /// The byte at which its text starts, if the file has that without an escape.
    text_start: Option<usize>,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    /// The text, and what YAML takes it for if that is not a string.
    Scalar(String, Option<Json>),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

pub fn parse(text: &str) -> Result<Node, Box<MappingError>> {
    refuse_deep_nesting(text)?;
    let shape = walk(text, None, None).map_err(|error| syntax_error(text, &error))?;
    if !shape.lacks_text() {
        return Ok(shape);
    }
    walk(text, Some(&shape), None).map_err(|error| syntax_error(text, &error))
}

/// The line and column of a node.
pub fn position(text: &str, node: usize) -> Option<(usize, usize)> {
    let location = walk(text, None, Some(node)).err()?.location()?;
    Some((location.line(), location.column()))
}

/// The byte at which a node starts.
pub fn offset(text: &str, node: &Node) -> Option<usize> {
    if let Some(start) = node.text_start {
        return Some(start - usize::from(text[..start].ends_with(['"', '\''])));
    }
    let (line, column) = position(text, node.id)?;
    let start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
    Some(start + text[start..].chars().take(column - 1).map(char::len_utf8).sum::<usize>())
}

/// The parser takes quadratic time over open brackets before it applies its own limit on nesting.
fn refuse_deep_nesting(text: &str) -> Result<(), Box<MappingError>> {
    let mut depth = 0usize;
    let too_deep = text.bytes().position(|byte| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_OPEN_BRACKETS
    });
    too_deep.map_or(Ok(()), |at| {
        Err(Box::new(MappingError {
            position: Some((text[..=at].lines().count(), 1)),
            problem: Problem::new(
                format!("more than {MAX_OPEN_BRACKETS} brackets are open"),
                "close them; a mapping nests six levels deep",
            ),
            ..MappingError::default()
        }))
    })
}

fn syntax_error(text: &str, error: &serde_yaml::Error) -> Box<MappingError> {
    let position = error.location().map(|location| (location.line(), location.column()));
    let message = error.to_string();
    // In `{key: #}` the comment swallows the brace, and the parser notices only further down.
    let lines = text.lines().take(position.map_or(0, |(line, _)| line)).zip(1..);
    let swallowed =
        lines.filter(|(line, _)| line.split_once("key: #").is_some_and(|(before, _)| before.contains('{'))).last();
    let (position, cause, remedy) = if let Some((_, line)) = swallowed {
        (Some((line, 1)), "YAML reads # as the start of a comment", r##"quote the key: key: "#""##)
    } else if let Some(line) = text.lines().position(|line| line.contains(":\u{a0}")) {
        (
            Some((line + 1, 1)),
            "a no-break space follows a colon, as after pasting from a web page",
            "type an ordinary space there",
        )
    } else if let Some(at) = message.find(EXPANDED) {
        (
            position,
            message[at..].split(" at line ").next().unwrap_or_default(),
            "use fewer aliases, or alias smaller values",
        )
    } else if message.contains("an alias") || message.contains("unknown anchor") {
        (
            position,
            "YAML reads * as the start of an alias, and there is no such anchor",
            r#"quote the value, as in key: "*.paid""#,
        )
    } else {
        let cause = message.split(" at line ").next().unwrap_or_default();
        (
            position,
            cause,
            "indent with spaces, keep to one document, and quote any value that has : { } [ ] , # ! % or *",
        )
    };
    Box::new(MappingError { position, problem: Problem::new(cause, remedy), ..MappingError::default() })
}

fn walk(text: &str, shape: Option<&Node>, stop_at: Option<usize>) -> Result<Node, serde_yaml::Error> {
    Walk { text, next_id: &Cell::new(0), text_bytes: &Cell::new(0), text_start: &Cell::new(None), shape, stop_at }
        .deserialize(serde_yaml::Deserializer::from_str(text))
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    text: &'a str,
    /// Of the scalar that was just read.
    text_start: &'a Cell<Option<usize>>,
    next_id: &'a Cell<usize>,
    text_bytes: &'a Cell<usize>,
    shape: Option<&'a Node>,
    stop_at: Option<usize>,
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        let id = self.next_id.replace(self.next_id.get() + 1);
        if id > MAX_NODES {
            return Err(de::Error::custom(format!("{EXPANDED}, it has over {MAX_NODES} values")));
        }
        let content = match self.shape.map(|shape| &shape.content) {
            _ if self.stop_at == Some(id) => deserializer.deserialize_any(Refuse)?,
            Some(Content::Scalar(_, Some(typed))) if id > 0 => {
                Content::Scalar(de::Deserialize::deserialize(deserializer)?, Some(typed.clone()))
            }
            _ => deserializer.deserialize_any(self)?,
        };
        let node = Node { id, text_start: self.text_start.take(), content };
        if self.text_bytes.replace(self.text_bytes.get() + node.text().len()) > MAX_TEXT_BYTES {
            return Err(de::Error::custom(format!("{EXPANDED}, it has over {} MiB of text", MAX_TEXT_BYTES >> 20)));
        }
        Ok(node)
    }
}

/// Fails on anything, which makes the parser say where it is.
struct Refuse;

impl Visitor<'_> for Refuse {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }
}

macro_rules! typed_scalars {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Content, E> {
            // What JSON has no number for, such as `.inf`, is left as text.
            let typed = serde_json::to_value(value).ok().filter(|json| !json.is_null());
            Ok(Content::Scalar(String::new(), typed.or(Some(Json::from("")))))
        }
    )*};
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without a ! tag")
    }

    typed_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(String::new(), Some(Json::Null)))
    }

    fn visit_none<E: de::Error>(self) -> Result<Content, E> {
        self.visit_unit()
    }

    fn visit_str<E>(self, text: &str) -> Result<Content, E> {
        Ok(Content::Scalar(text.into(), None))
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Content, E> {
        let start = text.as_ptr().addr().checked_sub(self.text.as_ptr().addr());
        self.text_start.set(start.filter(|start| self.text.get(*start..start + text.len()) == Some(text)));
        self.visit_str(text)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut access: A) -> Result<Content, A::Error> {
        let mut shapes = self.shape.into_iter().flat_map(Node::children);
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(Walk { shape: shapes.next(), ..self })? {
            items.push(item);
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Content, A::Error> {
        let mut shapes = self.shape.into_iter().flat_map(Node::children);
        let mut entries = Vec::new();
        while let Some(key) = access.next_key_seed(Walk { shape: shapes.next(), ..self })? {
            entries.push((key, access.next_value_seed(Walk { shape: shapes.next(), ..self })?));
        }
        Ok(Content::Map(entries))
    }
}

impl Node {
    /// A list's items, or a map's keys and values in turn.
    fn children(&self) -> impl Iterator<Item = &Node> {
        let (items, entries): (&[_], &[_]) = match &self.content {
            Content::Scalar(..) => (&[], &[]),
            Content::List(items) => (items, &[]),
            Content::Map(entries) => (&[], entries),
        };
        items.iter().chain(entries.iter().flat_map(|(key, value)| [key, value]))
    }

    fn lacks_text(&self) -> bool {
        matches!(self.content, Content::Scalar(_, Some(_))) || self.children().any(Node::lacks_text)
    }

    pub fn text(&self) -> &str {
        match &self.content {
            Content::Scalar(text, _) => text,
            _ => "",
        }
    }

    /// Whether nothing was written here, or only a comment.
    pub fn is_blank(&self) -> bool {
        matches!(&self.content, Content::Scalar(text, Some(Json::Null)) if text.is_empty())
    }

    /// The tree with variables filled in and `<<` merged. A repeated key is a fault.
    pub(super) fn resolve(&self, env: &dyn Fn(&str) -> Option<String>) -> Result<Node, Fault> {
        let content = match &self.content {
            Content::Scalar(text, None) => {
                Content::Scalar(vars::expand(text, env).map_err(|fault| fault.at(self.id))?, None)
            }
            Content::Scalar(..) => self.content.clone(),
            Content::List(items) => {
                Content::List(items.iter().map(|item| item.resolve(env)).collect::<Result<_, _>>()?)
            }
            Content::Map(written) => {
                let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
                for (key, value) in written {
                    let (key, value) = (key.resolve(env)?, value.resolve(env)?);
                    if key.text() == "<<" {
                        value.merge_into(&mut merged)?;
                    } else if seen.insert(key.text().to_owned()) {
                        entries.push((key, value));
                    } else {
                        return Err(
                            Fault::new(format!("{:?} is listed twice", key.text()), "join the two into one").at(key.id)
                        );
                    }
                }
                entries.extend(merged.into_iter().filter(|(key, _)| seen.insert(key.text().to_owned())));
                Content::Map(entries)
            }
        };
        Ok(Node { content, ..*self })
    }

    fn merge_into(self, merged: &mut Vec<(Node, Node)>) -> Result<(), Fault> {
        match self.content {
            Content::Map(entries) => merged.extend(entries),
            Content::List(maps) => maps.into_iter().try_for_each(|map| map.merge_into(merged))?,
            Content::Scalar(..) => {
                return Err(Fault::new("<< merges maps only", "name an anchor, as in <<: *defaults").at(self.id));
            }
        }
        Ok(())
    }

    /// The deepest node along a path of keys and list indices. For a map's entry, that is its key.
    pub fn find(&self, path: &[String]) -> usize {
        let (mut node, mut found) = (self, self.id);
        for step in path {
            let next = match &node.content {
                Content::Map(entries) => {
                    entries.iter().find(|(key, _)| key.text() == step).map(|(key, value)| (value, key.id))
                }
                Content::List(items) => {
                    step.parse().ok().and_then(|index: usize| items.get(index)).map(|item| (item, item.id))
                }
                Content::Scalar(..) => None,
            };
            let Some(next) = next else { break };
            (node, found) = next;
        }
        found
    }

    /// The path to a node, such as `queues.billing.bindings[0]`.
    pub fn place(&self, id: usize) -> String {
        let (mut node, mut place) = (self, String::new());
        while node.id != id {
            let next = match &node.content {
                Content::Map(entries) => entries.iter().rfind(|(key, _)| key.id <= id).map(|(key, value)| {
                    let dot = if place.is_empty() { "" } else { "." };
                    (format!("{dot}{}", key.text().escape_debug()), value)
                }),
                Content::List(items) => {
                    items.iter().rposition(|item| item.id <= id).map(|at| (format!("[{at}]"), &items[at]))
                }
                Content::Scalar(..) => None,
            };
            let Some((step, child)) = next else { break };
            place += &step;
            node = child;
        }
        place
    }
}
