//! RabbitMQ: AMQP through lapin, and the management API.

mod admin;
mod buffered;
mod connect;
mod consume;
mod convert;
mod frames;
mod management;
mod publish;
mod socket;
mod store;

use std::sync::Arc;

use crate::{mapping, plan::Names};

pub use admin::{Admin, Counts, Lock};
pub use buffered::{Buffered, Held};
pub use connect::{Connector, Link, is_missing};
pub use consume::{Consumer, Inlet};
pub use frames::Delivery;
pub use management::Management;
pub use publish::{PublishError, Publisher};
pub use store::{Snapshot, Store};

/// One virtual host, and hopgate's place in it. Nothing connects until it is used.
#[derive(Clone)]
pub struct Broker {
    pub names: Names,
    pub connector: Arc<Connector>,
    pub management: Arc<Management>,
    pub admin: Arc<Admin>,
}

impl Broker {
    pub fn new(settings: &mapping::RabbitMq, names: Names) -> anyhow::Result<Self> {
        let connector = Arc::new(Connector::new(settings)?);
        let management = Arc::new(Management::new(settings, connector.tls())?);
        let admin = Arc::new(Admin::new(Link::new(&connector, "control", None), management.clone()));
        Ok(Self { names, connector, management, admin })
    }

    /// Whether the queue has nothing ready, and nobody holds a message of it. An ordered take may
    /// hold some after it has cancelled its consumer, but keeps its lease until it has none.
    pub async fn is_drained(&self, queue: &str) -> anyhow::Result<bool> {
        Ok(!self.is_leased(queue).await? && self.admin.is_drained(queue).await?)
    }

    /// Asked of the management API, since AMQP would answer with an error in the broker's log.
    pub async fn is_leased(&self, queue: &str) -> anyhow::Result<bool> {
        Ok(self.management.queue(&self.names.lease(queue).name).await?.is_some())
    }

    pub fn store(&self) -> Store<'_> {
        Store(self)
    }
}
