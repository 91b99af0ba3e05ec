//! Starts child processes that are configured to reach only loopback, signals them, and reads their resource usage.

use std::process::Output;
use std::time::Duration;

pub use drystone_local_cloud::{allocate_port, build_isolated_command};
pub use rustix::process::Signal;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, kill_process, setrlimit};
use tokio::process::Command;

use crate::WAIT_TIMEOUT;

/// The unit of the CPU times in `/proc/PID/stat`.
const MILLIS_PER_CLOCK_TICK: u64 = 10;

pub fn build_drystone_command() -> Command {
    build_binary_command("drystone")
}

/// Builds a command for the workspace binary `name`, which is found in an ancestor directory of this executable.
pub fn build_binary_command(name: &str) -> Command {
    let current_executable = std::env::current_exe().unwrap();
    let mut candidate_paths = current_executable.ancestors().skip(1).map(|dir| dir.join(name));
    let Some(binary_path) = candidate_paths.find(|path| path.is_file()) else {
        panic!("binary {name} was not found: run `make build`");
    };
    build_isolated_command(binary_path)
}

/// Builds an AWS CLI command that targets the emulator at `endpoint`.
pub fn build_aws_command(endpoint: &str, arguments: &[&str]) -> Command {
    let mut command = build_isolated_command("aws");
    command.args(["--endpoint-url", endpoint, "--output", "text"]).args(arguments);
    command
}

/// Creates an HTTP client with no proxy and no root certificates.
pub fn create_http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// Runs `command` to completion. Panics if it cannot start, or runs for longer than twice [`WAIT_TIMEOUT`].
pub async fn capture_output(command: &mut Command) -> Output {
    let timeout = 2 * WAIT_TIMEOUT;
    let result = tokio::time::timeout(timeout, command.output()).await;
    let result = result.unwrap_or_else(|_| panic!("{command:?} timed out after {timeout:?}"));
    result.unwrap_or_else(|error| panic!("cannot run {command:?} (`make test` installs it): {error}"))
}

/// Runs `command`, asserts that it exits with code 0, and returns its stdout.
pub async fn run_and_assert_success(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = capture_output(command).await;
    let stdout = String::from_utf8_lossy(&stdout);
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout.into_owned()
}

/// Runs `command`, and asserts that it exits with a non-zero code and that its stderr contains `expected_message`.
pub async fn assert_fails(command: &mut Command, expected_message: &str) {
    let Output { status, stderr, .. } = capture_output(command).await;
    let stderr = String::from_utf8_lossy(&stderr);
    let has_error_code = status.code().is_some_and(|code| code > 0);
    assert!(
        has_error_code && stderr.contains(expected_message),
        "expected {command:?} to fail with {expected_message:?}, got {status}\n{stderr}"
    );
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Returns whether `pid` exists and is not a zombie.
pub fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Raises this process's soft limit on open files to its hard limit.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Returns the total user and system CPU time of `pids`.
pub fn get_cpu_time(pids: &[u32]) -> Duration {
    let read_clock_ticks = |pid: &u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        // `utime` and `stime` are the 12th and 13th fields after the parenthesised command name.
        let (_, fields) = stat.rsplit_once(") ").unwrap();
        fields.split(' ').skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum::<u64>()
    };
    Duration::from_millis(MILLIS_PER_CLOCK_TICK * pids.iter().map(read_clock_ticks).sum::<u64>())
}

/// Measures the CPU usage of `pids` over the next `duration`, as a percentage of one core.
pub async fn measure_cpu_percent(pids: &[u32], duration: Duration) -> f64 {
    let initial_cpu_time = get_cpu_time(pids);
    tokio::time::sleep(duration).await;
    100.0 * (get_cpu_time(pids) - initial_cpu_time).div_duration_f64(duration)
}

/// Reads a numeric field of `/proc/PID/status`, such as `Threads`, or `VmHWM` in KiB.
pub fn read_proc_status_field(pid: u32, field_name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field_name)?.strip_prefix(':')).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}
