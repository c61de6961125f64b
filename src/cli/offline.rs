//! The commands that need only the mapping.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    Context, Exit, bad_input,
    render::{count, findings},
};
use crate::{
    envelope::Identity,
    mapping::{Hop, Paths, suggest},
    message::{Message, Property, Value},
    plan::{Finding, Resources, quota_warnings},
    routing::{Scalar, native_attributes},
};

pub fn check(context: &Context, deny_warnings: bool) -> anyhow::Result<Exit> {
    let layout = context.mapping()?.layout;
    let (paths, warnings) = (Paths::new(&layout), quota_warnings(&layout));
    let notes: Vec<_> = layout
        .queues
        .keys()
        .flat_map(|name| paths.limits(name).into_iter().map(move |limit| Finding::new(name, limit, "")))
        .collect();
    let (exchanges, queues) = (layout.exchanges.len(), layout.queues.len());
    let subscriptions = Resources::of(&layout, &[]).subscriptions.len();
    let value = json!({"valid": true, "exchanges": exchanges, "queues": queues, "subscriptions": subscriptions, "notes": notes, "warnings": warnings});
    context.out.result(&value, || {
        let counts =
            [count(exchanges, "exchange"), count(queues, "queue"), count(subscriptions, "subscription")].join(", ");
        format!(
            "{}{}{} is valid: {counts}.",
            findings("note", &notes),
            findings("warning", &warnings),
            context.config.display()
        )
    })?;
    Ok(Exit::check(!deny_warnings || warnings.is_empty()))
}

/// `ids` are the message id and the correlation id.
pub fn message(key: String, headers: &[String], body: String, ids: [Option<String>; 2]) -> anyhow::Result<Message> {
    let (mut message, mut copies) =
        (Message { routing_key: key.into(), body: body.into(), ..Message::default() }, Vec::new());
    for (property, id) in [Property::MessageId, Property::CorrelationId].into_iter().zip(ids) {
        id.inspect(|id| message.set_text(property, id));
    }
    for header in headers {
        let malformed = || {
            bad_input(
                format!("cannot read the header {header:?}"),
                "write -H name=text, or -H name:=5 for a number, true or false",
            )
        };
        let (name, text) = header.split_once('=').ok_or_else(malformed)?;
        match name.strip_suffix(':') {
            Some(name) => message.add_header(
                name.to_owned().into(),
                serde_json::from_str::<Scalar>(text).map_err(|_| malformed())?.to_value(),
            ),
            None if name == "CC" || name == "BCC" => copies.push(Value::text(text)),
            None => message.add_header(name.to_owned().into(), Value::text(text)),
        }
    }
    if !copies.is_empty() {
        message.add_header("CC".into(), Value::Array(copies));
    }
    Ok(message)
}

pub fn route(context: &Context, exchange: &str, message: &Message) -> anyhow::Result<Exit> {
    let (layout, key) = (context.mapping()?.layout, String::from_utf8_lossy(&message.routing_key));
    let paths = Paths::new(&layout);
    let (hops, attributes) = match exchange {
        "" | "amq.default" => {
            let named = layout.queues.keys().filter(|name| message.routing_keys().any(|key| key == name.as_bytes()));
            let hops = named.map(|name| Hop {
                exchange: String::new(),
                to: name.clone(),
                to_queue: true,
                because: "its name".into(),
            });
            (hops.collect(), Err("the default exchange has no topic: send to the SQS queue itself".into()))
        }
        _ if layout.exchanges.contains_key(exchange) => {
            let hops = paths
                .route(exchange, message)
                .map_err(|why| bad_input(why, "its queues are served by take, which needs no evaluation"))?;
            (hops, native_attributes(&paths.rules_after(exchange), message))
        }
        _ => {
            return Err(bad_input(
                format!("the mapping has no exchange {exchange:?}"),
                suggest(exchange, layout.exchanges.keys().map(String::as_str), "add it under exchanges:".into()),
            ));
        }
    };
    let queues: BTreeSet<_> = hops.iter().filter(|hop| hop.to_queue).map(|hop| &hop.to).collect();
    let missed = queues.iter().filter_map(|name| {
        Some(Finding::new(
            name,
            format!("a native producer would not reach it: {}", paths.native_obstacles(name).remove(exchange)??),
            "",
        ))
    });
    let notes: Vec<_> = attributes
        .as_ref()
        .err()
        .map(|why| Finding::new("native producers", why, ""))
        .into_iter()
        .chain(missed)
        .collect();
    let topic = layout.exchanges.contains_key(exchange).then(|| layout.topic_name(exchange));
    let group = layout.exchanges.get(exchange).and_then(|exchange| exchange.order()).map(|order| order.group(message));
    // A new one each time: SNS drops a message whose id it has seen in the last five minutes.
    let deduplication_id = group.as_ref().map(|_| Identity::unique().delivery_id(()));
    let value = json!({
        "queues": queues,
        "attributes": attributes.as_ref().ok(),
        "topic": topic,
        "group_id": group,
        "deduplication_id": deduplication_id,
        "hops": hops,
        "notes": notes,
    });
    context.out.result(&value, || {
        let hop = |Hop { exchange, to, to_queue, because }: &Hop| match layout.queues.get(to).filter(|_| *to_queue) {
            Some(queue) => format!("{exchange} -> {to} (at {}): {because}\n", queue.stage),
            None => format!("{exchange} -> exchange {to}: {because}\n"),
        };
        let mut text: String = hops.iter().map(hop).collect();
        if queues.is_empty() {
            text += &format!("No mapped queue gets {key:?} from {exchange:?}.\n");
        }
        if let Some((topic, attributes)) = topic.zip(attributes.ok()) {
            text += &format!("A native producer publishes to {topic} with the attributes {}\n", json!(attributes));
            text.extend(group.iter().map(|group| {
                format!("It sets MessageGroupId to {group:?}, and a new MessageDeduplicationId for each message.\n")
            }));
        }
        text + &findings("note", &notes)
    })
}
