//! Whether IAM would allow a request under the policies that hopgate exports. LocalStack allows everything.

use serde_json::Value as Json;

use super::contract::Request;

fn is_like(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(start).is_some_and(|text| (0..=text.len()).any(|at| is_like(rest, &text[at..])))
}

/// Each action that the request needs, with the end of its resource's ARN.
fn needs(request: &Request, is_put: bool, path: &str) -> Vec<(String, String)> {
    if request.action == "S3" {
        return vec![(if is_put { "s3:PutObject" } else { "s3:GetObject" }.into(), path[1..].into())];
    }
    let (service, tagging) = if request.is_sqs { ("sqs", "TagQueue") } else { ("sns", "TagResource") };
    let actions = [request.action.trim_end_matches("Batch")].into_iter().chain(request.has_tags.then_some(tagging));
    let actions = actions.filter(|action| *action != "GetCallerIdentity");
    actions.map(|action| (format!("{service}:{action}"), request.target.clone())).collect()
}

/// The first thing that the request needs and no statement allows.
pub fn lack(statements: &[&Json], request: &Request, is_put: bool, path: &str) -> Option<String> {
    let any = |list: &Json, holds: &dyn Fn(&str) -> bool| {
        list.as_array().unwrap().iter().any(|one| holds(one.as_str().unwrap()))
    };
    let is_allowed = |(action, name): &(String, String)| {
        let covers = |arn: &str| {
            arn.split(':').nth(2) == Some(&action[..action.find(':').unwrap()])
                && is_like(arn.splitn(6, ':').last().unwrap(), name)
        };
        statements
            .iter()
            .any(|statement| any(&statement["Action"], &|one| one == action) && any(&statement["Resource"], &covers))
    };
    needs(request, is_put, path)
        .into_iter()
        .find(|need| !is_allowed(need))
        .map(|(action, name)| format!("{action} on {name}"))
}
