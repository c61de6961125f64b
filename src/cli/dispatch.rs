//! From the arguments to a command, and from its result to the exit code.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use super::{
    BadInput, Context, Exit,
    args::{Cli, Command},
    change, import, offline,
    output::Output,
    run,
};
use crate::{
    mapping::{self, MappingError},
    plan::Refused,
};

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
        Command::Schema => context.out.document(&mapping::schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hopgate", &mut script);
            context.out.raw(&String::from_utf8_lossy(&script))
        }
    }
}

pub fn main() -> ExitCode {
    let Cli { config, json, yes, lock_timeout, command } = Cli::parse();
    let context = Context { config, out: Output::new(json, yes), lock_timeout };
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
