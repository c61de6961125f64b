//! Drains a backlog from a quorum queue into the endpoint.

use std::process::Stdio;

use crate::{
    endpoint::{Endpoint, mark},
    plain,
    support::*,
    usage::usage,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Bridge {
    Tap,
    Take,
    PeerToSns,
    PeerToSqs,
    Camel,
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
    Keyed,
    Tls,
    /// Every format gets the same message, with a content type and five headers.
    Format(&'static str),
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
    let format = if let Twist::Format(format) = twist { format } else { "raw" };
    text += &format!(
        "  q: {{stage: {}, format: {format}, bindings: [{{exchange: x, key: 'a.#'}}]}}\n",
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
    let store = store.map_or(String::new(), |store| format!(", store: '{}'", store.url()));
    if matches!(twist, Twist::Keyed | Twist::SharedCache) {
        text += &format!("gateway: {{dedup: {{key: message_id{store}}}}}");
    }
    text
}

fn properties(twist: Twist) -> BasicProperties {
    let headers = |count| {
        with_headers(Json::Object(
            (0..count).map(|at| (format!("header-{at}"), json!(format!("value {at}")))).collect(),
        ))
    };
    match twist {
        Twist::Headers => headers(20),
        Twist::Format(_) => headers(5).with_content_type("application/json".into()),
        _ => BasicProperties::default(),
    }
}

pub async fn drain(bridge: Bridge, twist: Twist, count: usize) -> Figures {
    let latency = if twist == Twist::SlowEndpoint { 0.1 } else { 0.02 };
    let (world, endpoint) = Endpoint::with_world(latency, twist == Twist::Tls).await;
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
    let properties = properties(twist);
    let message = |number| {
        let mut body = body(number, if let Twist::Size(size) = twist { size } else { 1024 });
        body[0] = if twist == Twist::Binary { 0xff } else { body[0] };
        (format!("a.{}", number % 10_000), properties.clone().with_message_id(mark(number).into()), body)
    };
    world.fill("x", count, message).await;
    sleep(seconds(1.0)).await;

    let peer = |concurrency: u32, batch_size: u32, key: &str, target: String| {
        let aws = json!({"region": "eu-west-1", "endpoint_url": endpoint.url, "access_key": "test", "secret_key": "test", key: target});
        let amqp = json!({"queue": "q", "prefetch_count": 2000});
        let config = json!({"bench": {"concurrency": concurrency, "batch_size": batch_size, "input": {"amqp": amqp}, "output": {"aws": aws}}});
        let mut command = world.program(tool("peer", "python"));
        command.arg(project("benches/peer.py")).arg(config.to_string());
        command
    };
    let mut command = match bridge {
        Bridge::Tap | Bridge::Take => world.command("run --listen 127.0.0.1:0 --log-level warn"),
        Bridge::PeerToSns => peer(4, 128, "topic_arn", world.topic_arn("x")),
        Bridge::PeerToSqs => peer(64, 10, "queue_url", world.queue_url("q")),
        Bridge::Camel => {
            let mut command = world.program("java");
            command
                .args(["-XX:+UseParallelGC", "-cp"])
                .arg(tool("camel", "*"))
                .arg(project("benches/camel/Bridge.java"));
            command.arg(world.queue_url("q")).stderr(Stdio::null());
            command
        }
        Bridge::Plain => plain::bridge_command(&world),
        Bridge::Ceiling => {
            return [plain::ceiling_of(&world, &["q".into()], count).await, f64::NAN, f64::NAN, f64::NAN];
        }
    };
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    endpoint.await_count(1).await;
    let ((starting, _), early) = (usage(child.id().unwrap()), endpoint.count());
    endpoint.await_count(count).await;
    let (cpu, memory) = usage(child.id().unwrap());
    child.kill().await.unwrap();
    let sends = endpoint.seen().sends;
    [endpoint.take_rate(), (cpu - starting) * 1e6 / (count - early) as f64, memory, count as f64 / sends as f64]
}
