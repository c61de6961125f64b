//! What `status` advises for a queue.

use crate::{
    consumer::Verdict,
    mapping::{Paths, Stage},
    plan::{FIX_POLICIES, Snapshot, moves_whole, unseen_by_mirror, untakeable},
    problem::{command, one_line},
    topology::Topology,
};

/// It never advises a step forwards, or says "done", against the verdict on the SQS consumer.
pub fn next_step(name: &str, paths: &Paths, state: &Snapshot, topology: &Topology, verdict: Option<Verdict>) -> String {
    let (step, stage) = (by_stage(name, paths, state, topology), state.applied.stage(name));
    match (state.applied.record(name).promotion, verdict.filter(|_| stage > Stage::Mirror)) {
        (_, Some(Verdict::Failing | Verdict::Absent)) => {
            format!("mend its SQS consumer, or else: {}", command("rollback", name))
        }
        (Some(promotion), _) if promotion.failure.is_none() => {
            format!("being promoted; if that has stopped: {}", command(&format!("promote --to {}", promotion.to), name))
        }
        (_, Some(Verdict::Behind)) => "give its SQS consumer more capacity".into(),
        (_, None | Some(Verdict::Unproven)) if stage > Stage::Mirror && step.contains("hopgate cutover") => {
            format!("once its SQS consumer is healthy{} {step}", if step.starts_with("hopgate") { ":" } else { "," })
        }
        _ => step,
    }
}

fn by_stage(name: &str, paths: &Paths, state: &Snapshot, topology: &Topology) -> String {
    let queue = &paths.layout.queues[name];
    let cutover = |stage: &str| format!("{} {stage}", command("cutover", name));
    let Some(real) = topology.queues.get(name) else {
        return match queue.stage {
            _ if paths.may_be_deleted(name) => "done".into(),
            Stage::RabbitMq => format!("the broker has no such queue; to have it only on SQS: {}", cutover("sqs")),
            _ => "missing from the broker: start the application that declares it".into(),
        };
    };
    let once_stopped = |stage| {
        if topology.old_consumer_count(name) == 0 {
            cutover(stage)
        } else {
            format!("stop the old consumers, then: {}", cutover(stage))
        }
    };
    let whole = moves_whole(paths.layout, queue, topology, real).is_some();
    let is_worth_a_mirror =
        !queue.bindings.is_empty() && paths.untappable(queue).is_none() && unseen_by_mirror(paths, topology, name) < 90;
    let obstacle = untakeable(topology, real, &[]);
    let lasting = real.kind() != "stream" && !real.auto_delete && !real.exclusive;
    match queue.stage {
        Stage::RabbitMq | Stage::Mirror if !lasting => "stays in RabbitMQ".into(),
        Stage::RabbitMq | Stage::Mirror if !queue.consumed && topology.looks_like_wait_queue(real) => {
            "stays, as a wait queue".into()
        }
        Stage::Sqs if queue.bindings.is_empty() => "move its producers to SQS".into(),
        Stage::RabbitMq if is_worth_a_mirror => cutover("mirror"),
        Stage::RabbitMq | Stage::Mirror if obstacle.is_some() => {
            let problem = obstacle.unwrap_or_default();
            match problem.remedy == FIX_POLICIES {
                true => format!(
                    "{}, so: {} {}",
                    problem.cause,
                    command("cutover --fix-policies", name),
                    if whole { "100%" } else { "5%" }
                ),
                false => one_line(&problem),
            }
        }
        Stage::RabbitMq | Stage::Mirror if whole => once_stopped("100%"),
        Stage::RabbitMq | Stage::Mirror => cutover("5%"),
        Stage::Share(..25) => cutover("25%"),
        Stage::Share(..100) => cutover("100%"),
        Stage::Share(_)
            if queue.bindings.is_empty()
                || paths.take_only(queue).is_some()
                || state.traffic(name).next().is_some() =>
        {
            "move its producers to SQS".into()
        }
        Stage::Share(_) => once_stopped("sqs"),
        Stage::Sqs => "done".into(),
    }
}
