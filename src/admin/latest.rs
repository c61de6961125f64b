//! The status that all viewers share. It is answered in time, even when the broker is not.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::{Value as Json, json};

use crate::{
    migrate::{Migration, Watch},
    problem::one_line,
};

/// However many boards are open, the broker is asked no more often than this.
const FRESH: Duration = Duration::from_secs(1);
/// How long a viewer waits for a new reading, and how old a reading may then be.
const PATIENCE: Duration = Duration::from_secs(5);
const OLDEST: Duration = Duration::from_secs(10);

pub struct LatestStatus {
    migration: Migration,
    /// Locked by the one reading that is under way.
    watch: Arc<tokio::sync::Mutex<Watch>>,
    latest: Mutex<Option<(Instant, Result<Json, String>)>>,
}

impl LatestStatus {
    pub fn new(migration: Migration) -> Arc<Self> {
        Arc::new(Self { migration, watch: Arc::default(), latest: Mutex::default() })
    }

    fn younger_than(&self, age: Duration) -> Option<Result<Json, String>> {
        let (at, mut status) =
            self.latest.lock().expect("no holder panics").clone().filter(|(at, _)| at.elapsed() < age)?;
        status.iter_mut().for_each(|status| status["age_seconds"] = json!(at.elapsed().as_secs()));
        Some(status)
    }

    pub async fn get(self: &Arc<Self>) -> Result<Json, String> {
        let refresh = async {
            let (mut watch, this) = (self.watch.clone().lock_owned().await, self.clone());
            if self.younger_than(FRESH).is_none() {
                // A task of its own, so that a slow reading is not lost with the viewer's patience.
                let read = async move {
                    let status = this.migration.status(None, Some(&mut watch)).await;
                    let status = status
                        .map(|status| json!(status))
                        .map_err(|error| format!("RabbitMQ cannot be read: {}", one_line(&error)));
                    *this.latest.lock().expect("no holder panics") = Some((Instant::now(), status));
                };
                let _ = tokio::spawn(read).await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, refresh).await;
        self.younger_than(OLDEST).unwrap_or_else(|| Err("RabbitMQ does not answer".into()))
    }
}
