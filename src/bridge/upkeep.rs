//! The gateway stands in for the old consumers: it restores what they would declare, and removes a
//! binding that one of them declares again after a handover.

use std::collections::BTreeSet;

use tracing::info;

use super::replica::Replica;
use crate::{
    change::{Progress, execute},
    locked::Locked,
    plan::{Step, upkeep},
    problem::{Problem, one_line},
};

/// Progress, as lines of the log.
pub struct Logged;

impl Progress for Logged {
    fn begin(&self, what: &str, _: usize) {
        info!("{what}");
    }

    fn step(&self) {}
}

/// Under the commands' lock, and on a fresh reading. False if it did nothing, as when a command has the lock.
pub async fn run(replica: &Replica) -> anyhow::Result<bool> {
    let Replica { broker, aws, .. } = replica;
    let Some(lock) = broker.admin.try_lock(&broker.names, "a gateway's upkeep").await? else { return Ok(false) };
    let work = async {
        let ((topology, mut state), mut working) = (broker.survey().await?, BTreeSet::new());
        let applied = state.applied.clone();
        let has_old_bindings = |queue: &String| !topology.bindings_of(queue).is_empty();
        for tap in
            applied.taps_in_service().filter(|tap| tap.members.iter().any(|member| has_old_bindings(&member.queue)))
        {
            // A tap that was deleted is declared again before the old queue loses its binding.
            if !topology.queues.contains_key(&tap.name) || broker.admin.answers(&tap.name).await? {
                working.insert(tap.name.as_str());
            }
        }
        let mut steps = upkeep(&broker.names, &applied, &topology, &|tap| working.contains(tap));
        steps.retain(|_| state.revision > 0);
        let changes: Vec<_> = steps.iter().flat_map(Step::describe).collect();
        let systems = Locked { broker, aws, account: &applied.account, lock: &lock, progress: &Logged };
        execute(&systems, &mut state, &steps).await.map_err(|error| {
            let what: Vec<_> = changes.iter().take(3).map(|change| change.what.as_str()).collect();
            Problem::new(
                format!("cannot see to the {}: {}", what.join(", and the "), one_line(&error)),
                "give the gateway's user read on the mapped exchanges, write on the mapped queues, and configure on those that the broker forgets; or run `hopgate apply`",
            )
        })?;
        changes.iter().for_each(|change| info!(action = ?change.action, "upkeep: {}", change.what));
        anyhow::Ok(!steps.is_empty())
    };
    let result = work.await;
    lock.release().await;
    result
}
