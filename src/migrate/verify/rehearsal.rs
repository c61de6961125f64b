//! One rehearsal, from the copy of the topology to its removal.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{
    probes::{self, Probe},
    scratch::{self, Reference, Scratch, mapped},
};
use crate::{
    bridge::{self, Replica},
    change::for_each,
    contract::MAX_BATCH_ENTRIES,
    envelope::{Data, Envelope, Identity},
    format::Format,
    mapping::{Mapping, Paths, Side, Stage},
    migrate::{migration::Migration, prepare::Scope},
    plan::{self, Account, Applied, Arn, Bind, Found, Names, Op, Resources, Sought},
    rabbitmq::{Broker, Publisher},
    request::{Entry, FailureKind, Target},
    routing::{Rule, native_attributes},
};

/// How long to wait for an expected message after the last one arrived anywhere.
const PATIENCE: Duration = Duration::from_secs(12);
const POLL: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize)]
pub struct Mismatch {
    pub queue: String,
    /// `bridge` or `native`.
    pub path: &'static str,
    #[serde(flatten)]
    pub probe: Probe,
    /// The copies that RabbitMQ gave the queue, and that SQS got.
    pub expected: usize,
    pub got: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub queues: usize,
    pub probes: usize,
    /// Left out because of the limit.
    pub skipped: usize,
    /// What RabbitMQ delivered, all queues together.
    pub deliveries: usize,
    /// The smallest first.
    pub mismatches: Vec<Mismatch>,
    /// Why the rehearsal's gateway did not forward, if there are mismatches and it knows.
    pub causes: Vec<String>,
}

/// Copies, by path and probe.
type Tally = BTreeMap<(&'static str, usize), usize>;
const PATHS: [&str; 2] = ["bridge", "native"];

fn count(tally: &mut Tally, body: &[u8]) {
    let parsed = str::from_utf8(body).ok().and_then(|body| body.split_once(' '));
    if let Some(key) =
        parsed.and_then(|(path, index)| Some((*PATHS.iter().find(|known| **known == path)?, index.parse().ok()?)))
    {
        *tally.entry(key).or_default() += 1;
    }
}

struct Rehearsal<'a> {
    /// The migration of the scratch copy.
    copy: Migration,
    original: &'a Migration,
    scratch: &'a Scratch,
    reference: Reference,
    account: Account,
}

impl Migration {
    /// `None` if `stop` came first. Either way, the scratch copy is removed.
    pub async fn verify(&self, max_probes: usize, stop: CancellationToken) -> anyhow::Result<Option<Outcome>> {
        let ((topology, state), account) = tokio::try_join!(self.broker.survey(), self.account())?;
        let scratch = Scratch::new(&self.mapping.layout);
        let mut mapping = Mapping { layout: scratch.layout.clone(), ..(*self.mapping).clone() };
        (mapping.aws.provision, mapping.gateway.dedup.enabled) = (true, false);
        let broker = Broker { names: Names::scratch(&scratch.id), ..self.broker.clone() };
        let copy = Self { mapping: Arc::new(mapping), broker, ..self.clone() };
        let reference = Reference::new(&self.mapping.layout, &topology, &state.applied);
        let rehearsal = Rehearsal { copy, original: self, scratch: &scratch, reference, account };

        let gateway_stop = stop.child_token();
        let replica = Replica::new(&rehearsal.copy.mapping, rehearsal.copy.broker.clone(), self.aws.clone())?;
        let rehearse = async {
            let mut verdict = stop.run_until_cancelled(rehearsal.run(&state.applied, max_probes)).await;
            for outcome in verdict.iter_mut().flatten().filter(|outcome| !outcome.mismatches.is_empty()) {
                outcome.causes = replica.problems();
            }
            gateway_stop.cancel();
            if !matches!(verdict, Some(Ok(_))) {
                // Lets requests that were under way land, so that what they made is found.
                tokio::time::sleep(POLL * 2).await;
            }
            verdict
        };
        let (verdict, _) = tokio::join!(rehearse, bridge::run(replica.clone(), gateway_stop.clone()));
        let cleaned = rehearsal.clean_up().await;
        let verdict = verdict.transpose()?;
        cleaned.map_err(|error| {
            error.context(format!("the scratch objects with {} in their names could not all be removed", scratch.id))
        })?;
        Ok(verdict)
    }
}

impl Rehearsal<'_> {
    async fn run(&self, applied: &Applied, max_probes: usize) -> anyhow::Result<Outcome> {
        let (layout, progress) = (&self.original.mapping.layout, &self.copy.progress);
        self.declare().await?;
        let deployed = self.deployed().await?;
        let adjust = |resources: &mut Resources| self.imitate(&deployed, applied, resources);
        let lock = self.copy.lock("hopgate verify", PATIENCE).await?;
        self.copy.apply(&self.copy.prepare_with(Scope::Everything, &adjust).await?, &lock).await?;
        lock.release().await;

        let written: Vec<_> = layout.queues.values().flat_map(|queue| mapped(layout, &queue.bindings)).collect();
        let bindings = written
            .iter()
            .chain(self.reference.queues.values().flatten())
            .chain(self.reference.exchanges.values().flat_map(|exchange| &exchange.feeders));
        let upstream: HashMap<_, _> =
            self.reference.exchanges.keys().map(|name| (name, self.reference.upstream(name))).collect();
        let mut probes =
            probes::derive(bindings.map(|(source, rule)| (upstream.get(source).cloned().unwrap_or_default(), rule)));
        let skipped = probes.split_off(max_probes.min(probes.len())).len();
        let taken = layout
            .queues
            .keys()
            .filter(|name| self.scratch.layout.queues[&self.scratch.name("queue", name)].stage == Stage::FULL);
        probes.extend(taken.map(|name| Probe { routing_key: name.clone(), ..Probe::default() }));

        progress.begin("Sending probes", probes.len() * 2);
        self.publish(&probes).await?;
        let native = self.publish_natively(&probes).await?;
        let expected = self.expectations(&probes, &native).await?;
        let got = self.collect(&expected).await?;

        let mut verdict = Outcome { queues: layout.queues.len(), probes: probes.len(), skipped, ..Outcome::default() };
        for ((queue, expected), got) in layout.queues.keys().zip(&expected).zip(&got) {
            verdict.deliveries += expected.keys().filter(|(path, _)| *path == PATHS[0]).count();
            for key in expected.keys().chain(got.keys()).collect::<BTreeSet<_>>() {
                let [expected, got] = [expected, got].map(|tally| tally.get(key).copied().unwrap_or(0));
                if expected != got {
                    verdict.mismatches.push(Mismatch {
                        queue: queue.clone(),
                        path: key.0,
                        probe: probes[key.1].clone(),
                        expected,
                        got,
                    });
                }
            }
        }
        verdict.mismatches.sort_by_key(|mismatch| mismatch.probe.size());
        Ok(verdict)
    }

    /// Each object names its own alternate or dead-letter exchange, so that no policy leads a probe
    /// to a live queue.
    async fn declare(&self) -> anyhow::Result<()> {
        let (admin, scratch) = (&self.copy.broker.admin, self.scratch);
        self.copy.progress.begin("Copying the topology", 0);
        let declare = async |(name, exchange): (&String, &scratch::RealExchange)| {
            let alternate = exchange
                .alternate
                .as_ref()
                .filter(|alternate| self.reference.exchanges.contains_key(*alternate))
                .unwrap_or(name);
            admin
                .perform(&Op::own_exchange(
                    &scratch.name("exchange", name),
                    &exchange.kind,
                    &scratch.name("exchange", alternate),
                    false,
                ))
                .await
        };
        for_each(&self.reference.exchanges, &declare).await?;
        let layout = &self.original.mapping.layout;
        let exchanges = self
            .reference
            .exchanges
            .iter()
            .map(|(name, exchange)| (scratch.name("exchange", name), true, exchange.feeders.clone()));
        let references =
            self.reference.queues.iter().map(|(name, bound)| (scratch.name("reference", name), false, bound.clone()));
        let taken = layout
            .queues
            .iter()
            .map(|(name, queue)| (scratch.name("queue", name), false, mapped(layout, &queue.bindings)));
        let taken = taken.filter(|(name, ..)| scratch.layout.queues[name].stage == Stage::FULL);
        let bind = async |(name, is_exchange, bound): (String, bool, Vec<(String, Rule)>)| {
            if !is_exchange {
                admin.perform(&Op::DeclareQueue(self.copy.broker.names.plain_queue(name.clone()))).await?;
            }
            for same in
                bound.chunk_by(|a, b| a.0 == b.0).filter(|same| self.reference.exchanges.contains_key(&same[0].0))
            {
                let binds: Vec<_> = same.iter().map(|(_, rule)| Bind::of(rule)).collect();
                admin.bind(&scratch.name("exchange", &same[0].0), &name, is_exchange, &binds).await?;
            }
            anyhow::Ok(())
        };
        for_each(exchanges.chain(references).chain(taken), &bind).await.map(drop)
    }

    /// The queues and subscriptions that exist, of those that the mapping will need.
    async fn deployed(&self) -> anyhow::Result<Found> {
        let wanted = Resources::of(&self.original.mapping.layout, &[Stage::FULL]);
        let subscriptions: BTreeSet<_> = wanted.subscriptions.into_keys().collect();
        let (topics, queues) =
            (subscriptions.iter().map(|(topic, _)| topic.clone()).collect(), wanted.queues.into_keys().collect());
        Ok(self
            .copy
            .aws
            .find(&self.account, &Sought { topics, queues, subscriptions, ..Sought::default() }, &|| ())
            .await?)
    }

    /// Gives the copies what others have changed of the deployed resources: filters, policies and keys.
    fn imitate(&self, deployed: &Found, applied: &Applied, copies: &mut Resources) {
        let (layout, as_set) = (&self.original.mapping.layout, Resources::of(&applied.layout, &[]));
        let topics = Vec::from_iter(
            layout.exchanges.keys().filter_map(|name| Some((layout.topic_name(name), self.scratch.topic(name)?))),
        );
        for name in layout.queues.keys() {
            let (queue, copied) = (layout.queue_name(name, Side::Live), self.scratch.sqs_queue(name));
            let Some((copy, found)) = copies.queues.get_mut(&copied).zip(deployed.queues.get(&queue)) else { continue };
            let feeding = topics.iter().filter(|(_, topic)| copy.topics.contains(topic));
            let feeding = Vec::from_iter(feeding.map(|(topic, copied)| (topic.as_str(), copied.as_str())));
            plan::imitate(copy, found, &self.account, (&queue, &copied), &feeding);
            for (topic, copied_topic) in feeding {
                let (ends, copied_ends) =
                    ((topic.to_owned(), queue.clone()), (copied_topic.to_owned(), copied.clone()));
                let Some((found, copy)) =
                    deployed.subscriptions.get(&ends).zip(copies.subscriptions.get_mut(&copied_ends))
                else {
                    continue;
                };
                let filter = found.attributes.get("FilterPolicy").and_then(|text| serde_json::from_str(text).ok());
                if as_set.subscriptions.get(&ends).is_none_or(|spec| spec.filter != filter) {
                    copy.filter = filter;
                }
            }
        }
    }

    async fn publish(&self, probes: &[Probe]) -> anyhow::Result<()> {
        let publisher = Publisher::new(&self.copy.broker.connector, "verify");
        let publish = async |(index, probe): (usize, &Probe)| {
            let mut message = probe.message(format!("{} {index}", PATHS[0]));
            let exchange =
                if probe.exchange.is_empty() { String::new() } else { self.scratch.name("exchange", &probe.exchange) };
            if exchange.is_empty() {
                message.routing_key = self.scratch.name("queue", &probe.routing_key).into();
            }
            publisher.publish(&exchange, message, false).await?;
            self.copy.progress.step();
            anyhow::Ok(())
        };
        for_each(probes.iter().enumerate(), &publish).await.map(drop)
    }

    /// Publishes as a native producer would, and says which probes can be sent that way.
    async fn publish_natively(&self, probes: &[Probe]) -> anyhow::Result<BTreeSet<usize>> {
        let layout = &self.original.mapping.layout;
        let (paths, mut rules, mut entries) = (Paths::new(layout), HashMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (index, probe) in probes.iter().enumerate() {
            let Some(topic) = self.scratch.topic(&probe.exchange) else { continue };
            let rules = rules.entry(&probe.exchange).or_insert_with(|| paths.rules_after(&probe.exchange));
            let Ok(attributes) = native_attributes(&*rules, &probe.message(String::new())) else { continue };
            let data = |value: serde_json::Value| {
                value.as_str().map_or_else(|| Data::Number(value.to_string()), |text| Data::String(text.into()))
            };
            let attributes = attributes.into_iter().map(|(name, value)| (name.into(), data(value))).collect();
            let fifo = topic.ends_with(".fifo").then(|| (index.to_string(), Identity::unique().delivery_id(())));
            let envelope = Envelope { body: format!("{} {index}", PATHS[1]).into(), attributes };
            entries.entry(Target::Topic(topic)).or_default().push((index, Entry { envelope, fifo }));
        }
        let send = async |(target, batch): (&Target, &[(usize, Entry)])| {
            let (batch, mut attempts): (Vec<_>, _) = (batch.iter().map(|(_, entry)| entry).collect(), 0);
            let results = loop {
                attempts += 1;
                match self.copy.aws.send(&self.account, target, &batch).await {
                    // After any other failure, a second try could repeat a probe.
                    Err(failure) if failure.kind == FailureKind::Throttled && attempts < 30 => {
                        tokio::time::sleep(POLL).await
                    }
                    sent => break sent?,
                }
            };
            Ok(results.into_iter().inspect(|_| self.copy.progress.step()).collect::<Result<(), _>>()?)
        };
        for_each(
            entries
                .iter()
                .flat_map(|(target, entries)| entries.chunks(MAX_BATCH_ENTRIES).map(move |batch| (target, batch))),
            &send,
        )
        .await?;
        Ok(entries.values().flatten().map(|(index, _)| *index).collect())
    }

    /// For each queue, what RabbitMQ gave it, and so what SQS must get on both paths.
    async fn expectations(&self, probes: &[Probe], native: &BTreeSet<usize>) -> anyhow::Result<Vec<Tally>> {
        let paths = Paths::new(&self.original.mapping.layout);
        let read = async |name: &String| {
            let (queue, inlet, mut tally) =
                (self.scratch.name("reference", name), self.copy.broker.admin.inlet().await?, Tally::new());
            while let Some(delivery) = inlet.get(&queue).await? {
                count(&mut tally, &delivery.raw.body);
            }
            let by_name = probes.iter().rposition(|probe| probe.exchange.is_empty() && probe.routing_key == *name);
            let obstacles = paths.native_obstacles(name);
            let served = |index: &usize| {
                native.contains(index) && obstacles.get(probes[*index].exchange.as_str()).is_none_or(Option::is_none)
            };
            let natively: Vec<_> = tally.keys().map(|(_, index)| *index).filter(served).collect();
            tally.extend(
                natively
                    .into_iter()
                    .map(|index| ((PATHS[1], index), 1))
                    .chain(by_name.map(|index| ((PATHS[0], index), 1))),
            );
            anyhow::Ok(tally)
        };
        for_each(paths.layout.queues.keys(), &read).await
    }

    async fn collect(&self, expected: &[Tally]) -> anyhow::Result<Vec<Tally>> {
        let (aws, progress, last_arrival) = (&self.copy.aws, &self.copy.progress, Mutex::new(Instant::now()));
        progress.begin("Reading SQS", expected.iter().map(Tally::len).sum());
        let last_arrival = || last_arrival.lock().expect("no holder panics");
        let read = async |queue: &str, tally: &mut Tally, wait: Duration| {
            let received = aws.receive(&self.account, queue, wait, PATIENCE * 10).await?;
            for one in &received {
                count(tally, &Format::default().decode(&one.envelope)?.message.body);
                progress.step();
                *last_arrival() = Instant::now();
            }
            // A FIFO queue gives no more of a group until these are deleted.
            if queue.ends_with(".fifo") {
                aws.remove(&self.account, queue, &received.iter().map(|one| one.receipt.as_str()).collect::<Vec<_>>())
                    .await?;
            }
            anyhow::Ok(received.len())
        };
        let queues = self.original.mapping.layout.queues.keys().map(|name| self.scratch.sqs_queue(name));
        let await_expected = async |(queue, expected): (String, &Tally)| {
            let mut tally = Tally::new();
            while !expected.keys().all(|key| tally.contains_key(key))
                && (read(&queue, &mut tally, POLL).await? > 0 || last_arrival().elapsed() < PATIENCE)
            {}
            anyhow::Ok((queue, tally))
        };
        let tallies = for_each(queues.zip(expected), &await_expected).await?;
        // What should not arrive at all has had the same time, and a little more.
        tokio::time::sleep(POLL * 2).await;
        let look_for_extras = async |(queue, mut tally): (String, Tally)| {
            while read(&queue, &mut tally, aws.delays(&self.account).settle.min(POLL)).await? > 0 {}
            anyhow::Ok(tally)
        };
        for_each(tallies, &look_for_extras).await
    }

    async fn clean_up(&self) -> anyhow::Result<()> {
        let (broker, resources) = (&self.copy.broker, Resources::of(&self.scratch.layout, &[]));
        self.copy.progress.begin("Cleaning up", 0);
        let aws = resources
            .topics
            .keys()
            .map(|name| Arn::Topic(name))
            .chain(resources.queues.keys().map(|name| Arn::Queue(name)));
        let aws = for_each(aws, async |resource| Ok(self.copy.aws.delete(&self.account, resource).await?));
        let rabbitmq = async {
            let topology = broker.management.topology().await?;
            let ours =
                |name: &&String| name.starts_with(&self.scratch.stem()) || name.starts_with(&broker.names.of(""));
            for_each(
                topology.queues.values().filter(|queue| !queue.exclusive).map(|queue| &queue.name).filter(ours),
                async |name| broker.admin.perform(&Op::DeleteQueue(name.clone())).await,
            )
            .await?;
            for_each(topology.exchanges.keys().filter(ours), async |name| {
                broker.admin.perform(&Op::DeleteExchange(name.clone())).await
            })
            .await
        };
        let (aws, rabbitmq) = tokio::join!(aws, rabbitmq);
        aws.and(rabbitmq).map(drop)
    }
}
