//! `parked` and `dlq`: the messages that hopgate, or an SQS consumer, has given up on.

use serde_json::json;

use super::{
    Context, Exit,
    args::{Dlq, Parked},
    bad_input, on_signal,
    render::{self, count, findings},
};
use crate::mapping::suggest;

pub async fn parked(context: &Context, what: Parked) -> anyhow::Result<Exit> {
    let (migration, out) = (context.migration().await?, &context.out);
    let (total, entries) = migration.parked(if let Parked::List { limit } = what { limit } else { 10 }).await?;
    let listing = format!(
        "{}{} parked{}.\n",
        render::parked(&entries),
        count(total, "message"),
        if total > entries.len() as u64 { format!("; the first {} are shown", entries.len()) } else { String::new() }
    );
    let Parked::Replay { to } = what else {
        return out.result(&json!({"total": total, "messages": entries}), || listing);
    };
    let known = &migration.mapping.layout.queues;
    if let Some(name) = to.as_ref().filter(|name| !known.contains_key(*name)) {
        let remedy = suggest(name, known.keys().map(String::as_str), "use its RabbitMQ name".into());
        return Err(bad_input(format!("the mapping has no queue {name:?}"), remedy));
    }
    if total > 0 {
        out.confirm(&format!("{listing}Each will be sent to the queues that missed it."))?;
    }
    let lock = migration.lock("`hopgate parked replay`", context.lock_timeout).await?;
    let result = migration.replay(to.as_deref(), &lock).await?;
    lock.release().await;
    out.result(&result, || {
        format!(
            "{}Replayed {}; {} still parked.",
            render::parked(&result.left),
            count(result.replayed, "message"),
            result.left.len()
        )
    })?;
    Ok(Exit::check(result.left.is_empty()))
}

pub async fn dlq(context: &Context, what: Dlq) -> anyhow::Result<Exit> {
    let (migration, out) = (context.migration().await?, &context.out);
    let (queues, limit) = match &what {
        Dlq::List { selection, limit } => (selection.or_all(&migration.mapping.layout)?, *limit),
        Dlq::Replay { selection } => (selection.or_all(&migration.mapping.layout)?, 0),
    };
    let found = migration.dead_letters(&queues, limit).await?;
    let (total, listing) = (found.iter().map(|queue| queue.total).sum::<u64>(), render::dead_letters(&found));
    if matches!(what, Dlq::List { .. }) {
        return out.result(&json!({"total": total, "queues": found}), || listing);
    }
    if total > 0 {
        out.confirm(&format!(
            "{listing}Each will go to the side that handles its queue now, behind the newer messages."
        ))?;
    }
    let lock = migration.lock("`hopgate dlq replay`", context.lock_timeout).await?;
    let result = migration.replay_dead_letters(&found, &lock, &on_signal()?).await?;
    lock.release().await;
    out.result(&result, || {
        format!("{}Replayed {}.", findings("warning", &result.left), count(result.replayed, "message"))
    })?;
    Ok(Exit::check(result.left.is_empty()))
}
