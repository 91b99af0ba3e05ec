//! Receives lifecycle events from an SQS queue.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use aws_config::SdkConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, Message};
use backon::{ExponentialBuilder, Retryable};
use drystone_protocol::admin::Hint;
use tokio::sync::mpsc;

use crate::aws::convert_sdk_error;
use crate::events;

/// The maximum wait time that SQS allows.
const LONG_POLL_SECONDS: i32 = 20;
const RETRY_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(3)).with_jitter().without_max_times();

/// Sends a hint to `hints` for each relevant event in the queue at `url`.
///
/// Every message is deleted, even if it is not recognized, so the queue must be dedicated to this cluster.
pub async fn consume_events(config: &SdkConfig, url: &str, group_name: &str, hints: &mpsc::Sender<Hint>) -> Infallible {
    let timeouts =
        TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(LONG_POLL_SECONDS as u64 + 10));
    let sqs_config = aws_sdk_sqs::config::Builder::from(config).timeout_config(timeouts.build()).build();
    let client = Client::from_conf(sqs_config);

    loop {
        let receive = || receive_batch(&client, url, group_name, hints);
        let log_error = |error: &anyhow::Error, _delay| tracing::warn!(url, "cannot read the queue: {error:#}");
        receive.retry(RETRY_BACKOFF).notify(log_error).await.expect("the backoff has no limit");
    }
}

async fn receive_batch(client: &Client, url: &str, group_name: &str, hints: &mpsc::Sender<Hint>) -> Result<()> {
    let request =
        client.receive_message().queue_url(url).max_number_of_messages(10).wait_time_seconds(LONG_POLL_SECONDS);
    let messages = request.send().await.map_err(convert_sdk_error)?.messages.unwrap_or_default();
    for hint in messages.iter().filter_map(|message| events::parse_hint(message.body()?, group_name)) {
        hints.send(hint).await?;
    }

    let build_delete_entry = |(index, message): (usize, Message)| {
        DeleteMessageBatchRequestEntry::builder()
            .id(index.to_string())
            .set_receipt_handle(message.receipt_handle)
            .build()
    };
    let delete_entries = messages.into_iter().enumerate().map(build_delete_entry).collect::<Result<Vec<_>, _>>()?;
    if !delete_entries.is_empty() {
        client
            .delete_message_batch()
            .queue_url(url)
            .set_entries(Some(delete_entries))
            .send()
            .await
            .map_err(convert_sdk_error)?;
    }
    Ok(())
}
