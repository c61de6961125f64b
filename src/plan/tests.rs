use std::collections::HashMap;

use serde_json::json;

use super::*;
use crate::{
    mapping::{Kind, tests::layout},
    message::Message,
    routing::{Numbers, Router, Rule},
    topology::Definitions,
};

/// Exchanges with their type, alternate and bindings, routing as RabbitMQ does.
#[derive(Default)]
struct Model {
    exchanges: HashMap<String, (Kind, String)>,
    bindings: Vec<(String, String, Rule)>,
}

impl Model {
    /// Makes the change one binding at a time, and calls `check` after each.
    fn perform(&mut self, op: &Op, check: &mut dyn FnMut(&Self)) {
        match op.clone() {
            Op::DeclareExchange { name, kind, alternate } => _ = self.exchanges.insert(name, (kind, alternate)),
            Op::DeleteExchange(name) => {
                self.exchanges.remove(&name);
                self.bindings.retain(|(source, destination, _)| *source != name && *destination != name);
            }
            Op::BindQueue { source, end: End { queue: destination, binds } }
            | Op::BindExchange { source, destination, binds } => {
                for bind in binds {
                    self.bindings.push((
                        source.clone(),
                        destination.clone(),
                        bind.rule(&self.exchanges[&source].0).unwrap(),
                    ));
                    check(self);
                }
            }
            Op::UnbindQueue { source, end: End { queue: destination, .. }, .. }
            | Op::UnbindExchange { source, destination } => {
                while let Some(at) =
                    self.bindings.iter().position(|binding| (&binding.0, &binding.1) == (&source, &destination))
                {
                    self.bindings.remove(at);
                    check(self);
                }
            }
        }
        check(self);
    }

    fn route(&self, key: &str) -> BTreeSet<String> {
        let message = Message { routing_key: key.to_owned().into(), ..Message::default() };
        let (mut reached, mut todo) = (BTreeSet::new(), vec!["x".to_owned()]);
        while let Some(at) = todo.pop() {
            if let Some((_, alternate)) = self.exchanges.get(&at).filter(|_| !reached.contains(&at)) {
                let own = self
                    .bindings
                    .iter()
                    .zip(0..)
                    .filter(|(binding, _)| binding.0 == at)
                    .map(|(binding, index)| (&binding.2, index));
                let matched = Router::new(own, Numbers::Strict).route(&message);
                todo.extend(
                    matched
                        .iter()
                        .map(|&index| self.bindings[index].1.clone())
                        .chain(matched.is_empty().then(|| alternate.clone())),
                );
            }
            reached.insert(at);
        }
        reached.into_iter().filter(|name| !self.exchanges.contains_key(name)).collect()
    }
}

#[test]
fn at_every_moment_of_a_switch_a_message_goes_one_way() {
    let (names, mut rng) = (Names::default(), fastrand::Rng::with_seed(9));
    for _ in 0..200 {
        let mut rules = || {
            Vec::from_iter(
                (0..rng.usize(1..4)).map(|_| Rule::Topic(["a", "a.*", "#.b", "c.#", "*"][rng.usize(..5)].into())),
            )
        };
        let (before, after) = (End::new("old", &rules()), End::new("new", &rules()));
        let routing = |end: &End| {
            let mut model =
                Model { exchanges: [("x".into(), (Kind::Topic, "unrouted".into()))].into(), ..Model::default() };
            model.perform(&Op::BindQueue { source: "x".into(), end: end.clone() }, &mut |_| ());
            model
        };
        let (mut model, old, new) = (routing(&before), routing(&before), routing(&after));
        let switch = Switch {
            id: 1,
            exchange: "x".into(),
            kind: Kind::Topic,
            before: vec![before],
            after: vec![after],
            done: 0,
        };
        let keys = ["a", "a.b", "a.c", "c", "c.b", "z.z"];
        let mut check = |now: &Model| {
            assert!(keys.iter().all(|key| [old.route(key), new.route(key)].contains(&now.route(key))), "{switch:?}")
        };
        switch.steps(&names).concat().iter().for_each(|op| model.perform(op, &mut check));
        assert!(keys.iter().all(|key| model.route(key) == new.route(key)) && model.exchanges.len() == 1);
    }
}

const MAPPING: &str = "exchanges: {x: {type: topic}}\nqueues: {q: {stage: 100%, bindings: [{exchange: x, key: k}]}}";

/// The refusals of a handover this many seconds after the subscription was made.
fn handover(age: u64, version: &str, arguments: serde_json::Value) -> Vec<String> {
    let export = json!({
        "rabbitmq_version": version,
        "exchanges": [{"name": "x", "type": "topic"}],
        "queues": [{"name": "q", "arguments": arguments}],
        "bindings": [{"source": "x", "destination": "q", "routing_key": "k"}],
    });
    let topology = serde_json::from_value::<Definitions>(export).unwrap().topology("/");
    let applied = Applied {
        layout: layout(MAPPING),
        subscribed: [("x".into(), [("q".into(), 1000)].into())].into(),
        ..Applied::default()
    };
    let (names, unexplained) = (&Names::default(), &BTreeSet::new());
    let seen = Seen {
        names,
        applied: &applied,
        topology: &topology,
        gateways: 1,
        unexplained,
        filter_delay: 900,
        now: 1000 + age,
    };
    let plan = Plan::new(&layout(&MAPPING.replace("100%", "sqs")), MirrorBound::default(), &seen);
    plan.refusals.into_iter().map(|refusal| refusal.remedy).collect()
}

#[test]
fn a_handover_waits_for_the_filter() {
    assert!(handover(61, "4.2.5", json!({}))[0].contains("in 14 minutes"));
    assert_eq!(handover(900, "4.2.5", json!({})), [""; 0]);
}

#[test]
fn the_delivery_limit_depends_on_the_version() {
    let refused = |version, limit: Option<i64>| {
        let arguments = limit.map_or(
            json!({"x-queue-type": "quorum"}),
            |limit| json!({"x-queue-type": "quorum", "x-delivery-limit": limit}),
        );
        !handover(900, version, arguments).is_empty()
    };
    assert!(refused("4.2.5", None) && !refused("3.13.7", None));
    assert!(!refused("4.2.5", Some(-1)) && refused("3.13.7", Some(-1)));
    assert!(refused("3.13.7", Some(50)) && !refused("3.8.19", Some(i32::MAX.into())));
}

#[test]
fn only_early_quorum_queues_repeat_on_a_cancel() {
    for (version, kind, repeats) in
        [("3.8.19", "quorum", true), ("3.8.19", "classic", false), ("3.13.7", "quorum", false)]
    {
        let export =
            json!({"rabbitmq_version": version, "queues": [{"name": "q", "arguments": {"x-queue-type": kind}}]});
        let topology = serde_json::from_value::<Definitions>(export).unwrap().topology("/");
        assert_eq!(topology.settings(&topology.queues["q"]).repeats_on_cancel(), repeats, "{kind} on {version}");
    }
}

#[test]
fn a_state_of_format_one_opens_whole() {
    let stored: serde_json::Value = serde_json::from_str(include_str!("state-1.json")).unwrap();
    let applied: Applied = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(json!(applied), stored);
}
