//! Lets any thread or task stop the agent with an error.

use tokio::sync::mpsc;

#[derive(Clone)]
pub struct FailureSender(mpsc::UnboundedSender<anyhow::Error>);

pub type FailureReceiver = mpsc::UnboundedReceiver<anyhow::Error>;

pub fn create_failure_channel() -> (FailureSender, FailureReceiver) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (FailureSender(sender), receiver)
}

impl FailureSender {
    /// After a failed write the state of the disk is unknown, and only recovery at the next start can establish it.
    pub fn stop_agent(&self, error: anyhow::Error) {
        // The receiver is gone only if the agent is already stopping.
        self.0.send(error).ok();
    }
}
