//! Bodies in S3.

use bytes::Bytes;

use super::client::{Aws, retried};
use crate::{envelope::Claim, request::Failure};

impl Aws {
    fn s3(&self) -> &aws_sdk_s3::Client {
        // Stand-ins have no DNS name for each bucket.
        let amazons = [".amazonaws.com", ".amazonaws.com.cn", ".amazonaws.eu", ".api.aws"];
        let is_stand_in = |host: &url::Host| !amazons.iter().any(|domain| host.to_string().ends_with(domain));
        let config = || {
            aws_sdk_s3::config::Builder::from(&self.config)
                .force_path_style(self.endpoint.as_ref().is_some_and(is_stand_in))
                .build()
        };
        self.s3.get_or_init(|| aws_sdk_s3::Client::from_conf(config()))
    }

    /// Makes one attempt.
    pub async fn put(&self, claim: &Claim, body: Bytes) -> Result<(), Failure> {
        let reply = self.s3().put_object().bucket(&claim.bucket).key(&claim.key).body(body.into()).send().await;
        reply.map(drop).map_err(|error| Failure::of("s3:PutObject", &claim.bucket, &error))
    }

    pub async fn get(&self, claim: &Claim) -> Result<Bytes, Failure> {
        let action = "s3:GetObject";
        let object = retried(action, &claim.bucket, None, || {
            self.s3().get_object().bucket(&claim.bucket).key(&claim.key).send()
        })
        .await?;
        let body = object
            .body
            .collect()
            .await
            .map_err(|error| Failure::new(action, &claim.bucket, "", &error.to_string(), false))?;
        Ok(body.into_bytes())
    }
}
