//! The state that the leader's tasks share during one term.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drystone_protocol::admin::{ErrorCode, OperationError, Status};
use drystone_protocol::control::Order;
use drystone_protocol::{HostId, get_unix_millis};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;

use super::topology_publisher::TopologyPublisher;
use crate::Controller;
use crate::fleet::Fleet;

const EDIT_POLL_INTERVAL: Duration = Duration::from_millis(2);
const EDIT_COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const STEP_TIMEOUT: Duration = Duration::from_secs(1);

/// One continuous period of leadership.
pub(super) struct Term {
    pub controller: Mutex<Controller>,
    pub fleet: Option<Arc<dyn Fleet>>,
    /// Wakes the step loop when the controller has new input.
    pub step_requested: Notify,
    pub step_finished: Notify,
    /// Wakes the group's poll loop after a hint.
    pub poll_requested: Notify,
    /// Serializes polls of the group, so that an older response never replaces a newer one.
    pub poll_lock: tokio::sync::Mutex<()>,
    pub topology_publisher: TopologyPublisher,
    /// The order queue of each connected agent.
    pub order_senders: Mutex<BTreeMap<HostId, mpsc::Sender<Order>>>,
    /// Serializes operators' edits, so that each one reads the state that the previous one committed.
    edit_lock: tokio::sync::Mutex<()>,
}

impl Term {
    pub fn new(controller: Controller, fleet: Option<Arc<dyn Fleet>>) -> Self {
        Self {
            controller: Mutex::new(controller),
            fleet,
            step_requested: Notify::new(),
            step_finished: Notify::new(),
            poll_requested: Notify::new(),
            poll_lock: tokio::sync::Mutex::default(),
            topology_publisher: TopologyPublisher::default(),
            order_senders: Mutex::default(),
            edit_lock: tokio::sync::Mutex::default(),
        }
    }

    /// Calls `edit`, which can queue updates in the controller, and waits until the store has committed them.
    pub async fn commit_edit<T>(
        &self,
        edit: impl FnOnce(&mut Controller) -> Result<T, OperationError>,
    ) -> Result<T, OperationError> {
        let _edit_guard = self.edit_lock.lock().await;
        // A job's edit, or that of a caller that was cancelled, may be pending. The controller stays locked from the
        // check to the edit, so that no step can queue another in between.
        let edit_when_idle = async {
            self.wait_for_step().await;
            edit(&mut *self.lock_when_no_edit_is_pending().await)
        };
        let output = timeout(EDIT_COMMIT_TIMEOUT, edit_when_idle).await.map_err(|_| {
            ErrorCode::Unavailable.with_message(format!(
                "the controller's store did not confirm an earlier change within {EDIT_COMMIT_TIMEOUT:?}, \
                 so this one was not made: check ZooKeeper, then retry"
            ))
        })??;

        let wait_for_commit = async { drop(self.lock_when_no_edit_is_pending().await) };
        timeout(EDIT_COMMIT_TIMEOUT, wait_for_commit).await.map_err(|_| {
            ErrorCode::OutcomeUnknown.with_message(format!(
                "the controller's store did not confirm the change within {EDIT_COMMIT_TIMEOUT:?}, \
                 so it may or may not take effect: check `drystone status` before you retry"
            ))
        })?;
        self.wait_for_step().await;
        Ok(output)
    }

    async fn lock_when_no_edit_is_pending(&self) -> MutexGuard<'_, Controller> {
        loop {
            {
                let controller = self.controller.lock();
                if !controller.has_pending_edits() {
                    return controller;
                }
            }
            self.step_requested.notify_one();
            tokio::time::sleep(EDIT_POLL_INTERVAL).await;
        }
    }

    pub fn build_status(&self) -> Status {
        self.controller.lock().build_status(get_unix_millis())
    }

    /// Requests a step and waits for it, so that the controller's output reflects all of its input so far.
    pub async fn wait_for_step(&self) {
        let next_step = self.subscribe_to_step();
        self.step_requested.notify_one();
        next_step.await;
    }

    /// The future completes after the first step that ends after this call.
    pub fn subscribe_to_step(&self) -> impl Future<Output = ()> {
        let step_finished = self.step_finished.notified();
        async {
            // If the term has just ended, there is no next step.
            timeout(STEP_TIMEOUT, step_finished).await.ok();
        }
    }

    /// Queues `order` for `host`. Drops it if the host is disconnected or its queue is full, as orders are repeated.
    pub fn send_order(&self, host: &HostId, order: Order) {
        if let Some(order_sender) = self.order_senders.lock().get(host) {
            order_sender.try_send(order).ok();
        }
    }
}
