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
    world.write(
        "stack.json",
        world.hopgate("export cloudformation --alarms --stage mirror --stage sqs").await.ok().stdout,
    );
    assert!(!world.read("stack.json").contains("${") && !world.read("stack.json").contains("{{"));
    Ran::of(world.program(tool("checks", "cfn-lint")).arg("stack.json")).await.ok();
    assert!(world.read("stack.json").contains("AWS::CloudWatch::Alarm"));
    world.write("stack.json", world.hopgate("export cloudformation --stage mirror --stage sqs").await.ok().stdout);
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
#[ignore = "installs the AWS provider"]
async fn each_example_deploys_with_the_real_provider_and_leaves_plan_with_no_difference_in_aws() {
    let deploy = async |example: std::path::PathBuf| {
        let (mut world, tofu) = (World::new().await, tool("terraform", "tofu"));
        let text = std::fs::read_to_string(&example).unwrap();
        // Only the exchanges and queues, so that no address of the example's is used.
        world.mapping(&format!("  tags: {{cost-centre: a b}}{}", &text[text.find("\nexchanges:").unwrap()..]));
        let exported = async |world: &World, flags: &str| {
            world.write("main.tf", world.hopgate(&format!("export terraform {flags}")).await.ok().stdout);
        };
        exported(&world, "--alarms --notify arn:aws:sns:eu-west-1:000000000000:on-call").await;
        assert!(world.read("main.tf").contains("NumberOfNotificationsFailedToRedriveToDlq"));
        let plugins = tofu.parent().unwrap().with_file_name("plugins");
        world.env.push(("CHECKPOINT_DISABLE", "1".into()));
        Ran::of(world.program(&tofu).arg("init").arg("-plugin-dir").arg(plugins)).await.ok();
        Ran::of(world.program(&tofu).args(["fmt", "-check", "-diff"])).await.ok();
        Ran::of(world.program(&tofu).arg("validate")).await.ok();

        exported(&world, "").await;
        let endpoints: String = ["sns", "sqs", "sts", "cloudformation"]
            .map(|name| format!("{name} = {:?}\n", setting("AWS_ENDPOINT_URL")))
            .concat();
        let offline =
            "skip_credentials_validation = true\nskip_metadata_api_check = true\nskip_requesting_account_id = true";
        world.write("provider.tf", format!("provider \"aws\" {{\n{offline}\nendpoints {{\n{endpoints}}}\n}}\n"));
        let mut apply = world.program(&tofu);
        Ran::of(apply.env("AWS_ENDPOINT_URL", setting("AWS_ENDPOINT_URL")).args([
            "apply",
            "-auto-approve",
            "-parallelism=50",
        ]))
        .await
        .ok();
        let plan = world.hopgate("plan --json").await.json();
        let in_aws =
            Vec::from_iter(plan["changes"].as_array().unwrap().iter().filter(|change| change["system"] == "aws"));
        assert!(in_aws.is_empty(), "{example:?}: {in_aws:?}");
    };
    futures_util::future::join_all(
        std::fs::read_dir(project("mappings")).unwrap().map(|entry| deploy(entry.unwrap().path())),
    )
    .await;
}

#[tokio::test]
async fn iam_policies_fit_and_a_teams_reaches_no_other_queue() {
    let world = World::new().await;
    let queue =
        |at: usize| format!("  service-{at:03}.commands: {{team: t{}, bindings: [{{exchange: x}}]}}\n", at / 60);
    let head = "rabbitmq: {url: 'amqp://localhost'}\naws: {region: cn-north-1, account: '012345678901', kms_key: alias/k, bucket: big}";
    let queues: String = (0..300).map(queue).collect();
    world
        .write("hopgate.yaml", format!("{head}\nexchanges: {{x: {{type: fanout, inbound: true}}}}\nqueues:\n{queues}"));
    let own = world.hopgate("export iam").await.expect(0, "an aws.prefix prevents that").json();
    let team = world.hopgate("export iam --team t1").await.ok().json();
    for policy in [&own["run"], &own["apply"], &team["consumer"], &team["producer"]].map(Json::to_string) {
        assert!(
            policy.len() <= 6144
                && policy.contains("kms:ResourceAliases")
                && policy.contains("arn:aws-cn:sqs:cn-north-1:012345678901:"),
            "{policy}"
        );
    }
    let run = own["run"].to_string();
    assert!(
        run.contains("s3:GetObject") && ["Create", "DeleteQueue", ":Set"].iter().all(|word| !run.contains(word)),
        "{run}"
    );
    let arns = team["consumer"]["Statement"][0]["Resource"].as_array().unwrap();
    let reaches = |name: &str| {
        let mut patterns = arns.iter().map(|arn| arn.as_str().unwrap().rsplit(':').next().unwrap());
        patterns.any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start)))
    };
    assert_eq!(
        Vec::from_iter((0..300).filter(|at| reaches(&format!("service-{at:03}-commands")))),
        Vec::from_iter(60..120)
    );
    world.hopgate("export key-policy").await.expect(0, "sns.amazonaws.com");
}
