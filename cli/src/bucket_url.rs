//! Parses bucket URLs, and opens the directory or S3 bucket that they name.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use drystone_asg_hook::{Endpoint, SdkConfig};
use drystone_backup::{Bucket, BucketOpener, DirectoryBucket, InvalidBackupError, S3Bucket};
use tokio::sync::OnceCell;
use url::Url;

const INVALID_URL_MESSAGE: &str = "expected a path, file:///ABSOLUTE/PATH or s3://BUCKET/PREFIX";

/// Opens `file://` and `s3://` URLs. S3 is configured from the same environment variables as the AWS CLI.
pub struct UrlBucketOpener;

/// The location of backups, or of a version of a batch table.
#[derive(Clone)]
pub struct BucketUrl {
    /// The absolute URL, which can be passed to another process.
    pub text: String,
    location: BucketLocation,
}

#[derive(Clone)]
enum BucketLocation {
    Directory(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl BucketUrl {
    pub fn parse(text: &str) -> Result<Self> {
        let location = if let Some(path) = text.strip_prefix("s3://") {
            // As in the AWS CLI, an S3 prefix is plain text, not URL-encoded.
            let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
            ensure!(is_valid_bucket_name(bucket), "{bucket:?} is not a valid S3 bucket name");
            BucketLocation::S3 { bucket: bucket.to_owned(), prefix: prefix.to_owned() }
        } else if !text.contains(':') && !text.is_empty() {
            return Self::from_directory(std::path::absolute(text)?);
        } else {
            let url = Url::parse(text).context(INVALID_URL_MESSAGE)?;
            if url.scheme() != "file" || url.query().is_some() || url.fragment().is_some() {
                bail!(INVALID_URL_MESSAGE);
            }
            BucketLocation::Directory(url.to_file_path().map_err(|()| anyhow!(INVALID_URL_MESSAGE))?)
        };
        Ok(Self { text: text.to_owned(), location })
    }

    pub fn from_directory(directory: PathBuf) -> Result<Self> {
        let url =
            Url::from_file_path(&directory).map_err(|()| anyhow!("{} is not an absolute path", directory.display()))?;
        Ok(Self { text: url.into(), location: BucketLocation::Directory(directory) })
    }

    /// Whether requests would go to AWS: this is an S3 URL, and no environment variable overrides the endpoint.
    pub fn is_on_aws(&self) -> bool {
        matches!(self.location, BucketLocation::S3 { .. })
            && ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"].iter().all(|name| std::env::var_os(name).is_none())
    }

    /// Like [`Self::open`], but first creates a missing directory. An S3 bucket must already exist.
    pub async fn create_bucket(&self) -> Result<Arc<dyn Bucket>> {
        if let BucketLocation::Directory(directory) = &self.location {
            drystone_files::create_dir(directory)?;
        }
        self.open().await
    }

    pub async fn open(&self) -> Result<Arc<dyn Bucket>> {
        static SDK_CONFIG: OnceCell<SdkConfig> = OnceCell::const_new();

        match &self.location {
            BucketLocation::Directory(directory) => {
                ensure!(
                    directory.is_dir(),
                    InvalidBackupError(format!("{} is not a directory on this machine", directory.display()))
                );
                Ok(Arc::new(DirectoryBucket::new(directory.clone())))
            }
            BucketLocation::S3 { bucket, prefix } => {
                let config = SDK_CONFIG.get_or_init(|| drystone_asg_hook::load_config(Endpoint::FromEnvironment)).await;
                ensure!(config.region().is_some(), "S3 needs a region: set AWS_REGION");
                Ok(Arc::new(S3Bucket::new(config, bucket, prefix, !self.is_on_aws())))
            }
        }
    }
}

fn is_valid_bucket_name(name: &str) -> bool {
    let is_valid_byte = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(&byte);
    (3..=63).contains(&name.len()) && name.bytes().all(is_valid_byte)
}

#[async_trait]
impl BucketOpener for UrlBucketOpener {
    async fn open(&self, url: &str) -> Result<Arc<dyn Bucket>> {
        BucketUrl::parse(url)?.open().await
    }
}
