//! What has been sent already. A message is recorded only once AWS has accepted it, and a cache
//! that forgets or fails causes a repeat, never a loss.

use std::{
    hash::{BuildHasherDefault, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use moka::policy::EvictionPolicy;
use redis::{AsyncConnectionConfig, aio::MultiplexedConnection};
use tracing::{info, warn};

use super::pipeline::Job;
use crate::{
    envelope::{Identity, digest},
    mapping::{Dedup, Mapping},
    plan::Member,
};

const STORE_TIMEOUT: Duration = Duration::from_millis(500);
/// After a failure the shared store is left alone for this long, so that it slows nothing down.
const STORE_REST: Duration = Duration::from_secs(5);

pub type Destinations = Arc<[u64]>;

/// It covers the count of rollbacks, so that a message which was returned and is taken again passes.
pub fn destination_id(member: &Member) -> u64 {
    digest((&member.sqs_name, member.rollbacks), &[]) as u64
}

/// This replica's memory.
pub struct Cache(moka::sync::Cache<Identity, Destinations, BuildHasherDefault<AsIs>>);

/// An identity is a hash already.
#[derive(Default)]
struct AsIs(u64);

impl Hasher for AsIs {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = u64::from_le_bytes(*bytes.first_chunk().unwrap_or(&[0; 8]));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl Cache {
    pub fn new(settings: &Dedup) -> Self {
        // The default policy turns new keys away when the cache is full.
        let builder = moka::sync::Cache::builder().eviction_policy(EvictionPolicy::lru());
        Self(
            builder
                .max_capacity(settings.max_entries)
                .time_to_live(settings.window)
                .build_with_hasher(Default::default()),
        )
    }

    pub fn served(&self, identity: Identity) -> Option<Destinations> {
        self.0.contains_key(&identity).then(|| self.0.get(&identity))?
    }

    /// Adds the destinations of the job's entry to those that had the message before.
    pub fn record(&self, job: &Job) {
        let now = &job.destinations;
        let all = || {
            job.served
                .as_ref()
                .map_or_else(|| now.clone(), |earlier| earlier.iter().chain(now.iter()).copied().collect())
        };
        job.identity.inspect(|identity| self.0.insert(*identity, all()));
    }
}

enum Link {
    Up(MultiplexedConnection),
    DownUntil(Instant),
}

/// The memory that replicas share, in Redis or Valkey.
pub struct Shared {
    client: redis::Client,
    link: tokio::sync::Mutex<Link>,
    window: Duration,
    /// Keeps apart virtual hosts that use one store.
    prefix: String,
}

impl Shared {
    pub fn new(mapping: &Mapping) -> anyhow::Result<Option<Self>> {
        let settings = &mapping.gateway.dedup;
        let Some(url) = settings.store.as_ref().filter(|_| settings.enabled) else {
            return Ok(None);
        };
        let client = redis::Client::open(url.0.as_str()).map_err(|_| {
            anyhow!("gateway.dedup.store is not a usable Redis URL\nhelp: write redis://:password@host:6379/0")
        })?;
        let prefix = format!("hopgate:{}:", mapping.rabbitmq.vhost());
        Ok(Some(Self { client, link: Link::DownUntil(Instant::now()).into(), window: settings.window, prefix }))
    }

    async fn query<T: redis::FromRedisValue>(&self, commands: &redis::Pipeline) -> Option<T> {
        let mut link = self.link.lock().await;
        let connected = match &*link {
            Link::Up(connection) => Ok(connection.clone()),
            Link::DownUntil(until) if Instant::now() < *until => return None,
            Link::DownUntil(_) => {
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(Some(STORE_TIMEOUT))
                    .set_response_timeout(Some(STORE_TIMEOUT));
                self.client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .inspect(|_| info!("the shared cache is connected"))
            }
        };
        *link = connected.clone().map_or(Link::DownUntil(Instant::now() + STORE_REST), Link::Up);
        drop(link);
        match async { commands.query_async(&mut connected?).await }.await {
            Ok(reply) => Some(reply),
            Err(error) => {
                warn!("the shared cache failed, so messages may repeat: {error}");
                *self.link.lock().await = Link::DownUntil(Instant::now() + STORE_REST);
                None
            }
        }
    }

    pub fn key(&self, identity: Identity, destinations: &Destinations) -> String {
        format!("{}{}", self.prefix, identity.delivery_id(destinations))
    }

    /// Whether each was sent. A message without a key never was.
    pub async fn served(&self, keys: &[Option<String>]) -> Vec<bool> {
        let mut commands = redis::pipe();
        keys.iter().flatten().for_each(|key| _ = commands.exists(key));
        let found: Option<Vec<bool>> = if commands.is_empty() { None } else { self.query(&commands).await };
        let mut found = found.into_iter().flatten();
        keys.iter().map(|key| key.is_some() && found.next() == Some(true)).collect()
    }

    pub async fn record(&self, keys: impl Iterator<Item = &String>) {
        let mut commands = redis::pipe();
        keys.for_each(|key| _ = commands.pset_ex(key, "", self.window.as_millis().max(1) as u64).ignore());
        if !commands.is_empty() {
            self.query::<()>(&commands).await;
        }
    }
}
