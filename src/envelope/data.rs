//! The value of a message attribute.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    String(String),
    /// A JSON array of strings.
    Array(String),
    Number(String),
    Binary(Vec<u8>),
}

impl Data {
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::String(_) => "String",
            Self::Array(_) => "String.Array",
            Self::Number(_) => "Number",
            Self::Binary(_) => "Binary",
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::String(text) | Self::Array(text) | Self::Number(text) => text.as_bytes(),
            Self::Binary(bytes) => bytes,
        }
    }
}
