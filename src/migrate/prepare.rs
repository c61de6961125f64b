//! Looks at both systems, makes the plan, and has it executed.

use std::{collections::BTreeSet, time::Instant};

use anyhow::ensure;

use super::migration::Migration;
use crate::{
    bridge::{self, Polled},
    change::{PAUSE, for_each},
    mapping::{Layout, Producers, Queue, Stage},
    plan::{self, Applied, Finding, Moves, Plan, Reach, Refused, Resources, Seen, Snapshot, Sought, Wanted},
    problem::Problem,
    rabbitmq::{Lock, REPORT_LAG},
    topology::{ConsumerInfo, Named, Topology, is_ours},
};

/// How much of the mapping counts.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Everything,
    /// Only what has never been applied, so that a stale mapping undoes nothing.
    Additions,
    /// Additions, and these of the mapping's queues as it has them, but at these stages.
    Move(&'a Moves),
}

/// A plan, with the state that it starts from.
pub struct Prepared {
    pub plan: Plan,
    state: Snapshot,
}

impl Migration {
    /// Returns the new revision, and what is still draining.
    pub async fn apply(&self, Prepared { plan, state }: &Prepared, lock: &Lock) -> anyhow::Result<(u64, Vec<Finding>)> {
        ensure!(plan.refusals.is_empty(), Refused(plan.refusals.clone()));
        let mut current = self.broker.store().load().await?;
        ensure!(
            current.hash == state.hash,
            Problem::new("the applied state changed meanwhile", "run the command again")
        );
        let waiting = self.execute(lock, &plan.next.account, &mut current, &plan.steps).await?;
        Ok((current.revision, waiting))
    }

    pub async fn prepare(&self, scope: Scope<'_>) -> anyhow::Result<Prepared> {
        self.prepare_with(scope, &|_| ()).await
    }

    pub(super) async fn prepare_with(
        &self,
        scope: Scope<'_>,
        adjust: &(dyn Fn(&mut Resources) + Sync),
    ) -> anyhow::Result<Prepared> {
        self.progress.begin("Reading the broker", 0);
        let ((topology, state), account) = tokio::try_join!(self.broker.survey(), self.account())?;
        self.broker.admin.link.connection().await?;
        let applied = &state.applied;
        let in_use =
            !applied.taps.is_empty() || applied.layout.queues.values().any(|queue| queue.stage > Stage::RabbitMq);
        if in_use && applied.account != account {
            let [was, now] =
                [&applied.account, &account].map(|account| format!("account {} in {}", account.id, account.region));
            let remedy = "use those credentials and that region, or first move every queue back to rabbitmq";
            return Err(Refused::error("aws", format!("messages flow to {was}, and this is {now}"), remedy));
        }
        let (layout, held) = self.layout_for(scope, applied)?;
        let advancing =
            layout.queues.iter().filter(|(name, queue)| queue.stage > applied.stage(name).max(Stage::Mirror));
        let advancing: Vec<_> = advancing.map(|(name, _)| name).collect();
        let hands_over = advancing
            .iter()
            .any(|name| layout.queues[*name].stage == Stage::Sqs && topology.queues.contains_key(*name));
        let has_routes = hands_over || advancing.iter().any(|name| applied.stage(name) > Stage::RabbitMq);
        let listen = async { if has_routes { bridge::listen(&self.broker).await } else { Ok(Vec::new()) } };
        let (reports, mut topology) = tokio::try_join!(listen, self.once_current(topology, applied, advancing, scope))?;
        let judgements =
            if self.author.forces { Default::default() } else { Polled::among(&reports).judgements(applied) };
        let members = reports.iter().flat_map(|report| &report.routes).flat_map(|route| &route.members);
        let requested = members.filter(|member| member.has_requests).map(|member| member.queue.clone()).collect();
        if layout.queues.iter().any(|(name, queue)| queue.format.is_raw() && queue.stage > applied.stage(name)) {
            topology.clients = self.broker.management.clients().await?;
        }
        let dead_taps = self.dead_taps(applied, &topology).await?;

        let mut resources = Resources::of(&layout, &[]).owned_by(Some(&topology.vhost));
        adjust(&mut resources);
        let sought = Sought::for_plan(&resources, applied);
        self.progress.begin("Reading AWS", sought.count());
        let found = self.aws.find(&account, &sought, &|| self.progress.step()).await?;
        let (reach, moves) = match scope {
            Scope::Everything => (Reach::Everything, &Moves::new()),
            Scope::Additions => (Reach::Additions, &Moves::new()),
            Scope::Move(moves) => (Reach::SomeQueues, moves),
        };
        let wanted = Wanted {
            layout: &layout,
            resources: &resources,
            mirror_bound: self.mapping.gateway.mirror,
            provision: self.mapping.aws.provision,
            reach,
            moves,
            held: &held,
            by: &self.author.name,
            why: &self.author.why(),
        };
        let seen = Seen {
            names: &self.broker.names,
            state: &state,
            topology: &topology,
            dead_taps: &dead_taps,
            account: &account,
            found: &found,
            gateways: reports.len(),
            judgements: &judgements,
            requested: &requested,
            filter_delay: self.aws.delays(&account).filter.as_secs(),
            now: crate::unix_time(),
        };
        Ok(Prepared { plan: Plan::new(&wanted, &seen), state })
    }

    pub(super) async fn dead_taps(&self, applied: &Applied, topology: &Topology) -> anyhow::Result<BTreeSet<String>> {
        let taps = applied.taps.iter().filter(|tap| topology.queues.contains_key(&tap.name));
        let dead =
            for_each(taps, async |tap| Ok((!self.broker.admin.answers(&tap.name).await?).then(|| tap.name.clone())));
        Ok(dead.await?.into_iter().flatten().collect())
    }

    /// The gates depend on consumers and policies, which the management API reports late. So this waits
    /// until its report on these queues agrees with the broker's own count, and shows the present policies.
    async fn once_current(
        &self,
        mut topology: Topology,
        applied: &Applied,
        mut queues: Vec<&String>,
        scope: Scope<'_>,
    ) -> anyhow::Result<Topology> {
        let deadline = Instant::now() + REPORT_LAG;
        queues.retain(|name| topology.queues.get(*name).is_some_and(|queue| !queue.exclusive));
        if topology.lacks_statistics {
            return self.without_statistics(topology, applied, queues).await;
        }
        let named = if let Scope::Move(moves) = scope { Vec::from_iter(moves.keys()) } else { Vec::new() };
        let judged: BTreeSet<_> = queues.iter().copied().chain(named).cloned().collect();
        loop {
            let counts = for_each(queues.clone(), |name| self.broker.admin.consumers_if_allowed(name)).await?;
            let listed = |name: &String| topology.listed_consumers.get(name).copied().unwrap_or(0);
            let counted = queues.into_iter().zip(counts).filter_map(|(name, count)| Some((name, count?)));
            let differing: Vec<_> = counted.filter(|(name, count)| *count != listed(name)).collect();
            let matters = |name: &String| judged.contains(name) || is_ours(name);
            let lags = topology.queues.values().any(|queue| matters(&queue.name) && topology.settings(queue).may_lag());
            if differing.is_empty() && !lags {
                return Ok(topology);
            }
            if Instant::now() > deadline {
                // A share's own consumers come and go, and too many listed only makes a gate stricter.
                let unlisted = |(name, count): &&(&String, u64)| {
                    *count > listed(name) && !matches!(applied.stage(name), Stage::Share(..100))
                };
                let Some((name, _)) = differing.iter().find(unlisted) else { return Ok(topology) };
                let text = "it has consumers that the management API does not list";
                let refusal = match self.broker.management.sees_all_consumers().await? {
                    true => Finding::new(name, text, "try again; the broker reports them late").passing(),
                    false => Finding::new(
                        name,
                        text,
                        "give hopgate's RabbitMQ user the monitoring tag, which shows other users' consumers",
                    ),
                };
                return Err(Refused(vec![refusal]).into());
            }
            queues = differing.into_iter().map(|(name, _)| name).collect();
            tokio::time::sleep(PAUSE).await;
            topology = self.broker.management.topology().await?;
        }
    }

    /// Where no consumer is listed, those of a queue that hopgate does not read yet can still be counted.
    async fn without_statistics(
        &self,
        mut topology: Topology,
        applied: &Applied,
        mut queues: Vec<&String>,
    ) -> anyhow::Result<Topology> {
        queues.retain(|name| applied.stage(name) <= Stage::Mirror);
        let counts = for_each(queues.clone(), |name| self.broker.admin.counts(name)).await?;
        let unnamed = |name: &String| ConsumerInfo {
            consumer_tag: String::new(),
            exclusive: false,
            queue: Named { name: name.clone() },
        };
        for (name, counts) in queues.into_iter().zip(counts) {
            let consumers = vec![unnamed(name); counts.unwrap_or_default().consumers as usize];
            if !consumers.is_empty() {
                topology.old_consumers.get_or_insert_default().insert(name.clone(), consumers);
            }
        }
        Ok(topology)
    }

    /// The layout to apply, and the held queues that it leaves where they are.
    fn layout_for(&self, scope: Scope, applied: &Applied) -> anyhow::Result<(Layout, Vec<Finding>)> {
        let mapped = &self.mapping.layout;
        let mut layout =
            if matches!(scope, Scope::Everything) { mapped.clone() } else { plan::extended(&applied.layout, mapped) };
        let held = plan::keep_held(&mut layout, applied);
        if let Scope::Move(moves) = scope {
            for (name, asked) in moves {
                let settings =
                    applied.layout.queues.get(name).filter(|_| asked.keeps_settings).unwrap_or(&mapped.queues[name]);
                layout.queues.insert(name.clone(), Queue { stage: asked.stage, ..settings.clone() });
            }
            let goes_back = moves.values().any(|asked| asked.stage < Stage::FULL);
            // Going back must not get past producers that only the mapping, so far, calls native.
            let native =
                mapped.exchanges.iter().filter(|(_, exchange)| exchange.producers == Producers::Native && goes_back);
            layout.exchanges.extend(native.map(|(name, exchange)| (name.clone(), exchange.clone())));
        }
        layout.validate().map_err(|(about, problem)| Refused(vec![Finding::of(&about, problem)]))?;
        Ok((layout, held))
    }
}
