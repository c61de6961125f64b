//! `make bench` runs every group, and `make bench ONLY="peers latency"` some. It needs Linux, for /proc.

mod drain;
mod endpoint;
mod plain;
mod situations;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/integration/support/mod.rs"]
mod support;

use drain::{Bridge, Figures, Twist, drain};

const MESSAGES: usize = 200_000;

/// A process's CPU seconds so far, and its peak memory in MiB.
fn usage(pid: u32) -> (f64, f64) {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let ticks: f64 =
        read("stat").rsplit(')').next().unwrap().split(' ').skip(12).take(2).flat_map(str::parse::<f64>).sum();
    let peak: f64 = read("status").split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    (ticks / 100.0, peak / 1024.0)
}

fn row(what: &str, figures: String) {
    println!("| {what} | {figures} |");
}

/// Runs the cases in turn, round after round, and prints each one's medians.
async fn compare(cases: &[(&str, Bridge, Twist, usize)]) {
    let rounds = std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    let only = std::env::var("CASES").unwrap_or_default();
    let cases: Vec<_> = cases.iter().filter(|case| only.split(',').any(|part| case.0.contains(part))).collect();
    let mut results: Vec<Vec<Figures>> = vec![Vec::new(); cases.len()];
    for _ in 0..rounds {
        for (&&(_, bridge, twist, count), results) in cases.iter().zip(&mut results) {
            results.push(drain(bridge, twist, count).await);
        }
    }
    row("Work", "Messages/s | CPU µs/message | MiB | Messages/call".into());
    for ((name, ..), results) in cases.iter().zip(&mut results) {
        let [rate, cpu, memory, fill] = [0, 1, 2, 3].map(|figure| {
            results.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
            results[rounds / 2][figure]
        });
        row(name, format!("{rate:.0} | {cpu:.1} | {memory:.0} | {fill:.2}").replace("NaN", ""));
    }
}

const PEERS: [(&str, Bridge, Twist, usize); 9] = [
    ("Ceiling: consume and send nothing", Bridge::Ceiling, Twist::None, MESSAGES),
    ("hopgate, tap to SNS", Bridge::Tap, Twist::None, MESSAGES),
    ("mq-bridge to SNS, tuned", Bridge::PeerToSns, Twist::None, MESSAGES / 2),
    ("Plain lapin and SDK to SNS", Bridge::Plain, Twist::None, MESSAGES),
    ("hopgate, take to SQS", Bridge::Take, Twist::None, MESSAGES),
    ("mq-bridge to SQS, tuned", Bridge::PeerToSqs, Twist::None, MESSAGES),
    ("Tap, endpoint at 100 ms", Bridge::Tap, Twist::SlowEndpoint, MESSAGES),
    ("Tap, 1,000 bindings over 100 queues", Bridge::Tap, Twist::ManyBindings, MESSAGES),
    ("Tap, FIFO over 10,000 keys", Bridge::Tap, Twist::Fifo, MESSAGES),
];

const SHAPES: [(&str, Bridge, Twist, usize); 6] = [
    ("Tap, 100 B", Bridge::Tap, Twist::Size(100), 100_000),
    ("Tap, 16 KiB", Bridge::Tap, Twist::Size(16 << 10), 20_000),
    ("Tap, 200 KiB", Bridge::Tap, Twist::Size(200 << 10), 2000),
    ("Tap, binary bodies", Bridge::Tap, Twist::Binary, 100_000),
    ("Tap, 20 headers", Bridge::Tap, Twist::Headers, 60_000),
    ("Tap, shared cache", Bridge::Tap, Twist::SharedCache, 100_000),
];

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--as-plain", topic] => runtime().block_on(plain::bridge("q", topic)),
        ["--as-ceiling", count] => runtime().block_on(plain::ceiling("q", count.parse().unwrap())),
        // One thread, so that the endpoint takes as little as it can from what is measured.
        _ => tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let all = ["peers", "shapes", "latency", "memory", "offline", "backwards", "commands", "routes"];
            assert!(arguments.iter().all(|group| all.contains(&group.as_str())), "the groups are {all:?}");
            for group in
                all.into_iter().filter(|group| arguments.is_empty() || arguments.iter().any(|wanted| wanted == group))
            {
                match group {
                    "peers" => compare(&PEERS).await,
                    "shapes" => compare(&SHAPES).await,
                    "latency" => situations::latency().await,
                    "memory" => situations::memory().await,
                    "offline" => situations::offline().await,
                    "backwards" => situations::backwards().await,
                    "commands" => situations::commands().await,
                    _ => situations::routes().await,
                }
            }
        }),
    }
}
