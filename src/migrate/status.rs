//! The whole migration at one moment. `status` and the board both show this.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::OnceLock,
    time::Duration,
};

use serde::Serialize;

use super::{migration::Migration, next_step::next_step, parked::ParkedEntry};
use crate::{
    bridge::{self, Polled, Report, RouteReport},
    change::for_each,
    consumer::{Counts, Depth, Judgement, Verdict},
    flow::BreakerState,
    mapping::{Paths, Producers, Side, Stage},
    plan::{
        Account, Applied, Finding, Hold, Moved, REQUESTS, Sighting, Sightings, Snapshot, Urgency, blind_mirror, drift,
        rebound, repairs,
    },
    problem::{command, naming_mapping, one_line},
    topology::Topology,
};

/// Status must answer during an AWS outage too.
const AWS_PATIENCE: Duration = Duration::from_secs(4);
const PARKED_PEEK: usize = 1000;
/// Of more SQS queues than this, it takes the counts that a gateway has polled.
const ASKED_ITSELF: usize = 200;
const SHOWN_MOVES: usize = 30;

/// What someone who looks again and again remembers, so that parked messages are read only when their count changes.
#[derive(Default)]
pub struct Watch {
    parked: Option<(u64, Vec<ParkedEntry>)>,
}

#[derive(Debug, Serialize)]
pub struct Status {
    pub vhost: String,
    pub revision: u64,
    pub replicas: Vec<String>,
    pub parked: u64,
    pub problems: Vec<String>,
    pub exchanges: Vec<ExchangeStatus>,
    pub queues: Vec<QueueStatus>,
    /// The latest moves, the newest first.
    pub history: Vec<Moved>,
}

impl Status {
    pub fn needs_attention(&self) -> bool {
        self.parked > 0 || !self.problems.is_empty() || self.queues.iter().any(|queue| !queue.warnings.is_empty())
    }
}

/// What producers publish over AMQP.
#[derive(Debug, Serialize)]
pub struct Publishing {
    /// Messages a second.
    pub rate: f64,
    /// Unknown if no gateway has seen it happen.
    pub last_seen: Option<String>,
    /// Since when nothing is known to have been published.
    pub quiet_since: Option<String>,
}

impl Publishing {
    fn new(rate: f64, sighting: Option<&Sighting>) -> Self {
        let time = |sighting: &Sighting| crate::utc(sighting.quiet_since);
        Self {
            rate,
            last_seen: sighting.filter(|sighting| sighting.was_seen).map(time),
            quiet_since: sighting.filter(|_| rate == 0.0).map(time),
        }
    }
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
    pub publishing: Publishing,
}

#[derive(Debug, Serialize)]
pub struct QueueStatus {
    pub name: String,
    pub team: Option<String>,
    pub stage: Stage,
    /// On the consumer of the SQS queue that gets its traffic. It needs a running gateway.
    pub verdict: Option<Verdict>,
    pub evidence: Option<String>,
    /// Whether its take leaves the messages to the old consumers because of that.
    pub stepped_back: bool,
    pub hold: Option<Hold>,
    /// The goal of a promotion that has not ended.
    pub promoting_to: Option<Stage>,
    /// At `rabbitmq` or `mirror`, what an earlier stage left in the live SQS queue and its dead-letter queue.
    pub left_in_sqs: Option<Counts>,
    /// For a work queue.
    pub publishing: Option<Publishing>,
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

impl QueueStatus {
    /// Adds what SQS counts, and what the gateways have made of that.
    fn with_sqs(mut self, applied: &Applied, counts: &HashMap<String, Counts>, judgement: Option<&Judgement>) -> Self {
        let (name, is_live) = (&self.name, self.stage > Stage::Mirror);
        let counts_of = |side| counts.get(&applied.layout.queue_name(name, side)).copied();
        let side = if self.stage == Stage::Mirror { Side::Mirror } else { Side::Live };
        self.sqs_queue = applied.layout.queue_name(name, side);
        (self.sqs_depth, self.dead_letters) = counts_of(side).map(|counts| (counts.depth, counts.dead_letters)).unzip();
        self.left_in_sqs = counts_of(Side::Live).filter(|counts| !is_live && *counts != Counts::default());
        if let Some(Counts { depth, dead_letters }) = self.left_in_sqs {
            let flag = if dead_letters > 0 { " --include-dlq" } else { "" };
            self.warnings.push(format!(
                "an earlier stage left {} messages and {dead_letters} dead letters in SQS: {}",
                depth.total(),
                command(&format!("rollback{flag}"), name)
            ));
        } else if let Some(count @ 1..) = self.dead_letters.filter(|_| is_live) {
            self.warnings.push(format!("it has {count} dead letters: {}", command("dlq list", name)));
        }
        if let Some(Judgement { verdict, evidence, .. }) = judgement {
            // Nobody need be reading a mirror.
            let is_bad =
                if is_live { verdict.is_broken() || *verdict == Verdict::Behind } else { *verdict == Verdict::Failing };
            self.warnings.extend(is_bad.then(|| format!("its SQS consumer is {verdict}: {evidence}")));
            (self.verdict, self.evidence) = (Some(*verdict), Some(evidence.clone()));
        }
        self
    }

    fn with_parked(mut self, entries: &[ParkedEntry]) -> Self {
        let own = Vec::from_iter(entries.iter().filter(|entry| entry.to.contains(&self.name)));
        let warning = |first: &&ParkedEntry| {
            format!("{} of its messages are parked ({}): hopgate parked list", own.len(), first.reason)
        };
        self.warnings.extend(own.first().map(warning));
        Self { parked: Some(own.len()), ..self }
    }

    /// Advises no step forwards, and says "done" of nothing, while messages cannot get through.
    fn with_obstacles(mut self, is_missing: bool, is_failing: bool) -> Self {
        self.warnings
            .extend(is_missing.then(|| format!("the SQS queue {} does not exist: hopgate apply", self.sqs_queue)));
        let goes_on = self.next == "done" || self.next.contains("hopgate cutover") || self.next.starts_with("move its");
        if goes_on && (is_missing || is_failing) {
            self.next = "wait until its messages get through".into();
        }
        self
    }
}

fn selected<'a>(applied: &'a Applied, only: Option<&BTreeSet<String>>) -> impl Iterator<Item = &'a String> {
    applied.layout.queues.keys().filter(move |name| only.is_none_or(|only| only.contains(*name)))
}

/// The SQS queues that the selected queues use, each with its dead-letter queue.
fn sqs_queues(applied: &Applied, only: Option<&BTreeSet<String>>) -> Vec<[String; 2]> {
    let of = |name| applied.sides_in_use(name).into_iter().map(move |side| applied.layout.queue_names(name, side));
    selected(applied, only).map(String::as_str).flat_map(of).collect()
}

impl Migration {
    /// Without a `watch`, it also asks SQS itself, and compares the mapping with what is applied. The board
    /// does neither: its viewers must add no billed calls, and its mapping is as old as the process.
    pub async fn status(&self, only: Option<&BTreeSet<String>>, watch: Option<&mut Watch>) -> anyhow::Result<Status> {
        let thorough = watch.is_none();
        let aws_problem = OnceLock::new();
        let read = async {
            let (topology, state) = self.broker.survey().await?;
            let few = Some(sqs_queues(&state.applied, only)).filter(|all| thorough && all.len() <= ASKED_ITSELF);
            let counts = self.counts(&state.applied.account, few.as_deref().unwrap_or_default(), &aws_problem).await?;
            anyhow::Ok((topology, state, few.map(|_| counts)))
        };
        // Listening takes a fixed time, which the reading fills. If both fail, the reading says more about why.
        let listen = async { Ok(bridge::listen(&self.broker).await) };
        let ((topology, state, asked), reports) = tokio::try_join!(read, listen)?;
        let (applied, reports) = (&state.applied, reports?);
        let (polled, in_use, mut once) = (Polled::among(&reports), sqs_queues(applied, only), Watch::default());
        let counts = match asked {
            Some(counts) => counts,
            None => {
                self.polled_counts(&applied.account, &polled, if thorough { &in_use } else { &[] }, &aws_problem)
                    .await?
            }
        };
        let is_missing = |sqs_queue: &String| match thorough && aws_problem.get().is_none() {
            true => !counts.contains_key(sqs_queue),
            false => polled.missing.contains(sqs_queue),
        };
        let (parked, entries) = self.parked_as_watched(watch.unwrap_or(&mut once), &topology).await?;
        let is_aws_failing = aws_problem.get().is_some() || polled.failure.is_some();
        let dead_taps = if thorough { self.dead_taps(applied, &topology).await? } else { Default::default() };

        let mut routes: HashMap<&str, Vec<&RouteReport>> = HashMap::new();
        for route in reports.iter().flat_map(|report| &report.routes) {
            route.members.iter().for_each(|member| routes.entry(&member.queue).or_default().push(route));
        }
        let (paths, judgements) = (Paths::new(&applied.layout), polled.judgements(applied));
        let sightings = applied.sight(&topology, &[&polled.sightings], crate::unix_time());
        let queues = selected(applied, only).map(|name| {
            let (routes, judgement) = (routes.get(name.as_str()).map_or(&[][..], Vec::as_slice), judgements.get(name));
            let real = topology.queues.get(name).filter(|_| applied.layout.queues[name].bindings.is_empty());
            let publishing =
                real.map(|real| Publishing::new(real.message_stats.publish_details.rate, sightings.queues.get(name)));
            let next = next_step(name, &paths, &state, &topology, judgement.map(|judgement| judgement.verdict));
            let status = QueueStatus { publishing, next, ..queue_status(name, &paths, &state, &topology, routes) };
            let status = status.with_sqs(applied, &counts, judgement).with_parked(entries);
            let is_missing = status.stage > Stage::RabbitMq && is_missing(&status.sqs_queue);
            let mut status = status.with_obstacles(
                is_missing,
                is_aws_failing || routes.iter().any(|route| route.health.problem.is_some()),
            );
            status.warnings.iter_mut().chain([&mut status.next]).for_each(|text| *text = self.advice(text));
            status
        });
        let queues: Vec<_> = queues.collect();
        let mut exchanges = exchange_statuses(&paths, applied, &topology, &sightings);
        exchanges.iter_mut().flat_map(|exchange| &mut exchange.why_not).for_each(|text| *text = self.advice(text));
        exchanges
            .retain(|exchange| only.is_none() || queues.iter().any(|queue| queue.exchanges.contains(&exchange.name)));
        Ok(Status {
            vhost: topology.vhost.clone(),
            revision: state.revision,
            queues,
            exchanges,
            problems: self
                .problems(&state, &topology, &reports, thorough)
                .into_iter()
                .chain(dead_taps.iter().map(|tap| format!("the tap {tap} does not answer: see `hopgate plan`")))
                .chain(aws_problem.into_inner().or(polled.failure))
                .chain(
                    entries
                        .iter()
                        .any(|entry| entry.to.is_empty())
                        .then(|| "messages of no known queue are parked: hopgate parked list".into()),
                )
                .map(|text| self.advice(&text))
                .collect(),
            history: applied.history.0.iter().rev().take(SHOWN_MOVES).cloned().collect(),
            replicas: reports.into_iter().map(|report| report.replica).collect(),
            parked,
        })
    }

    fn advice(&self, text: &str) -> String {
        naming_mapping(text, self.author.mapping_file.as_deref())
    }

    /// Reading them hides them for a moment, so a watch leaves them alone while a command is at work.
    async fn parked_as_watched<'w>(
        &self,
        watch: &'w mut Watch,
        topology: &Topology,
    ) -> anyhow::Result<(u64, &'w [ParkedEntry])> {
        let is_current = match &watch.parked {
            Some(_) if topology.queues.contains_key(&self.broker.names.lock()) => true,
            Some((count, _)) => *count == self.parked(0).await?.0,
            None => false,
        };
        let known = watch.parked.take().filter(|_| is_current);
        let (count, entries) = watch.parked.insert(match known {
            Some(known) => known,
            None => self.parked(PARKED_PEEK).await?,
        });
        Ok((*count, entries))
    }

    /// By SQS queue, the counts that a gateway has polled. It asks itself about those of `needed` that are not among them.
    async fn polled_counts(
        &self,
        account: &Account,
        polled: &Polled,
        needed: &[[String; 2]],
        problem: &OnceLock<String>,
    ) -> anyhow::Result<HashMap<String, Counts>> {
        let fresh = polled.looks.iter().filter(|(name, look)| look.is_fresh && !polled.missing.contains(*name));
        let mut counts = HashMap::from_iter(fresh.map(|(name, look)| (name.clone(), look.counts)));
        let rest = Vec::from_iter(needed.iter().filter(|[name, _]| !counts.contains_key(name)).cloned());
        counts.extend(self.counts(account, &rest, problem).await?);
        Ok(counts)
    }

    /// By SQS queue, for each of these and its dead-letter queue. After one failure it asks no more.
    async fn counts(
        &self,
        account: &Account,
        pairs: &[[String; 2]],
        problem: &OnceLock<String>,
    ) -> anyhow::Result<HashMap<String, Counts>> {
        let depth = async |name: String| {
            if problem.get().is_none() {
                match tokio::time::timeout(AWS_PATIENCE, self.aws.depth(account, &name)).await {
                    Ok(Ok(depth)) => return Ok(depth),
                    Ok(Err(failure)) => _ = problem.set(one_line(&failure)),
                    Err(_) => _ = problem.set("SQS did not answer, so its depths are unknown".into()),
                }
            }
            anyhow::Ok(None)
        };
        let depths = for_each(pairs.concat(), &depth).await?;
        let counts = pairs.iter().zip(depths.chunks(2)).filter_map(|([name, _], depths)| {
            Some((name.clone(), Counts { depth: depths[0]?, dead_letters: depths[1].unwrap_or_default().total() }))
        });
        Ok(counts.collect())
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
    let mut members = routes.iter().flat_map(|route| &route.members).filter(|member| member.queue == name);
    let sqs_rate = members.clone().fold(0.0, |sum, member| sum + member.rate);
    let share = match queue.stage {
        Stage::Share(..100) => routes.iter().find_map(|route| route.health.share),
        // The broker's rate lags, so it can outlast the traffic.
        Stage::Share(_)
            if rabbitmq_rate > 0.0 && (sqs_rate > 0.0 || routes.iter().any(|route| route.health.has_stepped_back)) =>
        {
            Some((100.0 * sqs_rate / rabbitmq_rate).min(100.0))
        }
        Stage::Sqs if sqs_rate > 0.0 => Some(100.0),
        _ => None,
    };
    let (rebound_bindings, record) = (rebound(&state.applied, topology, name).len(), state.applied.record(name));
    let stepped_back = routes.iter().any(|route| route.health.has_stepped_back);
    let flags = [
        (stepped_back, "hopgate has stepped back from its SQS consumer, and the old consumers get all but a trickle"),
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
        (members.any(|member| member.has_requests), REQUESTS),
    ];
    let mut warnings: Vec<_> = routes.iter().filter_map(|route| route.health.problem.clone()).collect();
    warnings.dedup();
    if let unsent @ 1.. = routes.iter().map(|route| route.unsendable).sum::<u64>() {
        warnings.push(format!("{unsent} copies for the mirrors of its exchange could not be sent; for large ones, set aws.bucket and restart the gateway"));
    }
    warnings.extend(state.traffic(name).map(|traffic| traffic.description().into()));
    warnings.extend(flags.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()));
    let blind = blind_mirror(paths, topology, name).filter(|_| queue.stage == Stage::Mirror);
    warnings.extend(blind.map(|finding| format!("{}: {}", finding.text, finding.remedy)));
    let delays =
        topology.queues.get(&format!("{name}.DQ")).filter(|delays| topology.old_consumer_count(&delays.name) == 0);
    if let Some(stranded @ 1..) = delays.and_then(|delays| delays.depth()) {
        warnings.push(format!(
            "{stranded} delayed messages wait in {name}.DQ, which only an old worker empties: start one"
        ));
    }
    warnings.extend(record.hold.iter().map(|hold| format!("it is held: {}", hold.description())));
    QueueStatus {
        name: name.into(),
        team: queue.team.clone(),
        verdict: None,
        evidence: None,
        stepped_back,
        hold: record.hold,
        promoting_to: record.promotion.map(|promotion| promotion.to),
        left_in_sqs: None,
        publishing: None,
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
        next: String::new(),
    }
}

fn exchange_statuses(
    paths: &Paths,
    applied: &Applied,
    topology: &Topology,
    sightings: &Sightings,
) -> Vec<ExchangeStatus> {
    let (layout, mut obstacles) = (paths.layout, BTreeMap::new());
    for (name, queue) in &layout.queues {
        for (source, why) in paths.native_obstacles(name) {
            let early = (queue.stage < Stage::FULL).then(|| format!("it is at {}", queue.stage));
            why.or(early).map(|why| obstacles.entry(source).or_insert_with(|| format!("the queue {name:?}: {why}")));
        }
    }
    for (name, bindings) in topology
        .queue_bindings
        .iter()
        .filter(|(name, _)| !layout.queues.contains_key(*name) && !topology.is_incidental(name))
    {
        bindings.iter().for_each(|binding| {
            obstacles
                .insert(&binding.source, format!("the queue {name:?} is not in the mapping: hopgate import --update"));
        });
    }
    let statuses = layout.exchanges.iter().map(|(name, exchange)| {
        let taps = applied.taps.iter().filter(|tap| tap.exchange == *name);
        let why_not = obstacles.remove(name.as_str());
        let rate = topology.exchanges.get(name).map_or(0.0, |real| real.message_stats.publish_in_details.rate);
        ExchangeStatus {
            name: name.clone(),
            kind: exchange.kind.to_string(),
            topic: layout.topic_name(name),
            producers: exchange.producers,
            backlog: taps.filter_map(|tap| topology.queues.get(&tap.name)?.depth()).sum(),
            may_go_native: why_not.is_none(),
            why_not,
            publishing: Publishing::new(rate, sightings.exchanges.get(name)),
        }
    });
    statuses.collect()
}
