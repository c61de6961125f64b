//! Checks what a migration needs, and changes nothing.

use std::collections::BTreeSet;

use serde::Serialize;

use super::migration::Migration;
use crate::{
    change::for_each,
    envelope::Claim,
    plan::{Account, Op, Refused, Resources, Sought, policy_fixes},
    problem::Problem,
    rabbitmq::{Connector, Link},
    topology::{ENABLE_STATISTICS, Topology},
};

const OLDEST_BROKER: (u32, u32) = (3, 8);
/// Of hopgate's own, and never declared.
const UNUSED_NAME: &str = "hopgate.doctor";

#[derive(Serialize)]
pub struct Checkup {
    pub check: &'static str,
    pub passed: bool,
    pub text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remedy: String,
}

impl Checkup {
    fn of(check: &'static str, result: anyhow::Result<String>) -> Self {
        let passed = result.is_ok();
        let Problem { cause: text, remedy } = match result.map_err(anyhow::Error::downcast) {
            Ok(text) => Problem::new(text, ""),
            Err(Ok(Refused(refusals))) => {
                refusals.into_iter().next().map(|one| Problem::new(one.text, one.remedy)).unwrap_or_default()
            }
            Err(Err(error)) => Problem::of(&error),
        };
        Self { check, passed, text, remedy }
    }
}

fn require(
    holds: bool,
    found: impl Into<String>,
    otherwise: impl Into<String>,
    remedy: &str,
) -> anyhow::Result<String> {
    if holds { Ok(found.into()) } else { Err(Problem::new(otherwise, remedy).into()) }
}

/// The first few, and how many more there are.
fn some_of(names: &[&String]) -> String {
    let more = if names.len() > 3 { format!(" and {} more", names.len() - 3) } else { String::new() };
    Vec::from_iter(names.iter().take(3).map(|name| format!("{name:?}"))).join(", ") + &more
}

impl Migration {
    /// A check that depends on a failed one is left out.
    pub async fn doctor(&self) -> Vec<Checkup> {
        let (amqp, management, aws) = tokio::join!(self.check_amqp(), self.check_management(), self.check_aws());
        amqp.into_iter().chain(management).chain(aws).collect()
    }

    async fn check_amqp(&self) -> Vec<Checkup> {
        let mut checks = Vec::new();
        for node in &self.mapping.rabbitmq.nodes {
            let connected = async {
                let mut alone = self.mapping.rabbitmq.clone();
                alone.nodes = vec![node.clone()];
                Link::new(&Connector::new(&alone)?.into(), "doctor").connection().await?;
                Ok(format!("{}:{}, virtual host {:?}", node.authority.host, node.authority.port, node.vhost))
            };
            checks.push(Checkup::of("AMQP", connected.await));
        }
        if checks.iter().any(|check| check.passed) {
            checks.push(Checkup::of("permissions", self.check_permissions().await));
        }
        checks
    }

    async fn check_permissions(&self) -> anyhow::Result<String> {
        let (admin, layout) = (&self.broker.admin, &self.mapping.layout);
        let has_own = admin.perform(&Op::DeleteQueue(UNUSED_NAME.into())).await.is_ok()
            && admin.is_permitted(UNUSED_NAME, UNUSED_NAME).await?;
        require(
            has_own,
            "",
            "the user may not use hopgate's own names",
            "give it configure, write and read on ^hopgate[.-].*",
        )?;
        let fed = layout.exchanges.iter().filter(|(_, exchange)| exchange.inbound || !exchange.bindings.is_empty());
        let read: BTreeSet<_> = layout.exchanges.keys().chain(layout.queues.keys()).collect();
        let by_name =
            layout.queues.values().any(|queue| queue.format.retries_by_origin()).then(|| "amq.default".to_owned());
        let written: BTreeSet<_> = fed.map(|(name, _)| name).chain(layout.queues.keys()).chain(&by_name).collect();
        let mut lacking = Vec::new();
        for (permission, names) in [("read", read), ("write", written)] {
            let ask = |name: &&String| {
                let name = (*name).clone();
                async move {
                    if permission == "read" {
                        admin.is_permitted(UNUSED_NAME, &name).await
                    } else {
                        admin.is_permitted(&name, UNUSED_NAME).await
                    }
                }
            };
            let answers = for_each(&names, ask).await?;
            let denied = Vec::from_iter(
                names.into_iter().zip(answers).filter(|(_, is_permitted)| !is_permitted).map(|(name, _)| name),
            );
            lacking.extend((!denied.is_empty()).then(|| format!("{permission} on {}", some_of(&denied))));
        }
        let (found, otherwise) =
            ("read and write on what is mapped", format!("the user lacks {}", lacking.join(", and ")));
        require(lacking.is_empty(), found, otherwise, "add those names to its permissions for this virtual host")
    }

    async fn check_management(&self) -> Vec<Checkup> {
        let management = &self.broker.management;
        let (tags, topology) =
            match async { anyhow::Ok((management.user_tags().await?, management.topology().await?)) }.await {
                Ok(found) => found,
                Err(error) => return vec![Checkup::of("management API", Err(error))],
            };
        let sees_all = management.sees_all_consumers().await.and_then(|sees_all| {
            require(
                sees_all,
                tags.join(", "),
                "the user cannot see other users' consumers",
                "give it the monitoring tag, unless it is the only user",
            )
        });
        let nodes = management.nodes().await.and_then(|nodes| {
            let down = format!("the node {} cannot be reached", nodes.unreachable().unwrap_or_default());
            require(
                nodes.unreachable().is_none(),
                format!("{} running", nodes.0.len()),
                down,
                "start it, or remove it from the cluster",
            )
        });
        let version = topology.policies.version.unwrap_or_default();
        let shown = format!("RabbitMQ {}.{}", version.0, version.1);
        let off = "they are switched off, so shares, handovers and finish are refused";
        vec![
            Checkup::of(
                "management API",
                Ok(format!("{} queues and {} exchanges", topology.queues.len(), topology.exchanges.len())),
            ),
            Checkup::of(
                "version",
                require(
                    version >= OLDEST_BROKER,
                    &shown,
                    format!("{shown} has no quorum queues"),
                    "upgrade it to 3.8 or later",
                ),
            ),
            Checkup::of("tags", sees_all),
            Checkup::of("statistics", require(!topology.lacks_statistics, "collected", off, ENABLE_STATISTICS)),
            Checkup::of("nodes", nodes),
            Checkup::of("mapped names", self.check_names(&topology)),
            Checkup::of("policies", self.check_policies(&topology)),
        ]
    }

    fn check_names(&self, topology: &Topology) -> anyhow::Result<String> {
        let layout = &self.mapping.layout;
        let queues = layout
            .queues
            .iter()
            .filter(|(name, queue)| queue.stage != crate::mapping::Stage::Sqs && !topology.queues.contains_key(*name));
        let exchanges = layout.exchanges.keys().filter(|name| topology.kind(name).is_none());
        let missing = Vec::from_iter(exchanges.chain(queues.map(|(name, _)| name)));
        let remedy = "check the virtual host, or start the applications that declare them";
        require(
            missing.is_empty(),
            "the broker has them all",
            format!("the broker lacks {}", some_of(&missing)),
            remedy,
        )
    }

    fn check_policies(&self, topology: &Topology) -> anyhow::Result<String> {
        let taken = self.mapping.layout.queues.keys().map(|name| (name, topology.bindings_of(name).to_vec()));
        let fixes = policy_fixes(&self.broker.names, topology, taken);
        let names = Vec::from_iter(fixes.iter().map(|fix| &fix.name));
        let otherwise = format!("limits could drop messages, unless the broker gets the policies {}", some_of(&names));
        require(fixes.is_empty(), "none could drop a message", otherwise, crate::plan::FIX_POLICIES)
    }

    async fn check_aws(&self) -> Vec<Checkup> {
        let account = match self.account().await {
            Ok(account) => account,
            Err(error) => return vec![Checkup::of("AWS identity", Err(error))],
        };
        let emulator = if self.aws.is_emulator(&account) { ", on an emulator" } else { "" };
        let mut checks = vec![
            Checkup::of("AWS identity", Ok(format!("account {} in {}{emulator}", account.id, account.region))),
            Checkup::of("AWS access", self.check_access(&account).await),
        ];
        if let Some(bucket) = &self.mapping.aws.bucket {
            // Without the right to list a bucket, a missing object and a denied one look the same.
            let answer = match self.aws.get(&Claim { bucket: bucket.clone(), key: "hopgate/doctor".into() }).await {
                Err(failure) if !["NoSuchKey", "AccessDenied"].contains(&&*failure.code) => Err(failure.into()),
                _ => Ok(format!("{bucket} is in {}", account.region)),
            };
            checks.push(Checkup::of("bucket", answer));
        }
        checks
    }

    /// One of each kind of resource shows whether the policy is there. A write cannot be tried without making it.
    async fn check_access(&self, account: &Account) -> anyhow::Result<String> {
        let mut sought = Sought::for_plan(&Resources::of(&self.mapping.layout, &[]), &Default::default());
        sought.subscriptions = sought.subscriptions.into_iter().take(1).collect();
        sought.topics =
            sought.subscriptions.iter().map(|(topic, _)| topic).chain(sought.topics.first()).cloned().collect();
        sought.queues = sought.queues.into_iter().take(1).collect();
        self.aws.find(account, &sought, &|| ()).await?;
        Ok("SNS and SQS can be read; `hopgate verify` tries the rest".into())
    }
}
