//! Carries a plan out. Every step can be repeated and traffic is safe after each, so an interrupted
//! run is finished by running it again.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{Migration, Prepared, Refused};
use crate::{
    mapping::{Kind, Side},
    plan::{Applied, AwsChange, Bind, Finding, Tap, rebound},
    rabbitmq::{Lock, Snapshot},
    topology::Topology,
};

/// Between the steps of a switch, so that routing in progress and the other nodes catch up.
pub(super) const PAUSE: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(200);
/// How long to wait for a queue that is not getting any shorter.
const PATIENCE: Duration = Duration::from_secs(6);
/// How long replicas get to notice a new state and drain.
pub(super) const REPLICA_WAIT: Duration = Duration::from_secs(60);

/// Runs the work for each item, a few at a time, and keeps the results in order.
pub(super) async fn for_each<T, R, F>(
    items: impl IntoIterator<Item = T>,
    work: impl FnMut(T) -> F,
) -> anyhow::Result<Vec<R>>
where
    F: Future<Output = anyhow::Result<R>>,
{
    let work: Vec<_> = items.into_iter().map(work).collect();
    stream::iter(work).buffered(16).try_collect().await
}

impl Migration {
    /// Finishes the switches that an interrupted command left.
    pub async fn resume(&self, lock: &Lock) -> anyhow::Result<()> {
        self.switch(&mut self.broker.store().load().await?, lock).await
    }

    /// Returns the new revision, and what is still draining.
    pub async fn apply(&self, prepared: &Prepared, lock: &Lock) -> anyhow::Result<(u64, Vec<Finding>)> {
        let Prepared { plan, topology, .. } = prepared;
        if !plan.refusals.is_empty() {
            return Err(Refused(plan.refusals.clone()).into());
        }
        let (store, mut state) = (self.broker.store(), prepared.state.clone());
        ensure!(
            state.applied.switches.is_empty() && !store.has_changed(&state).await?,
            "the applied state changed meanwhile\nhelp: run the command again"
        );
        self.declare_base().await?;
        // Recorded first, so that a gateway which sees a restored subscription knows that it is new.
        note_subscriptions(prepared, &mut state.applied);
        if !state.applied.taps.is_empty() {
            store.save(&mut state, lock).await?;
        }
        let additions: Vec<_> = prepared
            .aws_changes
            .iter()
            .filter(|change| !matches!(change, AwsChange::Unsubscribe { .. }))
            .cloned()
            .collect();
        self.change_aws(&plan.next, &additions).await?;
        note_subscriptions(prepared, &mut state.applied);
        self.await_filters(&plan.next, &mut state, lock).await?;
        if state.applied.damaged_taps(topology).next().is_some() {
            self.stop_acking_drift(prepared, &mut state, lock).await?;
        }
        self.repair(topology, &state.applied).await?;
        self.stop_acking_drift(prepared, &mut state, lock).await?;

        state.applied = Applied { subscribed: std::mem::take(&mut state.applied.subscribed), ..plan.next.clone() };
        store.save(&mut state, lock).await?;
        self.switch(&mut state, lock).await?;

        let mut waiting = self.start_acking_drift(&mut state, lock).await?;
        waiting.extend(self.delete_drained_taps(&mut state, lock).await?);
        let mut tidying = prepared.aws_diff(&state.applied);
        tidying.retain(|change| !additions.contains(change));
        if self.aws.is_amazon
            && tidying.iter().any(|change| matches!(change, AwsChange::Unsubscribe { .. }))
            && prepared.state.applied.taps.iter().any(|tap| tap.side == Side::Live)
        {
            self.progress.phase("Giving SNS a minute to deliver what it has accepted", 0);
            sleep(Duration::from_secs(60)).await;
        }
        self.change_aws(&state.applied, &tidying).await?;
        state
            .applied
            .keep_subscriptions(|ends| prepared.only_creates || prepared.resources.subscriptions.contains_key(ends));
        store.save(&mut state, lock).await?;
        Ok((state.revision, waiting))
    }

    async fn declare_base(&self) -> anyhow::Result<()> {
        let (admin, names) = (&self.broker.admin, &self.broker.names);
        for name in names.exchanges() {
            admin.declare_exchange(&name, &Kind::Fanout, &name, name == names.state()).await?;
        }
        admin.declare_queue(&names.parking_queue()).await?;
        admin.bind(&names.parked(), &names.parked(), false, &[Bind::default()]).await
    }

    async fn change_aws(&self, state: &Applied, changes: &[AwsChange]) -> anyhow::Result<()> {
        if self.mapping.aws.provision && !changes.is_empty() {
            self.progress.phase("Changing AWS", changes.len());
            self.aws.change(&state.account, changes, &|| self.progress.step()).await?;
        }
        Ok(())
    }

    /// A queue that starts at `sqs` has had no time at 100% for its filter to come into force.
    async fn await_filters(&self, next: &Applied, state: &mut Snapshot, lock: &Lock) -> anyhow::Result<()> {
        let new_taps = next
            .taps
            .iter()
            .filter(|tap| tap.side == Side::Live && !tap.retired && next.switch_of(&tap.name).is_some());
        let members = new_taps.flat_map(|tap| tap.members.iter().map(move |member| (tap, member)));
        let youngest =
            members.filter_map(|(tap, member)| state.applied.subscribed_at(&tap.topic, &member.sqs_name)).max();
        let wait =
            youngest.map_or(0, |since| (since + self.aws.filter_delay().as_secs()).saturating_sub(crate::unix_time()));
        if wait > 0 {
            self.broker.store().save(state, lock).await?;
            self.progress
                .phase("Waiting up to 15 minutes for AWS to apply the new filters (safe to interrupt)", wait as usize);
            for _ in 0..wait {
                sleep(Duration::from_secs(1)).await;
                self.progress.step();
            }
        }
        Ok(())
    }

    pub(super) async fn restore_tap(&self, tap: &Tap) -> anyhow::Result<()> {
        self.broker.admin.declare_queue(&tap.declaration(&self.broker.names)).await?;
        self.broker.admin.bind(&tap.exchange, &tap.name, false, &tap.end().binds).await
    }

    /// Restores damaged taps, and then undoes the bindings that applications declared again.
    async fn repair(&self, topology: &Topology, applied: &Applied) -> anyhow::Result<()> {
        let damaged = applied.damaged_taps(topology).filter(|tap| topology.kind(&tap.exchange).is_some());
        for_each(damaged, |tap| self.restore_tap(tap)).await?;
        for name in applied.layout.queues.keys() {
            let bindings: Vec<_> = rebound(applied, topology, name).into_iter().cloned().collect();
            if !bindings.is_empty() {
                self.broker.admin.unbind(bindings).await?;
                sleep(PAUSE).await;
                self.await_drained(name, false).await?;
                sleep(PAUSE).await;
            }
        }
        Ok(())
    }

    /// Before a live tap stops covering a queue, no replica may ack that queue's messages as drift.
    async fn stop_acking_drift(&self, prepared: &Prepared, state: &mut Snapshot, lock: &Lock) -> anyhow::Result<()> {
        let mut licences = Vec::new();
        for (name, record) in
            state.applied.queues.iter_mut().filter(|(name, _)| !prepared.plan.next.record(name).drained)
        {
            record.drained = false;
            licences.extend(
                Some(self.broker.names.drift_licence(name).name)
                    .filter(|licence| prepared.topology.queues.contains_key(licence)),
            );
        }
        if licences.is_empty() {
            return Ok(());
        }
        self.broker.store().save(state, lock).await?;
        self.progress.phase("Waiting for the replicas to stop acking drift", 0);
        let deadline = Instant::now() + REPLICA_WAIT;
        for licence in &licences {
            while self.broker.admin.counts(licence).await?.is_some_and(|counts| counts.consumers > 0)
                || !self.broker.admin.delete_queue(licence, true).await?
            {
                ensure!(
                    Instant::now() < deadline,
                    "a replica still consumes {licence}, so no binding was changed\nhelp: see that every replica can reach the management API, and run this again"
                );
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    /// Takes all switches through their steps together, and records each step.
    async fn switch(&self, state: &mut Snapshot, lock: &Lock) -> anyhow::Result<()> {
        let (admin, names) = (&self.broker.admin, &self.broker.names);
        let left = state.applied.switches.iter().map(|switch| switch.steps(names).len() - switch.done).max();
        left.inspect(|steps| self.progress.phase("Switching bindings", *steps));
        while !state.applied.switches.is_empty() {
            let applied = &state.applied;
            if applied.switches.iter().any(|switch| switch.done > 0 && !switch.before.is_empty()) {
                sleep(PAUSE).await;
            }
            ensure!(
                lock.is_held(),
                "the connection that held the lock was lost\nhelp: run the command again; it goes on where it stopped"
            );
            let step = async |switch: &crate::plan::Switch| {
                for tap in applied
                    .taps
                    .iter()
                    .filter(|tap| switch.done == 0 && switch.after.iter().any(|end| end.queue == tap.name))
                {
                    admin.declare_queue(&tap.declaration(names)).await?;
                }
                let steps = switch.steps(names);
                for op in &steps[switch.done] {
                    admin.perform(op).await?;
                }
                anyhow::Ok(switch.done + 1 < steps.len())
            };
            let mut unfinished = for_each(&applied.switches, &step).await?.into_iter();
            state.applied.switches.retain(|_| unfinished.next() == Some(true));
            state.applied.switches.iter_mut().for_each(|switch| switch.done += 1);
            self.broker.store().save(state, lock).await?;
            self.progress.step();
        }
        Ok(())
    }

    /// Whether everything that is in the queue now gets delivered; with `settled`, also acked.
    /// It waits for as long as the queue keeps getting shorter.
    async fn await_drained(&self, queue: &str, settled: bool) -> anyhow::Result<bool> {
        let (mut shortest, mut deadline) = (u64::MAX, Instant::now() + PATIENCE);
        while let Some(counts) = self.broker.admin.counts(queue).await? {
            if counts.ready == 0 && (!settled && counts.consumers > 0 || self.broker.is_drained(queue).await?) {
                break;
            }
            if counts.ready < shortest {
                (shortest, deadline) = (counts.ready, Instant::now() + PATIENCE);
            } else if Instant::now() > deadline {
                return Ok(false);
            }
            sleep(POLL).await;
        }
        Ok(true)
    }

    async fn start_acking_drift(&self, state: &mut Snapshot, lock: &Lock) -> anyhow::Result<Vec<Finding>> {
        let (applied, mut waiting) = (&mut state.applied, Vec::new());
        let draining: Vec<_> = applied.draining().cloned().collect();
        if !draining.is_empty() {
            self.progress.phase("Waiting for the old queues to drain", 0);
        }
        let ordered = |name: &String| applied.layout.order(&applied.layout.queues[name]).is_some();
        let drained = for_each(&draining, |name| self.await_drained(name, ordered(name))).await?;
        for (name, drained) in draining.iter().zip(drained) {
            waiting.extend((!drained).then(|| {
                Finding::new(
                    name,
                    "its old queue has not drained, so drift would be repeated",
                    "with a gateway running, run `hopgate apply`",
                )
            }));
            applied.queues.entry(name.clone()).or_default().drained = drained;
        }
        let licensed = applied
            .queues
            .iter()
            .filter(|(_, record)| record.drained)
            .map(|(name, _)| self.broker.names.drift_licence(name));
        for_each(licensed, async |licence| self.broker.admin.declare_queue(&licence).await).await?;
        self.broker.store().save(state, lock).await?;
        for_each(draining.iter().filter(|name| state.applied.record(name).drained), |name| self.await_licensed(name))
            .await?;
        Ok(waiting)
    }

    /// Gives the replicas that take from the queue a moment to start watching for drift.
    async fn await_licensed(&self, queue: &str) -> anyhow::Result<()> {
        let (licence, deadline) = (self.broker.names.drift_licence(queue).name, Instant::now() + PATIENCE / 2);
        let consumers =
            async |queue: &str| anyhow::Ok(self.broker.admin.counts(queue).await?.unwrap_or_default().consumers);
        while consumers(&licence).await? < consumers(queue).await?.max(1) && Instant::now() < deadline {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn delete_drained_taps(&self, state: &mut Snapshot, lock: &Lock) -> anyhow::Result<Vec<Finding>> {
        let retired: Vec<_> = state.applied.taps.iter().filter(|tap| tap.retired).map(|tap| tap.name.clone()).collect();
        if retired.is_empty() {
            return Ok(Vec::new());
        }
        self.progress.phase("Waiting for the old taps to drain", 0);
        sleep(PAUSE).await;
        let delete = async |name: &String| {
            anyhow::Ok(self.await_drained(name, true).await? && self.broker.admin.delete_queue(name, false).await?)
        };
        let deleted = for_each(&retired, &delete).await?;
        let gone: HashSet<_> =
            retired.iter().zip(deleted).filter(|(_, deleted)| *deleted).map(|(name, _)| name).collect();
        // Once the state forgets a tap, the route that follows it no longer waits for SNS.
        if state.applied.taps.iter().any(|tap| tap.order_by.is_some() && gone.contains(&tap.name)) {
            sleep(self.aws.delivery_time()).await;
        }
        state.applied.taps.retain(|tap| !gone.contains(&tap.name));
        self.broker.store().save(state, lock).await?;
        let kept = retired.iter().filter(|name| !gone.contains(name));
        Ok(kept
            .map(|name| {
                Finding::new(
                    name,
                    "this old tap still holds messages",
                    "once a gateway has drained it, `hopgate apply` deletes it",
                )
            })
            .collect())
    }
}

/// Records when each subscription was made, or first seen.
fn note_subscriptions(prepared: &Prepared, applied: &mut Applied) {
    let now = crate::unix_time();
    applied.account = prepared.plan.next.account.clone();
    for ends in prepared.resources.subscriptions.keys() {
        let since = applied.subscribed.entry(ends.0.clone()).or_default().entry(ends.1.clone()).or_insert(now);
        if !prepared.found.subscriptions.contains_key(ends) {
            *since = now;
        }
    }
}
