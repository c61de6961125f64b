//! The ways back, beside the way forward. Each gives its messages a second.

use crate::{
    drain::{Bridge, Twist, body, drain},
    endpoint::Endpoint,
    median, rounds, row,
    stock::Stock,
    support::*,
};

const COUNT: usize = 50_000;

/// A quorum queue at `100%`, and no gateway.
async fn applied(exchange_settings: &str) -> (World, Endpoint) {
    let (world, endpoint) = Endpoint::with_world(0.02, false).await;
    let mapping = world.simple("quorum", "100%").await;
    world.apply(&mapping.replace("type: topic", &format!("type: topic{exchange_settings}"))).await;
    (world, endpoint)
}

fn rate_of_stock(endpoint: &Endpoint) -> f64 {
    endpoint.seen().stock.take().unwrap().rate()
}

async fn rollback() -> f64 {
    let (world, endpoint) = applied("").await;
    endpoint.seen().stock = Some(Stock::new("-q", COUNT));
    world.hopgate("rollback q --yes").await.ok();
    world.await_ready("q", COUNT).await;
    rate_of_stock(&endpoint)
}

async fn dead_letters() -> f64 {
    let (world, endpoint) = applied("").await;
    endpoint.seen().stock = Some(Stock::new("-q-dlq", COUNT));
    world.hopgate("dlq replay q --yes").await.ok();
    endpoint.await_count(COUNT).await;
    rate_of_stock(&endpoint)
}

/// Into a queue that hopgate does not take from, so that only this direction is measured.
async fn inbound() -> f64 {
    let (world, endpoint) = applied(", inbound: true").await;
    world.cutover("q rabbitmq").await;
    endpoint.seen().stock = Some(Stock::new("-x-inbound", COUNT));
    let _gateway = world.start("").await;
    eventually("SQS is empty", async || endpoint.seen().stock.as_ref().unwrap().left() == 0).await;
    world.await_ready("q", COUNT).await;
    rate_of_stock(&endpoint)
}

async fn parked() -> f64 {
    let (world, endpoint) = applied("").await;
    world.park((0..COUNT).map(|number| (&["q"][..], body(number, 1024)))).await;
    world.hopgate("parked replay --yes").await.ok();
    endpoint.await_count(COUNT).await;
    endpoint.take_rate()
}

pub async fn compare() {
    let mut results = Vec::new();
    for _ in 0..rounds() {
        let forward = drain(Bridge::Take, Twist::None, 4 * COUNT).await[0];
        results.push([forward, rollback().await, dead_letters().await, inbound().await, parked().await]);
    }
    for (at, name) in ["Forward, take to SQS", "rollback", "dlq replay", "Inbound", "parked replay"].iter().enumerate()
    {
        row(name, format!("{:.0} a second", median(results.iter().map(|rates| rates[at]).collect())));
    }
}
