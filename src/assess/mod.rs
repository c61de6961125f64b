//! From a broker's topology to a mapping, and to what the move means for each queue.

mod assessment;
mod cost;
mod import;
mod queue;
mod verdict;
mod yaml;

pub use assessment::Assessment;
pub use cost::{Cost, Prices, Traffic};
pub use verdict::{QueueAssessment, Reason, Verdict};
pub use yaml::mapping_text;

#[cfg(test)]
mod tests;
