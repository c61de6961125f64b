//! Two yardsticks, each run as a process of its own.

use std::{sync::Arc, time::Instant};

use aws_sdk_sns::types::{MessageAttributeValue, PublishBatchRequestEntry};
use futures_util::StreamExt;
use lapin::{Connection, Consumer, message::Delivery, options::BasicAckOptions};
use tokio::sync::Semaphore;

use crate::support::{seconds, setting};

async fn consume(queue: &str) -> (Connection, Consumer) {
    let connection = Connection::connect(&setting("RABBITMQ_URL"), Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.basic_qos(2000, Default::default()).await.unwrap();
    let consumer =
        channel.basic_consume(queue.into(), "plain".into(), Default::default(), Default::default()).await.unwrap();
    (connection, consumer)
}

/// Consumes, acks every 250th, sends nothing, and prints its rate.
pub async fn ceiling(queue: &str, count: usize) {
    let ((_connection, mut consumer), started) = (consume(queue).await, Instant::now());
    for number in 1..=count {
        let delivery = consumer.next().await.unwrap().unwrap();
        if number % 250 == 0 {
            delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
        }
    }
    print!("{}", count as f64 / started.elapsed().as_secs_f64());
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
    let ((_connection, mut consumer), slots) = (consume(queue).await, Arc::new(Semaphore::new(128)));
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
