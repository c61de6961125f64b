//! What gets a broker and an account ready: `doctor`, and `--fix-policies`.

use serde_json::json;

use super::{Context, Exit};
use crate::{
    migrate::{Checkup, Migration},
    printable,
    topology::NewPolicy,
};

pub async fn doctor(context: &Context) -> anyhow::Result<Exit> {
    let checks = context.migration().await?.doctor().await;
    let passed = checks.iter().all(|check| check.passed);
    let line = |Checkup { check, passed, text, remedy }: &Checkup| {
        let help = if remedy.is_empty() { String::new() } else { format!("      help: {}\n", printable(remedy)) };
        format!("{:6}{check}: {}\n{help}", if *passed { "ok" } else { "FAIL" }, printable(text))
    };
    context.out.result(&json!({"passed": passed, "checks": checks}), || checks.iter().map(line).collect())?;
    Ok(Exit::check(passed))
}

/// Shows the policies that are needed to take from these queues, asks, and sets them.
pub async fn fix_policies(context: &Context, migration: &Migration, taken: &[&String]) -> anyhow::Result<()> {
    let line = |NewPolicy { name, is_operator, pattern, priority, definition, .. }: &NewPolicy| {
        let kind = if *is_operator { "operator policy" } else { "policy" };
        printable(&format!("  + {kind} {name:?}, for {pattern} at priority {priority}: {}", json!(definition))) + "\n"
    };
    let mut fixes = migration.policy_fixes(taken).await?;
    // An operator policy can hide a policy that is harmful too, so there may be a second round.
    for _ in 0..2 {
        if !fixes.is_empty() {
            context.out.confirm(&format!(
                "RabbitMQ:\n{}`hopgate finish` removes these again.\n",
                fixes.iter().map(line).collect::<String>()
            ))?;
            fixes = migration.fix_policies(&fixes, taken).await?;
        }
    }
    Ok(())
}
