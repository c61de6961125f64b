//! Takes hopgate away, once nothing needs it. Topics, live queues and their filters stay.

use std::time::Duration;

use serde::Serialize;

use super::migration::Migration;
use crate::{
    bridge::{self, Polled},
    change::{PAUSE, for_each},
    format::Machinery,
    mapping::{Paths, Producers, Side, Stage},
    plan::{Applied, Arn, Finding, Op, Refused, Sightings, added_policies},
    problem::{Problem, command},
    rabbitmq::Lock,
    topology::{ENABLE_STATISTICS, Topology, is_ours},
};

/// The end of a quiet period is waited for, if it is this near.
const WORTH_WAITING: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Finishing {
    /// How long nothing must have been published over AMQP.
    pub quiet_period: Duration,
    /// Whether to delete mirror queues that still hold copies.
    pub purge_mirrors: bool,
}

/// What `finish` would remove, and what keeps it from the rest.
#[derive(Debug, Default, Serialize)]
pub struct Leftovers {
    pub sqs_queues: Vec<String>,
    pub broker_queues: Vec<String>,
    pub broker_exchanges: Vec<String>,
    /// The policies that were added for hopgate, each with whether it is an operator policy.
    pub policies: Vec<(String, bool)>,
    /// The old queues that get their bindings back.
    pub rebound: Vec<String>,
    pub needed: Vec<Finding>,
    #[serde(skip)]
    applied: Applied,
    /// The rest of the quiet period, if only that and the gateways stand in the way.
    #[serde(skip)]
    wait: Option<Duration>,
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
                format!("move it on, or run `{}`", command("rollback", name)),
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

/// The exchanges and queues that have not been quiet for long enough, each with the seconds that are missing.
fn recent_producers(applied: &Applied, period: u64, now: u64) -> Vec<(Finding, u64)> {
    let Sightings { exchanges, queues } = &applied.sightings;
    let feeding = Paths::leading_to_moved_queues(&applied.layout);
    let exchanges = exchanges.iter().filter(|(name, _)| feeding.contains(name.as_str()));
    let queues = queues.iter().filter(|(name, _)| is_ours(name) || applied.stage(name) >= Stage::FULL);
    let recent = exchanges.chain(queues).filter(|(_, sighting)| period > 0 && now < sighting.quiet_since + period);
    let findings = recent.map(|(name, sighting)| {
        let (quiet, end) = (now.saturating_sub(sighting.quiet_since), sighting.quiet_since + period);
        let text = match sighting.was_seen {
            true => format!("it got a message over AMQP {quiet} s ago"),
            false => format!("it has been watched for only {quiet} s"),
        };
        let remedy = format!(
            "keep a gateway running, and if it stays quiet try again at {}, or shorten --quiet-period",
            crate::utc(end)
        );
        (Finding::new(name, text, remedy), end - now)
    });
    findings.collect()
}

/// The queues whose dead letters, such as delayed messages, can reach a queue that has moved.
fn feeding_queues<'a>(applied: &Applied, topology: &'a Topology) -> Vec<&'a String> {
    let feeding = Paths::leading_to_moved_queues(&applied.layout);
    let queues =
        topology.queues.values().filter(|queue| !is_ours(&queue.name) && applied.stage(&queue.name) < Stage::FULL);
    let leading = queues.filter(|queue| {
        let settings = topology.settings(queue);
        match settings.text("dead-letter-exchange") {
            Some("") => settings.text("dead-letter-routing-key").is_some_and(|to| applied.stage(to) >= Stage::FULL),
            exchange => exchange.is_some_and(|exchange| feeding.contains(exchange)),
        }
    });
    leading.filter(|queue| !queue.exclusive && topology.machinery(queue).is_none()).map(|queue| &queue.name).collect()
}

impl Migration {
    pub async fn leftovers(&self, finishing: Finishing, lock: &Lock) -> anyhow::Result<Leftovers> {
        let left = self.leftovers_now(finishing, lock).await?;
        let Some(wait) = left.wait.filter(|wait| *wait <= WORTH_WAITING) else { return Ok(left) };
        self.progress.begin("Waiting for the quiet period to end", 0);
        tokio::time::sleep(wait).await;
        self.leftovers_now(finishing, lock).await
    }

    async fn leftovers_now(&self, finishing: Finishing, lock: &Lock) -> anyhow::Result<Leftovers> {
        let (reports, topology) = (bridge::listen(&self.broker).await?, self.broker.management.topology().await?);
        let (polled, names, now) = (Polled::among(&reports), &self.broker.names, crate::unix_time());
        // Stored, so that what the gateways have seen still counts once they are stopped.
        let sight = |applied: &mut Applied| applied.sightings = applied.sight(&topology, &[&polled.sightings], now);
        let applied = self.amend(lock, sight).await?;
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
            match pair
                .iter()
                .find(|(depth, _)| !finishing.purge_mirrors && depth.is_some_and(|depth| depth.total() > 0))
            {
                Some((_, name)) => left.needed.push(Finding::new(
                    name,
                    "this mirror queue still holds copies",
                    "read them, or add --purge-mirrors",
                )),
                None => left.sqs_queues.extend(pair.into_iter().filter_map(|(depth, name)| depth.map(|_| name))),
            }
        }

        let has_gone_back = |name: &&String| applied.stage(name) <= Stage::Mirror && applied.record(name).rollbacks > 0;
        let stranded = async |name: &String| {
            let depth = self.aws.depth(&applied.account, &applied.layout.queue_name(name, Side::Live)).await?;
            let (count, remedy) = (depth.unwrap_or_default().total(), format!("run `{}`", command("rollback", name)));
            anyhow::Ok(
                (count > 0).then(|| Finding::new(name, format!("{count} of its messages are still in SQS"), remedy)),
            )
        };
        left.needed.extend(
            for_each(applied.layout.queues.keys().filter(has_gone_back), &stranded).await?.into_iter().flatten(),
        );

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
        let has_moved = applied.layout.queues.values().any(|queue| queue.stage >= Stage::FULL);
        let delays = topology
            .queues
            .values()
            .filter(|queue| has_moved && matches!(topology.machinery(queue), Some((_, Machinery::Delay))));
        for (name, held) in delays.filter_map(|queue| Some((&queue.name, queue.depth().filter(|depth| *depth > 0)?))) {
            left.needed.push(Finding::new(
                name,
                format!("it holds {held} delayed messages"),
                "keep a gateway running until it is empty",
            ));
        }
        for name in feeding_queues(&applied, &topology) {
            let ready = self.broker.admin.counts(name).await?.unwrap_or_default().ready;
            let text = format!("it holds {ready} messages that may be dead-lettered to a queue that has moved");
            left.needed
                .extend((ready > 0).then(|| Finding::new(name, text, "keep a gateway running until it is empty")));
        }
        if topology.lacks_statistics && has_moved && !finishing.quiet_period.is_zero() {
            let remedy = format!("{ENABLE_STATISTICS}, or if you know that they have, add --quiet-period 0s");
            left.needed.push(Finding::new(
                "rabbitmq",
                "it keeps no statistics, so producers cannot be seen to have stopped",
                remedy,
            ));
        }
        if left.needed.is_empty() {
            let (recent, missing): (Vec<_>, Vec<_>) =
                recent_producers(&applied, finishing.quiet_period.as_secs(), now).into_iter().unzip();
            (left.needed, left.wait) = (recent, missing.into_iter().max().map(Duration::from_secs));
        }
        if left.needed.is_empty() {
            left.needed.extend(reports.iter().map(|report| {
                Finding::new(&report.replica, "this gateway is still running", "nothing else needs it, so stop it")
            }));
        }
        if left.needed.is_empty() {
            (left.broker_queues, left.policies) = (ours, added_policies(&topology));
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

    /// Returns the policies that could not be removed. Someone else may have set them, with other rights.
    pub async fn remove_policies(&self, left: &Leftovers) -> Vec<Finding> {
        let mut kept = Vec::new();
        for (name, is_operator) in &left.policies {
            let removed = self.broker.management.delete_policy(name, *is_operator).await;
            kept.extend(removed.err().map(|error| Finding::of(&format!("the policy {name}"), Problem::of(&error))));
        }
        kept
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
