//! `export`.

use serde_json::json;

use super::{
    BadInput, Context, Exit,
    args::{Ahead, Export, Selection},
    bad_input, env,
};
use crate::{
    contract::partition,
    export::{self, Role},
    mapping::Mapping,
    plan::{Account, Resources},
};

impl Ahead {
    fn resources(&self, mapping: &Mapping) -> Resources {
        Resources::of(&mapping.layout, &self.stages).owned_by(mapping.rabbitmq.recorded_vhost.as_deref())
    }

    fn alarm_topics(&self) -> Option<&[String]> {
        self.alarms.then_some(&self.notified)
    }
}

fn iam(
    context: &Context,
    mapping: &Mapping,
    role: Option<&str>,
    selection: &Selection,
    account: Option<String>,
) -> anyhow::Result<Exit> {
    let region = mapping.aws.region.clone().or_else(|| env("AWS_REGION")).unwrap_or("*".into());
    let id = account.or(mapping.aws.account.clone()).unwrap_or("*".into());
    let (account, queues) =
        (Account { partition: partition(&region).into(), region, id }, selection.or_all(&mapping.layout)?);
    let policy = |role| export::iam(mapping, &account, role).map_err(BadInput);
    let policies = match role {
        Some("consumer") => policy(Role::Consumer(&queues))?,
        Some("producer") => policy(Role::Producer(&queues))?,
        None if !selection.is_empty() => {
            json!({"consumer": policy(Role::Consumer(&queues))?, "producer": policy(Role::Producer(&queues))?})
        }
        None => json!({"run": policy(Role::Run)?, "apply": policy(Role::Apply)?}),
        Some(_) if !selection.is_empty() => {
            return Err(bad_input("hopgate's own policies cover every queue", "leave the queues and --team out"));
        }
        Some("run") => policy(Role::Run)?,
        Some(_) => policy(Role::Apply)?,
    };
    let exact = |name: &String| policies.to_string().contains(&format!(":{name}\""));
    let last = queues.last().map(|name| mapping.layout.queue_name(name, crate::mapping::Side::Live));
    if mapping.layout.prefix.is_empty() && last.is_some_and(|name| !exact(&name)) {
        context.out.aside("note: the names do not fit in a policy, so it has patterns, which may match other queues of the account; an aws.prefix prevents that\n");
    }
    context.out.document(&policies)
}

async fn broker_policies(context: &Context) -> anyhow::Result<Exit> {
    let migration = context.migration().await?;
    let (vhost, mut policies, mut parameters) = (migration.mapping.rabbitmq.vhost(), Vec::new(), Vec::new());
    for fix in migration.policy_fixes(&Vec::from_iter(migration.mapping.layout.queues.keys())).await? {
        let mut policy = json!(fix);
        if fix.is_operator {
            policy.as_object_mut().map(|value| value.remove("name"));
            parameters.push(json!({"vhost": vhost, "component": "operator_policy", "name": fix.name, "value": policy}));
        } else {
            policy["vhost"] = json!(vhost);
            policies.push(policy);
        }
    }
    context.out.document(&json!({"policies": policies, "parameters": parameters}))
}

pub async fn export(context: &Context, what: Export) -> anyhow::Result<Exit> {
    let (mapping, out) = (context.mapping()?, &context.out);
    match what {
        Export::Terraform(ahead) => {
            let text = export::terraform(&ahead.resources(&mapping), ahead.alarm_topics());
            if out.json { out.document(&json!({"terraform": text})) } else { out.raw(&text) }
        }
        Export::Cloudformation { ahead, only } => {
            let included = |name: &str| only.as_ref().is_none_or(|only| only.is_match(name).unwrap_or(false));
            out.document(
                &export::cloudformation(&ahead.resources(&mapping), &included, ahead.alarm_topics())
                    .map_err(BadInput)?,
            )
        }
        Export::Iam { role, selection, account } => iam(context, &mapping, role.as_deref(), &selection, account),
        Export::KeyPolicy => out.document(&export::key_policy()),
        Export::Policies => broker_policies(context).await,
    }
}
