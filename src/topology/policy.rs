//! What is in force on a queue or exchange, given its arguments and the broker's policies.
//!
//! The broker's own report decides. The model here serves exports, and queues with no report yet.

use fancy_regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::objects::{Arguments, QueueInfo, lenient};

/// Quorum queues have had this delivery limit by default since 4.0.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;
/// A delivery limit that crashes and outages will not reach.
const SAFE_DELIVERY_LIMIT: i64 = 10_000;
/// The broker skips a whole policy for a quorum queue if one of its keys starts this way.
const NOT_FOR_QUORUM_QUEUES: [&str; 6] =
    ["queue-mode", "queue-master-locator", "ha-", "max-priority", "max-age", "stream-"];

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

    fn suits(&self, queue: &QueueInfo) -> bool {
        let unsupported = |key: &String| NOT_FOR_QUORUM_QUEUES.iter().any(|start| key.starts_with(start));
        queue.kind() != "quorum" || !self.definition.keys().any(unsupported)
    }
}

fn whole(json: &Json) -> Option<i64> {
    json.as_i64().or_else(|| json.as_str()?.parse().ok())
}

/// Policies by falling priority. A pattern that cannot be compiled is taken to match.
#[derive(Clone, Debug, Default)]
pub struct Ranking(Vec<(Policy, Option<Regex>)>);

impl Ranking {
    pub fn new(policies: impl Iterator<Item = Policy>) -> Self {
        let mut compiled: Vec<_> = policies
            .map(|policy| (Regex::new(&policy.pattern).ok(), policy))
            .map(|(regex, policy)| (policy, regex))
            .collect();
        compiled.sort_by_key(|(policy, _)| std::cmp::Reverse(policy.priority()));
        Self(compiled)
    }

    /// The policies that match, given the values of `apply-to` that cover the object.
    fn matching<'a>(&'a self, name: &str, scopes: [&str; 2]) -> impl Iterator<Item = &'a Policy> {
        let covers = move |policy: &Policy| {
            policy.apply_to.as_deref().is_none_or(|scope| scope == "all" || scopes.contains(&scope))
        };
        let matches =
            move |regex: &Option<Regex>| regex.as_ref().is_none_or(|regex| regex.is_match(name).unwrap_or(true));
        self.0.iter().filter(move |(policy, regex)| covers(policy) && matches(regex)).map(|(policy, _)| policy)
    }

    fn matching_queue<'a>(&'a self, queue: &QueueInfo) -> impl Iterator<Item = &'a Policy> {
        let own_kind = match queue.kind() {
            "quorum" => "quorum_queues",
            "stream" => "streams",
            _ => "classic_queues",
        };
        self.matching(&queue.name, ["queues", own_kind])
    }

    fn named(&self, name: &Option<String>) -> Option<&Policy> {
        self.0.iter().map(|(policy, _)| policy).find(|policy| Some(&policy.name) == name.as_ref())
    }
}

/// A virtual host's policies, and the broker's version, which decides the defaults.
#[derive(Clone, Debug, Default)]
pub struct Policies {
    pub vhost: String,
    /// Major and minor, where known.
    pub version: Option<(u32, u32)>,
    pub regular: Ranking,
    pub operator: Ranking,
}

impl Policies {
    /// Each policy, and whether it is an operator policy.
    pub fn all(&self) -> impl Iterator<Item = (&Policy, bool)> {
        let regular = self.regular.0.iter().map(|(policy, _)| (policy, false));
        regular.chain(self.operator.0.iter().map(|(policy, _)| (policy, true)))
    }

    pub fn of_exchange(&self, name: &str) -> Option<&Policy> {
        self.regular.matching(name, ["exchanges"; 2]).next()
    }

    pub fn settings<'a>(&'a self, queue: &'a QueueInfo) -> Settings<'a> {
        let Some(reported) = &queue.effective_policy_definition else { return self.modelled(queue) };
        let (policy, operator_policy) =
            (self.regular.named(&queue.policy), self.operator.named(&queue.operator_policy));
        Settings { policies: self, queue, reported: Some(reported), policy, operator_policy }
    }

    fn modelled<'a>(&'a self, queue: &'a QueueInfo) -> Settings<'a> {
        let [policy, operator_policy] = [&self.regular, &self.operator]
            .map(|ranking| ranking.matching_queue(queue).find(|policy| policy.suits(queue)));
        Settings { policies: self, queue, reported: None, policy, operator_policy }
    }
}

/// The settings of one queue. Keys are spelt as in a policy, without `x-`.
pub struct Settings<'a> {
    policies: &'a Policies,
    queue: &'a QueueInfo,
    /// What the broker says that its two policies come to.
    reported: Option<&'a Arguments>,
    pub policy: Option<&'a Policy>,
    pub operator_policy: Option<&'a Policy>,
}

impl<'a> Settings<'a> {
    fn values(&self, key: &'a str) -> impl Iterator<Item = &'a Json> + use<'a> {
        let definitions = match self.reported {
            Some(reported) => [Some(reported), None],
            None => [self.operator_policy, self.policy].map(|policy| policy.map(|policy| &policy.definition)),
        };
        let argument = self.queue.arguments.get(&format!("x-{key}"));
        argument.into_iter().chain(definitions.into_iter().flatten().filter_map(move |definition| definition.get(key)))
    }

    /// Whether the broker's report may not show the present policies yet. It lags by some seconds.
    pub fn may_lag(&self) -> bool {
        let (policies, modelled) = (self.policies, self.policies.modelled(self.queue));
        if self.reported.is_none() {
            let matched = |ranking: &Ranking| ranking.matching_queue(self.queue).next().is_some();
            return self.queue.kind() == "quorum" && (matched(&policies.regular) || matched(&policies.operator));
        }
        let numbers = ["max-length", "max-length-bytes", "message-ttl", "expires"];
        let texts = ["dead-letter-exchange", "dead-letter-routing-key", "overflow"];
        self.delivery_limit() != modelled.delivery_limit()
            || numbers.iter().any(|key| self.number(key) != modelled.number(key))
            || texts.iter().any(|key| self.text(key) != modelled.text(key))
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
        self.queue.kind() == "quorum" && self.policies.version.is_some_and(|version| version < (3, 10))
    }

    /// Whether a policy makes a quorum queue reject publishes, which no argument can overrule.
    pub fn policy_rejects_publishes(&self) -> bool {
        self.queue.kind() == "quorum"
            && self.values("overflow").any(|value| value.as_str().is_some_and(|mode| mode.starts_with("reject")))
    }

    /// Whether returned messages are delayed, as RabbitMQ 4.3 can. The ready count leaves them out.
    pub fn delays_returns(&self) -> bool {
        self.values("delayed-retry-type").any(|kind| *kind != "disabled")
    }

    /// Whether the dead-letter exchange comes with a delivery limit, and so is for messages that fail.
    pub fn dead_letters_failures(&self) -> bool {
        let is_argument = |key: &str| self.queue.arguments.contains_key(key);
        self.number("delivery-limit").is_some_and(|limit| limit < SAFE_DELIVERY_LIMIT)
            && (is_argument("x-delivery-limit") || !is_argument("x-dead-letter-exchange"))
    }

    /// The delivery limit, if it is low enough for hopgate's own returns to reach it.
    pub fn delivery_limit_in_reach(&self) -> Option<i64> {
        self.delivery_limit().filter(|limit| *limit < SAFE_DELIVERY_LIMIT)
    }

    /// The redeliveries after which a quorum queue gives a message up.
    fn delivery_limit(&self) -> Option<i64> {
        if let Some(reported) = self.queue.delivery_limit.as_ref().filter(|_| self.reported.is_some()) {
            return whole(reported).filter(|limit| *limit >= 0);
        }
        let modern = self.policies.version.is_none_or(|(major, _)| major >= 4);
        let unlimited = self.values("delivery-limit").filter_map(whole).any(|limit| limit < 0);
        match self.number("delivery-limit") {
            _ if self.queue.kind() != "quorum" => None,
            // Before 4.0, -1 is a limit like any other, which the first redelivery exceeds.
            _ if unlimited && !modern => Some(0),
            None if modern && !unlimited => Some(DEFAULT_DELIVERY_LIMIT),
            limit => limit,
        }
    }

    /// The policy that puts `definition` in force on the quorum queues that match `pattern`, by
    /// outranking every policy, or every operator policy.
    pub fn overriding(&self, is_operator: bool, name: String, pattern: String, definition: Arguments) -> NewPolicy {
        let ranking = if is_operator { &self.policies.operator } else { &self.policies.regular };
        let priority = ranking.0.first().map_or(0, |(policy, _)| policy.priority().saturating_add(1));
        // Amazon MQ adds `ha-mode` to a policy for all queues, which then no longer suits quorum queues.
        let apply_to =
            if self.policies.version.is_some_and(|version| version < (3, 12)) { "queues" } else { "quorum_queues" };
        NewPolicy { name, is_operator, pattern, apply_to, priority, definition }
    }
}

/// A policy to set, as the management API takes it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NewPolicy {
    pub name: String,
    #[serde(skip)]
    pub is_operator: bool,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    pub apply_to: &'static str,
    pub priority: i64,
    pub definition: Arguments,
}
