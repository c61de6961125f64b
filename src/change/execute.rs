//! One function for each kind of step.

use std::time::Duration;

use anyhow::bail;

use super::{
    switch::{self, PAUSE},
    systems::{Systems, for_each, perform_all},
};
use crate::plan::{Applied, AwsChange, Ends, Finding, Op, Refused, Repair, Snapshot, Step};

const POLL: Duration = Duration::from_millis(200);
/// How many polls to wait for a queue that is not getting any shorter.
const PATIENCE: usize = 30;

/// Executes the steps in order, and returns what is still draining.
pub async fn execute(systems: &impl Systems, state: &mut Snapshot, steps: &[Step]) -> anyhow::Result<Vec<Finding>> {
    let (mut change, mut waiting) = (Execution { systems, state }, Vec::new());
    for step in steps {
        match step {
            Step::Resume(_) => {
                switch::restore(systems, &change.state.applied).await?;
                switch::run(systems, change.state).await?;
            }
            Step::RequireDrained(queues) => change.require_drained(queues).await?,
            Step::Repair(repairs) => change.repair(repairs).await?,
            Step::Provision { changes, renewed, refiltered } => change.provision(changes, renewed, refiltered).await?,
            Step::AwaitFilters(subscriptions) => change.await_filters(subscriptions).await?,
            Step::Record { next, .. } => change.record(next).await?,
            Step::Switch(_) => switch::run(systems, change.state).await?,
            Step::FinishHandover(queues) => waiting.extend(change.finish_handover(queues).await?),
            Step::DeleteTaps(taps) => waiting.extend(change.delete_taps(taps).await?),
            Step::Tidy(changes) => change.tidy(changes).await?,
        }
    }
    Ok(waiting)
}

struct Execution<'a, S> {
    systems: &'a S,
    state: &'a mut Snapshot,
}

impl<S: Systems> Execution<'_, S> {
    /// Waits for as long as a queue keeps getting shorter. Returns those that drained, and the others.
    async fn await_drained<'q>(&self, queues: &'q [String]) -> anyhow::Result<(Vec<&'q String>, Vec<&'q String>)> {
        let systems = self.systems;
        let drains = async |queue: &String| {
            let (mut shortest, mut polls_left) = (u64::MAX, PATIENCE);
            while polls_left > 0 {
                let ready = systems.ready(queue).await?;
                if ready == 0 && systems.is_drained(queue).await? {
                    return Ok(true);
                }
                polls_left = if ready < shortest { PATIENCE } else { polls_left - 1 };
                shortest = shortest.min(ready);
                systems.sleep(POLL).await;
            }
            anyhow::Ok(false)
        };
        let mut drained = for_each(queues, &drains).await?.into_iter();
        Ok(queues.iter().partition(|_| drained.next() == Some(true)))
    }

    async fn require_drained(&self, queues: &[String]) -> anyhow::Result<()> {
        self.systems.progress().begin("Waiting for the last move to drain", 0);
        let (_, left) = self.await_drained(queues).await?;
        if !left.is_empty() {
            let text = "it still holds ordered messages from the last move, which another would overtake";
            bail!(Refused(
                left.into_iter()
                    .map(|name| Finding::new(name, text, "let a gateway drain it first").passing())
                    .collect()
            ));
        }
        self.systems.sleep(self.systems.delays().delivery).await;
        Ok(())
    }

    /// One that fails does not hold up the others.
    async fn repair(&self, repairs: &[Repair]) -> anyhow::Result<()> {
        let mut first_failure = Ok(());
        for repair in repairs {
            first_failure = first_failure.and(perform_all(self.systems, &repair.ops).await);
        }
        first_failure
    }

    /// The subscriptions are dated before the change, so that a gateway which sees it knows that it is
    /// new, and again after it, since AWS's delay starts then.
    async fn provision(&mut self, changes: &[AwsChange], renewed: &[Ends], refiltered: &[Ends]) -> anyhow::Result<()> {
        let date = |applied: &mut Applied, now| {
            renewed.iter().for_each(|ends| applied.subscribed.set(ends, now));
            refiltered.iter().for_each(|ends| applied.refiltered.set(ends, now));
        };
        // A gateway knows of a repair only by its date, which counts whole seconds.
        if renewed.iter().any(|ends| self.state.applied.subscribed.get(ends) == Some(self.systems.now())) {
            self.systems.sleep(Duration::from_secs(1)).await;
        }
        date(&mut self.state.applied, self.systems.now());
        if self.state.revision > 0 {
            self.systems.save(self.state).await?;
        }
        self.systems.change_aws(changes).await?;
        date(&mut self.state.applied, self.systems.now());
        Ok(())
    }

    async fn await_filters(&mut self, subscriptions: &[Ends]) -> anyhow::Result<()> {
        let systems = self.systems;
        systems.save(self.state).await?;
        let youngest = subscriptions.iter().filter_map(|ends| self.state.applied.subscribed.get(ends)).max();
        let wait = (youngest.unwrap_or(0) + systems.delays().filter.as_secs()).saturating_sub(systems.now());
        systems
            .progress()
            .begin("Waiting up to 15 minutes for AWS to apply the new filters (safe to interrupt)", wait as usize);
        for _ in 0..wait {
            systems.sleep(Duration::from_secs(1)).await;
            systems.progress().step();
        }
        Ok(())
    }

    async fn record(&mut self, next: &Applied) -> anyhow::Result<()> {
        let earlier = std::mem::replace(&mut self.state.applied, next.clone());
        self.state.applied.subscribed.catch_up(&earlier.subscribed);
        self.state.applied.refiltered.catch_up(&earlier.refiltered);
        self.systems.save(self.state).await
    }

    async fn finish_handover(&mut self, queues: &[String]) -> anyhow::Result<Vec<Finding>> {
        self.systems.progress().begin("Waiting for the old queues to drain", 0);
        let (drained, left) = self.await_drained(queues).await?;
        for name in drained {
            self.state.applied.queues.entry(name.clone()).or_default().drained = true;
        }
        self.systems.save(self.state).await?;
        let text = "its old queue has not drained, and its tap waits for that to keep the order";
        Ok(left
            .into_iter()
            .map(|name| Finding::new(name, text, "with a gateway running, run `hopgate apply`"))
            .collect())
    }

    async fn delete_taps(&mut self, taps: &[String]) -> anyhow::Result<Vec<Finding>> {
        let systems = self.systems;
        systems.progress().begin("Waiting for the old taps to drain", 0);
        systems.sleep(PAUSE).await;
        let (drained, left) = self.await_drained(taps).await?;
        for_each(&drained, async |name| systems.perform(&Op::DeleteQueue((*name).clone())).await).await?;
        // Once the state forgets a tap, the route that follows it no longer waits for SNS.
        if self.state.applied.taps.iter().any(|tap| tap.order_by.is_some() && drained.contains(&&tap.name)) {
            systems.sleep(systems.delays().delivery).await;
        }
        self.state.applied.taps.retain(|tap| !drained.contains(&&tap.name));
        systems.save(self.state).await?;
        let remedy = "once a gateway has drained it, `hopgate apply` deletes it";
        Ok(left.into_iter().map(|name| Finding::new(name, "this old tap still holds messages", remedy)).collect())
    }

    /// What a tap that did not drain still needs is left for a later change.
    async fn tidy(&mut self, changes: &[AwsChange]) -> anyhow::Result<()> {
        let (systems, applied) = (self.systems, &mut self.state.applied);
        let old_taps = applied.taps.iter().filter(|tap| tap.retired);
        let in_use: Vec<_> = old_taps.flat_map(|tap| tap.members.iter().map(|member| tap.path_to(member))).collect();
        let is_free = |change: &&AwsChange| match change {
            AwsChange::Unsubscribe { .. } => !in_use.iter().any(|ends| change.touches(ends)),
            _ => in_use.is_empty(),
        };
        let changes: Vec<_> = changes.iter().filter(is_free).cloned().collect();
        if !changes.is_empty() && !systems.delays().settle.is_zero() {
            systems.progress().begin("Giving SNS time to deliver what it has accepted", 0);
            systems.sleep(systems.delays().settle).await;
        }
        systems.change_aws(&changes).await?;
        let removes =
            |change: &AwsChange, ends: &Ends| matches!(change, AwsChange::Unsubscribe { .. }) && change.touches(ends);
        applied.retain_subscriptions(|ends| !changes.iter().any(|change| removes(change, ends)));
        systems.save(self.state).await
    }
}
