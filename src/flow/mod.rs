//! A route's decisions about pace: batching, acks, retries and the circuit breaker.

mod allowance;
mod batcher;
mod breaker;
pub mod duration;
mod lanes;
mod ledger;
mod limit;
mod meter;
mod retry;
mod share;
mod trickle;

pub use allowance::{Allowance, Rate};
pub use batcher::Batcher;
pub use breaker::{Breaker, BreakerSettings, BreakerState, Permit};
pub use lanes::Lanes;
pub use ledger::{Ack, Ledger};
pub use limit::Limit;
pub use meter::{Held, Meter};
pub use retry::{Budget, RetrySettings};
pub use share::{Deliveries, Share};
pub use trickle::Trickle;
