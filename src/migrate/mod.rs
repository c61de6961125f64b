//! The commands that look at both systems, and change them.

mod apply;
mod finish;
mod parked;
mod prepare;
mod rollback;
mod status;
mod verify;

use std::sync::Arc;

use crate::{
    aws::Aws,
    mapping::Mapping,
    plan::{Finding, Names},
    rabbitmq::{Broker, Lock},
};

pub use finish::Leftovers;
pub use parked::{ParkedEntry, Replayed};
pub use prepare::{Prepared, Scope};
pub use rollback::Returned;
pub use status::{QueueStatus, Status};
pub use verify::{Mismatch, Verdict};

/// A check said no, and nothing was changed because of it.
#[derive(Debug, thiserror::Error)]
#[error("refused")]
pub struct Refused(pub Vec<Finding>);

impl Refused {
    pub fn error(about: &str, text: impl Into<String>, remedy: impl Into<String>) -> anyhow::Error {
        Self(vec![Finding::new(about, text, remedy)]).into()
    }
}

/// Tells whoever is waiting how far things are.
pub trait Progress: Send + Sync {
    /// A new phase, with its count of steps, or zero if that is unknown.
    fn phase(&self, what: &str, steps: usize);
    fn step(&self);
}

/// A mapping, with the two systems that it is about.
#[derive(Clone)]
pub struct Migration {
    pub mapping: Arc<Mapping>,
    pub broker: Broker,
    pub aws: Arc<Aws>,
    pub progress: Arc<dyn Progress>,
}

impl Migration {
    pub async fn new(mapping: Mapping, progress: Arc<dyn Progress>) -> anyhow::Result<Self> {
        let (broker, aws) = (Broker::new(&mapping.rabbitmq, Names::default())?, Aws::new(&mapping.aws).await?);
        Ok(Self { mapping: Arc::new(mapping), broker, aws, progress })
    }

    pub async fn lock(&self) -> anyhow::Result<Lock> {
        let lock = self.broker.admin.lock(&self.broker.names).await?;
        lock.ok_or_else(|| {
            Refused::error(
                self.mapping.rabbitmq.vhost(),
                "another hopgate command is changing this virtual host",
                "try again when it has finished",
            )
        })
    }
}
