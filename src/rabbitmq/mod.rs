//! RabbitMQ: AMQP through lapin, and the management API.

mod admin;
mod broker;
mod connect;
mod consume;
mod convert;
mod frames;
mod management;
mod publish;
mod socket;
mod store;

pub use admin::{Admin, Lock};
pub use broker::Broker;
pub use connect::{Connector, Link, is_missing};
pub use consume::{Consumer, Counts, Inlet};
pub use management::{Management, REPORT_LAG};
pub use publish::{PublishError, Publisher};
pub use store::Store;
