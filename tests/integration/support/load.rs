//! A producer and an old consumer that keep a ledger. A body starts with the message's number.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use lapin::{Confirmation, options::BasicPublishOptions};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{BasicProperties, World, broker::connect, eventually, seconds, sleep};

#[derive(Default)]
struct Ledger {
    confirmed: Vec<usize>,
    sent: usize,
    /// Nacked or returned.
    refused: usize,
}

pub struct Load {
    ledger: Arc<Mutex<Ledger>>,
    stop: CancellationToken,
    task: Option<JoinHandle<()>>,
}

/// Messages a second.
pub struct Pace(pub f64);

type Shape = fn(usize) -> (&'static str, String, BasicProperties);

impl World {
    /// Messages with no id and the key `a`, to the exchange `x`.
    pub fn load(&self, pace: Pace) -> Load {
        self.load_with(pace, &[self.port], |_| ("x", "a".into(), BasicProperties::default()))
    }

    /// Persistent, mandatory and confirmed. After a failure it goes on through the next port.
    pub fn load_with(&self, pace: Pace, ports: &[u16], shape: Shape) -> Load {
        let (ledger, stop) = (Arc::<Mutex<Ledger>>::default(), CancellationToken::new());
        let (urls, kept, stopped): (Vec<_>, _, _) =
            (ports.iter().map(|port| self.url(*port)).collect(), ledger.clone(), stop.clone());
        let task = tokio::spawn(async move {
            for url in urls.iter().cycle().take_while(|_| !stopped.is_cancelled()) {
                if produce(url, pace.0, shape, &kept, &stopped).await.is_none() {
                    sleep(seconds(0.2)).await;
                }
            }
        });
        Load { ledger, stop, task: Some(task) }
    }

    /// Takes `delay` over each message.
    pub async fn old_consumer(&self, queue: &str, delay: Duration) -> OldConsumer {
        let (connection, channel) = connect(&self.url(self.port)).await.unwrap();
        channel.basic_qos(if delay.is_zero() { 200 } else { 5 }, Default::default()).await.unwrap();
        let mut consumer =
            channel.basic_consume(queue.into(), "old".into(), Default::default(), Default::default()).await.unwrap();
        let (handled, acks) = (Arc::<Mutex<Vec<String>>>::default(), channel.clone());
        let kept = handled.clone();
        let task = tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                if !delay.is_zero() {
                    sleep(delay).await;
                }
                kept.lock().unwrap().push(String::from_utf8_lossy(&delivery.data).into());
                let _ = acks.basic_ack(delivery.delivery_tag, Default::default()).await;
            }
        });
        OldConsumer { connection, channel, handled, task }
    }
}

async fn produce(
    url: &str,
    rate: f64,
    shape: Shape,
    ledger: &Arc<Mutex<Ledger>>,
    stop: &CancellationToken,
) -> Option<()> {
    let (_connection, channel) = tokio::time::timeout(seconds(5.0), connect(url)).await.ok()?.ok()?;
    let (confirms, mut pending) = tokio::sync::mpsc::channel(5000);
    let publish = async move {
        let (mut owed, mut last) = (0.0, Instant::now());
        while !stop.is_cancelled() {
            sleep(seconds(0.005)).await;
            owed = (owed + std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64() * rate).min(rate);
            while owed >= 1.0 {
                owed -= 1.0;
                let number = {
                    let sent = &mut ledger.lock().unwrap().sent;
                    *sent += 1;
                    *sent - 1
                };
                let ((exchange, key, properties), options) =
                    (shape(number), BasicPublishOptions { mandatory: true, ..Default::default() });
                let body = number.to_string();
                let confirm = channel.basic_publish(
                    exchange.into(),
                    key.into(),
                    options,
                    body.as_bytes(),
                    properties.with_delivery_mode(2),
                );
                confirms.send((number, confirm.await.ok()?)).await.ok()?;
            }
        }
        Some(())
    };
    let record = async move {
        while let Some((number, confirm)) = pending.recv().await {
            match tokio::time::timeout(seconds(30.0), confirm).await.ok()?.ok()? {
                Confirmation::Ack(None) => ledger.lock().unwrap().confirmed.push(number),
                _ => ledger.lock().unwrap().refused += 1,
            }
        }
        Some(())
    };
    let (published, recorded) = tokio::join!(publish, record);
    published.and(recorded)
}

/// How what arrived compares with what the broker confirmed.
#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub lost: usize,
    pub repeated: usize,
    pub refused: usize,
}

impl Load {
    pub fn confirmed(&self) -> usize {
        self.ledger.lock().unwrap().confirmed.len()
    }

    /// Waits for this many more confirms.
    pub async fn advance(&self, count: usize) {
        let target = self.confirmed() + count;
        eventually("more messages are confirmed", async || self.confirmed() >= target).await;
    }

    pub async fn stop(&mut self) {
        self.stop.cancel();
        if let Some(task) = self.task.take() {
            task.await.unwrap();
        }
    }

    pub fn tally(&self, arrived: &[String]) -> Tally {
        let distinct: HashSet<usize> = arrived.iter().map(|body| body.parse().unwrap()).collect();
        let ledger = self.ledger.lock().unwrap();
        let lost = ledger.confirmed.iter().filter(|number| !distinct.contains(number)).count();
        Tally { lost, repeated: arrived.len() - distinct.len(), refused: ledger.refused }
    }

    /// Stops, and waits until nothing is missing or nothing more arrives.
    pub async fn settle(&mut self, arrived: impl Fn() -> Vec<String>) -> Tally {
        self.stop().await;
        let (mut lost, mut since) = (usize::MAX, Instant::now());
        while lost > 0 && since.elapsed() < super::PATIENCE {
            sleep(seconds(0.5)).await;
            let now = self.tally(&arrived()).lost;
            if now < lost {
                (lost, since) = (now, Instant::now());
            }
        }
        // A repeat would come about now.
        sleep(seconds(1.5)).await;
        self.tally(&arrived())
    }

    /// The messages whose first arrival came after that of a later one with the same key.
    pub fn overtaken(arrived: &[String], keys: usize) -> usize {
        let (mut seen, mut latest) = (HashSet::new(), HashMap::new());
        let first_arrivals =
            arrived.iter().map(|body| body.parse::<usize>().unwrap()).filter(|number| seen.insert(*number));
        first_arrivals
            .filter(|number| latest.insert(number % keys, *number).is_some_and(|earlier| earlier > *number))
            .count()
    }
}

pub struct OldConsumer {
    connection: lapin::Connection,
    channel: lapin::Channel,
    handled: Arc<Mutex<Vec<String>>>,
    task: JoinHandle<()>,
}

impl OldConsumer {
    pub fn handled(&self) -> Vec<String> {
        self.handled.lock().unwrap().clone()
    }

    /// Finishes what it holds first, as a well-behaved consumer does.
    pub async fn stop(self) -> Vec<String> {
        self.channel.basic_cancel("old".into(), Default::default()).await.unwrap();
        self.task.await.unwrap();
        // A quorum queue gets acks a moment after the channel does.
        sleep(seconds(0.3)).await;
        self.connection.close(200, "done".into()).await.unwrap();
        self.handled.lock().unwrap().clone()
    }
}
