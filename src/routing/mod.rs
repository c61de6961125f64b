//! RabbitMQ's routing rules, and their translation into SNS filter policies.

mod filter;
mod headers;
mod native;
mod router;
mod topic;

pub use filter::Filter;
pub use headers::{HeaderRule, Match, Numbers, Scalar};
pub use native::{native_attributes, translate};
pub use router::{Router, Rule};

#[cfg(test)]
mod tests;
