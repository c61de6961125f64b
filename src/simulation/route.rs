//! Drives one real route machine against the models, as `bridge` does against the real systems.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    aws::{Weather, failure},
    broker::number_in,
    world::World,
};
use crate::{
    plan::check_paths,
    route::{Action, Event, Machine, Opened, Opening, Route},
};

/// Events about a channel come with its number, and others with zero.
pub type Pipe = UnboundedSender<(u64, Event)>;

#[derive(Clone)]
pub struct Driver {
    pub world: Rc<World>,
    pub replica: u64,
    /// The revision that the replica follows.
    pub revision: Rc<Cell<u64>>,
    pub route: Arc<Route>,
    pub machine: Rc<RefCell<Machine>>,
    pub pipe: Pipe,
}

impl Driver {
    pub async fn run(self, mut events: UnboundedReceiver<(u64, Event)>) {
        let (clock, mut actions) = (&self.world.clock, Vec::new());
        let (mut channel, mut orders, mut tasks) = (0, None::<UnboundedSender<Action>>, Vec::new());
        loop {
            let wake = self.machine.borrow_mut().poll(clock.now(), &mut actions);
            for action in actions.drain(..) {
                match action {
                    Action::Open(opening) => {
                        let (ordered, to_obey) = unbounded_channel();
                        (channel, orders) = (self.world.new_id(), Some(ordered));
                        tasks = vec![clock.spawn(self.clone().channel(channel, opening, to_obey))];
                    }
                    Action::Close => {
                        orders = None;
                        tasks.truncate(1);
                    }
                    Action::Consume(_) | Action::Cancel | Action::Ack(_) => _ = orders.as_ref().unwrap().send(action),
                    // A copy that is being parked is abandoned with its channel. A request is not.
                    Action::Park(_) => tasks.push(clock.spawn(self.clone().call(action))),
                    Action::Send(_) | Action::Probe(_) | Action::Check => clock.detach(self.clone().call(action)),
                }
            }
            if self.machine.borrow().is_stopped() {
                return;
            }
            let first =
                tokio::select! { biased; event = events.recv() => event, () = clock.sleep(wake - clock.now()) => None };
            for (from, event) in first.into_iter().chain(std::iter::from_fn(|| events.try_recv().ok())) {
                if from == 0 || from == channel {
                    self.machine.borrow_mut().handle(event, clock.now());
                }
            }
        }
    }

    async fn call(self, action: Action) {
        let world = &self.world;
        world.latency().await;
        let event = match action {
            Action::Send(request) | Action::Probe(request) => {
                let entries: Vec<_> = request.jobs.iter().map(|job| &job.entry).collect();
                let sent = world.aws.borrow_mut().send(&request.target, &entries, &mut world.rng.borrow_mut());
                Event::Sent(request, sent)
            }
            Action::Park(job) => {
                while world.has_alarm.get() {
                    world.wait(1000).await;
                }
                world.parked.borrow_mut().push((number_in(&job.parked.original.body), job.parked.to.clone()));
                Event::Parked(job, Ok(()))
            }
            _ if world.aws.borrow().weather == Weather::Down => Event::Checked(Err(failure("ServiceUnavailable"))),
            _ => {
                let (tap, found) = (self.route.as_tap().unwrap(), &world.aws.borrow().resources);
                Event::Checked(Ok(check_paths(tap, found, &world.state.borrow(), 0, 0)))
            }
        };
        world.latency().await;
        let _ = self.pipe.send((0, event));
    }

    async fn channel(self, id: u64, opening: Opening, mut orders: UnboundedReceiver<Action>) {
        let (world, tell) = (&self.world, |event| _ = self.pipe.send((id, event)));
        let opened = tokio::select! { biased; _ = orders.recv() => Some(Event::Closed), event = self.open(id, &opening) => event };
        if let Some(event) = opened {
            let is_lost = matches!(event, Event::Lost(_));
            tell(event);
            if !is_lost {
                return tell(Event::Closed);
            }
        }
        let _counters = self.route.share().map(|_| world.clock.spawn(self.clone().read_counters(id)));
        while let Some(order) = orders.recv().await {
            world.wait(5).await;
            match order {
                Action::Consume(prefetch) => world.broker().consume(id, prefetch),
                Action::Cancel => world.broker().cancel(id),
                Action::Ack(ack) => world.broker().ack(id, ack),
                _ => unreachable!("only these are orders"),
            }
        }
        world.latency().await;
        let mut broker = world.broker();
        if broker.channels.get(&id).is_none_or(|channel| channel.pipe.is_some()) {
            broker.close(id);
            broker.leases.retain(|_, holder| holder.1 != id);
        }
        tell(Event::Closed);
    }

    /// `None` if the channel is open, and otherwise what to tell the machine.
    async fn open(&self, id: u64, opening: &Opening) -> Option<Event> {
        let (world, queue, refuse) = (&self.world, &self.route.queue, |why| Some(Event::Opened(why)));
        for earlier in &opening.after {
            world.latency().await;
            if !world.broker().is_drained(earlier) {
                return refuse(Opened::OutOfTurn);
            }
        }
        world.clock.sleep(Duration::from_secs(u64::from(!opening.after.is_empty()))).await;
        world.latency().await;
        let mut broker = world.broker();
        let is_stale = self.route.order_by.is_some() && self.revision.get() != world.state.borrow().revision;
        match broker.queues.get(queue) {
            None => return refuse(Opened::Missing),
            Some(real) if real.ready() == 0 && opening.only_if_ready => return refuse(Opened::NotNeeded),
            Some(real) if real.is_dead => return Some(Event::Lost("the queue does not answer".into())),
            Some(_) if self.route.needs_lease() && (is_stale || broker.leases.contains_key(queue)) => {
                return refuse(Opened::NotNeeded);
            }
            Some(_) => {}
        }
        broker.leases.extend(self.route.needs_lease().then(|| (queue.clone(), (self.replica, id))));
        broker.open(id, queue, self.replica, self.pipe.clone());
        broker.tell(id, Event::Opened(Opened::Ready));
        let ready = broker.queues[queue].ready() as u64;
        broker.tell(id, Event::Backlog(ready));
        None
    }

    async fn read_counters(self, id: u64) {
        loop {
            self.world.wait(1000).await;
            let mut broker = self.world.broker();
            if let Some((counts, ready)) = broker.counters(id) {
                broker.tell(id, Event::Counters(counts));
                broker.tell(id, Event::Backlog(ready));
            }
        }
    }
}
