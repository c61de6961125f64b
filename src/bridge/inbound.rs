//! Early producers: from an exchange's `-inbound` queue in SQS into the exchange.

use std::time::Duration;

use futures_util::future::join_all;
use tracing::warn;

use super::{
    pump::{Destination, Pump},
    replica::{Replica, Running},
    sync::locked,
};
use crate::{
    contract::MAX_BATCH_ENTRIES,
    problem::one_line,
    rabbitmq::Publisher,
    route::{Activity, Health},
};

/// Short enough to be waited out when the gateway stops, since an abandoned poll hides messages.
const POLL: Duration = Duration::from_secs(5);
/// One reader always polls, and the others join while it gets full batches.
const READERS: usize = 16;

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
    let busy = tokio::sync::Notify::new();
    let read = async |reader: usize| {
        let (mut failures, mut count) = (0, 0);
        while !running.stop.is_cancelled() {
            if reader > 0 && count == 0 && running.stop.run_until_cancelled(busy.notified()).await.is_none() {
                return;
            }
            let obstacle = running.conditions.borrow().obstacle.clone();
            match if let Some(problem) = obstacle { Err(problem.into()) } else { pump.once(POLL).await } {
                Ok(pumped) => {
                    (failures, count) = (0, pumped.received);
                    running.counters.forwarded.inc_by(pumped.moved as u64);
                    for why in pumped.left.iter().filter_map(|left| left.why.as_ref()) {
                        running.counters.unsendable.inc();
                        warn!("a message is left for the dead-letter queue: {}", one_line(why));
                    }
                    report(None);
                }
                Err(error) => {
                    (failures, count) = (failures + 1, 0);
                    report(Some(one_line(&error)));
                    let pause = Duration::from_millis(500)
                        + replica.shared.settings.retry.delay(failures, &mut fastrand::Rng::new());
                    running.stop.run_until_cancelled(tokio::time::sleep(pause)).await;
                }
            }
            if count == MAX_BATCH_ENTRIES {
                busy.notify_one();
            }
        }
    };
    report(None);
    join_all((0..READERS).map(&read)).await;
}
