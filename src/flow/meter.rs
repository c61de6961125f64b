//! A count that all routes share, such as the bytes that they hold, with its limit.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::Notify;

pub struct Meter {
    limit: usize,
    held: AtomicUsize,
    freed: Notify,
}

/// Counts towards the limit until it is dropped.
pub struct Held(Arc<Meter>, usize);

impl Meter {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicUsize::new(0), freed: Notify::new() })
    }

    pub fn hold(self: &Arc<Self>, amount: usize) -> Held {
        self.held.fetch_add(amount, SeqCst);
        Held(self.clone(), amount)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The part of the limit that is in use. Nothing keeps it from passing 1.
    pub fn load(&self) -> f64 {
        self.held.load(SeqCst) as f64 / self.limit as f64
    }

    pub fn is_full(&self) -> bool {
        self.held.load(SeqCst) >= self.limit
    }

    /// Returns once it is not full.
    pub async fn room(&self) {
        loop {
            // Made before the check, so that it misses nothing.
            let freed = self.freed.notified();
            if !self.is_full() {
                return;
            }
            freed.await;
        }
    }
}

impl Held {
    pub fn amount(&self) -> usize {
        self.1
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.0.held.fetch_sub(self.1, SeqCst) >= self.0.limit {
            self.0.freed.notify_waiters();
        }
    }
}
