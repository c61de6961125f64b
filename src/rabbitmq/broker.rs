//! One virtual host, and hopgate's place in it.

use std::sync::Arc;

use super::{admin::Admin, connect::Connector, management::Management, store::Store};
use crate::{
    mapping,
    plan::{Names, Refused, Snapshot},
    topology::{Topology, is_ours},
};

/// Nothing connects until it is used.
#[derive(Clone)]
pub struct Broker {
    pub names: Names,
    pub connector: Arc<Connector>,
    pub management: Arc<Management>,
    pub admin: Arc<Admin>,
}

impl Broker {
    pub fn new(settings: &mapping::RabbitMq, names: Names) -> anyhow::Result<Self> {
        if let Some(recorded) = settings.recorded_vhost.as_ref().filter(|recorded| *recorded != settings.vhost()) {
            let text =
                format!("the mapping is for the virtual host {recorded:?}, and the URL names {:?}", settings.vhost());
            return Err(Refused::error(
                "rabbitmq",
                text,
                "correct the path of rabbitmq.url, where / is %2F, or else rabbitmq.vhost",
            ));
        }
        let connector = Arc::new(Connector::new(settings)?);
        let management = Arc::new(Management::new(settings, connector.tls())?);
        let admin = Arc::new(Admin::new(&connector, management.clone()));
        Ok(Self { names, connector, management, admin })
    }

    /// The broker's topology, and the applied state that it holds.
    pub async fn survey(&self) -> anyhow::Result<(Topology, Snapshot)> {
        let topology = self.management.topology().await?;
        // A listing can straddle a write.
        let state = match Store::read(topology.feeders_of(&self.names.state())) {
            Ok(state) => state,
            Err(_) => self.store().load().await?,
        };
        Ok((topology, state))
    }

    /// Whether the queue has nothing ready, and nobody holds a message of it. An ordered take may
    /// hold some after it has cancelled its consumer, but keeps its lease until it has none.
    pub async fn is_drained(&self, queue: &str) -> anyhow::Result<bool> {
        if self.is_leased(queue).await? || !self.admin.is_drained(queue).await? {
            return Ok(false);
        }
        // Delayed messages show only in a total that lags. That must not decide whether a tap is deleted.
        let Some(real) = self.management.queue(queue).await? else { return Ok(true) };
        Ok(!Topology::default().settings(&real).delays_returns() || !is_ours(queue) && real.messages == Some(0))
    }

    /// Asked of the management API, since AMQP would answer with an error in the broker's log.
    pub async fn is_leased(&self, queue: &str) -> anyhow::Result<bool> {
        Ok(self.management.queue(&self.names.lease(queue).name).await?.is_some())
    }

    pub fn store(&self) -> Store<'_> {
        Store { names: &self.names, management: &self.management, admin: &self.admin }
    }
}
