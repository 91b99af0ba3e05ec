//! Leader discovery through ZooKeeper.

use std::convert::Infallible;

use backon::Retryable;
use drystone_protocol::HostId;
use zookeeper_client::{Client, Error};

use super::{AGENTS_PATH, EPHEMERAL, Ensemble, LEADER_PATH, RETRY_BACKOFF};
use crate::state::store::ControllerAddresses;

/// Calls `on_leader` with the current leader, and again whenever the leader may have changed.
///
/// There are no calls while ZooKeeper is unreachable, so the last value remains in effect. An agent passes its `host`,
/// which is registered as an ephemeral node so that a new leader waits for that agent to connect.
pub async fn follow_leader(
    ensemble: &Ensemble,
    host: Option<&HostId>,
    on_leader: impl Fn(Option<ControllerAddresses>),
) -> Infallible {
    let mut last_error = None;
    let log_new_error = |error: &Error, _delay| {
        if last_error.as_ref() != Some(error) {
            tracing::warn!("{}", ensemble.convert_error(error.clone()));
        }
        last_error = Some(error.clone());
    };
    let watch_leader = || run_watch_session(ensemble, host, &on_leader);
    watch_leader.retry(RETRY_BACKOFF).notify(log_new_error).await.expect("the backoff has no limit")
}

/// Watches the leader node on one new session, until a request fails.
async fn run_watch_session(
    ensemble: &Ensemble,
    host: Option<&HostId>,
    on_leader: &impl Fn(Option<ControllerAddresses>),
) -> Result<Infallible, Error> {
    let client = ensemble.chroot_client(ensemble.connect().await?)?;
    loop {
        if let Some(host) = host {
            register_agent_node(&client, &format!("{AGENTS_PATH}/{host}")).await?;
        }

        // The watch is one-shot, because `zookeeper-client` does not restore persistent watches after a reconnection.
        let (_, watcher) = client.check_and_watch_stat(LEADER_PATH).await?;
        match client.get_data(LEADER_PATH).await {
            Ok((leader_json, _)) => on_leader(serde_json::from_slice(&leader_json).ok()),
            Err(Error::NoNode) => on_leader(None),
            Err(error) => return Err(error),
        }
        watcher.changed().await;
    }
}

async fn register_agent_node(client: &Client, path: &str) -> Result<(), Error> {
    match client.check_stat(path).await? {
        Some(stat) if stat.ephemeral_owner == client.session_id().0 => return Ok(()),
        // The node belongs to a previous session, and would be deleted when that session expires.
        Some(_) => client.delete(path, None).await?,
        None => {}
    }

    match client.create(path, b"", &EPHEMERAL).await {
        // `NoNode` means that no controller has created the root yet. The caller retries when one is elected.
        Ok(_) | Err(Error::NoNode) => Ok(()),
        Err(error) => Err(error),
    }
}
