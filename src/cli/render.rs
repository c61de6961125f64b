//! Results as text for people.

use std::collections::BTreeMap;

use comfy_table::{ColumnConstraint, ContentArrangement, Table, Width, presets};

use crate::{
    assess::{Assessment, Cost, Fit, Update, Workers},
    flow::BreakerState,
    mapping::Producers,
    migrate::{
        self, DeadLetterQueue, Footing, Mismatch, ParkedEntry, Publishing, QueueStatus, Standing, Standings, Status,
    },
    plan::{Action, Finding, Moved, Plan},
    printable,
};

const LONGEST_WHOLE_NAME: u16 = 60;
const SHOWN_MISMATCHES: usize = 5;

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn findings(label: &str, findings: &[Finding]) -> String {
    let sharing_a_remedy = |same: &[Finding]| {
        let lines = same.iter().map(|one| format!("{label}: {}: {}\n", printable(&one.about), printable(&one.text)));
        let help = Some(&same[0].remedy)
            .filter(|remedy| !remedy.is_empty())
            .map(|remedy| format!("  help: {}\n", printable(remedy)));
        lines.chain(help).collect::<String>()
    };
    findings.chunk_by(|a, b| a.remedy == b.remedy).map(sharing_a_remedy).collect()
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>, width: Option<u16>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    width.map(|width| table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width));
    // A name stays in one piece, unless that would leave no room for the rest.
    let names = match table.column_max_content_widths()[0] {
        LONGEST_WHOLE_NAME.. if width.is_some() => ColumnConstraint::Absolute(Width::Fixed(LONGEST_WHOLE_NAME)),
        _ => ColumnConstraint::ContentWidth,
    };
    table.column_mut(0).map(|column| column.set_constraint(names));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// The changes, by system.
pub fn changes(plan: &Plan) -> String {
    let mut text = String::new();
    for (system, title) in [("aws", "AWS"), ("rabbitmq", "RabbitMQ")] {
        for (at, change) in plan.changes.iter().filter(|change| change.system == system).enumerate() {
            let sign = match change.action {
                Action::Create => '+',
                Action::Update => '~',
                Action::Remove => '-',
            };
            text += &format!(
                "{}  {sign} {}\n",
                if at == 0 { format!("{title}\n") } else { String::new() },
                printable(&change.what)
            );
        }
    }
    text
}

pub fn change_counts(plan: &Plan) -> String {
    let [create, update, remove] = [Action::Create, Action::Update, Action::Remove]
        .map(|action| plan.changes.iter().filter(|change| change.action == action).count());
    if plan.changes.is_empty() {
        "No changes.".into()
    } else {
        format!("Plan: {create} to add, {update} to change, {remove} to remove.")
    }
}

/// Everything but the refusals.
pub fn plan(plan: &Plan) -> String {
    format!(
        "{}{}{}{}\n",
        changes(plan),
        findings("note", &plan.notes),
        findings("drift", &plan.drift),
        change_counts(plan)
    )
}

fn publishing(publishing: &Publishing) -> String {
    match (&publishing.last_seen, &publishing.quiet_since) {
        _ if publishing.rate > 0.0 => format!("{:.1}/s", publishing.rate),
        (Some(time), _) => format!("last seen {time}"),
        (None, Some(time)) => format!("none since {time}"),
        (None, None) => "-".into(),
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
            queue.sqs_depth.map_or("-".into(), |depth| format!("{} ({:.0}/s)", depth.total(), queue.sqs_rate)),
            queue.verdict.map_or("-".into(), |verdict| verdict.to_string()),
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
        ["QUEUE", "STAGE", "SHARE", "RABBITMQ", "OLD CONSUMERS", "SQS", "CONSUMER", "PARKED", "DLQ", "BREAKER", "NEXT"],
        status.queues.iter().map(row),
        None,
    );
    let exchanges = status.exchanges.iter().map(|exchange| {
        let producers = match (exchange.producers, &exchange.why_not) {
            (Producers::Native, _) if exchange.publishing.rate > 0.0 => "native, but some still use AMQP".into(),
            (Producers::Native, _) => "native".into(),
            (_, None) => "may go native".into(),
            (_, Some(why)) => format!("must stay, for {why}"),
        };
        [
            exchange.name.clone(),
            exchange.topic.clone(),
            exchange.backlog.to_string(),
            publishing(&exchange.publishing),
            producers,
        ]
    });
    if !status.exchanges.is_empty() {
        text +=
            &format!("\n{}", table(["EXCHANGE", "TOPIC", "WAITING", "AMQP PUBLISHES", "PRODUCERS"], exchanges, None));
    }
    let work =
        status.queues.iter().filter_map(|queue| Some([queue.name.clone(), publishing(queue.publishing.as_ref()?)]));
    if work.clone().next().is_some() {
        text += &format!("\n{}", table(["WORK QUEUE", "AMQP PUBLISHES"], work, None));
    }
    let judged = status
        .queues
        .iter()
        .filter_map(|queue| Some([queue.name.clone(), queue.verdict?.to_string(), queue.evidence.clone()?]));
    if judged.clone().next().is_some() {
        text += &format!("\n{}", table(["SQS CONSUMER OF", "VERDICT", "EVIDENCE"], judged, None));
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

pub const ASSESSMENT_HEADER: [&str; 4] = ["Queue", "Verdict", "Why", "On SQS"];

/// The rows, the summary and the cost.
pub fn assessment_parts(assessment: &Assessment, only_work: bool) -> (Vec<[String; 4]>, String, String) {
    let (mut rows, mut above) = (Vec::new(), &Vec::new());
    for queue in assessment.queues.iter().filter(|queue| !only_work || queue.verdict != Fit::Moves) {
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
    let [moves, changes, stays] = [Fit::Moves, Fit::MovesWithChange, Fit::Stays]
        .map(|verdict| assessment.queues.iter().filter(|queue| queue.verdict == verdict).count());
    let summary = format!(
        "{}: {moves} to move as they are, {changes} with a change, {stays} to stay.",
        count(assessment.queues.len(), "queue")
    );
    (
        rows,
        summary,
        assessment.cost.as_ref().map_or("No traffic is known, so there is no cost estimate; give --rate.".into(), cost),
    )
}

pub fn cost(Cost { monthly_usd: [low, high], messages_per_second, own_calls_usd, by_team, .. }: &Cost) -> String {
    let has_teams = by_team.keys().any(|team| !team.is_empty());
    let teams = by_team.iter().filter(|_| has_teams).map(|(team, [low, high])| {
        format!("\n  {}: {low:.2} to {high:.2}", if team.is_empty() { "no team".into() } else { printable(team) })
    });
    format!(
        "At {messages_per_second:.0} messages a second into the queues: {low:.2} USD a month with full batches, {high:.2} with none, \
         at unconfirmed us-east-1 prices unless --price gave others. Of that, {own_calls_usd:.2} is one replica's own calls.{}",
        teams.collect::<String>()
    )
}

/// The lines of configuration are indented, which makes them code in Markdown too.
pub fn workers(workers: &Workers, escape: fn(&str) -> String) -> String {
    let Workers { framework, queues, configuration, delayed_work } = workers;
    let more = if queues.len() > 1 { format!(" and {} more", queues.len() - 1) } else { String::new() };
    let lines: String = configuration.lines().map(|line| format!("    {line}\n")).collect();
    format!(
        "For the {framework} workers of {}{more}:\n\n{lines}\nDelayed work: {delayed_work}.\n\n",
        escape(&queues[0])
    )
}

pub fn assessment(assessment: &Assessment, only_work: bool) -> String {
    let (rows, summary, cost) = assessment_parts(assessment, only_work);
    format!(
        "{}\n{}{}{summary}\n{cost}\n",
        table(ASSESSMENT_HEADER, rows, Some(140)),
        assessment.workers.iter().map(|one| workers(one, printable)).collect::<String>(),
        findings("warning", &assessment.warnings)
    )
}

pub fn update(update: &Update) -> String {
    let exchanges = update.exchanges.iter().map(|name| format!("  + exchange {name:?}\n"));
    let queues = update.queues.iter().map(|name| format!("  + queue {name:?}\n"));
    let bindings = update
        .bindings
        .iter()
        .map(|(name, new)| format!("  + {} of {name:?}: {}\n", count(new.len(), "binding"), serde_json::json!(new)));
    exchanges.chain(queues).chain(bindings).collect()
}

pub fn dead_letters(queues: &[DeadLetterQueue]) -> String {
    let one = |DeadLetterQueue { queue, sqs_queue, total, messages, .. }: &DeadLetterQueue| {
        let rows = messages.iter().map(|letter| {
            let id = letter.message_id.clone().unwrap_or_default();
            [letter.sent_at.clone(), letter.exchange.clone(), letter.routing_key.clone(), id, letter.bytes.to_string()]
        });
        let listed = (!messages.is_empty())
            .then(|| table(["SENT", "EXCHANGE", "KEY", "MESSAGE ID", "BYTES"], rows, None) + "\n");
        format!("{}: {} in {sqs_queue}\n{}", printable(queue), count(*total, "dead letter"), listed.unwrap_or_default())
    };
    if queues.is_empty() { "No dead letters.\n".into() } else { queues.iter().map(one).collect() }
}

pub fn history(moves: &[(&String, &Moved)]) -> String {
    let row = |(queue, Moved { from, to, signature, .. }): &(&String, &Moved)| {
        [
            crate::utc(signature.at),
            (*queue).clone(),
            format!("{from} -> {to}"),
            signature.by.clone(),
            signature.why.clone(),
        ]
    };
    if moves.is_empty() {
        "No moves are on record.".into()
    } else {
        table(["WHEN", "QUEUE", "MOVE", "WHO", "WHY"], moves.iter().map(row), None)
    }
}

fn footing(footing: Footing) -> &'static str {
    match footing {
        Footing::Soaking => "soaking",
        Footing::Waiting => "waiting",
        Footing::Returning => "returning",
        Footing::Arrived => "arrived",
        Footing::TakenBack => "taken back",
        Footing::Refused => "refused",
        Footing::TimedOut => "timed out",
    }
}

/// One line of a promotion's progress.
pub fn standing(queue: &str, standing: &Standing) -> String {
    let why = if standing.why.is_empty() { String::new() } else { format!(": {}", standing.why) };
    printable(&format!(
        "{} {queue} at {}, {}{why}",
        crate::utc(crate::unix_time()),
        standing.stage,
        footing(standing.footing)
    )) + "\n"
}

pub fn tally(standings: &Standings) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    standings.values().for_each(|standing| *counts.entry(standing.footing).or_default() += 1);
    Vec::from_iter(counts.into_iter().map(|(kind, count)| format!("{count} {}", footing(kind)))).join(", ")
}

pub fn standings(standings: &Standings) -> String {
    let row = |(name, one): (&String, &Standing)| {
        [name.clone(), footing(one.footing).into(), one.stage.to_string(), one.returned.to_string(), one.why.clone()]
    };
    table(["QUEUE", "OUTCOME", "STAGE", "RETURNED", "WHY"], standings.iter().map(row), Some(140))
}
