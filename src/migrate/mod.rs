//! The commands that look at both systems, and change them.

mod finish;
mod migration;
mod parked;
mod prepare;
mod rollback;
mod status;
mod verify;

pub use finish::Leftovers;
pub use migration::Migration;
pub use parked::{ParkedEntry, Replayed};
pub use prepare::{Prepared, Scope};
pub use rollback::Returned;
pub use status::{QueueStatus, Status};
pub use verify::{Mismatch, Outcome};
