//! The flags for the controller's address and the caller's credentials.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use drystone_client::{AdminClient, Credentials};
use drystone_security::{Guard, Keys, Role, Trust};

use crate::options;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct AccessArgs {
    /// The address of the controller's admin API
    #[arg(long, global = true, env = "DRYSTONE_ADMIN", value_name = "URL", default_value = "127.0.0.1:7380")]
    admin: String,
    /// The cluster's keys, from `drystone secrets create`. Agents and controllers need them to listen on a non-loopback address
    #[arg(long, global = true, env = "DRYSTONE_SECRETS_FILE", value_name = "FILE")]
    pub secrets_file: Option<PathBuf>,
    /// An admin or viewer token, from `drystone secrets show`, to use instead of --secrets-file
    #[arg(long, global = true, env = "DRYSTONE_TOKEN_FILE", value_name = "FILE", requires = "ca_file")]
    token_file: Option<PathBuf>,
    /// The cluster's certificate authority, from `drystone secrets show ca`. Required with --token-file
    #[arg(long, global = true, env = "DRYSTONE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

/// The certificate flags of an agent or a controller.
#[derive(clap::Args)]
pub struct TlsNameArgs {
    /// Additional names for this process's certificate, such as the load balancer's. Its own addresses are always included
    #[arg(long, env = "DRYSTONE_TLS_NAME", value_name = "NAME", value_delimiter = ',')]
    tls_name: Vec<String>,
}

impl AccessArgs {
    /// Creates a client for the address in `--admin`.
    pub fn create_admin_client(&self) -> Result<AdminClient> {
        self.create_admin_client_for(&self.admin)
    }

    pub fn create_admin_client_for(&self, address: &str) -> Result<AdminClient> {
        AdminClient::with_credentials(address, self.load_credentials()?)
    }

    /// `--token-file` takes precedence over `--secrets-file`. Returns `None` if neither is set.
    fn load_credentials(&self) -> Result<Option<Credentials>> {
        if let Some(token_file) = &self.token_file
            && let Some(ca_file) = &self.ca_file
        {
            let trust = std::fs::read_to_string(ca_file)
                .map_err(Into::into)
                .and_then(|pem| Trust::from_pem(&pem))
                .with_context(|| format!("cannot load --ca-file {}", ca_file.display()))?;
            let token = options::read_secret_file(token_file)?;
            return Ok(Some(Credentials { trust, token }));
        }
        if self.secrets_file.is_none() {
            return Ok(None);
        }

        let keys = self.read_keys()?;
        let trust = Trust::from_pem(&keys.build_ca_pem()?)?;
        Ok(Some(Credentials { trust, token: keys.get_token(Role::Admin) }))
    }

    pub fn read_keys(&self) -> Result<Keys> {
        Keys::from_file(self.secrets_file.as_ref().context("this command requires --secrets-file")?)
    }

    /// Creates the guard of a server whose certificate covers `addresses` and `tls_names`.
    ///
    /// Without `--secrets-file`, the guard has no keys.
    pub fn create_guard(&self, addresses: &[IpAddr], tls_names: Option<&TlsNameArgs>) -> Result<Guard> {
        let Some(secrets_file) = &self.secrets_file else { return Ok(Guard::default()) };

        let mut dns_names = tls_names.map(|args| args.tls_name.clone()).unwrap_or_default();
        if addresses.iter().any(IpAddr::is_loopback) {
            dns_names.push("localhost".to_owned());
        }
        Guard::watch_secrets_file(secrets_file, addresses.to_vec(), dns_names)
    }
}
