//! SNS, SQS and S3. The SDK's own retries are off, so that one attempt is one request.

mod body;
mod error;
mod objects;
mod provision;
mod receive;
mod send;

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use anyhow::Context;
use aws_config::{
    BehaviorVersion, Region, SdkConfig, retry::RetryConfig, stalled_stream_protection::StalledStreamProtectionConfig,
    timeout::TimeoutConfig,
};
use tokio::time::Instant;

use crate::{contract, flow::RetrySettings, mapping, plan::Account};

pub use error::{Failure, Kind};
pub use receive::{Depth, Received};
pub use send::{Entry, Sent, Target};

/// Attempts at a call that is not a send. Sends are retried for as long as it takes.
const ATTEMPTS: u32 = 6;
/// Calls in flight, of those that are not sends.
pub const CONCURRENCY: usize = 16;

/// Spaces calls out to stay under a quota.
struct Pace {
    gap: Duration,
    next: Mutex<Instant>,
}

impl Pace {
    fn per_second(quota: u32) -> Self {
        Self { gap: Duration::from_secs(1).mul_f64(1.15) / quota, next: Mutex::new(Instant::now()) }
    }

    async fn wait(&self) {
        let turn = {
            let mut next = self.next.lock().expect("no holder panics");
            let turn = Instant::now().max(*next);
            *next = turn + self.gap;
            turn
        };
        tokio::time::sleep_until(turn).await;
    }
}

pub struct Aws {
    config: SdkConfig,
    sns: aws_sdk_sns::Client,
    sqs: aws_sdk_sqs::Client,
    s3: OnceLock<aws_sdk_s3::Client>,
    pub region: String,
    /// False for LocalStack and other stand-ins.
    pub is_amazon: bool,
    pub attempt_timeout: Duration,
    /// What every queue's URL starts with, once one is known.
    queue_base: OnceLock<String>,
    url_lookup: tokio::sync::Mutex<()>,
    listing: Pace,
    subscribing: Pace,
    other_sns: Pace,
}

impl Aws {
    pub async fn new(settings: &mapping::Aws) -> anyhow::Result<Arc<Self>> {
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(settings.connect_timeout)
            .operation_attempt_timeout(settings.attempt_timeout);
        let mut loader = aws_config::defaults(BehaviorVersion::latest()).timeout_config(timeouts.build());
        if let Some(region) = &settings.region {
            loader = loader.region(Region::new(region.clone()));
        }
        // Credential providers keep their retries; only the clients below lose them.
        let config = loader.load().await.into_builder().retry_config(RetryConfig::disabled()).build();
        let region = config
            .region()
            .context("no AWS region is set\nhelp: set aws.region in the mapping, or AWS_REGION")?
            .to_string();
        let endpoint = std::env::var("AWS_ENDPOINT_URL_SNS").ok().or(config.endpoint_url().map(Into::into));
        let amazons = [".amazonaws.com", ".amazonaws.com.cn", ".amazonaws.eu", ".api.aws"];
        let host = endpoint.and_then(|url| Some(url::Url::parse(&url).ok()?.host_str()?.to_owned()));
        // The attempt timeout covers these two clients' bodies, so watching them would only cost time.
        let unwatched =
            config.to_builder().stalled_stream_protection(StalledStreamProtectionConfig::disabled()).build();
        Ok(Arc::new(Self {
            sns: aws_sdk_sns::Client::new(&unwatched),
            sqs: aws_sdk_sqs::Client::new(&unwatched),
            s3: OnceLock::new(),
            is_amazon: host.is_none_or(|host| amazons.iter().any(|domain| host.ends_with(domain))),
            attempt_timeout: settings.attempt_timeout,
            queue_base: OnceLock::new(),
            url_lookup: Default::default(),
            listing: Pace::per_second(30),
            subscribing: Pace::per_second(100),
            other_sns: Pace::per_second(contract::publish_quota(&region, false) / 10),
            region,
            config,
        }))
    }

    /// How long a new subscription needs before traffic depends on its filter.
    pub fn filter_delay(&self) -> Duration {
        if self.is_amazon { contract::FILTER_DELAY } else { Duration::ZERO }
    }

    /// How long SNS is given to deliver what it has accepted, before something could overtake that.
    pub fn delivery_time(&self) -> Duration {
        Duration::from_secs(if self.is_amazon { 3 } else { 1 })
    }

    pub async fn account(&self) -> Result<Account, Failure> {
        let sts = aws_sdk_sts::Client::new(&self.config);
        let identity = retried("sts:GetCallerIdentity", "", None, || sts.get_caller_identity().send()).await?;
        let partition = identity.arn().and_then(|arn| arn.split(':').nth(1)).unwrap_or("aws");
        Ok(Account {
            partition: partition.into(),
            region: self.region.clone(),
            id: identity.account().unwrap_or_default().into(),
        })
    }
}

/// Makes a call that is not a send, and tries again while that may help.
async fn retried<T, E, F>(action: &str, resource: &str, pace: Option<&Pace>, call: impl Fn() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, aws_sdk_sns::error::SdkError<E>>>,
    E: aws_sdk_sns::error::ProvideErrorMetadata + std::error::Error + 'static,
{
    let backoff = RetrySettings { initial: Duration::from_millis(200), ..RetrySettings::default() };
    let mut failures = 0;
    loop {
        if let Some(pace) = pace {
            pace.wait().await;
        }
        let failure = match call().await {
            Ok(reply) => return Ok(reply),
            Err(error) => Failure::of(action, resource, &error),
        };
        failures += 1;
        if failures == ATTEMPTS || !matches!(failure.kind, Kind::Transient | Kind::Throttled) {
            return Err(failure);
        }
        tokio::time::sleep(backoff.delay(failures, &mut fastrand::Rng::new())).await;
    }
}
