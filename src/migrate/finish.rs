//! Takes hopgate away, once nothing needs it. Topics, live queues and their filters stay.

use serde::Serialize;

use super::migration::Migration;
use crate::{
    bridge,
    change::{PAUSE, for_each},
    mapping::{Paths, Producers, Side, Stage},
    plan::{Applied, Arn, Finding, Op, Refused},
    topology::{Topology, is_ours, shell_quote},
};

/// What `finish` would remove, and what keeps it from the rest.
#[derive(Debug, Default, Serialize)]
pub struct Leftovers {
    pub sqs_queues: Vec<String>,
    pub broker_queues: Vec<String>,
    pub broker_exchanges: Vec<String>,
    /// The old queues that get their bindings back.
    pub rebound: Vec<String>,
    pub needed: Vec<Finding>,
    #[serde(skip)]
    applied: Applied,
}

/// Why traffic still depends on the gateway.
fn dependants(applied: &Applied, topology: &Topology) -> Vec<Finding> {
    let (layout, paths, mut needed) = (&applied.layout, Paths::new(&applied.layout), Vec::new());
    for (name, queue) in layout.queues.iter().filter(|(_, queue)| queue.stage > Stage::RabbitMq) {
        let bridged =
            paths.native(queue).into_keys().find(|source| layout.exchanges[*source].producers != Producers::Native);
        if queue.stage < Stage::FULL {
            needed.push(Finding::new(
                name,
                format!("it is at {}", queue.stage),
                format!("move it on, or run `hopgate rollback {}`", shell_quote(name)),
            ));
        } else if paths.take_only(queue).is_some() || queue.bindings.is_empty() {
            let remedy = match applied.forgettable.queues.contains_key(name) {
                true => {
                    "once its producers send to SQS, stop the gateways, which would declare it again, and delete it"
                }
                false => "once its producers send to SQS, delete the RabbitMQ queue",
            };
            needed.extend(
                topology.queues.contains_key(name).then(|| Finding::new(name, "hopgate takes from it", remedy)),
            );
        } else if let Some(exchange) = bridged {
            needed.push(Finding::new(
                name,
                format!("the producers of {exchange:?} publish to RabbitMQ"),
                "apply producers: native, and then move them to its topic",
            ));
        }
    }
    let inbound = layout.exchanges.iter().filter(|(_, exchange)| exchange.inbound);
    needed.extend(inbound.map(|(name, _)| {
        Finding::new(
            name,
            "its inbound topic is fed into RabbitMQ",
            "move those producers to its own topic, and remove inbound",
        )
    }));
    needed
}

impl Migration {
    pub async fn leftovers(&self) -> anyhow::Result<Leftovers> {
        let ((topology, state), reports) = tokio::try_join!(self.broker.survey(), bridge::listen(&self.broker))?;
        let (applied, names) = (state.applied, &self.broker.names);
        let mut left = Leftovers { needed: dependants(&applied, &topology), ..Leftovers::default() };

        let unused = |name: &&String| {
            applied.stage(name) != Stage::Mirror
                && !applied.taps.iter().any(|tap| tap.side == Side::Mirror && tap.serves(name))
        };
        let pairs = applied
            .layout
            .queues
            .keys()
            .filter(unused)
            .filter(|_| self.mapping.aws.provision)
            .map(|name| applied.layout.queue_names(name, Side::Mirror));
        let look = async |pair: [String; 2]| {
            anyhow::Ok([
                (self.aws.depth(&applied.account, &pair[0]).await?, pair[0].clone()),
                (self.aws.depth(&applied.account, &pair[1]).await?, pair[1].clone()),
            ])
        };
        for pair in for_each(pairs, &look).await? {
            match pair.iter().find(|(depth, _)| depth.is_some_and(|depth| depth.visible + depth.held > 0)) {
                Some((_, name)) => {
                    left.needed.push(Finding::new(name, "this mirror queue still holds copies", "read or purge it"))
                }
                None => left.sqs_queues.extend(pair.into_iter().filter_map(|(depth, name)| depth.map(|_| name))),
            }
        }

        let ours: Vec<_> = topology
            .queues
            .values()
            .filter(|queue| is_ours(&queue.name) && !queue.exclusive)
            .map(|queue| queue.name.clone())
            .collect();
        let taken = applied.layout.queues.keys().filter(|name| applied.stage(name) >= Stage::FULL);
        for name in ours.iter().chain(taken) {
            let ready = self.broker.admin.counts(name).await?.unwrap_or_default().ready;
            let remedy = if *name == names.parked() { "see `hopgate parked list`" } else { "let a gateway drain it" };
            left.needed.extend((ready > 0).then(|| Finding::new(name, format!("it holds {ready} messages"), remedy)));
        }
        if left.needed.is_empty() {
            left.needed.extend(reports.iter().map(|report| {
                Finding::new(&report.replica, "this gateway is still running", "nothing else needs it, so stop it")
            }));
        }
        if left.needed.is_empty() {
            left.broker_queues = ours;
            let handed_over = applied.queues.iter().filter(|(name, record)| {
                applied.stage(name) == Stage::Sqs
                    && !record.original_bindings.is_empty()
                    && topology.queues.contains_key(*name)
            });
            left.rebound = handed_over.map(|(name, _)| name.clone()).collect();
            // The state goes last, so that an interrupted run can be repeated.
            left.broker_exchanges = topology.exchanges.into_keys().filter(|name| is_ours(name)).collect();
            left.broker_exchanges.sort_by_key(|name| *name == names.state());
        }
        Ok(Leftovers { applied, ..left })
    }

    pub async fn finish(&self, left: &Leftovers) -> anyhow::Result<()> {
        let (admin, applied) = (&self.broker.admin, &left.applied);
        for_each(&left.sqs_queues, async |name| Ok(self.aws.delete(&applied.account, Arn::Queue(name)).await?)).await?;
        if left.broker_exchanges.is_empty() {
            return Ok(());
        }
        // A producer that was overlooked then fills the old queue, and does not publish into nothing.
        let (layout, mut bind, mut unbind) = (&applied.layout, Vec::new(), Vec::new());
        for name in &left.rebound {
            for (exchange, rules) in layout.rules(&layout.queues[name].bindings) {
                let (source, end) =
                    (exchange.to_owned(), applied.record(name).restoring(name, exchange, layout, &rules));
                bind.push(Op::BindQueue { source: source.clone(), end: end.clone() });
                unbind.push(Op::UnbindQueue { source, kind: layout.exchanges[exchange].kind.clone(), end });
            }
        }
        for_each(&bind, |op| admin.perform(op)).await?;
        tokio::time::sleep(PAUSE).await;
        // The taps stay bound until they are deleted, so a refusal leaves no gap in what reaches them.
        for name in &left.broker_queues {
            if !self.broker.is_drained(name).await? {
                for_each(&unbind, |op| admin.perform(op)).await?;
                let remedy = "find the producer that still uses RabbitMQ, and start a gateway";
                return Err(Refused::error(name, "it has just got a message or a consumer", remedy));
            }
        }
        let queues: Vec<_> = left.broker_queues.iter().cloned().map(Op::DeleteQueue).collect();
        for_each(&queues, |op| admin.perform(op)).await?;
        for name in &left.broker_exchanges {
            admin.perform(&Op::DeleteExchange(name.clone())).await?;
        }
        Ok(())
    }
}
