//! Edits a mapping's text, and leaves every other byte as it is. The result is read back, and an edit
//! that changed anything but what was meant gives `None`.

use std::collections::{BTreeMap, HashMap};

use super::{
    Layout, Mapping, Stage,
    yaml::{self, Content, Node},
};

type Env<'a> = &'a dyn Fn(&str) -> Option<String>;
/// A key and its value.
type Pair = (Node, Node);

/// An exchange or a queue, in pieces of YAML.
#[derive(Default)]
pub struct Entry {
    pub comments: Vec<String>,
    pub name: String,
    /// Each is `key: value`, and may end in a comment.
    pub settings: Vec<String>,
    /// Each is `{…}`.
    pub bindings: Vec<String>,
    /// Whether it is written on one line.
    pub is_short: bool,
}

impl Entry {
    /// Its lines, with no indentation of their own.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.comments.iter().map(|comment| format!("# {comment}")));
        if self.is_short {
            lines.push(self.on_one_line());
            return lines;
        }
        lines.push(format!("{}:", self.name));
        lines
            .extend(self.settings.iter().cloned().chain(binding_lines(&self.bindings)).map(|line| format!("  {line}")));
        lines
    }

    fn on_one_line(&self) -> String {
        let settings = self.settings.iter().map(|line| line.split("   #").next().unwrap_or_default().to_owned());
        let bindings = (!self.bindings.is_empty()).then(|| format!("bindings: [{}]", self.bindings.join(", ")));
        format!("{}: {{{}}}", self.name, Vec::from_iter(settings.chain(bindings)).join(", "))
    }
}

fn binding_lines(bindings: &[String]) -> Vec<String> {
    let items = bindings.iter().map(|binding| format!("  - {binding}"));
    bindings.first().map(|_| "bindings:".to_owned()).into_iter().chain(items).collect()
}

/// What to add to `exchanges` or to `queues`.
#[derive(Default)]
pub struct Additions {
    pub entries: Vec<Entry>,
    /// By the name of an entry that is there, the bindings to put in front of its own.
    pub bindings: BTreeMap<String, Vec<String>>,
}

fn pairs(node: &Node) -> &[Pair] {
    if let Content::Map(pairs) = &node.content { pairs } else { &[] }
}

fn pair<'a>(node: &'a Node, key: &str) -> Option<&'a Pair> {
    pairs(node).iter().find(|(name, _)| name.text() == key)
}

fn by_name(section: Option<&Pair>) -> HashMap<String, &Pair> {
    section.iter().flat_map(|(_, node)| pairs(node)).map(|pair| (pair.0.text().replace("$${", "${"), pair)).collect()
}

/// A replacement for the bytes from `at` on, of which it drops `drop`.
struct Splice {
    at: usize,
    drop: usize,
    text: String,
}

fn insert(at: usize, text: String) -> Splice {
    Splice { at, drop: 0, text }
}

struct Document<'a> {
    byte_order_mark: &'a str,
    text: &'a str,
    root: Node,
    newline: &'static str,
}

impl<'a> Document<'a> {
    fn new(whole: &'a str) -> Option<Self> {
        let text = whole.trim_start_matches('\u{feff}');
        let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
        Some(Self { byte_order_mark: &whole[..whole.len() - text.len()], text, root: yaml::parse(text).ok()?, newline })
    }

    fn offset(&self, node: &Node) -> Option<usize> {
        yaml::offset(self.text, node)
    }

    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind('\n').map_or(0, |end| end + 1)
    }

    /// The indentation of a map's keys, unless it is written between braces.
    fn indentation(&self, (key, map): &Pair) -> Option<Option<&'a str>> {
        let at = self.offset(&pairs(map).first()?.0)?;
        let between = self.text.get(self.offset(key)?..at)?;
        let is_braced = between.trim_end().ends_with('{')
            || between.contains('{') && self.text.get(self.offset(map)?..at)?.contains('{');
        Some((!is_braced).then(|| &self.text[self.line_start(at)..at]))
    }

    /// Puts a pair in front of a map's first: as these lines, or between braces as `short`.
    fn prepend(&self, owner: &Pair, lines: &[String], short: &str) -> Option<Splice> {
        let map = &owner.1;
        let Content::Map(pairs) = &map.content else {
            return Some(Splice { at: self.offset(map)?, drop: map.text().len(), text: format!(" {{{short}}}") });
        };
        let Some((first, _)) = pairs.first() else { return Some(insert(self.offset(map)? + 1, short.into())) };
        let text = match self.indentation(owner)? {
            Some(indentation) => lines.iter().map(|line| format!("{line}{}{indentation}", self.newline)).collect(),
            None => format!("{short}, "),
        };
        Some(insert(self.offset(first)?, text))
    }

    /// Replaces the queue's own `stage` value, or else adds one.
    fn set_stage(&self, queue: &Pair, stage: Stage) -> Option<Splice> {
        let Some((_, value)) = pair(&queue.1, "stage") else {
            let line = format!("stage: {stage}");
            return self.prepend(queue, std::slice::from_ref(&line), &line);
        };
        let at = self.offset(value).map(|at| at + usize::from(self.text[at..].starts_with(['"', '\''])))?;
        let is_literal = self.text[at..].starts_with(value.text()) && !value.text().contains("${");
        is_literal.then(|| Splice { at, drop: value.text().len(), text: stage.to_string() })
    }

    fn add_bindings(&self, owner: &Pair, bindings: &[String]) -> Option<Splice> {
        let joined = bindings.join(", ");
        let Some((key, list)) = pair(&owner.1, "bindings") else {
            return self.prepend(owner, &binding_lines(bindings), &format!("bindings: [{joined}]"));
        };
        let at = self.offset(list)?;
        let Content::List(items) = &list.content else {
            return list.is_blank().then(|| insert(at, format!(" [{joined}]")));
        };
        if self.text[at..].starts_with('[') {
            return Some(insert(at + 1, if items.is_empty() { joined } else { joined + ", " }));
        }
        let (key_at, indentation) = (self.offset(key)?, &self.text[self.line_start(at)..at]);
        let lines = bindings.iter().map(|binding| format!("{indentation}- {binding}{}", self.newline));
        Some(insert(key_at + self.text[key_at..].find('\n')? + 1, lines.collect()))
    }

    /// The end of the last line before `limit` that is neither blank nor a comment at the margin.
    fn end_of_content(&self, limit: usize) -> usize {
        let is_filler = |line: &&str| line.trim().is_empty() || line.starts_with('#') || line.trim_end() == "...";
        limit - self.text[..limit].split_inclusive('\n').rev().take_while(is_filler).map(str::len).sum::<usize>()
    }

    /// Adds entries at the end of a section.
    fn add_entries(&self, section: &str, entries: &[Entry]) -> Option<Splice> {
        let (top, own) = (pairs(&self.root), pair(&self.root, section));
        let indentation = match own.filter(|(_, map)| !map.is_blank()) {
            None => "  ",
            Some(own) => match self.indentation(own).flatten() {
                Some(indentation) => indentation,
                None => {
                    return self.prepend(own, &[], &Vec::from_iter(entries.iter().map(Entry::on_one_line)).join(", "));
                }
            },
        };
        let next = top.iter().skip_while(|(key, _)| key.text() != section).nth(1);
        let limit = next.map_or(Some(self.text.len()), |(key, _)| Some(self.line_start(self.offset(key)?)))?;
        let lines = entries.iter().flat_map(Entry::lines).map(|line| format!("{indentation}{line}"));
        let lines = own.is_none().then(|| format!("{section}:")).into_iter().chain(lines);
        let (at, text) = (self.end_of_content(limit), Vec::from_iter(lines).join(self.newline));
        Some(insert(
            at,
            if self.text[..at].ends_with('\n') { text + self.newline } else { format!("{}{text}", self.newline) },
        ))
    }

    /// The edited text, if it reads as `wanted`.
    fn edited(&self, mut splices: Vec<Splice>, wanted: &Layout, env: Env) -> Option<String> {
        splices.sort_by_key(|splice| splice.at);
        // Queues that are aliases of one anchor share their stage.
        splices.dedup_by(|later, earlier| (later.at, &later.text) == (earlier.at, &earlier.text));
        let (mut edited, mut copied) = (self.byte_order_mark.to_owned(), 0);
        for Splice { at, drop, text } in splices {
            edited += self.text.get(copied..at)?;
            edited += &text;
            copied = at + drop;
        }
        edited += self.text.get(copied..)?;
        (Mapping::parse("", &edited, env).ok()?.layout == *wanted).then_some(edited)
    }
}

/// The text with these queues at these stages, if that takes only an edit of their own entries.
pub fn with_stages(text: &str, stages: &BTreeMap<String, Stage>, env: Env) -> Option<String> {
    let (document, mut wanted) = (Document::new(text)?, Mapping::parse("", text, env).ok()?.layout);
    let (listed, mut splices) = (by_name(pair(&document.root, "queues")), Vec::new());
    for (queue, &stage) in stages {
        if std::mem::replace(&mut wanted.queues.get_mut(queue)?.stage, stage) != stage {
            splices.push(document.set_stage(listed.get(queue)?, stage)?);
        }
    }
    document.edited(splices, &wanted, env)
}

/// The text with these additions to its exchanges and to its queues, if it then reads as `wanted`.
pub fn with_additions(text: &str, additions: &[Additions; 2], wanted: &Layout, env: Env) -> Option<String> {
    let (document, mut splices) = (Document::new(text)?, Vec::new());
    let mut sections = Vec::from_iter(["exchanges", "queues"].into_iter().zip(additions));
    // A section that is missing goes after what is added to the last one.
    sections.sort_by_key(|(section, _)| pair(&document.root, section).is_none());
    for (section, Additions { entries, bindings }) in sections {
        let listed = by_name(pair(&document.root, section));
        for (name, bindings) in bindings {
            splices.push(document.add_bindings(listed.get(name)?, bindings)?);
        }
        if !entries.is_empty() {
            splices.push(document.add_entries(section, entries)?);
        }
    }
    document.edited(splices, wanted, env)
}
