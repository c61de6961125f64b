//! A request to SNS or SQS as plain data, and the one table that says what a failure means.

use crate::{envelope::Envelope, problem::Problem};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Topic(String),
    Queue(String),
}

impl Target {
    pub fn name(&self) -> &str {
        let (Self::Topic(name) | Self::Queue(name)) = self;
        name
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub envelope: Envelope,
    /// The group id and the deduplication id.
    pub fifo: Option<(String, String)>,
}

/// A failure of the whole request, or a result for each entry.
pub type Sent = Result<Vec<Result<(), Failure>>, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// Try again.
    Transient,
    /// Try again, more slowly.
    Throttled,
    /// Nothing will get through until someone acts.
    Operator,
    /// This message will never be accepted. It is parked at once.
    BadMessage,
}

impl FailureKind {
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
#[error("{problem}")]
pub struct Failure {
    pub kind: FailureKind,
    pub code: String,
    pub problem: Problem,
}

const MISSING: &str = "run `hopgate apply`, and check that the region and the account are the ones it was run with";
pub const CREDENTIALS: &str = "check the AWS credentials; they are read as in any AWS tool";

/// `ours` is whether AWS blamed the sender.
fn sort(code: &str, message: &str, ours: bool) -> (FailureKind, &'static str) {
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
        code if code.to_lowercase().contains("throttl") => (FailureKind::Throttled, ""),
        "SlowDown" | "OverLimit" | "TooManyRequests" | "RequestLimitExceeded" => (FailureKind::Throttled, ""),
        "InternalError" | "InternalFailure" | "ServiceUnavailable" | "RequestTimeout" | "RequestExpired"
        | "ConcurrentAccess" => (FailureKind::Transient, ""),
        "ParameterValueInvalid" | "InvalidMessageContents" | "BatchRequestTooLong" | "EntityTooLarge" => {
            (FailureKind::BadMessage, "")
        }
        // AWS gives these for a topic of another region or a queue of another type, too.
        "InvalidParameter" | "InvalidParameterValue" | "MissingParameter" | "ValidationError" | "Validation" => {
            let about_the_message = ["message", "attribute"].iter().any(|word| message.contains(word));
            let bad = about_the_message && !about_the_target.iter().any(|word| message.contains(word));
            if bad { (FailureKind::BadMessage, "") } else { (FailureKind::Operator, MISSING) }
        }
        "NotFound" | "NonExistentQueue" | "QueueDoesNotExist" | "InvalidAddress" => (FailureKind::Operator, MISSING),
        "NoSuchBucket" => (FailureKind::Operator, "create the bucket that aws.bucket names"),
        "PermanentRedirect" | "AuthorizationHeaderMalformed" | "IllegalLocationConstraint" => {
            (FailureKind::Operator, "the bucket is in another region; name one in aws.region with aws.bucket")
        }
        "QueueDeletedRecently" => (FailureKind::Operator, "wait a minute, and try again"),
        "AuthorizationError" | "AccessDenied" => {
            (FailureKind::Operator, "allow that action; `hopgate export iam` prints the policies")
        }
        "InvalidSecurity"
        | "InvalidClientTokenId"
        | "SignatureDoesNotMatch"
        | "ExpiredToken"
        | "UnrecognizedClient" => (FailureKind::Operator, CREDENTIALS),
        code if code.to_lowercase().starts_with("kms") => {
            (FailureKind::Operator, "enable the KMS key, and allow kms:GenerateDataKey and kms:Decrypt on it")
        }
        _ if ours => (FailureKind::Operator, ""),
        _ => (FailureKind::Transient, ""),
    }
}

impl Failure {
    pub fn new(action: &str, resource: &str, code: &str, message: &str, ours: bool) -> Self {
        let (kind, remedy) = sort(code, message, ours);
        let on = if resource.is_empty() { "" } else { " on " };
        let colon = if code.is_empty() || message.is_empty() { "" } else { ": " };
        let cause = format!("{action}{on}{resource} failed: {code}{colon}{message}");
        Self { kind, code: code.into(), problem: Problem::new(cause, remedy) }
    }

    pub fn is_not_found(&self) -> bool {
        ["NotFound", "NonExistentQueue", "QueueDoesNotExist"].iter().any(|code| self.code.ends_with(code))
    }

    /// Whether the same call may work a little later.
    pub fn may_pass(&self) -> bool {
        matches!(self.kind, FailureKind::Transient | FailureKind::Throttled)
    }
}

#[cfg(test)]
mod tests {
    use super::{FailureKind::*, sort};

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
