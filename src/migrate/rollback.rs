//! Returns a queue's unconsumed SQS messages to RabbitMQ, once its stage is `rabbitmq` again.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::{
    Migration, Refused,
    apply::{REPLICA_WAIT, for_each},
};
use crate::{
    bridge::{self, Pump, one_line},
    envelope::returned,
    mapping::{Kind, Side},
    plan::{Applied, Bind, Finding},
    rabbitmq::Publisher,
    topology::shell_quote,
};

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
        let depth = self.aws.depth(&applied.layout.queue_name(name, Side::Live)).await?.unwrap_or_default();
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
            && !topology.keeps_dead_letters(queue);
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
        self.broker.admin.declare_exchange(&exchange, &Kind::Fanout, &exchange, false).await?;
        self.broker.admin.bind(&exchange, queue, false, &[Bind::default()]).await?;
        Ok(exchange)
    }

    pub async fn return_messages(&self, name: &str) -> anyhow::Result<Returned> {
        let state = self.broker.store().load().await?;
        let [queue, dead_letters] = state.applied.layout.queue_names(name, Side::Live);
        let (mut result, again) = (Returned::default(), format!("run `hopgate rollback {}` again", shell_quote(name)));
        let mut left =
            |text: String, first: &str| result.incomplete.push(Finding::new(name, text, format!("{first}{again}")));
        for tap in state.applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(name)) {
            left(format!("the old tap {} still holds messages", tap.name), "let a gateway drain it, and ");
        }
        if !self.await_replicas(name, state.revision).await? {
            left("a replica is still taking from it".into(), "see that it can reach the management API, and ");
            return Ok(result);
        }
        // Again, since the old taps have drained into SQS meanwhile.
        self.check_room(&state.applied, name).await?;

        self.progress.phase("Returning messages from SQS", 0);
        let (publisher, exchange) = (Publisher::new(&self.broker.connector, "rollback"), self.way_back(name).await?);
        let pump = Pump {
            aws: &self.aws,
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
        let (moved, stuck): (Vec<usize>, Vec<_>) = for_each(0..READERS, &read).await?.into_iter().unzip();
        self.broker.admin.delete_exchange(&exchange).await?;

        let stuck: Vec<_> = stuck.into_iter().flatten().collect();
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
        let depth = self.aws.depth(&queue).await?.unwrap_or_default();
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
        let dead_letters = self.aws.depth(&dead_letters).await?.unwrap_or_default().visible;
        Ok(Returned { returned: moved.into_iter().sum(), dead_letters, ..result })
    }

    /// Whether every replica has seen the revision, and has stopped sending to the queue.
    async fn await_replicas(&self, queue: &str, revision: u64) -> anyhow::Result<bool> {
        self.progress.phase("Waiting for the replicas", 0);
        let deadline = Instant::now() + REPLICA_WAIT;
        while Instant::now() < deadline {
            let reports = bridge::listen(&self.broker).await?;
            if reports
                .iter()
                .all(|report| report.revision >= revision && report.routes.iter().all(|route| route.queue != queue))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
