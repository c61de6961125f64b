//! The layout that mirrors a topology.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use crate::{
    envelope::OrderBy,
    format::{Format, Recognition, delivers_delayed},
    mapping::{Binding, Exchange, Layout, Queue, legalise},
    plan::Finding,
    topology::{BindingInfo, QueueInfo, Topology, is_ours},
};

/// With `all_exchanges`, also those that feed none of the queues.
pub fn layout(
    topology: &Topology,
    queues: &[&QueueInfo],
    all_exchanges: bool,
    prefix: &str,
    retry_delay: impl Fn(&str) -> Option<Duration>,
) -> (Layout, Vec<Finding>) {
    let (mut layout, mut warnings) = (Layout { prefix: prefix.into(), ..Layout::default() }, Vec::new());
    let mut bindings = |name: &str, real: &[BindingInfo]| {
        let (mut mapped, mut seen) = (Vec::new(), HashSet::new());
        for binding in real.iter().filter(|binding| !is_ours(&binding.source) && !delivers_delayed(&binding.source)) {
            let made = topology.rule(binding).map(|rule| (Binding::new(&binding.source, &rule), rule));
            match made.and_then(
                |(made, rule)| if made.fits() { Ok((made, rule)) } else { Err("it is beyond AMQP's limits".into()) },
            ) {
                Ok((made, rule)) => mapped.extend(seen.insert((made.exchange.clone(), rule)).then_some(made)),
                Err(why) => warnings.push(Finding::new(
                    name,
                    format!("its binding on {:?} was left out: {why}", binding.source),
                    "",
                )),
            }
        }
        mapped
    };
    for queue in queues.iter().filter(|queue| !queue.is_temporary() && Layout::can_name(&queue.name)) {
        if topology.machinery(queue).is_some() {
            continue;
        }
        layout.queues.insert(
            queue.name.clone(),
            Queue {
                bindings: bindings(&queue.name, topology.bindings_of(&queue.name)),
                ..settings(topology, queue, prefix, retry_delay(&queue.name))
            },
        );
    }

    let mut falls_back: HashMap<&str, Vec<String>> = HashMap::new();
    topology
        .exchanges
        .keys()
        .for_each(|name| _ = topology.alternate(name).map(|to| falls_back.entry(to).or_default().push(name.clone())));
    let used = layout.queues.values().flat_map(|queue| &queue.bindings).map(|binding| &binding.exchange);
    let of_machinery = topology.queues.values().filter(|queue| topology.machinery(queue).is_some());
    let of_machinery: HashSet<_> =
        of_machinery.flat_map(|queue| topology.bindings_of(&queue.name)).map(|binding| &binding.source).collect();
    let is_machinery = |name: &String| {
        of_machinery.contains(name)
            || delivers_delayed(name)
            || topology.machinery(&QueueInfo { name: name.clone(), ..QueueInfo::default() }).is_some()
    };
    let unused =
        topology.exchanges.keys().filter(|name| all_exchanges && !name.starts_with("amq.") && !is_machinery(name));
    let mut todo = Vec::from_iter(used.chain(unused).collect::<BTreeSet<_>>().into_iter().cloned());
    while let Some(name) = todo.pop() {
        if let Some(kind) =
            topology.kind(&name).filter(|_| Layout::can_name(&name) && !layout.exchanges.contains_key(&name))
        {
            let exchange = Exchange { bindings: bindings(&name, topology.feeders_of(&name)), ..Exchange::new(kind) };
            todo.extend(
                exchange
                    .bindings
                    .iter()
                    .map(|binding| binding.exchange.clone())
                    .chain(falls_back.remove(name.as_str()).unwrap_or_default()),
            );
            layout.exchanges.insert(name, exchange);
        }
    }
    let mapped: BTreeSet<_> = layout.exchanges.keys().cloned().collect();
    for (name, exchange) in &mut layout.exchanges {
        exchange.alternate = topology.alternate(name).filter(|to| mapped.contains(*to)).map(Into::into);
    }

    let lost_queues =
        topology.queue_bindings.keys().filter(|name| !topology.queues.contains_key(*name)).map(|name| (name, "queue"));
    let lost_exchanges =
        topology.exchange_bindings.keys().filter(|name| topology.kind(name).is_none()).map(|name| (name, "exchange"));
    warnings.extend(lost_queues.chain(lost_exchanges).map(|(name, what)| {
        Finding::new(name, format!("bindings lead to this {what}, which is not declared; they were left out"), "")
    }));
    name_apart(&mut layout, &Layout::default());
    (layout, warnings)
}

fn settings(topology: &Topology, real: &QueueInfo, prefix: &str, retry_delay: Option<Duration>) -> Queue {
    let (settings, mut queue) = (topology.settings(real), Queue::default());
    if let Some(delay) = retry_delay {
        queue.visibility_timeout =
            Duration::from_secs(delay.as_secs_f64().ceil() as u64).clamp(Duration::from_secs(1), Queue::MAX_VISIBILITY);
    }
    if let Some((framework, Recognition::Surely)) = topology.framework(real) {
        queue.format = Format::of(framework);
        queue.name =
            Some(legalise(&(framework.sqs_name)(prefix, &real.name))).filter(|name| *name != legalise(&real.name));
        queue.visibility_timeout = framework.visibility_timeout.unwrap_or(queue.visibility_timeout);
        queue.max_receives = framework.max_receives.unwrap_or(queue.max_receives);
    }
    if settings.single_active_consumer() {
        queue.order_by = Some(OrderBy::Queue);
    }
    if let Some(limit) = settings.number("delivery-limit") {
        queue.max_receives = limit.saturating_add(1).min(1000) as u32;
    }
    // SQS drops what outlives its retention, so a TTL that dead-letters must not become one.
    if let Some(millis) = settings.number("message-ttl").filter(|_| settings.text("dead-letter-exchange").is_none()) {
        queue.retention =
            Duration::from_secs((millis as u64).div_ceil(1000)).clamp(Queue::MIN_RETENTION, Queue::MAX_RETENTION);
    }
    queue
}

/// Gives `name:` to whatever would collide, and is not in `settled`. It depends on the RabbitMQ name
/// alone, so it is stable.
pub fn name_apart(layout: &mut Layout, settled: &Layout) {
    let exchanges = layout.exchanges.keys().map(|name| (false, name.clone()));
    let mut all: Vec<_> = exchanges.chain(layout.queues.keys().map(|name| (true, name.clone()))).collect();
    // A name that is legal as it is keeps it.
    let is_settled = |is_queue, name: &String| {
        if is_queue { settled.queues.contains_key(name) } else { settled.exchanges.contains_key(name) }
    };
    all.sort_by_cached_key(|(is_queue, name)| (!is_settled(*is_queue, name), legalise(name) != *name));
    let mut taken = HashSet::new();
    for (is_queue, name) in all {
        let claims =
            |layout: &Layout| if is_queue { layout.queue_claims(&name) } else { layout.exchange_claims(&name) };
        if claims(layout).iter().any(|claim| taken.contains(claim)) {
            let own = Some(format!("{}-{}", legalise(&name), &crate::hex_digest(&name)[..6]));
            match is_queue {
                true => layout.queues.entry(name.clone()).or_default().name = own,
                false => _ = layout.exchanges.get_mut(&name).map(|exchange| exchange.name = own),
            }
        }
        taken.extend(claims(layout));
    }
}
