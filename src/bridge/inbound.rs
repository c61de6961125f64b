//! Early producers: from an exchange's `-inbound` queue in SQS into the exchange.

use std::time::Duration;

use tracing::warn;

use super::{
    pump::{Destination, Pump, Pumped},
    replica::{Replica, Running},
    sync::locked,
};
use crate::{
    problem::one_line,
    rabbitmq::Publisher,
    route::{Activity, Health},
};

/// Short enough to be waited out when the gateway stops, since an abandoned poll hides messages.
const POLL: Duration = Duration::from_secs(5);

pub async fn run(replica: &Replica, running: &Running, exchange: &str) {
    let publisher = Publisher::new(&replica.broker.connector, "inbound");
    let queue = running.route.target.name();
    let to = &Destination::Exchange(&publisher, exchange);
    let pump = Pump { aws: &replica.aws, account: &running.account, queue, to, sent_within: Pump::ANY_TIME };
    let report = |problem: Option<String>| {
        let activity = if problem.is_some() { Activity::Failing } else { Activity::Working };
        let said = std::mem::replace(&mut *locked(&running.health), Health::new(activity, problem.clone())).problem;
        problem.filter(|problem| said.as_ref() != Some(problem)).inspect(|problem| warn!("{problem}"));
    };
    let (obstacle, mut failures) = (|| running.conditions.borrow().obstacle.clone(), 0);
    report(None);
    while !running.stop.is_cancelled() {
        let mut has_failed = false;
        let goes_on = |result: anyhow::Result<Pumped>| {
            has_failed |= result.is_err();
            match result {
                Ok(pumped) => {
                    running.counters.forwarded.inc_by(pumped.moved as u64);
                    for why in pumped.left.iter().filter_map(|left| left.why.as_ref()) {
                        running.counters.unsendable.inc();
                        warn!("a message is left for the dead-letter queue: {}", one_line(why));
                    }
                }
                Err(error) => report(Some(one_line(&error))),
            }
            if !has_failed {
                failures = 0;
                report(None);
            }
            !has_failed && !running.stop.is_cancelled() && obstacle().is_none()
        };
        match obstacle() {
            Some(problem) => report(Some(one_line(&problem))),
            None => pump.run(1, POLL, goes_on).await,
        }
        failures += 1;
        let backoff = replica.shared.settings.retry.delay(failures, &mut fastrand::Rng::new());
        running.stop.run_until_cancelled(tokio::time::sleep(Duration::from_millis(500) + backoff)).await;
    }
}
