//! What the traffic would cost on SNS and SQS, and which quotas it nears.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Fit, QueueAssessment};
use crate::{
    contract::{MAX_BATCH_ENTRIES, fifo_queue_quota, publish_quota},
    envelope::OrderBy,
    mapping::{ExchangeKind, Layout, Paths, Queue},
    plan::Finding,
    topology::Topology,
};

const MONTH_SECONDS: f64 = 30.0 * 24.0 * 3600.0;
/// Each started 64 KiB of a call is billed as one request.
const BILLED_BYTES: f64 = 65_536.0;
/// About how many seconds lie between polls, and between checks.
const OWN_CALLS_EVERY: f64 = 30.0;
const NEAR: f64 = 0.7;
/// One ordering key has one message in flight, so this is its rate at 20 ms a call.
const ONE_KEY_RATE: u32 = 40;

/// US dollars for a million requests. The defaults are for us-east-1.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    pub sns: f64,
    /// For a million messages published to a FIFO topic, and for a GB of them.
    pub sns_fifo: f64,
    pub sns_fifo_gb: f64,
    /// The same for each subscription of that topic, whether its filter lets them pass or not.
    pub sns_fifo_subscription: f64,
    pub sns_fifo_subscription_gb: f64,
    pub sqs: f64,
    pub sqs_fifo: f64,
}

impl Default for Prices {
    fn default() -> Self {
        Self {
            sns: 0.50,
            sns_fifo: 0.30,
            sns_fifo_gb: 0.017,
            sns_fifo_subscription: 0.01,
            sns_fifo_subscription_gb: 0.001,
            sqs: 0.40,
            sqs_fifo: 0.50,
        }
    }
}

/// What the user says about the traffic. The broker's own figures fill the gaps.
#[derive(Debug, Default)]
pub struct Traffic {
    /// Messages a second, by queue.
    pub rates: BTreeMap<String, f64>,
    pub default_rate: Option<f64>,
    pub message_bytes: Option<u64>,
    pub region: Option<String>,
    pub prices: Prices,
}

#[derive(Debug, Serialize)]
pub struct Cost {
    /// Into the queues that move, all together.
    pub messages_per_second: f64,
    pub publishes_per_second: f64,
    /// With full batches everywhere, and with none.
    pub monthly_usd: [f64; 2],
    /// The part of that which is one replica's polls and checks.
    pub own_calls_usd: f64,
    /// A topic's cost is divided among its queues. Those with no team are under the empty name.
    pub by_team: BTreeMap<String, [f64; 2]>,
    pub prices: Prices,
}

impl Cost {
    /// `usd` is for a million of what happens `rate` times a second.
    fn add(&mut self, queue: &Queue, rate: f64, usd: [f64; 2]) {
        for sum in [&mut self.monthly_usd, self.by_team.entry(queue.team.clone().unwrap_or_default()).or_default()] {
            (0..2).for_each(|i| sum[i] += rate * MONTH_SECONDS * usd[i] / 1e6);
        }
    }
}

/// What the queues of one topic get from it.
#[derive(Default)]
struct TopicLoad<'a> {
    published: f64,
    largest: f64,
    queues: Vec<&'a Queue>,
}

impl TopicLoad<'_> {
    /// For a million messages.
    fn usd(&self, is_fifo: bool, prices: &Prices) -> [f64; 2] {
        let (gigabytes, subscriptions) =
            (self.largest.max(1024.0) * 1e6 / f64::from(1 << 30), self.queues.len() as f64);
        let each_subscription = prices.sns_fifo_subscription + gigabytes * prices.sns_fifo_subscription_gb;
        let fifo = prices.sns_fifo + gigabytes * prices.sns_fifo_gb + subscriptions * each_subscription;
        requests(self.largest).map(|requests| if is_fifo { fifo } else { requests * prices.sns })
    }
}

/// The billed requests for each message, with full batches and with none.
fn requests(bytes: f64) -> [f64; 2] {
    [MAX_BATCH_ENTRIES as f64, 1.0].map(|batch| (batch * bytes / BILLED_BYTES).ceil().max(1.0) / batch)
}

/// `None` without any rate. It assumes that every queue has moved as far as it can.
pub fn estimate(
    layout: &Layout,
    queues: &[QueueAssessment],
    topology: &Topology,
    traffic: &Traffic,
    warnings: &mut Vec<Finding>,
) -> Option<Cost> {
    let (paths, region) = (Paths::new(layout), traffic.region.as_deref().unwrap_or("most regions"));
    let mut cost = Cost {
        messages_per_second: 0.0,
        publishes_per_second: 0.0,
        monthly_usd: [0.0; 2],
        own_calls_usd: 0.0,
        by_team: BTreeMap::new(),
        prices: traffic.prices.clone(),
    };
    let mut near = |about: &str, rate: f64, quota: u32, what: &str, remedy: &str| {
        warnings.extend((rate >= NEAR * f64::from(quota)).then(|| {
            Finding::new(about, format!("{rate:.0} messages a second is near or above {quota}, {what}"), remedy)
        }));
    };
    let (mut topics, mut total) = (BTreeMap::<&str, TopicLoad>::new(), 0.0);
    for name in queues.iter().filter(|queue| queue.verdict != Fit::Stays).map(|queue| &queue.name) {
        let Some((queue, real)) = layout.queues.get(name).zip(topology.queues.get(name)) else { continue };
        let measured = real.message_stats.publish_details.rate.max(real.message_stats.deliver_get_details.rate);
        let rate = traffic.rates.get(name).copied().or(traffic.default_rate).unwrap_or(measured);
        let average = real.message_bytes.zip(real.depth()).and_then(|(bytes, count)| bytes.checked_div(count));
        let bytes = traffic.message_bytes.or(average).unwrap_or(1024) as f64;
        let (order, [batched, single]) = (layout.order(queue), requests(bytes));
        let through_topic = !queue.bindings.is_empty() && paths.take_only(queue).is_none();
        // A send, a receive and a delete. SNS is assumed to send each message by itself.
        let send = if through_topic || order.is_some() { single } else { batched };
        let price = if order.is_some() { traffic.prices.sqs_fifo } else { traffic.prices.sqs };
        cost.add(queue, rate, [send + batched + 0.1, single + single + 1.0].map(|requests| requests * price));
        // A poll reads the queue and its dead-letter queue. So does a check of each subscription, besides that itself.
        let checks = if through_topic { layout.rules(&queue.bindings).len() as f64 } else { 0.0 };
        let own_calls = 2.0 * price + checks * (2.0 * price + traffic.prices.sns);
        cost.add(queue, 1.0 / OWN_CALLS_EVERY, [own_calls; 2]);
        cost.own_calls_usd += own_calls * MONTH_SECONDS / OWN_CALLS_EVERY / 1e6;
        total += rate;
        match order {
            Some(OrderBy::Queue) => near(
                name,
                rate,
                ONE_KEY_RATE,
                "what one ordering key reaches through hopgate",
                "choose a finer order_by",
            ),
            Some(_) => near(
                name,
                rate,
                fifo_queue_quota(region),
                &format!("a FIFO queue's quota in {region}"),
                "split the queue",
            ),
            None => {}
        }
        let exchanges = layout.rules(&queue.bindings);
        for exchange in exchanges.keys().filter(|_| through_topic) {
            let TopicLoad { published, largest, queues } = topics.entry(exchange).or_default();
            queues.push(queue);
            let part = rate / exchanges.len() as f64;
            // Queues of a fanout get the same messages. Others are assumed not to overlap, which errs high.
            *published = if layout.exchanges[*exchange].kind == ExchangeKind::Fanout {
                published.max(part)
            } else {
                *published + part
            };
            *largest = largest.max(bytes);
        }
    }
    for (exchange, load) in &topics {
        let (usd, parts) =
            (load.usd(layout.exchanges[*exchange].order().is_some(), &traffic.prices), load.queues.len() as f64);
        load.queues.iter().for_each(|queue| cost.add(queue, load.published / parts, usd));
    }
    let published = topics.values().fold(0.0, |sum, load| sum + load.published);
    let quota = format!("the default quota of standard SNS topics in {region}");
    near(
        "the account",
        published,
        publish_quota(region, false),
        &quota,
        "ask AWS to raise it, or keep busy queues at 100%, which does not use SNS",
    );
    (total > 0.0).then_some(Cost { messages_per_second: total, publishes_per_second: published, ..cost })
}
