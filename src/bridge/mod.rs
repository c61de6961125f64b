//! The gateway: the I/O around the routes. It follows the applied state, keeps reading the broker,
//! and drives one machine of `route` for each tap and taken queue.

mod calls;
mod channel;
mod driver;
mod gateway;
mod inbound;
mod metrics;
mod pump;
mod replica;
mod report;
mod shared_cache;
mod supervisor;
mod survey;
mod upkeep;

pub use gateway::run;
pub use pump::Pump;
pub use replica::Replica;
pub use report::{Report, RouteReport, listen};
pub use upkeep::Logged;
