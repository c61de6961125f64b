//! The command line's grammar.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};
use fancy_regex::Regex;

use crate::mapping::Stage;

/// Moves a running system from RabbitMQ to Amazon SNS and SQS, one queue at a time
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:
  hopgate import definitions.json > hopgate.yaml
  hopgate doctor
  hopgate verify
  hopgate run --apply
  hopgate promote billing

Exit codes: 0 done, 1 failed, 2 bad usage or mapping, 3 a check said no"
)]
pub struct Cli {
    /// The mapping
    #[arg(short, long, global = true, value_name = "FILE", default_value = "hopgate.yaml", env = "HOPGATE_CONFIG")]
    pub config: PathBuf,
    /// Write JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
    /// Make changes without asking
    #[arg(short, long, global = true, alias = "auto-approve")]
    pub yes: bool,
    /// How long to wait while another command is changing the virtual host
    #[arg(long, global = true, value_name = "TIME", default_value = "20m", value_parser = duration)]
    pub lock_timeout: Duration,
    /// Who is recorded in the history and in holds [default: USER@HOST]
    #[arg(long, global = true, value_name = "NAME", env = "HOPGATE_ACTOR")]
    pub actor: Option<String>,
    /// Why, for the history and for holds
    #[arg(long, global = true, value_name = "TEXT")]
    pub reason: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a mapping for a definitions export or the live broker, and assess the move
    #[command(after_help = "Examples:
  hopgate import definitions.json --vhost shop > hopgate.yaml
  hopgate import --queues '^billing' --format markdown > hopgate.yaml 2> assessment.md
  hopgate import definitions.json --rate 20 --rate orders=400 --region eu-west-2
  hopgate import --update")]
    Import(Import),
    /// Validate the mapping, offline
    #[command(after_help = "Example:\n  hopgate check -c mappings/shop.yaml")]
    Check {
        /// Exit 3 if there is a warning
        #[arg(long)]
        deny_warnings: bool,
    },
    /// Check the broker, the AWS account and the access to both; exit 3 if a migration would stumble
    #[command(after_help = "Example:\n  hopgate doctor")]
    Doctor,
    /// Show where a message goes and why, offline
    #[command(
        after_help = "Examples:\n  hopgate route orders order.eu.paid\n  hopgate route documents '' -H kind=invoice -H pages:=3 -H CC=audit"
    )]
    Route {
        exchange: String,
        #[arg(default_value = "", allow_hyphen_values = true)]
        key: String,
        /// NAME=TEXT, or NAME:=JSON for a number, true or false; repeat CC for several keys
        #[arg(short = 'H', long = "header", value_name = "NAME=VALUE")]
        headers: Vec<String>,
        /// The body, and these two properties, for an order_by that reads them
        #[arg(long, default_value = "", hide_default_value = true)]
        body: String,
        #[arg(long, value_name = "ID")]
        message_id: Option<String>,
        #[arg(long, value_name = "ID")]
        correlation_id: Option<String>,
    },
    /// Show how RabbitMQ and AWS differ from the mapping; exit 3 if they do
    #[command(after_help = "Examples:\n  hopgate plan --json\n  hopgate plan --check --format markdown > plan.md")]
    Plan {
        #[arg(long, value_enum, default_value_t = Format::Table)]
        format: Format,
        /// Exit 3 only if `apply` would be refused
        #[arg(long)]
        check: bool,
    },
    /// Make RabbitMQ and AWS match the mapping
    #[command(after_help = "Example:\n  hopgate apply --yes")]
    Apply {
        /// Advance a queue although its SQS consumer is failing or absent
        #[arg(long)]
        force: bool,
        /// First make the changes to the broker's policies that this needs
        #[arg(long)]
        fix_policies: bool,
    },
    /// Write the AWS side, or the broker's policies, as code
    #[command(subcommand, after_help = "Example:\n  hopgate export terraform --stage mirror --stage sqs > hopgate.tf")]
    Export(Export),
    /// Rehearse on a scratch copy, and compare SQS with what RabbitMQ itself routed
    #[command(after_help = "Example:\n  hopgate verify --max-probes 20000")]
    Verify {
        /// The most test messages to send on each path
        #[arg(long, default_value_t = 5000, value_name = "COUNT")]
        max_probes: usize,
    },
    /// Run the gateway, and serve /healthz, /readyz, /metrics and the board
    #[command(after_help = "Example:\n  hopgate run --apply --listen 0.0.0.0:9670 --json")]
    Run(Run),
    /// Show each queue's stage, depths, rates, the verdict on its SQS consumer, and its next step
    #[command(after_help = "Examples:\n  hopgate status --watch\n  hopgate status --team payments --check")]
    Status {
        #[command(flatten)]
        selection: Selection,
        /// Refresh until interrupted
        #[arg(short, long)]
        watch: bool,
        /// Exit 3 if anything needs attention
        #[arg(long, conflicts_with = "watch")]
        check: bool,
    },
    /// Advance queues step by step while their SQS consumers prove healthy, and roll back the others
    #[command(after_help = "Examples:
  hopgate promote 'billing.*' --to 100% --steps 5,25,50 --soak 10m
  hopgate promote --team payments --to sqs --yes")]
    Promote(Promote),
    /// Check the gates, change the stage of queues, and write it to the mapping
    #[command(
        override_usage = "hopgate cutover [OPTIONS] [QUEUE]... <STAGE>",
        after_help = "Examples:
  hopgate cutover billing 25%
  hopgate cutover billing 'shipping.*' sqs
  hopgate cutover --team payments mirror"
    )]
    Cutover {
        /// Names or globs, and then the stage: rabbitmq, mirror, 1% to 100%, or sqs
        #[arg(required = true, value_name = "QUEUE|STAGE")]
        words: Vec<String>,
        /// Only the queues whose team: is this
        #[arg(long)]
        team: Option<String>,
        /// Advance a queue although its SQS consumer is failing or absent
        #[arg(long)]
        force: bool,
        /// First make the changes to the broker's policies that this needs
        #[arg(long)]
        fix_policies: bool,
        /// Go on although the queue once got messages that a tap cannot serve, such as by BCC
        #[arg(long)]
        forget_unexplained: bool,
    },
    /// Move queues back to RabbitMQ, with their unconsumed SQS messages, and hold them there
    #[command(
        after_help = "Examples:\n  hopgate rollback billing\n  hopgate rollback 'billing.*' --include-dlq --reason 'wrong totals'"
    )]
    Rollback {
        #[command(flatten)]
        selection: Selection,
        /// Return the dead letters too
        #[arg(long)]
        include_dlq: bool,
    },
    /// List or replay the messages that SQS consumers gave up on
    #[command(subcommand, after_help = "Examples:\n  hopgate dlq list\n  hopgate dlq replay billing")]
    Dlq(Dlq),
    /// Show who moved which queue, when and why
    #[command(after_help = "Example:\n  hopgate history 'billing.*'")]
    History {
        #[command(flatten)]
        selection: Selection,
    },
    /// List or replay the messages that could not be sent
    #[command(subcommand, after_help = "Examples:\n  hopgate parked list\n  hopgate parked replay --to billing")]
    Parked(Parked),
    /// Remove what hopgate added to the broker, once nothing needs it
    #[command(after_help = "Example:\n  hopgate finish --quiet-period 25h --purge-mirrors")]
    Finish {
        /// How long nothing must have been published over AMQP for the queues that have moved
        #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
        quiet_period: Duration,
        /// Delete mirror queues even if they still hold copies
        #[arg(long)]
        purge_mirrors: bool,
    },
    /// Write the mapping's JSON Schema, for editors
    #[command(after_help = "Example:\n  hopgate schema > hopgate.schema.json")]
    Schema,
    /// Write a shell's completion script
    #[command(after_help = "Example:\n  hopgate completions bash > ~/.local/share/bash-completion/completions/hopgate")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Selection {
    /// Names, or globs such as 'billing.*'
    #[arg(value_name = "QUEUE")]
    pub queues: Vec<String>,
    /// Only the queues whose team: is this
    #[arg(long)]
    pub team: Option<String>,
}

#[derive(Args)]
pub struct Promote {
    #[command(flatten)]
    pub selection: Selection,
    /// The goal
    #[arg(long, value_name = "STAGE", default_value = "100%", value_parser = step)]
    pub to: Stage,
    /// The stages on the way: shares, or mirror
    #[arg(long, value_name = "LIST", default_value = "5,25,50", value_delimiter = ',', value_parser = step)]
    pub steps: Vec<Stage>,
    /// The least time at each stage, the goal included
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub soak: Duration,
    /// How long a queue may wait at one stage, beyond its soak
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub timeout: Duration,
    /// First make the changes to the broker's policies that this needs
    #[arg(long)]
    pub fix_policies: bool,
}

#[derive(Subcommand)]
pub enum Dlq {
    /// Show dead letters, without their bodies
    List {
        #[command(flatten)]
        selection: Selection,
        /// The most to show of each queue
        #[arg(long, default_value_t = 10, value_name = "COUNT")]
        limit: usize,
    },
    /// Send dead letters to the side that handles their queue now
    Replay {
        #[command(flatten)]
        selection: Selection,
    },
}

#[derive(Args)]
pub struct Import {
    /// Add what is new to the mapping, in place, and keep its stages, settings and comments
    #[arg(long, conflicts_with_all = ["prefix", "region"])]
    pub update: bool,
    /// A definitions export, or - for standard input. Without it, the broker at $RABBITMQ_URL, or else the mapping's
    pub file: Option<PathBuf>,
    /// The virtual host; needed when there are several
    #[arg(long)]
    pub vhost: Option<String>,
    /// Only the queues that match this regular expression
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    pub queues: Option<Box<Regex>>,
    /// What every AWS name starts with [default: the virtual host's name]
    #[arg(long)]
    pub prefix: Option<String>,
    /// The form of the assessment, which goes to standard error
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
    /// Leave the queues that move as they are out of the assessment's table
    #[arg(long)]
    pub needs_work: bool,
    /// The AWS region, for the mapping and for quotas
    #[arg(long)]
    pub region: Option<String>,
    /// Messages a second into each queue, or into one [default: the live broker's]
    #[arg(long = "rate", value_name = "[QUEUE=]RATE", value_parser = named_number)]
    pub rates: Vec<(Option<String>, f64)>,
    /// The usual size of a message [default: the live broker's, or 1KiB]
    #[arg(long, value_name = "SIZE")]
    pub message_size: Option<bytesize::ByteSize>,
    /// US dollars for a million requests: sns, sqs or sqs_fifo; for FIFO topics, see the JSON assessment
    #[arg(long = "price", value_name = "NAME=USD", value_parser = named_number)]
    pub prices: Vec<(Option<String>, f64)>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Markdown,
    Json,
}

#[derive(Subcommand)]
pub enum Export {
    /// Topics, queues and subscriptions, for Terraform or OpenTofu
    Terraform(Ahead),
    /// Topics, queues and subscriptions, as a CloudFormation template
    Cloudformation {
        #[command(flatten)]
        ahead: Ahead,
        /// Only the topics and queues whose AWS names match, for a mapping that needs several stacks
        #[arg(long, value_name = "PATTERN", value_parser = pattern)]
        only: Option<Box<Regex>>,
    },
    /// Least-privilege policies: for the gateway, for the other commands, and for a team's programs
    #[command(
        after_help = "Examples:\n  hopgate export iam --role run\n  hopgate export iam --role consumer --team payments"
    )]
    Iam {
        /// Write only this one, as a bare policy document
        #[arg(long, value_parser = ["run", "apply", "consumer", "producer"])]
        role: Option<String>,
        /// For a consumer or a producer: the queues [default: all]
        #[command(flatten)]
        selection: Selection,
        /// The AWS account's id [default: aws.account, or any]
        #[arg(long)]
        account: Option<String>,
    },
    /// The statement that the policy of aws.kms_key needs
    KeyPolicy,
    /// The RabbitMQ policies that the mapped queues need, as definitions to import. It reads the broker
    Policies,
}

#[derive(Args)]
pub struct Ahead {
    /// Also what every queue will need at this stage; can be repeated
    #[arg(long = "stage", value_name = "STAGE", value_parser = stage)]
    pub stages: Vec<Stage>,
    /// Also CloudWatch alarms on failed deliveries and on dead letters
    #[arg(long)]
    pub alarms: bool,
    /// An SNS topic that the alarms notify; can be repeated
    #[arg(long = "notify", value_name = "ARN", requires = "alarms")]
    pub notified: Vec<String>,
}

#[derive(Args)]
pub struct Run {
    /// First create what is missing. No existing stage is changed
    #[arg(long)]
    pub apply: bool,
    /// Where to serve the probes, the metrics and the board
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9670", env = "HOPGATE_LISTEN", value_parser = address)]
    pub listen: SocketAddr,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "HOPGATE_LOG")]
    pub log_level: tracing::Level,
}

#[derive(Subcommand)]
pub enum Parked {
    /// Show parked messages and their reasons, without their bodies
    List {
        #[arg(long, default_value_t = 100, value_name = "COUNT")]
        limit: usize,
    },
    /// Send each parked message to the queues that missed it
    Replay {
        /// The queue for messages that no binding explains
        #[arg(long, value_name = "QUEUE")]
        to: Option<String>,
    },
}

/// A stage past `rabbitmq`. A bare number is a share.
fn step(text: &str) -> Result<Stage, String> {
    let text = text.trim();
    let stage = if text.ends_with(|c: char| c.is_ascii_digit()) { stage(&format!("{text}%")) } else { stage(text) }?;
    if stage == Stage::RabbitMq {
        Err("a promotion goes forwards; `hopgate rollback` goes back".into())
    } else {
        Ok(stage)
    }
}

pub fn stage(text: &str) -> Result<Stage, String> {
    text.parse().map_err(|error: String| error.replace('\n', "; "))
}

fn duration(text: &str) -> Result<Duration, String> {
    crate::flow::duration::parse(text).map_err(|error| error.replace('\n', "; "))
}

fn pattern(text: &str) -> Result<Box<Regex>, String> {
    Regex::new(text)
        .map(Box::new)
        .map_err(|error| format!("{error}; write a regular expression, such as '^billing\\.'"))
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.replace("localhost", "127.0.0.1")
        .parse()
        .map_err(|_| "write an address and a port, such as 127.0.0.1:9670 or 0.0.0.0:9670")
}

fn named_number(text: &str) -> Result<(Option<String>, f64), &'static str> {
    let (name, number) = text.rsplit_once('=').map_or((None, text), |(name, number)| (Some(name.into()), number));
    let number = number.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    Ok((name, number.ok_or("write a number that is not negative, with a point for decimals")?))
}
