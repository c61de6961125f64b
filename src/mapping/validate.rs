//! The checks that need more than one value.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use super::{Binding, ExchangeKind, Fault, Layout, Mapping, Paths, Producers, Queue, Stage, suggest, tags};
use crate::{
    attribute,
    contract::{SNS_MAX_BYTES, SQS_MAX_BYTES, is_name_char},
    envelope::FREE_ATTRIBUTES,
};

const MAX_AMQP_TEXT: usize = 255;
const MAX_PREFIX: usize = 40;
/// Keeps a binding well inside one AMQP frame.
const MAX_BINDING_BYTES: usize = 16 * 1024;

/// A fault, with the keys that lead to it.
type Checked = Result<(), (Vec<String>, Fault)>;

fn fail(path: &[&str], cause: impl Into<String>, remedy: impl Into<String>) -> Checked {
    Err((path.iter().map(|&step| step.into()).collect(), Fault::new(cause, remedy)))
}

pub(super) fn mapping(mapping: &Mapping) -> Checked {
    settings(mapping)?;
    account(mapping)?;
    layout(&mapping.layout)
}

pub(super) fn layout(layout: &Layout) -> Checked {
    for (name, exchange) in &layout.exchanges {
        named(["exchanges", name], exchange.name.as_deref())?;
        bindings(layout, ["exchanges", name], &exchange.bindings)?;
        if !(SNS_MAX_BYTES..=SQS_MAX_BYTES).contains(&(exchange.max_message_size as usize)) {
            fail(
                &["exchanges", name, "max_message_size"],
                "this is outside what hopgate sets on a topic",
                "use 256 KiB to 1 MiB",
            )?;
        }
        if let Some(alternate) = &exchange.alternate {
            known_exchange(layout, &["exchanges", name, "alternate"], alternate)?;
        }
    }
    for (name, spec) in &layout.queues {
        named(["queues", name], spec.name.as_deref())?;
        bindings(layout, ["queues", name], &spec.bindings)?;
        queue(name, spec)?;
        if let Some(problem) = tags::refusal(&layout.tags_of(spec)) {
            fail(&["queues", name, "tags"], problem.cause, problem.remedy)?;
        }
    }
    if let Some((name, problem)) = Paths::too_tangled(layout) {
        fail(&["exchanges", name], problem.cause, problem.remedy)?;
    }
    pins(layout)?;
    collisions(layout)?;
    stages(layout)
}

fn settings(mapping: &Mapping) -> Checked {
    let (prefix, gateway) = (&mapping.layout.prefix, &mapping.gateway);
    if prefix.len() > MAX_PREFIX || !prefix.chars().all(is_name_char) {
        return fail(
            &["aws", "prefix"],
            "AWS names cannot start with this",
            format!("use up to {MAX_PREFIX} letters, digits, - and _"),
        );
    }
    if mapping
        .aws
        .region
        .as_ref()
        .is_some_and(|region| region.is_empty() || !region.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')))
    {
        return fail(&["aws", "region"], "this is not a region", "write it like eu-west-1");
    }
    for (path, value) in [
        (&["rabbitmq", "timeout"][..], mapping.rabbitmq.timeout),
        (&["aws", "connect_timeout"], mapping.aws.connect_timeout),
        (&["aws", "attempt_timeout"], mapping.aws.attempt_timeout),
        (&["gateway", "retry", "initial"], gateway.retry.initial),
        (&["gateway", "retry", "max"], gateway.retry.max),
        (&["gateway", "breaker", "open_for"], gateway.breaker.open_for),
        (&["gateway", "breaker", "slow_call"], gateway.breaker.slow_call),
        (&["gateway", "dedup", "window"], gateway.dedup.window),
    ] {
        if value.is_zero() {
            return fail(path, "this cannot be zero", "give a longer time, or leave the key out");
        }
    }
    if mapping.rabbitmq.tls.cert_file.is_some() != mapping.rabbitmq.tls.key_file.is_some() {
        return fail(
            &["rabbitmq", "tls"],
            "a client certificate needs its key",
            "give both cert_file and key_file, or neither",
        );
    }
    let bucket_name = |name: &String| {
        (3..=63).contains(&name.len()) && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'))
    };
    if !mapping.aws.bucket.iter().all(bucket_name) {
        return fail(
            &["aws", "bucket"],
            "this is not a bucket's name",
            "write the name alone, without s3:// or a path",
        );
    }
    if !gateway.breaker.can_open() {
        return fail(
            &["gateway", "breaker", "window"],
            "the window holds fewer calls than min_calls",
            "widen it, or lower min_calls",
        );
    }
    Ok(())
}

fn account(Mapping { aws, layout, .. }: &Mapping) -> Checked {
    if aws.account.as_ref().is_some_and(|id| id.len() != 12 || !id.bytes().all(|byte| byte.is_ascii_digit())) {
        return fail(&["aws", "account"], "this is not an account's id", "write its 12 digits, with no dashes");
    }
    if let Some(problem) = tags::refusal(&layout.tags) {
        return fail(&["aws", "tags"], problem.cause, problem.remedy);
    }
    let Some(key) = &layout.kms_key else { return Ok(()) };
    if key.contains("alias/aws/") {
        let remedy = "use a key of your own, or leave kms_key out, and SQS encrypts with its own";
        return fail(&["aws", "kms_key"], "SNS cannot deliver to a queue under a key that AWS manages", remedy);
    }
    let is_id = key.trim_start_matches("mrk-").chars().all(|c| c.is_ascii_hexdigit() || c == '-') && key.len() >= 32;
    let is_named =
        key.starts_with("alias/") || key.starts_with("arn:") && (key.contains(":key/") || key.contains(":alias/"));
    if !(is_id || is_named) || !key.chars().all(|c| is_name_char(c) || ":/".contains(c)) {
        return fail(&["aws", "kms_key"], "this is not a KMS key", "write its ARN, its id, or alias/NAME");
    }
    Ok(())
}

fn is_amqp_text(text: &str) -> bool {
    text.len() <= MAX_AMQP_TEXT && !text.contains('\0')
}

impl Layout {
    /// Whether a mapping can have a queue or exchange of this name.
    pub fn can_name(name: &str) -> bool {
        named(["", name], None).is_ok() && name != "<<"
    }
}

impl Binding {
    /// Whether AMQP and a mapping can both carry it.
    pub fn fits(&self) -> bool {
        let names = self.headers.iter().flat_map(BTreeMap::keys);
        let small = self
            .headers
            .as_ref()
            .is_none_or(|headers| serde_json::json!(headers).to_string().len() <= MAX_BINDING_BYTES);
        small
            && Layout::can_name(&self.exchange)
            && names.clone().chain(&self.key).all(|text| is_amqp_text(text))
            && names.into_iter().all(|name| name != "<<")
    }
}

fn amqp_text(path: &[&str], text: &str) -> Checked {
    if !is_amqp_text(text) {
        return fail(
            path,
            format!("AMQP allows {MAX_AMQP_TEXT} bytes here, and no NUL"),
            "write it as the broker has it",
        );
    }
    Ok(())
}

fn named(path: [&str; 2], aws_name: Option<&str>) -> Checked {
    amqp_text(&path, path[1])?;
    if path[1].is_empty() {
        return fail(
            &path,
            "the name is empty",
            "remove it; a queue fed through the default exchange needs no bindings",
        );
    }
    if path[1].starts_with("hopgate.") {
        return fail(&path, "names that start with \"hopgate.\" are hopgate's own", "remove it from the mapping");
    }
    if aws_name.is_some_and(|name| name.is_empty() || !name.chars().all(is_name_char)) {
        return fail(
            &[path[0], path[1], "name"],
            "AWS does not allow this name",
            "use letters, digits, - and _; hopgate adds .fifo itself",
        );
    }
    Ok(())
}

fn known_exchange(layout: &Layout, path: &[&str], name: &str) -> Checked {
    match name {
        _ if layout.exchanges.contains_key(name) => Ok(()),
        "" | "amq.default" => {
            fail(path, "nothing is bound to the default exchange", "remove this; a work queue needs no bindings")
        }
        _ => {
            let remedy = suggest(
                name,
                layout.exchanges.keys().map(String::as_str),
                "add it under exchanges:, with its type".into(),
            );
            fail(path, format!("the exchange {name:?} is not in the mapping"), remedy)
        }
    }
}

fn bindings(layout: &Layout, owner: [&str; 2], bindings: &[Binding]) -> Checked {
    for (index, binding) in bindings.iter().enumerate() {
        let index = index.to_string();
        let at = |key| [owner[0], owner[1], "bindings", &index, key];
        known_exchange(layout, &at("exchange"), &binding.exchange)?;
        let kind = &layout.exchanges[&binding.exchange].kind;
        let about = || format!("{:?} is a {kind} exchange", binding.exchange);
        if !binding.fits() {
            let cause = format!(
                "a key or a header's name is over {MAX_AMQP_TEXT} bytes or has a NUL, or the headers are over {MAX_BINDING_BYTES} bytes"
            );
            fail(&at(""), cause, "write the binding as the broker has it")?;
        }
        match (kind, &binding.key, &binding.headers) {
            (ExchangeKind::Headers, _, None) => {
                fail(&at("key"), about() + ", and this binding has no headers", "add headers: {name: value}")?
            }
            (ExchangeKind::Headers, _, Some(headers)) if headers.contains_key("x-match") => {
                fail(&at("headers"), "x-match is not a header", "write it beside headers:, as in match: any")?;
            }
            (ExchangeKind::Headers, ..) => {}
            _ if binding.headers.is_some() || binding.mode.is_some() => {
                fail(
                    &at("headers"),
                    about() + ", which ignores headers",
                    "remove match: and headers:, or correct the exchange's type",
                )?;
            }
            (ExchangeKind::Direct | ExchangeKind::Topic, None, _) => fail(
                &at("key"),
                about() + ", and this binding has no key",
                r#"add key:, or key: "" for the empty key"#,
            )?,
            _ => {}
        }
    }
    Ok(())
}

fn queue(name: &str, queue: &Queue) -> Checked {
    let at = |key| ["queues", name, key];
    if !(1..=1000).contains(&queue.max_receives) {
        return fail(&at("max_receives"), "SQS does not allow this count", "use 1 to 1000");
    }
    if !(Queue::MIN_RETENTION..=Queue::MAX_RETENTION).contains(&queue.retention) {
        return fail(&at("retention"), "SQS does not allow this retention", "use 1m to 14d");
    }
    if queue.visibility_timeout > Queue::MAX_VISIBILITY || queue.visibility_timeout.subsec_nanos() > 0 {
        return fail(&at("visibility_timeout"), "SQS does not allow this timeout", "use whole seconds, up to 12h");
    }
    if queue.linger.is_some_and(|linger| linger.0 > Queue::MAX_LINGER) {
        return fail(&at("linger"), "this is too long", "use up to 5s");
    }
    if !(Duration::from_secs(1)..=Duration::from_secs(24 * 3600)).contains(&queue.health.patience) {
        return fail(&["queues", name, "health", "patience"], "this is too short or too long", "use 1s to 24h");
    }
    match queue.pin_headers.iter().find(|header| !attribute::suits_header(header)) {
        Some(header) => fail(
            &at("pin_headers"),
            format!("a header named {header:?} cannot be an attribute: AWS forbids the name, or it is taken"),
            "remove it; consumers find that header in hopgate_amqp",
        ),
        None => Ok(()),
    }
}

/// One SNS entry serves all the queues of an exchange, so their pins share its attributes.
fn pins(layout: &Layout) -> Checked {
    let mut by_exchange: BTreeMap<&str, BTreeSet<&String>> = BTreeMap::new();
    for (name, queue) in &layout.queues {
        let shared = queue.bindings.iter().map(|binding| {
            let pinned = by_exchange.entry(&binding.exchange).or_default();
            pinned.extend(&queue.pin_headers);
            pinned.len()
        });
        let most = shared.chain([queue.pin_headers.len()]).max().unwrap_or_default();
        if most > FREE_ATTRIBUTES {
            let remedy = format!("pin at most {FREE_ATTRIBUTES} among all the queues of an exchange");
            return fail(
                &["queues", name, "pin_headers"],
                format!("{most} pinned headers do not fit in a message's attributes"),
                remedy,
            );
        }
    }
    Ok(())
}

fn collisions(layout: &Layout) -> Checked {
    let exchanges = layout.exchanges.keys().map(|name| (["exchanges", name], layout.exchange_claims(name)));
    let queues = layout.queues.keys().map(|name| (["queues", name], layout.queue_claims(name)));
    let mut owners = HashMap::new();
    for (path, claims) in exchanges.chain(queues) {
        for claim in claims {
            if let Some(other) = owners.insert(claim.clone(), path[1]) {
                let (service, aws_name) = claim;
                return fail(
                    &path,
                    format!("{other:?} and {:?} would both be {aws_name:?} in {service}", path[1]),
                    "give one of them another AWS name with name:",
                );
            }
        }
    }
    Ok(())
}

fn stages(layout: &Layout) -> Checked {
    let paths = Paths::new(layout);
    let any_native = layout.exchanges.values().any(|exchange| exchange.producers == Producers::Native);
    for (name, queue) in &layout.queues {
        let at = ["queues", name, "stage"];
        let obstacle = match queue.stage {
            Stage::Mirror if queue.bindings.is_empty() => Some("it has no bindings to copy from".into()),
            Stage::Mirror => paths.untappable(queue),
            Stage::Sqs => paths.take_only(queue),
            _ => None,
        };
        if let Some(why) = obstacle {
            return fail(
                &at,
                format!("{name:?} cannot be at {}: {why}", queue.stage),
                "use a share or 100%, which take from the queue itself",
            );
        }
        if matches!(queue.stage, Stage::Share(..100)) && layout.order(queue).is_some() {
            return fail(
                &at,
                "a share would split an ordered queue between two sets of consumers",
                "stop the old consumers and go to 100%",
            );
        }
        let sources = if any_native { paths.native_obstacles(name) } else { BTreeMap::new() };
        for (source, unfit) in
            sources.into_iter().filter(|(source, _)| layout.exchanges[*source].producers == Producers::Native)
        {
            if let Some(why) = unfit {
                let cause = format!("native producers could not reach the queue {name:?}: {why}");
                return fail(
                    &["exchanges", source, "producers"],
                    cause,
                    "change its bindings, or use inbound: true for these producers",
                );
            }
            if queue.stage < Stage::FULL {
                return fail(
                    &at,
                    format!("the producers of {source:?} are native, so RabbitMQ no longer gets its messages"),
                    "use 100% or sqs; to go back, first return those producers to RabbitMQ and apply producers: rabbitmq",
                );
            }
        }
    }
    Ok(())
}
