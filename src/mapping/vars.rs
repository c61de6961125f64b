//! `${VAR}` and `${VAR:-default}`. They are filled in after parsing, so a value is never read as YAML.

use super::Fault;

pub(super) fn expand(text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<String, Fault> {
    let (mut done, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            done.extend([before, "${"]);
            rest = after;
            continue;
        }
        let malformed = || {
            Fault::new(
                "${ does not start a variable",
                "write ${NAME} or ${NAME:-default}, or $${ for the characters themselves",
            )
        };
        let (inside, after) = after.split_once('}').ok_or_else(malformed)?;
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') || inside.contains("${") {
            return Err(malformed());
        }
        let value = match (env(name), default) {
            (Some(value), _) if !value.is_empty() => value,
            (_, Some(default)) => default.into(),
            (value, None) => {
                let state = if value.is_some() { "empty" } else { "not set" };
                return Err(Fault::new(
                    format!("the variable {name} is {state}"),
                    format!("set it, or give a default: ${{{name}:-value}}"),
                ));
            }
        };
        done.extend([before, &value]);
        rest = after;
    }
    Ok(done + rest)
}
