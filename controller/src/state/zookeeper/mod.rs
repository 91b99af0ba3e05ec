//! A cluster's nodes in ZooKeeper. Reading or writing them requires the cluster's ZooKeeper password.
//!
//! ```text
//! ROOT/leader       ephemeral: the leading controller's addresses
//! ROOT/term         rewritten at each election; every write checks its version
//! ROOT/records/KEY  the controller's state
//! ROOT/agents/HOST  ephemeral: exists while the agent is running
//! ROOT/shard-map    for routers; the only node that is readable without the password
//! ```

mod discovery;
mod store;

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use backon::ExponentialBuilder;
use zookeeper_client::{Acls, Client, CreateMode, CreateOptions, Error};

pub use self::discovery::follow_leader;
pub use self::store::ZooKeeperStore;

const LEADER_PATH: &str = "/leader";
const TERM_PATH: &str = "/term";
const RECORDS_PATH: &str = "/records";
const SHARD_MAP_PATH: &str = "/shard-map";
const AGENTS_PATH: &str = "/agents";

/// The minimum that a server allows with the default `tickTime`. A dead leader's node expires within one more tick.
const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
/// The delay stays short, because there is no failover until a controller has reconnected.
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();
const PERSISTENT: CreateOptions<'static> = CreateMode::Persistent.with_acls(Acls::creator_all());
const EPHEMERAL: CreateOptions<'static> = CreateMode::Ephemeral.with_acls(Acls::creator_all());

/// A parsed `HOST:PORT[,HOST:PORT...][/ROOT]`.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectString {
    pub servers: String,
    pub root: Option<String>,
}

/// The connection parameters for one cluster's nodes.
#[derive(Clone)]
pub struct Ensemble {
    pub servers: String,
    pub root: String,
    pub password: String,
}

impl FromStr for ConnectString {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (servers, root) = text.split_at(text.find('/').unwrap_or(text.len()));

        let servers: Vec<&str> = servers.split(',').map(str::trim).collect();
        let is_valid_address = |server: &&str| {
            server.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        };
        ensure!(servers.iter().all(is_valid_address), "expected HOST:PORT[,HOST:PORT...][/ROOT]");

        let root = Some(root.trim().trim_end_matches('/')).filter(|root| !root.is_empty());
        let is_valid_segment =
            |segment: &str| !matches!(segment, "" | "." | "..") && segment.bytes().all(|byte| byte.is_ascii_graphic());
        if let Some(root) = root {
            ensure!(root[1..].split('/').all(is_valid_segment), "the root is not a valid path");
        }

        Ok(Self { servers: servers.join(","), root: root.map(str::to_owned) })
    }
}

impl Ensemble {
    /// Opens a session whose paths are absolute. `chroot_client` makes them relative to `root`.
    async fn connect(&self) -> Result<Client, Error> {
        let connector = Client::connector().with_session_timeout(SESSION_TIMEOUT);
        connector.with_auth("digest", format!("drystone:{}", self.password).as_bytes()).connect(&self.servers).await
    }

    fn chroot_client(&self, client: Client) -> Result<Client, Error> {
        client.chroot(self.root.clone()).map_err(|_| Error::BadArguments(&"the root is not a valid path"))
    }

    /// Converts `error` to a message for operators, which names the servers or the root.
    fn convert_error(&self, error: Error) -> anyhow::Error {
        let Self { servers, root, .. } = self;
        match error {
            Error::NoAuth => {
                anyhow!("ZooKeeper refuses access to {root}: the password is not the one that it was made with")
            }
            error => anyhow!("ZooKeeper at {servers}: {error}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connect_string_has_servers_and_an_optional_root() {
        let parse = |text: &str| text.parse::<ConnectString>().map(|parsed| (parsed.servers, parsed.root)).ok();
        assert_eq!(parse("a:1, b:2/x/y/"), Some(("a:1,b:2".into(), Some("/x/y".into()))));
        assert_eq!(parse("a:1/"), Some(("a:1".into(), None)));
        for invalid_text in ["", "a", "zk://a:1", "a:1/x//y", "a:1/.."] {
            assert_eq!(parse(invalid_text), None, "{invalid_text:?}");
        }
    }
}
