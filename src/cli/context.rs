//! What every command gets: its files, its output and its signals.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    path::Path,
};

use anyhow::Context as _;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{BadInput, Exit, args::Selection, bad_input, env, output::Output};
use crate::{
    mapping::{self, Layout, Mapping, Stage, with_stages},
    migrate::{Author, Migration},
    plan::Finding,
};

/// A file's text, or that of standard input for `-`.
pub fn read_text(path: &Path, limit: usize, remedy: &str) -> anyhow::Result<String> {
    let (mut text, most) = (String::new(), limit as u64 + 1);
    let read = match path.to_str() {
        Some("-") => std::io::stdin().take(most).read_to_string(&mut text),
        _ => std::fs::File::open(path).and_then(|file| file.take(most).read_to_string(&mut text)),
    };
    match read {
        Ok(size) if size > limit => {
            Err(bad_input(format!("{} is larger than {} MiB", path.display(), limit >> 20), "split it by virtual host"))
        }
        Ok(_) => Ok(text),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err(bad_input(format!("{} is not UTF-8 text", path.display()), "save it as UTF-8"))
        }
        Err(error) => Err(bad_input(format!("cannot read {}: {error}", path.display()), remedy)),
    }
}

/// What every command gets.
pub struct Context {
    pub config: std::path::PathBuf,
    pub out: Output,
    pub lock_timeout: std::time::Duration,
    pub author: Author,
}

impl Context {
    pub fn mapping_text(&self) -> anyhow::Result<String> {
        read_text(&self.config, mapping::MAX_BYTES, "name the mapping with -c FILE, or write one with `hopgate import`")
    }

    pub fn mapping(&self) -> anyhow::Result<Mapping> {
        Ok(Mapping::parse(&self.config.to_string_lossy(), &self.mapping_text()?, &env).map_err(|error| *error)?)
    }

    pub async fn migration(&self) -> anyhow::Result<Migration> {
        Ok(Migration { author: self.author.clone(), ..Migration::new(self.mapping()?, self.out.progress()).await? })
    }

    /// Through a link and in one step, so that a crash leaves the old file or the new.
    pub fn write_mapping(&self, text: &str) -> anyhow::Result<()> {
        let target = self.config.canonicalize()?;
        let draft = target.with_added_extension("hopgate-draft");
        std::fs::copy(&target, &draft)?;
        std::fs::write(&draft, text)?;
        Ok(std::fs::rename(&draft, &target)?)
    }

    /// Writes the stages that queues now have to the mapping, or says why it cannot.
    pub fn write_stages(&self, stages: &BTreeMap<String, Stage>) -> Option<Finding> {
        // Read again, since a move takes time.
        let text = self.mapping_text().unwrap_or_default();
        let edited =
            with_stages(&text, stages, &env).context("a stage comes from a variable or is shared through an anchor");
        let why = edited.and_then(|edited| if edited == text { Ok(()) } else { self.write_mapping(&edited) }).err()?;
        let remedy = "set the new stage there yourself, or the next `hopgate apply` will offer to move back";
        Some(Finding::new(
            &self.config.to_string_lossy(),
            format!("the stage was changed, but not written here: {why}"),
            remedy,
        ))
    }
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.team.is_none()
    }

    /// With no name and no team, every queue.
    pub fn or_all(&self, layout: &Layout) -> anyhow::Result<BTreeSet<String>> {
        Ok(layout.select(&self.queues, self.team.as_deref()).map_err(BadInput)?)
    }

    /// For a command that changes things, and must be told which.
    pub fn named(&self, layout: &Layout) -> anyhow::Result<BTreeSet<String>> {
        if self.is_empty() {
            return Err(bad_input("no queue is named", "give names, a glob such as '*', or --team"));
        }
        self.or_all(layout)
    }
}

/// Cancelled by Ctrl-C or SIGTERM. A second signal ends the process at once.
pub fn on_signal() -> anyhow::Result<CancellationToken> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (stop, mut signals) = (CancellationToken::new(), 0);
    let token = stop.clone();
    tokio::spawn(async move {
        while signals < 2 {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            signals += 1;
            stop.cancel();
        }
        std::process::exit(Exit::Failed as i32);
    });
    Ok(token)
}
