//! The commands that change things. Each shows the change and asks first.

use anyhow::Context as _;
use serde_json::json;

use super::{
    Context, Exit,
    args::Parked,
    bad_input, env,
    render::{self, count, findings},
};
use crate::{
    mapping::{Side, Stage, suggest, with_stage},
    migrate::{Migration, Prepared, Scope},
    plan::{Finding, Mark, Refused, Traffic},
    rabbitmq::Lock,
};

pub async fn plan(context: &Context) -> anyhow::Result<Exit> {
    let plan = context.migration().await?.prepare(Scope::Everything).await?.plan;
    context.out.result(&plan, || render::plan(&plan) + &findings("refused", &plan.refusals))?;
    Ok(Exit::check(plan.is_settled()))
}

/// A plan that has passed its gates, under the lock.
struct LockedPlan {
    migration: Migration,
    lock: Lock,
    prepared: Prepared,
}

impl LockedPlan {
    async fn prepare(context: &Context, migration: Migration, command: &str, scope: Scope<'_>) -> anyhow::Result<Self> {
        let lock = migration.lock(&format!("`hopgate {command}`"), context.lock_timeout).await?;
        let prepared = migration.prepare(scope).await?;
        if !prepared.plan.refusals.is_empty() {
            return Err(Refused(prepared.plan.refusals).into());
        }
        Ok(Self { migration, lock, prepared })
    }

    /// Returns what is still draining.
    async fn apply(&self, context: &Context, also: &str) -> anyhow::Result<Vec<Finding>> {
        let (plan, out) = (&self.prepared.plan, &context.out);
        let shown = render::plan(plan) + also;
        if plan.changes.is_empty() && also.is_empty() {
            out.say(&shown)
        } else {
            out.confirm(&shown)?
        }
        Ok(self.migration.apply(&self.prepared, &self.lock).await?.1)
    }

    async fn report(self, context: &Context, waiting: &[Finding], done: &str) -> anyhow::Result<Exit> {
        self.lock.release().await;
        let plan = &self.prepared.plan;
        let value = json!({"changes": plan.changes, "drift": plan.drift, "notes": plan.notes, "waiting": waiting});
        context.out.result(&value, || findings("note", waiting) + done)
    }
}

pub async fn apply(context: &Context) -> anyhow::Result<Exit> {
    let change = LockedPlan::prepare(context, context.migration().await?, "apply", Scope::Everything).await?;
    let waiting = change.apply(context, "").await?;
    let done = if change.prepared.plan.changes.is_empty() { "" } else { "Applied." };
    change.report(context, &waiting, done).await
}

fn require_queues(migration: &Migration, queues: &[String]) -> anyhow::Result<()> {
    let known = &migration.mapping.layout.queues;
    match queues.iter().find(|name| !known.contains_key(*name)) {
        Some(name) => Err(bad_input(
            format!("the mapping has no queue {name:?}"),
            suggest(name, known.keys().map(String::as_str), "use its RabbitMQ name".into()),
        )),
        None => Ok(()),
    }
}

/// Moves the queues, and writes their stage to the mapping.
async fn apply_move(
    context: &Context,
    change: &LockedPlan,
    queues: &[String],
    stage: Stage,
    also: &str,
) -> anyhow::Result<Vec<Finding>> {
    let waiting = change.apply(context, also).await?;
    // Read again, since the move took time.
    let (text, file) = (context.mapping_text().unwrap_or_default(), context.config.display());
    let written = with_stage(&text, queues, stage, &env)
        .context("its stage comes from a variable or is shared through an anchor")
        .and_then(|edited| {
            // Through a link and in one step, so that a crash leaves the old file or the new.
            let target = context.config.canonicalize()?;
            let draft = target.with_added_extension("hopgate-draft");
            if edited != text {
                std::fs::copy(&target, &draft)?;
                std::fs::write(&draft, edited)?;
                std::fs::rename(&draft, &target)?;
            }
            Ok(())
        });
    let remedy = format!("set stage: {stage} there yourself, or the next `hopgate apply` will offer to move back");
    let unwritten = written.err().map(|why| {
        Finding::new(&file.to_string(), format!("the stage was changed, but not written here: {why}"), remedy)
    });
    Ok(waiting.into_iter().chain(unwritten).collect())
}

pub async fn cutover(
    context: &Context,
    queues: &[String],
    stage: Stage,
    forget_unexplained: bool,
) -> anyhow::Result<Exit> {
    let migration = context.migration().await?;
    require_queues(&migration, queues)?;
    if forget_unexplained {
        let store = migration.broker.store();
        let applied = store.load().await?.applied;
        let marks = queues.iter().flat_map(|queue| Traffic::ALL.map(|traffic| Mark::traffic(traffic, &applied, queue)));
        store.unmark(&marks.collect::<Vec<_>>()).await?;
    }
    let change =
        LockedPlan::prepare(context, migration, &format!("cutover {} {stage}", queues[0]), Scope::Move(queues, stage))
            .await?;
    let waiting = apply_move(context, &change, queues, stage, "").await?;
    let (layout, side) =
        (&change.prepared.plan.next.layout, if stage == Stage::Mirror { Side::Mirror } else { Side::Live });
    let moved = |name: &String| match stage {
        Stage::RabbitMq => format!("{name} is at {stage}.\n"),
        _ => format!("{name} is at {stage}. Its SQS consumers read {}.\n", layout.queue_name(name, side)),
    };
    let done: String = queues.iter().map(moved).collect();
    change.report(context, &waiting, &done).await
}

pub async fn rollback(context: &Context, queue: String) -> anyhow::Result<Exit> {
    let (migration, queues) = (context.migration().await?, [queue.clone()]);
    require_queues(&migration, &queues)?;
    let mut change =
        LockedPlan::prepare(context, migration, &format!("rollback {queue}"), Scope::Move(&queues, Stage::RabbitMq))
            .await?;
    change.prepared.plan.notes.retain(|note| note.about != queue);
    let waiting = change.migration.check_room(&change.prepared.plan.next, &queue).await?;
    let warning = format!(
        "About {} will return from SQS. They land behind the newer ones in RabbitMQ.\n",
        count(waiting, "message")
    );
    let notes = apply_move(context, &change, &queues, Stage::RabbitMq, &warning).await?;
    let returned = change.migration.return_messages(&queue).await?;
    change.lock.release().await;
    context.out.result(&returned, || {
        let dead = if returned.dead_letters > 0 {
            format!(" Its dead-letter queue keeps {}.", returned.dead_letters)
        } else {
            String::new()
        };
        format!(
            "{}{}{queue} is at rabbitmq. Returned {}.{dead}",
            findings("note", &notes),
            findings("warning", &returned.incomplete),
            count(returned.returned, "message")
        )
    })?;
    Ok(Exit::check(returned.incomplete.is_empty()))
}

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
    require_queues(&migration, to.as_slice())?;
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

pub async fn finish(context: &Context) -> anyhow::Result<Exit> {
    let (migration, out) = (context.migration().await?, &context.out);
    let lock = migration.lock("`hopgate finish`", context.lock_timeout).await?;
    let left = migration.leftovers().await?;
    let kinds = [("SQS queue", &left.sqs_queues), ("queue", &left.broker_queues), ("exchange", &left.broker_exchanges)];
    let removals: String =
        kinds.iter().flat_map(|(kind, names)| names.iter().map(move |name| format!("  - {kind} {name}\n"))).collect();
    if !removals.is_empty() {
        let rebound: String = left
            .rebound
            .iter()
            .map(|name| format!("  + bindings of the old queue {name}, to keep what is still published\n"))
            .collect();
        let warning = if left.broker_exchanges.is_empty() {
            ""
        } else {
            "Nothing that is published to RabbitMQ after this will reach SQS."
        };
        out.confirm(&(removals + &rebound + warning))?;
        migration.finish(&left).await?;
    }
    lock.release().await;
    out.result(&left, || {
        if left.needed.is_empty() {
            "Nothing of hopgate's is left in the broker.".into()
        } else {
            findings("still needed", &left.needed)
        }
    })?;
    Ok(Exit::check(left.needed.is_empty()))
}
