//! Starts and stops routes, and starts again one that panics.

use std::{
    collections::BTreeMap,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, info_span};

use super::{
    driver, inbound,
    replica::{Replica, Running},
    sync::locked,
};
use crate::{
    plan::Account,
    route::{Activity, Conditions, Health, Role, Route},
};

const AFTER_PANIC: Duration = Duration::from_secs(5);

/// By the queue that it reads, the latest route and its task.
#[derive(Default)]
pub struct Supervisor(BTreeMap<String, (Arc<Running>, JoinHandle<()>)>);

impl Supervisor {
    /// Runs the wanted routes and no others. `adjust` adds to their conditions.
    pub fn adopt(
        &mut self,
        replica: &Arc<Replica>,
        account: &Account,
        wanted: &BTreeMap<String, (Route, Conditions)>,
        adjust: impl Fn(&str, &Conditions) -> Conditions,
    ) {
        self.0.retain(|_, (_, task)| !task.is_finished());
        for (queue, (running, _)) in &self.0 {
            if wanted.get(queue).is_none_or(|(route, _)| *route != *running.route) {
                running.stop.cancel();
            }
        }
        for (queue, (route, conditions)) in wanted {
            let conditions = &adjust(queue, conditions);
            match self.0.get(queue).filter(|(running, _)| !running.stop.is_cancelled()) {
                Some((running, _)) => {
                    _ = running
                        .conditions
                        .send_if_modified(|known| std::mem::replace(known, conditions.clone()) != *conditions)
                }
                None => self.start(replica, account, route, conditions),
            }
        }
    }

    fn start(&mut self, replica: &Arc<Replica>, account: &Account, route: &Route, conditions: &Conditions) {
        let (counters, histograms) = replica.metrics.of(route);
        let running = Arc::new(Running {
            route: route.clone().into(),
            account: account.clone(),
            conditions: watch::Sender::new(conditions.clone()),
            stop: CancellationToken::new(),
            counters: counters.into(),
            histograms,
            health: Health::new(Activity::Starting, None).into(),
        });
        locked(&replica.routes).push(running.clone());
        // The route that this one replaces finishes first, which keeps the order.
        let earlier = self.0.remove(&route.queue).map(|(_, task)| task);
        let (replica, started) = (replica.clone(), running.clone());
        let work = async move {
            join_all(earlier).await;
            let run = || async {
                match &started.route.role {
                    Role::Inbound(exchange) => inbound::run(&replica, &started, exchange).await,
                    _ => driver::drive(&replica, &started).await,
                }
            };
            outlive_panics(run, &started.health, &started.stop, AFTER_PANIC).await;
            replica.forget(&started);
        };
        self.0.insert(
            route.queue.clone(),
            (running, tokio::spawn(work.instrument(info_span!("route", queue = route.queue)))),
        );
    }

    /// Tells every route to stop, and waits for them.
    pub async fn stop(self) {
        self.0.values().for_each(|(running, _)| running.stop.cancel());
        join_all(self.0.into_values().map(|(_, task)| task)).await;
    }
}

/// A panic drops the route's channel, so the broker has back all that the route held.
async fn outlive_panics<F: Future>(
    run: impl Fn() -> F,
    health: &Mutex<Health>,
    stop: &CancellationToken,
    pause: Duration,
) {
    while AssertUnwindSafe(run()).catch_unwind().await.is_err() {
        let problem = "the route failed with an internal error, and starts again; please report it with the log";
        error!("{problem}");
        *locked(health) = Health::new(Activity::Failing, Some(problem.into()));
        if stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_route_that_panics_is_unhealthy_and_is_started_again() {
        let (health, seen) = (Mutex::new(Health::new(Activity::Working, None)), Mutex::new(Vec::new()));
        let run = || async {
            locked(&seen).push(locked(&health).is_good());
            assert!(locked(&seen).len() > 2, "a fault in the route");
        };
        outlive_panics(run, &health, &CancellationToken::new(), Duration::ZERO).await;
        assert_eq!(*locked(&seen), [true, false, false]);
    }
}
