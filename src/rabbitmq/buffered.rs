//! A prefetch limit counts messages, not bytes. So reading pauses while too many bytes are held.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::Notify;

/// The bytes of the deliveries that this process holds.
pub struct Buffered {
    limit: usize,
    held: AtomicUsize,
    freed: Notify,
}

/// Counts towards the limit until it is dropped.
pub struct Held(Arc<Buffered>, usize);

impl Buffered {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicUsize::new(0), freed: Notify::new() })
    }

    pub fn hold(self: &Arc<Self>, bytes: usize) -> Held {
        self.held.fetch_add(bytes, SeqCst);
        Held(self.clone(), bytes)
    }

    pub fn is_full(&self) -> bool {
        self.held.load(SeqCst) >= self.limit
    }

    pub(super) async fn room(&self) {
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

impl Drop for Held {
    fn drop(&mut self) {
        if self.0.held.fetch_sub(self.1, SeqCst) >= self.0.limit {
            self.0.freed.notify_waiters();
        }
    }
}
