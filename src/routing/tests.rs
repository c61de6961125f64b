use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::*;
use crate::message::Message;
use crate::message::{Value, Width};

fn keyed(key: &str) -> Message {
    Message { routing_key: key.to_owned().into(), ..Message::default() }
}

fn matches(rule: &Rule, message: &Message) -> bool {
    !Router::new([(rule, 0)], Numbers::Strict).route(message).is_empty()
}

fn header_rule(mode: Match, headers: Json) -> Rule {
    Rule::Headers(HeaderRule::new(mode, serde_json::from_value(headers).unwrap()))
}

fn dotted(rng: &mut Rng, words: &[&str]) -> String {
    (0..rng.usize(..5)).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(".")
}

/// The definition of topic matching, with no thought for speed.
fn by_definition(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|skip| by_definition(rest, &key[skip..])),
        ([word, pattern @ ..], [first, key @ ..]) => (*word == "*" || word == first) && by_definition(pattern, key),
        _ => pattern.is_empty() && key.is_empty(),
    }
}

/// SNS's evaluation of a filter policy.
fn passes(policy: &Json, attributes: &BTreeMap<String, Json>) -> bool {
    policy.as_object().unwrap().iter().all(|(name, tests)| {
        let value = attributes.get(name);
        let text = value.and_then(Json::as_str);
        tests.as_array().unwrap().iter().any(|test| match test.as_object().and_then(|test| test.iter().next()) {
            _ if name == "$or" => passes(test, attributes),
            None => value == Some(test),
            Some((operator, operand)) => match operator.as_str() {
                "exists" => *operand == value.is_some(),
                "prefix" => text.is_some_and(|text| text.starts_with(operand.as_str().unwrap())),
                "suffix" => text.is_some_and(|text| text.ends_with(operand.as_str().unwrap())),
                other => panic!("unexpected operator {other}"),
            },
        })
    })
}

fn filter(rules: &[Rule]) -> Result<Filter, String> {
    rules.iter().try_fold(Filter::default(), |all, rule| Ok(all.or(translate(rule)?)))
}

fn topics(patterns: &[&str]) -> Vec<Rule> {
    patterns.iter().map(|pattern| Rule::Topic((*pattern).into())).collect()
}

#[test]
fn the_trie_agrees_with_the_definition() {
    let rng = &mut Rng::with_seed(7);
    for _ in 0..300 {
        let rules: Vec<_> = (0..12).map(|_| Rule::Topic(dotted(rng, &["a", "b", "", "*", "#", "a*"]))).collect();
        let router = Router::new(rules.iter().zip(0..), Numbers::Strict);
        for _ in 0..30 {
            let key = dotted(rng, &["a", "b", "", "*", "a*"]);
            let expected =
                (0..rules.len()).filter(|&i| by_definition(&topic::words(rules[i].key()), &topic::words(&key)));
            assert_eq!(router.route(&keyed(&key)), expected.collect::<Vec<_>>(), "{key:?} on {rules:?}");
        }
    }
}

#[test]
fn many_hashes_do_not_explode() {
    let rule = Rule::Topic(format!("{}z", "#.a.".repeat(60)));
    assert!(!matches(&rule, &keyed(&["a"; 127].join("."))));
}

#[test]
fn cc_adds_routing_keys() {
    let mut message = keyed("a");
    message.add_header("CC".into(), Value::Array(vec![Value::text("b.c"), Value::Bool(true)]));
    assert!(matches(&Rule::Direct("b.c".into()), &message));
    assert!(matches(&Rule::Topic("b.*".into()), &message));
    assert!(!matches(&Rule::Direct("c".into()), &message));
}

#[test]
fn headers_compare_as_in_rabbitmq() {
    let mut message = Message::default();
    message.add_header("n".into(), Value::Int(Width::U8, 1));
    message.add_header("x-id".into(), Value::text("7"));
    for (mode, headers, expected) in [
        (Match::All, json!({}), true),
        (Match::Any, json!({}), false),
        (Match::All, json!({"n": 1, "x-id": "other"}), true),
        (Match::AllWithX, json!({"n": 1, "x-id": "other"}), false),
        (Match::Any, json!({"x-id": "7"}), false),
        (Match::AnyWithX, json!({"x-id": "7"}), true),
        (Match::All, json!({"n": "1"}), false),
        (Match::All, json!({"n": 1.0}), false),
        (Match::All, json!({"n": null}), true),
        (Match::All, json!({"m": null}), false),
    ] {
        assert_eq!(matches(&header_rule(mode, headers.clone()), &message), expected, "{mode:?} {headers}");
    }
    let float = header_rule(Match::All, json!({"n": 1.0}));
    assert_eq!(Router::new([(&float, 0)], Numbers::Loose).route(&message), [0]);
}

#[test]
fn the_policy_has_a_bridged_and_a_native_branch() {
    let expected = json!({"$or": [
        {"hopgate_to": ["billing"]},
        {"hopgate_to": [{"exists": false}], "routing_key": [{"prefix": "order."}, "order"]},
    ]});
    assert_eq!(filter(&topics(&["order.#", "order.paid"])).unwrap().policy("billing"), Ok(expected));
}

#[test]
fn the_common_patterns_translate_in_any_mix() {
    let all = topics(&["", "x.y", "a.#", "#.b", "c.*", "*.*.d", "*", "*.e.*"]);
    for subset in 0..1 << all.len() {
        let rules: Vec<_> =
            all.iter().enumerate().filter(|(i, _)| subset >> i & 1 == 1).map(|(_, rule)| rule.clone()).collect();
        assert!(filter(&rules).unwrap().policy("q").is_ok(), "{rules:?}");
    }
    assert!(filter(&topics(&["order.*.paid", "order.*.sent", "refund.#"])).unwrap().policy("q").is_ok());
}

#[test]
fn a_filter_beyond_the_limits_of_sns_is_absent() {
    let literals =
        |count| filter(&(0..count).map(|i| Rule::Direct(format!("k{i}"))).collect::<Vec<_>>()).unwrap().policy("q");
    assert!(literals(149).is_ok());
    assert!(literals(150).unwrap_err().contains("151 values"));
    let four = header_rule(Match::All, json!({"a": 1, "b": 1, "c": 1, "d": 1}));
    assert!(filter(&[four]).unwrap().policy("q").unwrap_err().contains("6 keys"));
}

fn random_rule(rng: &mut Rng) -> Rule {
    let values = [json!("1"), json!(1), json!("v"), json!(null), json!(true), json!("")];
    let headers = (0..rng.usize(..3))
        .map(|_| (["g", "prefix", "x-i"][rng.usize(..3)].to_owned(), values[rng.usize(..6)].clone()));
    let headers = Json::Object(headers.collect());
    match rng.usize(..8) {
        0 => Rule::Direct(dotted(rng, &["a", "*", ""])),
        1 | 2 => header_rule([Match::All, Match::Any, Match::AllWithX, Match::AnyWithX][rng.usize(..4)], headers),
        _ => Rule::Topic(dotted(rng, &["a", "b", "2", "", "*", "*", "#"])),
    }
}

#[test]
fn every_native_filter_agrees_with_amqp_matching() {
    let rng = &mut Rng::with_seed(11);
    let values =
        [Value::text("1"), Value::text("v"), Value::text(""), Value::Int(Width::I8, 1), Value::Bool(true), Value::Void];
    let (mut compared, mut matched) = (0, 0);
    for _ in 0..3000 {
        // Two sets of bindings in a row, as through an exchange-to-exchange binding.
        let second: Vec<_> = (0..rng.usize(1..4)).map(|_| random_rule(rng)).collect();
        let first = if rng.bool() { vec![Rule::Fanout] } else { vec![random_rule(rng), random_rule(rng)] };
        let Ok(policy) = filter(&first).and_then(|first| first.and(&filter(&second)?)?.policy("q")) else {
            continue;
        };
        for _ in 0..40 {
            let mut message = keyed(&dotted(rng, &["a", "b", "2", "ab", ""]));
            for name in ["g", "prefix", "x-i"] {
                if let Some(value) = values.get(rng.usize(..9)) {
                    message.add_header(name.into(), value.clone());
                }
            }
            let expected = [&first, &second].iter().all(|rules| rules.iter().any(|rule| matches(rule, &message)));
            let attributes = native_attributes(first.iter().chain(&second), &message).unwrap();
            assert_eq!(passes(&policy, &attributes), expected, "{first:?} then {second:?}: {policy} on {attributes:?}");
            compared += 1;
            matched += usize::from(expected);
        }
    }
    assert!(compared > 40_000 && matched > 5_000, "{matched} of {compared}");
}
