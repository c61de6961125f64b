//! The AWS side as code, from the same model as `apply`.

mod alarms;
mod cloudformation;
mod fingerprint;
mod iam;
mod terraform;

pub use cloudformation::cloudformation;
pub use iam::{Role, iam, key_policy};
pub use terraform::terraform;
