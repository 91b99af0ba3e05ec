//! `drystone shard-map`: prints the shard map or writes it to a file, once or on every change.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use drystone_client::AdminClient;

use crate::output::print_raw;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct ShardMapArgs {
    /// Keep running, and write the map whenever it changes. While no controller responds, the last map is kept
    #[arg(long)]
    watch: bool,
    /// Replace this file atomically instead of printing
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub async fn export_shard_map(admin: &AdminClient, ShardMapArgs { watch, output }: ShardMapArgs) -> Result<()> {
    let mut last_written_map = None;
    let mut has_logged_error = false;
    loop {
        match admin.get_shard_map().await {
            Ok(map) => {
                has_logged_error = false;
                if last_written_map.as_ref() != Some(&map) {
                    match &output {
                        Some(path) => drystone_files::replace_file_with(path, |file| {
                            // The file is world-readable because routers often run as another user.
                            file.set_permissions(Permissions::from_mode(0o644))?;
                            file.write_all(format!("{map:#}\n").as_bytes())
                        })?,
                        None if watch => print_raw(&map)?,
                        None => print_raw(format!("{map:#}"))?,
                    }
                    last_written_map = Some(map);
                }
            }
            Err(error) if !watch => return Err(error),
            Err(error) => {
                if !has_logged_error {
                    tracing::warn!("{error:#}");
                }
                has_logged_error = true;
            }
        }

        if !watch {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
