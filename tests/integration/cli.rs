//! The command line's own promises.

use crate::support::*;

#[tokio::test]
async fn check_and_route_work_offline() {
    let mut world = World::new().await;
    world.env.push(("RABBITMQ_URL", format!("amqp://127.0.0.1:{}", free_port())));
    let example = |name: &str| std::fs::read(project(&format!("mappings/{name}.yaml"))).unwrap();
    world.write("hopgate.yaml", example("shop"));
    world.hopgate("check").await.expect(0, "1 exchange, 4 queues");
    let route = world.hopgate("route orders order.eu.paid --json").await.ok().json();
    assert_eq!(route["queues"], json!(["billing", "search.index", "shipping"]));
    assert_eq!(route["attributes"], json!({"routing_key": "order.eu.paid", "routing_path": "3.order.eu.paid.3"}));
    world
        .hopgate("route orders x -H CC=a.refunded")
        .await
        .expect(0, "orders -> analytics (at sqs): key \"#.refunded\"");
    world.hopgate("route order x").await.expect(2, "did you mean \"orders\"?");

    world.write("hopgate.yaml", example("documents"));
    for (header, queues) in [("legacy_type:=7", json!(["invoices"])), ("legacy_type=7", json!([]))] {
        assert_eq!(world.hopgate(&format!("route documents -H {header} --json")).await.json()["queues"], queues);
    }
    assert!(world.proxy.state().calls.is_empty());
    world.hopgate("apply --yes").await.expect(1, "cannot connect to RabbitMQ at 127.0.0.1");
}

#[tokio::test]
async fn a_bad_mapping_exits_2_and_a_quota_can_be_made_fatal() {
    let world = World::new().await;
    world.mapping("queues:\n  q:\n    bindngs: []");
    let error = world.hopgate("check --json").await.expect(2, "hopgate.yaml:8:5: queues.q.bindngs").json();
    assert_eq!((&error["position"], &error["cause"]), (&json!([8, 5]), &json!("unknown key \"bindngs\"")));

    let queues: String = (0..201).map(|at| format!("  q{at}: {{bindings: [{{exchange: x}}]}}\n")).collect();
    world.mapping(&format!("exchanges: {{x: {{type: fanout}}}}\nqueues:\n{queues}"));
    world.hopgate("check").await.expect(0, "201 once every queue has moved, and SNS allows 200");
    world.hopgate("check --deny-warnings").await.expect(3, "warning");
}

#[tokio::test]
async fn names_cannot_steer_the_terminal_and_pipes_get_no_colour() {
    let world = World::new().await;
    world.mapping("queues: {\"a\\e[2Jb\\nc\": {}}");
    let plan = world.hopgate("plan").await.expect(3, r"a\u{1b}[2Jb\nc");
    assert!(!plan.stdout.contains('\x1b') && !plan.stderr.contains('\x1b'));
}

#[tokio::test]
async fn every_command_has_an_example_and_completes() {
    let world = World::new().await;
    let completions = world.hopgate("completions bash").await.ok().stdout;
    for command in
        <hopgate::cli::Cli as clap::CommandFactory>::command().get_subcommands().map(|command| command.get_name())
    {
        world.hopgate(&format!("{command} --help")).await.expect(0, &format!("\n  hopgate {command}"));
        assert!(completions.contains(command));
    }
}
