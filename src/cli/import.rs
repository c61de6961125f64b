//! `import`: a mapping on standard output, and the assessment on standard error.

use std::path::Path;

use serde_json::json;

use super::{
    Context, Exit,
    args::{Format, Import},
    bad_input, env, markdown, read_text, render,
};
use crate::{
    assess::{Assessment, Prices, Traffic, Update, mapping_text},
    mapping::{Mapping, legalise, shorten, suggest, with_additions},
    plan::Names,
    rabbitmq::Broker,
    topology::{Definitions, MAX_EXPORT_BYTES, Topology},
};

const EXPORT: &str =
    "give the JSON from the management UI's Export definitions, or from `rabbitmqctl export_definitions FILE`";
const LIVE: &str = "rabbitmq:\n  url: ${RABBITMQ_URL}\n  management_url: ${RABBITMQ_MANAGEMENT_URL:-}\n";

fn from_file(path: &Path, vhost: Option<&str>) -> anyhow::Result<Topology> {
    let (text, file) = (read_text(path, MAX_EXPORT_BYTES, EXPORT)?, path.display());
    let text = text.trim_start_matches('\u{feff}');
    let definitions: Definitions = serde_json::from_str(text)
        .map_err(|error| bad_input(format!("{file} is not a definitions export: {error}"), EXPORT))?;
    if definitions.queues.is_none() && definitions.exchanges.is_none() && definitions.vhosts.is_none() {
        return Err(bad_input(format!("{file} lists no virtual hosts, queues or exchanges"), EXPORT));
    }
    let names = definitions.vhost_names();
    let vhost = match (vhost, names.first()) {
        (Some(vhost), _) if names.is_empty() || names.contains(vhost) => vhost,
        (None, first) if names.len() <= 1 => first.copied().unwrap_or("/"),
        (Some(vhost), _) => {
            return Err(bad_input(format!("{file} has no virtual host {vhost:?}"), format!("choose one of {names:?}")));
        }
        (None, _) => {
            return Err(bad_input(
                format!("{file} has several virtual hosts: {names:?}"),
                "choose one with --vhost; each gets a mapping of its own",
            ));
        }
    }
    .to_owned();
    Ok(definitions.topology(&vhost))
}

async fn from_broker(context: &Context, vhost: Option<&str>, is_update: bool) -> anyhow::Result<Topology> {
    let mut settings = match env("RABBITMQ_URL") {
        _ if is_update => context.mapping()?.rabbitmq,
        Some(_) => {
            Mapping::parse("$RABBITMQ_URL", LIVE, &env)
                .map_err(|error| bad_input(format!("{}: {}", error.place, error.problem.cause), &error.problem.remedy))?
                .rabbitmq
        }
        // A shell's `>` has emptied the file that is about to be written.
        None if context.config.metadata().is_ok_and(|file| file.len() > 0) => context.mapping()?.rabbitmq,
        None => {
            return Err(bad_input("there is nothing to import from", "name a definitions export, or set RABBITMQ_URL"));
        }
    };
    settings.recorded_vhost.take_if(|_| vhost.is_some() && !is_update);
    vhost.inspect(|vhost| settings.nodes.iter_mut().for_each(|node| node.vhost = (*vhost).into()));
    let management = Broker::new(&settings, Names::default())?.management;
    let mut topology = management.current_topology().await?;
    topology.clients = management.clients().await?;
    Ok(topology)
}

fn traffic(args: &Import, topology: &Topology) -> anyhow::Result<Traffic> {
    let mut traffic = Traffic {
        message_bytes: args.message_size.map(|size| size.as_u64()),
        region: args.region.clone(),
        ..Traffic::default()
    };
    for (queue, rate) in &args.rates {
        match queue {
            None => traffic.default_rate = Some(*rate),
            Some(queue) if topology.queues.contains_key(queue) => _ = traffic.rates.insert(queue.clone(), *rate),
            Some(queue) => {
                return Err(bad_input(
                    format!("--rate names no queue: {queue:?}"),
                    suggest(queue, topology.queues.keys().map(String::as_str), "use its RabbitMQ name".into()),
                ));
            }
        }
    }
    let mut prices = json!(Prices::default());
    args.prices.iter().for_each(|(name, price)| prices[name.as_deref().unwrap_or_default()] = json!(price));
    traffic.prices = serde_json::from_value(prices)
        .map_err(|error| bad_input(format!("--price: {error}"), "write it like --price sqs=0.40"))?;
    Ok(traffic)
}

fn update(context: &Context, update: &Update) -> anyhow::Result<Exit> {
    let (file, lines) = (context.config.display(), render::update(update));
    let cost = update.cost.as_ref().map(|cost| render::cost(cost) + "\n").unwrap_or_default();
    if update.is_empty() {
        return context.out.result(update, || format!("{cost}{file} has everything already."));
    }
    let by_hand = |why: String| {
        bad_input(format!("{file} was left as it is, because {why}"), format!("add these yourself:\n{lines}"))
    };
    update.layout.validate().map_err(|(name, problem)| by_hand(format!("of {name:?}: {}", problem.cause)))?;
    let edited = with_additions(&context.mapping_text()?, &update.additions, &update.layout, &env);
    context.write_mapping(
        &edited.ok_or_else(|| by_hand("an entry that must change is shared through an anchor".into()))?,
    )?;
    context.out.result(update, || format!("{lines}{cost}Added to {file}. Next: hopgate plan"))
}

pub async fn import(context: &Context, args: Import) -> anyhow::Result<Exit> {
    let (vhost, out) = (args.vhost.as_deref(), &context.out);
    let mapped = args.update.then(|| context.mapping()).transpose()?;
    let topology = match &args.file {
        Some(path) => from_file(path, vhost.or(mapped.as_ref().map(|mapped| mapped.rabbitmq.vhost())))?,
        None => from_broker(context, vhost, args.update).await?,
    };
    let own_prefix = Some(legalise(topology.vhost.trim_matches('/')))
        .filter(|name| !name.is_empty())
        .map(|name| shorten(&name, 20) + "-");
    let prefix = mapped
        .as_ref()
        .map(|mapped| mapped.layout.prefix.clone())
        .or(args.prefix.clone())
        .or(own_prefix)
        .unwrap_or_default();
    let traffic = traffic(&args, &topology)?;
    let assessment = Assessment::new(&topology, args.queues.as_deref(), &prefix, &traffic).map_err(super::BadInput)?;
    if args.queues.is_some() && assessment.queues.is_empty() {
        return Err(bad_input("no queue matches --queues", "write a regular expression, such as '^billing\\.'"));
    }
    if let Some(mapped) = mapped {
        return update(context, &Update::new(&mapped.layout, &assessment, &topology, &traffic));
    }
    let text = mapping_text(&assessment, args.region.as_deref());
    // Catches a bad --prefix or --region. The queues need no second look.
    let settings = &text[..text.find("\nexchanges:").unwrap_or(text.len())];
    Mapping::parse("", settings, &|name| (name == "RABBITMQ_URL").then(|| "amqp://localhost".into()))
        .map_err(|error| bad_input(format!("{}: {}", error.place, error.problem.cause), &error.problem.remedy))?;
    out.raw(&text)?;
    match args.format {
        format if out.json || format == Format::Json => out.aside(&serde_json::to_string_pretty(&assessment)?),
        Format::Markdown => out.aside(&markdown::assessment(&assessment, args.needs_work)),
        _ => out.aside(&render::assessment(&assessment, args.needs_work)),
    }
    Ok(Exit::Done)
}
