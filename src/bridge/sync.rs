//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A route that panics is started again, so a poisoned lock is no reason to stop.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
