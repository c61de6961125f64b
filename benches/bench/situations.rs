//! Single measurements: latency, memory, many routes, and the commands.

use std::time::Instant;

use crate::{
    drain::{body, world_with_endpoint},
    endpoint::{Endpoint, mark},
    row,
    support::*,
    usage,
};

/// Publishes at 100 a second, and gives each message's milliseconds to the endpoint, in order.
async fn delays(world: &World, endpoint: &Endpoint, count: usize) -> Vec<f64> {
    let (mut sent, mut ticks, channel) = (Vec::new(), tokio::time::interval(seconds(0.01)), world.channel().await);
    for number in 0..count {
        ticks.tick().await;
        sent.push(Instant::now());
        channel
            .basic_publish(
                "x".into(),
                "a".into(),
                Default::default(),
                &body(number, 1024),
                with_id(&mark(number)).with_delivery_mode(2),
            )
            .await
            .unwrap();
    }
    endpoint.await_count(count).await;
    let seen = endpoint.seen.lock().unwrap();
    let mut delays: Vec<_> =
        sent.iter().enumerate().map(|(number, at)| (seen.arrivals[&number] - *at).as_secs_f64() * 1e3).collect();
    delays.sort_by(f64::total_cmp);
    delays
}

pub async fn latency() {
    for (stage, path) in [("sqs", "tap"), ("100%", "take")] {
        let (world, endpoint) = world_with_endpoint(0.02).await;
        let _gateway = world.run(&world.simple("quorum", stage).await).await;
        let delays = delays(&world, &endpoint, 2000).await;
        row(
            &format!("Publish to request at 100 a second, {path}"),
            format!("median {:.1} ms, p99 {:.1} ms", delays[1000], delays[1980]),
        );
    }
    for order in ["", ", order_by: routing_key"] {
        let (world, endpoint) = world_with_endpoint(0.002).await;
        let _gateway = world
            .run(&world.simple("quorum", "100%").await.replace("type: topic", &format!("type: topic{order}")))
            .await;
        let there_and_back = async {
            world.cutover("q sqs").await;
            world.cutover("q 100%").await;
        };
        let (delays, ()) = tokio::join!(delays(&world, &endpoint, 2200), there_and_back);
        row(&format!("Longest delay through a handover and back{order}"), format!("{:.0} ms", delays[2199]));
    }
}

pub async fn memory() {
    for (count, size, what) in [(1_000_000, 1024, "1,000,000 × 1 KiB"), (1000, 4 << 20, "1,000 × 4 MiB")] {
        let (world, endpoint) = world_with_endpoint(0.02).await;
        // With a bucket, large messages wait for AWS too, and are not parked.
        world.apply(&format!("  bucket: missing\n{}", world.simple("classic", "100%").await)).await;
        let filler = body(0, size);
        world.fill("x", count, |number| ("a".into(), with_id(&mark(number)), filler.clone())).await;
        endpoint.seen.lock().unwrap().down = true;
        let gateway = world.start("").await;
        sleep(seconds(20.0)).await;
        row(&format!("Memory with AWS down, behind {what}"), format!("{:.0} MiB", usage(gateway.pid()).1));
    }
}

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
        let (world, _endpoint) = world_with_endpoint(0.0).await;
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

pub async fn routes() {
    let ((world, endpoint), count) = (world_with_endpoint(0.02).await, 100_000);
    declare_at(&world, 1000, "100%").await;
    world.hopgate("apply --yes").await.ok();
    let (started, gateway) = (Instant::now(), world.start("--log-level info").await);
    gateway.await_ready(true).await;
    let ready = started.elapsed().as_secs_f64();
    sleep(seconds(3.0)).await;
    let (before, _) = usage(gateway.pid());
    sleep(seconds(15.0)).await;
    let (after, memory) = usage(gateway.pid());
    row(
        "200 exchanges and 1,000 taken queues, idle",
        format!("ready in {ready:.1} s, {:.1}% of a core, {memory:.0} MiB", (after - before) / 0.15),
    );
    gateway.stop().await;
    world.fill("", count, |number| (format!("q{}", number % 1000), with_id(&mark(number)), body(number, 1024))).await;
    let gateway = world.start("").await;
    endpoint.await_count(1).await;
    let started = Instant::now();
    endpoint.await_count(count).await;
    row(
        "The same, draining 100 messages each",
        format!("{:.0} a second, {:.0} MiB", count as f64 / started.elapsed().as_secs_f64(), usage(gateway.pid()).1),
    );
}

/// LocalStack sets the pace of both.
pub async fn backwards() {
    let (mut world, count) = (World::new().await, 3000);
    world.env.push(("AWS_ENDPOINT_URL", setting("AWS_ENDPOINT_URL")));
    let gateway =
        world.run(&world.simple("classic", "100%").await.replace("type: topic", "type: topic, inbound: true")).await;
    world.fill("x", count, |number| ("a".into(), with_id(&mark(number)), body(number, 1024))).await;
    gateway.await_metric("forwarded_messages_total", count).await;
    row(&format!("{count} messages back from LocalStack"), timed(&world, "rollback q --yes").await.0);
    gateway.stop().await;

    let key =
        aws_sdk_sqs::types::MessageAttributeValue::builder().data_type("String").string_value("a").build().unwrap();
    let entry = |id: usize| {
        aws_sdk_sqs::types::SendMessageBatchRequestEntry::builder()
            .id(id.to_string())
            .message_body(String::from_utf8(body(id, 1024)).unwrap())
    };
    let batch: Vec<_> =
        (0..10).flat_map(|id| entry(id).message_attributes("routing_key", key.clone()).build()).collect();
    for _ in 0..count / 10 {
        world
            .sqs
            .send_message_batch()
            .queue_url(world.queue_url("x-inbound"))
            .set_entries(Some(batch.clone()))
            .send()
            .await
            .unwrap();
    }
    let (started, _gateway) = (Instant::now(), world.start("").await);
    world.await_ready("q", 2 * count).await;
    row("Inbound from LocalStack", format!("{:.0} a second", count as f64 / started.elapsed().as_secs_f64()));
}
