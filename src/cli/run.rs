//! The commands that go on until they are done or stopped: `run`, `verify` and `status`.

use std::{
    io::{IsTerminal, stderr, stdout},
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use tokio::net::TcpListener;
use tracing::{error, info, warn};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::{
    Context, Exit,
    args::{Run, Selection},
    on_signal, render,
};
use crate::{
    admin,
    bridge::{self, Logged, Replica},
    migrate::{Migration, Scope, Watch},
    plan::Refused,
    problem::{Problem, one_line},
};

const APPLY_RETRY: Duration = Duration::from_secs(3);

/// Only hopgate's own events are logged, because those of its libraries can hold bodies and passwords.
fn start_logging(json: bool, level: tracing::Level) {
    let layer = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let layer = if json {
        layer.json().flatten_event(true).with_span_list(false).boxed()
    } else {
        layer.with_ansi(stderr().is_terminal()).boxed()
    };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("hopgate", level)).init();
}

/// Creates what is missing, and returns the revision that has it.
async fn add_missing(migration: &Migration) -> anyhow::Result<u64> {
    // Most starts have nothing to add, and need not get in the way of a cutover.
    let plan = migration.prepare(Scope::Additions).await?.plan;
    if plan.changes.is_empty() {
        plan.refusals.iter().chain(&plan.drift).for_each(|finding| warn!("{finding}"));
        return Ok(0);
    }
    let lock = migration.lock("`hopgate run --apply`", Duration::MAX).await?;
    let result = async { migration.apply(&migration.prepare(Scope::Additions).await?, &lock).await }.await;
    lock.release().await;
    Ok(result?.0)
}

/// It runs beside the gateway, and what was applied earlier keeps flowing whatever happens here.
async fn apply_until_done(migration: &Migration, gateway: &Replica) -> anyhow::Result<()> {
    loop {
        match add_missing(migration).await {
            Ok(revision) => break gateway.await_revision(revision),
            Err(error) => match error.downcast_ref::<Refused>() {
                Some(_) if migration.broker.store().load().await.is_ok_and(|state| state.revision == 0) => {
                    return Err(error);
                }
                Some(Refused(refusals)) => {
                    refusals.iter().for_each(|refusal| error!("not applied: {refusal}"));
                    break gateway.await_revision(0);
                }
                None => warn!("cannot apply yet: {}", one_line(&error)),
            },
        }
        tokio::time::sleep(APPLY_RETRY.mul_f64(0.2 + fastrand::f64())).await;
    }
    Ok(())
}

pub async fn gateway(context: &Context, args: Run) -> anyhow::Result<Exit> {
    let stop = on_signal()?;
    let migration = Migration { progress: Arc::new(Logged), ..context.migration().await? };
    let listener = TcpListener::bind(args.listen).await.map_err(|error| {
        Problem::new(format!("cannot listen on {}: {error}", args.listen), "choose another address with --listen")
    })?;
    let gateway = Replica::new(&migration.mapping, migration.broker.clone(), migration.aws.clone())?;
    start_logging(context.out.json, args.log_level);
    // Every request in flight takes a socket, and some shells allow only 256.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        warn!("cannot raise the limit on open files: {error}");
    }
    info!(
        version = env!("CARGO_PKG_VERSION"),
        vhost = migration.mapping.rabbitmq.vhost(),
        "the board is at http://{}/",
        listener.local_addr()?
    );
    migration.mapping.warnings().iter().for_each(|problem| warn!("{}", one_line(problem)));
    if args.apply {
        gateway.await_revision(u64::MAX);
    }
    tokio::select! {
        ended = bridge::run(gateway.clone(), stop) => ended?,
        Err(error) = apply_until_done(&migration, &gateway), if args.apply => return Err(error),
        served = admin::serve(listener, gateway.clone(), migration.clone()) => served.context("the HTTP server stopped")?,
    }
    info!("stopped");
    Ok(Exit::Done)
}

pub async fn verify(context: &Context, max_probes: usize) -> anyhow::Result<Exit> {
    let verdict = context.migration().await?.verify(max_probes, on_signal()?).await?;
    let verdict = verdict.context("interrupted; the scratch copy was removed")?;
    context.out.result(&verdict, || {
        verdict.causes.iter().map(|cause| format!("warning: {cause}\n")).collect::<String>()
            + &render::verdict(&verdict)
    })?;
    Ok(Exit::check(verdict.mismatches.is_empty()))
}

pub async fn status(context: &Context, selection: &Selection, watch: bool, check: bool) -> anyhow::Result<Exit> {
    let out = &context.out;
    let migration = context.migration().await?;
    let only = (!selection.is_empty()).then_some(selection.or_all(&migration.mapping.layout)?);
    if !watch {
        let status = migration.status(only.as_ref(), None).await?;
        out.result(&status, || render::status(&status))?;
        return Ok(Exit::check(!check || !status.needs_attention()));
    }
    let mut watch = Watch::default();
    loop {
        let status = migration.status(only.as_ref(), Some(&mut watch)).await;
        if stdout().is_terminal() && !out.json {
            out.raw("\x1b[H\x1b[2J")?;
        }
        match status {
            Ok(status) if out.json => _ = out.raw(&(serde_json::to_string(&status)? + "\n"))?,
            Ok(status) => out.say(&render::status(&status)),
            Err(error) => out.aside(&format!("error: {error:#}")),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
