//! The AWS side as code, from the same model as `apply`.

mod cloudformation;
mod fingerprint;
mod iam;
mod terraform;

pub use cloudformation::cloudformation;
pub use iam::{Role, iam};
pub use terraform::terraform;
