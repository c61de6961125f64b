//! What a queue's dead-letter exchange is for, and whether anything keeps what goes there.

use std::collections::HashSet;

use super::{
    objects::{BindingInfo, QueueInfo, is_ours},
    vhost::Topology,
};
use crate::{
    message::Message,
    routing::{Numbers, Router, Rule},
};

/// The routing keys that some of a queue's dead letters have.
#[derive(Clone, Copy)]
enum Keys<'a> {
    Exactly(&'a str),
    /// Those that match this topic pattern.
    Like(&'a str),
    Any,
}

/// Whether the rule matches every message with such a key, whatever its headers are.
fn covers(rule: &Rule, keys: Keys) -> bool {
    let matches = |key: &str| {
        let message = Message { routing_key: key.to_owned().into(), ..Message::default() };
        !Router::new([(rule, 0)], Numbers::Strict).route(&message).is_empty()
    };
    match (rule, keys) {
        // Only a rule that compares no header matches a message that has none.
        (Rule::Fanout | Rule::Headers(_), _) => matches(""),
        (Rule::Topic(pattern), _) if pattern == "#" => true,
        (_, Keys::Exactly(key)) => matches(key),
        (Rule::Topic(pattern), Keys::Like(other)) => pattern == other,
        _ => false,
    }
}

impl Topology {
    /// Whether messages wait here to expire and be dead-lettered, with nobody meant to consume them.
    pub fn looks_like_wait_queue(&self, queue: &QueueInfo) -> bool {
        let (settings, stats) = (self.settings(queue), queue.message_stats);
        // Each message can bring its own `expiration`, which nothing about the queue shows. An export
        // has no counters, so there only a TTL tells.
        let never_consumed = self.old_consumers.is_some() && stats.ack == 0 && stats.deliver_get == stats.get;
        settings.text("dead-letter-exchange").is_some()
            && self.old_consumer_count(&queue.name) == 0
            && (settings.number("message-ttl").is_some() || never_consumed && !settings.dead_letters_failures())
    }

    /// Whether all that the queue dead-letters reaches another queue. Its backlog may have come through
    /// `former` bindings. A queue with bindings is taken to get no message by name.
    pub fn keeps_dead_letters(&self, queue: &QueueInfo, former: &[BindingInfo]) -> bool {
        let settings = self.settings(queue);
        let Some(exchange) = settings.text("dead-letter-exchange") else { return false };
        let bindings = Vec::from_iter(self.bindings_of(&queue.name).iter().chain(former));
        let keys = match (settings.text("dead-letter-routing-key"), &bindings[..]) {
            (Some(key), _) => vec![Keys::Exactly(key)],
            (None, []) => vec![Keys::Exactly(&queue.name)],
            (None, bindings) => bindings.iter().map(|binding| self.keys_through(binding)).collect(),
        };
        keys.into_iter().all(|keys| self.leads_elsewhere(exchange, keys, &queue.name))
    }

    fn keys_through<'a>(&self, binding: &'a BindingInfo) -> Keys<'a> {
        let key = binding.routing_key.as_str();
        match self.rule(binding) {
            Ok(Rule::Topic(_)) if key.contains(['*', '#']) => Keys::Like(key),
            Ok(Rule::Topic(_) | Rule::Direct(_)) => Keys::Exactly(key),
            _ => Keys::Any,
        }
    }

    /// Whether messages with these keys surely get from the exchange to a queue that keeps them.
    fn leads_elsewhere(&self, exchange: &str, keys: Keys, origin: &str) -> bool {
        // RabbitMQ drops a dead letter that comes back to its own queue, and a mirror tap sheds.
        let keeps = |queue: &str| queue != origin && !(is_ours(queue) && queue.contains(".mirror."));
        if exchange.is_empty() {
            return matches!(keys, Keys::Exactly(queue) if self.queues.contains_key(queue) && keeps(queue));
        }
        let (mut seen, mut todo) = (HashSet::new(), vec![exchange]);
        while let Some(at) = todo.pop() {
            if !seen.insert(at) {
                continue;
            }
            let all = self.queue_bindings.values().chain(self.exchange_bindings.values()).flatten();
            let covering: Vec<_> = all
                .filter(|binding| binding.source == at && self.rule(binding).is_ok_and(|rule| covers(&rule, keys)))
                .collect();
            if covering.iter().any(|binding| !binding.to_exchange() && keeps(&binding.destination)) {
                return true;
            }
            todo.extend(covering.iter().filter(|binding| binding.to_exchange()).map(|binding| &*binding.destination));
            todo.extend(self.alternate(at).filter(|_| covering.is_empty()));
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::topology::Definitions;

    #[test]
    fn only_a_binding_that_the_dead_letters_match_keeps_them() {
        for (own_key, fixed_key, kind, bound_key, keeper, kept) in [
            ("a", None, "direct", "a", "dead", true),
            ("a", None, "direct", "b", "dead", false),
            ("a", Some("b"), "direct", "b", "dead", true),
            ("a", Some("b"), "direct", "a", "dead", false),
            ("a.*", None, "direct", "a.*", "dead", false),
            ("a.*", None, "topic", "a.*", "dead", true),
            ("a.#", None, "topic", "a.*", "dead", false),
            ("a.#", None, "topic", "#", "dead", true),
            ("a.#", None, "fanout", "z", "dead", true),
            ("a", None, "fanout", "", "q", false),
            ("a", None, "fanout", "", "hopgate.mirror.dlx.1", false),
        ] {
            let export = json!({
                "exchanges": [{"name": "x", "type": "topic"}, {"name": "dlx", "type": kind}],
                "queues": [{"name": "q", "arguments": {"x-dead-letter-exchange": "dlx", "x-dead-letter-routing-key": fixed_key}}],
                "bindings": [
                    {"source": "x", "destination": "q", "routing_key": own_key},
                    {"source": "dlx", "destination": keeper, "routing_key": bound_key},
                ],
            });
            let topology = serde_json::from_value::<Definitions>(export).unwrap().topology("/");
            assert_eq!(
                topology.keeps_dead_letters(&topology.queues["q"], &[]),
                kept,
                "{own_key} to {kind} {bound_key}"
            );
        }
    }
}
