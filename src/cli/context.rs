//! What every command gets: its files, its output and its signals.

use std::{io::Read, path::Path};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Exit, bad_input, env, output::Output};
use crate::{
    mapping::{self, Mapping},
    migrate::Migration,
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
}

impl Context {
    pub fn mapping_text(&self) -> anyhow::Result<String> {
        read_text(&self.config, mapping::MAX_BYTES, "name the mapping with -c FILE, or write one with `hopgate import`")
    }

    pub fn mapping(&self) -> anyhow::Result<Mapping> {
        Ok(Mapping::parse(&self.config.to_string_lossy(), &self.mapping_text()?, &env).map_err(|error| *error)?)
    }

    pub async fn migration(&self) -> anyhow::Result<Migration> {
        Migration::new(self.mapping()?, self.out.progress()).await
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
