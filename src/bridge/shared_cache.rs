//! The idempotency keys that replicas share, in Redis or Valkey. While it is down, messages may repeat.

use std::time::{Duration, Instant};

use redis::{AsyncConnectionConfig, aio::MultiplexedConnection};
use tracing::{info, warn};

use crate::{mapping::Mapping, problem::Problem};

const STORE_TIMEOUT: Duration = Duration::from_millis(500);
/// After a failure the shared store is left alone for this long, so that it slows nothing down.
const STORE_REST: Duration = Duration::from_secs(5);

enum Connectivity {
    Up(MultiplexedConnection),
    DownUntil(Instant),
}

pub struct SharedCache {
    client: redis::Client,
    link: tokio::sync::Mutex<Connectivity>,
    window: Duration,
    /// Keeps apart virtual hosts that use one store.
    prefix: String,
}

impl SharedCache {
    pub fn new(mapping: &Mapping) -> anyhow::Result<Option<Self>> {
        let settings = &mapping.gateway.dedup;
        let Some(url) = settings.store.as_ref().filter(|_| settings.enabled && settings.key.is_some()) else {
            return Ok(None);
        };
        let client = redis::Client::open(url.0.as_str()).map_err(|_| {
            Problem::new("gateway.dedup.store is not a usable Redis URL", "write redis://:password@host:6379/0")
        })?;
        let prefix = format!("hopgate:{}:", mapping.rabbitmq.vhost());
        Ok(Some(Self { client, link: Connectivity::DownUntil(Instant::now()).into(), window: settings.window, prefix }))
    }

    async fn query<T: redis::FromRedisValue>(&self, commands: &redis::Pipeline) -> Option<T> {
        let mut link = self.link.lock().await;
        let connected = match &*link {
            Connectivity::Up(connection) => Ok(connection.clone()),
            Connectivity::DownUntil(until) if Instant::now() < *until => return None,
            Connectivity::DownUntil(_) => {
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(Some(STORE_TIMEOUT))
                    .set_response_timeout(Some(STORE_TIMEOUT));
                self.client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .inspect(|_| info!("the shared cache is connected"))
            }
        };
        *link = connected.clone().map_or(Connectivity::DownUntil(Instant::now() + STORE_REST), Connectivity::Up);
        drop(link);
        match async { commands.query_async(&mut connected?).await }.await {
            Ok(reply) => Some(reply),
            Err(error) => {
                warn!("the shared cache failed, so messages may repeat: {error}");
                *self.link.lock().await = Connectivity::DownUntil(Instant::now() + STORE_REST);
                None
            }
        }
    }

    /// Whether each was sent. A message without a key never was.
    pub async fn served(&self, keys: &[Option<String>]) -> Vec<bool> {
        let mut commands = redis::pipe();
        keys.iter().flatten().for_each(|key| _ = commands.exists(format!("{}{key}", self.prefix)));
        let found: Option<Vec<bool>> = if commands.is_empty() { None } else { self.query(&commands).await };
        let mut found = found.into_iter().flatten();
        keys.iter().map(|key| key.is_some() && found.next() == Some(true)).collect()
    }

    pub async fn record(&self, keys: impl Iterator<Item = &String>) {
        let mut commands = redis::pipe();
        keys.for_each(|key| {
            _ = commands.pset_ex(format!("{}{key}", self.prefix), "", self.window.as_millis().max(1) as u64).ignore()
        });
        if !commands.is_empty() {
            self.query::<()>(&commands).await;
        }
    }
}
