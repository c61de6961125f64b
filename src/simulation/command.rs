//! A command or a gateway's upkeep: the real planner and executor, against the models.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use anyhow::ensure;

use super::{aws::Weather, world::World};
use crate::{
    change::{Progress, Silent, Systems, execute},
    mapping::{Delays, Stage},
    plan::{self, AwsChange, Names, Op, Plan, Resources, Seen, Snapshot, Step, Wanted},
    topology::{Nodes, Topology},
};

/// The lock, which is freed when its holder ends or is killed.
pub struct Holder(Rc<World>);

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.is_locked.set(false);
    }
}

impl Holder {
    pub fn try_lock(world: &Rc<World>) -> Option<Self> {
        (!world.is_locked.replace(true)).then(|| Self(world.clone()))
    }

    fn dead_taps(&self) -> BTreeSet<String> {
        self.0.broker().queues.iter().filter(|(_, queue)| queue.is_dead).map(|(name, _)| name.clone()).collect()
    }

    pub async fn upkeep(self) -> anyhow::Result<()> {
        let (world, dead) = (&self.0, self.dead_taps());
        let (mut state, topology) = (world.state.borrow().clone(), world.broker().topology());
        let steps = plan::upkeep(&world.names, &state.applied, &topology, &|tap| !dead.contains(tap));
        world.note(format_args!(
            "upkeep: {:?}",
            Vec::from_iter(steps.iter().flat_map(Step::describe).map(|change| change.what))
        ));
        execute(&self, &mut state, &steps).await.map(drop)
    }
}

/// Applies `layout` with these stages changed, or else the applied one. Says whether nothing was left to do.
pub async fn apply(
    world: &Rc<World>,
    first: Option<&crate::mapping::Layout>,
    moves: &[(&str, Stage)],
) -> anyhow::Result<bool> {
    let holder = loop {
        match Holder::try_lock(world) {
            Some(holder) => break holder,
            None => world.wait(400).await,
        }
    };
    let mut state = world.state.borrow().clone();
    if !state.applied.switches.is_empty() {
        let steps = [Step::Resume(state.applied.switches.clone())];
        execute(&holder, &mut state, &steps).await?;
    }
    let mut layout = first.unwrap_or(&state.applied.layout).clone();
    moves.iter().for_each(|(queue, stage)| layout.queues.get_mut(*queue).unwrap().stage = *stage);
    let (topology, found) = (world.broker().topology(), world.aws.borrow().resources.clone());
    let (names, account, resources) = (&world.names, &world.account, &Resources::of(&layout, &[]));
    let dead_taps = &holder.dead_taps();
    let seen = Seen {
        names,
        state: &state,
        topology: &topology,
        dead_taps,
        account,
        found: &found,
        gateways: 1,
        requested: &Default::default(),
        judgements: &Default::default(),
        filter_delay: 0,
        now: holder.now(),
    };
    let wanted = Wanted::everything(&layout, resources);
    let plan = Plan::new(&wanted, &seen);
    world
        .note(format_args!("plan for {moves:?}: {:?}", Vec::from_iter(plan.changes.iter().map(|change| &change.what))));
    ensure!(plan.refusals.is_empty(), "refused: {:?}", plan.refusals);
    world.latency().await;
    execute(&holder, &mut state, &plan.steps).await?;
    Ok(plan.changes.is_empty())
}

/// Each call takes time before and after it has its effect, so a command can die on either side.
macro_rules! call {
    ($world:expr, $effect:expr) => {{
        $world.latency().await;
        let result = $effect;
        $world.latency().await;
        Ok(result)
    }};
}

impl Systems for Holder {
    fn names(&self) -> &Names {
        &self.0.names
    }

    fn progress(&self) -> &dyn Progress {
        &Silent
    }

    fn delays(&self) -> Delays {
        Delays::EMULATOR
    }

    fn now(&self) -> u64 {
        self.0.clock.elapsed().as_secs()
    }

    async fn sleep(&self, time: Duration) {
        self.0.clock.sleep(time).await;
    }

    async fn perform(&self, op: &Op) -> anyhow::Result<()> {
        let world = &self.0;
        call!(world, {
            let mut broker = world.broker();
            let new_tap = if let Op::DeclareQueue(queue) = op { Some(&queue.name) } else { None };
            let new_tap = new_tap.filter(|name| name.contains(".live.") && !broker.queues.contains_key(*name));
            broker.perform(op);
            if let Some(name) = new_tap.filter(|_| world.spoils_tap.take()) {
                world.note(format_args!("{name} never starts"));
                broker.queues.get_mut(name).unwrap().is_dead = true;
            }
        })
    }

    async fn change_aws(&self, changes: &[AwsChange]) -> anyhow::Result<()> {
        for change in changes {
            self.0.latency().await;
            ensure!(self.0.aws.borrow().weather != Weather::Down, "AWS is down");
            self.0.aws.borrow_mut().change(change);
        }
        Ok(())
    }

    async fn save(&self, state: &mut Snapshot) -> anyhow::Result<()> {
        let world = &self.0;
        call!(
            world,
            if world.state.borrow().applied != state.applied {
                state.revision += 1;
                world.state.replace(state.clone());
                world.broker().changed();
                let switches = state.applied.switches.iter().map(|switch| (switch.id, switch.remaining().first()));
                world.note(format_args!("revision {}: {:?}", state.revision, Vec::from_iter(switches)));
            }
        )
    }

    async fn topology(&self) -> anyhow::Result<Topology> {
        call!(self.0, (*self.0.broker().topology()).clone())
    }

    async fn nodes(&self) -> anyhow::Result<Nodes> {
        call!(self.0, self.0.broker().topology().nodes.clone())
    }

    async fn ready(&self, queue: &str) -> anyhow::Result<u64> {
        call!(self.0, self.0.broker().queues.get(queue).map_or(0, |queue| queue.ready() as u64))
    }

    async fn answers(&self, queue: &str) -> anyhow::Result<bool> {
        call!(self.0, self.0.broker().queues.get(queue).is_some_and(|queue| !queue.is_dead))
    }

    async fn is_drained(&self, queue: &str) -> anyhow::Result<bool> {
        call!(self.0, self.0.broker().is_drained(queue))
    }

    async fn is_leased(&self, queue: &str) -> anyhow::Result<bool> {
        call!(self.0, self.0.broker().leases.contains_key(queue))
    }
}
