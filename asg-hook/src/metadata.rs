//! Reads the local instance's metadata from IMDSv2.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aws_config::imds::Client;
use aws_config::imds::client::error::ImdsError;
use aws_sdk_autoscaling::error::DisplayErrorContext;
use drystone_controller::fleet::SPOT_NOTICE;

/// Well below the IMDS rate limit, and short compared with the two-minute Spot warning.
const SPOT_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// A client for the instance metadata service.
pub struct InstanceMetadata(Client);

pub struct InstanceIdentity {
    pub id: String,
    pub zone: String,
    /// The partition number in a placement group.
    pub rack: Option<String>,
    pub address: Option<IpAddr>,
}

impl InstanceMetadata {
    /// Uses EC2's default endpoint if `endpoint` is `None`.
    pub fn new(endpoint: Option<&str>) -> Result<Self> {
        let mut builder = Client::builder();
        if let Some(endpoint) = endpoint {
            builder =
                builder.endpoint(endpoint).map_err(|error| anyhow!("the metadata endpoint is not a URL: {error}"))?;
        }
        Ok(Self(builder.build()))
    }

    pub async fn fetch_identity(&self) -> Result<InstanceIdentity> {
        Ok(InstanceIdentity {
            id: self.fetch_value("instance-id").await?.context("the instance has no id")?,
            zone: self.fetch_value("placement/availability-zone").await?.context("the instance has no zone")?,
            rack: self.fetch_value("placement/partition-number").await?,
            address: self.fetch_value("local-ipv4").await?.map(|address| address.parse()).transpose()?,
        })
    }

    /// Waits for this instance's Spot interruption warning, and returns `SPOT_NOTICE`.
    pub async fn wait_for_interruption(&self) -> String {
        while !matches!(self.fetch_value("spot/instance-action").await, Ok(Some(_))) {
            tokio::time::sleep(SPOT_POLL_INTERVAL).await;
        }
        SPOT_NOTICE.to_owned()
    }

    /// Returns `None` if `path` does not exist.
    async fn fetch_value(&self, path: &str) -> Result<Option<String>> {
        match self.0.get(format!("/latest/meta-data/{path}")).await {
            Ok(value) => Ok(Some(value.into())),
            Err(ImdsError::ErrorResponse(error)) if error.response().status().as_u16() == 404 => Ok(None),
            Err(error) => Err(anyhow!("{:.200}", DisplayErrorContext(&error).to_string())),
        }
    }
}
