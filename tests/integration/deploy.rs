//! What is in `deploy/`.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::support::*;

fn read(path: &str) -> String {
    std::fs::read_to_string(project(path)).unwrap()
}

#[tokio::test]
async fn the_chart_lints_and_runs_the_mapping_that_it_is_given() {
    let (world, chart) = (World::new().await, project("deploy/helm/hopgate"));
    Ran::of(world.program(tool("checks", "helm")).args(["lint", "--strict"]).arg(&chart)).await.ok();
    let mapping = read("mappings/shop.yaml") + "# {{ not a template }}\n";
    world.write("hopgate.yaml", &mapping);
    let values =
        ["--set-file", "mapping=hopgate.yaml", "--set", "apply=true,tlsSecret=pems,serviceAccount.annotations.role=r"];
    let rendered = Ran::of(world.program(tool("checks", "helm")).args(["template", "shop"]).arg(&chart).args(values))
        .await
        .ok()
        .stdout;
    let documents: Vec<_> =
        serde_yaml::Deserializer::from_str(&rendered).map(|document| Json::deserialize(document).unwrap()).collect();
    let find = |kind: &str| documents.iter().find(|document| document["kind"] == kind).unwrap();
    assert_eq!(find("ConfigMap")["data"]["hopgate.yaml"], mapping);
    assert_eq!(
        (&find("ServiceAccount")["metadata"]["annotations"], &find("PodDisruptionBudget")["spec"]["maxUnavailable"]),
        (&json!({"role": "r"}), &json!(1))
    );
    let pod = &find("Deployment")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(container["livenessProbe"]["httpGet"]["path"], "/healthz");
    assert!(
        pod["terminationGracePeriodSeconds"].as_u64()
            > Some(hopgate::mapping::GatewaySettings::default().drain_timeout.as_secs() + 5)
    );
    let arguments = container["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap());
    assert!(<hopgate::cli::Cli as clap::Parser>::try_parse_from(["hopgate"].into_iter().chain(arguments)).is_ok());
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_rules_and_the_dashboards_queries() {
    let world = World::new().await;

    let dashboard: Json = serde_json::from_str(&read("deploy/dashboard.json")).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = queries.zip(0..).map(|(query, at)| json!({"record": format!("panel{at}"), "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m")}));
    world.write(
        "panels.yaml",
        json!({"groups": [{"name": "panels", "rules": queries.collect::<Vec<_>>()}]}).to_string(),
    );
    Ran::of(world.program("promtool").args(["check", "rules", "panels.yaml"]).arg(project("deploy/alerts.yaml")))
        .await
        .ok();
}

#[tokio::test]
async fn every_metric_that_is_named_exists_and_every_alert_has_a_remedy() {
    let world = World::new().await;
    let [alerts, dashboard, manual] = ["deploy/alerts.yaml", "deploy/dashboard.json", "docs/operations.md"].map(read);
    assert!(
        alerts
            .lines()
            .filter_map(|line| line.split_once("alert: "))
            .all(|(_, name)| manual.contains(&format!("| `{name}` |")))
    );

    let gateway = world.run(&world.simple("classic", "100%").await).await;
    world.queue("copied").await;
    world.bind("copied", "x", "#").await;
    world.write(
        "hopgate.yaml",
        world.read("hopgate.yaml") + "  copied: {stage: mirror, bindings: [{exchange: x, key: '#'}]}",
    );
    world.cutover("q sqs").await;
    let text = [alerts, manual, dashboard].concat();
    let named: BTreeSet<_> =
        text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("hopgate_")).collect();
    assert!(named.len() > 15);
    for name in named {
        let exported = async || {
            gateway
                .get("metrics")
                .await
                .1
                .lines()
                .any(|line| ["{", "_bucket{"].iter().any(|end| line.starts_with(&format!("{name}{end}"))))
        };
        eventually(&format!("{name} is exported"), exported).await;
    }
}
