//! What is in force on a queue or exchange, given its arguments and the broker's policies.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{Arguments, QueueInfo, Topology, lenient};

/// Quorum queues have had this delivery limit by default since 4.0.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;

#[derive(Clone, Debug, Deserialize)]
pub struct Policy {
    #[serde(default)]
    pub name: String,
    pub vhost: Option<String>,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    pub apply_to: Option<String>,
    #[serde(default)]
    pub priority: Json,
    #[serde(default, deserialize_with = "lenient")]
    pub definition: Arguments,
}

impl Policy {
    fn priority(&self) -> i64 {
        whole(&self.priority).unwrap_or_default()
    }
}

fn whole(json: &Json) -> Option<i64> {
    json.as_i64().or_else(|| json.as_str()?.parse().ok())
}

/// Policies by falling priority. A pattern that cannot be compiled is taken to match.
#[derive(Clone, Debug, Default)]
pub struct Policies(Vec<(Policy, Option<Regex>)>);

impl Policies {
    pub fn new(policies: impl Iterator<Item = Policy>) -> Self {
        let mut compiled: Vec<_> = policies
            .map(|policy| (Regex::new(&policy.pattern).ok(), policy))
            .map(|(regex, policy)| (policy, regex))
            .collect();
        compiled.sort_by_key(|(policy, _)| std::cmp::Reverse(policy.priority()));
        Self(compiled)
    }

    /// The one policy that applies, given the values of `apply-to` that cover the object.
    fn winner(&self, name: &str, scopes: &[&str]) -> Option<&Policy> {
        let covers =
            |policy: &Policy| policy.apply_to.as_deref().is_none_or(|scope| scope == "all" || scopes.contains(&scope));
        let matches = |regex: &Option<Regex>| regex.as_ref().is_none_or(|regex| regex.is_match(name).unwrap_or(true));
        self.0.iter().find(|(policy, regex)| covers(policy) && matches(regex)).map(|(policy, _)| policy)
    }
}

/// The settings of one queue. Keys are spelt as in a policy, without `x-`.
pub struct Settings<'a> {
    topology: &'a Topology,
    queue: &'a QueueInfo,
    pub policy: Option<&'a Policy>,
    pub operator_policy: Option<&'a Policy>,
}

impl<'a> Settings<'a> {
    fn values(&self, key: &'a str) -> impl Iterator<Item = &'a Json> + use<'a> {
        let policies = [self.operator_policy, self.policy].into_iter().flatten();
        self.queue
            .arguments
            .get(&format!("x-{key}"))
            .into_iter()
            .chain(policies.filter_map(move |policy| policy.definition.get(key)))
    }

    /// The lowest value wins. A negative one means no limit.
    pub fn number(&self, key: &'a str) -> Option<i64> {
        self.values(key).filter_map(whole).filter(|number| *number >= 0).min()
    }

    /// The argument wins.
    pub fn text(&self, key: &'a str) -> Option<&'a str> {
        self.values(key).find_map(Json::as_str)
    }

    pub fn single_active_consumer(&self) -> bool {
        self.values("single-active-consumer").any(|value| *value == true || *value == "true")
    }

    /// When a delivery crosses a consumer's cancellation, an early quorum queue also sends again all
    /// that the consumer holds, with nothing to mark the copies.
    pub fn repeats_on_cancel(&self) -> bool {
        self.queue.kind() == "quorum" && self.topology.version.is_some_and(|version| version < (3, 10))
    }

    /// The deliveries after which a quorum queue gives a message up.
    pub fn delivery_limit(&self) -> Option<i64> {
        let modern = self.topology.version.is_none_or(|(major, _)| major >= 4);
        let unlimited = self.values("delivery-limit").filter_map(whole).any(|limit| limit < 0);
        match self.number("delivery-limit") {
            _ if self.queue.kind() != "quorum" => None,
            // Before 4.0, -1 is a limit like any other, which the first redelivery exceeds.
            _ if unlimited && !modern => Some(0),
            None if modern && !unlimited => Some(DEFAULT_DELIVERY_LIMIT),
            limit => limit,
        }
    }

    /// The command that puts `definition` in force on the queues that match `pattern`, by outranking
    /// this queue's policy or operator policy.
    pub fn override_command(&self, operator: bool, name: &str, pattern: &str, definition: Arguments) -> String {
        let (verb, current) =
            if operator { ("set_operator_policy", self.operator_policy) } else { ("set_policy", self.policy) };
        let priority = current.map_or(0, |policy| policy.priority().saturating_add(1));
        let [vhost, name, pattern, definition] =
            [&self.topology.vhost, name, pattern, &json!(definition).to_string()].map(shell_quote);
        format!(
            "rabbitmqctl {verb} --vhost {vhost} --apply-to queues --priority {priority} {name} {pattern} {definition}"
        )
    }
}

/// The text as one word of a shell command.
pub fn shell_quote(text: &str) -> String {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/%".contains(c));
    if plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

impl Topology {
    /// The queue need not exist yet.
    pub fn settings<'a>(&'a self, queue: &'a QueueInfo) -> Settings<'a> {
        let scopes = [
            "queues",
            match queue.kind() {
                "quorum" => "quorum_queues",
                "stream" => "streams",
                _ => "classic_queues",
            },
        ];
        let [policy, operator_policy] =
            [&self.policies, &self.operator_policies].map(|all| all.winner(&queue.name, &scopes));
        Settings { topology: self, queue, policy, operator_policy }
    }

    /// The exchange's alternate exchange. Its argument beats a policy.
    pub fn alternate(&self, exchange: &str) -> Option<&str> {
        let argument = self.exchanges.get(exchange).and_then(|info| info.arguments.get("alternate-exchange"));
        let policy = || self.policies.winner(exchange, &["exchanges"])?.definition.get("alternate-exchange");
        argument.or_else(policy)?.as_str().filter(|name| *name != exchange && self.kind(name).is_some())
    }
}
