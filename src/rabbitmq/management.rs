//! The few calls to the management API that hopgate needs.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use percent_encoding::percent_decode_str;
use reqwest::{Certificate, Client, Identity, Method, RequestBuilder, StatusCode, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use url::Url;

use super::connect::Pems;
use crate::{
    flow::Deliveries,
    mapping::RabbitMq,
    problem::Problem,
    topology::{BindingInfo, Definitions, NewPolicy, Nodes, QueueInfo, Stats, Topology},
};

const QUEUE_COLUMNS: &str = "name,type,durable,auto_delete,exclusive,arguments,policy,operator_policy,effective_policy_definition,\
    delivery_limit,members,messages,consumers,consumer_utilisation,messages_ready,messages_unacknowledged,message_bytes,message_stats";
/// Listing tens of thousands of bindings takes a broker much longer than connecting does.
const READ_TIMEOUTS: u32 = 6;
/// Up to this many objects cost the broker less one by one than as a list of all.
const FEW: usize = 4;
/// The management API reports consumers and policies this late, at the broker's default settings.
pub const REPORT_LAG: Duration = Duration::from_secs(12);

/// The broker's answer to what needs statistics, when they are switched off.
#[derive(Debug, thiserror::Error)]
#[error("the broker keeps no statistics\nhelp: {}", crate::topology::ENABLE_STATISTICS)]
struct NoStatistics;

/// `None` if it needs statistics, and the broker keeps none.
fn with_statistics<T>(result: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.is::<NoStatistics>() { Ok(None) } else { Err(error) })
}

fn policies_path(is_operator: bool) -> &'static str {
    if is_operator { "operator-policies" } else { "policies" }
}

struct Node {
    /// Without credentials, so that it can be shown.
    url: Url,
    user: String,
    password: String,
}

pub struct Management {
    client: Client,
    nodes: Vec<Node>,
    preferred: AtomicUsize,
    vhost: String,
}

impl Management {
    pub fn new(settings: &RabbitMq, pems: &Pems) -> anyhow::Result<Self> {
        let builder = Client::builder().connect_timeout(settings.timeout).timeout(settings.timeout * READ_TIMEOUTS);
        let mut builder = builder.redirect(redirect::Policy::none());
        if let Some(authority) = &pems.authority {
            builder = builder
                .tls_certs_merge(Certificate::from_pem_bundle(authority).context("rabbitmq.tls.ca_file is not PEM")?);
        }
        if let Some((certificate, key)) = &pems.identity {
            let identity = Identity::from_pem(&[certificate, &b"\n"[..], key].concat());
            builder = builder
                .identity(identity.context("rabbitmq.tls.cert_file and key_file are not a PEM certificate and key")?);
        }
        let amqp = &settings.nodes[0].authority.userinfo;
        let node = |mut url: Url| {
            let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            let (user, password) = match url.username() {
                "" => (amqp.username.clone(), amqp.password.clone()),
                user => (decoded(user), decoded(url.password().unwrap_or_default())),
            };
            let _ = (url.set_username(""), url.set_password(None));
            // People paste the address of the API, or of a page of the UI.
            let path = url.path().trim_end_matches('/').trim_end_matches("/api").to_owned();
            url.set_path(&path);
            url.set_fragment(None);
            Node { url, user, password }
        };
        let nodes = settings.management_urls().into_iter().map(node).collect();
        Ok(Self { client: builder.build()?, nodes, preferred: AtomicUsize::new(0), vhost: settings.vhost().into() })
    }

    async fn call(&self, method: Method, path: &[&str], columns: Option<&str>) -> anyhow::Result<Option<bytes::Bytes>> {
        self.request(method, path, &|request| request.query(&[("columns", columns)])).await
    }

    /// The reply's body, or `None` for a 404.
    async fn request(
        &self,
        method: Method,
        path: &[&str],
        complete: &(dyn Fn(RequestBuilder) -> RequestBuilder + Sync),
    ) -> anyhow::Result<Option<bytes::Bytes>> {
        let needed_tag = match (&method, path[0]) {
            (&Method::PUT | &Method::DELETE, "policies") => "policymaker",
            (&Method::PUT | &Method::DELETE, "operator-policies") => "administrator",
            _ => "monitoring",
        };
        let (first, mut failures) = (self.preferred.load(Relaxed), Vec::new());
        for at in (first..self.nodes.len()).chain(0..first) {
            let Node { url: base, user, password } = &self.nodes[at];
            let mut url = base.clone();
            url.path_segments_mut()
                .map_err(|()| anyhow!("{base} cannot have a path"))?
                .pop_if_empty()
                .push("api")
                .extend(path);
            let request = complete(self.client.request(method.clone(), url)).basic_auth(user, Some(password));
            let reply = async {
                let response = request.send().await?;
                Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
            };
            let (status, body) = match reply.await {
                Ok(reply) => reply,
                Err(error) => {
                    failures.push(format!("{base} ({})", anyhow!(error).root_cause()));
                    continue;
                }
            };
            self.preferred.store(at, Relaxed);
            let reason = || {
                serde_json::from_slice::<Json>(&body)
                    .ok()
                    .and_then(|json| Some(json["reason"].as_str()?.to_owned()))
                    .unwrap_or_default()
            };
            match status {
                StatusCode::NOT_FOUND => return Ok(None),
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(Problem::new(
                    format!("the management API at {base} refused the user {user:?}: {}", reason()),
                    format!(
                        "check the password, and that the user has the {needed_tag} tag and the documented permissions"
                    ),
                )),
                StatusCode::BAD_REQUEST if reason().contains("Stats in management UI are disabled") => {
                    bail!(NoStatistics)
                }
                _ if status.is_success() => return Ok(Some(body)),
                _ => failures.push(format!("{base} ({status} for {}: {})", path[0], reason())),
            }
        }
        bail!(Problem::new(
            format!("the management API failed at {}", failures.join(" or ")),
            "check that RabbitMQ is running with its management plugin, and check rabbitmq.management_url",
        ))
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], columns: Option<&str>) -> anyhow::Result<Option<T>> {
        let body = self.call(Method::GET, path, columns).await?;
        let parsed = body.map(|body| serde_json::from_slice(&body)).transpose();
        parsed.with_context(|| format!("rabbitmq.management_url gave an unexpected list of {}", path[0]))
    }

    async fn list<T: DeserializeOwned>(&self, what: &str, columns: Option<&str>) -> anyhow::Result<Vec<T>> {
        if let Some(list) = self.get(&[what, &self.vhost], columns).await? {
            return Ok(list);
        }
        self.user_tags().await?;
        bail!(Problem::new(
            format!("the management API has no virtual host {:?}", self.vhost),
            "check the path of rabbitmq.url"
        ))
    }

    /// The tags of the user that it logs in as. It fails if the address is not a management API's.
    pub async fn user_tags(&self) -> anyhow::Result<Vec<String>> {
        let user: Json = self.get(&["whoami"], None).await?.ok_or_else(|| {
            let base = &self.nodes[self.preferred.load(Relaxed)].url;
            Problem::new(
                format!("there is no management API at {base}"),
                "check the port and the path of rabbitmq.management_url",
            )
        })?;
        // Before RabbitMQ 3.9 they are one text.
        let listed = || serde_json::from_value(user["tags"].clone()).unwrap_or_default();
        Ok(user["tags"].as_str().map_or_else(listed, |text| text.split(',').map(Into::into).collect()))
    }

    /// Whether the user is shown other users' consumers.
    pub async fn sees_all_consumers(&self) -> anyhow::Result<bool> {
        Ok(self.user_tags().await?.iter().any(|tag| tag == "monitoring" || tag == "administrator"))
    }

    pub async fn set_policy(&self, policy: &NewPolicy) -> anyhow::Result<()> {
        let path = [policies_path(policy.is_operator), &self.vhost, &policy.name];
        self.request(Method::PUT, &path, &|request| request.json(policy)).await.map(drop)
    }

    pub async fn delete_policy(&self, name: &str, is_operator: bool) -> anyhow::Result<()> {
        self.call(Method::DELETE, &[policies_path(is_operator), &self.vhost, name], None).await.map(drop)
    }

    async fn queues(&self) -> anyhow::Result<Vec<QueueInfo>> {
        self.list("queues", Some(QUEUE_COLUMNS)).await
    }

    pub async fn queue_names(&self) -> anyhow::Result<Vec<String>> {
        Ok(self.list("queues", Some("name")).await?.into_iter().map(|queue: QueueInfo| queue.name).collect())
    }

    /// The nodes that the virtual host lists. RabbitMQ 4 leaves out those that are down.
    async fn listed_nodes(&self) -> anyhow::Result<Nodes> {
        let vhosts: Vec<Json> = self.get(&["vhosts"], Some("name,cluster_state")).await?.unwrap_or_default();
        let ours = vhosts.into_iter().find(|vhost| vhost["name"] == self.vhost);
        Ok(ours.and_then(|mut vhost| serde_json::from_value(vhost["cluster_state"].take()).ok()).unwrap_or_default())
    }

    /// The cluster's nodes. Only the monitoring tag may list them all. Without it, one that is down is
    /// known from the quorum queues that have a member there.
    pub async fn nodes(&self) -> anyhow::Result<Nodes> {
        let listed = self.listed_nodes().await?;
        if let Ok(Some(all)) = self.get::<Vec<Json>>(&["nodes"], Some("name")).await {
            return Ok(listed.with(all.iter().filter_map(|node| node["name"].as_str())));
        }
        let queues: Vec<QueueInfo> = self.list("queues", Some("name,members")).await?;
        Ok(listed.with(queues.iter().flat_map(QueueInfo::nodes)))
    }

    /// Changes whenever a binding or a queue comes or goes, and costs the broker much less than `topology`.
    pub async fn bindings_digest(&self) -> anyhow::Result<String> {
        let body =
            self.call(Method::GET, &["bindings", &self.vhost], Some("source,destination,properties_key")).await?;
        Ok(crate::hex_digest(body.unwrap_or_default()))
    }

    pub async fn queue(&self, name: &str) -> anyhow::Result<Option<QueueInfo>> {
        self.get(&["queues", &self.vhost, name], Some(QUEUE_COLUMNS)).await
    }

    /// By queue, the name of the channel of one of its consumers.
    pub async fn consumer_channels(&self) -> anyhow::Result<HashMap<String, String>> {
        let consumers: Vec<Json> = self.list("consumers", Some("queue.name,channel_details.name")).await?;
        let name = |object: &Json| Some(object["name"].as_str()?.to_owned());
        Ok(consumers.iter().filter_map(|one| name(&one["queue"]).zip(name(&one["channel_details"]))).collect())
    }

    /// By queue, what the connections of its consumers say of themselves, as far as this user may see them.
    pub async fn clients(&self) -> anyhow::Result<HashMap<String, String>> {
        let path = ["vhosts", &self.vhost, "connections"];
        let connections: Vec<Json> =
            with_statistics(self.get(&path, Some("name,client_properties")).await)?.flatten().unwrap_or_default();
        let by_name: HashMap<_, _> =
            connections.iter().map(|one| (one["name"].as_str(), &one["client_properties"])).collect();
        let mut clients = HashMap::<_, String>::new();
        let consumers = self.list::<Json>("consumers", Some("queue.name,channel_details.connection_name")).await;
        for consumer in with_statistics(consumers)?.unwrap_or_default() {
            let Some(properties) = by_name.get(&consumer["channel_details"]["connection_name"].as_str()) else {
                continue;
            };
            let said = clients.entry(consumer["queue"]["name"].as_str().unwrap_or_default().into()).or_default();
            for text in ["product", "client_api", "connection_name"].iter().filter_map(|key| properties[key].as_str()) {
                let text = text.to_lowercase();
                if !said.contains(&text) {
                    *said += &(text + "\n");
                }
            }
        }
        Ok(clients)
    }

    /// The counters of these objects, by name. A few are asked for one by one, and more as a whole list.
    async fn stats(&self, one: &[&str], all: &[&str], names: &[&str]) -> anyhow::Result<HashMap<String, Stats>> {
        let columns = Some("name,message_stats.deliver_get,message_stats.deliver_get_details");
        let mut found: Vec<QueueInfo> = Vec::new();
        if names.len() > FEW {
            found = self.get(all, columns).await?.unwrap_or_default();
        } else {
            for name in names {
                found.extend(self.get(&[one, &[name]].concat(), columns).await?);
            }
        }
        Ok(found.into_iter().map(|object| (object.name, object.message_stats)).collect())
    }

    /// For each queue, its deliveries and those of a channel, if that is listed yet. `None` where the
    /// broker updated them between the reads.
    pub async fn deliveries(&self, pairs: &[(String, Option<String>)]) -> anyhow::Result<Vec<Option<Deliveries>>> {
        let queues = Vec::from_iter(pairs.iter().map(|(queue, _)| queue.as_str()));
        let channels = Vec::from_iter(pairs.iter().filter_map(|(_, channel)| channel.as_deref()));
        let (of_queues, of_channels) = (["queues", &self.vhost], ["vhosts", &self.vhost, "channels"]);
        let before = self.stats(&["channels"], &of_channels, &channels).await?;
        let queues = self.stats(&of_queues, &of_queues, &queues).await?;
        let after = self.stats(&["channels"], &of_channels, &channels).await?;
        let deliveries = pairs.iter().map(|(queue, channel)| {
            let [before, ours] = [&before, &after]
                .map(|stats| channel.as_ref().and_then(|name| stats.get(name)).map_or(0, |stats| stats.deliver_get));
            let stats = queues.get(queue).filter(|_| before == ours)?;
            Some(Deliveries { all: stats.deliver_get, ours, rate: stats.deliver_get_details.rate })
        });
        Ok(deliveries.collect())
    }

    pub async fn topology(&self) -> anyhow::Result<Topology> {
        let (overview, exchanges, queues, bindings, policies, operator_policies, consumers, nodes) = tokio::try_join!(
            self.get::<Json>(&["overview"], Some("rabbitmq_version")),
            self.list("exchanges", Some("name,type,durable,auto_delete,internal,arguments,message_stats")),
            self.queues(),
            self.list("bindings", None),
            self.list("policies", None),
            self.list("operator-policies", None),
            async { with_statistics(self.list("consumers", Some("consumer_tag,exclusive,queue.name")).await) },
            self.listed_nodes(),
        )?;
        let definitions = Definitions {
            rabbitmq_version: overview.and_then(|overview| Some(overview["rabbitmq_version"].as_str()?.into())),
            exchanges: Some(exchanges),
            queues: Some(queues),
            bindings: Some(bindings),
            policies: Some(policies),
            operator_policies: Some(operator_policies),
            consumers,
            ..Definitions::default()
        };
        let lacks_statistics = definitions.consumers.is_none();
        let mut topology = Topology { lacks_statistics, ..definitions.topology(&self.vhost) };
        topology.nodes = nodes.with(topology.queues.values().flat_map(QueueInfo::nodes));
        Ok(topology)
    }

    /// The topology, once the broker's report on each queue shows the present policies.
    pub async fn current_topology(&self) -> anyhow::Result<Topology> {
        let deadline = Instant::now() + REPORT_LAG;
        loop {
            let topology = self.topology().await?;
            if Instant::now() > deadline || !topology.queues.values().any(|queue| topology.settings(queue).may_lag()) {
                return Ok(topology);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// The exchange's bindings, with only the given columns. `None` if there is no such exchange.
    pub async fn bindings_from<T: DeserializeOwned>(
        &self,
        exchange: &str,
        columns: Option<&str>,
    ) -> anyhow::Result<Option<Vec<T>>> {
        self.get(&["exchanges", &self.vhost, exchange, "bindings", "source"], columns).await
    }

    pub async fn bindings_between(
        &self,
        source: &str,
        destination: &str,
        to_exchange: bool,
    ) -> anyhow::Result<Vec<BindingInfo>> {
        let path = ["bindings", &self.vhost, "e", source, if to_exchange { "e" } else { "q" }, destination];
        Ok(self.get(&path, None).await?.unwrap_or_default())
    }

    pub async fn unbind(&self, binding: &BindingInfo) -> anyhow::Result<()> {
        let kind = if binding.to_exchange() { "e" } else { "q" };
        let path = ["bindings", &self.vhost, "e", &binding.source, kind, &binding.destination, &binding.properties_key];
        self.call(Method::DELETE, &path, None).await.map(drop)
    }
}
