//! The mapping's JSON Schema, for editors.

use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value as Json, json};

use super::file::File;

pub fn schema() -> Schema {
    SchemaSettings::draft07().with_transform(RecursiveTransform(widen)).into_generator().into_root_schema_for::<File>()
}

/// Allows what the reader allows: a variable for any value, a name that looks like a number, a word in
/// any case, one item for a list, and nothing for an empty map.
fn widen(schema: &mut Schema) {
    if let Some(words) = schema.remove("enum") {
        schema.insert("examples".into(), words);
    }
    let kinds = schema.get("type").map(|kinds| kinds.as_array().and_then(|kinds| kinds.first()).unwrap_or(kinds));
    let widened = match kinds.and_then(Json::as_str) {
        Some("string") => json!(["string", "number", "boolean", "null"]),
        Some(kind @ ("integer" | "boolean")) => json!([kind, "string"]),
        Some("array") => json!(["array", "string", "object", "null"]),
        Some("object") => json!(["object", "null"]),
        _ => return,
    };
    schema.insert("type".into(), widened);
}
