//! Results as Markdown, for a pull request or a wiki.

use super::render::{self, ASSESSMENT_HEADER};
use crate::{
    assess::Assessment,
    plan::{Finding, Plan},
    printable,
};

/// A comment on GitHub holds 65,536 characters. Each of a plan's four parts gets this many bytes.
const MAX_PART_BYTES: usize = 15_000;

/// User text as Markdown that shows it as it is.
fn escaped(text: &str) -> String {
    printable(text)
        .chars()
        .flat_map(|c| "\\`*_[]<>|&#!~$@".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}

fn item(Finding { about, text, remedy, .. }: &Finding) -> String {
    format!("- {}\n", escaped(format!("{about}: {text}; {remedy}").trim_end_matches("; ")))
}

/// As many whole lines as fit, and the count of the rest.
fn bounded(text: &str) -> String {
    let end = text[..text.floor_char_boundary(MAX_PART_BYTES)].rfind('\n').map_or(0, |at| at + 1);
    match text[end..].lines().count() {
        0 => text.into(),
        rest => format!("{}… and {rest} more lines\n", &text[..end]),
    }
}

pub fn plan(plan: &Plan) -> String {
    let section = |title: &str, findings: &[Finding]| match findings {
        [] => String::new(),
        _ => format!("\n#### {title}\n\n{}", bounded(&findings.iter().map(item).collect::<String>())),
    };
    // In a diff the sign comes first, and no name can close a fence that is longer than its backticks.
    let changes: String = render::changes(plan)
        .lines()
        .map(|line| line.trim_start().replacen('~', "!", usize::from(line.starts_with("  ~"))) + "\n")
        .collect();
    let fence = "`".repeat(changes.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    let changes = if changes.is_empty() { changes } else { format!("\n{fence}diff\n{}{fence}\n", bounded(&changes)) };
    let headline =
        if plan.refusals.is_empty() { render::change_counts(plan) } else { "This plan would be refused.".into() };
    format!(
        "### hopgate plan\n\n**{headline}**\n{}{changes}{}{}",
        section("Refused", &plan.refusals),
        section("Drift", &plan.drift),
        section("Notes", &plan.notes)
    )
}

pub fn assessment(assessment: &Assessment, only_work: bool) -> String {
    let (rows, summary, cost) = render::assessment_parts(assessment, only_work);
    let line = |cells: [String; 4]| format!("| {} |\n", cells.join(" | "));
    let body: String = [ASSESSMENT_HEADER.map(Into::into), ["---"; 4].map(Into::into)]
        .into_iter()
        .chain(rows.iter().map(|row| row.each_ref().map(|cell| escaped(cell))))
        .map(line)
        .collect();
    format!(
        "# Assessment of {}\n\n{summary} {cost}\n\n{body}\n{}{}",
        escaped(&assessment.vhost),
        assessment.workers.iter().map(|one| render::workers(one, escaped)).collect::<String>(),
        assessment.warnings.iter().map(item).collect::<String>()
    )
}
