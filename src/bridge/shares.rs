//! Reads the broker's counters for all of a replica's shares at once, since hundreds of them asking
//! by themselves would swamp the management API.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    sync::Mutex,
    time::{Duration, Instant},
};

use tokio::{sync::mpsc::UnboundedSender, time::sleep};

use super::sync::locked;
use crate::{plan::Names, rabbitmq::Broker, route::Event, topology::Topology};

/// A broker that is slow to answer is asked less often, though never so seldom that a share pauses.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often a share asks for its queue's backlog, and how many shares it takes to double that.
const BACKLOG_EVERY: Duration = Duration::from_millis(200);
const SHARES_PER_STEP: usize = 25;

#[derive(Clone)]
struct Reader {
    events: UnboundedSender<Event>,
    /// The broker's name for the share's channel, once it lists that.
    channel: Option<String>,
}

#[derive(Default)]
pub struct Shares {
    /// By queue.
    readers: Mutex<BTreeMap<String, Reader>>,
    /// The leases that existed at the last reading of the broker.
    leases: Mutex<HashSet<String>>,
}

/// While it lasts, the share gets its counters.
pub struct Subscription<'a>(&'a Shares, &'a str);

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        locked(&self.0.readers).remove(self.1);
    }
}

impl Shares {
    pub fn subscribe<'a>(&'a self, queue: &'a str, events: UnboundedSender<Event>) -> Subscription<'a> {
        locked(&self.readers).insert(queue.into(), Reader { events, channel: None });
        Subscription(self, queue)
    }

    pub fn note_leases(&self, topology: &Topology) {
        *locked(&self.leases) =
            topology.queues.values().filter(|queue| queue.exclusive).map(|queue| queue.name.clone()).collect();
    }

    /// A replica that stands by need not ask the broker again. When a lease goes, a new reading follows.
    pub fn was_leased(&self, names: &Names, queue: &str) -> bool {
        locked(&self.leases).contains(&names.lease(queue).name)
    }

    pub fn backlog_every(&self) -> Duration {
        BACKLOG_EVERY * (1 + locked(&self.readers).len() / SHARES_PER_STEP).min(5) as u32
    }

    /// A share whose counters are stale takes nothing, and the gateway's own reading logs the cause.
    pub async fn run(&self, broker: &Broker) -> Infallible {
        loop {
            let started = Instant::now();
            let _ = self.read(broker).await;
            sleep((started.elapsed() * 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn read(&self, broker: &Broker) -> anyhow::Result<()> {
        let mut readers = locked(&self.readers).clone();
        if readers.values().any(|reader| reader.channel.is_none()) {
            // A share's lease has its consumer on the share's channel, which gives away the channel's name.
            let mut channels = broker.management.consumer_channels().await?;
            for (queue, reader) in readers.iter_mut().filter(|(_, reader)| reader.channel.is_none()) {
                reader.channel = channels.remove(&broker.names.lease(queue).name);
                let mut all = locked(&self.readers);
                let same = all.get_mut(queue).filter(|now| now.events.same_channel(&reader.events));
                same.into_iter().for_each(|same| same.channel.clone_from(&reader.channel));
            }
        }
        let pairs = Vec::from_iter(readers.iter().map(|(queue, reader)| (queue.clone(), reader.channel.clone())));
        for (reader, counts) in readers.values().zip(broker.management.deliveries(&pairs).await?) {
            counts.inspect(|counts| _ = reader.events.send(Event::Counters(*counts)));
        }
        Ok(())
    }
}
