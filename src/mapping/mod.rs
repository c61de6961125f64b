//! The mapping file: what the user wants.

mod arrival;
mod de;
mod edit;
mod fault;
mod file;
mod layout;
mod names;
mod paths;
mod read;
mod schema;
mod selection;
mod settings;
mod size;
mod tags;
mod thresholds;
mod validate;
mod vars;
mod yaml;

pub use arrival::{Arrival, Arrivals};
pub use edit::{Additions, Entry, with_additions, with_stages};
use fault::Fault;
pub use fault::{MappingError, suggest};
pub use file::{MAX_BYTES, Mapping};
pub use layout::{Binding, Exchange, ExchangeKind, Layout, Producers, Queue, Stage, Tags};
pub use names::{Side, legalise, shorten};
pub use paths::{Hop, Paths};
pub use schema::schema;
pub use settings::{AwsSettings, Dedup, Delays, GatewaySettings, MirrorBound, RabbitMq, Tls};
pub use thresholds::Thresholds;

#[cfg(test)]
pub(crate) mod tests;
