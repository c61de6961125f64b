//! What each RabbitMQ feature becomes on SQS.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{Fit, Reason};
use crate::{
    format::{Machinery, Recognition},
    mapping::{ExchangeKind, Paths},
    message::Message,
    plan::untakeable,
    problem::Problem,
    routing::{Numbers, Router},
    topology::{QueueInfo, Topology},
};

pub struct Judge<'a> {
    topology: &'a Topology,
    /// The wait queues, and the queues whose dead letters come back through one.
    waits: HashSet<&'a str>,
    retried: HashMap<&'a str, &'a str>,
}

fn stays(reason: &str, on_sqs: &str) -> Vec<Reason> {
    vec![Reason { verdict: Fit::Stays, reason: reason.into(), on_sqs: on_sqs.into() }]
}

fn has_word(name: &str, words: &[&str]) -> bool {
    let name = name.to_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// Where a queue dead-letters to: the exchange, and the key if it sets one.
fn dead_letters<'a>(topology: &'a Topology, queue: &'a QueueInfo) -> Option<(&'a str, Option<&'a str>)> {
    let settings = topology.settings(queue);
    Some((settings.text("dead-letter-exchange")?, settings.text("dead-letter-routing-key")))
}

/// Whether dead letters sent that way can arrive in the queue.
fn arrives(topology: &Topology, (exchange, key): (&str, Option<&str>), queue: &str) -> bool {
    let rules = topology.rules_between(exchange, queue);
    match key {
        _ if exchange.is_empty() => key == Some(queue),
        Some(key) if !rules.is_empty() => {
            let message = Message { routing_key: key.to_owned().into(), ..Message::default() };
            !Router::new(rules.iter().zip(0..), Numbers::Strict).route(&message).is_empty()
        }
        _ => !rules.is_empty(),
    }
}

impl<'a> Judge<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let mut judge = Self { topology, waits: HashSet::new(), retried: HashMap::new() };
        // By dead-letter exchange and key. For the default exchange, the key names the queue.
        let mut senders: HashMap<_, HashMap<_, Vec<&str>>> = HashMap::new();
        for queue in topology.queues.values() {
            if let Some((exchange, key)) = dead_letters(topology, queue) {
                senders.entry(exchange).or_default().entry(key).or_default().push(&queue.name);
            }
        }
        for wait in topology.queues.values().filter(|queue| topology.looks_like_wait_queue(queue)) {
            let (name, Some(onward)) = (wait.name.as_str(), dead_letters(topology, wait)) else { continue };
            // Bindings to a wait queue are literal in practice, which makes this a lookup.
            let ways = topology
                .bindings_of(name)
                .iter()
                .flat_map(|binding| [(&*binding.source, Some(&*binding.routing_key)), (&*binding.source, None)]);
            let fed_by =
                ways.chain([("", Some(name))]).filter_map(|(exchange, key)| senders.get(exchange)?.get(&key)).flatten();
            let looped: Vec<_> =
                fed_by.take(100).filter(|work| **work != name && arrives(topology, onward, work)).collect();
            // An export does not say whether a queue has consumers.
            if topology.old_consumers.is_some() || !looped.is_empty() || has_word(name, &["retry", "delay", "wait"]) {
                judge.waits.insert(name);
                judge.retried.extend(looped.into_iter().map(|work| (*work, name)));
            }
        }
        judge
    }

    /// How long the queue's failed messages wait before they come back.
    pub fn retry_delay(&self, queue: &str) -> Option<Duration> {
        let wait = &self.topology.queues[*self.retried.get(queue)?];
        Some(Duration::from_millis(self.topology.settings(wait).number("message-ttl")? as u64))
    }

    pub fn reasons(&self, queue: &QueueInfo, paths: &Paths) -> Vec<Reason> {
        let name = queue.name.as_str();
        if let Some((framework, machinery)) = self.topology.machinery(queue) {
            let (what, on_sqs) = match machinery {
                Machinery::Control => ("control messages or events", "its SQS transport does without them"),
                Machinery::Delay => ("work that is to run later", framework.delayed_work),
                Machinery::Failed => {
                    ("work that has failed", "new failures stay in SQS; deal with these where they are")
                }
            };
            return stays(&format!("{} keeps {what} in it, so it is left out", framework.title), on_sqs);
        }
        match () {
            () if queue.kind() == "stream" => stays(
                "it is a stream, which consumers replay",
                "SQS cannot replay; use Kinesis, or a FIFO topic's archive",
            ),
            () if queue.is_temporary() => stays(
                "it is exclusive or server-named, as reply queues are, and goes with its connection",
                "use one lasting reply queue for each service, and match replies by correlation_id",
            ),
            () if queue.auto_delete => stays(
                "it is auto-delete, and goes with its last consumer",
                "give that consumer a lasting queue of its own, at stage sqs",
            ),
            () if name.starts_with("mqtt-subscription-") || name.starts_with("federation: ") => {
                stays("a RabbitMQ plugin owns it", "it goes when its client or link does")
            }
            () if self.waits.contains(name) => stays(
                "it is a wait queue: messages expire here and are dead-lettered onwards",
                "it is not needed; delay a retry with the visibility timeout, or a send with DelaySeconds",
            ),
            () if !paths.layout.queues.contains_key(name) => stays("AMQP does not allow its name", "rename it"),
            () => self.changes(queue, paths),
        }
    }

    fn changes(&self, queue: &QueueInfo, paths: &Paths) -> Vec<Reason> {
        let (topology, name, mut reasons) = (self.topology, queue.name.as_str(), Vec::new());
        let (settings, mapped) = (topology.settings(queue), &paths.layout.queues[name]);
        let mut change = |reason: String, on_sqs: &str| {
            reasons.push(Reason { verdict: Fit::MovesWithChange, reason, on_sqs: on_sqs.into() })
        };
        let redrive = format!(
            "after {} receives (max_receives), redrive moves a message to the queue's own -dlq",
            mapped.max_receives
        );
        let dead_letter_exchange = settings.text("dead-letter-exchange");
        match (dead_letter_exchange, self.retried.get(name)) {
            (_, Some(wait)) => change(
                format!("it retries through the wait queue {wait:?}"),
                &format!(
                    "visibility_timeout is that delay, so leave a failed message undeleted, and finish a good one within it; {redrive}"
                ),
            ),
            (Some(exchange), _) if !exchange.is_empty() && topology.kind(exchange).is_none() => {
                change(
                    format!("it dead-letters to {exchange:?}, which is not declared, so RabbitMQ drops those messages"),
                    &redrive,
                );
            }
            (Some(exchange), _) => change(format!("it dead-letters to {exchange:?}"), &redrive),
            (None, _) => {}
        }
        match (settings.number("message-ttl"), dead_letter_exchange) {
            (Some(ttl), None) => change(
                format!("messages expire after {ttl} ms"),
                &format!("retention is {} s; SQS allows 60 s to 14 days", mapped.retention.as_secs()),
            ),
            (Some(ttl), Some(_)) => change(
                format!("messages are dead-lettered after {ttl} ms"),
                "SQS drops what outlives its retention, so that stays at 14 days; compare SentTimestamp in the consumer. If this is a wait queue, leave it",
            ),
            (None, _) => {}
        }
        match topology.framework(queue) {
            Some((framework, Recognition::Possibly)) if framework.codec.is_some() => change(
                format!("hopgate cannot tell whether its consumers use {}", framework.title),
                &format!("if they do, set format: {}; a live import while they are connected may tell", framework.key),
            ),
            _ => {}
        }
        if settings.single_active_consumer() {
            change(
                "it has a single active consumer".into(),
                "a FIFO queue with one group (order_by: queue), which moves whole; a finer order_by is faster",
            );
        }
        if settings.number("max-priority").is_some() {
            change(
                "it has priorities".into(),
                "SQS has none, and priority is only carried along; use a queue for each level",
            );
        }
        if ["max-length", "max-length-bytes"].iter().any(|key| settings.number(key).is_some()) {
            change(
                "its length is limited".into(),
                "SQS queues are unbounded and never push back; alarm on ApproximateNumberOfMessagesVisible",
            );
        }
        if settings.number("expires").is_some() {
            change("it is deleted when unused".into(), "SQS queues stay until you delete them");
        }
        if has_word(name, &["reply", "replies"]) {
            change(
                "it looks like a reply queue".into(),
                "it can move by itself, but a responder on SQS must still publish replies to RabbitMQ until it does",
            );
        }
        if let Some(Problem { cause, remedy }) = untakeable(topology, queue, &[]) {
            change(cause, &format!("before hopgate takes from it, {remedy}"));
        }
        if topology
            .bindings_of(name)
            .iter()
            .any(|binding| topology.kind(&binding.source).is_some() && topology.rule(binding).is_err())
        {
            change(
                "one of its bindings cannot be written in a mapping".into(),
                "it stays at 100%, where take is exact for any routing",
            );
        }
        let exchanges = paths
            .layout
            .rules(&mapped.bindings)
            .into_keys()
            .map(|exchange| (exchange, &paths.layout.exchanges[exchange]));
        for (exchange, spec) in exchanges {
            if let ExchangeKind::Plugin(kind) = &spec.kind {
                change(
                    format!("{exchange:?} is a plugin exchange, {kind}"),
                    "it stays at 100%; producers then send to SQS, with DelaySeconds for a delay or a FIFO group for a hash",
                );
            }
        }
        for limit in paths.limits(name).into_iter().filter(|limit| !limit.contains("only the broker can evaluate")) {
            change(limit, "keep those producers on RabbitMQ or its inbound topic, or simplify the bindings");
        }
        if let Some((framework, Recognition::Surely)) = topology.framework(queue) {
            let on_sqs = format!("format: {}, and its workers change as shown below", mapped.format);
            reasons.insert(
                0,
                Reason { verdict: Fit::Moves, reason: format!("its consumers use {}", framework.title), on_sqs },
            );
        }
        let upstream: Vec<_> = paths
            .native_obstacles(name)
            .into_iter()
            .filter(|(source, why)| why.is_none() && mapped.bindings.iter().all(|binding| binding.exchange != *source))
            .collect();
        reasons.extend(upstream.into_iter().map(|(source, _)| Reason {
            verdict: Fit::Moves,
            reason: format!("it is fed from {source:?} through an exchange-to-exchange binding"),
            on_sqs: "it also subscribes to that topic, with the bindings combined in one filter".into(),
        }));
        reasons
    }
}
