//! Takes all switches through their steps together, and records each step.

use std::time::Duration;

use anyhow::{bail, ensure};

use super::systems::{Systems, for_each, perform_all};
use crate::{
    plan::{Applied, Finding, Op, Refused, Snapshot, Switch, SwitchStep, Tap, unreachable_node},
    problem::Problem,
};

/// Between the steps of a switch, so that routing in progress and the other nodes catch up.
pub const PAUSE: Duration = Duration::from_millis(500);
/// How many pauses a replica gets to notice a new state and finish what it holds.
const REPLICA_PAUSES: usize = 120;

fn new_taps<'a>(applied: &'a Applied, switch: &'a Switch) -> impl Iterator<Item = &'a Tap> {
    applied.taps.iter().filter(|tap| switch.after.iter().any(|end| end.queue == tap.name))
}

/// Makes again what an interrupted switch relies on. A tap that never started is declared afresh, if
/// no message can have gone to it.
pub async fn restore(systems: &impl Systems, applied: &Applied) -> anyhow::Result<()> {
    let (names, topology) = (systems.names(), systems.topology().await?);
    for switch in &applied.switches {
        let has_turned = switch.may_have_turned(names, &topology);
        for tap in new_taps(applied, switch) {
            if !has_turned && !systems.answers(&tap.name).await? {
                systems.perform(&Op::DeleteQueue(tap.name.clone())).await?;
            }
            systems.perform(&Op::DeclareQueue(tap.declaration(names))).await?;
        }
        perform_all(systems, &switch.restoring_ops(names, has_turned)).await?;
    }
    Ok(())
}

pub async fn run(systems: &impl Systems, state: &mut Snapshot) -> anyhow::Result<()> {
    let steps = state.applied.switches.iter().map(|switch| switch.remaining().len()).max();
    systems.progress().begin("Switching bindings", steps.unwrap_or(0));
    while !state.applied.switches.is_empty() {
        let applied = &state.applied;
        if applied.switches.iter().any(|switch| switch.done > 0 && !switch.before.is_empty()) {
            systems.sleep(PAUSE).await;
        }
        if let Some(switch) = applied.switches.iter().find(|switch| applied.switches_live_traffic(switch))
            && let Some(node) = systems.nodes().await?.unreachable()
        {
            bail!(Refused(vec![Finding::of(&switch.exchange, unreachable_node(node))]));
        }
        for_each(&applied.switches, |switch| take_step(systems, applied, switch)).await?;
        state.applied.switches.iter_mut().for_each(|switch| switch.done += 1);
        state.applied.switches.retain(|switch| !switch.remaining().is_empty());
        systems.save(state).await?;
        systems.progress().step();
    }
    Ok(())
}

async fn take_step(systems: &impl Systems, applied: &Applied, switch: &Switch) -> anyhow::Result<()> {
    let (names, Some(&step)) = (systems.names(), switch.remaining().first()) else { return Ok(()) };
    for tap in new_taps(applied, switch) {
        if step == SwitchStep::Prepare {
            systems.perform(&Op::DeclareQueue(tap.declaration(names))).await?;
        }
        // Traffic must never depend on a tap that has not just been seen to work.
        if step <= SwitchStep::Turn {
            let remedy = "run the command again; if it still does not answer, delete that queue first";
            ensure!(
                systems.answers(&tap.name).await?,
                Problem::new(format!("the new tap {} does not answer", tap.name), remedy)
            );
        }
    }
    if step == SwitchStep::Turn {
        for end in switch.after.iter().filter(|end| applied.is_ordered(&end.queue)) {
            await_release(systems, &end.queue).await?;
        }
    }
    perform_all(systems, &switch.ops(step, names)).await
}

/// A replica that still read an ordered queue when its traffic came back would overtake the tap.
async fn await_release(systems: &impl Systems, queue: &str) -> anyhow::Result<()> {
    for _ in 0..REPLICA_PAUSES {
        if !systems.is_leased(queue).await? {
            return Ok(());
        }
        systems.sleep(PAUSE).await;
    }
    let remedy = "see that every replica can reach the management API, and run this again";
    bail!(Problem::new(format!("a replica still reads {queue:?}, so its traffic was not turned"), remedy))
}
