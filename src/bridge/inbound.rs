//! Early producers: from an exchange's `-inbound` queue in SQS into the exchange.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tracing::warn;

use super::{Activity, Gateway, Pump, one_line, source::Source};
use crate::{contract::MAX_BATCH_ENTRIES, envelope::returned, rabbitmq::Publisher};

/// Short enough to be waited out when the gateway stops, since an abandoned poll hides messages.
const POLL: Duration = Duration::from_secs(5);
/// One reader always polls, and the others join while it gets full batches.
const READERS: usize = 16;

pub async fn run(gateway: &Gateway, source: &Arc<Source>, exchange: &str) {
    let publisher = Publisher::new(&gateway.broker.connector, "inbound");
    let queue = source.route.target.name();
    // Not mandatory: what no binding matches is dropped, as it is for any producer.
    let pump = Pump {
        aws: &gateway.aws,
        publisher: &publisher,
        queue,
        exchange,
        prepare: returned::shelter_user_id,
        mandatory: false,
    };
    let busy = tokio::sync::Notify::new();
    let read = async |reader: usize| {
        let (mut failures, mut count) = (0, 0);
        while !source.stop.is_cancelled() {
            if reader > 0 && count == 0 && source.stop.run_until_cancelled(busy.notified()).await.is_none() {
                return;
            }
            match pump.once(POLL).await {
                Ok(pumped) => {
                    (failures, count) = (0, pumped.received);
                    source.metrics.forwarded.inc_by(pumped.moved as u64);
                    source.metrics.unsendable.inc_by(pumped.stuck.len() as u64);
                    pumped
                        .stuck
                        .iter()
                        .for_each(|why| warn!("a message is left for the dead-letter queue: {}", one_line(why)));
                    source.set(Activity::Working, None);
                }
                Err(error) => {
                    (failures, count) = (failures + 1, 0);
                    source.set(Activity::Failing, Some(one_line(&error)));
                    let pause =
                        Duration::from_millis(500) + gateway.settings.retry.delay(failures, &mut fastrand::Rng::new());
                    source.stop.run_until_cancelled(tokio::time::sleep(pause)).await;
                }
            }
            if count == MAX_BATCH_ENTRIES {
                busy.notify_one();
            }
        }
    };
    source.set(Activity::Working, None);
    join_all((0..READERS).map(&read)).await;
}
