//! From the arguments to a command, and from its result to the exit code.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use super::{
    BadInput, Context, Exit,
    args::{Cli, Command, Selection},
    change, env, export, import, moves, offline,
    output::Output,
    promote, readiness, replay, run,
};
use crate::{
    mapping::{self, MappingError},
    migrate::{Author, Finishing},
    plan::Refused,
};

const MAX_SIGNATURE_CHARS: usize = 200;

async fn dispatch(context: &Context, command: Command) -> anyhow::Result<Exit> {
    match command {
        Command::Import(args) => import::import(context, args).await,
        Command::Check { deny_warnings } => offline::check(context, deny_warnings),
        Command::Route { exchange, key, headers, body, message_id, correlation_id } => {
            offline::route(context, &exchange, &offline::message(key, &headers, body, [message_id, correlation_id])?)
        }
        Command::Export(what) => export::export(context, what).await,
        Command::Doctor => readiness::doctor(context).await,
        Command::Plan { format, check } => change::plan(context, format, check).await,
        Command::Apply { fix_policies, .. } => change::apply(context, fix_policies).await,
        Command::Promote(args) => promote::promote(context, args).await,
        Command::Cutover { words, team, forget_unexplained, fix_policies, .. } => {
            moves::cutover(context, Selection { queues: words, team }, forget_unexplained, fix_policies).await
        }
        Command::Rollback { selection, include_dlq } => moves::rollback(context, &selection, include_dlq).await,
        Command::History { selection } => moves::history(context, &selection).await,
        Command::Dlq(what) => replay::dlq(context, what).await,
        Command::Parked(what) => replay::parked(context, what).await,
        Command::Finish { quiet_period, purge_mirrors } => {
            change::finish(context, Finishing { quiet_period, purge_mirrors }).await
        }
        Command::Verify { max_probes } => run::verify(context, max_probes).await,
        Command::Status { selection, watch, check } => run::status(context, &selection, watch, check).await,
        Command::Run(args) => run::gateway(context, args).await,
        Command::Schema => context.out.document(&mapping::schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hopgate", &mut script);
            context.out.raw(&String::from_utf8_lossy(&script))
        }
    }
}

/// The applied state keeps the name and the reason, so both are cut to a size that it can bear.
fn author(actor: Option<String>, reason: Option<String>, command: &Command) -> Author {
    let (command, forces) = match *command {
        Command::Apply { force, .. } => ("apply", force),
        Command::Cutover { force, .. } => ("cutover", force),
        Command::Rollback { .. } => ("rollback", false),
        Command::Promote(_) => ("promote", false),
        _ => ("run --apply", false),
    };
    let user = || env("USER").map_or_else(crate::host_name, |user| format!("{user}@{}", crate::host_name()));
    let cut = |text: String| text.chars().take(MAX_SIGNATURE_CHARS).collect();
    Author { name: cut(actor.unwrap_or_else(user)), command, reason: reason.map(cut), forces, mapping_file: None }
}

pub fn main() -> ExitCode {
    let Cli { config, json, yes, lock_timeout, actor, reason, command } = Cli::parse();
    let mapping_file = Some(config.to_string_lossy().into_owned()).filter(|file| file != "hopgate.yaml");
    let author = Author { mapping_file: mapping_file.clone(), ..author(actor, reason, &command) };
    let context = Context { config, out: Output::new(json, yes, mapping_file), lock_timeout, author };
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
