//! The gateway: the I/O around the routes. It follows the applied state, keeps reading the broker,
//! and drives one machine of `route` for each tap and taken queue.

mod calls;
mod channel;
mod driver;
mod gateway;
mod hearing;
mod inbound;
mod metrics;
mod poller;
mod pump;
mod replica;
mod report;
mod reporter;
mod shared_cache;
mod shares;
mod supervisor;
mod survey;
mod sync;
mod upkeep;
mod way_back;

pub use gateway::run;
pub use pump::{Destination, Left, Pump, Pumped};
pub use replica::Replica;
pub use report::{Polled, Report, RouteReport, listen};
pub use upkeep::Logged;
pub use way_back::WayBack;
