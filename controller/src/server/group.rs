//! Polls the Auto Scaling group, and executes actions on it. A lifecycle event only triggers an earlier poll.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drystone_protocol::admin::Hint;
use drystone_protocol::{HostId, Time};
use futures::StreamExt;
use reqwest::Method;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::{ServiceContext, Term, forward};
use crate::fleet::{Fleet, GroupAdjustment, Instance, InstanceAction, InstancePhase};
use crate::state::store::Store;

/// Low enough to avoid AWS's throttling when a hundred hooks open at the same time.
const MAX_CONCURRENT_CALLS: usize = 4;
/// Hints cannot make polls more frequent than this.
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum poll interval while the group is changing or cannot be read.
const UNSTABLE_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The interval between lifecycle heartbeats while there is no leader.
const HOOK_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const HINT_FORWARD_TIMEOUT: Duration = Duration::from_secs(1);

/// Polls the group every `poll_interval`, or sooner after a hint or while the group is unstable.
pub(super) async fn run_poll_loop(term: &Term, poll_interval: Duration) -> Infallible {
    loop {
        let is_stable = poll_group(term).await;
        let delay = if is_stable { poll_interval } else { poll_interval.min(UNSTABLE_POLL_INTERVAL) };
        sleep(delay.min(MIN_POLL_INTERVAL)).await;
        timeout(delay.saturating_sub(MIN_POLL_INTERVAL), term.poll_requested.notified()).await.ok();
    }
}

/// Polls the group once. Returns whether the poll succeeded and no instance is launching or terminating.
pub(super) async fn poll_group(term: &Term) -> bool {
    let Some(fleet) = &term.fleet else { return true };
    let _poll_guard = term.poll_lock.lock().await;
    let poll_result = fleet.describe_group().await.map_err(|error| format!("{error:#}"));

    let is_instance_stable =
        |instance: &Instance| matches!(instance.phase, InstancePhase::InService | InstancePhase::OutOfService);
    let is_stable = poll_result.as_ref().is_ok_and(|group| group.instances.values().all(is_instance_stable));

    term.controller.lock().handle_group_poll(poll_result, Time::now());
    term.step_requested.notify_one();
    is_stable
}

/// Sends heartbeats for open lifecycle hooks while there is no leader.
///
/// The hooks would otherwise time out, which terminates their instances. A heartbeat is harmless, so it is not fenced.
pub(super) async fn extend_hooks_without_leader(fleet: Option<&dyn Fleet>, store: &dyn Store) -> Infallible {
    loop {
        sleep(HOOK_HEARTBEAT_INTERVAL).await;
        let Some(fleet) = fleet else { continue };
        if store.get_leader().is_some() {
            continue;
        }

        for (id, instance) in fleet.describe_group().await.unwrap_or_default().instances {
            let heartbeat = match instance.phase {
                InstancePhase::TerminatingWait => InstanceAction::ExtendTermination,
                InstancePhase::PendingWait | InstancePhase::WarmingWait => InstanceAction::ExtendLaunch,
                _ => continue,
            };
            fleet.perform_action(&id, heartbeat).await.ok();
        }
    }
}

/// Handles each hint if this controller is the leader, and otherwise forwards it to the leader, without retries.
pub(super) async fn receive_hints(context: &ServiceContext, mut hints: mpsc::Receiver<Hint>) -> Infallible {
    while let Some(hint) = hints.recv().await {
        let term = context.term.lock().clone();
        if let Some(term) = term {
            handle_hint(&term, hint);
        } else if let Some(leader) = context.store.get_leader()
            && let Ok(request) = forward::build_leader_request(context, &leader, Method::POST, "/v1/hints")
        {
            request.json(&hint).timeout(HINT_FORWARD_TIMEOUT).send().await.ok();
        }
    }
    std::future::pending().await
}

pub(super) fn handle_hint(term: &Term, hint: Hint) {
    match hint {
        Hint::Changed => term.poll_requested.notify_one(),
        Hint::Interrupted(instance) => {
            term.controller.lock().handle_spot_interruption(instance, Time::now());
            term.step_requested.notify_one();
        }
    }
}

/// Executes one step's `actions` and `adjustments`. A failure is only logged, because a later step decides again.
pub(super) async fn perform_actions(
    term: Arc<Term>,
    store: Arc<dyn Store>,
    actions: Vec<(HostId, InstanceAction)>,
    adjustments: Vec<GroupAdjustment>,
) {
    let Some(fleet) = &term.fleet else { return };

    // AWS cannot fence a deposed leader, so an empty commit confirms leadership first. Heartbeats and `Protect` are
    // harmless, and need no confirmation.
    let changes_group =
        !adjustments.is_empty() || actions.iter().any(|(_, action)| action.get_event_message().is_some());
    if changes_group && store.commit(Vec::new()).await.is_err() {
        return;
    }

    let perform_action = |(instance, action): (HostId, InstanceAction)| async move {
        if let Err(error) = fleet.perform_action(&instance, action).await {
            tracing::warn!(%instance, ?action, "the Auto Scaling call failed: {error:#}");
        }
    };
    futures::stream::iter(actions).for_each_concurrent(MAX_CONCURRENT_CALLS, perform_action).await;
    for adjustment in adjustments {
        if let Err(error) = fleet.adjust_group(&adjustment).await {
            tracing::warn!(?adjustment, "the Auto Scaling call failed: {error:#}");
        }
    }

    if changes_group {
        poll_group(&term).await;
    }
}
