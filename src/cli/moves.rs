//! `cutover` and `rollback`, which move the queues that they name, and `history`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::json;

use super::{
    Context, Exit,
    args::{Selection, stage},
    bad_input,
    change::{confirm, summary},
    on_signal, readiness,
    render::{self, count, findings},
};
use crate::{
    change::for_each,
    mapping::{Side, Stage},
    migrate::{DeadLetters, Migration, Wave},
    plan::{Finding, Mark, Move, Plan, Refused, Traffic},
    rabbitmq::Lock,
};

async fn lock(context: &Context, migration: &Migration, queues: &BTreeSet<String>, rest: &str) -> anyhow::Result<Lock> {
    let more = if queues.len() > 1 { " …" } else { "" };
    let purpose =
        format!("`hopgate {} {}{more}{rest}`", context.author.command, queues.first().map_or("", String::as_str));
    migration.lock(&purpose, context.lock_timeout).await
}

fn wave(context: &Context, queues: &BTreeSet<String>, stage: Stage) -> Wave {
    Wave::new(
        queues
            .iter()
            .map(|name| (name.clone(), Move { stage, why: context.author.why(), keeps_settings: false }))
            .collect(),
    )
}

/// The wave's plan. It is an error if every queue was refused.
fn plan(wave: &Wave) -> anyhow::Result<&Plan> {
    Ok(&wave.prepared.as_ref().ok_or_else(|| Refused(wave.refusals()))?.plan)
}

/// Asks, moves the queues, and writes their stages to the mapping. Returns what the user should know.
async fn carry_out(
    context: &Context,
    migration: &Migration,
    wave: &mut Wave,
    lock: &Lock,
    also: &str,
) -> anyhow::Result<Vec<Finding>> {
    let left_out = (!wave.refused.is_empty())
        .then(|| format!("{} will be left out.\n", count(wave.refused.len(), "refused queue")));
    confirm(context, plan(wave)?, &(left_out.unwrap_or_default() + also))?;
    let waiting = migration.apply_wave(wave, lock).await?;
    let stages = wave.moves.iter().map(|(name, made)| (name.clone(), made.stage)).collect();
    Ok(waiting.into_iter().chain(context.write_stages(&stages)).collect())
}

pub async fn cutover(
    context: &Context,
    mut selection: Selection,
    forget_unexplained: bool,
    fix_policies: bool,
) -> anyhow::Result<Exit> {
    let stage =
        stage(&selection.queues.pop().unwrap_or_default()).map_err(|why| bad_input(why, "put the stage last"))?;
    let migration = context.migration().await?;
    let queues = selection.named(&migration.mapping.layout)?;
    if fix_policies {
        readiness::fix_policies(context, &migration, &Vec::from_iter(queues.iter().filter(|_| stage > Stage::Mirror)))
            .await?;
    }
    if forget_unexplained {
        let store = migration.broker.store();
        let applied = store.load().await?.applied;
        let marks = queues.iter().flat_map(|queue| Traffic::ALL.map(|traffic| Mark::traffic(traffic, &applied, queue)));
        store.unmark(&marks.collect::<Vec<_>>()).await?;
    }
    let (lock, mut wave) =
        (lock(context, &migration, &queues, &format!(" {stage}")).await?, wave(context, &queues, stage));
    migration.prepare_wave(&mut wave).await?;
    let waiting = carry_out(context, &migration, &mut wave, &lock, "").await?;
    lock.release().await;
    let (plan, refusals, side) =
        (plan(&wave)?, wave.refusals(), if stage == Stage::Mirror { Side::Mirror } else { Side::Live });
    let moved = |name: &String| match stage {
        Stage::RabbitMq => format!("{name} is at {stage}.\n"),
        _ => format!("{name} is at {stage}. Its SQS consumers read {}.\n", plan.next.layout.queue_name(name, side)),
    };
    let mut value = summary(plan, &waiting);
    (value["moved"], value["refusals"]) = (json!(Vec::from_iter(wave.moves.keys())), json!(refusals));
    let text = || {
        findings("note", &waiting) + &wave.moves.keys().map(moved).collect::<String>() + &findings("refused", &refusals)
    };
    context.out.result(&value, text)?;
    Ok(Exit::check(refusals.is_empty()))
}

/// Plans the moves back for which there is room in RabbitMQ, and counts the messages that will return.
async fn prepare_rollback(migration: &Migration, wave: &mut Wave, dead_letters: DeadLetters) -> anyhow::Result<u64> {
    migration.prepare_wave(wave).await?;
    let (next, topology) = (&plan(wave)?.next, migration.broker.management.topology().await?);
    let check = async |name: &String| match migration.check_room(next, &topology, name, dead_letters).await {
        Ok(waiting) => Ok((waiting, Vec::new())),
        Err(error) => error.downcast().map(|Refused(refusals)| (0, refusals)),
    };
    let (waiting, refusals): (Vec<u64>, Vec<_>) = for_each(wave.moves.keys(), &check).await?.into_iter().unzip();
    let refusals = refusals.concat();
    if !refusals.is_empty() {
        refusals.into_iter().for_each(|refusal| wave.refuse(&refusal.about.clone(), refusal));
        migration.prepare_wave(wave).await?;
    }
    let Wave { prepared, moves, .. } = wave;
    // This command returns those messages.
    prepared.iter_mut().for_each(|prepared| prepared.plan.notes.retain(|note| !moves.contains_key(&note.about)));
    Ok(waiting.into_iter().sum())
}

pub async fn rollback(context: &Context, selection: &Selection, include_dlq: bool) -> anyhow::Result<Exit> {
    let migration = context.migration().await?;
    let (queues, dead_letters) =
        (selection.named(&migration.mapping.layout)?, if include_dlq { DeadLetters::All } else { DeadLetters::None });
    let (lock, mut wave) = (lock(context, &migration, &queues, "").await?, wave(context, &queues, Stage::RabbitMq));
    let waiting = count(prepare_rollback(&migration, &mut wave, dead_letters).await?, "message");
    let ordered = wave.moves.keys().filter(|name| plan(&wave).is_ok_and(|plan| plan.next.is_ordered(name)));
    let reordered: String =
        ordered.map(|name| format!("warning: {name} is ordered, and this breaks its order if any return\n")).collect();
    let warning =
        format!("About {waiting} will return from SQS. They land behind the newer ones in RabbitMQ.\n{reordered}");
    let notes = carry_out(context, &migration, &mut wave, &lock, &warning).await?;
    let to_return = wave.moves.keys().map(|name| (name.clone(), dead_letters)).collect();
    let results: BTreeMap<_, _> = migration.return_messages(&to_return, Duration::ZERO, &on_signal()?).await?;
    lock.release().await;

    let (incomplete, refusals) =
        (Vec::from_iter(results.values().flat_map(|result| result.incomplete.clone())), wave.refusals());
    let value = json!({
        "returned": results.values().map(|result| result.returned).sum::<usize>(),
        "dead_letters": results.values().map(|result| result.dead_letters).sum::<u64>(),
        "incomplete": incomplete,
        "refusals": refusals,
        "queues": results,
    });
    let lines = results.iter().map(|(name, result)| {
        let kept = (result.dead_letters > 0 && !include_dlq)
            .then(|| format!(" Its dead-letter queue keeps {}; --include-dlq returns them.", result.dead_letters));
        let expired = (result.expired > 0).then(|| format!(", of which {} had expired", result.expired));
        format!(
            "{name} is at rabbitmq. Returned {}{}.{}\n",
            count(result.returned, "message"),
            expired.unwrap_or_default(),
            kept.unwrap_or_default()
        )
    });
    context.out.result(&value, || {
        findings("note", &notes)
            + &findings("warning", &incomplete)
            + &lines.collect::<String>()
            + &findings("refused", &refusals)
    })?;
    Ok(Exit::check(incomplete.is_empty() && refusals.is_empty()))
}

pub async fn history(context: &Context, selection: &Selection) -> anyhow::Result<Exit> {
    let migration = context.migration().await?;
    let (queues, history) =
        (selection.or_all(&migration.mapping.layout)?, migration.broker.store().load().await?.applied.history);
    let moves = history.0.iter().flat_map(|moved| moved.queues.iter().map(move |queue| (queue, moved)));
    let moves = Vec::from_iter(moves.filter(|(queue, _)| selection.is_empty() || queues.contains(*queue)));
    let value = moves.iter().map(|(queue, moved)| {
        let (from, to, signature) = (moved.from, moved.to, &moved.signature);
        json!({"at": crate::utc(signature.at), "queue": queue, "from": from, "to": to, "by": signature.by, "why": signature.why})
    });
    context.out.result(&Vec::from_iter(value), || render::history(&moves))
}
