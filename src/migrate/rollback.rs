//! Returns queues' unconsumed SQS messages to RabbitMQ, once their stage is `rabbitmq` again.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{
    migration::Migration,
    transfer::{Effort, Transfer},
};
use crate::{
    bridge::{self, Destination, Pump, Report, WayBack},
    consumer::Depth,
    mapping::{Side, Stage},
    plan::{Applied, Finding, Refused, Snapshot},
    problem::{command, one_line},
    rabbitmq::Publisher,
    topology::Topology,
};

/// How long replicas get to notice a new state and drain.
const REPLICA_WAIT: Duration = Duration::from_secs(60);
/// Most of a queue's time goes on waiting to be sure that it is empty.
const QUEUES_AT_ONCE: usize = 64;
const STAGE_POLL: Duration = Duration::from_secs(2);

/// Which of a queue's dead letters go back with its messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeadLetters {
    None,
    /// Those sent after this time, in seconds since 1970.
    Since(u64),
    All,
}

#[derive(Debug, Default, Serialize)]
pub struct Returned {
    pub returned: usize,
    /// Those among them whose `expiration` had run out, and which the broker has expired.
    pub expired: usize,
    /// What is left. The rollback is complete when this is empty.
    pub incomplete: Vec<Finding>,
    /// Those that stay in the dead-letter queue.
    pub dead_letters: u64,
}

fn left(queue: &str, text: String, first: &str) -> Finding {
    Finding::new(queue, text, format!("{first}run `{}` again", command("rollback", queue)))
}

impl Migration {
    /// The messages that would come back. It refuses if they could push others out of the queue.
    pub async fn check_room(
        &self,
        applied: &Applied,
        topology: &Topology,
        name: &str,
        dead_letters: DeadLetters,
    ) -> anyhow::Result<u64> {
        let [queue, dead_letter_queue] = applied.layout.queue_names(name, Side::Live);
        let mut waiting = self.aws.depth(&applied.account, &queue).await?.unwrap_or_default().total();
        if dead_letters != DeadLetters::None {
            waiting += self.aws.depth(&applied.account, &dead_letter_queue).await?.unwrap_or_default().total();
        }
        self.require_room(applied, topology, name, waiting).await
    }

    pub(super) async fn require_room(
        &self,
        applied: &Applied,
        topology: &Topology,
        name: &str,
        waiting: u64,
    ) -> anyhow::Result<u64> {
        let ready = self.broker.admin.counts(name).await?.unwrap_or_default().ready;
        let Some(queue) = topology.queues.get(name) else {
            return Err(Refused::error(
                name,
                "the broker has no such queue to return messages to",
                "declare it, with the application that owns it",
            ));
        };
        let settings = topology.settings(queue);
        let overflows = settings.number("max-length").is_some_and(|limit| waiting + ready > limit as u64);
        let drops = settings.text("overflow").is_none_or(|overflow| overflow == "drop-head")
            && !topology.keeps_dead_letters(queue, &applied.record(name).original_bindings);
        if waiting > 0 && drops && (overflows || settings.number("max-length-bytes").is_some()) {
            let remedy = format!(
                "lift the limit, or set overflow to reject-publish; `{} rabbitmq` goes back without returning them",
                command("cutover", name)
            );
            return Err(Refused::error(
                name,
                format!("its length limit could drop messages when {waiting} come back from SQS"),
                remedy,
            ));
        }
        Ok(waiting)
    }

    /// A queue whose return fails does not stop the others. For as long as `patience`, it waits for the
    /// messages that a consumer holds.
    pub async fn return_messages(
        &self,
        queues: &BTreeMap<String, DeadLetters>,
        patience: Duration,
        stop: &CancellationToken,
    ) -> anyhow::Result<BTreeMap<String, Returned>> {
        let state = self.broker.store().load().await?;
        let still_taken = self.await_replicas(queues.keys().collect(), &state, stop).await?;
        let (topology, publisher) =
            (self.broker.management.topology().await?, Publisher::new(&self.broker.connector, "rollback"));
        self.progress.begin("Returning messages from SQS, until it has stayed empty", 0);
        // A poll can be falsely empty, the counts lag, and SNS may still deliver. So a queue is empty
        // only once nothing has come for as long as that can last.
        let (applied, mut effort) = (&state.applied, Effort::among(queues.len()));
        effort.quiet = self.aws.delays(&applied.account).settle;
        let returner = Returner { migration: self, applied, publisher, effort, patience };
        let stops: BTreeMap<_, _> = queues.keys().map(|name| (name, stop.child_token())).collect();
        let one = async |(name, dead_letters): (&String, &DeadLetters)| {
            let mut result = Returned::default();
            for tap in applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(name)) {
                let text = format!("the old tap {} still holds messages", tap.name);
                result.incomplete.push(left(name, text, "let a gateway drain it, and ").passing());
            }
            let work = async {
                if applied.stage(name) > Stage::Mirror {
                    anyhow::bail!(Refused(vec![Finding::new(name, "another command has moved it forwards again", "")]));
                }
                if still_taken.contains(&name) {
                    let first = "see that it can reach the management API, and ";
                    anyhow::bail!(Refused(vec![
                        left(name, "a replica is still taking from it".into(), first).passing()
                    ]));
                }
                // Again, since the old taps have drained into SQS meanwhile.
                self.check_room(applied, &topology, name, *dead_letters).await?;
                returner.run(name, *dead_letters, &stops[name], &mut result).await
            };
            match work.await.map_err(anyhow::Error::downcast) {
                Ok(()) => {}
                Err(Ok(Refused(refusals))) => result.incomplete.extend(refusals),
                Err(Err(error)) => result.incomplete.push(left(name, one_line(&error), "").passing()),
            }
            (name.clone(), result)
        };
        // Without the lock, a queue may be moved forwards again, and its messages would then go round in a circle.
        let watch = async {
            loop {
                tokio::time::sleep(STAGE_POLL).await;
                if let Ok(Snapshot { applied, .. }) = self.broker.store().load().await {
                    stops
                        .iter()
                        .filter(|(name, _)| applied.stage(name) > Stage::Mirror)
                        .for_each(|(_, stop)| stop.cancel());
                }
            }
        };
        let results = stream::iter(queues).map(&one).buffer_unordered(QUEUES_AT_ONCE).collect();
        Ok(tokio::select! { results = results => results, never = watch => never })
    }

    /// Waits until every replica has seen these queues go back, and has stopped sending to them. Returns
    /// those for which that did not happen.
    async fn await_replicas<'q>(
        &self,
        mut queues: Vec<&'q String>,
        state: &Snapshot,
        stop: &CancellationToken,
    ) -> anyhow::Result<Vec<&'q String>> {
        self.progress.begin("Waiting for the replicas", 0);
        let deadline = Instant::now() + REPLICA_WAIT;
        // A tap that the state still has is reported by itself.
        let is_in_state = |name: &String| state.applied.taps.iter().any(|tap| tap.name == *name);
        let has_stopped = |report: &Report, queue: &String| {
            let mut routes = report.routes.iter().filter(|route| !is_in_state(&route.queue));
            report.revision >= state.revision
                && !routes.any(|route| route.members.iter().any(|member| member.queue == *queue))
        };
        while !queues.is_empty() && Instant::now() < deadline && !stop.is_cancelled() {
            let reports = bridge::listen(&self.broker).await?;
            queues.retain(|queue| !reports.iter().all(|report| has_stopped(report, queue)));
        }
        Ok(queues)
    }
}

struct Returner<'a> {
    migration: &'a Migration,
    applied: &'a Applied,
    publisher: Publisher,
    effort: Effort,
    patience: Duration,
}

impl Returner<'_> {
    /// `result` counts what was returned even if this fails.
    async fn run(
        &self,
        name: &str,
        dead_letters: DeadLetters,
        stop: &CancellationToken,
        result: &mut Returned,
    ) -> anyhow::Result<()> {
        let &Self { migration, applied, ref publisher, effort, patience } = self;
        let (aws, account, way_back) =
            (&*migration.aws, &applied.account, WayBack::open(&migration.broker, name).await?);
        let [queue, dead_letter_queue] = &applied.layout.queue_names(name, Side::Live);
        let to = &Destination::Back(publisher, &way_back, applied.layout.queues[name].format);
        let transfer =
            |queue, since: u64| Transfer::new(Pump { aws, account, queue, to, sent_within: since * 1000..u64::MAX });
        let mut transfers = vec![transfer(queue, 0)];
        match dead_letters {
            DeadLetters::None => {}
            DeadLetters::Since(time) => transfers.push(transfer(dead_letter_queue, time)),
            DeadLetters::All => transfers.push(transfer(dead_letter_queue, 0)),
        }
        let others =
            |depth: Depth| depth.total().saturating_sub(transfers[0].stuck().map_or(0, |(count, _)| count as u64));
        let work = async {
            migration.transfer(&transfers, effort, stop).await?;
            let (mut depth, deadline) =
                (aws.depth(account, queue).await?.unwrap_or_default(), Instant::now() + patience);
            while others(depth) > 0 && Instant::now() < deadline && !stop.is_cancelled() {
                migration.transfer(&transfers[..1], Effort::CONTEST, stop).await?;
                depth = aws.depth(account, queue).await?.unwrap_or_default();
            }
            // The last messages to leave the queue may have become dead letters.
            migration.transfer(&transfers[1..], Effort::among(usize::MAX), stop).await?;
            anyhow::Ok(depth)
        };
        let depth = work.await;
        result.returned = transfers.iter().map(Transfer::moved).sum();
        result.expired = transfers.iter().map(Transfer::expired).sum();
        let depth = depth?;
        way_back.close().await?;

        for (transfer, queue) in transfers.iter().zip([queue, dead_letter_queue]) {
            result.incomplete.extend(transfer.stuck().map(|(count, why)| {
                let text = format!("{count} messages cannot be published to RabbitMQ, and stay in {queue}: {why}");
                left(name, text, "consume them there, and ")
            }));
        }
        let others = others(depth);
        if stop.is_cancelled() {
            result.incomplete.push(left(name, "the return was interrupted".into(), ""));
        } else if others > 0 {
            let text = format!(
                "SQS counts {others} more messages in {queue}, of which a consumer holds {}",
                depth.held.min(others)
            );
            result.incomplete.push(left(name, text, "stop the SQS consumers, wait a minute, and ").passing());
        }
        result.dead_letters = aws.depth(account, dead_letter_queue).await?.unwrap_or_default().total();
        Ok(())
    }
}
