//! Verifies that a message is signed by SNS and comes from the configured topic.

use std::collections::HashMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::signature::{
    RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde::Deserialize;
use url::{Origin, Url};

/// Shorter than SNS's timeout for the webhook's response.
const FETCH_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_RESPONSE_BYTES: usize = 64 << 10;
const MAX_CACHED_KEYS: usize = 16;

/// The SNS topic from which the webhook accepts messages.
#[derive(Clone)]
pub struct Topic {
    arn: String,
    /// The only origin that is allowed in certificate URLs and subscription confirmation URLs.
    origin: Origin,
}

/// The JSON body of a request from SNS.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Envelope {
    #[serde(rename = "Type")]
    message_type: String,
    message_id: String,
    topic_arn: String,
    subject: Option<String>,
    message: String,
    timestamp: String,
    token: Option<String>,
    #[serde(rename = "SubscribeURL")]
    subscribe_url: Option<String>,
    signature_version: String,
    signature: String,
    #[serde(rename = "SigningCertURL")]
    signing_cert_url: String,
}

pub(crate) enum SnsError {
    /// The message failed verification.
    Untrusted(anyhow::Error),
    /// A certificate or confirmation URL could not be fetched, so SNS should retry the delivery.
    Transient(anyhow::Error),
}

pub(crate) struct SnsVerifier {
    topic: Topic,
    http_client: reqwest::Client,
    /// Cached public keys, by certificate URL.
    public_keys: Mutex<HashMap<Url, Vec<u8>>>,
}

impl FromStr for Topic {
    type Err = anyhow::Error;

    fn from_str(arn: &str) -> Result<Self> {
        let ["arn", partition, "sns", region, _account, _name] = arn.split(':').collect::<Vec<_>>()[..] else {
            bail!("expected arn:aws:sns:REGION:ACCOUNT:NAME");
        };
        ensure!(region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'), "{region:?} is not a region");
        let domain = if partition == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" };
        Ok(Self { arn: arn.to_owned(), origin: Url::parse(&format!("https://sns.{region}.{domain}"))?.origin() })
    }
}

impl Topic {
    /// Trusts the emulator at `url` instead of the region's SNS endpoint.
    #[must_use]
    pub fn with_endpoint(self, url: &Url) -> Self {
        Self { origin: url.origin(), ..self }
    }

    /// Parses `url`, which must have the topic's origin and no user name.
    fn parse_trusted_url(&self, url: &str) -> Result<Url> {
        let trusted_url = Url::parse(url).ok().filter(|url| url.origin() == self.origin && url.username().is_empty());
        trusted_url.with_context(|| {
            format!("a URL in the message does not have the origin {}", self.origin.ascii_serialization())
        })
    }

    /// Runs the checks that do not need the signing certificate, and returns that certificate's URL.
    fn validate_envelope(&self, envelope: &Envelope) -> Result<Url> {
        // A valid signature proves only that SNS sent the message, and anyone can create a topic.
        ensure!(envelope.topic_arn == self.arn, "the message is from another topic");

        let url = self.parse_trusted_url(&envelope.signing_cert_url)?;
        // With a query string, the same host serves API calls, whose responses can echo the caller's input.
        ensure!(
            url.path().ends_with(".pem") && url.query().is_none(),
            "SigningCertURL must end in .pem and have no query string"
        );
        Ok(url)
    }
}

impl Envelope {
    /// Builds the canonical string that SNS signs.
    fn build_string_to_sign(&self) -> String {
        let is_confirmation = self.message_type != "Notification";
        let fields = [
            ("Message", Some(&self.message)),
            ("MessageId", Some(&self.message_id)),
            ("Subject", self.subject.as_ref().filter(|_| !is_confirmation)),
            ("SubscribeURL", self.subscribe_url.as_ref().filter(|_| is_confirmation)),
            ("Timestamp", Some(&self.timestamp)),
            ("Token", self.token.as_ref().filter(|_| is_confirmation)),
            ("TopicArn", Some(&self.topic_arn)),
            ("Type", Some(&self.message_type)),
        ];
        fields.into_iter().filter_map(|(name, value)| Some(format!("{name}\n{}\n", value?))).collect()
    }

    fn verify_signature(&self, public_key: &[u8]) -> Result<()> {
        let algorithm = match &*self.signature_version {
            "1" => &RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
            "2" => &RSA_PKCS1_2048_8192_SHA256,
            _ => bail!("SignatureVersion must be 1 or 2"),
        };
        let signature = BASE64_STANDARD.decode(&self.signature).context("the signature is not base64")?;
        UnparsedPublicKey::new(algorithm, public_key)
            .verify(self.build_string_to_sign().as_bytes(), &signature)
            .map_err(|_| anyhow!("the signature is invalid"))
    }
}

impl SnsVerifier {
    pub fn new(topic: Topic) -> Result<Self> {
        let http_client =
            reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(FETCH_TIMEOUT).build()?;
        Ok(Self { topic, http_client, public_keys: Mutex::default() })
    }

    /// Verifies `envelope`. Returns the message of a notification, and confirms a subscription request.
    pub async fn process_envelope(&self, envelope: Envelope) -> Result<Option<String>, SnsError> {
        let certificate_url = self.topic.validate_envelope(&envelope).map_err(SnsError::Untrusted)?;
        let public_key = self.get_public_key(certificate_url).await.map_err(SnsError::Transient)?;
        envelope.verify_signature(&public_key).map_err(SnsError::Untrusted)?;

        if envelope.message_type == "SubscriptionConfirmation" {
            let url = self
                .topic
                .parse_trusted_url(envelope.subscribe_url.as_deref().unwrap_or_default())
                .map_err(SnsError::Untrusted)?;
            self.fetch_body(url).await.map_err(SnsError::Transient)?;
            tracing::info!(topic = self.topic.arn, "confirmed the webhook's subscription");
        }
        Ok((envelope.message_type == "Notification").then_some(envelope.message))
    }

    /// Returns the public key of the certificate at `url`, which is trusted because SNS's own host serves it over TLS.
    async fn get_public_key(&self, url: Url) -> Result<Vec<u8>> {
        if let Some(key) = self.public_keys.lock().get(&url) {
            return Ok(key.clone());
        }

        let certificate = self.fetch_body(url.clone()).await?;
        let (_, pem) =
            x509_parser::pem::parse_x509_pem(&certificate).map_err(|_| anyhow!("the certificate is not PEM"))?;
        let key = pem.parse_x509()?.public_key().subject_public_key.data.to_vec();

        let mut public_keys = self.public_keys.lock();
        if public_keys.len() >= MAX_CACHED_KEYS {
            public_keys.clear();
        }
        public_keys.insert(url, key.clone());
        Ok(key)
    }

    async fn fetch_body(&self, url: Url) -> Result<Vec<u8>> {
        // A confirmation URL contains a token, so errors omit the URL to keep it out of the log.
        let mut response = self.http_client.get(url).send().await.map_err(reqwest::Error::without_url)?;
        ensure!(response.status().is_success(), "SNS responded with status {}", response.status());

        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= MAX_RESPONSE_BYTES, "SNS's response exceeds {MAX_RESPONSE_BYTES} bytes");
        }
        Ok(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_topics_own_region_can_supply_a_certificate() {
        let topic: Topic = "arn:aws:sns:eu-west-1:111122223333:events".parse().unwrap();
        let is_accepted = |arn: &str, url: &str| {
            let envelope = serde_json::json!({
                "Type": "Notification", "MessageId": "", "Message": "", "Timestamp": "", "SignatureVersion": "2",
                "Signature": "", "TopicArn": arn, "SigningCertURL": url,
            });
            topic.validate_envelope(&serde_json::from_value(envelope).unwrap()).is_ok()
        };
        let valid_url = "https://sns.eu-west-1.amazonaws.com/SimpleNotificationService-1.pem";
        assert!(is_accepted(&topic.arn, valid_url));
        assert!(!is_accepted("arn:aws:sns:eu-west-1:444455556666:events", valid_url));

        let invalid_edits = [
            ("https", "http"),
            ("eu-west-1", "s3-eu-west-1"),
            (".com", ".com.example"),
            (".com", ".com:8443"),
            (".com", ".com@example"),
            (".pem", ".txt"),
            (".pem", ".pem?Action=x"),
        ];
        for (pattern, replacement) in invalid_edits {
            assert!(!is_accepted(&topic.arn, &valid_url.replace(pattern, replacement)), "{replacement}");
        }
    }
}
