//! What the traffic would cost on SNS and SQS, and which quotas it nears.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Fit, QueueAssessment};
use crate::{
    contract::{MAX_BATCH_ENTRIES, fifo_queue_quota, publish_quota},
    envelope::OrderBy,
    mapping::{ExchangeKind, Layout, Paths},
    plan::Finding,
    topology::Topology,
};

const MONTH_SECONDS: f64 = 30.0 * 24.0 * 3600.0;
/// Each started 64 KiB of a call is billed as one request.
const BILLED_BYTES: f64 = 65_536.0;
const NEAR: f64 = 0.7;
/// One ordering key has one message in flight, so this is its rate at 20 ms a call.
const ONE_KEY_RATE: u32 = 40;

/// US dollars for a million requests. The defaults are for us-east-1.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    pub sns: f64,
    pub sqs: f64,
    pub sqs_fifo: f64,
}

impl Default for Prices {
    fn default() -> Self {
        Self { sns: 0.50, sqs: 0.40, sqs_fifo: 0.50 }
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
    pub prices: Prices,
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
        prices: traffic.prices.clone(),
    };
    let mut add = |rate: f64, price: f64, requests: [f64; 2]| {
        (0..2).for_each(|i| cost.monthly_usd[i] += rate * MONTH_SECONDS * requests[i] * price / 1e6)
    };
    let mut near = |about: &str, rate: f64, quota: u32, what: &str, remedy: &str| {
        warnings.extend((rate >= NEAR * f64::from(quota)).then(|| {
            Finding::new(about, format!("{rate:.0} messages a second is near or above {quota}, {what}"), remedy)
        }));
    };
    let (mut topics, mut total) = (BTreeMap::<&str, (f64, f64)>::new(), 0.0);
    for name in queues.iter().filter(|queue| queue.verdict != Fit::Stays).map(|queue| &queue.name) {
        let (queue, real) = (&layout.queues[name], &topology.queues[name]);
        let measured = real.message_stats.publish_details.rate.max(real.message_stats.deliver_get_details.rate);
        let rate = traffic.rates.get(name).copied().or(traffic.default_rate).unwrap_or(measured);
        let average = real.message_bytes.zip(real.depth()).and_then(|(bytes, count)| bytes.checked_div(count));
        let bytes = traffic.message_bytes.or(average).unwrap_or(1024) as f64;
        let (order, [batched, single]) = (layout.order(queue), requests(bytes));
        let through_topic = !queue.bindings.is_empty() && paths.take_only(queue).is_none();
        // A send, a receive and a delete. SNS is assumed to send each message by itself.
        let send = if through_topic || order.is_some() { single } else { batched };
        add(
            rate,
            if order.is_some() { traffic.prices.sqs_fifo } else { traffic.prices.sqs },
            [send + batched + 0.1, single + single + 1.0],
        );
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
            let (published, largest) = topics.entry(exchange).or_default();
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
    topics.values().for_each(|(rate, bytes)| add(*rate, traffic.prices.sns, requests(*bytes)));
    let published = topics.values().fold(0.0, |sum, (rate, _)| sum + rate);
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
