use super::*;
use crate::{message::Message, routing::Rule};

const HEAD: &str = "rabbitmq: {url: 'amqp://localhost'}\n";

fn parse(text: &str) -> Result<Mapping, Box<MappingError>> {
    Mapping::parse("m.yaml", text, &|name| (name == "SET").then(|| "a: #b".into()))
}

/// The layout of a mapping that has only its `rabbitmq` section left out.
pub fn layout(text: &str) -> Layout {
    parse(&format!("{HEAD}{text}")).unwrap().layout
}

fn error(text: &str) -> String {
    parse(&format!("{HEAD}{text}")).unwrap_err().to_string()
}

fn with_key(key: &str) -> String {
    format!("exchanges:\n  x: {{type: topic}}\nqueues:\n  q:\n    bindings:\n      - exchange: x\n        key: {key}\n")
}

#[test]
fn an_unquoted_wildcard_is_an_error_that_says_to_quote_it() {
    for key in ["#", "#.paid", "*.paid", "*", "*paid"] {
        let message = error(&with_key(key));
        assert!(message.starts_with("m.yaml:8:") && message.contains("quote"), "{key}: {message}");
    }
    let inline = error("exchanges: {x: {type: topic}}\nqueues:\n  q:\n    bindings: [{exchange: x, key: #}]\n  r:\n");
    assert!(inline.starts_with("m.yaml:5:") && inline.contains("quote"), "{inline}");
}

#[test]
fn scalars_keep_the_text_as_typed() {
    for key in ["1.10", "no", "007", "0x1F", "1e3", "null", "~", "TRUE", ".inf", "123456789012345678901234567890"] {
        assert_eq!(layout(&with_key(key)).queues["q"].bindings[0].key.as_deref(), Some(key));
    }
    assert!(layout("queues: {2024: {}, 1.10: }").queues.keys().eq(["1.10", "2024"]));
}

#[test]
fn header_values_keep_their_type() {
    let layout = layout(
        "exchanges: {x: {type: headers}}\nqueues: {q: {bindings: [{exchange: x, headers: {a: 1, b: '1', c: true, d: null, e: 1.5}}]}}",
    );
    let rule = layout.queues["q"].bindings[0].rule(&ExchangeKind::Headers);
    assert_eq!(rule.to_string(), r#"all of the headers {"a":1,"b":"1","c":true,"d":null,"e":1.5}"#);
}

#[test]
fn errors_give_the_place_the_cause_and_the_remedy() {
    for (text, expected) in [
        ("queues:\n  a: {}\n  a: {}\n", "m.yaml:4:3: queues.a: \"a\" is listed twice\nhelp: join"),
        (
            "queues:\n  a:\n    bindngs: []\n",
            "m.yaml:4:5: queues.a.bindngs: unknown key \"bindngs\"\nhelp: did you mean \"bindings\"?",
        ),
        ("aws:\n  region: ${UNSET}\n", "m.yaml:3:11: aws.region: the variable UNSET is not set\nhelp: set it"),
        ("queues:\n  a: {stage: 25}\n", "m.yaml:3:14: queues.a.stage: \"25\" is not a stage\nhelp: write"),
        (
            "queues:\n  a:\n    bindings: [{exchange: x}]\n",
            "m.yaml:4:17: queues.a.bindings[0].exchange: the exchange \"x\" is not in",
        ),
        (
            "queues: {a.b: {}, a-b: {}}",
            "m.yaml:2:10: queues.a.b: \"a-b\" and \"a.b\" would both be \"a-b\" in SQS\nhelp: give one",
        ),
        ("queues: {a: {}, a-dlq: {}}", "m.yaml:2:17: queues.a-dlq: \"a\" and \"a-dlq\" would both be"),
        ("queues: {a: {stage: mirror}}", "m.yaml:2:14: queues.a.stage: \"a\" cannot be at mirror"),
        ("gateway: {linger: 5}", "m.yaml:2:19: gateway.linger: \"5\" is not a duration"),
        ("gateway: {prefetch: 0}", "m.yaml:2:21: gateway.prefetch:"),
    ] {
        assert!(error(text).starts_with(expected), "{}", error(text));
    }
}

#[test]
fn files_as_people_save_them_equal_the_clean_file() {
    let clean = layout(
        "exchanges: {x: {type: topic}}\nqueues:\n  a: {stage: mirror, bindings: [{exchange: x, key: k}]}\n  b: {stage: mirror, bindings: [{exchange: x, key: k}], max_receives: 3}\n",
    );
    let saved = format!(
        "\u{feff}---\n{HEAD}exchanges: {{x: {{type: Topic}}}}\nqueues:\n  a: &a {{stage: Mirror, max_receives: 10, bindings: [{{exchange: x, key: k}}]}}\n  b:\n    max_receives: '3'\n    <<: *a\n"
    );
    assert_eq!(parse(&saved.replace('\n', "\r\n")).unwrap().layout, clean);
}

#[test]
fn variables_are_text_and_can_be_escaped() {
    for (key, expected) in
        [("${SET}", "a: #b"), ("x${UNSET:-y}z", "xyz"), ("$${SET}", "${SET}"), ("$$${SET}", "$${SET}"), ("$a", "$a")]
    {
        assert_eq!(layout(&with_key(key)).queues["q"].bindings[0].key.as_deref(), Some(expected));
    }
}

#[test]
fn no_error_shows_a_password() {
    for url in [
        "amqp://u:sec/ret@h",
        "amqp://u:12/secret@h",
        "amqp://u:sec#ret@h",
        "htp://u:secret@h",
        "u:secret@h",
        "amqp://u:secret${@h",
    ] {
        let message = parse(&format!("rabbitmq: {{url: '{url}'}}")).unwrap_err().to_string();
        assert!(message.contains("rabbitmq.url") && !message.contains("sec"), "{message}");
    }
    assert!(!format!("{:?}", parse("rabbitmq: {url: 'amqp://u:secret@h'}").unwrap()).contains("secret"));
}

#[test]
fn long_names_are_legal_stable_and_distinct() {
    let (a, b) = ("q".repeat(73), "q".repeat(72) + "r");
    let layout = layout(&format!(
        "aws: {{prefix: company-}}\nqueues: {{{a}: {{order_by: queue}}, {b}: {{}}, search.index: {{}}}}"
    ));
    assert_eq!(
        layout.queue_names("search.index", Side::Mirror),
        ["company-search-index-mirror", "company-search-index-mirror-dlq"]
    );
    assert_eq!(layout.queue_name(&b, Side::Live), format!("company-{}-6ee509d4", "q".repeat(63)));
    assert_eq!(layout.queue_names(&a, Side::Live)[1], format!("company-{}-5c8549f6-dlq.fifo", "q".repeat(54)));
}

#[test]
fn oversized_input_is_refused() {
    assert!(error(&format!("queues: {}", "[".repeat(100_000))).contains("brackets are open"));
    let bomb: String = (1..30).map(|i| format!("a{i}: &a{i} [*a{0}, *a{0}, *a{0}]\n", i - 1)).collect();
    assert!(error(&format!("a0: &a0 [1]\n{bomb}")).contains("limit"));
    let aliases = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a, ".repeat(5000));
    assert!(error(&aliases).contains("over 64 MiB"));
    let chain: String =
        (1..3000).map(|at| format!("  x{at}: {{type: fanout, bindings: [{{exchange: x{}}}]}}\n", at - 1)).collect();
    assert!(error(&format!("exchanges:\n  x0: {{type: fanout}}\n{chain}")).contains("pairs of exchanges"));
    assert!(parse("").unwrap_err().to_string().contains("\"rabbitmq\" is missing"));
}

const CHAIN: &str = "
exchanges:
  in: {type: topic, alternate: lost}
  mid: {type: topic, bindings: [{exchange: in, key: 'a.#'}]}
  lost: {type: fanout}
queues:
  down: {bindings: [{exchange: mid, key: '*.b'}]}
  twice: {bindings: [{exchange: in, key: a.b}, {exchange: mid, key: a.c}]}
  rest: {bindings: [{exchange: lost}, {exchange: in, key: z}]}
";

#[test]
fn routes_follow_exchange_bindings_and_alternates() {
    let layout = layout(CHAIN);
    let queues = |key: &'static str| {
        let hops = Paths::new(&layout).route("in", &Message { routing_key: key.into(), ..Message::default() }).unwrap();
        hops.into_iter().filter(|hop| hop.to_queue).map(|hop| hop.to).collect::<Vec<_>>()
    };
    assert_eq!(queues("a.b"), ["twice", "down"]);
    assert_eq!(queues("x.b"), ["rest"]);
    assert!(queues("a.x").is_empty());
}

#[test]
fn paths_decide_what_taps_and_native_producers_can_serve() {
    let layout = layout(CHAIN);
    let paths = Paths::new(&layout);
    assert!(paths.take_only(&layout.queues["twice"]).unwrap().contains("both \"in\" and \"mid\""));
    assert_eq!(paths.take_only(&layout.queues["rest"]), None);
    assert!(paths.native(&layout.queues["rest"])["in"].as_ref().unwrap_err().contains("alternate"));
    let translate = |pattern: &str| crate::routing::translate(&Rule::Topic(pattern.into())).unwrap();
    assert_eq!(paths.native(&layout.queues["down"])["in"], translate("a.#").and(&translate("*.b")));
}

#[test]
fn a_delivery_is_bound_only_if_the_bindings_prove_it() {
    let layout = layout(CHAIN);
    for (queue, exchange, key, expected) in [
        ("down", "mid", "x.b", Arrival::Bound),
        ("down", "in", "a.b", Arrival::Bound),
        ("down", "in", "x.b", Arrival::Unexplained),
        ("down", "other", "a.b", Arrival::Unexplained),
        ("down", "", "down", Arrival::ByName),
        ("rest", "in", "x", Arrival::Possible),
    ] {
        let judge = Arrivals::new(&Paths::new(&layout), &layout.queues[queue]).judge(crate::routing::Numbers::Strict);
        assert_eq!(
            judge(&Message { exchange: exchange.into(), routing_key: key.into(), ..Message::default() }),
            expected
        );
    }
}

#[test]
fn a_stage_is_edited_in_place() {
    let edit = |queues: &str| {
        let text = format!("\u{feff}{HEAD}queues: # größe\n{queues}");
        with_stages(&text, &[("q".into(), Stage::FULL)].into(), &|_| Some("5%".into()))
            .map(|edited| edited[text.len() - queues.len()..].to_owned())
    };
    for (before, after) in [
        ("  q:\n    stage: 25% # slowly\n  r: {stage: 25%}\n", "  q:\n    stage: 100% # slowly\n  r: {stage: 25%}\n"),
        ("  é: {}\n  q: {name: e, stage: 'Rabbitmq'}\n", "  é: {}\n  q: {name: e, stage: '100%'}\n"),
        ("  q:\r\n    max_receives: 3\r\n", "  q:\r\n    stage: 100%\r\n    max_receives: 3\r\n"),
        ("  r: &r {stage: 5%}\n  q: {<<: *r}\n", "  r: &r {stage: 5%}\n  q: {stage: 100%, <<: *r}\n"),
        ("  q: {}\n", "  q: {stage: 100%}\n"),
        ("  q: # work\n", "  q: {stage: 100%} # work\n"),
    ] {
        assert_eq!(edit(before).as_deref(), Some(after));
    }
    assert_eq!(edit("  q:\n    stage: ${STAGE}\n"), None);
    assert_eq!(edit("  q: &q {stage: 5%}\n  r: *q\n"), None);
}

#[test]
fn the_manual_has_every_key_of_the_schema() {
    let (schema, manual) = (schema().to_value(), include_str!("../../docs/mapping.md"));
    let sections =
        schema["definitions"].as_object().unwrap().values().filter_map(|section| section["properties"].as_object());
    let keys: Vec<_> = sections.flat_map(|section| section.keys()).collect();
    assert!(keys.len() > 60, "{keys:?}");
    for key in keys {
        assert!(manual.contains(&format!("{key}`")) || manual.contains(&format!("`{key}.")), "{key}");
    }
}

#[test]
fn a_damaged_file_is_an_error_with_a_remedy_and_never_a_panic() {
    let (example, mut rng) = (include_str!("../../mappings/documents.yaml"), fastrand::Rng::with_seed(4));
    let pieces = [
        "${", "$", "}", "{", "[", "*", "&a ", "<<: ", ": ", "\n", "\r", "\t", "é", "\u{2028}", "!x ", "\"", "#", "-1",
        "? ", "~", "",
    ];
    let refused = (0..1500).filter(|_| {
        let mut text = example.to_owned();
        for _ in 0..rng.usize(1..4) {
            let start = text.floor_char_boundary(rng.usize(..text.len()));
            text.replace_range(
                start..text.floor_char_boundary(start + rng.usize(..6)),
                pieces[rng.usize(..pieces.len())],
            );
        }
        let edited = with_stages(&text, &[("archive".into(), Stage::FULL)].into(), &|_| None);
        assert!(edited.is_none_or(|edited| parse(&edited).unwrap().layout.queues["archive"].stage == Stage::FULL));
        parse(&text).is_err_and(|error| !error.problem.cause.is_empty() && !error.problem.remedy.is_empty())
    });
    assert!((500..1500).contains(&refused.count()));
}

#[test]
fn the_management_api_of_a_managed_broker_is_on_port_443() {
    for (host, port) in [
        ("b-1.mq.eu-west-1.amazonaws.com", 443),
        ("b-1.mq.eu-west-1.on.aws", 443),
        ("hare.rmq.cloudamqp.com", 443),
        ("mq.example.com", 15671),
    ] {
        let mapping = super::Mapping::parse("", &format!("rabbitmq: {{url: 'amqps://{host}'}}"), &|_| None).unwrap();
        assert_eq!(mapping.rabbitmq.management_urls()[0].port_or_known_default(), Some(port), "{host}");
    }
}
