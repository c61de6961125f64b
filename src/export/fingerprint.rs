//! Identifiers for resources.

/// A stable tail for an identifier, since different AWS names can give the same letters.
pub fn fingerprint(name: &str) -> String {
    crate::hex_digest(name)[..8].into()
}
