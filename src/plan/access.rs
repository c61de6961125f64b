//! Whether a statement of a queue's policy applies to SNS when it delivers from one topic.

use std::ops::Not;

use serde_json::Value as Json;

use super::resources::{Account, Arn};

const SNS: &str = "sns.amazonaws.com";

/// In this order, so that "and" is the least of several, and "or" the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Applies {
    No,
    /// It depends on something that only AWS knows.
    Perhaps,
    Yes,
}

impl From<bool> for Applies {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl Not for Applies {
    type Output = Self;

    fn not(self) -> Self {
        [Self::Yes, Self::Perhaps, Self::No][self as usize]
    }
}

/// A value, or each value of a list, as text.
fn texts(value: &Json) -> Vec<String> {
    match value {
        Json::Null => Vec::new(),
        Json::Array(items) => items.iter().flat_map(texts).collect(),
        Json::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

/// `*` stands for any characters, and `?` for one.
fn is_like(pattern: &str, text: &str) -> bool {
    let text: Vec<_> = text.chars().collect();
    // By length, whether the pattern so far matches that much of the text.
    let mut matched: Vec<_> = (0..=text.len()).map(|length| length == 0).collect();
    for wanted in pattern.chars() {
        let first = matched.iter().position(|matches| *matches).unwrap_or(usize::MAX);
        let one_more =
            |length: usize| length > 0 && matched[length - 1] && (wanted == '?' || text[length - 1] == wanted);
        matched =
            (0..=text.len()).map(|length| if wanted == '*' { length >= first } else { one_more(length) }).collect();
    }
    matched[text.len()]
}

fn any_of(values: &Json, matches: impl Fn(&str) -> bool) -> Applies {
    let one = |value: &String| if value.contains("${") { Applies::Perhaps } else { matches(value).into() };
    texts(values).iter().map(one).max().unwrap_or(Applies::No)
}

/// The request that SNS makes to deliver a message.
pub struct SnsRequest<'a> {
    pub account: &'a Account,
    pub topic: &'a str,
    pub queue: &'a str,
}

impl SnsRequest<'_> {
    pub fn meets(&self, statement: &Json) -> Applies {
        let element = |name: &str, matches: &dyn Fn(&Json) -> Applies| match statement.get(format!("Not{name}")) {
            Some(excluded) => !matches(excluded),
            // SQS reads a statement without a resource as one about its own queue.
            None => statement.get(name).map_or((name == "Resource").into(), matches),
        };
        let queue = self.account.arn(Arn::Queue(self.queue));
        let tests = statement["Condition"].as_object().into_iter().flatten().flat_map(|(operator, tests)| {
            tests.as_object().into_iter().flatten().map(move |(key, values)| self.passes(operator, key, values))
        });
        let elements = [
            element("Principal", &|principal| self.is_named_by(principal)),
            element("Action", &|actions| any_of(actions, |action| is_like(&action.to_lowercase(), "sqs:sendmessage"))),
            element("Resource", &|resources| any_of(resources, |resource| is_like(resource, &queue))),
        ];
        tests.chain(elements).min().unwrap_or(Applies::Yes)
    }

    fn is_named_by(&self, principal: &Json) -> Applies {
        let regional = format!("sns.{}.amazonaws.com", self.account.region);
        let service = any_of(&principal["Service"], |service| [SNS, &regional, "*"].contains(&service));
        service.max(any_of(&principal["AWS"], |who| who == "*")).max((principal == "*").into())
    }

    /// The value of a condition key: `Some(None)` if the request has none, and `None` if that is unknown.
    fn context(&self, key: &str) -> Option<Option<String>> {
        Some(match key.to_lowercase().strip_prefix("aws:")? {
            "sourcearn" => Some(self.account.arn(Arn::Topic(self.topic))),
            "sourceaccount" | "sourceowner" | "resourceaccount" => Some(self.account.id.clone()),
            "securetransport" | "principalisawsservice" => Some("true".into()),
            "principalservicename" | "principalservicenameslist" => Some(SNS.into()),
            "sourcevpce" | "sourcevpc" | "vpcsourceip" | "sourceip" | "principalorgid" => None,
            // No principal of the account's own can be SNS.
            "principalarn" | "principalaccount" => None,
            _ => return None,
        })
    }

    fn passes(&self, operator: &str, key: &str, values: &Json) -> Applies {
        let Some(actual) = self.context(key) else { return Applies::Perhaps };
        let (quantifier, operator) = operator.split_once(':').unwrap_or(("", operator));
        let (operator, if_exists) = operator.strip_suffix("IfExists").map_or((operator, false), |rest| (rest, true));
        let is_negated = operator.contains("Not");
        let matches = match (operator.replace("Not", "").as_str(), &actual) {
            ("Null", _) => return any_of(values, |absent| (absent == "true") == actual.is_none()),
            (_, None) if quantifier.is_empty() => return (if_exists || is_negated).into(),
            (_, None) => return (if_exists || quantifier == "ForAllValues").into(),
            ("StringEquals", Some(actual)) => any_of(values, |value| value == actual),
            ("StringEqualsIgnoreCase" | "Bool", Some(actual)) => {
                any_of(values, |value| value.eq_ignore_ascii_case(actual))
            }
            ("StringLike" | "ArnLike" | "ArnEquals", Some(actual)) => any_of(values, |value| is_like(value, actual)),
            _ => Applies::Perhaps,
        };
        if is_negated { !matches } else { matches }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Applies::*, *};

    #[test]
    fn a_statement_applies_to_sns_only_if_all_of_its_parts_do() {
        let account = Account { partition: "aws".into(), region: "eu-west-1".into(), id: "1".into() };
        let request = SnsRequest { account: &account, topic: "t", queue: "q" };
        let condition = |operator: &str, key: &str, value: Json| json!({"Condition": {operator: {key: value}}});
        for (parts, expected) in [
            (json!({}), Yes),
            (json!({"Principal": {"AWS": "*"}, "Action": ["SQS:Send*"]}), Yes),
            (json!({"Principal": {"Service": ["events.amazonaws.com", SNS]}}), Yes),
            (json!({"Principal": {"Service": "events.amazonaws.com"}}), No),
            (json!({"Principal": {"AWS": "arn:aws:iam::1:root"}}), No),
            (json!({"NotPrincipal": {"AWS": "arn:aws:iam::1:root"}}), Yes),
            (json!({"NotPrincipal": {"Service": SNS}}), No),
            (json!({"Action": "sqs:Receive*"}), No),
            (json!({"NotAction": "sqs:ReceiveMessage"}), Yes),
            (json!({"Resource": "arn:aws:sqs:*:1:q-dlq"}), No),
            (json!({"Resource": "arn:aws:sqs:*:?:q"}), Yes),
            (condition("StringNotEquals", "aws:sourceVpce", json!("vpce-1")), Yes),
            (condition("StringEquals", "aws:SourceVpce", json!("vpce-1")), No),
            (condition("NotIpAddress", "aws:SourceIp", json!("192.0.2.0/24")), Yes),
            (condition("Bool", "aws:SecureTransport", json!(false)), No),
            (condition("BoolIfExists", "aws:PrincipalIsAWSService", json!("false")), No),
            (condition("ArnLike", "aws:SourceArn", json!("arn:aws:sns:*:1:*")), Yes),
            (condition("ArnLike", "aws:SourceArn", json!("arn:aws:sns:*:1:other-*")), No),
            (condition("ArnNotEquals", "aws:SourceArn", json!(["arn:aws:sns:eu-west-1:1:t"])), No),
            (condition("Null", "aws:SourceArn", json!("true")), No),
            (condition("StringNotEquals", "aws:SourceOrgID", json!("o-1")), Perhaps),
            (condition("DateLessThan", "aws:CurrentTime", json!("2030-01-01")), Perhaps),
        ] {
            let mut statement = json!({"Principal": "*", "Action": "sqs:*", "Resource": "*"});
            statement.as_object_mut().unwrap().extend(parts.as_object().unwrap().clone());
            assert_eq!(request.meets(&statement), expected, "{parts}");
        }
    }
}
