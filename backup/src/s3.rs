//! A [`Bucket`] on S3. Large files are transferred as concurrent parts, each streamed between disk and network.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::Client;
use aws_sdk_s3::error::{DisplayErrorContext, ProvideErrorMetadata};
use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use aws_sdk_s3::primitives::{ByteStream, Length};
use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use crate::{Bucket, ObjectInfo, RateLimiter};

/// The part size, unless a file would then have more than `MAX_PART_COUNT` parts.
const MIN_PART_BYTES: u64 = 8 << 20;
const MAX_PART_COUNT: u64 = 10_000;
/// Applies to all files together. It bounds connections, and memory at about `BUFFER_BYTES` per part.
const MAX_CONCURRENT_PARTS: usize = 16;
const BUFFER_BYTES: usize = 1 << 20;
const MAX_ATTEMPTS: u32 = 4;
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const ATTEMPT_TIMEOUT: Duration = Duration::from_mins(1);

pub struct S3Bucket {
    client: Client,
    bucket_name: String,
    /// Prepended to every key. It is empty, or ends in `/`.
    root_prefix: String,
    part_permits: Semaphore,
    rate_limiter: RateLimiter,
}

impl S3Bucket {
    /// `force_path_style` is for S3-compatible servers, which usually have no host name for each bucket.
    pub fn new(sdk_config: &SdkConfig, bucket_name: &str, root_prefix: &str, force_path_style: bool) -> Self {
        let timeout_config = TimeoutConfig::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .operation_attempt_timeout(ATTEMPT_TIMEOUT)
            .build();
        let retry_config =
            RetryConfig::standard().with_max_attempts(MAX_ATTEMPTS).with_initial_backoff(INITIAL_BACKOFF);
        let client_config = aws_sdk_s3::config::Builder::from(sdk_config)
            .force_path_style(force_path_style)
            .retry_config(retry_config)
            .timeout_config(timeout_config)
            .build();

        let prefix_segments = root_prefix.split('/').filter(|segment| !segment.is_empty());
        Self {
            client: Client::from_conf(client_config),
            bucket_name: bucket_name.to_owned(),
            root_prefix: prefix_segments.map(|segment| format!("{segment}/")).collect(),
            part_permits: Semaphore::new(MAX_CONCURRENT_PARTS),
            rate_limiter: RateLimiter::default(),
        }
    }

    fn build_full_key(&self, key: &str) -> String {
        format!("{}{key}", self.root_prefix)
    }

    fn convert_error(&self, error: impl ProvideErrorMetadata + std::error::Error) -> anyhow::Error {
        match error.code() {
            Some(code) => anyhow!("s3://{}: {code}: {}", self.bucket_name, error.message().unwrap_or_default()),
            None => anyhow!("s3://{}: {:.200}", self.bucket_name, DisplayErrorContext(&error).to_string()),
        }
    }

    /// Returns the full prefix that every listed key starts with, and all pages of the listing.
    async fn list_pages(&self, prefix: &str) -> Result<(String, Vec<ListObjectsV2Output>)> {
        let full_prefix = self.build_full_key(prefix) + if prefix.is_empty() { "" } else { "/" };
        let request = self.client.list_objects_v2().bucket(&self.bucket_name).prefix(&full_prefix).delimiter("/");
        let pages = request.into_paginator().send().try_collect().await.map_err(|error| self.convert_error(error))?;
        Ok((full_prefix, pages))
    }

    /// Waits for one of the `MAX_CONCURRENT_PARTS` permits, and then until the rate limiter admits `byte_range`.
    async fn acquire_part_permit(&self, byte_range: &Range<u64>) -> Result<SemaphorePermit<'_>> {
        let permit = self.part_permits.acquire().await?;
        tokio::time::sleep(self.rate_limiter.reserve_bytes(byte_range.end - byte_range.start)).await;
        Ok(permit)
    }

    async fn upload_parts(&self, full_key: &str, upload_id: &str, source_path: &Path, size: u64) -> Result<()> {
        let upload_part = |(part_number, byte_range): (i32, Range<u64>)| async move {
            let _permit = self.acquire_part_permit(&byte_range).await?;
            let body = create_body_stream(source_path, byte_range).await?;
            let response = self
                .client
                .upload_part()
                .bucket(&self.bucket_name)
                .key(full_key)
                .upload_id(upload_id)
                .part_number(part_number)
                .checksum_algorithm(ChecksumAlgorithm::Crc32)
                .body(body)
                .send()
                .await
                .map_err(|error| self.convert_error(error))?;
            anyhow::Ok(
                CompletedPart::builder()
                    .part_number(part_number)
                    .set_e_tag(response.e_tag)
                    .set_checksum_crc32(response.checksum_crc32)
                    .build(),
            )
        };
        let completed_parts = stream::iter((1..).zip(split_into_parts(size)))
            .map(upload_part)
            .buffered(MAX_CONCURRENT_PARTS)
            .try_collect()
            .await?;

        self.client
            .complete_multipart_upload()
            .bucket(&self.bucket_name)
            .key(full_key)
            .upload_id(upload_id)
            .multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(completed_parts)).build())
            .send()
            .await
            .map_err(|error| self.convert_error(error))?;
        Ok(())
    }

    /// Returns false if the object is missing or too short. The SDK retries a failed request, but not a failure while
    /// reading the response body, so this function retries with the remaining `byte_range`.
    async fn download_part(&self, full_key: &str, file: &Arc<File>, mut byte_range: Range<u64>) -> Result<bool> {
        let _permit = self.acquire_part_permit(&byte_range).await?;
        for attempt in 1.. {
            let range_header = format!("bytes={}-{}", byte_range.start, byte_range.end - 1);
            let request = self.client.get_object().bucket(&self.bucket_name).key(full_key).range(range_header);
            let body = match request.send().await {
                Err(error) if matches!(error.code(), Some("NoSuchKey" | "InvalidRange")) => return Ok(false),
                response => response.map_err(|error| self.convert_error(error))?.body,
            };

            let write_result = tokio::time::timeout(ATTEMPT_TIMEOUT, write_body(body, file, &mut byte_range))
                .await
                .with_context(|| format!("reading the response body timed out after {ATTEMPT_TIMEOUT:?}"))
                .flatten();
            let Err(error) = write_result else { break };
            if attempt >= MAX_ATTEMPTS {
                return Err(error.context(format!("cannot download s3://{}/{full_key}", self.bucket_name)));
            }
        }
        Ok(byte_range.is_empty())
    }
}

#[async_trait]
impl Bucket for S3Bucket {
    fn get_rate_limiter(&self) -> &RateLimiter {
        &self.rate_limiter
    }

    async fn list_objects(&self, prefix: &str) -> Result<Vec<ObjectInfo>> {
        let (full_prefix, pages) = self.list_pages(prefix).await?;
        let convert_object = |object: &aws_sdk_s3::types::Object| {
            Some(ObjectInfo {
                name: object.key()?.strip_prefix(&full_prefix)?.to_owned(),
                size: object.size()?.try_into().ok()?,
                modified_at: object.last_modified()?.to_millis().ok()?.try_into().ok()?,
            })
        };
        pages.iter().flat_map(|page| page.contents()).map(convert_object).collect::<Option<_>>().with_context(|| {
            format!(
                "the listing of s3://{}/{full_prefix} has an object without a valid key, size or modification time",
                self.bucket_name
            )
        })
    }

    async fn list_prefixes(&self, prefix: &str) -> Result<Vec<String>> {
        let (full_prefix, pages) = self.list_pages(prefix).await?;
        let names = pages.iter().flat_map(|page| page.common_prefixes()).filter_map(|common_prefix| {
            Some(common_prefix.prefix()?.strip_prefix(&full_prefix)?.strip_suffix('/')?.to_owned())
        });
        Ok(names.collect())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let request = self.client.get_object().bucket(&self.bucket_name).key(self.build_full_key(key));
        let response = match request.send().await {
            Err(error) if error.code() == Some("NoSuchKey") => return Ok(None),
            result => result.map_err(|error| self.convert_error(error))?,
        };
        Ok(Some(response.body.collect().await?.to_vec()))
    }

    async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        let request = self.client.put_object().bucket(&self.bucket_name).key(self.build_full_key(key));
        request.body(bytes.into()).send().await.map_err(|error| self.convert_error(error))?;
        Ok(())
    }

    async fn upload(&self, key: &str, source_path: &Path) -> Result<()> {
        let full_key = self.build_full_key(key);
        let size = tokio::fs::metadata(source_path).await?.len();
        if size <= MIN_PART_BYTES {
            let _permit = self.acquire_part_permit(&(0..size)).await?;
            let body = create_body_stream(source_path, 0..size).await?;
            let request = self.client.put_object().bucket(&self.bucket_name).key(full_key).body(body);
            request.send().await.map_err(|error| self.convert_error(error))?;
            return Ok(());
        }

        let response = self
            .client
            .create_multipart_upload()
            .bucket(&self.bucket_name)
            .key(&full_key)
            .checksum_algorithm(ChecksumAlgorithm::Crc32)
            .send()
            .await
            .map_err(|error| self.convert_error(error))?;
        let upload_id = response.upload_id.context("the CreateMultipartUpload response has no upload id")?;

        let upload_result = self.upload_parts(&full_key, &upload_id, source_path, size).await;
        if upload_result.is_err() {
            // S3 bills for the parts until the upload is aborted. If the abort fails too, only the bucket's lifecycle
            // rule deletes them.
            let request = self.client.abort_multipart_upload().bucket(&self.bucket_name).key(full_key);
            request.upload_id(upload_id).send().await.ok();
        }
        upload_result
    }

    async fn download(&self, key: &str, expected_size: u64, destination_path: &Path) -> Result<bool> {
        let full_key = &self.build_full_key(key);
        let file = &Arc::new(tokio::fs::File::create(destination_path).await?.into_std().await);
        let part_results = stream::iter(split_into_parts(expected_size))
            .map(|byte_range| self.download_part(full_key, file, byte_range))
            .buffer_unordered(MAX_CONCURRENT_PARTS);
        let is_complete = part_results.try_all(|is_part_complete| async move { is_part_complete }).await?;

        let file = file.clone();
        spawn_blocking(move || file.sync_all()).await??;
        Ok(is_complete)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let request = self.client.delete_object().bucket(&self.bucket_name).key(self.build_full_key(key));
        request.send().await.map_err(|error| self.convert_error(error))?;
        Ok(())
    }
}

/// Returns the byte range of each part of a file of `size` bytes.
fn split_into_parts(size: u64) -> impl Iterator<Item = Range<u64>> + Send {
    let part_bytes = MIN_PART_BYTES.max(size.div_ceil(MAX_PART_COUNT));
    (0..size).step_by(part_bytes as usize).map(move |start| start..size.min(start + part_bytes))
}

/// Returns a request body for `byte_range` of the file at `path`. The SDK reads the file again if it retries.
async fn create_body_stream(path: &Path, byte_range: Range<u64>) -> Result<ByteStream> {
    let length = Length::Exact(byte_range.end - byte_range.start);
    let builder = ByteStream::read_from().path(path).offset(byte_range.start).length(length);
    Ok(builder.buffer_size(BUFFER_BYTES / 4).build().await?)
}

/// Writes `body` to `file` at offset `byte_range.start`, and advances `byte_range.start` after each write.
async fn write_body(mut body: ByteStream, file: &Arc<File>, byte_range: &mut Range<u64>) -> Result<()> {
    let mut is_end_of_body = false;
    while !is_end_of_body {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while !is_end_of_body && buffer.len() < BUFFER_BYTES / 2 {
            match body.try_next().await? {
                Some(chunk) => buffer.extend_from_slice(&chunk),
                None => is_end_of_body = true,
            }
        }

        let offset = byte_range.start;
        let length = buffer.len() as u64;
        ensure!(length <= byte_range.end - offset, "the response body is longer than the requested byte range");
        let file = file.clone();
        spawn_blocking(move || file.write_all_at(&buffer, offset)).await??;
        byte_range.start += length;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_a_file_within_the_s3_limits() {
        for size in [0, 1, MIN_PART_BYTES, MIN_PART_BYTES + 1, 1 << 40] {
            let parts: Vec<_> = split_into_parts(size).collect();
            assert!(parts.len() as u64 <= MAX_PART_COUNT);
            // S3 requires at least 5 MiB in every part except the last.
            assert!(parts.iter().rev().skip(1).all(|part| part.end - part.start >= 5 << 20));

            let mut expected_start = 0;
            for part in &parts {
                assert_eq!(part.start, expected_start);
                assert!(!part.is_empty());
                expected_start = part.end;
            }
            assert_eq!(expected_start, size);
        }
    }
}
