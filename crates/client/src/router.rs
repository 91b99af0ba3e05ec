//! Sends each command to its key's master, or to its nearest replica.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::time::Duration;

use drystone_protocol::slot;
use tokio::time::timeout;

use crate::{Connection, Login, Response};

/// The number of attempts per command, or the number of entry addresses if that is larger.
const MAX_ATTEMPTS: usize = 8;
/// The delay before the third and later attempts. Hosts receive a topology change at different times.
const RETRY_DELAY: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub enum RouterError {
    #[error("no master could be reached, and the command was not executed")]
    NotExecuted,
    #[error("the login was refused: {0}")]
    Denied(io::Error),
    #[error("the command may or may not have been executed: {0}")]
    Unknown(io::Error),
}

/// A master or follower in the slot map.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub address: String,
    pub zone: Option<String>,
}

/// A cluster-aware Redis client. It resends a write only if the earlier attempt was certainly not executed.
pub struct Router {
    /// The slot map is fetched from the first address. The list is rotated when that fails.
    entry_addresses: Vec<String>,
    timeout: Duration,
    login: Login,
    zone: Option<String>,
    /// The result of [`fetch_slot_map`]. It is cleared to make the next command fetch it again.
    slot_map: BTreeMap<u16, Vec<Node>>,
    /// Idle connections, keyed by address and by whether the connection has sent `READONLY`.
    connections: HashMap<(String, bool), Connection>,
}

impl Router {
    /// `entry_addresses` is an address that always reaches some host, such as a load balancer's, or a comma-separated
    /// list of which at least one is reachable. `timeout` applies to each connection attempt and each request.
    pub fn new(entry_addresses: &str, timeout: Duration) -> Self {
        Self {
            entry_addresses: entry_addresses.split(',').map(str::to_owned).collect(),
            timeout,
            login: Login::default(),
            zone: None,
            slot_map: BTreeMap::new(),
            connections: HashMap::new(),
        }
    }

    /// Sets the login, which selects the table. Without a login, the router uses the table `default`.
    #[must_use]
    pub fn with_login(self, login: Login) -> Self {
        Self { login, ..self }
    }

    /// Sets the caller's zone, which [`Self::nearest`] and [`Self::read_nearby`] prefer.
    #[must_use]
    pub fn in_zone(self, zone: &str) -> Self {
        Self { zone: Some(zone.to_owned()), ..self }
    }

    /// Returns the address of the master of `key`, according to the cached slot map.
    pub async fn master_of(&mut self, key: &[u8]) -> Option<String> {
        self.resolve_address(slot::get_key_slot(key), false).await.ok()?
    }

    /// Returns the address of a replica of `key` in the caller's zone or, if there is none, of its master.
    pub async fn nearest(&mut self, key: &[u8]) -> Option<String> {
        self.resolve_address(slot::get_key_slot(key), true).await.ok()?
    }

    /// Sends `command` to the master of its key, which must be `command[1]`.
    pub async fn call(&mut self, command: &[impl AsRef<[u8]>]) -> Result<Response, RouterError> {
        self.call_on(get_command_slot(command), command).await
    }

    /// Sends `command` to the master of `slot`.
    pub async fn call_on(&mut self, slot: u16, command: &[impl AsRef<[u8]>]) -> Result<Response, RouterError> {
        self.send_command(slot, false, command).await
    }

    /// Sends a read to the nearest replica, whose data can be slightly stale. Falls back to the master on failure.
    pub async fn read_nearby(&mut self, command: &[impl AsRef<[u8]>]) -> Result<Response, RouterError> {
        match self.send_command(get_command_slot(command), true, command).await {
            Ok(response) => Ok(response),
            Err(_) => self.call(command).await,
        }
    }

    /// Retries only after a failed connection attempt or a `MOVED` error, when the command was not executed.
    async fn send_command(
        &mut self,
        slot: u16,
        is_nearby_read: bool,
        command: &[impl AsRef<[u8]>],
    ) -> Result<Response, RouterError> {
        let mut redirect_address = None;
        for attempt in 0..MAX_ATTEMPTS.max(self.entry_addresses.len()) {
            if attempt > 1 {
                tokio::time::sleep(RETRY_DELAY).await;
            }

            let address = match redirect_address.take() {
                Some(address) => Some(address),
                None => self.resolve_address(slot, is_nearby_read).await?,
            };
            let Some((mut connection, address)) = self.acquire_connection(address, is_nearby_read).await else {
                self.slot_map.clear();
                continue;
            };

            let result = timeout(self.timeout, connection.call(command)).await.map_err(io::Error::from).flatten();
            let response = match result {
                Ok(response) => response,
                Err(error) => {
                    self.slot_map.clear();
                    return Err(RouterError::Unknown(error));
                }
            };
            self.connections.insert((address, is_nearby_read), connection);

            match &response {
                Response::Error(message) if message.starts_with("MOVED ") => {
                    redirect_address = message.rsplit(' ').next().map(str::to_owned);
                    self.slot_map.clear();
                }
                _ => return Ok(response),
            }
        }
        Err(RouterError::NotExecuted)
    }

    /// Returns the address of the master of `slot` or, with `is_nearby_read`, of a replica in the caller's zone if
    /// there is one. Returns `None` if the slot map is unavailable.
    async fn resolve_address(&mut self, slot: u16, is_nearby_read: bool) -> Result<Option<String>, RouterError> {
        if self.slot_map.is_empty() {
            self.refresh_slot_map().await?;
        }

        let nodes = self.slot_map.range(..=slot).next_back().map_or(&[][..], |(_, nodes)| nodes);
        let same_zone_node = nodes.iter().find(|node| is_nearby_read && node.zone == self.zone);
        Ok(same_zone_node.or(nodes.first()).map(|node| node.address.clone()))
    }

    /// Fetches the slot map, and closes the connections to addresses that are not in it. Only a rejected login is an
    /// error. After any other failure, the next call tries the next entry address.
    async fn refresh_slot_map(&mut self) -> Result<(), RouterError> {
        let fetch_future = async {
            let mut connection = self.login.connect(&self.entry_addresses[0]).await?;
            fetch_slot_map(&mut connection).await
        };
        match timeout(self.timeout, fetch_future).await {
            Ok(Ok(slot_map)) => self.slot_map = slot_map,
            Ok(Err(error)) if error.kind() == ErrorKind::PermissionDenied => return Err(RouterError::Denied(error)),
            _ => self.entry_addresses.rotate_left(1),
        }

        self.connections
            .retain(|(address, _), _| self.slot_map.values().flatten().any(|node| node.address == *address));
        Ok(())
    }

    /// Takes an idle connection to `address` from the pool, or opens a new one. Returns it with its address.
    async fn acquire_connection(
        &mut self,
        address: Option<String>,
        is_read_only: bool,
    ) -> Option<(Connection, String)> {
        let pool_key = (address?, is_read_only);
        let idle_connection = self.connections.remove(&pool_key);
        let (address, _) = pool_key;
        if let Some(mut connection) = idle_connection
            && !connection.is_stale().await
        {
            return Some((connection, address));
        }

        let connect_future = async {
            let mut connection = self.login.connect(&address).await.ok()?;
            if is_read_only {
                connection.call(&["READONLY"]).await.ok()?;
            }
            Some(connection)
        };
        let connection = timeout(self.timeout, connect_future).await.ok()??;
        Some((connection, address))
    }
}

/// Sends `CLUSTER SLOTS`. Returns a map from the first slot of each range to its master, followed by its followers.
pub async fn fetch_slot_map(connection: &mut Connection) -> io::Result<BTreeMap<u16, Vec<Node>>> {
    let response = connection.call(&["CLUSTER", "SLOTS"]).await?;
    response
        .as_array()
        .and_then(|ranges| ranges.iter().map(parse_slot_range).collect())
        .ok_or_else(|| io::Error::other("the reply to CLUSTER SLOTS is not a slot map"))
}

/// Parses `[first_slot, last_slot, node...]`.
fn parse_slot_range(range: &Response) -> Option<(u16, Vec<Node>)> {
    let [Response::Integer(first_slot), _, nodes @ ..] = range.as_array()? else { return None };
    let first_slot = u16::try_from(*first_slot).ok()?;
    let nodes = nodes.iter().map(parse_node).collect::<Option<_>>()?;
    Some((first_slot, nodes))
}

/// Parses `[ip, port, node_id, metadata]`, of which the last two are optional. `metadata` alternates names and values.
fn parse_node(node: &Response) -> Option<Node> {
    let [ip, Response::Integer(port), optional_fields @ ..] = node.as_array()? else { return None };
    let metadata = optional_fields.get(1).and_then(Response::as_array).unwrap_or_default();
    let (metadata_pairs, _) = metadata.as_chunks::<2>();
    let zone_pair = metadata_pairs.iter().find(|[name, _]| name.as_str() == Some("availability-zone"));
    Some(Node {
        address: format!("{}:{port}", ip.as_str()?),
        zone: zone_pair.and_then(|[_, zone]| zone.as_str()).map(str::to_owned),
    })
}

/// Returns the slot of `command[1]`, or of the empty key if the command has no arguments.
fn get_command_slot(command: &[impl AsRef<[u8]>]) -> u16 {
    slot::get_key_slot(command.get(1).map_or(&[][..], AsRef::as_ref))
}
