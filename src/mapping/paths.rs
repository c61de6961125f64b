//! How messages travel through the mapped exchanges: where one goes, which queues a tap can serve,
//! and what native producers can reach.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Serialize;

use super::{Binding, ExchangeKind, Layout, Producers, Queue, Side, Stage};
use crate::{
    message::Message,
    problem::Problem,
    routing::{Filter, Numbers, Router, Rule, translate},
};

/// What a queue policy of 8 KiB has room to name.
const MAX_TOPIC_BYTES: usize = 7000;
const ARN_OVERHEAD: usize = 55;
/// Bounds the search through exchange-to-exchange bindings, whose paths can be exponentially many.
const MAX_PATH_STEPS: usize = 2000;
const MAX_PATH_LENGTH: usize = 32;
/// Each pair of an exchange and one upstream of it has a filter worked out.
const MAX_PAIRS: usize = 100_000;

/// By the exchange that a message is published to: the filter for it, or why there is none.
pub type Filters<'a> = BTreeMap<&'a str, Result<Filter, String>>;

/// An exchange that feeds another: by these rules, or without any as its alternate exchange.
type Feeder<'a> = (&'a str, Option<Vec<Rule>>);

/// One step of a message's way.
#[derive(Debug, Serialize)]
pub struct Hop {
    pub exchange: String,
    pub to: String,
    pub to_queue: bool,
    pub because: String,
}

/// A layout, with its exchange-to-exchange paths worked out.
pub struct Paths<'a> {
    pub layout: &'a Layout,
    pub(super) feeders: BTreeMap<&'a str, Vec<Feeder<'a>>>,
    upstream: BTreeMap<&'a str, Filters<'a>>,
}

fn any_of(rules: &[Rule]) -> Result<Filter, String> {
    rules.iter().try_fold(Filter::default(), |filter, rule| Ok(filter.or(translate(rule)?)))
}

fn both(first: &Result<Filter, String>, second: &Result<Filter, String>) -> Result<Filter, String> {
    first.as_ref()?.and(second.as_ref()?)
}

fn add_path<'a>(filters: &mut Filters<'a>, source: &'a str, path: Result<Filter, String>) {
    let known = filters.remove(source).unwrap_or(Ok(Filter::default()));
    filters.insert(source, known.and_then(|known| Ok(known.or(path?))));
}

impl<'a> Paths<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        let mut paths = Self::without_filters(layout);
        paths.upstream = layout.exchanges.keys().map(|name| (name.as_str(), paths.ways_into(name))).collect();
        paths
    }

    /// The exchange at which the layout turns out to be too tangled for `new`, if it is.
    pub fn too_tangled(layout: &'a Layout) -> Option<(&'a str, Problem)> {
        let (paths, mut pairs) = (Self::without_filters(layout), 0);
        let name = layout.exchanges.keys().find(|name| {
            pairs += paths.ancestors([name.as_str()]).len() - 1;
            pairs > MAX_PAIRS
        })?;
        let cause = format!("in over {MAX_PAIRS} pairs of exchanges, one feeds the other directly or through more");
        Some((name, Problem::new(cause, "map only some of the queues, with the exchanges that lead to them")))
    }

    fn without_filters(layout: &'a Layout) -> Self {
        let mut feeders: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, exchange) in &layout.exchanges {
            let bound = layout.rules(&exchange.bindings).into_iter().map(|(source, rules)| (source, Some(rules)));
            feeders.entry(name.as_str()).or_default().extend(bound);
            if let Some(alternate) = &exchange.alternate {
                feeders.entry(alternate.as_str()).or_default().push((name.as_str(), None));
            }
        }
        Self { layout, feeders, upstream: BTreeMap::new() }
    }

    /// The exchanges from which a message can reach a queue at `100%` or `sqs`.
    pub fn leading_to_moved_queues(layout: &'a Layout) -> BTreeSet<&'a str> {
        let moved = layout.queues.values().filter(|queue| queue.stage >= Stage::FULL);
        Self::without_filters(layout)
            .ancestors(moved.flat_map(|queue| &queue.bindings).map(|binding| &*binding.exchange))
    }

    /// The exchange and all that feed it, however indirectly.
    pub(super) fn ancestors(&self, start: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'a str> {
        let (mut seen, mut todo) = (BTreeSet::new(), Vec::from_iter(start));
        while let Some(exchange) = todo.pop() {
            if seen.insert(exchange) {
                todo.extend(self.feeders[exchange].iter().map(|(source, _)| source));
            }
        }
        seen
    }

    fn ways_into(&self, exchange: &'a str) -> Filters<'a> {
        let mut filters = Filters::new();
        let mut todo = vec![(vec![exchange], Ok(Filter::everything()))];
        for _ in 0..MAX_PATH_STEPS {
            let Some((path, filter)) = todo.pop() else {
                return filters;
            };
            if path.len() > MAX_PATH_LENGTH {
                break;
            }
            let at = path[path.len() - 1];
            for (source, rules) in self.feeders[at].iter().filter(|(source, _)| !path.contains(source)) {
                let step = match rules {
                    Some(rules) => any_of(rules),
                    None => Err(format!("SNS has nothing like the alternate exchange {at:?}")),
                };
                todo.push(([&path[..], &[source]].concat(), both(&step, &filter)));
            }
            add_path(&mut filters, at, filter);
        }
        let too_many = |source| {
            if source == exchange {
                Ok(Filter::everything())
            } else {
                Err("the paths from it are too many or too long".into())
            }
        };
        self.ancestors([exchange]).into_iter().map(|source| (source, too_many(source))).collect()
    }

    /// What a native producer's message must satisfy to reach the queue.
    pub fn native(&self, queue: &'a Queue) -> Filters<'a> {
        let mut filters = Filters::new();
        for (exchange, rules) in self.layout.rules(&queue.bindings) {
            let last = any_of(&rules);
            for (source, way) in &self.upstream[exchange] {
                add_path(&mut filters, source, both(way, &last));
            }
        }
        for (source, filter) in &mut filters {
            if self.layout.order(queue).is_some_and(|order| self.layout.exchanges[*source].order() != Some(order)) {
                *filter = Err("its topic does not keep the queue's order".into());
            }
        }
        filters
    }

    /// Why no tap can give this queue exactly what RabbitMQ does, if that is so.
    pub fn untappable(&self, queue: &'a Queue) -> Option<String> {
        if !queue.format.passes_filters() && !queue.bindings.is_empty() {
            return Some(format!("SNS's filters would drop messages in the format {}", queue.format));
        }
        let exchanges: BTreeSet<_> = queue.bindings.iter().map(|binding| binding.exchange.as_str()).collect();
        let mut reached = BTreeMap::new();
        for &exchange in &exchanges {
            if let ExchangeKind::Plugin(kind) = &self.layout.exchanges[exchange].kind {
                return Some(format!("only the broker can evaluate the {kind} exchange {exchange:?}"));
            }
            // An alternate exchange fires only when its own exchange gave the message to nobody.
            let feeders =
                self.feeders[exchange].iter().filter(|(source, rules)| rules.is_some() || !exchanges.contains(source));
            for source in self.ancestors(feeders.map(|(source, _)| *source)).into_iter().chain([exchange]) {
                if let Some(other) = reached.insert(source, exchange).filter(|other| *other != exchange) {
                    return Some(format!("one message can reach it through both {other:?} and {exchange:?}"));
                }
            }
        }
        let topic_bytes: usize = reached.keys().map(|source| self.layout.topic_name(source).len() + ARN_OVERHEAD).sum();
        (topic_bytes > MAX_TOPIC_BYTES)
            .then(|| format!("its {} topics do not fit in an SQS queue policy", reached.len()))
    }

    /// Why no topic can feed this queue's live side, if that is so.
    pub fn take_only(&self, queue: &'a Queue) -> Option<String> {
        let remedy = match self.layout.rules(&queue.bindings).len() {
            1 => "; the same order_by on its exchange would lift that",
            _ => ", since it has several exchanges",
        };
        let alone = || self.layout.orders_alone(queue).then(|| format!("no one topic keeps its order{remedy}"));
        self.untappable(queue).or_else(alone)
    }

    /// By each exchange whose messages reach the queue: why its native producers would not.
    pub fn native_obstacles(&self, name: &str) -> BTreeMap<&'a str, Option<String>> {
        let (queue, label) = (&self.layout.queues[name], self.layout.label(name, Side::Live));
        let take_only = self.take_only(queue);
        let obstacle = |filter: Result<Filter, String>| {
            take_only.clone().or_else(|| filter.and_then(|filter| filter.policy(&label)).err())
        };
        self.native(queue).into_iter().map(|(source, filter)| (source, obstacle(filter))).collect()
    }

    /// Whether the queue has moved so far that its producers may all send to AWS, after which the
    /// RabbitMQ queue is deleted.
    pub fn may_be_deleted(&self, name: &str) -> bool {
        let queue = &self.layout.queues[name];
        let is_native = |binding: &Binding| self.layout.exchanges[&binding.exchange].producers == Producers::Native;
        queue.stage == Stage::Sqs
            || queue.stage == Stage::FULL && (queue.bindings.iter().all(is_native) || self.take_only(queue).is_some())
    }

    /// What keeps the queue from `sqs`, or native producers from reaching it.
    pub fn limits(&self, name: &str) -> Vec<String> {
        if let Some(why) = self.take_only(&self.layout.queues[name]) {
            return vec![format!("it stays at 100%, and native producers cannot serve it: {why}")];
        }
        let absent = self.native_obstacles(name).into_iter().filter_map(|(source, why)| Some((source, why?)));
        absent.map(|(source, why)| format!("it has no native filter on {source:?}, so it bridges exactly but native producers cannot serve it: {why}")).collect()
    }

    /// Every rule that a message published to the exchange can meet.
    pub fn rules_after(&self, exchange: &str) -> Vec<Rule> {
        let queues = self.layout.queues.values().flat_map(|queue| &queue.bindings);
        let bindings = queues.chain(self.layout.exchanges.values().flat_map(|exchange| &exchange.bindings));
        let reachable = bindings.filter(|binding| self.upstream[binding.exchange.as_str()].contains_key(exchange));
        reachable.map(|binding| binding.rule(&self.layout.exchanges[&binding.exchange].kind)).collect()
    }

    /// Follows a message as RabbitMQ would. It fails on reaching a plugin exchange.
    pub fn route(&self, exchange: &str, message: &Message) -> Result<Vec<Hop>, String> {
        let layout = self.layout;
        let (mut hops, mut seen, mut todo) = (Vec::new(), BTreeSet::new(), VecDeque::from([exchange]));
        while let Some(at) = todo.pop_front() {
            if !seen.insert(at) {
                continue;
            }
            let spec = &layout.exchanges[at];
            if let ExchangeKind::Plugin(kind) = &spec.kind {
                return Err(format!(
                    "the message reaches the {kind} exchange {at:?}, which only the broker can evaluate"
                ));
            }
            let queues = layout.queues.iter().map(|(name, queue)| (name, true, &queue.bindings));
            let exchanges = layout.exchanges.iter().map(|(name, exchange)| (name, false, &exchange.bindings));
            let mut candidates = Vec::new();
            for (name, to_queue, bindings) in queues.chain(exchanges) {
                let here = bindings.iter().filter(|binding| binding.exchange == at);
                candidates.extend(here.map(|binding| (name, to_queue, binding.rule(&spec.kind))));
            }
            let router = Router::new(candidates.iter().map(|(_, _, rule)| rule).zip(0..), Numbers::Strict);
            let matched = router.route(message).into_iter().map(|at| &candidates[at]);
            let mut next: Vec<_> = matched.map(|(name, to_queue, rule)| (*name, *to_queue, rule.to_string())).collect();
            if next.is_empty() {
                next.extend(spec.alternate.iter().map(|name| (name, false, "no binding matched".to_owned())));
            }
            for (name, to_queue, because) in next {
                todo.extend((!to_queue).then_some(name.as_str()));
                hops.push(Hop { exchange: at.into(), to: name.clone(), to_queue, because });
            }
        }
        Ok(hops)
    }
}
