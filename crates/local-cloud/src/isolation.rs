//! Isolates child processes from the user's AWS account and settings, and allocates loopback ports for them.

use std::ffi::OsStr;
use std::process::Stdio;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use tokio::process::Command;

const ISOLATED_ENVIRONMENT: [(&str, &str); 9] = [
    ("AWS_ACCESS_KEY_ID", "testing"),
    ("AWS_SECRET_ACCESS_KEY", "testing1234"),
    ("AWS_REGION", "us-east-1"),
    ("AWS_DEFAULT_REGION", "us-east-1"),
    ("AWS_CONFIG_FILE", "/dev/null"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("CHECKPOINT_DISABLE", "1"),
    ("NO_PROXY", "*"),
];

/// Builds a command that inherits no `AWS_*` or `DRYSTONE_*` variable, and whose process is killed on drop.
pub fn build_isolated_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["AWS_", "DRYSTONE_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.envs(ISOLATED_ENVIRONMENT).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Returns an unused loopback port. It is below the kernel's ephemeral range and this process returns it only once,
/// so neither an outgoing connection nor another caller takes it before its server binds it.
pub fn allocate_port() -> u16 {
    static NEXT_PORT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    loop {
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        if std::net::TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}
