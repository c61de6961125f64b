//! A gateway: it reads the model broker, runs the routes that the real code derives, and does the upkeep.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
};

use tokio::sync::{mpsc::unbounded_channel, oneshot};

use super::{clock::Task, command::Holder, route::Driver, world::World};
use crate::{
    mapping::GatewaySettings,
    plan::upkeep,
    route::{Conditions, Event, Machine, Route, Shared, routes},
};

/// So that an oversized message need not be large.
const MAX_BYTES: usize = 2500;

struct Running {
    driver: Driver,
    is_stopping: bool,
    /// Closes when the route has ended.
    ended: Option<oneshot::Receiver<()>>,
    _task: Task,
}

/// Dropping it is a crash.
pub struct Replica {
    pub id: u64,
    routes: Rc<RefCell<Vec<Running>>>,
    follower: Option<Task>,
}

impl Replica {
    pub fn start(world: &Rc<World>, settings: &GatewaySettings) -> Self {
        let (id, routes) = (world.new_id(), Rc::default());
        let follower = Follower {
            world: world.clone(),
            id,
            shared: Shared::new(settings, None, (world.clock.now(), 0)),
            routes: Rc::clone(&routes),
            revision: Rc::default(),
        };
        Self { id, routes, follower: Some(world.clock.spawn(follower.run())) }
    }

    /// As SIGTERM does.
    pub fn stop(&mut self) {
        self.follower = None;
        self.routes.borrow().iter().for_each(|running| _ = running.driver.pipe.send((0, Event::Stop)));
    }

    pub fn has_stopped(&self) -> bool {
        self.routes.borrow().iter().all(|running| running.driver.machine.borrow().is_stopped())
    }

    /// Why it is not ready.
    pub fn problems(&self, world: &World) -> Vec<String> {
        let routes = self.routes.borrow();
        let machines = routes.iter().map(|running| (&running.driver.route.queue, running.driver.machine.borrow()));
        let health = machines
            .filter(|(_, machine)| !machine.is_stopped())
            .map(|(queue, machine)| (queue, machine.health(world.clock.now())));
        health.filter(|(_, health)| !health.is_good()).map(|(queue, health)| format!("{queue}: {health:?}")).collect()
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.routes.take();
    }
}

struct Follower {
    world: Rc<World>,
    id: u64,
    shared: Arc<Shared>,
    routes: Rc<RefCell<Vec<Running>>>,
    revision: Rc<Cell<u64>>,
}

impl Follower {
    async fn run(self) {
        let (world, mut seen, mut needs_upkeep) = (&self.world, None, false);
        loop {
            let version = Some((world.broker().version, world.has_alarm.get()));
            if !world.blind.borrow().contains(&self.id) && std::mem::replace(&mut seen, version) != version {
                let (topology, state) = (world.broker().topology(), world.state.borrow());
                self.adopt(routes(&world.names, &state.applied, &topology));
                self.revision.set(state.revision);
                needs_upkeep = !upkeep(&world.names, &state.applied, &topology, &|_| true).is_empty();
            }
            if let Some(holder) = needs_upkeep.then(|| Holder::try_lock(world)).flatten() {
                needs_upkeep = holder.upkeep().await.is_err();
            }
            world.wait(1500).await;
        }
    }

    fn adopt(&self, mut wanted: BTreeMap<String, (Route, Conditions)>) {
        let mut routes = self.routes.borrow_mut();
        routes.retain(|running| !running.driver.machine.borrow().is_stopped());
        for (route, conditions) in wanted.values_mut() {
            (route.max_bytes, conditions.has_alarm) = (MAX_BYTES, self.world.has_alarm.get());
        }
        for running in routes.iter_mut().filter(|running| !running.is_stopping) {
            let queue = &running.driver.route.queue;
            running.is_stopping = wanted.get(queue).is_none_or(|(route, _)| *route != *running.driver.route);
            let event =
                if running.is_stopping { Event::Stop } else { Event::Conditions(wanted.remove(queue).unwrap().1) };
            let _ = running.driver.pipe.send((0, event));
        }
        for (queue, (route, conditions)) in wanted {
            let earlier = routes
                .iter_mut()
                .rfind(|running| running.driver.route.queue == queue)
                .and_then(|running| running.ended.take());
            let (world, route, (pipe, events), (ends, ended)) =
                (self.world.clone(), Arc::new(route), unbounded_channel(), oneshot::channel());
            let seed = world.rng.borrow_mut().u64(..);
            let machine =
                Machine::new(route.clone(), self.shared.clone(), Arc::default(), conditions, seed, world.clock.now());
            let driver = Driver {
                world,
                replica: self.id,
                revision: self.revision.clone(),
                route,
                machine: Rc::new(machine.into()),
                pipe,
            };
            let run = driver.clone().run(events);
            let _task = self.world.clock.spawn(async move {
                futures_util::future::join_all(earlier).await;
                run.await;
                drop(ends);
            });
            routes.push(Running { driver, is_stopping: false, ended: Some(ended), _task });
        }
    }
}
