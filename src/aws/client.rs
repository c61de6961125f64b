//! The SDK's clients, and what is known about the endpoint behind them.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use aws_config::{
    BehaviorVersion, Region, SdkConfig, retry::RetryConfig, stalled_stream_protection::StalledStreamProtectionConfig,
    timeout::TimeoutConfig,
};
use tokio::time::Instant;
use url::Host;

use crate::{
    contract,
    flow::RetrySettings,
    mapping::{AwsSettings, Delays},
    plan::Account,
    problem::Problem,
    request::Failure,
};

/// Attempts at a call that is not a send. Sends are retried for as long as it takes.
pub const ATTEMPTS: u32 = 6;
/// Calls in flight, of those that are not sends.
pub const CONCURRENCY: usize = 16;
const LOCALSTACK_ACCOUNT: &str = "000000000000";

/// Spaces calls out to stay under a quota.
pub struct Pace {
    gap: Duration,
    /// How many times that gap it leaves, so that others have their part of the quota.
    sharers: AtomicU32,
    next: Mutex<Instant>,
}

impl Pace {
    fn per_second(quota: u32) -> Self {
        Self {
            gap: Duration::from_secs(1).mul_f64(1.15) / quota,
            sharers: AtomicU32::new(1),
            next: Mutex::new(Instant::now()),
        }
    }

    async fn wait(&self) {
        let turn = {
            let mut next = self.next.lock().expect("no holder panics");
            let turn = Instant::now().max(*next);
            *next = turn + self.gap * self.sharers.load(Relaxed);
            turn
        };
        tokio::time::sleep_until(turn).await;
    }
}

pub struct Aws {
    pub(super) config: SdkConfig,
    pub(super) sns: aws_sdk_sns::Client,
    pub(super) sqs: aws_sdk_sqs::Client,
    pub(super) s3: OnceLock<aws_sdk_s3::Client>,
    pub region: String,
    /// The host that `AWS_ENDPOINT_URL` names, if it is set.
    pub(super) endpoint: Option<Host>,
    pub settings: AwsSettings,
    /// By account, what the URLs of its queues start with.
    pub(super) queue_bases: Mutex<HashMap<String, String>>,
    pub(super) url_lookup: tokio::sync::Mutex<()>,
    pub(super) listing: Pace,
    pub(super) subscribing: Pace,
    pub(super) other_sns: Pace,
    pub(super) tagging: Pace,
    pub(super) queue_tagging: Pace,
}

impl Aws {
    pub async fn new(settings: &AwsSettings) -> anyhow::Result<Arc<Self>> {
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
            .ok_or_else(|| Problem::new("no AWS region is set", "set aws.region in the mapping, or AWS_REGION"))?
            .to_string();
        let endpoint = std::env::var("AWS_ENDPOINT_URL_SNS").ok().or(config.endpoint_url().map(Into::into));
        // The attempt timeout covers these two clients' bodies, so watching them would only cost time.
        let unwatched =
            config.to_builder().stalled_stream_protection(StalledStreamProtectionConfig::disabled()).build();
        Ok(Arc::new(Self {
            sns: aws_sdk_sns::Client::new(&unwatched),
            sqs: aws_sdk_sqs::Client::new(&unwatched),
            s3: OnceLock::new(),
            endpoint: endpoint.and_then(|url| Some(url::Url::parse(&url).ok()?.host()?.to_owned())),
            settings: settings.clone(),
            queue_bases: Mutex::default(),
            url_lookup: Default::default(),
            listing: Pace::per_second(30),
            subscribing: Pace::per_second(100),
            tagging: Pace::per_second(10),
            queue_tagging: Pace::per_second(30),
            other_sns: Pace::per_second(contract::publish_quota(&region, false) / 10),
            region,
            config,
        }))
    }

    pub fn delays(&self, account: &Account) -> Delays {
        delays(&self.settings, self.endpoint.as_ref(), account)
    }

    pub fn is_emulator(&self, account: &Account) -> bool {
        is_emulator(&self.settings, self.endpoint.as_ref(), account)
    }

    /// Leaves each of this many replicas an equal part of the quotas for checks, and one more part for commands.
    pub fn share_quotas(&self, replicas: u32) {
        [&self.listing, &self.other_sns].iter().for_each(|pace| pace.sharers.store(replicas + 1, Relaxed));
    }

    pub async fn account(&self) -> Result<Account, Failure> {
        let sts = aws_sdk_sts::Client::new(&self.config);
        let identity = retried("sts:GetCallerIdentity", "", None, || sts.get_caller_identity().send()).await?;
        Ok(Account {
            partition: contract::partition(&self.region).into(),
            region: self.region.clone(),
            id: identity.account().unwrap_or_default().into(),
        })
    }
}

/// An endpoint that is not known to be an emulator may be a proxy or a private link to AWS.
fn is_emulator(settings: &AwsSettings, endpoint: Option<&Host>, account: &Account) -> bool {
    let is_loopback = endpoint.is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost" || name.ends_with(".localhost"),
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    });
    settings.emulator.unwrap_or(is_loopback || account.id == LOCALSTACK_ACCOUNT)
}

fn delays(settings: &AwsSettings, endpoint: Option<&Host>, account: &Account) -> Delays {
    settings.delays.unwrap_or(if is_emulator(settings, endpoint, account) {
        Delays::EMULATOR
    } else {
        Delays::default()
    })
}

/// Makes a call that is not a send, and tries again while that may help.
pub async fn retried<T, E, F>(
    action: &str,
    resource: &str,
    pace: Option<&Pace>,
    call: impl Fn() -> F,
) -> Result<T, Failure>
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
        if failures == ATTEMPTS || !failure.may_pass() {
            return Err(failure);
        }
        tokio::time::sleep(backoff.delay(failures, &mut fastrand::Rng::new())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn three_replicas_leave_a_quarter_of_a_quota() {
        let (pace, start) = (Pace::per_second(30), Instant::now());
        pace.sharers.store(4, Relaxed);
        (0..300).for_each(|_| _ = futures_util::FutureExt::now_or_never(pace.wait()));
        let round = *pace.next.lock().unwrap() - start;
        assert!(3.0 * 300.0 / round.as_secs_f64() < 0.75 * 30.0, "{round:?}");
    }

    #[test]
    fn an_endpoint_is_taken_for_aws_unless_something_says_otherwise() {
        for (host, id, emulator, waits) in [
            (None, "123456789012", None, true),
            (Some("aws-proxy.corp.example"), "123456789012", None, true),
            (Some("192.0.2.7"), "123456789012", None, true),
            (Some("localstack"), LOCALSTACK_ACCOUNT, None, false),
            (Some("127.0.0.1"), "123456789012", None, false),
            (Some("[::1]"), "123456789012", None, false),
            (Some("localhost"), "123456789012", Some(false), true),
            (Some("moto"), "123456789012", Some(true), false),
        ] {
            let (settings, host) =
                (AwsSettings { emulator, ..AwsSettings::default() }, host.map(|host| Host::parse(host).unwrap()));
            let delays = delays(&settings, host.as_ref(), &Account { id: id.into(), ..Account::default() });
            assert_eq!(delays.filter == contract::FILTER_DELAY, waits, "{host:?} for {id}");
        }
    }
}
