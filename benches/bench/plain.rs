//! Two yardsticks, each run as a process of its own.

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use aws_sdk_sns::types::{MessageAttributeValue, PublishBatchRequestEntry};
use futures_util::{StreamExt, future::join_all};
use lapin::{Connection, Consumer, message::Delivery, options::BasicAckOptions};
use tokio::{process::Command, sync::Semaphore};

use crate::support::{Ran, World, seconds, setting};

async fn connect() -> Connection {
    Connection::connect(&setting("RABBITMQ_URL"), Default::default()).await.unwrap()
}

async fn consume(connection: &Connection, queue: &str) -> Consumer {
    let channel = connection.create_channel().await.unwrap();
    channel.basic_qos(2000, Default::default()).await.unwrap();
    channel.basic_consume(queue.into(), "plain".into(), Default::default(), Default::default()).await.unwrap()
}

/// The messages a second at which a consumer that sends nothing gets `each` from every one of the queues.
pub async fn ceiling_of(world: &World, queues: &[String], each: usize) -> f64 {
    let mut command = world.program(std::env::current_exe().unwrap());
    Ran::of(command.args(["--as-ceiling", &each.to_string()]).args(queues)).await.ok().stdout.parse().unwrap()
}

/// Consumes, acks every 250th and the last, and prints its rate since the first delivery.
pub async fn ceiling(queues: &[&str], each: usize) {
    let (connection, started) = (connect().await, OnceLock::new());
    let drain = async |queue: &&str| {
        let mut consumer = consume(&connection, queue).await;
        for number in 1..=each {
            let delivery = consumer.next().await.unwrap().unwrap();
            started.get_or_init(Instant::now);
            if number % 250 == 0 || number == each {
                delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
            }
        }
        consumer
    };
    let _consumers = join_all(queues.iter().map(&drain)).await;
    print!("{}", (each * queues.len()) as f64 / started.get().unwrap().elapsed().as_secs_f64());
    connection.close(200, "done".into()).await.unwrap();
}

pub fn bridge_command(world: &World) -> Command {
    let mut command = world.program(std::env::current_exe().unwrap());
    command.args(["--as-plain", &world.topic_arn("x")]);
    command
}

fn entry((id, delivery): (usize, &Delivery)) -> PublishBatchRequestEntry {
    let key = MessageAttributeValue::builder()
        .data_type("String")
        .string_value(delivery.routing_key.as_str())
        .build()
        .unwrap();
    let entry = PublishBatchRequestEntry::builder().id(id.to_string()).message(String::from_utf8_lossy(&delivery.data));
    entry.message_attributes("routing_key", key).build().unwrap()
}

/// The bridge that one would write first: batches of 10, 128 calls in flight, one ack for each message.
pub async fn bridge(queue: &str, topic: &str) {
    let sns = aws_sdk_sns::Client::new(&aws_config::load_defaults(aws_config::BehaviorVersion::latest()).await);
    let connection = connect().await;
    let (mut consumer, slots) = (consume(&connection, queue).await, Arc::new(Semaphore::new(128)));
    while let Some(first) = consumer.next().await {
        let mut batch = vec![first.unwrap()];
        while batch.len() < 10
            && let Ok(Some(next)) = tokio::time::timeout(seconds(0.005), consumer.next()).await
        {
            batch.push(next.unwrap());
        }
        let (slot, request) = (slots.clone().acquire_owned().await.unwrap(), sns.publish_batch().topic_arn(topic));
        tokio::spawn(async move {
            request
                .set_publish_batch_request_entries(Some(batch.iter().enumerate().map(entry).collect()))
                .send()
                .await
                .unwrap();
            drop(slot);
            for delivery in batch {
                delivery.ack(Default::default()).await.unwrap();
            }
        });
    }
}
