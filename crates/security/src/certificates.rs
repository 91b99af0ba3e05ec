//! Certificates and TLS configurations.
//!
//! A certificate authority (CA) is derived from each key. A process issues its own certificate, in memory, whenever the
//! keys change.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivateSec1KeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig, WantsVerifier, WantsVersions,
};

use crate::AUTH_TIMEOUT;
use crate::keys::{Key, Keys};
use crate::socket::{self, Socket};

/// A name in the certificate of every cluster member (agent or controller). Members verify this name instead of an
/// address, because addresses change.
const MEMBER_SERVER_NAME: &str = "member.drystone.internal";
/// The SEC 1 DER encoding of a P-256 private key is this prefix, the 32-byte scalar, then `SEC1_SUFFIX`.
const SEC1_PREFIX: &[u8] = b"\x30\x31\x02\x01\x01\x04\x20";
const SEC1_SUFFIX: &[u8] = b"\xa0\x0a\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";

/// A TLS client configuration, with the certificate authorities that it trusts.
#[derive(Clone)]
pub struct Trust {
    config: Arc<ClientConfig>,
    /// The cluster's CAs. If this is empty, the system's CAs apply, and the server's certificate must match its hostname.
    ca_certificates: Vec<CertificateDer<'static>>,
}

/// The TLS configurations that use one process's certificate.
pub(crate) struct Credentials {
    /// Accepts other members, and requires a client certificate.
    pub member_server_config: Arc<ServerConfig>,
    /// Accepts Redis and HTTP clients, which have no certificate.
    pub client_server_config: Arc<ServerConfig>,
    /// Connects to other members.
    pub member_trust: Trust,
}

impl Key {
    fn derive_ca(&self) -> Result<CertifiedIssuer<'static, KeyPair>> {
        let mut scalar = *self.derive_secret("authority", b"").as_bytes();
        // Clearing the top bit keeps the scalar below the order of the curve.
        scalar[0] &= 0x7f;
        let private_key = PrivateSec1KeyDer::from([SEC1_PREFIX, &scalar, SEC1_SUFFIX].concat());
        let key_pair = KeyPair::try_from(&PrivateKeyDer::Sec1(private_key))?;

        let common_name = format!("Drystone {:.16}", self.derive_secret("name", b"").to_hex().as_str());
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(CertifiedIssuer::self_signed(params, key_pair)?)
    }
}

impl Keys {
    /// Returns every key's CA certificate in PEM format, for clients to trust.
    pub fn build_ca_pem(&self) -> Result<String> {
        self.0.iter().map(|key| Ok(key.derive_ca()?.pem())).collect()
    }

    /// Issues a certificate for `addresses` and `names`, signed by the first key's CA.
    pub(crate) fn issue_credentials(&self, addresses: &[IpAddr], names: &[String]) -> Result<Credentials> {
        let mut subject_alt_names: Vec<String> = addresses.iter().map(IpAddr::to_string).collect();
        subject_alt_names.extend_from_slice(names);
        subject_alt_names.push(MEMBER_SERVER_NAME.to_owned());
        let mut params = CertificateParams::new(subject_alt_names)
            .with_context(|| format!("invalid certificate name among {names:?}"))?;
        params.distinguished_name.push(DnType::CommonName, MEMBER_SERVER_NAME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;

        let key_pair = KeyPair::generate()?;
        let issuer = self.0[0].derive_ca()?;
        let chain = vec![params.signed_by(&key_pair, &*issuer)?.der().clone()];
        let private_key = PrivateKeyDer::from(key_pair);
        let ca_certificates = Trust::from_pem(&self.build_ca_pem()?)?.ca_certificates;

        let member_verifier =
            WebPkiClientVerifier::builder_with_provider(build_root_store(&ca_certificates), create_provider())
                .build()?;
        let member_server_config = with_default_versions(ServerConfig::builder_with_provider(create_provider()))
            .with_client_cert_verifier(member_verifier)
            .with_single_cert(chain.clone(), private_key.clone_key())?;
        let client_server_config = with_default_versions(ServerConfig::builder_with_provider(create_provider()))
            .with_no_client_auth()
            .with_single_cert(chain.clone(), private_key.clone_key())?;
        let member_client_config = with_default_versions(ClientConfig::builder_with_provider(create_provider()))
            .with_root_certificates(build_root_store(&ca_certificates))
            .with_client_auth_cert(chain, private_key)?;

        Ok(Credentials {
            member_server_config: Arc::new(member_server_config),
            client_server_config: Arc::new(client_server_config),
            member_trust: Trust { config: Arc::new(member_client_config), ca_certificates },
        })
    }
}

impl Trust {
    /// Trusts one cluster. `pem` is the output of `drystone secrets show ca`.
    pub fn from_pem(pem: &str) -> Result<Self> {
        let pem = pem.trim_start_matches('\u{feff}');
        let ca_certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let root_store = build_root_store(&ca_certificates);
        ensure!(!root_store.is_empty(), "no PEM certificate found");

        let config = with_default_versions(ClientConfig::builder_with_provider(create_provider()))
            .with_root_certificates(root_store)
            .with_no_client_auth();
        Ok(Self { config: Arc::new(config), ca_certificates })
    }

    /// Trusts the system's CAs, or those in `SSL_CERT_FILE`.
    pub fn from_system_roots() -> Self {
        let root_store = build_root_store(&rustls_native_certs::load_native_certs().certs);
        let config = with_default_versions(ClientConfig::builder_with_provider(create_provider()))
            .with_root_certificates(root_store)
            .with_no_client_auth();
        Self { config: Arc::new(config), ca_certificates: Vec::new() }
    }

    /// Runs the TLS handshake on `stream`, which is connected to `address` (`HOST:PORT`).
    pub async fn connect(&self, address: &str, stream: TcpStream) -> io::Result<Socket> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let expected_name = if self.ca_certificates.is_empty() { host } else { MEMBER_SERVER_NAME };
        let server_name = ServerName::try_from(expected_name.to_owned()).map_err(io::Error::other)?;

        let tls_stream = TlsConnector::from(self.config.clone()).connect(server_name, stream).await?;
        Ok(socket::wrap_tls_stream(tls_stream))
    }

    /// Configures an HTTP client for the admin API.
    ///
    /// The client ignores proxy settings, because an internet proxy cannot reach a controller's private network.
    pub fn create_http_client_builder(trust: Option<&Self>) -> reqwest::Result<reqwest::ClientBuilder> {
        let ca_certificates = trust
            .iter()
            .flat_map(|trust| &trust.ca_certificates)
            .map(|certificate| reqwest::Certificate::from_der(certificate))
            .collect::<Result<Vec<_>, _>>()?;

        Ok(reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only(ca_certificates)
            // These CAs issue certificates only to cluster members, so the hostname needs no verification.
            .tls_danger_accept_invalid_hostnames(trust.is_some())
            .redirect(reqwest::redirect::Policy::none())
            .pool_idle_timeout(AUTH_TIMEOUT / 2))
    }
}

fn build_root_store(ca_certificates: &[CertificateDer<'static>]) -> Arc<RootCertStore> {
    let mut root_store = RootCertStore::empty();
    root_store.add_parsable_certificates(ca_certificates.iter().cloned());
    root_store.into()
}

fn create_provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

fn with_default_versions<S: ConfigSide>(builder: ConfigBuilder<S, WantsVersions>) -> ConfigBuilder<S, WantsVerifier> {
    builder.with_safe_default_protocol_versions().expect("aws-lc-rs supports the default TLS versions")
}
