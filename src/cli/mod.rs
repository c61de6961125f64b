//! The command line. Commands return values, and `output` and `render` decide how they look.

mod args;
mod change;
mod import;
mod offline;
mod output;
mod render;
mod run;

use std::{io::Read, path::Path, process::ExitCode};

use clap::{CommandFactory, Parser};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
    mapping::{self, Mapping, MappingError},
    migrate::{Migration, Refused},
};
use args::Command;
use output::Output;

pub use args::Cli;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    /// Drift, a mismatch, or a refused step.
    No = 3,
}

impl Exit {
    fn check(passed: bool) -> Self {
        if passed { Self::Done } else { Self::No }
    }
}

/// The user's arguments or files are at fault.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadInput(String);

fn bad_input(cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> anyhow::Error {
    BadInput(format!("{cause}\nhelp: {remedy}")).into()
}

fn env(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// A file's text, or that of standard input for `-`.
fn read_text(path: &Path, limit: usize, remedy: &str) -> anyhow::Result<String> {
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
struct Context {
    config: std::path::PathBuf,
    out: Output,
}

impl Context {
    fn mapping_text(&self) -> anyhow::Result<String> {
        read_text(&self.config, mapping::MAX_BYTES, "name the mapping with -c FILE, or write one with `hopgate import`")
    }

    fn mapping(&self) -> anyhow::Result<Mapping> {
        Ok(Mapping::parse(&self.config.to_string_lossy(), &self.mapping_text()?, &env).map_err(|error| *error)?)
    }

    async fn migration(&self) -> anyhow::Result<Migration> {
        Migration::new(self.mapping()?, self.out.progress()).await
    }
}

/// Cancelled by Ctrl-C or SIGTERM. A second signal ends the process at once.
fn on_signal() -> anyhow::Result<CancellationToken> {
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

async fn dispatch(context: &Context, command: Command) -> anyhow::Result<Exit> {
    match command {
        Command::Import(args) => import::import(context, args).await,
        Command::Check { deny_warnings } => offline::check(context, deny_warnings),
        Command::Route { exchange, key, headers } => offline::route(context, &exchange, key, &headers),
        Command::Export(what) => offline::export(context, what),
        Command::Plan => change::plan(context).await,
        Command::Apply => change::apply(context).await,
        Command::Cutover { queues, stage, forget_unexplained } => {
            change::cutover(context, &queues, stage, forget_unexplained).await
        }
        Command::Rollback { queue } => change::rollback(context, queue).await,
        Command::Parked(what) => change::parked(context, what).await,
        Command::Finish => change::finish(context).await,
        Command::Verify { max_probes } => run::verify(context, max_probes).await,
        Command::Status { watch } => run::status(context, watch).await,
        Command::Run(args) => run::gateway(context, args).await,
        Command::Schema => context.out.raw(mapping::SCHEMA),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hopgate", &mut script);
            context.out.raw(&String::from_utf8_lossy(&script))
        }
    }
}

pub fn main() -> ExitCode {
    let Cli { config, json, yes, command } = Cli::parse();
    let context = Context { config, out: Output::new(json, yes) };
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(dispatch(&context, command));
        runtime.shutdown_background();
        result
    });
    let exit = result.unwrap_or_else(|error| {
        context.out.error(&error);
        match () {
            () if error.is::<Refused>() => Exit::No,
            () if error.is::<MappingError>() || error.is::<BadInput>() => Exit::BadInput,
            () => Exit::Failed,
        }
    });
    ExitCode::from(exit as u8)
}
