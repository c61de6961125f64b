//! Many queues: the commands, and a gateway with a route for each.

use std::time::Instant;

use crate::{
    drain::body,
    endpoint::{Endpoint, mark},
    median, plain, rounds, row,
    support::*,
    usage::{cpu_of_ended_children, usage},
};

/// Queues with ten bindings each, spread over a fifth as many topic exchanges.
fn export(queues: usize) -> Json {
    let exchanges: Vec<_> = (0..queues / 5).map(|at| json!({"name": format!("x{at}"), "type": "topic", "durable": true, "auto_delete": false, "arguments": {}})).collect();
    let binding = |at: usize| {
        let (queue, key) = (at / 10, [format!("k{at}.a"), format!("k{at}.#"), format!("*.k{at}")][at % 3].clone());
        json!({"source": format!("x{}", queue / 5), "destination": format!("q{queue}"), "destination_type": "queue", "routing_key": key, "arguments": {}})
    };
    let bindings: Vec<_> = (0..queues * 10).map(binding).collect();
    let queues: Vec<_> = (0..queues)
        .map(|at| json!({"name": format!("q{at}"), "durable": true, "auto_delete": false, "arguments": {}}))
        .collect();
    json!({"exchanges": exchanges, "queues": queues, "bindings": bindings})
}

async fn timed(world: &World, line: &str) -> (String, Ran) {
    let (started, ran) = (Instant::now(), world.hopgate(line).await.ok());
    (format!("{} {:.2} s", line.split(' ').next().unwrap(), started.elapsed().as_secs_f64()), ran)
}

pub async fn offline() {
    let world = World::new().await;
    for queues in [1000, 10_000] {
        world.write("export.json", export(queues).to_string());
        let (import, ran) = timed(&world, "import export.json").await;
        world.write("hopgate.yaml", ran.stdout);
        row(
            &format!("{queues} queues, {} bindings", queues * 10),
            format!("{import}, {}", timed(&world, "check").await.0),
        );
    }
}

async fn declare_at(world: &World, queues: usize, stage: &str) {
    world.api(reqwest::Method::POST, "definitions/VHOST", export(queues)).await;
    world.write(
        "hopgate.yaml",
        world.hopgate("import").await.ok().stdout.replace("stage: rabbitmq", &format!("stage: {stage}")),
    );
}

pub async fn commands() {
    for queues in [30, 300] {
        let (world, _endpoint) = Endpoint::with_world(0.0, false).await;
        declare_at(&world, queues, "100%").await;
        let mut times = Vec::new();
        for line in ["apply --yes", "plan", "status"] {
            times.push(timed(&world, line).await.0);
        }
        let mut world = world;
        world.env = vec![("AWS_ENDPOINT_URL", setting("AWS_ENDPOINT_URL"))];
        times.push(timed(&world, "verify").await.0);
        row(&format!("{queues} queues at 100%, on LocalStack"), times.join(", "));
    }
}

/// Takes this many messages, spread evenly over the classic queues of a gateway that has yet to start.
/// Gives its figures, and the rate of a consumer that sends nothing.
async fn drain_all(world: &World, endpoint: &Endpoint, queues: usize) -> String {
    let (count, names) = (200_000, Vec::from_iter((0..queues).map(|at| format!("q{at}"))));
    let fill = async || {
        world
            .fill("", count, |number| (names[number % queues].clone(), with_id(&mark(number)), body(number, 1024)))
            .await;
        sleep(seconds(1.0)).await;
    };
    let mut results = Vec::new();
    endpoint.seen().answers_polls = true;
    for _ in 0..rounds() {
        fill().await;
        endpoint.seen().sends = 0;
        let gateway = world.start("").await;
        endpoint.await_count(count).await;
        let (rate, (cpu, memory), sends) = (endpoint.take_rate(), usage(gateway.pid()), endpoint.seen().sends);
        gateway.stop().await;
        fill().await;
        let ceiling = plain::ceiling_of(world, &names, count / queues).await;
        results.push([rate, cpu * 1e6 / count as f64, memory, count as f64 / sends as f64, ceiling]);
    }
    let [rate, cpu, memory, fill, ceiling] =
        [0, 1, 2, 3, 4].map(|at| median(results.iter().map(|figures| figures[at]).collect()));
    format!("{rate:.0} a second, {cpu:.1} µs, {memory:.0} MiB, {fill:.2} a call; sending nothing, {ceiling:.0}")
}

async fn idle(world: &World) {
    let (started, gateway) = (Instant::now(), world.start("--log-level info").await);
    gateway.await_ready(true).await;
    let ready = started.elapsed().as_secs_f64();
    sleep(seconds(3.0)).await;
    let (before, _) = usage(gateway.pid());
    sleep(seconds(30.0)).await;
    let (after, memory) = usage(gateway.pid());
    row("The same, idle", format!("ready in {ready:.1} s, {:.1}% of a core, {memory:.0} MiB", (after - before) / 0.3));
    let mut times = Vec::new();
    for _ in 0..3 {
        times.push(timed(world, "status").await.0);
    }
    row("The same, with the gateway running", times.join(", "));
    gateway.stop().await;
}

pub async fn routes() {
    let (world, endpoint) = Endpoint::with_world(0.02, false).await;
    world.queue("q0").await;
    world.apply("queues: {q0: {stage: 100%}}").await;
    row("One taken classic queue", drain_all(&world, &endpoint, 1).await);

    let (world, endpoint) = Endpoint::with_world(0.02, false).await;
    declare_at(&world, 1000, "100%").await;
    world.hopgate("apply --yes").await.ok();
    row("1,000 taken classic queues on 200 exchanges", drain_all(&world, &endpoint, 1000).await);
    idle(&world).await;
}

pub async fn cutover() {
    for queues in [100, 1000] {
        let (world, _endpoint) = Endpoint::with_world(0.0, false).await;
        declare_at(&world, queues, "rabbitmq").await;
        let _gateway = world.gateway().await;
        for stage in ["100%", "sqs"] {
            let before = cpu_of_ended_children();
            let (time, _) = timed(&world, &format!("cutover * {stage} --yes --force")).await;
            row(
                &format!("{queues} queues to {stage}"),
                format!("{time}, {:.2} s of CPU", cpu_of_ended_children() - before),
            );
        }
    }
}
