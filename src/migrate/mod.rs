//! The commands that look at both systems, and change them.

mod dead_letters;
mod doctor;
mod finish;
mod migration;
mod next_step;
mod parked;
mod policies;
mod prepare;
mod promote;
mod replay;
mod rollback;
mod status;
mod transfer;
mod verify;
mod wave;

pub use dead_letters::DeadLetterQueue;
pub use doctor::Checkup;
pub use finish::{Finishing, Leftovers};
pub use migration::{Author, Migration};
pub use parked::ParkedEntry;
pub use prepare::{Prepared, Scope};
pub use promote::{Footing, Promoter, Standing, Standings};
pub use replay::Replayed;
pub use rollback::{DeadLetters, Returned};
pub use status::{Publishing, QueueStatus, Status, Watch};
pub use verify::{Mismatch, Outcome};
pub use wave::Wave;
