//! From a broker's topology to a mapping, and to what the move means for each queue.

mod assessment;
mod cost;
mod fit;
mod import;
mod queue;
mod update;
mod yaml;

pub use assessment::{Assessment, Workers};
pub use cost::{Cost, Prices, Traffic};
pub use fit::{Fit, QueueAssessment, Reason};
pub use update::Update;
pub use yaml::mapping_text;

#[cfg(test)]
mod tests;
