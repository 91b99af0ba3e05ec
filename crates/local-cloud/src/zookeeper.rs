//! Runs a real ZooKeeper server on loopback, with its default settings.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

/// The path of the jar in Debian's package.
const DEFAULT_CLASSPATH: &str = "/usr/share/java/zookeeper.jar";
const STARTUP_TIMEOUT: Duration = Duration::from_mins(2);
const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(50);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Server {
    pub address: String,
    directory: PathBuf,
    process: Option<Child>,
}

/// Returns whether Debian's jar exists, or `ZOOKEEPER_CLASSPATH` names another path.
pub fn is_installed() -> bool {
    std::env::var_os("ZOOKEEPER_CLASSPATH").is_some_and(|classpath| classpath != DEFAULT_CLASSPATH)
        || Path::new(DEFAULT_CLASSPATH).exists()
}

impl Server {
    /// Writes the server's configuration to `directory`, and does not start it.
    /// `ensemble_config` holds the ensemble's lines of `zoo.cfg`, and is empty for a standalone server.
    pub fn new(directory: &Path, server_id: u32, ensemble_config: &str) -> Result<Self> {
        let port = crate::allocate_port();
        let config = format!(
            "tickTime=2000\ndataDir=data\nclientPortAddress=127.0.0.1\nclientPort={port}\n\
             admin.enableServer=false\ninitLimit=10\nsyncLimit=5\n{ensemble_config}"
        );
        fs::create_dir_all(directory.join("data"))?;
        fs::write(directory.join("zoo.cfg"), config)?;
        fs::write(directory.join("data/myid"), server_id.to_string())?;
        Ok(Self { address: format!("127.0.0.1:{port}"), directory: directory.to_owned(), process: None })
    }

    /// Starts the process, and waits until it serves requests.
    pub async fn start(&mut self) -> Result<()> {
        let mut command = Command::new("java");
        command.args(["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp"]);
        command.arg(std::env::var_os("ZOOKEEPER_CLASSPATH").unwrap_or_else(|| DEFAULT_CLASSPATH.into()));
        command.args(["org.apache.zookeeper.server.quorum.QuorumPeerMain", "./zoo.cfg"]).current_dir(&self.directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let mut process = command.spawn().context("cannot run `java`, which ZooKeeper requires")?;

        let readiness = async {
            while self.get_last_zxid().await.is_none() {
                sleep(STARTUP_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            result = timeout(STARTUP_TIMEOUT, readiness) => {
                result.with_context(|| format!("ZooKeeper at {} did not start within {STARTUP_TIMEOUT:?}", self.address))?;
            }
            status = process.wait() => {
                bail!("ZooKeeper exited during startup ({}); check that ZOOKEEPER_CLASSPATH includes its jar", status?);
            }
        }
        self.process = Some(process);
        Ok(())
    }

    pub async fn kill(&mut self) -> Result<()> {
        let mut process = self.process.take().context("ZooKeeper is not running")?;
        Ok(process.kill().await?)
    }

    pub fn get_pid(&self) -> Option<u32> {
        self.process.as_ref()?.id()
    }

    /// Returns the id of the last transaction, which changes with every write, or `None` if the server is not serving.
    pub async fn get_last_zxid(&self) -> Option<String> {
        let mut stream = TcpStream::connect(&self.address).await.ok()?;
        stream.write_all(b"srvr").await.ok()?;

        // A server that is still starting can accept a connection and never respond.
        let mut response = String::new();
        timeout(RESPONSE_TIMEOUT, stream.read_to_string(&mut response)).await.ok()?.ok()?;
        response.lines().find_map(|line| line.strip_prefix("Zxid: ")).map(str::to_owned)
    }
}
