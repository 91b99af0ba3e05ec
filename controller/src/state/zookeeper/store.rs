//! The [`Store`] on ZooKeeper: leader election, and record writes that are fenced by the term.

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use backon::Retryable;
use drystone_protocol::HostId;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use zookeeper_client::{
    Acl, Acls, AuthId, Client, CreateMode, CreateOptions, Error, MultiWriteResult, Permission, SessionState,
};

use super::{
    AGENTS_PATH, EPHEMERAL, Ensemble, LEADER_PATH, PERSISTENT, RECORDS_PATH, RETRY_BACKOFF, SHARD_MAP_PATH, TERM_PATH,
};
use crate::state::store::{ControllerAddresses, Leadership, RecordWrite, Store};

/// Each read is a separate request, so no number of records can exceed the packet limit.
const MAX_CONCURRENT_READS: usize = 256;

/// Below the default packet limit, above which the server closes the connection.
const MAX_NODE_BYTES: usize = 1_000_000;

pub struct ZooKeeperStore {
    ensemble: Ensemble,
    /// While this controller is the leader: its session, and the version of the `TERM_PATH` node.
    term: Mutex<Option<(Client, i32)>>,
    /// While this controller is a standby: the current leader.
    leader: Mutex<Option<ControllerAddresses>>,
}

impl ZooKeeperStore {
    pub fn new(ensemble: Ensemble) -> Self {
        Self { ensemble, term: Mutex::default(), leader: Mutex::default() }
    }

    /// Campaigns on one new session until it wins, then reads every record.
    ///
    /// An error closes the session. That releases the leader node if this controller created it but lost the response.
    async fn run_election(&self, addresses: &ControllerAddresses) -> Result<Leadership, Error> {
        let client = self.connect_and_create_nodes().await?;
        let addresses_json = serde_json::to_vec(addresses).expect("addresses always serialize to JSON");
        let term_version = loop {
            let mut transaction = client.new_multi_writer();
            transaction.add_create(LEADER_PATH, &addresses_json, &EPHEMERAL)?;
            transaction.add_set_data(TERM_PATH, &addresses_json, None)?;
            match transaction.commit().await.map_err(Error::from).as_deref() {
                Ok([_, MultiWriteResult::SetData { stat }]) => break stat.version,
                Ok(_) | Err(Error::NodeExists) => self.wait_for_leader_change(&client).await?,
                Err(error) => return Err(error.clone()),
            }
        };

        let read_record = |key: String| {
            let response = client.get_data(&format!("{RECORDS_PATH}/{key}"));
            async {
                response
                    .await
                    .map(|(bytes, stat)| (key, (stat.version as u64, String::from_utf8_lossy(&bytes).into_owned())))
            }
        };
        let keys = futures::stream::iter(client.list_children(RECORDS_PATH).await?);
        let records = keys.map(read_record).buffer_unordered(MAX_CONCURRENT_READS).try_collect().await?;
        let live_agents = client.list_children(AGENTS_PATH).await?.into_iter().map(HostId::from).collect();

        *self.term.lock() = Some((client, term_version));
        Ok(Leadership { records, live_agents })
    }

    /// Opens a session and creates any missing persistent nodes. The returned client's paths are relative to the root.
    async fn connect_and_create_nodes(&self) -> Result<Client, Error> {
        let client = self.ensemble.connect().await?;
        let root = &self.ensemble.root;

        // Clusters with other passwords must be able to create their roots under the same ancestors.
        let ancestor_acls = [
            Acl::new(Permission::CREATE | Permission::READ, AuthId::anyone()),
            Acl::new(Permission::ALL, AuthId::authed()),
        ];
        for (slash_index, _) in root.match_indices('/').skip(1) {
            let ancestor = &root[..slash_index];
            ensure_node(&client, ancestor, &CreateMode::Persistent.with_acls(Acls::new(&ancestor_acls))).await?;
        }
        for path in ["", TERM_PATH, RECORDS_PATH, AGENTS_PATH] {
            ensure_node(&client, &format!("{root}{path}"), &PERSISTENT).await?;
        }

        // A root that an administrator created has a `world` ACL, which would let anyone replace the leader node.
        let (root_acls, _) = client.get_acl(root).await?;
        if root_acls.iter().any(|acl| acl.auth_id().scheme() == "world") {
            client.set_acl(root, &[Acl::new(Permission::ALL, AuthId::authed())], None).await?;
        }
        self.ensemble.chroot_client(client)
    }

    /// Waits until the leader node changes. Meanwhile, `self.leader` holds that node's addresses.
    async fn wait_for_leader_change(&self, client: &Client) -> Result<(), Error> {
        match client.get_and_watch_data(LEADER_PATH).await {
            Ok((leader_json, _, watcher)) => {
                *self.leader.lock() = serde_json::from_slice(&leader_json).ok();
                watcher.changed().await;
                *self.leader.lock() = None;
                Ok(())
            }
            Err(Error::NoNode) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn get_term(&self) -> Result<(Client, i32)> {
        self.term.lock().clone().context("this controller is not the leader")
    }
}

#[async_trait]
impl Store for ZooKeeperStore {
    async fn acquire_leadership(&self, addresses: &ControllerAddresses) -> Result<Leadership> {
        *self.term.lock() = None;
        let is_retryable = |error: &Error| !matches!(error, Error::NoAuth | Error::AuthFailed | Error::BadArguments(_));
        let log_error = |error: &Error, _delay| tracing::warn!("{}", self.ensemble.convert_error(error.clone()));
        let run_election = || self.run_election(addresses);
        let result = run_election.retry(RETRY_BACKOFF).when(is_retryable).notify(log_error).await;
        result.map_err(|error| self.ensemble.convert_error(error))
    }

    async fn wait_for_leadership_loss(&self) -> anyhow::Error {
        let watch_leadership = async {
            let (client, _) = self.get_term()?;
            let mut session_watcher = client.state_watcher();
            let (stat, node_watcher) = client.check_and_watch_stat(LEADER_PATH).await?;
            let is_leader = stat.is_some_and(|stat| stat.ephemeral_owner == client.session_id().0);
            if is_leader && session_watcher.state() == SessionState::SyncConnected {
                // A disconnection also ends the term, because the session can then expire without notification.
                tokio::select! {
                    state = session_watcher.changed() => return Ok(anyhow!("its ZooKeeper session is {state}")),
                    _ = node_watcher.changed() => {}
                }
            }
            anyhow::Ok(anyhow!("it can no longer confirm that it owns the leader node in ZooKeeper"))
        };
        watch_leadership.await.unwrap_or_else(|error| error)
    }

    async fn publish_shard_map(&self, shard_map: &str) -> Result<()> {
        ensure!(
            shard_map.len() < MAX_NODE_BYTES,
            "its size of {} bytes is too large for a ZooKeeper node (limit {MAX_NODE_BYTES}); use GET /v1/shard-map",
            shard_map.len()
        );

        let (client, term_version) = self.get_term()?;
        let mut transaction = client.new_multi_writer();
        transaction.add_check_version(TERM_PATH, term_version)?;

        let public_acls = [Acl::new(Permission::READ, AuthId::anyone()), Acl::new(Permission::ALL, AuthId::authed())];
        match client.get_data(SHARD_MAP_PATH).await {
            Ok((published_map, _)) if published_map == shard_map.as_bytes() => return Ok(()),
            Ok(_) => transaction.add_set_data(SHARD_MAP_PATH, shard_map.as_bytes(), None)?,
            Err(Error::NoNode) => transaction.add_create(
                SHARD_MAP_PATH,
                shard_map.as_bytes(),
                &CreateMode::Persistent.with_acls(Acls::new(&public_acls)),
            )?,
            Err(error) => return Err(self.ensemble.convert_error(error)),
        }
        transaction.commit().await.map(drop).map_err(|error| self.ensemble.convert_error(error.into()))
    }

    fn get_leader(&self) -> Option<ControllerAddresses> {
        self.leader.lock().clone()
    }

    async fn commit(&self, batch: Vec<RecordWrite>) -> Result<()> {
        let (client, term_version) = self.get_term()?;
        let mut transaction = client.new_multi_writer();
        transaction.add_check_version(TERM_PATH, term_version)?;

        for RecordWrite { key, expected_version, value } in batch {
            let path = format!("{RECORDS_PATH}/{key}");
            let expected_version = expected_version.map(i32::try_from).transpose()?;
            match value {
                Some(value) if expected_version.is_none() => {
                    transaction.add_create(&path, value.as_bytes(), &PERSISTENT)?
                }
                Some(value) => transaction.add_set_data(&path, value.as_bytes(), expected_version)?,
                None => transaction.add_delete(&path, expected_version)?,
            }
        }
        transaction.commit().await.map(drop).map_err(|error| self.ensemble.convert_error(error.into()))
    }
}

/// Creates the node at `path`, unless it exists.
async fn ensure_node(client: &Client, path: &str, options: &CreateOptions<'_>) -> Result<(), Error> {
    // An administrator may have created the node under a parent where `create` would fail with `NoAuth`.
    if client.check_stat(path).await?.is_some() {
        return Ok(());
    }

    match client.create(path, b"", options).await {
        Ok(_) | Err(Error::NodeExists) => Ok(()),
        Err(error) => Err(error),
    }
}
