//! The one table that says what a failure means.

use std::{error::Error, fmt};

use aws_sdk_sns::error::{ProvideErrorMetadata, SdkError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Try again.
    Transient,
    /// Try again, more slowly.
    Throttled,
    /// Nothing will get through until someone acts.
    Operator,
    /// This message will never be accepted. It is the only kind that parks.
    BadMessage,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Transient, Self::Throttled, Self::Operator, Self::BadMessage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Throttled => "throttled",
            Self::Operator => "operator",
            Self::BadMessage => "bad_message",
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub struct Failure {
    pub kind: Kind,
    pub code: String,
    pub cause: String,
    pub remedy: &'static str,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        if self.remedy.is_empty() { Ok(()) } else { write!(f, "\nhelp: {}", self.remedy) }
    }
}

const MISSING: &str = "run `hopgate apply`, and check that the region and the account are the ones it was run with";
const CREDENTIALS: &str = "check the AWS credentials; they are read as in any AWS tool";

/// `ours` is whether AWS blamed the sender.
fn sort(code: &str, message: &str, ours: bool) -> (Kind, &'static str) {
    let message = message.to_lowercase();
    let about_the_target = [
        "topicarn",
        "topic arn",
        "topic name",
        "targetarn",
        "queueurl",
        "queue type",
        "fifo",
        "messagegroupid",
        "deduplication",
    ];
    match code.trim_start_matches("AWS.SimpleQueueService.").trim_end_matches("Exception") {
        code if code.to_lowercase().contains("throttl") => (Kind::Throttled, ""),
        "SlowDown" | "OverLimit" | "TooManyRequests" | "RequestLimitExceeded" => (Kind::Throttled, ""),
        "InternalError" | "InternalFailure" | "ServiceUnavailable" | "RequestTimeout" | "RequestExpired"
        | "ConcurrentAccess" => (Kind::Transient, ""),
        "ParameterValueInvalid" | "InvalidMessageContents" | "BatchRequestTooLong" | "EntityTooLarge" => {
            (Kind::BadMessage, "")
        }
        // AWS gives these for a topic of another region or a queue of another type, too.
        "InvalidParameter" | "InvalidParameterValue" | "MissingParameter" | "ValidationError" | "Validation" => {
            let about_the_message = ["message", "attribute"].iter().any(|word| message.contains(word));
            let bad = about_the_message && !about_the_target.iter().any(|word| message.contains(word));
            if bad { (Kind::BadMessage, "") } else { (Kind::Operator, MISSING) }
        }
        "NotFound" | "NonExistentQueue" | "QueueDoesNotExist" | "InvalidAddress" => (Kind::Operator, MISSING),
        "NoSuchBucket" => (Kind::Operator, "create the bucket that aws.bucket names"),
        "QueueDeletedRecently" => (Kind::Operator, "wait a minute, and try again"),
        "AuthorizationError" | "AccessDenied" => {
            (Kind::Operator, "allow that action; `hopgate export iam` prints the policies")
        }
        "InvalidSecurity"
        | "InvalidClientTokenId"
        | "SignatureDoesNotMatch"
        | "ExpiredToken"
        | "UnrecognizedClient" => (Kind::Operator, CREDENTIALS),
        code if code.to_lowercase().starts_with("kms") => {
            (Kind::Operator, "enable the KMS key, and allow kms:GenerateDataKey and kms:Decrypt on it")
        }
        _ if ours => (Kind::Operator, ""),
        _ => (Kind::Transient, ""),
    }
}

impl Failure {
    pub fn new(action: &str, resource: &str, code: &str, message: &str, ours: bool) -> Self {
        let (kind, remedy) = sort(code, message, ours);
        let on = if resource.is_empty() { "" } else { " on " };
        let colon = if code.is_empty() || message.is_empty() { "" } else { ": " };
        Self {
            kind,
            code: code.into(),
            cause: format!("{action}{on}{resource} failed: {code}{colon}{message}"),
            remedy,
        }
    }

    pub fn of<E: ProvideErrorMetadata + Error + 'static>(action: &str, resource: &str, error: &SdkError<E>) -> Self {
        let status = error.raw_response().map(|response| response.status().as_u16());
        let ours = status.is_some_and(|status| (400..500).contains(&status) && status != 408);
        match (error.code(), status) {
            (Some(code), _) => Self::new(action, resource, code, error.message().unwrap_or_default(), ours),
            (None, Some(429)) => Self::new(action, resource, "TooManyRequests", "", ours),
            (None, Some(status)) => {
                Self::new(action, resource, "", &format!("an unreadable reply with HTTP status {status}"), ours)
            }
            (None, None) => {
                let chain = std::iter::successors(error.source(), |&cause| cause.source());
                let why = chain.map(ToString::to_string).collect::<Vec<_>>().join(": ");
                let failure = Self::new(action, resource, "", &why, false);
                match why.contains("credential") {
                    true => Self { kind: Kind::Operator, remedy: CREDENTIALS, ..failure },
                    false => Self { remedy: "check the network, and AWS_ENDPOINT_URL if it is set", ..failure },
                }
            }
        }
    }

    pub fn is_not_found(&self) -> bool {
        ["NotFound", "NonExistentQueue", "QueueDoesNotExist"].iter().any(|code| self.code.ends_with(code))
    }
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, sort};

    #[test]
    fn only_a_fault_of_the_message_parks() {
        for (code, message, ours, expected) in [
            ("Throttled", "", true, Throttled),
            ("KMSThrottling", "", true, Throttled),
            ("KMS.ThrottlingException", "", true, Throttled),
            ("InternalError", "", false, Transient),
            ("SomethingNew", "", false, Transient),
            ("SomethingNew", "", true, Operator),
            ("KMSAccessDenied", "", true, Operator),
            ("AWS.SimpleQueueService.NonExistentQueue", "", true, Operator),
            ("InvalidParameter", "Invalid parameter: TopicArn", true, Operator),
            ("InvalidParameter", "", true, Operator),
            ("MissingParameter", "The request must contain the parameter MessageGroupId.", true, Operator),
            ("InvalidParameter", "Invalid parameter: Message too long", true, BadMessage),
            ("ParameterValueInvalid", "", true, BadMessage),
            ("AWS.SimpleQueueService.BatchRequestTooLong", "", true, BadMessage),
        ] {
            assert_eq!(sort(code, message, ours).0, expected, "{code}: {message}");
        }
    }
}
