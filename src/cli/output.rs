//! Where words go: results to standard output, and everything else to standard error. Colour and
//! progress bars appear only on a terminal.

use std::{
    io::{IsTerminal, Write, stderr, stdin, stdout},
    sync::{Arc, Mutex},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use super::{Exit, bad_input, render};
use crate::{change::Progress, mapping::MappingError, plan::Refused, problem::naming_mapping};

/// How a line that starts this way is coloured.
const COLOURS: [(&str, u8); 8] = [
    ("  + ", 32),
    ("  ~ ", 33),
    ("  - ", 31),
    ("error:", 31),
    ("refused:", 31),
    ("mismatch:", 31),
    ("drift:", 33),
    ("warning:", 33),
];

/// A failed write is ignored: the reader, such as `head`, has gone.
fn write(mut to: impl Write + IsTerminal, text: &str) {
    let colour = to.is_terminal() && super::env("NO_COLOR").is_none_or(|value| value.is_empty());
    let line = |line: &str| match (
        COLOURS.iter().find(|(start, _)| colour && line.starts_with(start)),
        crate::printable(line),
    ) {
        (Some((start, code)), line) => format!("\x1b[1;{code}m{start}\x1b[0m{}\n", &line[start.len()..]),
        (None, line) => line + "\n",
    };
    let _ = to.write_all(text.lines().map(line).collect::<String>().as_bytes());
}

/// A bar on a terminal. Elsewhere, a line for each phase.
#[derive(Default)]
struct Bar {
    quiet: bool,
    bar: Mutex<Option<ProgressBar>>,
}

impl Bar {
    fn replace(&self, next: Option<ProgressBar>) {
        let earlier = std::mem::replace(&mut *self.bar.lock().expect("no holder panics"), next);
        earlier.inspect(ProgressBar::finish_and_clear);
    }
}

impl Progress for Bar {
    fn begin(&self, what: &str, steps: usize) {
        if self.quiet {
            return;
        }
        if !stderr().is_terminal() {
            return write(stderr(), &if steps > 0 { format!("{what} ({steps})...") } else { format!("{what}...") });
        }
        let style =
            ProgressStyle::with_template(if steps > 0 { "{msg} {bar:30} {pos}/{len}" } else { "{msg} {spinner}" })
                .expect("a valid template");
        self.replace(None);
        let bar = ProgressBar::new(steps as u64).with_style(style).with_message(what.to_owned());
        bar.enable_steady_tick(Duration::from_millis(150));
        self.replace(Some(bar));
    }

    fn step(&self) {
        self.bar.lock().expect("no holder panics").as_ref().inspect(|bar| bar.inc(1));
    }
}

pub struct Output {
    pub json: bool,
    yes: bool,
    mapping_file: Option<String>,
    bar: Arc<Bar>,
}

impl Output {
    pub fn new(json: bool, yes: bool, mapping_file: Option<String>) -> Self {
        Self { json, yes, mapping_file, bar: Arc::new(Bar { quiet: json, ..Bar::default() }) }
    }

    pub fn progress(&self) -> Arc<dyn Progress> {
        self.bar.clone()
    }

    /// A document that is the same with and without `--json`.
    pub fn raw(&self, text: &str) -> anyhow::Result<Exit> {
        self.bar.replace(None);
        match stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                Err(anyhow::Error::new(error).context("cannot write to standard output"))
            }
            _ => Ok(Exit::Done),
        }
    }

    pub fn document(&self, value: &impl Serialize) -> anyhow::Result<Exit> {
        self.raw(&(serde_json::to_string_pretty(value)? + "\n"))
    }

    /// A command's result, which is the only thing on standard output with `--json`.
    pub fn result(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<Exit> {
        if self.json {
            return self.document(value);
        }
        self.say(&text());
        Ok(Exit::Done)
    }

    /// Words for people, which `--json` leaves out.
    pub fn say(&self, text: &str) {
        self.bar.replace(None);
        if !self.json {
            write(stdout(), &naming_mapping(text, self.mapping_file.as_deref()));
        }
    }

    pub fn aside(&self, text: &str) {
        self.bar.replace(None);
        write(stderr(), &naming_mapping(text, self.mapping_file.as_deref()));
    }

    /// News of work that goes on. On a terminal, the summary stays below it.
    pub fn tell(&self, news: &str, summary: &str) {
        self.aside(news);
        if stderr().is_terminal() {
            self.bar.begin(summary, 0);
        }
    }

    /// Shows what will change, and asks.
    pub fn confirm(&self, change: &str) -> anyhow::Result<()> {
        if self.json && !self.yes {
            self.aside(change)
        } else {
            self.say(change)
        }
        if self.yes {
            return Ok(());
        }
        if !stdin().is_terminal() {
            return Err(bad_input("nothing was changed, because there is no terminal to ask on", "add --yes"));
        }
        let _ = write!(stderr(), "Go ahead? [y/N] ");
        let mut answer = String::new();
        stdin().read_line(&mut answer)?;
        anyhow::ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "cancelled; nothing was changed");
        Ok(())
    }

    pub fn error(&self, error: &anyhow::Error) {
        let (text, details) = match (error.downcast_ref::<Refused>(), error.downcast_ref::<MappingError>()) {
            (Some(Refused(refusals)), _) => (render::findings("refused", refusals), json!({"refusals": refusals})),
            (_, mapping) => (format!("error: {error:#}"), mapping.map_or(json!({}), |mapping| json!(mapping))),
        };
        self.aside(&text);
        if self.json {
            let mut document = details;
            document["error"] = format!("{error:#}").into();
            let _ = self.document(&document);
        }
    }
}
