//! `export`.

use crate::support::*;

const MAPPING: &str = r#"  provision: false
exchanges:
  x: {type: topic, inbound: true}
  9.fifo-ish: {type: direct, order_by: routing_key}
queues:
  q: {stage: sqs, bindings: [{exchange: x, key: 'a.$${AWS::Region}.*'}, {exchange: x, key: "%{if}.it's.{{resolve:ssm:x}}"}]}
  quoted: {stage: sqs, bindings: [{exchange: x, key: 'say "hi" $${x}'}]}
  ordered: {stage: sqs, bindings: [{exchange: 9.fifo-ish, key: k}]}
  later: {bindings: [{exchange: x, key: '#'}]}
"#;

#[tokio::test]
async fn the_cloudformation_deploys_and_leaves_plan_with_no_difference_in_aws() {
    let world = World::new().await;
    world.exchange("x", "topic").await;
    world.exchange("9.fifo-ish", "direct").await;
    world.mapping(MAPPING);
    world.hopgate("apply --yes").await.expect(3, "provision is false");
    world.write("stack.json", world.hopgate("export cloudformation --stage mirror --stage sqs").await.ok().stdout);
    assert!(!world.read("stack.json").contains("${") && !world.read("stack.json").contains("{{"));
    Ran::of(world.program(tool("checks", "cfn-lint")).arg("stack.json")).await.ok();
    let mut deploy = world.program(tool("clients", "python"));
    Ran::of(
        deploy
            .env("AWS_ENDPOINT_URL", setting("AWS_ENDPOINT_URL"))
            .arg(project("tests/clients/deploy_stack.py"))
            .args([&world.id, "stack.json"]),
    )
    .await
    .ok();

    world.hopgate("apply --yes").await.ok();
    world.edit("provision: false", "provision: true");
    world.hopgate("plan").await.expect(0, "No changes");
    let reads_only = |action: &str| action.starts_with("Get") || action.starts_with("List");
    assert!(world.proxy.state().calls.iter().all(|call| reads_only(&call.action)));
    assert_eq!(world.sqs_depth("later-mirror").await, 0, "a later stage was exported ahead of time");
}

#[tokio::test]
async fn the_terraform_is_formatted_and_keeps_keys_as_text() {
    let world = World::new().await;
    world.mapping(MAPPING);
    let text = world.hopgate("export terraform --stage mirror").await.ok().stdout;
    world.write("main.tf", &text);
    let tofu = tool("checks", "tofu");
    Ran::of(world.program(&tofu).args(["fmt", "-check", "-diff"])).await.ok();

    // Without the provider, OpenTofu can still say what an expression evaluates to.
    let filter = text
        .lines()
        .find(|line| line.contains("filter_policy") && line.contains("AWS::Region"))
        .unwrap()
        .split_once("= ")
        .unwrap()
        .1;
    world.write("main.tf", format!("output \"filter\" {{\n  value = {filter}\n}}\n"));
    Ran::of(world.program(&tofu).env("CHECKPOINT_DISABLE", "1").args(["apply", "-auto-approve"])).await.ok();
    let value = Ran::of(world.program(&tofu).args(["output", "-raw", "filter"])).await.ok().stdout;
    assert!(value.contains("3.a.${AWS::Region}.") && value.contains("%{if}.it's.{{resolve:ssm:x}}"), "{value}");
}

#[tokio::test]
async fn the_iam_policies_allow_every_call_that_was_made_and_the_gateway_changes_nothing() {
    let world = World::new().await;
    world.apply(&world.simple("classic", "100%").await).await;
    let policies = world.hopgate("export iam --account 000000000000").await.ok().json();
    let allowed = |role: &str| {
        for call in world.proxy.state().calls.drain(..).filter(|call| call.action != "GetCallerIdentity") {
            assert!(
                policies[role].to_string().contains(&format!(":{}\"", call.action.trim_end_matches("Batch"))),
                "{role} lacks {}",
                call.action
            );
        }
    };
    allowed("apply");
    let gateway = world.start("").await;
    world.cutover("q sqs").await;
    world.publish("x", "a", "tapped").await;
    world.publish("", "q", "taken").await;
    eventually("both arrive", async || world.sqs_depth("q").await == 2).await;
    gateway.get("status").await;
    gateway.stop().await;
    allowed("run");
    world.hopgate("rollback q --yes").await.ok();
    allowed("apply");
    let run = policies["run"].to_string();
    assert!(
        ["*", "Create", "Delete", "Set"].iter().all(|word| !run.contains(word)) && run.contains(&world.topic_arn("x")),
        "{run}"
    );
}
