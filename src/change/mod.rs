//! Executes the steps of a plan. All I/O and all waiting goes through `Systems`, so the simulation
//! runs this very code.

mod execute;
mod switch;
mod systems;

pub use execute::execute;
pub use switch::PAUSE;
pub use systems::{Progress, Silent, Systems, for_each};
