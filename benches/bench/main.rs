//! `make bench` runs every group, and `make bench ONLY="peers latency"` some. It needs Linux, for /proc.

mod backwards;
mod drain;
mod endpoint;
mod plain;
mod scale;
mod situations;
mod stock;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/integration/support/mod.rs"]
mod support;
mod tls;
mod usage;

use drain::{Bridge, Figures, Twist, drain};
use hopgate::format::Format;

const MESSAGES: usize = 200_000;

fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap())
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn row(what: &str, figures: String) {
    println!("| {what} | {figures} |");
}

/// Runs the cases in turn, round after round, and prints each one's medians.
async fn compare(cases: &[(&str, Bridge, Twist, usize)]) {
    let only = std::env::var("CASES").unwrap_or_default();
    let cases: Vec<_> = cases.iter().filter(|case| only.split(',').any(|part| case.0.contains(part))).collect();
    let mut results: Vec<Vec<Figures>> = vec![Vec::new(); cases.len()];
    for _ in 0..rounds() {
        for (&&(_, bridge, twist, count), results) in cases.iter().zip(&mut results) {
            results.push(drain(bridge, twist, count).await);
        }
    }
    row("Work", "Messages/s | CPU µs/message | MiB | Messages/call".into());
    for ((name, ..), results) in cases.iter().zip(&results) {
        let [rate, cpu, memory, fill] = [0, 1, 2, 3].map(|at| median(results.iter().map(|one| one[at]).collect()));
        row(name, format!("{rate:.0} | {cpu:.1} | {memory:.0} | {fill:.2}").replace("NaN", ""));
    }
}

const PEERS: &[(&str, Bridge, Twist, usize)] = &[
    ("Ceiling: consume and send nothing", Bridge::Ceiling, Twist::None, MESSAGES),
    ("hopgate, tap to SNS", Bridge::Tap, Twist::None, MESSAGES),
    ("mq-bridge to SNS", Bridge::PeerToSns, Twist::None, MESSAGES / 2),
    ("Plain lapin and SDK to SNS", Bridge::Plain, Twist::None, MESSAGES),
    ("hopgate, take to SQS", Bridge::Take, Twist::None, MESSAGES),
    ("mq-bridge to SQS", Bridge::PeerToSqs, Twist::None, MESSAGES),
    ("Camel to SQS", Bridge::Camel, Twist::None, MESSAGES),
    ("TLS: hopgate, tap to SNS", Bridge::Tap, Twist::Tls, MESSAGES),
    ("TLS: mq-bridge to SNS", Bridge::PeerToSns, Twist::Tls, MESSAGES / 2),
    ("TLS: plain lapin and SDK to SNS", Bridge::Plain, Twist::Tls, MESSAGES),
    ("TLS: hopgate, take to SQS", Bridge::Take, Twist::Tls, MESSAGES),
    ("TLS: mq-bridge to SQS", Bridge::PeerToSqs, Twist::Tls, MESSAGES),
    ("Tap with dedup.key", Bridge::Tap, Twist::Keyed, MESSAGES),
    ("Take with dedup.key", Bridge::Take, Twist::Keyed, MESSAGES),
];

const SHAPES: &[(&str, Bridge, Twist, usize)] = &[
    ("Tap, endpoint at 100 ms", Bridge::Tap, Twist::SlowEndpoint, MESSAGES),
    ("Tap, 1,000 bindings over 100 queues", Bridge::Tap, Twist::ManyBindings, MESSAGES),
    ("Tap, FIFO over 10,000 keys", Bridge::Tap, Twist::Fifo, MESSAGES),
    ("Tap, 100 B", Bridge::Tap, Twist::Size(100), 100_000),
    ("Tap, 16 KiB", Bridge::Tap, Twist::Size(16 << 10), 20_000),
    ("Tap, 200 KiB", Bridge::Tap, Twist::Size(200 << 10), 2000),
    ("Tap, binary bodies", Bridge::Tap, Twist::Binary, 100_000),
    ("Tap, 20 headers", Bridge::Tap, Twist::Headers, 60_000),
    ("Tap, dedup.key in Valkey", Bridge::Tap, Twist::SharedCache, 100_000),
];

const GROUPS: &str = "peers shapes formats backwards billing latency memory offline commands routes cutover";

async fn run(group: &str) {
    match group {
        "peers" => compare(PEERS).await,
        "shapes" => compare(SHAPES).await,
        "formats" => {
            let case = |format: Format| (format.key(), Bridge::Take, Twist::Format(format.key()), 100_000);
            compare(&Vec::from_iter(Format::all().map(case))).await
        }
        "backwards" => backwards::compare().await,
        "billing" => situations::billing().await,
        "latency" => situations::latency().await,
        "memory" => situations::memory().await,
        "offline" => scale::offline().await,
        "commands" => scale::commands().await,
        "routes" => scale::routes().await,
        "cutover" => scale::cutover().await,
        _ => panic!("the groups are: {GROUPS}"),
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--as-plain", topic] => runtime().block_on(plain::bridge("q", topic)),
        ["--as-ceiling", each, ref queues @ ..] => runtime().block_on(plain::ceiling(queues, each.parse().unwrap())),
        ref named => {
            // One thread, so that the endpoint takes as little as it can from what is measured.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let groups = if named.is_empty() { GROUPS.split(' ').collect() } else { named.to_vec() };
            groups.into_iter().for_each(|group| runtime.block_on(run(group)));
        }
    }
}
