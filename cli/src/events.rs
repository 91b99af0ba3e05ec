//! The controller's flags for lifecycle events, and the tasks that receive those events.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::ArgGroup;
use drystone_asg_hook::{SdkConfig, Topic, queue, webhook};
use drystone_protocol::admin::Hint;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use url::Url;

use crate::options;

#[derive(clap::Args)]
#[command(next_help_heading = "Lifecycle events, which only trigger an earlier poll of the group")]
#[command(group(ArgGroup::new("sender").multiple(true).args(["sns_topic", "webhook_key_file"]).requires("webhook_listen")))]
pub struct LifecycleEventArgs {
    /// An SQS queue that only this cluster uses
    #[arg(long, env = "DRYSTONE_QUEUE_URL", value_name = "URL", requires = "group")]
    queue_url: Option<Url>,
    /// The address of the webhook, which serves /sns and /eventbridge
    #[arg(long, env = "DRYSTONE_WEBHOOK_LISTEN", value_name = "IP:PORT", requires_all = ["group", "sender"])]
    webhook_listen: Option<SocketAddr>,
    /// The only topic that /sns accepts
    #[arg(long, env = "DRYSTONE_SNS_TOPIC", value_name = "ARN")]
    sns_topic: Option<Topic>,
    /// Trust SNS signing certificates from this emulator
    #[arg(long, env = "DRYSTONE_SNS_ENDPOINT", value_name = "URL", requires = "sns_topic")]
    sns_endpoint: Option<Url>,
    /// A file with the key that /eventbridge requires in the x-api-key header
    #[arg(long, env = "DRYSTONE_WEBHOOK_KEY_FILE", value_name = "FILE")]
    webhook_key_file: Option<PathBuf>,
}

impl LifecycleEventArgs {
    /// Spawns the queue consumer and the webhook server in `tasks`, if configured. They exit only on failure.
    pub async fn spawn_listeners(
        self,
        config: &SdkConfig,
        group_name: &str,
        hint_sender: &mpsc::Sender<Hint>,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Result<()> {
        if let Some(url) = self.queue_url {
            let config = config.clone();
            let group_name = group_name.to_owned();
            let hint_sender = hint_sender.clone();
            tasks.spawn(async move {
                match queue::consume_events(&config, url.as_str(), &group_name, &hint_sender).await {}
            });
        }

        if let Some(address) = self.webhook_listen {
            let topic = self.sns_topic.map(|topic| match &self.sns_endpoint {
                Some(endpoint) => topic.with_endpoint(endpoint),
                None => topic,
            });
            let api_key = self.webhook_key_file.as_deref().map(options::read_secret_file).transpose()?;
            let settings = webhook::WebhookSettings { group: group_name.to_owned(), topic, api_key };
            let listener = options::bind_listener(address, "--webhook-listen").await?;
            tasks.spawn(webhook::serve(listener, settings, hint_sender.clone()));
        }
        Ok(())
    }
}
