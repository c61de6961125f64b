//! An SQS consumer, good or bad, that keeps a ledger.

use std::sync::{Arc, Mutex};

use aws_sdk_sqs::types::DeleteMessageBatchRequestEntry;
use tokio::task::JoinHandle;

use super::{World, seconds, sleep};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    Good,
    /// It takes two seconds over each batch.
    Slow,
    /// It deletes a batch at once, and then pauses for three seconds.
    Pausing,
    /// It receives, and never deletes.
    Throwing,
    Absent,
}

pub struct NewConsumer {
    habit: Arc<Mutex<Habit>>,
    handled: Arc<Mutex<Vec<String>>>,
    task: JoinHandle<()>,
}

impl World {
    pub fn new_consumer(&self, queue: &str, habit: Habit) -> NewConsumer {
        let (habit, handled) = (Arc::new(Mutex::new(habit)), Arc::<Mutex<Vec<String>>>::default());
        let (sqs, url, current, kept) = (self.sqs.clone(), self.queue_url(queue), habit.clone(), handled.clone());
        let task = tokio::spawn(async move {
            let is = |habit| *current.lock().unwrap() == habit;
            loop {
                while is(Habit::Absent) {
                    sleep(seconds(0.2)).await;
                }
                let request = sqs.receive_message().queue_url(&url).max_number_of_messages(10).wait_time_seconds(10);
                let messages = request.send().await.unwrap().messages.unwrap_or_default();
                if !messages.is_empty() && !is(Habit::Throwing) {
                    sleep(seconds(if is(Habit::Slow) { 2.0 } else { 0.0 })).await;
                    kept.lock().unwrap().extend(messages.iter().map(|message| message.body.clone().unwrap()));
                    let receipts = messages.iter().enumerate().flat_map(|(at, message)| {
                        let entry = DeleteMessageBatchRequestEntry::builder().id(at.to_string());
                        entry.set_receipt_handle(message.receipt_handle.clone()).build()
                    });
                    sqs.delete_message_batch()
                        .queue_url(&url)
                        .set_entries(Some(receipts.collect()))
                        .send()
                        .await
                        .unwrap();
                }
                // LocalStack is spared a call for each message.
                sleep(seconds(if is(Habit::Pausing) { 3.0 } else { 1.0 })).await;
            }
        });
        NewConsumer { habit, handled, task }
    }
}

impl NewConsumer {
    pub fn handled(&self) -> Vec<String> {
        self.handled.lock().unwrap().clone()
    }

    pub fn turn(&self, habit: Habit) {
        *self.habit.lock().unwrap() = habit;
    }
}

impl Drop for NewConsumer {
    fn drop(&mut self) {
        self.task.abort();
    }
}
