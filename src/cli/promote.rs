//! `promote`: it asks once, tells each change as it happens, and ends with a table.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use serde_json::json;

use super::{
    Context, Exit,
    args::Promote,
    on_signal, readiness,
    render::{self, count, findings},
};
use crate::{
    change::Silent,
    mapping::Stage,
    migrate::{Footing, Migration, Promoter, Standing, Standings},
    plan::{Applied, Course},
};

fn question(course: &Course, queues: &[&String], applied: &Applied) -> String {
    let line = |name: &&String| {
        let record = applied.record(name);
        let hold = record.hold.filter(|_| record.promotion.is_none() && applied.stage(name) < course.goal);
        let lifted = hold.map(|hold| format!(", lifting its hold: {}", hold.description()));
        format!("  ~ {name}: from {}{}\n", applied.stage(name), lifted.unwrap_or_default())
    };
    let steps = Vec::from_iter(
        course.steps.iter().filter(|step| **step < course.goal).chain([&course.goal]).map(ToString::to_string),
    );
    format!(
        "{}{} will go through {}, with at least {} s at each. One whose SQS consumer is failing or absent is rolled back.\n",
        queues.iter().map(line).collect::<String>(),
        count(queues.len(), "queue"),
        steps.join(", "),
        course.soak.as_secs(),
    )
}

pub async fn promote(
    context: &Context,
    Promote { selection, to, mut steps, soak, timeout, fix_policies }: Promote,
) -> anyhow::Result<Exit> {
    let (migration, out) = (Migration { progress: Arc::new(Silent), ..context.migration().await? }, &context.out);
    let queues = selection.named(&migration.mapping.layout)?;
    if fix_policies {
        readiness::fix_policies(context, &migration, &Vec::from_iter(queues.iter().filter(|_| to > Stage::Mirror)))
            .await?;
    }
    steps.sort();
    let course = Course { goal: to, steps, soak };
    out.confirm(&question(&course, &Vec::from_iter(&queues), &migration.broker.store().load().await?.applied))?;

    let (shown, unwritten) = (RefCell::new(Standings::new()), RefCell::new(None));
    let show = |standings: &Standings| {
        let earlier = shown.replace(standings.clone());
        let moved = standings.iter().filter(|(name, one)| earlier.get(*name).is_none_or(|was| was.stage != one.stage));
        let stages = BTreeMap::from_iter(moved.map(|(name, one)| (name.clone(), one.stage)));
        if let Some(failure) =
            Some(stages).filter(|stages| !stages.is_empty()).and_then(|stages| context.write_stages(&stages))
        {
            unwritten.replace(Some(failure));
        }
        // The figures in a return's reason change at every try.
        let gist =
            |one: &Standing| (one.stage, one.footing, (one.footing != Footing::Returning).then(|| one.why.clone()));
        let news = standings.iter().filter(|(name, one)| earlier.get(*name).is_none_or(|was| gist(was) != gist(one)));
        let lines: String = news.map(|(name, standing)| render::standing(name, standing)).collect();
        out.tell(&lines, &render::tally(standings));
    };
    let stop = &on_signal()?;
    let promoter = Promoter {
        migration: &migration,
        course: &course,
        timeout,
        lock_timeout: context.lock_timeout,
        stop,
        show: &show,
    };
    let standings = promoter.run(&queues).await?;
    show(&standings);

    let (notes, arrived) =
        (Vec::from_iter(unwritten.take()), standings.values().all(|one| one.footing == Footing::Arrived));
    anyhow::ensure!(!stop.is_cancelled(), "interrupted; the same command goes on from here");
    out.result(&json!({"goal": to, "arrived": arrived, "queues": standings, "notes": notes}), || {
        format!("\n{}{}{}.", render::standings(&standings), findings("note", &notes), render::tally(&standings))
    })?;
    Ok(Exit::check(arrived))
}
