//! The example consumers and producers, on a standard topic and on a FIFO one.

use tokio::process::Command;

use crate::support::*;

async fn examples_work(example: impl Fn(&World, &str) -> Command) {
    for (order, end) in [("", ""), (", order_by: routing_key", ".fifo")] {
        let mut world = World::new().await;
        let _gateway =
            world.run(&world.simple("classic", "100%").await.replace("topic", &format!("topic{order}"))).await;
        let route = world.hopgate("route x a.b --json").await.ok().json();
        assert_eq!(
            (route["group_id"].as_str(), route["deduplication_id"].is_string()),
            (order.get(..1).map(|_| "a.b"), !end.is_empty())
        );
        world.publish("x", "a.binary", b"\xff").await;
        world.publish("x", "a.empty", "").await;
        // The proxy reads only the batch calls that hopgate makes.
        world.env.push(("AWS_ENDPOINT_URL", setting("AWS_ENDPOINT_URL")));
        for key in ["a.native", "b.other"] {
            Ran::of(example(&world, "producer").args([&world.topic_arn(&format!("x{end}")), key, "ok"])).await.ok();
        }
        eventually("three arrive", async || world.sqs_depth(&format!("q{end}")).await == 3).await;
        let printed = Ran::of(example(&world, "consumer").arg(format!("{}-q{end}", world.id))).await.ok().stdout;
        let mut lines = Vec::from_iter(printed.lines());
        lines.sort();
        assert_eq!(lines, ["a.binary ff", "a.empty ", "a.native 6f6b"]);
    }
}

#[tokio::test]
async fn in_python() {
    examples_work(|world, name| {
        let mut python = world.program(tool("clients", "python"));
        python.arg(project(&format!("docs/examples/{name}.py")));
        python
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Node"]
async fn in_node() {
    examples_work(|world, name| {
        // Node looks for libraries beside the program.
        let (file, mut node) = (format!("{name}.mjs"), world.program("node"));
        std::fs::copy(project("docs/examples").join(&file), world.path(&file)).unwrap();
        let _ = std::os::unix::fs::symlink(tool("node", "node_modules"), world.path("node_modules"));
        node.arg(file);
        node
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Java and Maven"]
async fn in_java() {
    examples_work(|world, name| {
        let (file, mut java) =
            (format!("docs/examples/{}{}.java", name[..1].to_uppercase(), &name[1..]), world.program("java"));
        java.args(["-XX:TieredStopAtLevel=1", "-cp"]).arg(tool("java", "*")).arg(project(&file));
        java
    })
    .await;
}
