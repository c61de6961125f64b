//! What every command starts from.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    aws::Aws,
    change::{Progress, execute},
    locked::Locked,
    mapping::Mapping,
    plan::{Account, Applied, Finding, Names, Refused, Snapshot, Step},
    rabbitmq::{Broker, Lock},
};

const LOCK_POLL: Duration = Duration::from_millis(200);
/// The lock outlives a command that has ended by a moment, which is not worth a line.
const QUIET_WAIT: Duration = Duration::from_millis(400);

/// Who gives the command, for the history and for holds.
#[derive(Clone, Default)]
pub struct Author {
    pub name: String,
    /// The command's name.
    pub command: &'static str,
    pub reason: Option<String>,
    /// Whether to advance a queue although its SQS consumer is broken.
    pub forces: bool,
    /// The mapping's file, if the commands that are advised must name it.
    pub mapping_file: Option<String>,
}

impl Author {
    pub fn why(&self) -> String {
        let forced = if self.forces { " --force" } else { "" };
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}"));
        format!("{}{forced}{}", self.command, reason.unwrap_or_default())
    }
}

/// A mapping, with the two systems that it is about.
#[derive(Clone)]
pub struct Migration {
    pub mapping: Arc<Mapping>,
    pub broker: Broker,
    pub aws: Arc<Aws>,
    pub progress: Arc<dyn Progress>,
    pub author: Author,
}

impl Migration {
    pub async fn new(mapping: Mapping, progress: Arc<dyn Progress>) -> anyhow::Result<Self> {
        let (broker, aws) = (Broker::new(&mapping.rabbitmq, Names::default())?, Aws::new(&mapping.aws).await?);
        Ok(Self { mapping: Arc::new(mapping), broker, aws, progress, author: Author::default() })
    }

    /// The account that the credentials are for, unless the mapping pins another.
    pub(super) async fn account(&self) -> anyhow::Result<Account> {
        let account = self.aws.account().await?;
        let Some(pinned) = self.mapping.aws.account.as_ref().filter(|pinned| **pinned != account.id) else {
            return Ok(account);
        };
        let text = format!("the mapping is for account {pinned}, and these credentials are for {}", account.id);
        Err(Refused::error("aws", text, "use credentials for that account, or correct aws.account"))
    }

    /// Waits for the lock, and then finishes any switch that an interrupted command left.
    pub async fn lock(&self, purpose: &str, patience: Duration) -> anyhow::Result<Lock> {
        let (Broker { admin, names, .. }, started, mut said) = (&self.broker, Instant::now(), String::new());
        let lock = loop {
            if let Some(lock) = admin.try_lock(names, purpose).await? {
                break lock;
            }
            let holder = admin.lock_holder(names).await;
            if started.elapsed() >= patience {
                let remedy = "try again when it has finished, or allow more time with --lock-timeout";
                let text = format!("{holder} is changing this virtual host");
                return Err(Refused(vec![Finding::new(self.mapping.rabbitmq.vhost(), text, remedy).passing()]).into());
            }
            if started.elapsed() > QUIET_WAIT && said != holder {
                self.progress.begin(&format!("Waiting for the lock, which {holder} holds"), 0);
                said = holder;
            }
            tokio::time::sleep(LOCK_POLL.mul_f64(0.5 + fastrand::f64())).await;
        };
        let mut state = self.broker.store().load().await?;
        if !state.applied.switches.is_empty() {
            let (account, steps) = (state.applied.account.clone(), [Step::Resume(state.applied.switches.clone())]);
            self.execute(&lock, &account, &mut state, &steps).await?;
        }
        Ok(lock)
    }

    /// Changes records in the applied state that no traffic depends on.
    pub(super) async fn amend(&self, lock: &Lock, change: impl FnOnce(&mut Applied)) -> anyhow::Result<Applied> {
        let mut state = self.broker.store().load().await?;
        let mut next = Box::new(state.applied.clone());
        change(&mut next);
        if state.revision > 0 && *next != state.applied {
            let account = next.account.clone();
            self.execute(lock, &account, &mut state, &[Step::Record { next, differences: Vec::new() }]).await?;
        }
        Ok(state.applied)
    }

    /// Returns what is still draining.
    pub(super) async fn execute(
        &self,
        lock: &Lock,
        account: &Account,
        state: &mut Snapshot,
        steps: &[Step],
    ) -> anyhow::Result<Vec<Finding>> {
        let Self { broker, aws, progress, .. } = self;
        execute(&Locked { broker, aws, account, lock, progress: &**progress }, state, steps).await
    }
}
