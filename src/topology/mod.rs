//! One virtual host of a broker, as a definitions export or the management API describes it.

mod dead_letters;
mod export;
mod frameworks;
mod objects;
mod policy;
mod vhost;

pub use export::{Definitions, MAX_EXPORT_BYTES};
pub use objects::{Arguments, BindingInfo, ConsumerInfo, ExchangeInfo, Named, QueueInfo, Stats, is_ours, rule};
pub use policy::{NewPolicy, Policy, Settings};
pub use vhost::{ENABLE_STATISTICS, Nodes, Topology};
