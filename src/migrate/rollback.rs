//! Returns a queue's unconsumed SQS messages to RabbitMQ, once its stage is `rabbitmq` again.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::migration::Migration;
use crate::{
    bridge::{self, Pump, Report},
    change::for_each,
    envelope::returned,
    mapping::{ExchangeKind, Side},
    plan::{Applied, Bind, Finding, Op, Refused, Snapshot},
    problem::one_line,
    rabbitmq::Publisher,
    topology::shell_quote,
};

/// How long replicas get to notice a new state and drain.
const REPLICA_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);
const READERS: usize = 16;

#[derive(Debug, Default, Serialize)]
pub struct Returned {
    pub returned: usize,
    /// What is left. The rollback is complete when this is empty.
    pub incomplete: Vec<Finding>,
    pub dead_letters: u64,
}

impl Migration {
    /// The messages that wait in SQS. It refuses if returning them could push others out of the queue.
    pub async fn check_room(&self, applied: &Applied, name: &str) -> anyhow::Result<u64> {
        let depth =
            self.aws.depth(&applied.account, &applied.layout.queue_name(name, Side::Live)).await?.unwrap_or_default();
        let (waiting, topology) = (depth.visible + depth.held, self.broker.management.topology().await?);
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
                "lift the limit, or set overflow to reject-publish; `hopgate cutover {} rabbitmq` goes back without returning them",
                shell_quote(name)
            );
            return Err(Refused::error(
                name,
                format!("its length limit could drop messages when {waiting} come back from SQS"),
                remedy,
            ));
        }
        Ok(waiting)
    }

    /// An exchange that leads to this queue alone, whatever a message's routing key or `CC` says.
    pub(super) async fn way_back(&self, queue: &str) -> anyhow::Result<String> {
        let exchange = self.broker.names.about("return", queue);
        self.broker.admin.perform(&Op::own_exchange(&exchange, &ExchangeKind::Fanout, &exchange, false)).await?;
        self.broker.admin.bind(&exchange, queue, false, &[Bind::default()]).await?;
        Ok(exchange)
    }

    pub async fn return_messages(&self, name: &str) -> anyhow::Result<Returned> {
        let state = self.broker.store().load().await?;
        let account = &state.applied.account;
        let [queue, dead_letters] = state.applied.layout.queue_names(name, Side::Live);
        let (mut result, again) = (Returned::default(), format!("run `hopgate rollback {}` again", shell_quote(name)));
        let mut left =
            |text: String, first: &str| result.incomplete.push(Finding::new(name, text, format!("{first}{again}")));
        for tap in state.applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(name)) {
            left(format!("the old tap {} still holds messages", tap.name), "let a gateway drain it, and ");
        }
        if !self.await_replicas(name, &state).await? {
            left("a replica is still taking from it".into(), "see that it can reach the management API, and ");
            return Ok(result);
        }
        // Again, since the old taps have drained into SQS meanwhile.
        self.check_room(&state.applied, name).await?;

        self.progress.begin("Returning messages from SQS", 0);
        let (publisher, exchange) = (Publisher::new(&self.broker.connector, "rollback"), self.way_back(name).await?);
        let pump = Pump {
            aws: &self.aws,
            account,
            publisher: &publisher,
            queue: &queue,
            exchange: &exchange,
            prepare: returned::wrap,
            mandatory: true,
        };
        let read = async |_| {
            let (mut moved, mut stuck) = (0, Vec::new());
            loop {
                let pumped = pump.once(POLL).await?;
                (0..pumped.moved).for_each(|_| self.progress.step());
                moved += pumped.moved;
                stuck.extend(pumped.stuck);
                if pumped.received == 0 {
                    return anyhow::Ok((moved, stuck));
                }
            }
        };
        // A poll can be falsely empty, the counts lag, and SNS may still deliver. So the queue is empty
        // only once nothing has come for as long as that can last.
        let (mut moved, mut stuck, mut quiet_since) = (0, Vec::new(), Instant::now());
        let (settle, mut readers) = (self.aws.delays(account).settle, READERS);
        loop {
            let (counts, failures): (Vec<usize>, Vec<_>) = for_each(0..readers, &read).await?.into_iter().unzip();
            let count: usize = counts.into_iter().sum();
            // Those that are stuck show again after a while, and must not be counted twice.
            stuck.extend(failures.into_iter().flatten().filter(|_| readers == READERS));
            if readers == READERS && !settle.is_zero() {
                self.progress.begin("Making sure that SQS is empty", 0);
            }
            (moved, readers) = (moved + count, 1);
            if count > 0 {
                quiet_since = Instant::now();
            }
            if quiet_since.elapsed() >= settle {
                break;
            }
        }
        self.broker.admin.perform(&Op::DeleteExchange(exchange.clone())).await?;

        if let Some(why) = stuck.first() {
            left(
                format!(
                    "{} messages cannot be published to RabbitMQ, and stay in {queue}: {}",
                    stuck.len(),
                    one_line(why)
                ),
                "consume them there, and ",
            );
        }
        let depth = self.aws.depth(account, &queue).await?.unwrap_or_default();
        let others = (depth.held + depth.visible).saturating_sub(stuck.len() as u64);
        if others > 0 {
            left(
                format!(
                    "SQS counts {others} more messages in {queue}, of which a consumer holds {}",
                    depth.held.min(others)
                ),
                "stop the SQS consumers, wait a minute, and ",
            );
        }
        let dead_letters = self.aws.depth(account, &dead_letters).await?.unwrap_or_default().visible;
        Ok(Returned { returned: moved, dead_letters, ..result })
    }

    /// Whether every replica has seen the revision, and has stopped sending to the queue.
    async fn await_replicas(&self, queue: &str, state: &Snapshot) -> anyhow::Result<bool> {
        self.progress.begin("Waiting for the replicas", 0);
        let deadline = Instant::now() + REPLICA_WAIT;
        // A tap that the state still has is reported by itself.
        let is_in_state = |name: &String| state.applied.taps.iter().any(|tap| tap.name == *name);
        let has_stopped = |report: &Report| {
            let mut routes = report.routes.iter().filter(|route| !is_in_state(&route.queue));
            report.revision >= state.revision
                && !routes.any(|route| route.members.iter().any(|member| member.queue == queue))
        };
        while Instant::now() < deadline {
            if bridge::listen(&self.broker).await?.iter().all(has_stopped) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
