//! Makes the changes to the broker's policies that the gates ask for.

use anyhow::ensure;

use super::migration::Migration;
use crate::{plan::policy_fixes, problem::Problem, topology::NewPolicy};

impl Migration {
    /// What hopgate's own queues need, and these queues if it is to take from them.
    pub async fn policy_fixes(&self, taken: &[&String]) -> anyhow::Result<Vec<NewPolicy>> {
        let (topology, applied) =
            (self.broker.management.current_topology().await?, self.broker.store().load().await?.applied);
        let taken = taken.iter().map(|name| (*name, applied.record(name).original_bindings));
        Ok(policy_fixes(&self.broker.names, &topology, taken))
    }

    /// Sets the policies, and returns those that are needed besides, once the broker reports them in force.
    pub async fn fix_policies(&self, fixes: &[NewPolicy], taken: &[&String]) -> anyhow::Result<Vec<NewPolicy>> {
        self.progress.begin("Setting policies", fixes.len());
        for fix in fixes {
            self.broker.management.set_policy(fix).await?;
            self.progress.step();
        }
        self.progress.begin("Waiting for the broker to apply them", 0);
        let left = self.policy_fixes(taken).await?;
        for fix in fixes {
            let cause = format!("the policy {:?} was set, and the broker has not put it in force", fix.name);
            ensure!(
                !left.iter().any(|other| (&other.name, other.is_operator) == (&fix.name, fix.is_operator)),
                Problem::new(
                    cause,
                    "see the queue's effective policy in the management UI; the broker's operator may overrule it"
                )
            );
        }
        Ok(left)
    }
}
