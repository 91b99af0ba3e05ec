//! `drystone secrets`: creates the secrets file, derives credentials from its keys, and rotates them.

use std::cmp::Reverse;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use drystone_security::{Keys, Role};

use crate::access::AccessArgs;
use crate::output::{self, print_message};

#[derive(clap::Subcommand)]
pub enum SecretsCommand {
    /// Create a secrets file with one key. Every agent and controller of a cluster needs a copy
    #[command(after_help = "Example:\n  drystone secrets create drystone.secrets")]
    Create { file: PathBuf },
    /// Print a credential that is derived from the keys in --secrets-file
    #[command(after_help = "Example:\n  drystone secrets show viewer-token --secrets-file drystone.secrets")]
    Show { credential: CredentialKind },
    /// Print a table's password. It grants access to that table only
    #[command(after_help = "Example:\n  drystone secrets password users --secrets-file drystone.secrets")]
    Password { table: String },
    /// Apply one step of a key rotation to --secrets-file. Copy the file to every host after each step
    #[command(after_help = "Example:\n  drystone secrets rotate add --secrets-file drystone.secrets")]
    Rotate { step: RotationStep },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum CredentialKind {
    /// A token with full access to the admin API
    AdminToken,
    /// A token with read-only access to the admin API
    ViewerToken,
    /// The certificate authorities, in PEM, for clients that use TLS
    Ca,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum RotationStep {
    /// Add a new key, which is accepted but not yet used. Then distribute the new `ca` to clients
    Add,
    /// Use the new key. Then distribute the new passwords and tokens to clients
    Promote,
    /// Stop accepting the old key
    Retire,
}

pub fn run_command(access: &AccessArgs, command: SecretsCommand) -> Result<()> {
    match command {
        SecretsCommand::Create { file } => {
            create_secrets_file(&file).with_context(|| format!("cannot create {}", file.display()))?;
            print_message(format!(
                "Pass --secrets-file {} to every agent and controller, and keep a secure backup of the file.",
                file.display()
            ))
        }
        SecretsCommand::Show { credential } => {
            let keys = access.read_keys()?;
            match credential {
                CredentialKind::AdminToken => print_secret(keys.get_token(Role::Admin)),
                CredentialKind::ViewerToken => print_secret(keys.get_token(Role::Viewer)),
                CredentialKind::Ca => print_secret(keys.build_ca_pem()?.trim_end()),
            }
        }
        SecretsCommand::Password { table } => print_secret(access.read_keys()?.get_password(&table)),
        SecretsCommand::Rotate { step } => {
            let path = access.secrets_file.as_ref().context("this command requires --secrets-file")?;
            rotate_keys(path, step)
        }
    }
}

fn create_secrets_file(path: &Path) -> Result<()> {
    let mut file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path)?;
    writeln!(file, "{}", generate_secret()?)?;
    file.sync_all()?;
    Ok(())
}

fn print_secret(value: impl AsRef<str>) -> Result<()> {
    output::print_result(&serde_json::json!({"value": value.as_ref()}), value.as_ref())
}

/// Returns 256 random bits, in hexadecimal.
pub fn generate_secret() -> Result<String> {
    let mut random_bytes = [0; 32];
    getrandom::fill(&mut random_bytes)?;
    Ok(random_bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// Applies `step` to the secrets file at `path`, whose first key is the active one. Preserves its owner and mode.
fn rotate_keys(path: &Path, step: RotationStep) -> Result<()> {
    // Validates the file before it is edited as text.
    Keys::from_file(path)?;
    let text = std::fs::read_to_string(path)?;
    let metadata = std::fs::metadata(path)?;
    let mut keys: Vec<String> = text.trim_start_matches('\u{feff}').split_whitespace().map(str::to_owned).collect();

    let key_count = keys.len();
    let expected_count = if let RotationStep::Add = step { 1 } else { 2 };
    ensure!(
        key_count == expected_count,
        "{} has {key_count} keys, but this step requires {expected_count}: the order is add, promote, retire",
        path.display()
    );

    match step {
        RotationStep::Add => keys.push(format!("{}.{}", get_key_generation(&keys[0]) + 1, generate_secret()?)),
        _ if get_key_generation(&keys[0]) == get_key_generation(&keys[1]) => {
            bail!("both keys in {} have the same generation number: edit the file manually", path.display())
        }
        RotationStep::Promote => keys.sort_by_key(|key| Reverse(get_key_generation(key))),
        RotationStep::Retire if get_key_generation(&keys[0]) < get_key_generation(&keys[1]) => {
            bail!("the old key is still in use: promote the new one first")
        }
        RotationStep::Retire => keys.truncate(1),
    }

    drystone_files::replace_file_with(path, |file| {
        fchown(&*file, Some(metadata.uid()), Some(metadata.gid()))?;
        file.set_permissions(metadata.permissions())?;
        writeln!(file, "{}", keys.join("\n"))
    })?;
    print_message(format!("Copy {} to every host before the next step.", path.display()))
}

/// Returns the number before the first `.` in `key`, or 0 if there is none.
///
/// A new key has a higher generation than the key that it replaces, which exposes a repeated or skipped rotation step.
fn get_key_generation(key: &str) -> u64 {
    key.split_once('.').and_then(|(prefix, _)| prefix.parse::<u32>().ok()).map_or(0, u64::from)
}
