//! The real broker and AWS, for whoever holds the lock.

use std::time::Duration;

use anyhow::ensure;

use crate::{
    aws::Aws,
    change::{Progress, Systems},
    mapping::Delays,
    plan::{Account, AwsChange, Names, Op, Snapshot},
    problem::Problem,
    rabbitmq::{Broker, Lock},
    topology::{Nodes, Topology},
};

pub struct Locked<'a> {
    pub broker: &'a Broker,
    pub aws: &'a Aws,
    pub account: &'a Account,
    pub lock: &'a Lock,
    pub progress: &'a dyn Progress,
}

impl Locked<'_> {
    fn still_locked(&self) -> anyhow::Result<()> {
        let remedy = "run the command again; it goes on where it stopped";
        ensure!(self.lock.is_held(), Problem::new("the connection that held the lock was lost", remedy));
        Ok(())
    }
}

impl Systems for Locked<'_> {
    fn names(&self) -> &Names {
        &self.broker.names
    }

    fn progress(&self) -> &dyn Progress {
        self.progress
    }

    fn delays(&self) -> Delays {
        self.aws.delays(self.account)
    }

    fn now(&self) -> u64 {
        crate::unix_time()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    async fn perform(&self, op: &Op) -> anyhow::Result<()> {
        self.still_locked()?;
        self.broker.admin.perform(op).await
    }

    async fn change_aws(&self, changes: &[AwsChange]) -> anyhow::Result<()> {
        self.still_locked()?;
        if !changes.is_empty() {
            self.progress.begin("Changing AWS", changes.len());
        }
        Ok(self.aws.change(self.account, changes, &|| self.progress.step()).await?)
    }

    async fn save(&self, state: &mut Snapshot) -> anyhow::Result<()> {
        self.still_locked()?;
        self.broker.store().save(state).await
    }

    async fn topology(&self) -> anyhow::Result<Topology> {
        self.broker.management.topology().await
    }

    async fn nodes(&self) -> anyhow::Result<Nodes> {
        self.broker.management.nodes().await
    }

    async fn ready(&self, queue: &str) -> anyhow::Result<u64> {
        Ok(self.broker.admin.counts(queue).await?.unwrap_or_default().ready)
    }

    async fn answers(&self, queue: &str) -> anyhow::Result<bool> {
        self.broker.admin.answers(queue).await
    }

    async fn is_drained(&self, queue: &str) -> anyhow::Result<bool> {
        self.broker.is_drained(queue).await
    }

    async fn is_leased(&self, queue: &str) -> anyhow::Result<bool> {
        self.broker.is_leased(queue).await
    }
}
