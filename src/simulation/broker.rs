//! A model of RabbitMQ: routing, queues, prefetch, redelivery and delivery limits.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;

use crate::{
    flow::{Ack, Deliveries},
    message::{Delivery, Raw},
    plan::{Bind, Op},
    route::Event,
    topology::{BindingInfo, ConsumerInfo, Definitions, ExchangeInfo, Named, QueueInfo, Topology},
};

pub const DELIVERY_LIMIT: u8 = 12;

#[derive(Clone, Debug)]
pub struct Message {
    /// Messages with the same number are the same in every byte.
    pub number: u32,
    pub exchange: &'static str,
    pub key: &'static str,
    pub has_id: bool,
    /// Too large for AWS.
    pub is_oversized: bool,
    pub deliveries: u8,
}

/// The number that a body starts with.
pub fn number_in(body: &[u8]) -> u32 {
    str::from_utf8(&body[..8]).unwrap().parse().unwrap()
}

impl Message {
    fn raw(&self) -> Raw {
        let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let mut head = [text(self.exchange), text(self.key), vec![0x20, if self.has_id { 0x80 } else { 0 }]].concat();
        let count = [text("x-delivery-count"), vec![b'B', self.deliveries]].concat();
        head.extend((count.len() as u32).to_be_bytes().into_iter().chain(count));
        head.extend(text("id").into_iter().filter(|_| self.has_id));
        // Nothing reads past the number, and the routes are given a small limit on size.
        let body = format!("{:08}{:1$}", self.number, if self.is_oversized { 3000 } else { 0 });
        Raw { head: head.into(), body: Bytes::from(body) }
    }
}

#[derive(Default)]
pub struct Queue {
    pub info: QueueInfo,
    /// What was returned goes out first, behind what was returned earlier.
    returned: VecDeque<Message>,
    fresh: VecDeque<Message>,
    pub has_old_consumer: bool,
    /// It never started, and still accepts bindings.
    pub is_dead: bool,
    pub deliveries: u64,
}

impl Queue {
    pub fn ready(&self) -> usize {
        self.returned.len() + self.fresh.len()
    }

    fn pop(&mut self) -> Option<Message> {
        self.returned.pop_front().or_else(|| self.fresh.pop_front()).inspect(|_| self.deliveries += 1)
    }
}

pub struct Channel {
    pub queue: String,
    pub replica: u64,
    /// Events, each with the channel's number. `None` once the connection has stalled.
    pub pipe: Option<UnboundedSender<(u64, Event)>>,
    /// The prefetch of its present consumer.
    prefetch: Option<u16>,
    consumers: u32,
    /// Its place among all consumers by arrival, which decides who is the single active one.
    attached_at: u64,
    /// By tag: the message, its consumer, and when it was delivered.
    unacked: BTreeMap<u64, (Message, u32, Duration)>,
    last_tag: u64,
}

#[derive(Default)]
pub struct Broker {
    pub now: Duration,
    exchanges: BTreeMap<String, ExchangeInfo>,
    pub queues: BTreeMap<String, Queue>,
    bindings: Vec<BindingInfo>,
    pub channels: BTreeMap<u64, Channel>,
    /// By queue, the replica and the channel that hold its lease.
    pub leases: BTreeMap<String, (u64, u64)>,
    /// By queue, what its old consumer handled, and what exceeded its delivery limit.
    pub handled: BTreeMap<String, Vec<u32>>,
    pub dead_letters: Vec<u32>,
    consumers: u64,
    topology: Option<Rc<Topology>>,
    /// Counts the changes to the topology.
    pub version: u64,
    pub is_node_down: bool,
}

impl Broker {
    pub fn changed(&mut self) {
        (self.topology, self.version) = (None, self.version + 1);
    }

    pub fn topology(&mut self) -> Rc<Topology> {
        let old = self.queues.iter().filter(|(_, queue)| queue.has_old_consumer);
        let consumer = |name: &String| ConsumerInfo {
            consumer_tag: "old".into(),
            exclusive: false,
            queue: Named { name: name.clone() },
        };
        let build = || {
            let definitions = Definitions {
                exchanges: Some(self.exchanges.values().cloned().collect()),
                queues: Some(self.queues.values().map(|queue| queue.info.clone()).collect()),
                bindings: Some(self.bindings.clone()),
                consumers: Some(old.map(|(name, _)| consumer(name)).collect()),
                ..Definitions::default()
            };
            let mut topology = definitions.topology("/");
            let other = if self.is_node_down { "nodedown" } else { "running" };
            topology.nodes.0 = [("one".into(), "running".into()), ("two".into(), other.into())].into();
            Rc::new(topology)
        };
        let topology = self.topology.clone().unwrap_or_else(build);
        self.topology.insert(topology).clone()
    }

    fn bind(&mut self, source: &str, destination: &str, kind: &str, binds: &[Bind]) {
        let exists = self.exchanges.contains_key(destination) || self.queues.contains_key(destination);
        for Bind { key, arguments } in binds.iter().filter(|_| exists && self.exchanges.contains_key(source)).cloned() {
            let (source, destination, destination_type) = (source.into(), destination.into(), kind.into());
            let binding = BindingInfo {
                source,
                destination,
                destination_type,
                routing_key: key,
                arguments,
                vhost: None,
                properties_key: String::new(),
            };
            if !self.bindings.contains(&binding) {
                self.bindings.push(binding);
            }
        }
    }

    /// Deleting a queue that holds messages is a loss, which the check at the end finds.
    pub fn perform(&mut self, op: &Op) {
        self.changed();
        match op {
            Op::DeclareExchange(info) => _ = self.exchanges.entry(info.name.clone()).or_insert(info.clone()),
            Op::DeclareQueue(info) => {
                _ = self.queues.entry(info.name.clone()).or_insert(Queue { info: info.clone(), ..Queue::default() })
            }
            Op::DeleteExchange(name) => {
                self.exchanges.remove(name);
                self.bindings.retain(|binding| binding.source != *name && binding.destination != *name);
            }
            Op::DeleteQueue(name) => {
                self.queues.remove(name);
                self.bindings.retain(|binding| binding.destination != *name);
                let readers: Vec<_> =
                    self.channels.iter().filter(|(_, channel)| channel.queue == *name).map(|(id, _)| *id).collect();
                readers.into_iter().for_each(|id| self.fail(id));
            }
            Op::BindQueue { source, end } => self.bind(source, &end.queue, "queue", &end.binds),
            Op::BindExchange { source, destination, binds } => self.bind(source, destination, "exchange", binds),
            Op::UnbindQueue { source, end, .. } => self.bindings.retain(|binding| {
                (&binding.source, &binding.destination) != (source, &end.queue)
                    || end.binds.iter().all(|bind| bind.key != binding.routing_key)
            }),
            Op::UnbindExchange { source, destination } => {
                self.bindings.retain(|binding| (&binding.source, &binding.destination) != (source, destination))
            }
        }
    }

    /// Routes the message, and returns the queues that it reached. Keys are literal, or `#`.
    pub fn publish(&mut self, message: &Message) -> BTreeSet<String> {
        let (mut seen, mut reached, mut todo) = (BTreeSet::new(), BTreeSet::new(), vec![message.exchange]);
        while let Some(at) = todo.pop() {
            let Some(exchange) = self.exchanges.get(at).filter(|_| seen.insert(at)) else { continue };
            let matches = |key: &str| exchange.kind == "fanout" || key == "#" || key == message.key;
            let matching: Vec<_> =
                self.bindings.iter().filter(|binding| binding.source == at && matches(&binding.routing_key)).collect();
            todo.extend(
                exchange
                    .arguments
                    .get("alternate-exchange")
                    .filter(|_| matching.is_empty())
                    .and_then(|name| name.as_str()),
            );
            for binding in matching {
                if binding.to_exchange() {
                    todo.push(&binding.destination)
                } else {
                    _ = reached.insert(binding.destination.clone())
                }
            }
        }
        for name in &reached {
            if let Some(queue) = self.queues.get_mut(name).filter(|queue| !queue.is_dead) {
                queue.fresh.push_back(message.clone());
            }
            self.dispatch(name);
        }
        reached
    }

    /// hopgate's consumers come first, as their priority asks.
    pub fn dispatch(&mut self, name: &str) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        let most = if queue.info.arguments.contains_key("x-single-active-consumer") { 1 } else { usize::MAX };
        let mut readers: Vec<_> = self
            .channels
            .iter_mut()
            .filter(|(_, channel)| channel.queue == name && channel.prefetch.is_some())
            .collect();
        readers.sort_by_key(|(_, channel)| channel.attached_at);
        if most > 1 {
            // In turn, as far as one call can tell.
            let first = queue.deliveries as usize % readers.len().max(1);
            readers.rotate_left(first);
        }
        for (id, channel) in readers.into_iter().take(most) {
            let held = channel.unacked.values().filter(|(_, consumer, _)| *consumer == channel.consumers).count();
            for message in std::iter::from_fn(|| queue.pop()).take(usize::from(channel.prefetch.unwrap()) - held) {
                channel.last_tag += 1;
                let (tag, consumer) = (channel.last_tag, channel.consumers);
                let delivery = Delivery { tag, consumer, redelivered: message.deliveries > 0, raw: message.raw() };
                if let Some(pipe) = &channel.pipe {
                    let _ = pipe.send((*id, Event::Delivered(delivery)));
                }
                channel.unacked.insert(tag, (message, consumer, self.now));
            }
        }
        while let Some(message) = queue.has_old_consumer.then(|| queue.pop()).flatten() {
            self.handled.entry(name.into()).or_default().push(message.number);
        }
    }

    pub fn open(&mut self, id: u64, queue: &str, replica: u64, pipe: UnboundedSender<(u64, Event)>) {
        let channel = Channel {
            queue: queue.into(),
            replica,
            pipe: Some(pipe),
            prefetch: None,
            consumers: 0,
            attached_at: 0,
            unacked: BTreeMap::new(),
            last_tag: 0,
        };
        self.channels.insert(id, channel);
    }

    /// Changes a channel whose connection works, and then sends what that allows.
    fn on_channel(&mut self, id: u64, change: impl FnOnce(&mut Channel)) {
        if let Some(channel) = self.channels.get_mut(&id).filter(|channel| channel.pipe.is_some()) {
            change(channel);
            let queue = channel.queue.clone();
            self.dispatch(&queue);
        }
    }

    pub fn tell(&mut self, id: u64, event: Event) {
        if let Some(pipe) = self.channels.get(&id).and_then(|channel| channel.pipe.as_ref()) {
            let _ = pipe.send((id, event));
        }
    }

    pub fn consume(&mut self, id: u64, prefetch: u16) {
        self.consumers += 1;
        let place = self.consumers;
        self.tell(id, Event::Consuming);
        self.on_channel(id, |channel| {
            assert!(channel.prefetch.replace(prefetch).is_none(), "two consumers on one channel");
            (channel.consumers, channel.attached_at) = (channel.consumers + 1, place);
        });
    }

    pub fn cancel(&mut self, id: u64) {
        self.on_channel(id, |channel| assert!(channel.prefetch.take().is_some(), "no consumer to cancel"));
        self.tell(id, Event::Cancelled);
    }

    pub fn ack(&mut self, id: u64, ack: Ack) {
        self.on_channel(id, |channel| {
            assert!(channel.unacked.remove(&ack.tag).is_some(), "an ack of an unknown tag closes the channel");
            channel.unacked.retain(|tag, _| !ack.multiple || *tag > ack.tag);
        });
    }

    /// Returns what the channel holds to its queue.
    pub fn close(&mut self, id: u64) {
        let Some(channel) = self.channels.remove(&id) else { return };
        let Some(queue) = self.queues.get_mut(&channel.queue) else { return };
        let is_limited = queue.info.arguments.get("x-delivery-limit").is_some_and(|limit| *limit == DELIVERY_LIMIT);
        for (message, ..) in channel.unacked.into_values() {
            match message.deliveries.saturating_add(1) {
                deliveries if is_limited && deliveries > DELIVERY_LIMIT => self.dead_letters.push(message.number),
                deliveries => queue.returned.push_back(Message { deliveries, ..message }),
            }
        }
        self.dispatch(&channel.queue);
    }

    /// The broker closes the channel, and says so.
    pub fn fail(&mut self, id: u64) {
        self.tell(id, Event::Lost("the broker closed the channel".into()));
        self.close(id);
    }

    /// As `consumer_timeout` does.
    pub fn close_slow_channels(&mut self, timeout: Duration) {
        let is_slow = |channel: &Channel| channel.unacked.values().any(|(.., since)| self.now > *since + timeout);
        let slow: Vec<_> = self.channels.iter().filter(|(_, channel)| is_slow(channel)).map(|(id, _)| *id).collect();
        slow.iter().for_each(|id| self.fail(*id));
    }

    pub fn counters(&self, id: u64) -> Option<(Deliveries, u64)> {
        let channel = self.channels.get(&id)?;
        let queue = self.queues.get(&channel.queue)?;
        Some((Deliveries { all: queue.deliveries, ours: channel.last_tag, rate: 0.0 }, queue.ready() as u64))
    }

    /// As the real test sees it: what a cancelled consumer holds shows only by its lease.
    pub fn is_drained(&self, name: &str) -> bool {
        let has_consumer = self.channels.values().any(|channel| channel.queue == name && channel.prefetch.is_some());
        let is_idle = |queue: &Queue| queue.ready() == 0 && !queue.is_dead && !queue.has_old_consumer && !has_consumer;
        !self.leases.contains_key(name) && self.queues.get(name).is_none_or(is_idle)
    }

    /// The queues that hold a message, ready or unacked.
    pub fn busy_queues(&self) -> Vec<&String> {
        let unacked =
            self.channels.values().filter(|channel| !channel.unacked.is_empty()).map(|channel| &channel.queue);
        self.queues.iter().filter(|(_, queue)| queue.ready() > 0).map(|(name, _)| name).chain(unacked).collect()
    }
}
