//! Single measurements of one route: latency, memory and billed calls.

use std::time::Instant;

use futures_util::future::join_all;

use crate::{
    drain::body,
    endpoint::{Endpoint, mark},
    row,
    support::*,
    usage::usage,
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
    let seen = endpoint.seen();
    let mut delays: Vec<_> =
        sent.iter().enumerate().map(|(number, at)| (seen.arrivals[&number] - *at).as_secs_f64() * 1e3).collect();
    delays.sort_by(f64::total_cmp);
    delays
}

pub async fn latency() {
    for (stage, path) in [("sqs", "tap"), ("100%", "take")] {
        let (world, endpoint) = Endpoint::with_world(0.02, false).await;
        let _gateway = world.run(&world.simple("quorum", stage).await).await;
        let delays = delays(&world, &endpoint, 2000).await;
        row(
            &format!("Publish to request at 100 a second, {path}"),
            format!("median {:.1} ms, p99 {:.1} ms", delays[1000], delays[1980]),
        );
    }
    for order in ["", ", order_by: routing_key"] {
        let (world, endpoint) = Endpoint::with_world(0.002, false).await;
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
        let (world, endpoint) = Endpoint::with_world(0.02, false).await;
        // With a bucket, large messages wait for AWS too, and are not parked.
        world.apply(&format!("  bucket: missing\n{}", world.simple("classic", "100%").await)).await;
        let filler = body(0, size);
        world.fill("x", count, |number| ("a".into(), with_id(&mark(number)), filler.clone())).await;
        endpoint.seen().down = true;
        let gateway = world.start("").await;
        sleep(seconds(20.0)).await;
        row(&format!("Memory with AWS down, behind {what}"), format!("{:.0} MiB", usage(gateway.pid()).1));
    }
}

/// Publishes at random times for twenty seconds, and gives the sends for each 1,000 messages, and the other calls.
async fn calls(rate: f64, stage: &str, setting: &str) -> String {
    let (world, endpoint) = Endpoint::with_world(0.02, false).await;
    let _gateway = world.run(&(world.simple("classic", stage).await + setting)).await;
    let (channel, mut rng, count) = (world.channel().await, fastrand::Rng::with_seed(1), (rate * 20.0) as usize);
    let (mut next, before) = (tokio::time::Instant::now(), endpoint.seen().other_calls);
    for number in 0..count {
        next += seconds(-(1.0 - rng.f64()).ln() / rate);
        tokio::time::sleep_until(next).await;
        let (body, properties) = (body(number, 1024), with_id(&mark(number)));
        channel.basic_publish("x".into(), "a".into(), Default::default(), &body, properties).await.unwrap();
    }
    endpoint.await_count(count).await;
    let (seen, thousands) = (endpoint.seen(), count as f64 / 1000.0);
    format!("{:.0} + {:.1}", seen.sends as f64 / thousands, (seen.other_calls - before) as f64 / thousands)
}

pub async fn billing() {
    row("Sends + other calls for 1,000 messages", "Default | linger: 100ms | linger: 1s | Mirror".into());
    for rate in [10.0, 100.0, 1000.0] {
        let cases = [("100%", ""), ("100%", "    linger: 100ms"), ("100%", "    linger: 1s"), ("mirror", "")];
        let figures = join_all(cases.map(|(stage, setting)| calls(rate, stage, setting))).await;
        row(&format!("At {rate} a second"), figures.join(" | "));
    }
}
