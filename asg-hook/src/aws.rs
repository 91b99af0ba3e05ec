//! Configures the AWS SDK, and converts its errors.

use std::time::Duration;

use anyhow::anyhow;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_autoscaling::config::retry::RetryConfig;
use aws_sdk_autoscaling::config::{Credentials, SharedCredentialsProvider};
use aws_sdk_autoscaling::error::{DisplayErrorContext, ProvideErrorMetadata};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Polls are serialized, so a call that hangs would block every later poll.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

/// The source of the SDK's region, credentials and endpoint URL.
pub enum Endpoint {
    /// The SDK's default chain: environment variables, profiles or the instance's role.
    FromEnvironment,
    /// An emulator. Nothing is read from the environment, so no call can reach a real account.
    Local { url: String, region: String },
}

pub async fn load_config(endpoint: Endpoint) -> SdkConfig {
    let timeouts =
        TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).operation_attempt_timeout(ATTEMPT_TIMEOUT).build();
    match endpoint {
        Endpoint::FromEnvironment => {
            aws_config::defaults(BehaviorVersion::latest()).timeout_config(timeouts).load().await
        }
        Endpoint::Local { url, region } => SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .endpoint_url(url)
            .region(Region::new(region))
            .credentials_provider(SharedCredentialsProvider::new(Credentials::new(
                "local", "local", None, None, "local",
            )))
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts)
            .build(),
    }
}

/// Uses AWS's error code and message if the response has both, and otherwise 200 characters of the error chain.
pub(crate) fn convert_sdk_error(error: impl ProvideErrorMetadata + std::error::Error) -> anyhow::Error {
    match (error.code(), error.message()) {
        (Some(code), Some(message)) => anyhow!("{code}: {message}"),
        _ => anyhow!("{:.200}", DisplayErrorContext(&error).to_string()),
    }
}
