//! Subscriptions against SNS's default quotas.

use std::collections::BTreeMap;

use super::{finding::Finding, resources::Resources};
use crate::mapping::{Layout, Stage};

const FILTERS_PER_TOPIC: usize = 200;
const FILTERS_PER_ACCOUNT: usize = 10_000;
/// For a FIFO topic, and for one that takes more than 256 KiB.
const FIXED_PER_TOPIC: usize = 100;

/// The quotas that the layout exceeds, now or once every queue has moved.
pub fn quota_warnings(layout: &Layout) -> Vec<Finding> {
    let mut moved = layout.clone();
    moved.queues.values_mut().for_each(|queue| queue.stage = Stage::FULL);
    let [now, later] = [layout, &moved].map(|layout| Resources::of(layout, &[]));
    let mut counts: BTreeMap<&String, [usize; 2]> = BTreeMap::new();
    for (when, resources) in [&now, &later].into_iter().enumerate() {
        resources.subscriptions.keys().for_each(|(topic, _)| counts.entry(topic).or_default()[when] += 1);
    }
    let over = |about: &str, [now, later]: [usize; 2], quota: usize, remedy: &str| {
        let text = format!(
            "it needs {now} filtered subscriptions now and {later} once every queue has moved, and SNS allows {quota}"
        );
        (now.max(later) > quota).then(|| Finding::new(about, text, remedy))
    };
    let raise = "ask AWS to raise the quota first";
    let is_plain = |topic: &String| !now.topics[topic].fifo && !now.topics[topic].is_large();
    let topics = counts.into_iter().filter_map(|(topic, counts)| match is_plain(topic) {
        true => over(topic, counts, FILTERS_PER_TOPIC, raise),
        false => over(topic, counts, FIXED_PER_TOPIC, "move order_by to the queues, or drop max_message_size"),
    });
    topics
        .chain(over("the account", [now.subscriptions.len(), later.subscriptions.len()], FILTERS_PER_ACCOUNT, raise))
        .collect()
}
