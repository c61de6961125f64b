//! The AWS side as code, from the same model as `apply`.

mod cloudformation;
mod iam;
mod terraform;

pub use cloudformation::cloudformation;
pub use iam::{Role, iam};
pub use terraform::terraform;

/// A stable tail for an identifier, since different AWS names can give the same letters.
fn fingerprint(name: &str) -> String {
    crate::hex_digest(name)[..8].into()
}
