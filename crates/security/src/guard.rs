//! Authentication and TLS for a server's connections.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, ensure};
use drystone_protocol::frame;
use parking_lot::RwLock;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::certificates::{Credentials, Trust};
use crate::keys::{Keys, Role};
use crate::socket::{self, Socket};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout for a client's first byte, and separately for its password or token.
pub const AUTH_TIMEOUT: Duration = Duration::from_secs(30);
/// The content type of a TLS handshake record, which is the first byte that a TLS client sends.
const TLS_HANDSHAKE_CONTENT_TYPE: u8 = 22;

/// Authenticates connections with the keys in the secrets file.
///
/// The default value has no keys. It accepts every connection, so it allows only loopback listeners.
#[derive(Clone, Default)]
pub struct Guard(Option<Arc<ReloadableSecrets>>);

struct ReloadableSecrets {
    current: RwLock<Arc<Secrets>>,
    generation: AtomicU64,
}

/// One version of the keys, with the TLS credentials that were issued from it.
struct Secrets {
    keys: Keys,
    credentials: Credentials,
}

impl Guard {
    /// Loads the keys at `path`, and issues a certificate for `addresses` and `names`.
    ///
    /// A thread reloads the file every `RELOAD_INTERVAL`, until the last clone of the guard is dropped.
    pub fn watch_secrets_file(path: &Path, addresses: Vec<IpAddr>, names: Vec<String>) -> Result<Self> {
        let build_secrets = move |keys: Keys| {
            let credentials = keys.issue_credentials(&addresses, &names)?;
            anyhow::Ok(Arc::new(Secrets { keys, credentials }))
        };
        let initial_secrets = build_secrets(Keys::from_file(path)?)?;
        let secrets = Arc::new(ReloadableSecrets { current: RwLock::new(initial_secrets), generation: 0.into() });

        let weak_secrets: Weak<ReloadableSecrets> = Arc::downgrade(&secrets);
        let path = path.to_owned();
        std::thread::Builder::new().name("secrets".to_owned()).spawn(move || {
            let mut last_error = None;
            while let Some(secrets) = weak_secrets.upgrade() {
                let reload_keys = || {
                    let keys = Keys::from_file(&path)?;
                    if keys != secrets.current.read().keys {
                        let new_secrets = build_secrets(keys)?;
                        *secrets.current.write() = new_secrets;
                        secrets.generation.fetch_add(1, Release);
                        tracing::info!("the keys have changed");
                    }
                    anyhow::Ok(())
                };
                let error = reload_keys().err().map(|error| format!("{error:#}"));
                if let Some(message) = &error
                    && error != last_error
                {
                    tracing::warn!("{message}; the last keys stay in use");
                }
                last_error = error;

                drop(secrets);
                std::thread::sleep(RELOAD_INTERVAL);
            }
        })?;
        Ok(Self(Some(secrets)))
    }

    pub fn has_keys(&self) -> bool {
        self.0.is_some()
    }

    /// Fails if there are no keys and `address` is not a loopback address.
    pub fn check_listener(&self, address: SocketAddr) -> Result<()> {
        ensure!(
            self.has_keys() || address.ip().is_loopback(),
            "{address} is not on loopback, and would be open to anyone who can reach it. \
             Run `drystone secrets create FILE` once, and give every agent and controller that file with --secrets-file"
        );
        Ok(())
    }

    /// Without keys, every password is valid.
    pub fn is_password_valid(&self, table: &[u8], password: &[u8]) -> bool {
        self.get_secrets().is_none_or(|secrets| secrets.keys.is_password_valid(table, password))
    }

    /// Returns a counter that is incremented whenever the keys change.
    pub fn get_key_generation(&self) -> u64 {
        self.0.as_ref().map_or(0, |secrets| secrets.generation.load(Acquire))
    }

    /// Returns the password of `table`, which is empty without keys.
    pub fn get_password(&self, table: &str) -> String {
        self.get_secrets().map(|secrets| secrets.keys.get_password(table)).unwrap_or_default()
    }

    /// Returns `None` if `token` is invalid. Without keys, every token has the admin role.
    pub fn get_token_role(&self, token: &[u8]) -> Option<Role> {
        self.get_secrets().map_or(Some(Role::Admin), |secrets| secrets.keys.get_token_role(token))
    }

    /// Returns the token with which one controller authenticates to another.
    pub fn get_admin_token(&self) -> Option<String> {
        self.get_secrets().map(|secrets| secrets.keys.get_token(Role::Admin))
    }

    /// Returns the TLS client configuration for connections to other members.
    pub fn get_trust(&self) -> Option<Trust> {
        self.get_secrets().map(|secrets| secrets.credentials.member_trust.clone())
    }

    /// Connects to the member at `address`, and sends `first_message`.
    pub async fn connect_to_member(&self, address: &str, first_message: &impl Message) -> io::Result<Socket> {
        let stream = frame::connect(address).await?;
        let mut socket = match self.get_trust() {
            Some(trust) => timeout(HANDSHAKE_TIMEOUT, trust.connect(address, stream)).await??,
            None => Socket::Left(stream),
        };
        frame::write(&mut socket, first_message).await?;
        Ok(socket)
    }

    /// Accepts another member's connection and reads its first message, both within `HANDSHAKE_TIMEOUT`.
    pub async fn accept_member<M: Message + Default>(&self, stream: TcpStream) -> io::Result<(Socket, M)> {
        frame::configure_cluster_socket(&stream)?;
        let handshake = async {
            let mut socket = match self.get_secrets() {
                Some(secrets) => {
                    let acceptor = TlsAcceptor::from(secrets.credentials.member_server_config.clone());
                    socket::wrap_tls_stream(acceptor.accept(stream).await?)
                }
                None => Socket::Left(stream),
            };
            frame::read(&mut socket).await.map(|first_message| (socket, first_message))
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await?
    }

    /// Accepts a client's connection. With keys, it uses TLS if the client's first byte starts a TLS handshake.
    ///
    /// If there are keys and `plaintext_rejection` is set, a client without TLS is sent those bytes and disconnected.
    pub async fn accept_client(&self, mut stream: TcpStream, plaintext_rejection: Option<&[u8]>) -> io::Result<Socket> {
        let Some(secrets) = self.get_secrets() else { return Ok(Socket::Left(stream)) };

        let mut first_byte = [0];
        timeout(AUTH_TIMEOUT, stream.peek(&mut first_byte)).await??;
        if first_byte[0] == TLS_HANDSHAKE_CONTENT_TYPE {
            let handshake = TlsAcceptor::from(secrets.credentials.client_server_config.clone()).accept(stream);
            return Ok(socket::wrap_tls_stream(timeout(HANDSHAKE_TIMEOUT, handshake).await??));
        }

        let Some(rejection) = plaintext_rejection else { return Ok(Socket::Left(stream)) };
        stream.write_all(rejection).await?;
        stream.shutdown().await?;
        // Closing a socket with unread input sends a TCP reset, which could discard `rejection` before it is read.
        timeout(HANDSHAKE_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await.ok();
        Err(ErrorKind::PermissionDenied.into())
    }

    fn get_secrets(&self) -> Option<Arc<Secrets>> {
        self.0.as_ref().map(|secrets| secrets.current.read().clone())
    }
}
