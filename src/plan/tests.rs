use std::collections::{BTreeSet, HashMap};

use serde_json::json;

use super::*;
use crate::{
    mapping::{ExchangeKind, tests::layout},
    message::Message,
    routing::{Numbers, Router, Rule},
    topology::{Definitions, Topology},
};

/// Exchanges with their type, alternate and bindings, routing as RabbitMQ does.
#[derive(Default)]
struct Model {
    exchanges: HashMap<String, (ExchangeKind, String)>,
    bindings: Vec<(String, String, Rule)>,
}

impl Model {
    /// Makes the change one binding at a time, and calls `check` after each.
    fn perform(&mut self, op: &Op, check: &mut dyn FnMut(&Self)) {
        match op.clone() {
            Op::DeclareExchange(exchange) => {
                let alternate = exchange.arguments["alternate-exchange"].as_str().unwrap().into();
                self.exchanges.insert(exchange.name, (exchange.kind.parse().unwrap(), alternate));
            }
            Op::DeclareQueue(_) | Op::DeleteQueue(_) => unreachable!("a switch's own ops leave queues alone"),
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
            let mut model = Model {
                exchanges: [("x".into(), (ExchangeKind::Topic, "unrouted".into()))].into(),
                ..Model::default()
            };
            model.perform(&Op::BindQueue { source: "x".into(), end: end.clone() }, &mut |_| ());
            model
        };
        let (mut model, old, new) = (routing(&before), routing(&before), routing(&after));
        let switch = Switch {
            id: 1,
            exchange: "x".into(),
            kind: ExchangeKind::Topic,
            before: vec![before],
            after: vec![after],
            done: 0,
        };
        let keys = ["a", "a.b", "a.c", "c", "c.b", "z.z"];
        let mut check = |now: &Model| {
            assert!(keys.iter().all(|key| [old.route(key), new.route(key)].contains(&now.route(key))), "{switch:?}")
        };
        switch
            .remaining()
            .iter()
            .flat_map(|step| switch.ops(*step, &names))
            .for_each(|op| model.perform(&op, &mut check));
        assert!(keys.iter().all(|key| model.route(key) == new.route(key)) && model.exchanges.len() == 1);
    }
}

const MAPPING: &str = "exchanges: {x: {type: topic}}\nqueues: {q: {stage: 100%, bindings: [{exchange: x, key: k}]}}";

/// A broker with the queue of `MAPPING`, and with these keys of the queue and of the export replaced.
fn broker(queue: serde_json::Value, rest: serde_json::Value) -> Topology {
    let mut export = json!({
        "rabbitmq_version": "4.2.5",
        "exchanges": [{"name": "x", "type": "topic"}],
        "queues": [{"name": "q"}],
        "bindings": [{"source": "x", "destination": "q", "routing_key": "k"}],
    });
    export["queues"][0].as_object_mut().unwrap().extend(queue.as_object().unwrap().clone());
    export.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    serde_json::from_value::<Definitions>(export).unwrap().topology("/")
}

/// The remedies for the refusals of a handover, this many seconds after the subscription was made.
fn handover(age: u64, topology: &Topology, filter: Option<&str>) -> Vec<String> {
    let (mut state, wanted) = (Snapshot::default(), layout(&MAPPING.replace("100%", "sqs")));
    let (ends, resources) = (("x".to_owned(), "q".to_owned()), Resources::of(&wanted, &[]));
    state.applied.layout = layout(MAPPING);
    state.applied.subscribed.set(&ends, 1000);
    let filter = filter.map_or(json!(resources.subscriptions[&ends].filter).to_string(), Into::into);
    let subscription = FoundSubscription { arn: String::new(), attributes: [("FilterPolicy".into(), filter)].into() };
    let seen = Seen {
        names: &Names::default(),
        state: &state,
        topology,
        dead_taps: &BTreeSet::new(),
        account: &Account::default(),
        found: &Found { subscriptions: [(ends, subscription)].into(), ..Found::default() },
        gateways: 1,
        requested: &Default::default(),
        judgements: &Default::default(),
        filter_delay: 900,
        now: 1000 + age,
    };
    let wanted = Wanted::everything(&wanted, &resources);
    Plan::new(&wanted, &seen).refusals.into_iter().map(|refusal| refusal.remedy).collect()
}

#[test]
fn a_handover_waits_for_a_new_or_changed_filter() {
    let topology = broker(json!({}), json!({}));
    assert!(handover(61, &topology, None)[0].contains("in 14 minutes"));
    assert_eq!(handover(900, &topology, None), [""; 0]);
    assert!(handover(900, &topology, Some(r#"{"a": ["b"]}"#))[0].contains("in 15 minutes"));
}

#[test]
fn without_a_report_the_delivery_limit_depends_on_the_version() {
    let refused = |version, limit: Option<i64>| {
        let queue = json!({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": limit}});
        !handover(900, &broker(queue, json!({"rabbitmq_version": version})), None).is_empty()
    };
    assert!(refused("4.2.5", None) && !refused("3.13.7", None));
    assert!(!refused("4.2.5", Some(-1)) && refused("3.13.7", Some(-1)));
    assert!(refused("3.13.7", Some(50)) && !refused("3.8.19", Some(i32::MAX.into())));
}

#[test]
fn the_brokers_report_beats_the_model_of_its_policies() {
    let lifted =
        json!({"policies": [{"name": "p", "pattern": "", "definition": {"delivery-limit": -1, "new-key": 1}}]});
    let reporting = |limit| json!({"type": "quorum", "effective_policy_definition": {}, "delivery_limit": limit});
    let topology = broker(reporting(json!(20)), lifted);
    assert_eq!(handover(900, &topology, None), [super::FIX_POLICIES]);
    let fixes = super::policy_fixes(&Names::default(), &topology, [(&"q".into(), Vec::new())].into_iter());
    assert!(fixes[0].priority == 1 && !fixes[0].definition.contains_key("new-key"), "{fixes:?}");
    assert_eq!(handover(900, &broker(reporting(json!("unlimited")), json!({})), None), [""; 0]);
}

#[test]
fn a_policy_that_delays_returned_messages_is_kept_off_taps() {
    let delaying =
        json!({"policies": [{"name": "p", "pattern": "^hopgate", "definition": {"delayed-retry-type": "all"}}]});
    assert_eq!(handover(900, &broker(json!({}), delaying), None)[0], super::FIX_POLICIES);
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
    let mut stored: serde_json::Value = serde_json::from_str(include_str!("state-1.json")).unwrap();
    let applied: Applied = serde_json::from_value(stored.clone()).unwrap();
    // The gateway now asks the broker for this.
    stored["queues"]["q"].as_object_mut().unwrap().remove("delivery_limit");
    assert_eq!(applied.switches[0].remaining()[0], SwitchStep::Turn);
    assert_eq!(json!(applied), stored);
}
