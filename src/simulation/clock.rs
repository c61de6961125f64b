//! Simulated time, and the tasks that run in it on one thread.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, LocalBoxFuture, abortable},
    stream::FuturesUnordered,
};

pub struct Clock {
    start: Instant,
    elapsed: Cell<Duration>,
    /// By time, and then by the order in which they were set.
    timers: RefCell<BTreeMap<(Duration, u64), Waker>>,
    timers_set: Cell<u64>,
    new_tasks: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
}

/// Dropping it ends the task at its present step, as a crash does.
pub struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Clock {
    pub fn new() -> Self {
        let (elapsed, timers, timers_set, new_tasks) = Default::default();
        Self { start: Instant::now(), elapsed, timers, timers_set, new_tasks }
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed.get()
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    pub async fn sleep(&self, time: Duration) {
        let (key, mut is_set) = ((self.elapsed() + time, self.timers_set.replace(self.timers_set.get() + 1)), false);
        poll_fn(|context| match std::mem::replace(&mut is_set, true) {
            true if !self.timers.borrow().contains_key(&key) => Poll::Ready(()),
            _ => {
                self.timers.borrow_mut().insert(key, context.waker().clone());
                Poll::Pending
            }
        })
        .await;
    }

    pub fn detach(&self, work: impl Future<Output = ()> + 'static) {
        self.new_tasks.borrow_mut().push(work.boxed_local());
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + 'static) -> Task {
        let (work, handle) = abortable(work);
        self.detach(work.map(drop));
        Task(handle)
    }

    /// Runs every task until `main` ends. Time moves only when all of them wait.
    pub fn run<T>(&self, main: impl Future<Output = T>) -> T {
        let woken = Arc::new(Woken(true.into()));
        let (waker, mut main, mut tasks) = (Waker::from(woken.clone()), std::pin::pin!(main), FuturesUnordered::new());
        let mut context = Context::from_waker(&waker);
        loop {
            if let Poll::Ready(result) = main.as_mut().poll(&mut context) {
                self.new_tasks.take();
                return result;
            }
            tasks.extend(self.new_tasks.take());
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(&mut context) {}
            if !woken.0.swap(false, Relaxed) && self.new_tasks.borrow().is_empty() {
                let ((time, _), waker) = self.timers.borrow_mut().pop_first().expect("everything waits for ever");
                self.elapsed.set(time);
                waker.wake();
            }
        }
    }
}
