//! SNS, SQS and S3. The SDK's own retries are off, so that one attempt is one request.

mod body;
mod client;
mod error;
mod objects;
mod provision;
mod receive;
mod send;
mod urls;

pub use client::Aws;
pub use receive::Received;
