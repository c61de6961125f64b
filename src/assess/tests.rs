use serde_json::{Value as Json, json};

use super::*;
use crate::{mapping::Mapping, topology::Definitions};

/// Assesses an export, and checks that its mapping reads back as the same layout.
fn assess_with(export: Json, traffic: &Traffic) -> Assessment {
    let topology = serde_json::from_value::<Definitions>(export).unwrap().topology("/");
    let assessment = Assessment::new(&topology, None, "company-", traffic).unwrap();
    let text = mapping_text(&assessment, None);
    let mapping = Mapping::parse("m", &text, &|name| (name == "RABBITMQ_URL").then(|| "amqp://localhost".into()));
    assert_eq!(mapping.unwrap_or_else(|error| panic!("{error}\n{text}")).layout, assessment.layout, "{text}");
    assessment
}

fn assess(export: Json) -> Assessment {
    assess_with(export, &Traffic::default())
}

fn said(assessment: &Assessment, name: &str) -> (Fit, String) {
    let queue = assessment.queues.iter().find(|queue| queue.name == name).unwrap();
    (queue.verdict, json!(queue.reasons).to_string())
}

#[test]
fn sparse_and_faulty_exports_are_imported() {
    let assessment = assess(json!({
        "surprise": 1,
        "queues": [{"name": "a", "extra": true}, {"name": "b", "arguments": {"x-dead-letter-exchange": "gone"}}, {"name": "c", "arguments": []}],
        "exchanges": [{"name": "x", "type": "direct", "arguments": null}],
        "bindings": [
            {"source": "x", "destination": "a"},
            {"source": "amq.topic", "destination": "a", "destination_type": "queue", "routing_key": "#"},
            {"source": "x", "destination": "nobody", "destination_type": "queue"},
            {"source": "nowhere", "destination": "c", "destination_type": "queue"},
        ],
    }));
    assert_eq!(assessment.layout.exchanges["amq.topic"].kind.to_string(), "topic");
    assert_eq!(
        json!(assessment.layout.queues["a"].bindings),
        json!([{"exchange": "x", "key": ""}, {"exchange": "amq.topic", "key": "#"}])
    );
    assert!(assessment.warnings.iter().map(|warning| &warning.about).eq(["c", "nobody"]));
    assert!(said(&assessment, "b").1.contains("not declared"));
}

#[test]
fn any_name_or_key_survives_and_gets_a_distinct_aws_name() {
    let mut rng = fastrand::Rng::with_seed(5);
    let pieces = [
        "a",
        "-",
        ".",
        "-dlq",
        "-mirror",
        "#",
        "*",
        "${X}",
        "$",
        "\"",
        "\\",
        "\n",
        ": ",
        "é",
        "\u{2028}",
        "no",
        "1.10",
        "{",
        "<<",
        &"q".repeat(73),
    ];
    let mut text = || (0..rng.usize(1..4)).map(|_| pieces[rng.usize(..pieces.len())]).collect::<String>();
    let names: Vec<_> = (0..600).map(|_| text()).chain(["a.b".into(), "a-b".into()]).collect();
    let queues: Vec<_> = names.iter().map(|name| json!({"name": name})).collect();
    let exchanges: Vec<_> = names
        .iter()
        .map(|name| json!({"name": name, "type": if name.len() % 2 == 0 { "topic" } else { "headers" }}))
        .collect();
    let binding = |name| json!({"source": name, "destination": name, "routing_key": text(), "arguments": {text(): text(), "n": 1.0, "t": "true"}});
    let bindings: Vec<_> = names.iter().map(binding).collect();
    let assessment = assess(json!({"queues": queues, "exchanges": exchanges, "bindings": bindings}));
    let aws_name = |name| assessment.queues.iter().find(|queue| queue.name == name).unwrap().sqs_queue.clone().unwrap();
    assert_eq!(aws_name("a-b"), "company-a-b");
    assert!(aws_name("a.b").starts_with("company-a-b-"));
}

#[test]
fn each_feature_gets_its_verdict_and_its_sqs_way() {
    let queue = |name: &str, arguments: Json| json!({"name": name, "arguments": arguments});
    let assessment = assess(json!({
        "rabbit_version": "4.1.0",
        "policies": [
            {"name": "low", "pattern": "ttl", "priority": 0, "definition": {"max-length": 1}},
            {"name": "high", "pattern": "^(?!amq\\.)ttl$", "priority": 1, "definition": {"message-ttl": 90_000}},
            {"name": "ae", "pattern": "^x$", "apply-to": "exchanges", "definition": {"alternate-exchange": "rest"}},
        ],
        "exchanges": [{"name": "x", "type": "direct"}, {"name": "rest", "type": "fanout"}, {"name": "later", "type": "x-delayed-message"}, {"name": "h", "type": "headers"}],
        "queues": [
            queue("plain", json!({})), queue("ttl", json!({})), queue("celery", json!({})), queue("unrouted", json!({})),
            queue("delayed", json!({})), queue("many", json!({})), queue("six", json!({})),
            queue("work", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "pause"})),
            queue("pause", json!({"x-message-ttl": 5000, "x-dead-letter-exchange": "x", "x-dead-letter-routing-key": "work"})),
            queue("one", json!({"x-single-active-consumer": true})),
            queue("urgent", json!({"x-max-priority": 5, "x-max-length": 10})),
            queue("log", json!({"x-queue-type": "stream"})),
            queue("quorum", json!({"x-queue-type": "quorum"})),
            {"name": "amq.gen-1", "exclusive": true}, {"name": "brief", "auto_delete": true},
        ],
        "bindings": (0..420).map(|i| json!({"source": "x", "destination": "many", "routing_key": i.to_string()})).chain([
            json!({"source": "x", "destination": "work", "routing_key": "work"}),
            json!({"source": "rest", "destination": "unrouted"}),
            json!({"source": "later", "destination": "delayed"}),
            json!({"source": "h", "destination": "six", "arguments": {"a": 1, "b": 1, "c": 1, "d": 1, "e": 1, "f": 1}}),
        ]).collect::<Vec<_>>(),
    }));
    for (name, verdict, words) in [
        ("plain", Fit::Moves, "[]"),
        ("ttl", Fit::MovesWithChange, "retention is 90 s"),
        ("work", Fit::MovesWithChange, "visibility_timeout"),
        ("pause", Fit::Stays, "wait queue"),
        ("one", Fit::MovesWithChange, "FIFO"),
        ("urgent", Fit::MovesWithChange, "priorities"),
        ("urgent", Fit::MovesWithChange, "unbounded"),
        ("log", Fit::Stays, "stream"),
        ("quorum", Fit::MovesWithChange, "--fix-policies"),
        ("amq.gen-1", Fit::Stays, "reply queue"),
        ("brief", Fit::Stays, "auto-delete"),
        ("unrouted", Fit::MovesWithChange, "alternate exchange"),
        ("delayed", Fit::MovesWithChange, "x-delayed-message"),
        ("many", Fit::MovesWithChange, "no native filter"),
        ("six", Fit::MovesWithChange, "no native filter"),
    ] {
        let said = said(&assessment, name);
        assert!(said.0 == verdict && said.1.contains(words), "{name}: {said:?}");
    }
    assert!(!said(&assessment, "ttl").1.contains("length"), "only one policy applies");
    assert_eq!(assessment.layout.queues["work"].visibility_timeout.as_secs(), 5);
}

#[test]
fn a_fifo_topic_is_priced_by_message_and_subscription_and_shared_among_its_teams() {
    let export = json!({
        "exchanges": [{"name": "x", "type": "fanout"}],
        "queues": [{"name": "a"}, {"name": "b"}],
        "bindings": [{"source": "x", "destination": "a"}, {"source": "x", "destination": "b"}],
    });
    let topology = serde_json::from_value::<Definitions>(export.clone()).unwrap().topology("/");
    let layout = crate::mapping::tests::layout(
        "exchanges: {x: {type: fanout, order_by: routing_key}}\n\
         queues: {a: {team: red, bindings: [{exchange: x}]}, b: {bindings: [{exchange: x}]}}",
    );
    // Every price but those of FIFO topics is zero. 25.92 million messages of 1 KiB are 24.72 GB.
    let prices = Prices { sns: 0.0, sqs: 0.0, sqs_fifo: 0.0, ..Prices::default() };
    let traffic = Traffic { default_rate: Some(10.0), prices, ..Traffic::default() };
    let cost = cost::estimate(&layout, &assess(export).queues, &topology, &traffic, &mut Vec::new()).unwrap();
    let expected = 25.92 * (0.30 + 2.0 * 0.01) + 24.72 * (0.017 + 2.0 * 0.001);
    for (usd, part) in [(cost.monthly_usd, 1.0), (cost.by_team["red"], 0.5), (cost.by_team[""], 0.5)] {
        assert!(usd.iter().all(|usd| (usd - expected * part).abs() < 0.001), "{usd:?}");
    }
}

#[test]
fn cost_and_quota_follow_the_rates() {
    let export = json!({
        "exchanges": [{"name": "x", "type": "fanout"}],
        "queues": [{"name": "a"}, {"name": "b"}],
        "bindings": [{"source": "x", "destination": "a"}, {"source": "x", "destination": "b"}],
    });
    assert!(assess(export.clone()).cost.is_none());
    let assessment = assess_with(export.clone(), &Traffic { default_rate: Some(250.0), ..Traffic::default() });
    // 648 million messages a month: one publish each, and three SQS requests for each of two queues.
    let cost = assessment.cost.unwrap();
    let [low, high] = cost.monthly_usd.map(|usd| usd - cost.own_calls_usd);
    // Every 30 s, four SQS calls and one to SNS for each queue.
    assert!((cost.own_calls_usd - 0.0864 * 2.0 * (4.0 * 0.4 + 0.5)).abs() < 0.001);
    assert!(
        (high - 648.0 * (0.5 + 6.0 * 0.4)).abs() < 0.01 && (low - 648.0 * (0.05 + 2.4 * 0.4)).abs() < 0.01,
        "{low} {high}"
    );
    assert!(assessment.warnings[0].text.contains("250 messages a second is near or above 300"));
    assert!(
        assess_with(
            export,
            &Traffic { default_rate: Some(250.0), region: Some("eu-west-1".into()), ..Traffic::default() }
        )
        .warnings
        .is_empty()
    );
}

#[test]
fn frameworks_get_their_formats_and_their_machinery_stays_out() {
    let queues = "celery w1.celery.pidbox celeryev.1 celery_delayed_0 tasks tasks.DQ tasks.XQ jobs messages \
        delay_messages__1000_retry Sales nsb.v2.delay-level-00 submit-order submit-order_error submit-order_skipped mail:out \
        payment_error event_bus_orders flights.delay.30000 orders orders.DQ orders.delay.5s";
    let delays = (1..=20).map(|seconds| format!("jobs.delay.{seconds}000"));
    let bound = "celery>celery celery.pidbox>w1.celery.pidbox celery_delayed_0>celery_delayed_0 celery_delayed_delivery>celery \
        messages>messages delays>delay_messages__1000_retry Sales>Sales nsb.v2.delay-level-00>nsb.v2.delay-level-00 \
        submit-order>submit-order submit-order_error>submit-order_error submit-order_skipped>submit-order_skipped \
        payment_error>payment_error event_bus_orders>event_bus_orders";
    let bound = Vec::from_iter(bound.split_whitespace().map(|pair| pair.split_once('>').unwrap()));
    let exchanges =
        bound.iter().map(|(source, _)| *source).chain(["celeryev", "reply.celery.pidbox", "nsb.v2.delay-delivery"]);
    let assessment = assess(json!({
        "queues": Vec::from_iter(queues.split_whitespace().map(String::from).chain(delays).map(|name| json!({"name": name}))),
        "exchanges": Vec::from_iter(exchanges.map(|name| json!({"name": name, "type": "fanout"}))),
        "bindings": Vec::from_iter(bound.iter().map(|(source, queue)| json!({"source": source, "destination": queue}))),
    }));
    let (layout, format) =
        (&assessment.layout, |(name, queue): (&String, &crate::mapping::Queue)| format!("{name} {}", queue.format));
    let expected = "Sales nservicebus, celery celery, event_bus_orders nservicebus, flights.delay.30000 raw, jobs raw, mail:out raw, \
        messages symfony, orders raw, orders.DQ raw, orders.delay.5s raw, payment_error nservicebus, submit-order masstransit, tasks dramatiq";
    assert_eq!(Vec::from_iter(layout.queues.iter().map(format)).join(", "), expected);
    assert!(layout.exchanges.keys().eq([
        "Sales",
        "celery",
        "event_bus_orders",
        "messages",
        "payment_error",
        "submit-order"
    ]));
    assert_eq!(
        (layout.queues["celery"].visibility_timeout.as_secs(), layout.queues["jobs"].max_receives),
        (1800, 1000)
    );
    assert_eq!((layout.queues["tasks"].name.as_deref(), assessment.workers.len()), (Some("_tasks"), 6));
    assert!(
        said(&assessment, "tasks.DQ").1.contains("only an old worker")
            && said(&assessment, "messages").1.contains("100%")
    );
}
