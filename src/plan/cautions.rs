//! What a user should know before a queue's traffic moves, and that no gate refuses.

use super::finding::Finding;
use crate::{
    format::{Format, Recognition},
    mapping::{Paths, Stage},
    topology::Topology,
};

/// Fewer messages than this say nothing about how a queue is fed.
const MIN_MESSAGES: u64 = 10;
pub const REQUESTS: &str = "some of its messages are requests, whose senders wait for a reply in RabbitMQ";

/// The per cent of a queue's messages that no mirror could have seen, at least. The broker counts what was
/// published to each exchange and into each queue, and the rest came by the queue's name.
pub fn unseen_by_mirror(paths: &Paths, topology: &Topology, name: &str) -> u64 {
    let queue = &paths.layout.queues[name];
    let all = topology.queues.get(name).map_or(0, |real| real.message_stats.publish);
    if all < MIN_MESSAGES {
        return 100 * u64::from(queue.format.framework().is_some_and(|framework| framework.sends_by_name));
    }
    let sources = paths.native(queue).into_keys().filter_map(|exchange| topology.exchanges.get(exchange));
    all.saturating_sub(sources.map(|exchange| exchange.message_stats.publish_in).sum()) * 100 / all
}

pub fn blind_mirror(paths: &Paths, topology: &Topology, name: &str) -> Option<Finding> {
    let part = match unseen_by_mirror(paths, topology, name) {
        ..10 => return None,
        100 => "any".into(),
        percent => format!("{percent}% or more"),
    };
    let text =
        format!("its mirror cannot see {part} of its messages, because producers send them to the queue by name");
    Some(Finding::new(name, text, "rehearse with a small share instead"))
}

/// For a queue that goes forwards from `was`.
pub(super) fn cautions(paths: &Paths, topology: &Topology, name: &str, was: Stage) -> Vec<Finding> {
    let (queue, mut cautions) = (&paths.layout.queues[name], Vec::new());
    let recognised = topology.queues.get(name).and_then(|real| topology.framework(real));
    let recognised = recognised.filter(|(_, how)| *how == Recognition::Surely).map(|(framework, _)| framework);
    if let Some(framework) = recognised.filter(|framework| queue.format.is_raw() && framework.codec.is_some()) {
        let text =
            format!("it looks like {}, whose SQS workers need their own format, and this is raw", framework.title);
        cautions.push(Finding::new(
            name,
            text,
            format!("set format: {}, unless its new consumer reads raw", Format::of(framework)),
        ));
    }
    let framework = queue.format.framework().or(recognised).filter(|_| was < Stage::FULL && queue.stage >= Stage::FULL);
    cautions.extend(framework.map(|framework| Finding::new(name, framework.delayed_work, "")));
    cautions.extend(blind_mirror(paths, topology, name).filter(|_| queue.stage == Stage::Mirror));
    cautions
}
