//! Whether a queue's bindings explain a delivery that it holds.

use std::collections::BTreeMap;

use super::{Paths, Queue};
use crate::{
    format::delivers_delayed,
    message::Message,
    routing::{Numbers, Router, Rule},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arrival {
    /// Through `BCC`, or a binding that the mapping lacks. A tap would have missed it.
    Unexplained,
    /// By its name, to a queue that has bindings too.
    ByName,
    /// By the name of a work queue, or perhaps through an alternate exchange or a framework's delays.
    Possible,
    /// Through the bindings, so a tap with the same bindings got it too.
    Bound,
}

/// A step towards the queue, or into the exchange `to`. An alternate exchange has no rules.
#[derive(Clone, Debug, PartialEq)]
struct Edge {
    from: String,
    to: Option<String>,
    rules: Option<Vec<Rule>>,
}

/// The ways into one queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arrivals(Vec<Edge>);

impl Arrivals {
    pub fn new<'a>(paths: &Paths<'a>, queue: &'a Queue) -> Self {
        let own = paths.layout.rules(&queue.bindings);
        let mut edges = Vec::new();
        for exchange in paths.ancestors(own.keys().copied()) {
            let feeders = paths.feeders[exchange].iter();
            edges.extend(feeders.map(|(from, rules)| Edge {
                from: (*from).into(),
                to: Some(exchange.into()),
                rules: rules.clone(),
            }));
        }
        edges.extend(own.into_iter().map(|(from, rules)| Edge { from: from.into(), to: None, rules: Some(rules) }));
        Self(edges)
    }

    /// A function that judges deliveries.
    pub fn judge(&self, numbers: Numbers) -> impl Fn(&Message) -> Arrival + Send + Sync + use<> {
        let mut edges: BTreeMap<Vec<u8>, Vec<_>> = BTreeMap::new();
        for Edge { from, to, rules } in self.0.clone() {
            let evaluable = rules.filter(|rules| !matches!(rules[..], [Rule::Plugin(_), ..]));
            let router = evaluable.map(|rules| Router::new(rules.iter().map(|rule| (rule, 0)), numbers));
            edges.entry(from.into()).or_default().push((to, router));
        }
        move |message| {
            if message.exchange.is_empty() {
                return if edges.is_empty() { Arrival::Possible } else { Arrival::ByName };
            }
            if str::from_utf8(&message.exchange).is_ok_and(delivers_delayed) {
                return Arrival::Possible;
            }
            let (mut best, mut todo, mut seen) =
                (Arrival::Unexplained, vec![(&message.exchange[..], Arrival::Bound)], Vec::new());
            while let Some((at, so_far)) = todo.pop() {
                for (to, router) in edges.get(at).into_iter().flatten() {
                    let certainty = match router {
                        Some(router) if router.route(message).is_empty() => continue,
                        Some(_) => so_far,
                        None => Arrival::Possible,
                    };
                    match to {
                        None => best = best.max(certainty),
                        Some(to) if !seen.contains(&(to, certainty)) => {
                            seen.push((to, certainty));
                            todo.push((to.as_bytes(), certainty));
                        }
                        Some(_) => {}
                    }
                }
            }
            best
        }
    }
}
