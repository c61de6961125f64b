//! The URLs of queues. Each is pinned to the applied account: a name alone would mean the queue of
//! whichever account the credentials belong to.

use aws_sdk_sqs::operation::get_queue_url::builders::GetQueueUrlFluentBuilder;

use super::client::{Aws, retried};
use crate::{plan::Account, request::Failure};

const ACTION: &str = "sqs:GetQueueUrl";

impl Aws {
    fn known_url(&self, account: &Account, name: &str) -> Option<String> {
        self.queue_bases.lock().expect("no holder panics").get(&account.id).map(|base| format!("{base}/{name}"))
    }

    fn learn_url(&self, account: &Account, url: Option<String>) -> String {
        let (url, mut bases) = (url.unwrap_or_default(), self.queue_bases.lock().expect("no holder panics"));
        bases.extend(url.rsplit_once('/').map(|(base, _)| (account.id.clone(), base.into())));
        url
    }

    fn lookup(&self, account: &Account, name: &str) -> GetQueueUrlFluentBuilder {
        self.sqs.get_queue_url().queue_name(name).queue_owner_aws_account_id(&account.id)
    }

    /// For the send path, which has its own retries.
    pub(super) async fn queue_url_once(&self, account: &Account, name: &str) -> Result<String, Failure> {
        if let Some(url) = self.known_url(account, name) {
            return Ok(url);
        }
        // A backlog starts hundreds of sends at once. They wait for one lookup, and ask only if it failed.
        let first = self.url_lookup.try_lock();
        if first.is_err() {
            drop(self.url_lookup.lock().await);
        }
        if let Some(url) = self.known_url(account, name) {
            return Ok(url);
        }
        let reply = self.lookup(account, name).send().await.map_err(|error| Failure::of(ACTION, name, &error))?;
        Ok(self.learn_url(account, reply.queue_url))
    }

    pub(super) async fn queue_url(&self, account: &Account, name: &str) -> Result<String, Failure> {
        if let Some(url) = self.known_url(account, name) {
            return Ok(url);
        }
        Ok(self.learn_url(account, retried(ACTION, name, None, || self.lookup(account, name).send()).await?.queue_url))
    }
}
