//! How a queue's SQS consumer is doing, judged from what hopgate sent and from SQS's counts.
//! Nothing here does I/O.

mod counts;
mod judge;
mod observer;
mod verdict;

pub use counts::{Counts, Depth};
pub use judge::Terms;
pub use observer::Observer;
pub use verdict::{Judgement, Verdict};

#[cfg(test)]
mod tests;
