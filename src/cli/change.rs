//! The commands that change the whole virtual host. Each shows the change and asks first.

use serde_json::json;

use super::{
    Context, Exit,
    args::Format,
    markdown, readiness,
    render::{self, findings},
};
use crate::{
    mapping::Stage,
    migrate::{Finishing, Scope},
    plan::{Finding, Plan, Refused},
};

pub async fn plan(context: &Context, format: Format, check: bool) -> anyhow::Result<Exit> {
    let (plan, out) =
        (context.migration().await?.prepare(Scope::Everything).await.map(|prepared| prepared.plan), &context.out);
    // A pull request needs its comment most when the plan cannot even be made.
    let plan = match plan.map_err(anyhow::Error::downcast) {
        Ok(plan) => plan,
        Err(Ok(Refused(refusals))) if format == Format::Markdown => Plan { refusals, ..Plan::default() },
        Err(Ok(refused)) => return Err(refused.into()),
        Err(Err(error)) => return Err(error),
    };
    match format {
        Format::Json => out.document(&plan)?,
        Format::Markdown => out.result(&plan, || markdown::plan(&plan))?,
        Format::Table => out.result(&plan, || render::plan(&plan) + &findings("refused", &plan.refusals))?,
    };
    Ok(Exit::check(if check { plan.refusals.is_empty() } else { plan.is_settled() }))
}

/// Shows the plan, and asks unless there is nothing to do.
pub(super) fn confirm(context: &Context, plan: &Plan, also: &str) -> anyhow::Result<()> {
    let shown = render::plan(plan) + also;
    if plan.changes.is_empty() && also.is_empty() {
        context.out.say(&shown);
        return Ok(());
    }
    context.out.confirm(&shown)
}

pub(super) fn summary(plan: &Plan, waiting: &[Finding]) -> serde_json::Value {
    json!({"changes": plan.changes, "drift": plan.drift, "notes": plan.notes, "waiting": waiting})
}

pub async fn apply(context: &Context, fix_policies: bool) -> anyhow::Result<Exit> {
    let migration = context.migration().await?;
    if fix_policies {
        let taken = migration.mapping.layout.queues.iter().filter(|(_, queue)| queue.stage > Stage::Mirror);
        readiness::fix_policies(context, &migration, &Vec::from_iter(taken.map(|(name, _)| name))).await?;
    }
    let lock = migration.lock("`hopgate apply`", context.lock_timeout).await?;
    let prepared = migration.prepare(Scope::Everything).await?;
    let plan = &prepared.plan;
    anyhow::ensure!(plan.refusals.is_empty(), Refused(plan.refusals.clone()));
    confirm(context, plan, "")?;
    let (_, waiting) = migration.apply(&prepared, &lock).await?;
    lock.release().await;
    let done = if plan.changes.is_empty() { "" } else { "Applied." };
    context.out.result(&summary(plan, &waiting), || findings("note", &waiting) + done)
}

pub async fn finish(context: &Context, finishing: Finishing) -> anyhow::Result<Exit> {
    let (migration, out) = (context.migration().await?, &context.out);
    let lock = migration.lock("`hopgate finish`", context.lock_timeout).await?;
    let left = migration.leftovers(finishing, &lock).await?;
    let (policies, mut kept) = (Vec::from_iter(left.policies.iter().map(|(name, _)| name.clone())), Vec::new());
    let kinds = [
        ("SQS queue", &left.sqs_queues),
        ("queue", &left.broker_queues),
        ("exchange", &left.broker_exchanges),
        ("policy", &policies),
    ];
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
        kept = migration.remove_policies(&left).await;
    }
    lock.release().await;
    let mut value = json!(left);
    value["kept"] = json!(kept);
    out.result(&value, || {
        if !kept.is_empty() {
            findings("not removed", &kept)
        } else if left.needed.is_empty() {
            "Nothing of hopgate's is left in the broker.".into()
        } else {
            findings("still needed", &left.needed)
        }
    })?;
    Ok(Exit::check(left.needed.is_empty()))
}
