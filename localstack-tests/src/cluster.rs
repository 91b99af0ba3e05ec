//! Starts a `drystone dev` cluster, and drives it through the CLI, the admin API and the Redis protocol.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use drystone_client::{AdminClient, Connection, Credentials, Login, Response, Router};
use drystone_protocol::admin::{HostStatus, Problem, ProblemCode, Status};
use drystone_protocol::slot;
use drystone_security::{Keys, Role, Trust};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::WAIT_TIMEOUT;
use crate::process::{self, Signal};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const STATUS_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// A `drystone dev` on free ports, in a temporary directory. Its logs are printed if the test fails.
pub struct Cluster {
    /// The entry port, as `HOST:PORT`.
    pub redis_address: String,
    pub admin_url: String,
    pub cloud_url: String,
    pub s3_url: Option<String>,
    /// The name of the binary whose `dev` subcommand is run.
    pub program: &'static str,
    /// `None` if the cluster runs without keys.
    pub secrets_file: Option<PathBuf>,
    dev_flags: Vec<String>,
    dev_process: Option<Child>,
    root_dir: TempDir,
}

/// Polls `check` until it returns `Some`, and returns that value. Panics with `description` after [`WAIT_TIMEOUT`].
pub async fn wait_until<T>(description: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?} waiting for: {description}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Formats `response` as text. Array items are separated by spaces, and a null is `nil`.
pub fn format_response(response: &Response) -> String {
    match response {
        Response::Status(text) | Response::Error(text) => text.clone(),
        Response::Integer(number) => number.to_string(),
        Response::Bulk(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        Response::Null => "nil".to_owned(),
        Response::Array(items) => items.iter().map(format_response).collect::<Vec<_>>().join(" "),
    }
}

impl Cluster {
    /// Starts `dev` with `flags`, and waits until it is ready.
    pub async fn start(flags: &[&str]) -> Self {
        let mut cluster = Self::new(flags);
        cluster.start_dev().await;
        cluster
    }

    /// Allocates the ports and the directory. No process runs until [`Self::start_dev`] is called.
    pub fn new(flags: &[&str]) -> Self {
        let redis_port = process::allocate_port();
        let admin_port = process::allocate_port();
        let cloud_port = process::allocate_port();
        let port_flags = [
            format!("--port={redis_port}"),
            format!("--admin-port={admin_port}"),
            format!("--cloud-port={cloud_port}"),
        ];

        Self {
            redis_address: format!("127.0.0.1:{redis_port}"),
            admin_url: format!("http://127.0.0.1:{admin_port}"),
            cloud_url: format!("http://127.0.0.1:{cloud_port}"),
            s3_url: None,
            program: "drystone",
            secrets_file: None,
            dev_flags: flags.iter().map(|flag| (*flag).to_owned()).chain(port_flags).collect(),
            dev_process: None,
            root_dir: tempfile::tempdir().unwrap(),
        }
    }

    /// Creates a secrets file, which enables TLS, tokens and passwords. Call it before [`Self::start_dev`].
    pub async fn with_keys(mut self) -> Self {
        self.run_cli("secrets create keys").await;
        self.secrets_file = Some(self.get_path("keys"));
        self.admin_url = self.admin_url.replace("http:", "https:");
        self
    }

    /// Returns the login for `table`, derived from the current contents of the secrets file if there is one.
    pub fn get_login(&self, table: &str) -> Login {
        let Some(keys) = self.read_keys() else { return Login::new(table, "any") };
        Login { trust: Some(build_trust(&keys)), ..Login::new(table, &keys.get_password(table)) }
    }

    fn read_keys(&self) -> Option<Keys> {
        self.secrets_file.as_ref().map(|path| Keys::from_file(path).unwrap())
    }

    /// Opens `{name}.log` for appending. The file is printed if the test fails.
    pub fn open_log(&self, name: &str) -> File {
        File::options().append(true).create(true).open(self.get_path(&format!("{name}.log"))).unwrap()
    }

    pub fn read_log(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(&format!("{name}.log"))).unwrap()
    }

    /// Starts or restarts `dev` on this cluster's directory, and waits until it prints `redis_address`.
    pub async fn start_dev(&mut self) {
        let child = self.build_dev_command().stdout(Stdio::piped()).stderr(self.open_log("dev")).spawn().unwrap();
        let dev_process = self.dev_process.insert(child);
        let mut stdout_lines = BufReader::new(dev_process.stdout.take().unwrap()).lines();

        let read_banner = async {
            loop {
                let line = stdout_lines.next_line().await.unwrap().expect("`dev` exited before it was ready");
                if line.contains(&self.redis_address) {
                    break;
                }
            }
        };
        tokio::time::timeout(WAIT_TIMEOUT, read_banner).await.expect("`dev` was not ready within WAIT_TIMEOUT");
    }

    pub fn build_dev_command(&self) -> Command {
        let mut command = process::build_binary_command(self.program);
        command.args(["dev", "--dir"]).arg(self.get_dir()).args(&self.dev_flags);
        self.set_optional_environment(&mut command);
        command
    }

    fn set_optional_environment(&self, command: &mut Command) {
        if let Some(secrets_file) = &self.secrets_file {
            command.env("DRYSTONE_SECRETS_FILE", secrets_file);
        }
        if let Some(s3_url) = &self.s3_url {
            command.env("AWS_ENDPOINT_URL_S3", s3_url);
        }
    }

    /// Sends `signal` to `dev`, and waits until it and its agents have exited. Returns whether its exit code was 0.
    pub async fn stop_dev(&mut self, signal: Signal) -> bool {
        let agent_pids: Vec<u32> = self.get_status().await.hosts.iter().filter_map(|host| host.pid).collect();
        let mut dev_process = self.dev_process.take().unwrap();
        process::send_signal(dev_process.id().unwrap(), signal);
        let exit_status = dev_process.wait().await.unwrap();

        let check_agents_exited = async || agent_pids.iter().all(|pid| !process::is_running(*pid)).then_some(());
        wait_until("all agents have exited", check_agents_exited).await;
        exit_status.success()
    }

    /// Returns the directory that `dev` is given as `--dir`.
    pub fn get_dir(&self) -> PathBuf {
        self.get_path("cluster")
    }

    pub fn get_host_dir(&self, host: &HostStatus) -> PathBuf {
        self.get_dir().join("instances").join(&host.id.0)
    }

    /// Builds a `drystone` command that targets this cluster.
    pub fn build_cli_command(&self, arguments: &[&str]) -> Command {
        let mut command = process::build_drystone_command();
        command.args(arguments).env("DRYSTONE_ADMIN", &self.admin_url).current_dir(&self.root_dir);
        self.set_optional_environment(&mut command);
        command
    }

    /// Runs `drystone` with `command_line` split at spaces, asserts that it succeeds, and returns its stdout.
    pub async fn run_cli(&self, command_line: &str) -> String {
        let arguments: Vec<&str> = command_line.split(' ').collect();
        process::run_and_assert_success(&mut self.build_cli_command(&arguments)).await
    }

    /// Runs `drystone` with `command_line` split at spaces, and asserts that it fails with `expected_message`.
    pub async fn assert_cli_fails(&self, command_line: &str, expected_message: &str) {
        let arguments: Vec<&str> = command_line.split(' ').collect();
        process::assert_fails(&mut self.build_cli_command(&arguments), expected_message).await;
    }

    /// Returns the path of `name` in the working directory of CLI commands and scripts.
    pub fn get_path(&self, name: &str) -> PathBuf {
        self.root_dir.path().join(name)
    }

    /// Opens a connection to `table` through the entry port.
    pub async fn connect(&self, table: &str) -> Connection {
        self.get_login(table).connect(&self.redis_address).await.unwrap()
    }

    /// Sends one Redis command, `command_line` split at spaces, to the entry port. Returns the reply as text.
    pub async fn call_command(&self, table: &str, command_line: &str) -> String {
        let arguments: Vec<&str> = command_line.split(' ').collect();
        let mut connection = self.connect(table).await;
        format_response(&connection.call(&arguments).await.unwrap())
    }

    /// Returns the lines of `drystone export` for `table`, sorted.
    pub async fn export_table(&self, table: &str) -> Vec<String> {
        let output = self.run_cli(&format!("export {table}")).await;
        let mut lines: Vec<String> = output.lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// Sends SIGKILL to the agent of `host`, and waits until the cluster has settled with a replacement.
    pub async fn kill_host(&self, host: &HostStatus) -> Status {
        let host_count = self.get_status().await.hosts.len();
        process::send_signal(host.pid.unwrap(), Signal::KILL);
        self.wait_until_host_removed_and_settled(host, host_count).await
    }

    /// Builds an `aws autoscaling` command that targets this cluster's local cloud.
    pub fn build_autoscaling_command(&self, arguments: &[&str]) -> Command {
        let mut command = process::build_aws_command(&self.cloud_url, &["autoscaling"]);
        command.args(arguments);
        command
    }

    /// Builds a command that runs `python/{script_name}`, as [`Self::build_script_command`] does.
    pub fn build_python_command(&self, script_name: &str) -> Command {
        self.build_script_command("python3", &format!("python/{script_name}"))
    }

    /// Builds a command that runs a script, with this cluster's addresses in `REDIS`, `ADMIN` and `CLOUD`.
    pub fn build_script_command(&self, interpreter: &str, script_path: &str) -> Command {
        let mut command = process::build_isolated_command(interpreter);
        command.arg(crate::get_package_path(script_path)).current_dir(&self.root_dir);
        command.env("REDIS", &self.redis_address).env("ADMIN", &self.admin_url).env("CLOUD", &self.cloud_url);
        command
    }

    pub fn create_admin_client(&self) -> AdminClient {
        let credentials =
            self.read_keys().map(|keys| Credentials { trust: build_trust(&keys), token: keys.get_token(Role::Admin) });
        AdminClient::with_credentials(&self.admin_url, credentials).unwrap()
    }

    /// Creates a router for the `default` table.
    pub fn create_router(&self) -> Router {
        Router::new(&self.redis_address, WAIT_TIMEOUT).with_login(self.get_login("default"))
    }

    /// Requests the status, and retries until a controller responds.
    pub async fn get_status(&self) -> Status {
        wait_until("a controller responds", async || {
            tokio::time::timeout(STATUS_REQUEST_TIMEOUT, self.create_admin_client().get_status()).await.ok()?.ok()
        })
        .await
    }

    /// Waits until the cluster has settled with `host_count` live hosts. Uses `drystone wait`, as a user would.
    pub async fn wait_until_settled(&self, host_count: usize) -> Status {
        self.run_cli(&format!("wait --hosts {host_count} --timeout {}s", WAIT_TIMEOUT.as_secs())).await;
        self.get_status().await
    }

    /// Waits until `lost_host` has left the status, and then until the cluster has settled.
    ///
    /// Until the controller detects the loss, the cluster still looks settled.
    pub async fn wait_until_host_removed_and_settled(&self, lost_host: &HostStatus, host_count: usize) -> Status {
        let check_removed =
            async || self.get_status().await.hosts.iter().all(|host| host.id != lost_host.id).then_some(());
        wait_until("the lost host has left the status", check_removed).await;
        self.wait_until_settled(host_count).await
    }

    /// Returns the master of the partition that holds `key` in the first table.
    pub async fn get_master(&self, key: &str) -> HostStatus {
        let status = self.get_status().await;
        let partitions = &status.tables[0].partitions;
        let partition_number = slot::get_partition_number(slot::get_key_slot(key.as_bytes()), partitions.len() as u32);
        let master_id = &partitions[partition_number as usize].master;
        status.hosts.iter().find(|host| Some(&host.id) == master_id.as_ref()).unwrap().clone()
    }

    /// Writes `size_mib` MiB of incompressible 64 KiB values. Returns the last key and its value.
    pub async fn write_random_values(&self, size_mib: usize) -> (String, Vec<u8>) {
        let mut router = self.create_router();
        let mut key = String::new();
        let mut value: Vec<u8> = vec![0; 1 << 16];
        for _ in 0..size_mib * 16 {
            key = format!("bulk-{}", fastrand::u64(..));
            fastrand::fill(&mut value);
            assert_eq!(router.call(&[b"SET", key.as_bytes(), &value]).await.unwrap().as_str(), Some("OK"));
        }
        (key, value)
    }

    /// Waits until the status has a problem with `code`.
    pub async fn wait_for_problem(&self, code: ProblemCode) -> Problem {
        wait_until(&format!("problem {code:?}"), async || self.get_status().await.find_problem(code).cloned()).await
    }

    /// Sets the faults that the local cloud simulates. `path` is empty for the group, or `/INSTANCE_ID`.
    pub async fn set_cloud_faults(&self, path: &str, faults: serde_json::Value) {
        let request = process::create_http_client().put(format!("{}/simulate{path}", self.cloud_url)).json(&faults);
        request.send().await.unwrap().error_for_status().unwrap();
    }

    /// Returns the output of `drystone events`.
    pub async fn get_events(&self) -> String {
        self.run_cli("events").await
    }

    /// Prints each agent's log, and every file directly in `root_dir`.
    fn print_logs(&self) {
        let instance_entries = fs::read_dir(self.get_dir().join("instances")).into_iter().flatten().flatten();
        let agent_logs = instance_entries.map(|entry| entry.path().join("agent.log"));
        let root_entries = fs::read_dir(&self.root_dir).unwrap().flatten();
        let root_files = root_entries.map(|entry| entry.path()).filter(|path| path.is_file());

        for path in agent_logs.chain(root_files) {
            eprintln!("--- {}\n{}", path.display(), fs::read_to_string(&path).unwrap_or_default());
        }
    }
}

fn build_trust(keys: &Keys) -> Trust {
    Trust::from_pem(&keys.build_ca_pem().unwrap()).unwrap()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(pid) = self.dev_process.as_ref().and_then(Child::id) {
            // The agents exit when `dev` does. The sleep lets them exit before `root_dir` is removed.
            process::send_signal(pid, Signal::KILL);
            std::thread::sleep(Duration::from_millis(200));
        }
        if std::thread::panicking() {
            self.print_logs();
        }
    }
}
