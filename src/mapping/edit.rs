//! Changes stages in a mapping's text, and leaves every other byte as it is.

use super::{
    Mapping, Stage,
    yaml::{self, Content, Node},
};

fn entry<'a>(node: &'a Node, key: &str) -> Option<&'a (Node, Node)> {
    let Content::Map(entries) = &node.content else { return None };
    entries.iter().find(|(name, _)| name.text() == key)
}

/// A replacement for the bytes from `at` on, of which it drops `drop`.
struct Splice {
    at: usize,
    drop: usize,
    text: String,
}

/// Replaces the queue's own `stage` value, or else adds one in front of its first key.
fn splice(text: &str, queue: &Node, stage: Stage) -> Option<Splice> {
    let offset = |node: &Node| yaml::offset(text, node.id);
    if let Some((_, value)) = entry(queue, "stage") {
        let at = offset(value).map(|at| at + usize::from(text[at..].starts_with(['"', '\''])))?;
        let literal = text[at..].starts_with(value.text()) && !value.text().contains("${");
        return literal.then(|| Splice { at, drop: value.text().len(), text: stage.to_string() });
    }
    let Content::Map(entries) = &queue.content else {
        return Some(Splice { at: offset(queue)?, drop: queue.text().len(), text: format!(" {{stage: {stage}}}") });
    };
    let Some((first, _)) = entries.first() else {
        return Some(Splice { at: offset(queue)? + 1, drop: 0, text: format!("stage: {stage}") });
    };
    let at = offset(first)?;
    let separator = match text.get(offset(queue)?..at)?.contains('{') {
        true => ", ".into(),
        false => format!("{}\n{}", if text.contains("\r\n") { "\r" } else { "" }, text[..at].rsplit('\n').next()?),
    };
    Some(Splice { at, drop: 0, text: format!("stage: {stage}{separator}") })
}

/// The text with these queues at `stage`, or `None` if that takes more than an edit of their own
/// entries. The result is read back, and must differ in those stages alone.
pub fn with_stage(text: &str, queues: &[String], stage: Stage, env: &dyn Fn(&str) -> Option<String>) -> Option<String> {
    let body = text.trim_start_matches('\u{feff}');
    let read = |text: &str| Mapping::parse("", text, env).ok().map(|mapping| mapping.layout);
    let (root, mut wanted) = (yaml::parse(body).ok()?, read(body)?);
    let (_, listed) = entry(&root, "queues")?;
    let mut splices = Vec::new();
    for queue in queues {
        if std::mem::replace(&mut wanted.queues.get_mut(queue)?.stage, stage) != stage {
            splices.push(splice(body, &entry(listed, queue)?.1, stage)?);
        }
    }
    splices.sort_by_key(|splice| std::cmp::Reverse(splice.at));
    splices.dedup_by_key(|splice| splice.at);
    let mut edited = body.to_owned();
    for Splice { at, drop, text } in splices {
        edited.get(at..at + drop)?;
        edited.replace_range(at..at + drop, &text);
    }
    (read(&edited)? == wanted).then(|| format!("{}{edited}", &text[..text.len() - body.len()]))
}
