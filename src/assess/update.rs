//! What a broker has and an existing mapping lacks.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::{
    assessment::Assessment,
    cost::{Cost, Traffic, estimate},
    import::name_apart,
    yaml::{bindings, exchange_entry, queue_entry},
};
use crate::{
    mapping::{Additions, Binding, Layout},
    topology::Topology,
};

#[derive(Serialize)]
pub struct Update {
    pub exchanges: Vec<String>,
    pub queues: Vec<String>,
    /// By the exchange or queue that was mapped already.
    pub bindings: BTreeMap<String, Vec<Binding>>,
    /// Of the whole mapping, with its teams and its ordering.
    pub cost: Option<Cost>,
    /// For `exchanges`, and for `queues`.
    #[serde(skip)]
    pub additions: [Additions; 2],
    /// The mapping's layout with them.
    #[serde(skip)]
    pub layout: Layout,
}

impl Update {
    pub fn new(mapped: &Layout, assessment: &Assessment, topology: &Topology, traffic: &Traffic) -> Self {
        let (real, mut layout) = (&assessment.layout, mapped.clone());
        let exchanges =
            Vec::from_iter(real.exchanges.keys().filter(|name| !mapped.exchanges.contains_key(*name)).cloned());
        let queues = Vec::from_iter(real.queues.keys().filter(|name| !mapped.queues.contains_key(*name)).cloned());
        layout.exchanges.extend(exchanges.iter().map(|name| (name.clone(), real.exchanges[name].clone())));
        layout.queues.extend(queues.iter().map(|name| (name.clone(), real.queues[name].clone())));
        name_apart(&mut layout, mapped);

        let kinds: BTreeMap<_, _> =
            layout.exchanges.iter().map(|(name, spec)| (name.clone(), spec.kind.clone())).collect();
        let (mut additions, mut all_bindings) = (<[Additions; 2]>::default(), BTreeMap::<_, Vec<_>>::new());
        let mut bind = |section: usize, name: &String, own: &mut Vec<Binding>, real: &[Binding]| {
            let meaning = |binding: &Binding| (binding.exchange.clone(), binding.rule(&kinds[&binding.exchange]));
            let known: HashSet<_> = own.iter().map(meaning).collect();
            let new = Vec::from_iter(real.iter().filter(|binding| !known.contains(&meaning(binding))).cloned());
            if !new.is_empty() {
                additions[section].bindings.insert(name.clone(), bindings(&new));
                all_bindings.entry(name.clone()).or_default().extend(new.clone());
                own.splice(..0, new);
            }
        };
        for (name, exchange) in &mut layout.exchanges {
            real.exchanges.get(name).inspect(|real| bind(0, name, &mut exchange.bindings, &real.bindings));
        }
        for (name, queue) in &mut layout.queues {
            real.queues.get(name).inspect(|real| bind(1, name, &mut queue.bindings, &real.bindings));
        }

        additions[0].entries = exchanges.iter().map(|name| exchange_entry(name, &layout.exchanges[name])).collect();
        let new = assessment.queues.iter().filter(|assessed| queues.binary_search(&assessed.name).is_ok());
        additions[1].entries = new.map(|assessed| queue_entry(assessed, &layout.queues[&assessed.name])).collect();
        let cost = estimate(&layout, &assessment.queues, topology, traffic, &mut Vec::new());
        Self { cost, exchanges, queues, bindings: all_bindings, additions, layout }
    }

    pub fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty() && self.bindings.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        assess::Traffic,
        mapping::{Mapping, with_additions},
        topology::Definitions,
    };

    /// The text after an update from a broker that has `a.b` and `q`, and `q` bound with two keys.
    fn updated(body: &str) -> String {
        let bound = |key| json!({"source": "x", "destination": "q", "routing_key": key});
        let export = json!({
            "exchanges": [{"name": "x", "type": "topic"}, {"name": "new", "type": "fanout"}],
            "queues": [{"name": "q"}, {"name": "a.b"}],
            "bindings": [bound("k"), bound("#")],
        });
        let topology = serde_json::from_value::<Definitions>(export).unwrap().topology("/");
        let assessment = Assessment::new(&topology, None, "", &Traffic::default()).unwrap();
        let text = format!("rabbitmq: {{url: 'amqp://h'}}\n{body}");
        let update = Update::new(
            &Mapping::parse("", &text, &|_| None).unwrap().layout,
            &assessment,
            &Topology::default(),
            &Traffic::default(),
        );
        let edited = with_additions(&text, &update.additions, &update.layout, &|_| None).expect(body);
        assert!(Update::new(&update.layout, &assessment, &Topology::default(), &Traffic::default()).is_empty());
        edited.split_once('\n').unwrap().1.into()
    }

    #[test]
    fn additions_follow_the_files_style_and_leave_its_comments_in_place() {
        let before = "exchanges:
    x: {type: topic} # ours

# the queues
queues:
    q:
        stage: 25%
        bindings: # two
        # the first
        - exchange: x
          key: k

# tuning
gateway: {prefetch: 5}
";
        let after = "exchanges:
    x: {type: topic} # ours
    new: {type: fanout}

# the queues
queues:
    q:
        stage: 25%
        bindings: # two
        - {exchange: x, key: \"#\"}
        # the first
        - exchange: x
          key: k
    a.b:
      stage: rabbitmq

# tuning
gateway: {prefetch: 5}
";
        assert_eq!(updated(before), after);
        assert_eq!(updated(&before.replace('\n', "\r\n")), after.replace('\n', "\r\n"));
    }

    #[test]
    fn any_shape_of_file_takes_additions() {
        for body in [
            "",
            "queues:\n  q:\n    stage: 5%",
            "exchanges:\nqueues: # none\n...\n",
            "exchanges: {}\nqueues: {q: {}}\n",
            "exchanges: {x: {type: topic}}\nqueues:\n  q: {bindings: [{exchange: x, key: k}]}\n",
            "queues:\n  q:\n    bindings: []\n",
            "queues:\n  q:\n    bindings:\n",
            "queues:\n  q:\n",
        ] {
            assert!(updated(body).contains("a.b"));
        }
        assert!(updated("queues:\n  a-b: {}\n").contains("a.b:\n    stage: rabbitmq\n    name: a-b-"));
    }
}
