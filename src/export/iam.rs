//! The least that hopgate, and a team's own programs, need to be allowed.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use crate::{
    mapping::{Layout, Mapping, Paths, Side, Stage},
    plan::{Account, Arn, Resources},
    problem::Problem,
};

/// What a managed policy holds, without white space.
const MAX_CHARS: usize = 6144;
const LONGEST_NAME: usize = 256;

const SEND: [&str; 3] = ["sqs:GetQueueUrl", "sqs:GetQueueAttributes", "sqs:SendMessage"];
const READ: [&str; 3] = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:ChangeMessageVisibility"];
const LOOK: [&str; 3] = ["sns:GetTopicAttributes", "sns:ListSubscriptionsByTopic", "sns:GetSubscriptionAttributes"];
const MAKE_TOPICS: [&str; 6] = [
    "sns:CreateTopic",
    "sns:SetTopicAttributes",
    "sns:TagResource",
    "sns:Subscribe",
    "sns:SetSubscriptionAttributes",
    "sns:Unsubscribe",
];
const MAKE_QUEUES: [&str; 3] = ["sqs:CreateQueue", "sqs:SetQueueAttributes", "sqs:TagQueue"];
const USE_KEY: [&str; 2] = ["kms:GenerateDataKey", "kms:Decrypt"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role<'a> {
    /// The gateway, and the board that it serves.
    Run,
    /// Every other command.
    Apply,
    /// What reads these queues.
    Consumer(&'a BTreeSet<String>),
    /// What sends to them without RabbitMQ.
    Producer(&'a BTreeSet<String>),
}

type Names = BTreeSet<String>;

/// A policy in the making. Names longer than `length` are cut to a pattern.
struct Draft<'a> {
    mapping: &'a Mapping,
    account: &'a Account,
    resources: &'a Resources,
    length: usize,
    /// For a team's policy, all of its SQS queues. No pattern may reach another resource of the mapping.
    own: Option<&'a Names>,
    statements: Vec<Json>,
}

impl Draft<'_> {
    fn allow(&mut self, id: &str, actions: &[&[&str]], resources: Vec<String>) {
        if !resources.is_empty() {
            self.statements
                .push(json!({"Sid": id, "Effect": "Allow", "Action": actions.concat(), "Resource": resources}));
        }
    }

    fn arns<'n>(&self, names: &Names, all: impl Iterator<Item = &'n String>, arn: fn(&str) -> Arn) -> Vec<String> {
        let others = all.filter(|name| self.own.is_some_and(|own| !own.contains(*name)) && !names.contains(*name));
        let taken: BTreeSet<_> = others.filter_map(|name| name.get(..self.length)).collect();
        let cut = |name: &String| match name.get(..self.length) {
            Some(start) if !taken.contains(start) => format!("{start}*"),
            _ => name.clone(),
        };
        names.iter().map(cut).collect::<Names>().iter().map(|name| self.account.arn(arn(name))).collect()
    }

    fn topics(&self, names: &Names) -> Vec<String> {
        self.arns(names, self.resources.topics.keys(), |name| Arn::Topic(name))
    }

    fn queues(&self, names: &Names) -> Vec<String> {
        self.arns(names, self.resources.queues.keys(), |name| Arn::Queue(name))
    }

    fn allow_objects(&mut self, actions: &[&str]) {
        let objects = self
            .mapping
            .aws
            .bucket
            .iter()
            .map(|bucket| format!("arn:{}:s3:::{bucket}/hopgate/*", self.account.partition));
        self.allow("LargeBodies", &[actions], objects.collect());
    }

    /// A policy cannot name a key by an alias, but its condition can.
    fn allow_key(&mut self, actions: &[&str]) {
        let (Some(key), Account { partition, region, id }) = (&self.mapping.layout.kms_key, self.account) else {
            return;
        };
        let start =
            key.rsplit_once(':').map_or(format!("arn:{partition}:kms:{region}:{id}"), |(start, _)| start.into());
        let name = key.rsplit(':').next().unwrap_or_default();
        let alias = Some(name).filter(|name| name.starts_with("alias/"));
        self.allow(
            "Key",
            &[actions],
            vec![format!("{start}:key/{}", alias.map_or(name.trim_start_matches("key/"), |_| "*"))],
        );
        if let Some((alias, statement)) = alias.zip(self.statements.last_mut()) {
            statement["Condition"] = json!({"ForAnyValue:StringEquals": {"kms:ResourceAliases": alias}});
        }
    }

    fn everything(&self) -> [Vec<String>; 2] {
        [
            self.topics(&self.resources.topics.keys().cloned().collect()),
            self.queues(&self.resources.queues.keys().cloned().collect()),
        ]
    }

    fn run(&mut self) {
        let (layout, [topics, queues]) = (&self.mapping.layout, self.everything());
        let inbound = layout.exchanges.iter().filter(|(_, exchange)| exchange.inbound);
        let inbound: Names = inbound.map(|(name, _)| layout.inbound_names(name)[1].clone()).collect();
        self.allow("Topics", &[&LOOK, &["sns:Publish"]], topics);
        self.allow("Queues", &[&SEND], queues);
        self.allow("Inbound", &[&READ], self.queues(&inbound));
        self.allow_objects(if inbound.is_empty() { &["s3:PutObject"] } else { &["s3:GetObject", "s3:PutObject"] });
        self.allow_key(&USE_KEY);
    }

    fn apply(&mut self) {
        let (account, layout, provision, [topics, queues]) =
            (self.account, &self.mapping.layout, self.mapping.aws.provision, self.everything());
        let named = |pattern: &str, arn: fn(&str) -> Arn| account.arn(arn(&format!("{}{pattern}", layout.prefix)));
        let if_provisioning = |actions: &'static [&'static str]| if provision { actions } else { &[] };
        self.allow("Topics", &[&LOOK, &["sns:ListTagsForResource"], if_provisioning(&MAKE_TOPICS)], topics);
        self.allow("Queues", &[&SEND, &READ, &["sqs:ListQueueTags"], if_provisioning(&MAKE_QUEUES)], queues);
        self.allow_objects(&["s3:GetObject", "s3:PutObject"]);
        self.allow_key(&USE_KEY);
        let mirrors = Vec::from_iter(provision.then(|| named("*-mirror*", |name| Arn::Queue(name))));
        self.allow("Finish", &[&["sqs:GetQueueUrl", "sqs:GetQueueAttributes", "sqs:DeleteQueue"]], mirrors);
        let rest = ["sns:Publish", "sns:DeleteTopic", "sqs:DeleteQueue"];
        let copies = vec![named("verify-*", |name| Arn::Topic(name)), named("verify-*", |name| Arn::Queue(name))];
        self.allow("Verify", &[&LOOK, &MAKE_TOPICS, &SEND, &READ, &MAKE_QUEUES, &rest], copies);
    }

    fn consumer(&mut self, queues: &Names) {
        let layout = &self.mapping.layout;
        let sides = queues.iter().flat_map(|name| [Side::Live, Side::Mirror].map(|side| layout.queue_name(name, side)));
        let read = sides.filter(|name| self.resources.queues.contains_key(name)).collect();
        self.allow("Read", &[&["sqs:GetQueueUrl", "sqs:GetQueueAttributes"], &READ], self.queues(&read));
        // A framework's worker sends its retries to its own queue.
        let retried = live_names(layout, queues.iter().filter(|name| !layout.queues[*name].format.is_raw()));
        self.allow("Retry", &[&["sqs:SendMessage"]], self.queues(&retried));
        self.allow_objects(&["s3:GetObject"]);
        self.allow_key(if retried.is_empty() { &["kms:Decrypt"] } else { &USE_KEY });
    }

    fn producer(&mut self, queues: &Names) {
        let (layout, paths) = (&self.mapping.layout, Paths::new(&self.mapping.layout));
        let exchanges: BTreeSet<_> =
            queues.iter().flat_map(|name| paths.native(&layout.queues[name]).into_keys()).collect();
        let inbound = exchanges
            .iter()
            .filter(|name| layout.exchanges[**name].inbound)
            .map(|name| layout.inbound_names(name)[0].clone());
        let topics = exchanges.iter().map(|name| layout.topic_name(name)).chain(inbound).collect();
        self.allow("Publish", &[&["sns:Publish"]], self.topics(&topics));
        self.allow("Send", &[&SEND], self.queues(&live_names(layout, queues.iter())));
        self.allow_key(&USE_KEY);
    }
}

fn live_names<'a>(layout: &Layout, queues: impl Iterator<Item = &'a String>) -> Names {
    queues.map(|name| layout.queue_name(name, Side::Live)).collect()
}

/// Covers every stage, so that a cutover needs no change to it. Where the names do not fit, it has
/// the longest beginnings of them that do.
pub fn iam(mapping: &Mapping, account: &Account, role: Role) -> Result<Json, Problem> {
    let resources = &Resources::of(&mapping.layout, &[Stage::Mirror, Stage::FULL]);
    let sqs_names =
        |name: &String| [Side::Live, Side::Mirror].map(|side| mapping.layout.queue_names(name, side)).concat();
    let own = match role {
        Role::Consumer(queues) | Role::Producer(queues) => Some(queues.iter().flat_map(sqs_names).collect()),
        Role::Run | Role::Apply => None,
    };
    let longest = resources.topics.keys().chain(resources.queues.keys()).map(String::len).max().unwrap_or(LONGEST_NAME);
    let drafts = (mapping.layout.prefix.len()..=longest + 1).rev().map(|length| {
        let mut draft = Draft { mapping, account, resources, length, own: own.as_ref(), statements: Vec::new() };
        match role {
            Role::Run => draft.run(),
            Role::Apply => draft.apply(),
            Role::Consumer(queues) => draft.consumer(queues),
            Role::Producer(queues) => draft.producer(queues),
        }
        json!({"Version": "2012-10-17", "Statement": draft.statements})
    });
    drafts.into_iter().find(|policy| policy.to_string().len() <= MAX_CHARS).ok_or_else(|| {
        Problem::new(
            format!("these queues do not fit in a policy of {MAX_CHARS} characters"),
            "export several policies, each for some of them",
        )
    })
}

/// The statement that the KMS key's own policy needs. Without it, SNS drops what it has accepted.
pub fn key_policy() -> Json {
    json!({"Sid": "SnsDeliversToSqs", "Effect": "Allow", "Principal": {"Service": "sns.amazonaws.com"}, "Action": USE_KEY, "Resource": "*"})
}
