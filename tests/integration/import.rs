//! `import`. The ignored tests read a folder of public exports and topic cases, which
//! `HOPGATE_CORPUS` names.

use std::path::PathBuf;

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn the_live_broker_imports_into_a_mapping_with_no_drift_and_no_password() {
    let world = World::new().await;
    world.simple("classic", "rabbitmq").await;
    world.exchange("h", "headers").await;
    world.queue("other|${X}").await;
    world.bind_with("other|${X}", "h", "ignored", &json!({"x-match": "any", "n": 1, "s": "1", "any": null})).await;
    let _load = world.load(Pace(100.0));
    eventually("the broker has a rate", async || world.hopgate("import").await.stderr.contains("USD a month")).await;

    // The broker's report on the queue shows this only some seconds later.
    world.policy("ttl", "^q$", json!({"message-ttl": 120_000})).await;
    let import = world
        .hopgate("import")
        .await
        .expect(0, "retention is 120 s")
        .expect(0, "2 queues: 1 to move as they are, 1 with a change");
    assert!(import.stdout.contains("url: ${RABBITMQ_URL}") && !import.stdout.contains("guest"));
    world.write("hopgate.yaml", &import.stdout);
    world.hopgate("apply --yes").await.ok();
    world.hopgate("plan").await.expect(0, "No changes");
    assert_eq!(world.hopgate("import").await.stdout, import.stdout, "hopgate's own objects are left out");

    world.hopgate("import --format markdown").await.expect(0, r"| other\|\${X} | moves as it is |");
    let only = world.hopgate("import --queues ^q$ --json --rate q=10 --price sqs=0").await.ok();
    let assessment: Json = serde_json::from_str(&only.stderr).unwrap();
    assert!(
        assessment["queues"].as_array().unwrap().len() == 1
            && assessment["cost"]["messages_per_second"] == 10.0
            && !only.stdout.contains("headers")
    );

    world.write("export.json", format!("\u{feff}{}", world.api(Method::GET, "definitions/VHOST", Json::Null).await));
    let from_file = world.hopgate(&format!("import export.json --vhost {}", world.id)).await.ok();
    assert_eq!(from_file.stdout, import.stdout);
}

#[tokio::test]
async fn a_wrong_file_or_vhost_is_named() {
    let world = World::new().await;
    world.write("two.json", json!({"queues": [{"name": "q", "vhost": "a"}, {"name": "r", "vhost": "b"}]}).to_string());
    world.hopgate("import two.json").await.expect(2, r#"several virtual hosts: {"a", "b"}"#);
    world.hopgate("import two.json --vhost c").await.expect(2, r#"choose one of {"a", "b"}"#);
    world.hopgate("import two.json --vhost b --prefix a.b").await.expect(2, "prefix");
    assert!(!world.hopgate("import two.json --vhost b").await.expect(0, "  r:").stdout.contains("  q:"));
    for (text, cause) in [
        (&b"{\"queues\": ["[..], "line 1"),
        (b"{}", "lists no"),
        (b"[[]]", "not a definitions export"),
        (b"\xff\xfe{\0", "UTF-8"),
        (&[b'['; 100_000], "not a definitions export"),
    ] {
        world.write("bad.json", text);
        world.hopgate("import bad.json").await.expect(2, cause);
    }
}

fn corpus(path: &str) -> PathBuf {
    PathBuf::from(setting("HOPGATE_CORPUS")).join(path)
}

fn read(path: &PathBuf) -> Json {
    serde_json::from_str(std::fs::read_to_string(path).unwrap().trim_start_matches('\u{feff}')).unwrap()
}

#[tokio::test]
#[ignore = "needs HOPGATE_CORPUS"]
async fn corpus_exports_import_into_mappings_that_pass_check() {
    let (world, mut imported) = (World::new().await, 0);
    for path in corpus("definitions").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let export = read(&path);
        let definitions: hopgate::topology::Definitions = serde_json::from_value(export.clone()).unwrap();
        for vhost in definitions.vhost_names().into_iter().chain(definitions.vhost_names().is_empty().then_some("/")) {
            let import = Ran::of(world.command("import --json --vhost").arg(vhost).arg(&path)).await.ok();
            let queues = export["queues"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|queue| queue["vhost"].as_str().is_none_or(|named| named == vhost));
            assert_eq!(
                serde_json::from_str::<Json>(&import.stderr).unwrap()["queues"].as_array().unwrap().len(),
                queues.count(),
                "{path:?}"
            );
            world.write("hopgate.yaml", import.stdout);
            world.hopgate("check").await.expect(0, "is valid");
            imported += 1;
        }
    }
    println!("{imported} virtual hosts");
    assert!(imported > 0);
}

#[tokio::test]
#[ignore = "needs HOPGATE_CORPUS"]
async fn corpus_topologies_pass_verify_on_a_real_broker() {
    for name in ["ONSdigital-census-rm-docker-dev", "ONSdigital-ssdc-rm-docker-dev", "ELIXIR-NO-FEGA-Norway"] {
        let (world, mut export) = (World::new().await, read(&corpus(&format!("definitions/{name}.json"))));
        // The broker refuses a binding to a queue that the export does not declare.
        let queues = export["queues"].as_array().unwrap().clone();
        let declared = |binding: &Json| {
            binding["destination_type"] == "exchange"
                || queues.iter().any(|queue| queue["name"] == binding["destination"])
        };
        export["bindings"].as_array_mut().unwrap().retain(declared);
        // Mirrored queues are gone from 4.0, and so are their policies.
        export
            .get_mut("policies")
            .and_then(Json::as_array_mut)
            .map(|all| all.retain(|policy| policy["definition"]["ha-mode"].is_null()))
            .unwrap_or_default();
        let lists = ["exchanges", "queues", "bindings", "policies"]
            .map(|list| (list.to_owned(), export.get(list).cloned().unwrap_or(json!([]))));
        world.api(Method::POST, "definitions/VHOST", Json::Object(lists.into_iter().collect())).await;
        world.write("hopgate.yaml", world.hopgate("import").await.ok().stdout);
        let verdict = world.hopgate("verify --json").await.ok().json();
        assert_eq!(verdict["queues"], export["queues"].as_array().unwrap().len());
        println!("{name}: {verdict}");
    }
}

#[tokio::test]
#[ignore = "needs HOPGATE_CORPUS"]
async fn corpus_topic_cases_agree_with_route() {
    let (world, mut cases) = (World::new().await, 0);
    for suite in read(&corpus("topic-vectors.json"))["suites"].as_array().unwrap() {
        let mut queues = std::collections::BTreeMap::<_, Vec<_>>::new();
        for binding in suite["bindings"].as_array().unwrap() {
            queues
                .entry(binding["queue"].as_str().unwrap())
                .or_default()
                .push(json!({"exchange": "x", "key": binding["pattern"]}));
        }
        let queues = Json::Object(
            queues.into_iter().map(|(name, bindings)| (name.into(), json!({"bindings": bindings}))).collect(),
        );
        world.mapping(&format!("exchanges: {{x: {{type: topic}}}}\nqueues: {queues}"));
        for case in suite["cases"].as_array().unwrap() {
            let mut expected: Vec<String> = serde_json::from_value(case["expected"].clone()).unwrap();
            expected.sort();
            expected.dedup();
            assert_eq!(
                Ran::of(world.command("route --json x").arg(case["routing_key"].as_str().unwrap())).await.json()["queues"],
                json!(expected),
                "{case}"
            );
            cases += 1;
        }
    }
    println!("{cases} cases");
    assert!(cases > 0);
}

#[tokio::test]
async fn the_assessment_can_show_only_what_needs_work_and_survives_a_long_name() {
    let (world, long) = (World::new().await, "n".repeat(255));
    let queues = json!([{"name": "plain"}, {"name": long, "arguments": {"x-queue-type": "stream"}}]);
    world.write("definitions.json", json!({"queues": queues}).to_string());
    let table = world.hopgate("import definitions.json --needs-work").await.ok().stderr;
    assert!(
        !table.contains("plain") && table.contains("stream") && table.lines().all(|line| line.len() <= 200),
        "{table}"
    );
}
