//! Moves many queues in one change. One that is refused is left out, and does not stop the rest.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    migration::Migration,
    prepare::{Prepared, Scope},
};
use crate::{
    mapping::{Layout, Paths},
    plan::{Applied, Finding, Moves, Refused},
    rabbitmq::Lock,
};

pub struct Wave {
    /// Those that have not been refused.
    pub moves: Moves,
    /// Their plan, unless there are none.
    pub prepared: Option<Prepared>,
    /// By queue.
    pub refused: BTreeMap<String, Vec<Finding>>,
}

impl Wave {
    pub fn new(moves: Moves) -> Self {
        Self { moves, prepared: None, refused: BTreeMap::new() }
    }

    pub fn refuse(&mut self, queue: &str, refusal: Finding) {
        self.moves.remove(queue);
        self.refused.entry(queue.into()).or_default().push(refusal);
    }

    /// Each refusal once.
    pub fn refusals(&self) -> Vec<Finding> {
        let mut seen = BTreeSet::new();
        self.refused
            .values()
            .flatten()
            .filter(|refusal| seen.insert((&refusal.about, &refusal.text)))
            .cloned()
            .collect()
    }

    /// Leaves out the queues that the refusals are about. Those about none in particular are about all.
    fn blame(&mut self, refusals: &[Finding], layout: &Layout, applied: &Applied) {
        let paths = Paths::new(layout);
        let is_behind = |refusal: &Finding, name: &String| {
            paths.native(&layout.queues[name]).contains_key(&*refusal.about)
                || layout.queues[name].bindings.iter().any(|binding| binding.exchange == refusal.about)
                || applied.taps.iter().any(|tap| tap.name == refusal.about && tap.serves(name))
        };
        let concerned = |refusal: &Finding| match self.moves.contains_key(&refusal.about) {
            true => vec![refusal.about.clone()],
            false => self.moves.keys().filter(|name| is_behind(refusal, name)).cloned().collect(),
        };
        let mut blamed: Vec<_> = refusals.iter().map(|refusal| (refusal, concerned(refusal))).collect();
        if blamed.iter().all(|(_, queues)| queues.is_empty()) {
            blamed.iter_mut().for_each(|(_, queues)| queues.extend(self.moves.keys().cloned()));
        }
        for (refusal, queues) in blamed {
            queues.iter().for_each(|queue| self.refuse(queue, refusal.clone()));
        }
    }
}

impl Migration {
    async fn blame(&self, wave: &mut Wave, error: anyhow::Error) -> anyhow::Result<()> {
        let Refused(refusals) = error.downcast()?;
        wave.blame(&refusals, &self.mapping.layout, &self.broker.store().load().await?.applied);
        Ok(())
    }

    /// Plans the moves that pass their gates.
    pub async fn prepare_wave(&self, wave: &mut Wave) -> anyhow::Result<()> {
        wave.prepared = None;
        while wave.prepared.is_none() && !wave.moves.is_empty() {
            match self.prepare(Scope::Move(&wave.moves)).await {
                Ok(prepared) if prepared.plan.refusals.is_empty() => wave.prepared = Some(prepared),
                Ok(prepared) => self.blame(wave, Refused(prepared.plan.refusals).into()).await?,
                Err(error) => self.blame(wave, error).await?,
            }
        }
        Ok(())
    }

    /// Executes the plan, and plans again if a step refuses some queues. Returns what is still draining.
    pub async fn apply_wave(&self, wave: &mut Wave, lock: &Lock) -> anyhow::Result<Vec<Finding>> {
        while let Some(prepared) = &wave.prepared {
            match self.apply(prepared, lock).await {
                Ok((_, waiting)) => return Ok(waiting),
                Err(error) => self.blame(wave, error).await?,
            }
            self.prepare_wave(wave).await?;
        }
        Ok(Vec::new())
    }
}
