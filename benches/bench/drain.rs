//! Drains a backlog from a quorum queue into the endpoint.

use std::process::Stdio;

use crate::{
    endpoint::{Endpoint, mark},
    support::*,
    usage,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Bridge {
    Tap,
    Take,
    PeerToSns,
    PeerToSqs,
    Plain,
    Ceiling,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Twist {
    None,
    SlowEndpoint,
    ManyBindings,
    Fifo,
    Size(usize),
    Binary,
    Headers,
    SharedCache,
}

/// Messages a second, microseconds of CPU for each, MiB, and messages for each call.
pub type Figures = [f64; 4];

/// JSON of about this size that has the message's mark.
pub fn body(number: usize, size: usize) -> Vec<u8> {
    let mut text = format!(r#"{{"id":"{}","items":["#, mark(number));
    for item in (0..).take_while(|item| item * 62 + 100 < size) {
        text += &format!(
            r#"{{"sku":"A-{:05}","name":"Blue kettle, 1.7 l","price":{:02}.95}},"#,
            (number + item) % 99_991,
            item % 90 + 10
        );
    }
    format!("{:<1$}", text + "{}]}", size.min(65_535)).into_bytes()
}

fn mapping(bridge: Bridge, twist: Twist, store: Option<&Valkey>) -> String {
    let order = if twist == Twist::Fifo { ", order_by: routing_key" } else { "" };
    let mut text = format!("exchanges: {{x: {{type: topic{order}}}}}\nqueues:\n");
    text += &format!(
        "  q: {{stage: {}, bindings: [{{exchange: x, key: 'a.#'}}]}}\n",
        if bridge == Bridge::Tap { "sqs" } else { "100%" }
    );
    for queue in (1..100).filter(|_| twist == Twist::ManyBindings) {
        let key = |at: usize| {
            if queue < 3 && at == 0 {
                "a.*".into()
            } else {
                [format!("b{queue}.{at}"), format!("*.c{queue}.{at}"), format!("#.d{queue}x{at}")][at % 3].clone()
            }
        };
        text += &format!(
            "  q{queue}: {}\n",
            json!({"stage": "sqs", "bindings": Vec::from_iter((0..10).map(|at| json!({"exchange": "x", "key": key(at)})))})
        );
    }
    text + &store
        .map_or(String::new(), |store| format!("gateway: {{dedup: {{key: message_id, store: '{}'}}}}", store.url()))
}

pub async fn world_with_endpoint(latency: f64) -> (World, Endpoint) {
    let (mut world, endpoint) = (World::new().await, Endpoint::start(seconds(latency)).await);
    world.env.push(("AWS_ENDPOINT_URL", endpoint.url.clone()));
    (world, endpoint)
}

pub async fn drain(bridge: Bridge, twist: Twist, count: usize) -> Figures {
    let (world, endpoint) = world_with_endpoint(if twist == Twist::SlowEndpoint { 0.1 } else { 0.02 }).await;
    let store = if twist == Twist::SharedCache { Some(Valkey::start(&world).await) } else { None };
    if matches!(bridge, Bridge::PeerToSns | Bridge::PeerToSqs) {
        // mq-bridge declares its queue without arguments.
        world.api(reqwest::Method::PUT, "vhosts/VHOST", json!({"default_queue_type": "quorum"})).await;
        world.exchange("x", "topic").await;
        world.queue("q").await;
        world.bind("q", "x", "a.#").await;
    } else {
        world.simple("quorum", if bridge == Bridge::Tap { "sqs" } else { "100%" }).await;
    }
    if matches!(bridge, Bridge::Tap | Bridge::Take) {
        world.apply(&mapping(bridge, twist, store.as_ref())).await;
    }
    let headers = Json::Object((0..20).map(|at| (format!("header-{at}"), json!(format!("value {at}")))).collect());
    let message = |number| {
        let properties =
            if twist == Twist::Headers { with_headers(headers.clone()) } else { BasicProperties::default() };
        let mut body = body(number, if let Twist::Size(size) = twist { size } else { 1024 });
        body[0] = if twist == Twist::Binary { 0xff } else { body[0] };
        (format!("a.{}", number % 10_000), properties.with_message_id(mark(number).into()), body)
    };
    world.fill("x", count, message).await;
    sleep(seconds(1.0)).await;

    let peer = |concurrency: u32, batch_size: u32, key: &str, target: String| {
        let aws = json!({"region": "eu-west-1", "endpoint_url": endpoint.url, "access_key": "test", "secret_key": "test", key: target});
        let amqp = json!({"url": world.url(world.port), "queue": "q", "prefetch_count": 2000});
        let config = json!({"bench": {"concurrency": concurrency, "batch_size": batch_size, "input": {"amqp": amqp}, "output": {"aws": aws}}});
        let mut command = world.program(tool("peer", "python"));
        command.arg(project("benches/peer.py")).arg(config.to_string());
        command
    };
    let this_program = |arguments: [&str; 2]| {
        let mut command = world.program(std::env::current_exe().unwrap());
        command.args(arguments);
        command
    };
    let mut command = match bridge {
        Bridge::Tap | Bridge::Take => world.command("run --listen 127.0.0.1:0 --log-level warn"),
        Bridge::PeerToSns => peer(4, 128, "topic_arn", world.topic_arn("x")),
        Bridge::PeerToSqs => peer(64, 10, "queue_url", world.queue_url("q")),
        Bridge::Plain => this_program(["--as-plain", &world.topic_arn("x")]),
        Bridge::Ceiling => {
            return [
                Ran::of(&mut this_program(["--as-ceiling", &count.to_string()])).await.ok().stdout.parse().unwrap(),
                f64::NAN,
                f64::NAN,
                f64::NAN,
            ];
        }
    };
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    endpoint.await_count(1).await;
    let ((starting, _), early) = (usage(child.id().unwrap()), endpoint.count());
    endpoint.await_count(count).await;
    let (cpu, memory) = usage(child.id().unwrap());
    child.kill().await.unwrap();
    let seen = endpoint.seen.lock().unwrap();
    let time = *seen.arrivals.values().max().unwrap() - *seen.arrivals.values().min().unwrap();
    [
        count as f64 / time.as_secs_f64(),
        (cpu - starting) * 1e6 / (count - early) as f64,
        memory,
        count as f64 / seen.calls as f64,
    ]
}
