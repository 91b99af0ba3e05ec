//! Waits for a change to the tables to reach every host.

use std::time::Duration;

use anyhow::Result;
use drystone_client::AdminClient;

const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub async fn wait_for_table_propagation(admin: &AdminClient) -> Result<()> {
    while !admin.get_status().await?.tables_known {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
