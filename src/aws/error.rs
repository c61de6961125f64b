//! The SDK's errors as failures.

use std::error::Error;

use aws_sdk_sns::error::{ProvideErrorMetadata, SdkError};

use crate::request::{CREDENTIALS, Failure, FailureKind};

impl Failure {
    pub fn of<E: ProvideErrorMetadata + Error + 'static>(action: &str, resource: &str, error: &SdkError<E>) -> Self {
        let status = error.raw_response().map(|response| response.status().as_u16());
        let ours = status.is_some_and(|status| (400..500).contains(&status) && status != 408);
        match (error.code(), status) {
            // A proxy in front of AWS may say so too, in any words.
            (_, Some(413)) => Self::new(action, resource, "EntityTooLarge", "HTTP status 413", ours),
            (None, Some(301)) if action.starts_with("s3:") => {
                Self::new(action, resource, "PermanentRedirect", "", ours)
            }
            (Some(code), _) => Self::new(action, resource, code, error.message().unwrap_or_default(), ours),
            (None, Some(429)) => Self::new(action, resource, "TooManyRequests", "", ours),
            (None, Some(status)) => {
                Self::new(action, resource, "", &format!("an unreadable reply with HTTP status {status}"), ours)
            }
            (None, None) => {
                let chain = std::iter::successors(error.source(), |&cause| cause.source());
                let why = chain.map(ToString::to_string).collect::<Vec<_>>().join(": ");
                let mut failure = Self::new(action, resource, "", &why, false);
                (failure.kind, failure.problem.remedy) = match why.contains("credential") {
                    true => (FailureKind::Operator, CREDENTIALS.into()),
                    false => (failure.kind, "check the network, and AWS_ENDPOINT_URL if it is set".into()),
                };
                failure
            }
        }
    }
}
