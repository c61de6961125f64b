//! Looks at both systems, and makes the plan.

use std::time::{Duration, Instant};

use super::{
    Migration, Refused,
    apply::{PAUSE, for_each},
};
use crate::{
    bridge,
    mapping::{Layout, Producers, Stage},
    plan::{self, AwsChange, Found, Plan, Resources, Seen, Sought},
    rabbitmq::{Snapshot, Store},
    topology::Topology,
};

/// How much of the mapping counts.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Everything,
    /// Only what has never been applied, so that a stale mapping undoes nothing.
    Additions,
    /// Additions, and these of the mapping's queues as it has them, but at this stage.
    Move(&'a [String], Stage),
}

/// A plan, with what it was made from.
pub struct Prepared {
    pub plan: Plan,
    pub(super) state: Snapshot,
    pub(super) topology: Topology,
    /// Without what old taps still need.
    pub(super) resources: Resources,
    pub(super) found: Found,
    pub(super) aws_changes: Vec<AwsChange>,
    pub(super) only_creates: bool,
}

impl Prepared {
    /// What AWS needs in the given state.
    pub(super) fn aws_diff(&self, state: &plan::Applied) -> Vec<AwsChange> {
        let mut resources = self.resources.clone();
        resources.allow(&state.taps);
        let mut changes = plan::diff(&resources, &self.found, &state.account, state);
        changes.retain(|change| !self.only_creates || change.describe().action == plan::Action::Create);
        changes
    }
}

impl Migration {
    /// The broker's topology, and the applied state that it holds.
    pub(super) async fn survey(&self) -> anyhow::Result<(Topology, Snapshot)> {
        let topology = self.broker.management.topology().await?;
        // A listing can straddle a write.
        let state = match Store::read(topology.feeders_of(&self.broker.names.state())) {
            Ok(state) => state,
            Err(_) => self.broker.store().load().await?,
        };
        Ok((topology, state))
    }

    pub async fn prepare(&self, scope: Scope<'_>) -> anyhow::Result<Prepared> {
        self.prepare_with(scope, &|_| ()).await
    }

    pub(super) async fn prepare_with(
        &self,
        scope: Scope<'_>,
        adjust: &(dyn Fn(&mut Resources) + Sync),
    ) -> anyhow::Result<Prepared> {
        self.progress.phase("Reading the broker", 0);
        let ((topology, state), account) = tokio::try_join!(self.survey(), async { Ok(self.aws.account().await?) })?;
        let applied = &state.applied;
        let in_use =
            !applied.taps.is_empty() || applied.layout.queues.values().any(|queue| queue.stage > Stage::RabbitMq);
        if in_use && applied.account != account {
            let [was, now] =
                [&applied.account, &account].map(|account| format!("account {} in {}", account.id, account.region));
            return Err(Refused::error(
                "aws",
                format!("messages flow to {was}, and this is {now}"),
                "use those credentials and that region, or first move every queue back to rabbitmq",
            ));
        }
        let layout = self.layout_for(scope, &applied.layout)?;
        let advancing =
            layout.queues.iter().filter(|(name, queue)| queue.stage > applied.stage(name).max(Stage::Mirror));
        let topology =
            self.with_current_consumers(topology, applied, advancing.map(|(name, _)| name).collect()).await?;
        let hands_over = |(name, queue): (&String, &crate::mapping::Queue)| {
            queue.stage == Stage::Sqs && applied.stage(name) != Stage::Sqs && topology.queues.contains_key(name)
        };
        let gateways = if layout.queues.iter().any(hands_over) { bridge::listen(&self.broker).await?.len() } else { 0 };
        let (names, filter_delay) = (&self.broker.names, self.aws.filter_delay().as_secs());
        let seen = Seen {
            names,
            applied,
            topology: &topology,
            gateways,
            unexplained: &state.unexplained,
            filter_delay,
            now: crate::unix_time(),
        };
        let in_force =
            applied.taps.iter().rev().find_map(|tap| tap.bound).filter(|_| !matches!(scope, Scope::Everything));
        let mut plan = Plan::new(&layout, in_force.unwrap_or(self.mapping.gateway.mirror), &seen);
        plan.next.account = account;

        let mut resources = Resources::of(&layout, &[]);
        adjust(&mut resources);
        let sought = Sought::for_plan(&resources, applied);
        self.progress.phase("Reading AWS", sought.count());
        let found = self.aws.find(&plan.next.account, &sought, &|| self.progress.step()).await?;
        let only_creates = matches!(scope, Scope::Additions);
        let mut prepared = Prepared { plan, state, topology, resources, found, aws_changes: Vec::new(), only_creates };
        prepared.aws_changes = prepared.aws_diff(&prepared.plan.next);
        prepared.plan.add_aws(&prepared.aws_changes, self.mapping.aws.provision);
        Ok(prepared)
    }

    /// The management API lists a consumer up to five seconds late, and the gates depend on them. So
    /// this waits until the list agrees with the broker's own count for these queues.
    async fn with_current_consumers(
        &self,
        mut topology: Topology,
        applied: &plan::Applied,
        mut queues: Vec<&String>,
    ) -> anyhow::Result<Topology> {
        let deadline = Instant::now() + Duration::from_secs(8);
        queues.retain(|name| topology.queues.get(*name).is_some_and(|queue| !queue.exclusive));
        loop {
            let counts = for_each(queues.clone(), |name| self.broker.admin.consumers_if_allowed(name)).await?;
            let listed = |name: &String| topology.listed_consumers.get(name).copied().unwrap_or(0);
            let counted = queues.into_iter().zip(counts).filter_map(|(name, count)| Some((name, count?)));
            let differing: Vec<_> = counted.filter(|(name, count)| *count != listed(name)).collect();
            if differing.is_empty() {
                return Ok(topology);
            }
            if Instant::now() > deadline {
                // A share's own consumers come and go, and too many listed only makes a gate stricter.
                let unlisted = |(name, count): &&(&String, u64)| {
                    *count > listed(name) && !matches!(applied.stage(name), Stage::Share(..100))
                };
                let Some((name, _)) = differing.iter().find(unlisted) else { return Ok(topology) };
                return Err(Refused::error(
                    name,
                    "it has consumers that the management API does not list",
                    "try again, and check that the management plugin collects statistics",
                ));
            }
            queues = differing.into_iter().map(|(name, _)| name).collect();
            tokio::time::sleep(PAUSE).await;
            topology = self.broker.management.topology().await?;
        }
    }

    fn layout_for(&self, scope: Scope, applied: &Layout) -> anyhow::Result<Layout> {
        let mapped = &self.mapping.layout;
        let mut layout =
            if matches!(scope, Scope::Everything) { mapped.clone() } else { plan::extended(applied, mapped) };
        if let Scope::Move(queues, stage) = scope {
            for name in queues {
                let queue = &mapped.queues[name];
                layout.queues.insert(name.clone(), crate::mapping::Queue { stage, ..queue.clone() });
            }
            // Going back must not get past producers that only the mapping, so far, calls native.
            let native = mapped
                .exchanges
                .iter()
                .filter(|(_, exchange)| exchange.producers == Producers::Native && stage < Stage::FULL);
            layout.exchanges.extend(native.map(|(name, exchange)| (name.clone(), exchange.clone())));
        }
        layout.validate().map_err(|[about, cause, remedy]| Refused::error(&about, cause, remedy))?;
        Ok(layout)
    }
}
