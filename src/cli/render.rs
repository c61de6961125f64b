//! Results as text for people.

use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};

use crate::{
    assess::{Assessment, Verdict},
    flow::BreakerState,
    mapping::Producers,
    migrate::{self, Mismatch, ParkedEntry, QueueStatus, Status},
    plan::{Action, Finding, Plan},
    printable,
};

const SHOWN_MISMATCHES: usize = 5;

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn findings(label: &str, findings: &[Finding]) -> String {
    let one = |Finding { about, text, remedy }: &Finding| {
        let help = if remedy.is_empty() { String::new() } else { format!("  help: {}\n", printable(remedy)) };
        format!("{label}: {}: {}\n{help}", printable(about), printable(text))
    };
    findings.iter().map(one).collect()
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>, width: Option<u16>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    width.map(|width| table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width));
    // A name stays in one piece.
    table.column_mut(0).map(|names| names.set_constraint(ColumnConstraint::ContentWidth));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// Everything but the refusals.
pub fn plan(plan: &Plan) -> String {
    let mut text = String::new();
    for (system, title) in [("aws", "AWS"), ("rabbitmq", "RabbitMQ")] {
        for (at, change) in plan.changes.iter().filter(|change| change.system == system).enumerate() {
            let sign = match change.action {
                Action::Create => '+',
                Action::Update => '~',
                Action::Remove => '-',
            };
            text +=
                &format!("{}  {sign} {}\n", if at == 0 { format!("{title}\n") } else { String::new() }, change.what);
        }
    }
    let [create, update, remove] = [Action::Create, Action::Update, Action::Remove]
        .map(|action| plan.changes.iter().filter(|change| change.action == action).count());
    text += &(findings("note", &plan.notes) + &findings("drift", &plan.drift));
    text + &if plan.changes.is_empty() {
        "No changes.\n".into()
    } else {
        format!("Plan: {create} to add, {update} to change, {remove} to remove.\n")
    }
}

pub fn status(status: &Status) -> String {
    let known = |number: Option<u64>| number.map_or("-".into(), |number| number.to_string());
    let row = |queue: &QueueStatus| {
        [
            queue.name.clone(),
            queue.stage.to_string(),
            queue.share.map_or("-".into(), |share| format!("{share:.0}%")),
            format!("{} ({:.0}/s)", known(queue.rabbitmq_depth), queue.rabbitmq_rate),
            queue.old_consumers.to_string(),
            queue
                .sqs_depth
                .map_or("-".into(), |depth| format!("{} ({:.0}/s)", depth.visible + depth.held, queue.sqs_rate)),
            known(queue.parked.map(|parked| parked as u64)),
            known(queue.dead_letters),
            queue
                .breaker
                .map_or("-", |state| {
                    if state == BreakerState::Closed {
                        "closed"
                    } else if state == BreakerState::Open {
                        "open"
                    } else {
                        "half-open"
                    }
                })
                .into(),
            queue.next.clone(),
        ]
    };
    let mut text = format!(
        "Virtual host {}: {}, {} parked. Depths and rates lag by a few seconds.\n\n",
        status.vhost,
        count(status.replicas.len(), "gateway"),
        status.parked
    );
    text += &table(
        ["QUEUE", "STAGE", "SHARE", "RABBITMQ", "OLD CONSUMERS", "SQS", "PARKED", "DLQ", "BREAKER", "NEXT"],
        status.queues.iter().map(row),
        None,
    );
    let exchanges = status.exchanges.iter().map(|exchange| {
        let producers = match (exchange.producers, &exchange.why_not) {
            (Producers::Native, _) => "native".into(),
            (_, None) => "may go native".into(),
            (_, Some(why)) => format!("must stay, for {why}"),
        };
        [exchange.name.clone(), exchange.topic.clone(), exchange.backlog.to_string(), producers]
    });
    if !status.exchanges.is_empty() {
        text += &format!("\n{}", table(["EXCHANGE", "TOPIC", "IN TAPS", "PRODUCERS"], exchanges, None));
    }
    let warnings = status
        .queues
        .iter()
        .flat_map(|queue| queue.warnings.iter().map(move |warning| format!("{}: {warning}", queue.name)));
    status
        .problems
        .iter()
        .cloned()
        .chain(warnings)
        .fold(text, |text, warning| text + "warning: " + &printable(&warning) + "\n")
}

pub fn verdict(verdict: &migrate::Outcome) -> String {
    let one = |Mismatch { queue, path, probe, expected, got }: &Mismatch| {
        let headers = if probe.headers.is_empty() {
            String::new()
        } else {
            format!(" and the headers {}", serde_json::json!(probe.headers))
        };
        let way = if *path == "native" { "its native filter" } else { "the bridge" };
        format!(
            "mismatch: {queue}: for {:?} with the key {:?}{headers}, RabbitMQ delivered {expected} and {way} {got}\n",
            probe.exchange, probe.routing_key
        )
    };
    let mut text: String = verdict.mismatches.iter().take(SHOWN_MISMATCHES).map(one).collect();
    if verdict.skipped > 0 {
        text += &format!("warning: {} were left out; raise --max-probes\n", count(verdict.skipped, "probe"));
    }
    let scope = format!(
        "{}, {}, {} expected",
        count(verdict.queues, "queue"),
        count(verdict.probes, "probe"),
        verdict.deliveries
    );
    text + &match verdict.mismatches.len() {
        0 => format!("SQS got exactly what RabbitMQ routed: {scope}.\n"),
        found => format!(
            "Differences: {found}, the smallest first ({scope}).\n  help: `hopgate plan` shows bindings and filters that differ from the mapping\n"
        ),
    }
}

pub fn parked(entries: &[ParkedEntry]) -> String {
    let row = |entry: &ParkedEntry| {
        let to = if entry.to.is_empty() { "?".into() } else { entry.to.join(", ") };
        [
            to,
            entry.exchange.clone(),
            entry.routing_key.clone(),
            entry.message_id.clone().unwrap_or_default(),
            entry.bytes.to_string(),
            entry.reason.clone(),
        ]
    };
    if entries.is_empty() {
        String::new()
    } else {
        table(["FOR", "EXCHANGE", "KEY", "MESSAGE ID", "BYTES", "REASON"], entries.iter().map(row), None)
    }
}

/// User text as Markdown that shows it as it is.
fn markdown(text: &str) -> String {
    printable(text).chars().flat_map(|c| "\\`*_[]<>|&#!~$".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

pub fn assessment(assessment: &Assessment, as_markdown: bool) -> String {
    let header = ["Queue", "Verdict", "Why", "On SQS"];
    let (mut rows, mut above) = (Vec::new(), &Vec::new());
    for queue in &assessment.queues {
        if std::mem::replace(&mut above, &queue.reasons) == &queue.reasons && !queue.reasons.is_empty() {
            rows.push([queue.name.clone(), queue.verdict.words().into(), "as above".into(), String::new()]);
            continue;
        }
        let mut start = [queue.name.clone(), queue.verdict.words().into()];
        let reasons = queue.reasons.iter().map(|reason| [reason.reason.clone(), reason.on_sqs.clone()]);
        for [why, on_sqs] in reasons.chain(queue.reasons.is_empty().then(Default::default)) {
            let [name, verdict] = std::mem::take(&mut start);
            rows.push([name, verdict, why, on_sqs]);
        }
    }
    let [moves, changes, stays] = [Verdict::Moves, Verdict::MovesWithChange, Verdict::Stays]
        .map(|verdict| assessment.queues.iter().filter(|queue| queue.verdict == verdict).count());
    let summary = format!(
        "{}: {moves} to move as they are, {changes} with a change, {stays} to stay.",
        count(assessment.queues.len(), "queue")
    );
    let cost = assessment.cost.as_ref().map_or("No traffic is known, so there is no cost estimate; give --rate.".into(), |cost| {
        let [low, high] = cost.monthly_usd;
        format!("At {:.0} messages a second into the queues: {low:.2} USD a month with full batches, {high:.2} with none, at unconfirmed us-east-1 prices unless --price gave others.", cost.messages_per_second)
    });
    if !as_markdown {
        return format!(
            "{}\n{}{summary}\n{cost}\n",
            table(header, rows, Some(140)),
            findings("warning", &assessment.warnings)
        );
    }
    let line = |cells: [String; 4]| format!("| {} |\n", cells.join(" | "));
    let body: String = [header.map(Into::into), ["---"; 4].map(Into::into)]
        .into_iter()
        .chain(rows.iter().map(|row| row.each_ref().map(|cell| markdown(cell))))
        .map(line)
        .collect();
    let warning = |Finding { about, text, remedy }: &Finding| {
        format!("- {}\n", markdown(format!("{about}: {text}; {remedy}").trim_end_matches("; ")))
    };
    format!(
        "# Assessment of {}\n\n{summary} {cost}\n\n{body}\n{}",
        markdown(&assessment.vhost),
        assessment.warnings.iter().map(warning).collect::<String>()
    )
}
