//! What executing a change needs from the world.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    mapping::Delays,
    plan::{AwsChange, Names, Op, Snapshot},
    topology::{Nodes, Topology},
};

/// Tells whoever is waiting how far things are.
pub trait Progress: Send + Sync {
    /// A new part of the work, with its count of steps, or zero if that is unknown.
    fn begin(&self, what: &str, steps: usize);
    fn step(&self);
}

pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: usize) {}

    fn step(&self) {}
}

/// The broker and AWS, as seen by whoever holds the lock. Changes fail once the lock is lost.
#[allow(async_fn_in_trait, reason = "no change is executed on another thread")]
pub trait Systems {
    fn names(&self) -> &Names;
    fn progress(&self) -> &dyn Progress;
    fn delays(&self) -> Delays;
    /// Seconds since 1970.
    fn now(&self) -> u64;
    async fn sleep(&self, time: Duration);

    async fn perform(&self, op: &Op) -> anyhow::Result<()>;
    async fn change_aws(&self, changes: &[AwsChange]) -> anyhow::Result<()>;
    /// Stores the snapshot's state as the next revision.
    async fn save(&self, state: &mut Snapshot) -> anyhow::Result<()>;

    async fn topology(&self) -> anyhow::Result<Topology>;
    async fn nodes(&self) -> anyhow::Result<Nodes>;
    /// The messages that wait in the queue.
    async fn ready(&self, queue: &str) -> anyhow::Result<u64>;
    /// Whether the queue exists and works. A quorum queue that never started still accepts bindings.
    async fn answers(&self, queue: &str) -> anyhow::Result<bool>;
    /// Whether the queue is gone, or has nothing ready and nobody holds a message of it.
    async fn is_drained(&self, queue: &str) -> anyhow::Result<bool>;
    /// Whether a replica holds the queue's lease, as it does while it reads an ordered queue.
    async fn is_leased(&self, queue: &str) -> anyhow::Result<bool>;
}

/// Runs the work for each item, a few at a time, and keeps the results in order.
pub async fn for_each<T, R, F>(items: impl IntoIterator<Item = T>, work: impl FnMut(T) -> F) -> anyhow::Result<Vec<R>>
where
    F: Future<Output = anyhow::Result<R>>,
{
    let work: Vec<_> = items.into_iter().map(work).collect();
    stream::iter(work).buffered(16).try_collect().await
}

pub(super) async fn perform_all(systems: &impl Systems, ops: &[Op]) -> anyhow::Result<()> {
    for op in ops {
        systems.perform(op).await?;
    }
    Ok(())
}
