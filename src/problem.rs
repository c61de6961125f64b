//! The one form of an error that a person has to act on.

use std::fmt;

use serde::Serialize;

const HELP: &str = "\nhelp: ";

/// What is wrong, and what to do about it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, thiserror::Error)]
pub struct Problem {
    pub cause: String,
    /// Empty if there is nothing to do but wait.
    pub remedy: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    /// Any error with its causes, and the remedy that it ends in.
    pub fn of(error: &dyn fmt::Display) -> Self {
        let text = format!("{error:#}");
        text.split_once(HELP).map_or_else(|| Self::new(&text, ""), |(cause, remedy)| Self::new(cause, remedy))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        if self.remedy.is_empty() { Ok(()) } else { write!(f, "{HELP}{}", self.remedy) }
    }
}

/// An error, with its causes and its remedy, as one line of a log or a report.
pub fn one_line(error: &dyn fmt::Display) -> String {
    format!("{error:#}").replace(HELP, "; ")
}

/// The text as one word of a shell command. It has no character that a terminal would not show.
fn shell_quote(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/%".contains(c));
    let escaped = |byte: u8| match byte {
        b' '..=b'~' if !b"'\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    match text {
        _ if is_plain => text.into(),
        _ if crate::printable(text) != text => format!("$'{}'", text.bytes().map(escaped).collect::<String>()),
        _ => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// A command about one queue, for a remedy. `start` is what comes before the name, options included.
pub fn command(start: &str, queue: &str) -> String {
    format!("hopgate {start}{} {}", if queue.starts_with('-') { " --" } else { "" }, shell_quote(queue))
}

/// The text with `-c FILE` in each command that it advises.
pub fn naming_mapping(text: &str, file: Option<&str>) -> String {
    const VERBS: &str = "apply cutover dlq doctor export finish import parked plan promote rollback run status verify";
    let Some(file) = file else { return text.into() };
    let is_command = |rest: &str| VERBS.split(' ').any(|verb| rest.split([' ', '`', '\n']).next() == Some(verb));
    let mut parts = text.split("hopgate ");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, rest| match is_command(rest) && !text.ends_with('\'') {
        true => format!("{text}hopgate -c {} {rest}", shell_quote(file)),
        false => format!("{text}hopgate {rest}"),
    })
}
