//! The whole migration at one moment. `status` and the board both show this.

use std::{
    collections::{BTreeMap, HashMap},
    sync::OnceLock,
    time::Duration,
};

use serde::Serialize;

use super::migration::Migration;
use crate::{
    aws::Depth,
    bridge::{self, Report, RouteReport},
    change::for_each,
    flow::BreakerState,
    mapping::{Paths, Producers, Side, Stage},
    plan::{Account, Applied, Finding, Snapshot, Urgency, drift, rebound, repairs, untakeable},
    problem::one_line,
    topology::{Topology, is_ours, shell_quote},
};

/// Status must answer during an AWS outage too.
const AWS_PATIENCE: Duration = Duration::from_secs(4);
const PARKED_PEEK: usize = 1000;

#[derive(Debug, Serialize)]
pub struct Status {
    pub vhost: String,
    pub revision: u64,
    pub replicas: Vec<String>,
    pub parked: u64,
    pub problems: Vec<String>,
    pub exchanges: Vec<ExchangeStatus>,
    pub queues: Vec<QueueStatus>,
}

#[derive(Debug, Serialize)]
pub struct ExchangeStatus {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub topic: String,
    pub producers: Producers,
    /// What waits in its taps.
    pub backlog: u64,
    pub may_go_native: bool,
    pub why_not: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct QueueStatus {
    pub name: String,
    pub stage: Stage,
    pub exchanges: Vec<String>,
    /// The per cent of its messages that go to SQS, while any flow.
    pub share: Option<f64>,
    pub rabbitmq_depth: Option<u64>,
    /// Deliveries a second from the RabbitMQ queue, to hopgate and the old consumers.
    pub rabbitmq_rate: f64,
    pub old_consumers: usize,
    pub sqs_queue: String,
    pub sqs_depth: Option<Depth>,
    pub sqs_rate: f64,
    pub dead_letters: Option<u64>,
    /// Among the first thousand parked messages.
    pub parked: Option<usize>,
    pub breaker: Option<BreakerState>,
    /// Bindings declared again since the handover, and the messages that they have brought.
    #[serde(rename = "drift_bindings")]
    pub rebound_bindings: usize,
    #[serde(rename = "drift_messages")]
    pub rebound_messages: u64,
    pub warnings: Vec<String>,
    pub next: String,
}

/// The queue that gets the traffic of this stage, and its dead-letter queue.
fn sqs_names(applied: &Applied, name: &str) -> [String; 2] {
    applied.layout.queue_names(name, if applied.stage(name) == Stage::Mirror { Side::Mirror } else { Side::Live })
}

fn unread(depth: &Depth) -> bool {
    depth.visible > 0 && depth.held == 0
}

impl Migration {
    /// With `thorough`, it also compares the mapping with what is applied, and reads parked messages to
    /// count them by queue. The board does neither: its mapping is as old as the process.
    pub async fn status(&self, thorough: bool) -> anyhow::Result<Status> {
        let (topology, state) = self.broker.survey().await?;
        let (applied, aws_problem) = (&state.applied, OnceLock::new());
        let moved = applied
            .layout
            .queues
            .keys()
            .filter(|name| applied.stage(name) > Stage::RabbitMq || applied.record(name).rollbacks > 0);
        let (depths, reports) = tokio::try_join!(
            self.depths(&applied.account, moved.flat_map(|name| sqs_names(applied, name)), &aws_problem),
            bridge::listen(&self.broker)
        )?;
        let live = applied
            .layout
            .queues
            .keys()
            .filter(|name| applied.stage(name) > Stage::Mirror)
            .map(|name| applied.layout.queue_name(name, Side::Live));
        let later = self
            .depths(&applied.account, live.filter(|name| depths.get(name).is_some_and(unread)), &aws_problem)
            .await?;
        let (parked, entries) = self.parked(if thorough { PARKED_PEEK } else { 0 }).await?;

        let dead_taps = if thorough { self.dead_taps(applied, &topology).await? } else { Default::default() };

        let mut routes: HashMap<&str, Vec<&RouteReport>> = HashMap::new();
        for route in reports.iter().flat_map(|report| &report.routes) {
            route.members.iter().for_each(|member| routes.entry(&member.queue).or_default().push(route));
        }
        let paths = Paths::new(&applied.layout);
        let queues = applied.layout.queues.keys().map(|name| {
            let mut queue =
                queue_status(name, &paths, &state, &topology, routes.get(name.as_str()).map_or(&[], Vec::as_slice));
            let [sqs_queue, dead_letters] = sqs_names(applied, name);
            queue.sqs_depth = depths.get(&sqs_queue).copied();
            queue.dead_letters = depths.get(&dead_letters).map(|depth| depth.visible);
            queue.parked = thorough.then(|| entries.iter().filter(|entry| entry.to.contains(name)).count());
            if later.get(&sqs_queue).is_some_and(|depth| unread(depth) && depth.visible >= depths[&sqs_queue].visible) {
                queue.warnings.push(format!("{sqs_queue} only grows: no SQS consumer seems to be reading it"));
            }
            QueueStatus { sqs_queue, ..queue }
        });
        Ok(Status {
            vhost: topology.vhost.clone(),
            revision: state.revision,
            queues: queues.collect(),
            exchanges: exchange_statuses(&paths, applied, &topology),
            problems: self
                .problems(&state, &topology, &reports, thorough)
                .into_iter()
                .chain(dead_taps.iter().map(|tap| format!("the tap {tap} does not answer: see `hopgate plan`")))
                .chain(aws_problem.into_inner())
                .collect(),
            replicas: reports.into_iter().map(|report| report.replica).collect(),
            parked,
        })
    }

    /// After one failure it asks no more.
    async fn depths(
        &self,
        account: &Account,
        queues: impl Iterator<Item = String>,
        problem: &OnceLock<String>,
    ) -> anyhow::Result<HashMap<String, Depth>> {
        let depth = async |name: String| {
            if problem.get().is_none() {
                match tokio::time::timeout(AWS_PATIENCE, self.aws.depth(account, &name)).await {
                    Ok(Ok(depth)) => return Ok(depth.map(|depth| (name, depth))),
                    Ok(Err(failure)) => _ = problem.set(one_line(&failure)),
                    Err(_) => _ = problem.set("SQS did not answer, so its depths are unknown".into()),
                }
            }
            anyhow::Ok(None)
        };
        Ok(for_each(queues, &depth).await?.into_iter().flatten().collect())
    }

    fn problems(&self, state: &Snapshot, topology: &Topology, reports: &[Report], thorough: bool) -> Vec<String> {
        let applied = &state.applied;
        let needs_gateway = applied.layout.queues.values().any(|queue| queue.stage > Stage::RabbitMq);
        let general = [
            (
                state.revision == 0,
                "hopgate has no state here: either nothing was applied yet, or `finish` has removed it",
            ),
            (
                thorough && state.revision > 0 && applied.layout != self.mapping.layout,
                "the mapping differs from what is applied: see `hopgate plan`",
            ),
            (!applied.switches.is_empty(), "a switch is under way; if its command was interrupted, run that again"),
            (needs_gateway && reports.is_empty(), "no gateway is reporting: start `hopgate run`"),
        ];
        let inbound = reports.iter().flat_map(|report| &report.routes).filter(|route| route.members.is_empty());
        let inbound = inbound.filter_map(|route| Some(format!("{}: {}", route.queue, route.health.problem.as_ref()?)));
        let of_replicas =
            reports.iter().flat_map(|report| report.problems.iter().map(|why| format!("{}: {why}", report.replica)));
        let mut repairs = repairs(&self.broker.names, applied, &applied.layout, topology, &|_| false);
        repairs.retain(|repair| repair.urgency == Urgency::MissesMessages && state.revision > 0);
        let lost = repairs
            .iter()
            .map(|repair| format!("a gateway or `hopgate apply` must restore the {}", repair.change.what));
        let drift = drift(&applied.layout, applied, topology);
        let drift = drift.iter().map(Finding::to_string);
        general
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, text)| text.into())
            .chain(inbound)
            .chain(of_replicas)
            .chain(lost)
            .chain(drift)
            .collect()
    }
}

fn queue_status(
    name: &str,
    paths: &Paths,
    state: &Snapshot,
    topology: &Topology,
    routes: &[&RouteReport],
) -> QueueStatus {
    let (queue, real) = (&paths.layout.queues[name], topology.queues.get(name));
    let rabbitmq_rate = real.map_or(0.0, |real| real.message_stats.deliver_get_details.rate);
    let members = routes.iter().flat_map(|route| &route.members).filter(|member| member.queue == name);
    let sqs_rate = members.fold(0.0, |sum, member| sum + member.rate);
    let share = match queue.stage {
        Stage::Share(..100) => routes.iter().find_map(|route| route.health.share),
        Stage::Share(_) if rabbitmq_rate > 0.0 => Some((100.0 * sqs_rate / rabbitmq_rate).min(100.0)),
        Stage::Sqs if sqs_rate > 0.0 => Some(100.0),
        _ => None,
    };
    let rebound_bindings = rebound(&state.applied, topology, name).len();
    let flags = [
        (
            rebound_bindings > 0,
            "an application has bound the old queue again, so messages repeat: stop it, and run `hopgate apply`",
        ),
        (
            real.is_none() && queue.stage > Stage::RabbitMq && !paths.may_be_deleted(name),
            "the broker has no such queue, so what its bindings would bring is dropped",
        ),
        (
            matches!(queue.stage, Stage::Share(..100)) && topology.old_consumer_count(name) == 0,
            "a share is a part of the flow, and with no old consumer nothing flows: start one, or go to 100%",
        ),
        (
            queue.stage > Stage::Mirror && routes.iter().any(|route| route.reply_to > 0),
            "moved messages carry reply_to, and their senders wait for a reply in RabbitMQ",
        ),
    ];
    let mut warnings: Vec<_> = routes.iter().filter_map(|route| route.health.problem.clone()).collect();
    warnings.dedup();
    warnings.extend(state.traffic(name).map(|traffic| traffic.description().into()));
    warnings.extend(flags.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()));
    QueueStatus {
        name: name.into(),
        stage: queue.stage,
        exchanges: paths.layout.rules(&queue.bindings).into_keys().map(Into::into).collect(),
        share,
        rabbitmq_depth: real.and_then(|real| real.depth()),
        rabbitmq_rate,
        old_consumers: topology.old_consumer_count(name),
        sqs_queue: String::new(),
        sqs_depth: None,
        sqs_rate,
        dead_letters: None,
        parked: None,
        breaker: routes.iter().map(|route| route.health.breaker).max(),
        rebound_bindings,
        rebound_messages: routes.iter().map(|route| route.rebound).sum(),
        warnings,
        next: next_step(name, paths, state, topology),
    }
}

fn next_step(name: &str, paths: &Paths, state: &Snapshot, topology: &Topology) -> String {
    let queue = &paths.layout.queues[name];
    let cutover = |stage: &str| format!("hopgate cutover {} {stage}", shell_quote(name));
    let Some(real) = topology.queues.get(name) else {
        return match queue.stage {
            _ if paths.may_be_deleted(name) => "done".into(),
            Stage::RabbitMq => cutover("sqs"),
            _ => "missing from the broker".into(),
        };
    };
    let once_stopped = |stage| {
        if topology.old_consumer_count(name) == 0 {
            cutover(stage)
        } else {
            format!("stop the old consumers, then: {}", cutover(stage))
        }
    };
    let whole = paths.layout.order(queue).is_some() || topology.settings(real).single_active_consumer();
    let lasting = real.kind() != "stream" && !real.auto_delete && !real.exclusive;
    match queue.stage {
        Stage::RabbitMq | Stage::Mirror if !lasting => "stays in RabbitMQ".into(),
        Stage::RabbitMq | Stage::Mirror if !queue.consumed && topology.looks_like_wait_queue(real) => {
            "stays, as a wait queue".into()
        }
        Stage::Sqs if queue.bindings.is_empty() => "move its producers to SQS".into(),
        Stage::RabbitMq if !queue.bindings.is_empty() && paths.untappable(queue).is_none() => cutover("mirror"),
        Stage::RabbitMq | Stage::Mirror if untakeable(topology, real, &[]).is_some() => {
            format!("see why it cannot be taken from: {}", cutover("100%"))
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

fn exchange_statuses(paths: &Paths, applied: &Applied, topology: &Topology) -> Vec<ExchangeStatus> {
    let (layout, mut obstacles) = (paths.layout, BTreeMap::new());
    for (name, queue) in &layout.queues {
        for (source, why) in paths.native_obstacles(name) {
            let early = (queue.stage < Stage::FULL).then(|| format!("it is at {}", queue.stage));
            why.or(early).map(|why| obstacles.entry(source).or_insert_with(|| format!("the queue {name:?}: {why}")));
        }
    }
    for (name, bindings) in
        topology.queue_bindings.iter().filter(|(name, _)| !layout.queues.contains_key(*name) && !is_ours(name))
    {
        bindings.iter().for_each(|binding| {
            _ = obstacles.entry(&binding.source).or_insert_with(|| format!("the queue {name:?} is not in the mapping"))
        });
    }
    let statuses = layout.exchanges.iter().map(|(name, exchange)| {
        let taps = applied.taps.iter().filter(|tap| tap.exchange == *name);
        let why_not = obstacles.remove(name.as_str());
        ExchangeStatus {
            name: name.clone(),
            kind: exchange.kind.to_string(),
            topic: layout.topic_name(name),
            producers: exchange.producers,
            backlog: taps.filter_map(|tap| topology.queues.get(&tap.name)?.depth()).sum(),
            may_go_native: why_not.is_none(),
            why_not,
        }
    });
    statuses.collect()
}
