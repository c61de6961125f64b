//! The user's side of the broker: what applications and operators do.

use bytes::Bytes;
use hopgate::{
    envelope::Parked,
    mapping::Mapping,
    message::{Message, Raw},
    plan::Names,
    rabbitmq::{Broker, Publisher},
};
use lapin::{
    Channel, Confirmation, Connection, ExchangeKind,
    options::{BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions},
};
use reqwest::Method;

use super::{BasicProperties, Json, Ran, World, eventually, http, json, table};

/// A channel in confirm mode, and its connection.
pub async fn connect(url: &str) -> lapin::Result<(Connection, Channel)> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok((connection, channel))
}

impl World {
    pub fn url(&self, port: u16) -> String {
        format!("amqp://guest:guest@127.0.0.1:{port}/{}", self.id)
    }

    /// Calls the management API. `VHOST` in the path stands for this world's.
    pub async fn api(&self, method: Method, path: &str, body: Json) -> Json {
        let url = format!("http://127.0.0.1:{}/api/{}", self.port + 1, path.replace("VHOST", &self.id));
        let request = http().request(method, url).basic_auth("guest", Some("guest"));
        let reply =
            if body.is_null() { request } else { request.json(&body) }.send().await.expect("RabbitMQ is not running");
        let (status, text) = (reply.status(), reply.text().await.unwrap());
        assert!(status.is_success(), "{path}: {status} {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    /// The names of the `queues` or `exchanges` that start this way.
    pub async fn names(&self, what: &str, start: &str) -> Vec<String> {
        let all = self.api(Method::GET, &format!("{what}/VHOST?columns=name"), Json::Null).await;
        all.as_array()
            .unwrap()
            .iter()
            .map(|item| item["name"].as_str().unwrap().to_owned())
            .filter(|name| name.starts_with(start))
            .collect()
    }

    pub async fn policy(&self, name: &str, pattern: &str, definition: Json) {
        self.api(
            Method::PUT,
            &format!("policies/VHOST/{name}"),
            json!({"pattern": pattern, "definition": definition, "apply-to": "all"}),
        )
        .await;
    }

    /// The exchanges that the queue is bound to, each with its key.
    pub async fn bindings_of(&self, queue: &str) -> Vec<String> {
        let all = self.api(Method::GET, "bindings/VHOST", Json::Null).await;
        let own =
            all.as_array().unwrap().iter().filter(|binding| binding["destination"] == queue && binding["source"] != "");
        own.map(|binding| {
            format!("{} {}", binding["source"].as_str().unwrap(), binding["routing_key"].as_str().unwrap())
        })
        .collect()
    }

    pub async fn live_tap(&self) -> String {
        self.names("queues", "hopgate.live").await.pop().unwrap()
    }

    /// Takes the commands' lock, until the connection is dropped.
    pub async fn hold_lock(&self) -> Connection {
        let options = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
        loop {
            let (connection, channel) = connect(&self.url(self.port)).await.unwrap();
            if channel.queue_declare("hopgate.lock".into(), options, Default::default()).await.is_ok() {
                return connection;
            }
        }
    }

    /// The steps that the switch under way has recorded.
    pub async fn switch_steps_done(&self) -> Option<u64> {
        let parts = self.api(Method::GET, "exchanges/VHOST/hopgate.state/bindings/source", Json::Null).await;
        let texts = parts.as_array()?.iter().filter_map(|part| part["arguments"]["x-hopgate-data"].as_str());
        texts.flat_map(serde_json::from_str::<Json>).filter_map(|state| state["switches"][0]["done"].as_u64()).max()
    }

    /// Runs a cutover, and kills it once its switch has recorded this many steps.
    pub async fn interrupt_cutover(&self, queues_and_stage: &str, steps: u64) {
        let mut command = self.command(&format!("cutover {queues_and_stage} --yes --json"));
        let mut cutover = command.stdout(std::process::Stdio::null()).spawn().unwrap();
        while self.switch_steps_done().await < Some(steps) {
            assert_eq!(cutover.try_wait().unwrap(), None, "the command ended before step {steps}");
            super::sleep(super::seconds(0.02)).await;
        }
        cutover.start_kill().unwrap();
        assert_eq!(cutover.wait().await.unwrap().code(), None, "the command had ended by itself");
    }

    /// Imports the policies that a refusal asks for, as the management UI would.
    pub async fn follow_advice(&self, refusal: Ran) {
        refusal.expect(3, "hopgate export policies");
        self.api(Method::POST, "definitions", self.hopgate("export policies").await.ok().json()).await;
    }

    /// Publishes through another port from now on.
    pub async fn connect_through(&self, port: u16) {
        *self.connection.lock().await = Some(connect(&self.url(port)).await.unwrap());
    }

    pub async fn channel(&self) -> Channel {
        if self.connection.lock().await.as_ref().is_none_or(|(_, channel)| !channel.status().connected()) {
            self.connect_through(self.port).await;
        }
        self.connection.lock().await.as_ref().unwrap().1.clone()
    }

    pub async fn exchange_with(&self, name: &str, kind: &str, arguments: Json) {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        self.channel()
            .await
            .exchange_declare(name.into(), ExchangeKind::Custom(kind.into()), options, table(&arguments))
            .await
            .unwrap();
    }

    pub async fn exchange(&self, name: &str, kind: &str) {
        self.exchange_with(name, kind, json!({})).await;
    }

    pub async fn queue_with(&self, name: &str, arguments: Json) {
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        self.channel().await.queue_declare(name.into(), options, table(&arguments)).await.unwrap();
    }

    pub async fn queue(&self, name: &str) {
        self.queue_with(name, json!({})).await;
    }

    /// A queue of this type that hopgate may take from.
    pub async fn typed_queue(&self, name: &str, kind: &str) {
        self.queue_with(
            name,
            if kind == "quorum" {
                json!({"x-queue-type": kind, "x-delivery-limit": i32::MAX})
            } else {
                json!({"x-queue-type": kind})
            },
        )
        .await;
    }

    pub async fn bind_with(&self, queue: &str, exchange: &str, key: &str, arguments: &Json) {
        self.channel()
            .await
            .queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table(arguments))
            .await
            .unwrap();
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        self.bind_with(queue, exchange, key, &json!({})).await;
    }

    /// The usual topology: the queue `q`, bound with `a.#` to the topic exchange `x`. Returns its
    /// mapping at this stage.
    pub async fn simple(&self, kind: &str, stage: &str) -> String {
        self.exchange("x", "topic").await;
        if stage != "sqs" {
            self.typed_queue("q", kind).await;
            self.bind("q", "x", "a.#").await;
        }
        format!(
            "exchanges:\n  x: {{type: topic}}\nqueues:\n  q:\n    stage: {stage} # moving\n    bindings: [{{exchange: x, key: 'a.#'}}]\n"
        )
    }

    /// Publishes as mandatory, and waits for the confirm.
    pub async fn publish_with(
        &self,
        exchange: &str,
        key: &str,
        properties: BasicProperties,
        body: impl AsRef<[u8]>,
    ) -> Confirmation {
        let (channel, options) = (self.channel().await, BasicPublishOptions { mandatory: true, ..Default::default() });
        channel
            .basic_publish(exchange.into(), key.into(), options, body.as_ref(), properties)
            .await
            .unwrap()
            .await
            .unwrap()
    }

    pub async fn publish(&self, exchange: &str, key: &str, body: impl AsRef<[u8]>) -> Confirmation {
        self.publish_with(exchange, key, BasicProperties::default(), body).await
    }

    /// Publishes many persistent messages quickly. Each is a routing key, properties and a body.
    pub async fn fill(
        &self,
        exchange: &str,
        count: usize,
        message: impl Fn(usize) -> (String, BasicProperties, Vec<u8>),
    ) {
        let (channel, mut confirms, mut bytes) = (self.channel().await, Vec::new(), 0);
        for number in 0..count {
            let (key, properties, body) = message(number);
            confirms.push(
                channel
                    .basic_publish(
                        exchange.into(),
                        key.into(),
                        Default::default(),
                        &body,
                        properties.with_delivery_mode(2),
                    )
                    .await
                    .unwrap(),
            );
            bytes += body.len() + 4096;
            if bytes > 16 << 20 || number + 1 == count {
                bytes = 0;
                for confirm in confirms.drain(..) {
                    assert!(confirm.await.unwrap().is_ack());
                }
            }
        }
    }

    /// Messages with the key `a`, no id, and their numbers as bodies.
    pub async fn fill_numbers(&self, exchange: &str, count: usize) {
        self.fill(exchange, count, |number| ("a".into(), BasicProperties::default(), number.to_string().into())).await;
    }

    pub async fn ready(&self, queue: &str) -> usize {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        self.channel().await.queue_declare(queue.into(), options, Default::default()).await.unwrap().message_count()
            as usize
    }

    pub async fn await_ready(&self, queue: &str, count: usize) {
        eventually(&format!("{queue} holds {count}"), async || self.ready(queue).await == count).await;
    }

    pub fn as_hopgate(&self) -> Broker {
        let mapping = Mapping::parse("", &format!("rabbitmq: {{url: '{}'}}", self.url(self.port)), &|_| None).unwrap();
        Broker::new(&mapping.rabbitmq, Names::default()).unwrap()
    }

    /// Parks messages of the exchange `x` with the key `a`. Each is the queues that missed it, and a body.
    pub async fn park<'a>(&self, messages: impl Iterator<Item = (&'a [&'a str], impl Into<Bytes>)>) {
        let wrapped = messages.map(|(to, body)| {
            let original = Raw { head: b"\x01x\x01a\0\0"[..].into(), body: body.into() };
            let to = to.iter().map(|queue| queue.to_string()).collect();
            Parked { reason: "a test".into(), source: "q".into(), to, original }.wrap()
        });
        let publisher = Publisher::new(&self.as_hopgate().connector, "test");
        for messages in Vec::from_iter(wrapped).chunks(1000) {
            publisher.publish_all("hopgate.parked", messages, true).await.into_iter().for_each(Result::unwrap);
        }
    }

    /// Empties a queue. It reads through hopgate's decoder, since lapin's cannot take every message.
    pub async fn drain(&self, queue: &str) -> Vec<Message> {
        let inlet = self.as_hopgate().admin.inlet().await.unwrap();
        let mut messages = Vec::new();
        while let Some(delivery) = inlet.get(queue).await.unwrap() {
            messages.push(delivery.raw.decode().unwrap());
            inlet.ack(hopgate::flow::Ack { tag: delivery.tag, multiple: false }).await.unwrap();
        }
        inlet.close().await;
        messages
    }

    /// The same, as bodies in sorted order.
    pub async fn drain_bodies(&self, queue: &str) -> Vec<String> {
        let mut bodies: Vec<_> =
            self.drain(queue).await.iter().map(|message| String::from_utf8_lossy(&message.body).into_owned()).collect();
        bodies.sort();
        bodies
    }
}
