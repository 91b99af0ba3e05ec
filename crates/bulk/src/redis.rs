//! Reads records from a running Redis or Valkey server or cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use drystone_client::{Connection, Login, Response, Trust, fetch_slot_map};
use drystone_protocol::bulk::{Field, Record};
use drystone_protocol::get_unix_millis;
use percent_encoding::percent_decode_str;
use tokio::runtime::Handle;
use tokio::time::timeout;
use url::Url;

use crate::read::RecordSink;

/// The `COUNT` argument of `SCAN` and `HSCAN`.
const SCAN_COUNT: &[u8] = b"500";
const REQUEST_TIMEOUT: Duration = Duration::from_mins(1);

pub struct RedisSource {
    pub address: String,
    login: Login,
    /// The database number, or empty for the default database.
    database: String,
}

impl RedisSource {
    /// Parses `redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]`. The scheme `rediss://` selects TLS. If the URL has
    /// no password, the environment variable `REDISCLI_AUTH` is used.
    pub fn parse(url_text: &str) -> Result<Self> {
        let url = Url::parse(url_text).context("invalid Redis URL")?;
        let percent_decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let password =
            url.password().map(percent_decode).or_else(|| std::env::var("REDISCLI_AUTH").ok()).unwrap_or_default();
        let login = Login {
            user: Some(percent_decode(url.username())).filter(|user| !user.is_empty()),
            password,
            trust: (url.scheme() == "rediss").then(Trust::from_system_roots),
        };

        let host = url.host_str().context("the Redis URL has no host")?;
        let address = format!("{host}:{}", url.port().unwrap_or(6379));
        Ok(Self { address, login, database: url.path().trim_matches('/').to_owned() })
    }

    /// Passes every string and hash on every master to `sink`, and returns the number of keys that were skipped because
    /// of their type. Blocks the calling thread.
    pub(crate) fn read_records(&self, skip_other_types: bool, sink: RecordSink<'_>) -> Result<u64> {
        Handle::current().block_on(async {
            let mut record_number = 0;
            let mut skipped_count = 0;
            let masters = self.fetch_masters().await?;
            for address in masters.values().collect::<BTreeSet<_>>() {
                let mut connection = self.connect(address).await?;
                let keyspace_info = call_with_timeout(&mut connection, &["INFO", "keyspace"]).await?;
                self.warn_about_omitted_data(keyspace_info.as_str().unwrap_or_default());

                // `PEXPIRETIME` was added in Redis 7. Earlier versions report only the relative `PTTL`.
                let probe_response = call_with_timeout(&mut connection, &["PEXPIRETIME", "any"]).await?;
                let has_pexpiretime = !matches!(probe_response, Response::Error(error) if error.starts_with("ERR"));

                let mut next_cursor = Some(Bytes::from("0"));
                while let Some(cursor) = next_cursor {
                    let response =
                        call_with_timeout(&mut connection, &[b"SCAN", &*cursor, b"COUNT", SCAN_COUNT]).await?;
                    let (response_cursor, keys) = parse_scan_page(response)?;
                    next_cursor = response_cursor;

                    for fetch_result in fetch_records(&mut connection, keys, has_pexpiretime).await? {
                        record_number += 1;
                        match fetch_result {
                            Ok(record) => sink(record_number, record)?,
                            Err(_) if skip_other_types => skipped_count += 1,
                            Err(type_description) => bail!(
                                "{type_description}, but Drystone supports only strings and hashes; \
                                 pass --skip-other-types to skip such keys"
                            ),
                        }
                    }
                }
            }

            ensure!(
                self.fetch_masters().await? == masters,
                "the slot map changed during the scan, so keys may have been missed; run the command again"
            );
            Ok(skipped_count)
        })
    }

    /// Warns about other databases and about hash field expiries, neither of which is imported. `keyspace_info` has a
    /// line such as `db0:keys=3,expires=1` for each database.
    fn warn_about_omitted_data(&self, keyspace_info: &str) {
        let selected_database = format!("db{:0>1}", self.database);
        for (database, counters) in keyspace_info.lines().filter_map(|line| line.split_once(':')) {
            let mut field_expiry_counters = counters
                .split(',')
                .filter(|counter| counter.starts_with("subexpiry=") || counter.starts_with("keys_with_volatile"));
            if database != selected_database {
                tracing::warn!(
                    "{database} is not read, only {selected_database}; to read it, end the URL with its number"
                );
            } else if field_expiry_counters.any(|counter| !counter.ends_with("=0")) {
                tracing::warn!("some hashes have fields that expire; those fields are imported without an expiry");
            }
        }
    }

    /// Returns the master's address for each slot range, keyed by the range's first slot. A standalone server is
    /// treated as one range.
    async fn fetch_masters(&self) -> Result<BTreeMap<u16, String>> {
        let mut connection = self.connect(&self.address).await?;
        let cluster_info = call_with_timeout(&mut connection, &["INFO", "cluster"]).await?;
        if !cluster_info.as_str().is_some_and(|text| text.contains("cluster_enabled:1")) {
            return Ok([(0, self.address.clone())].into());
        }

        let mut masters = BTreeMap::new();
        for (first_slot, nodes) in timeout(REQUEST_TIMEOUT, fetch_slot_map(&mut connection)).await?? {
            if let Some(master) = nodes.first() {
                // A node that has no peers reports an empty host for itself.
                let address = if master.address.starts_with(':') { &self.address } else { &master.address };
                masters.insert(first_slot, address.clone());
            }
        }
        Ok(masters)
    }

    async fn connect(&self, address: &str) -> Result<Connection> {
        let mut connection = timeout(REQUEST_TIMEOUT, self.login.connect(address))
            .await?
            .with_context(|| format!("cannot connect to {address}"))?;
        if !self.database.is_empty() {
            check_response(call_with_timeout(&mut connection, &["SELECT", &self.database]).await?)?;
        }
        Ok(connection)
    }
}

/// Fetches the record of each of `keys` that still exists, with pipelined requests. For a key of an unsupported type,
/// the element is an `Err` that names the key and its type.
async fn fetch_records(
    connection: &mut Connection,
    keys: Vec<Bytes>,
    has_pexpiretime: bool,
) -> Result<Vec<Result<Record, String>>> {
    let expiry_command = if has_pexpiretime { "PEXPIRETIME" } else { "PTTL" };
    for key in &keys {
        connection.send(&[b"GET", &**key]).await?;
        connection.send(&[expiry_command.as_bytes(), &**key]).await?;
    }

    let mut results = Vec::new();
    let mut non_string_records = Vec::new();
    for key in keys {
        let get_response = timeout(REQUEST_TIMEOUT, connection.receive()).await??;
        let expires_at = match check_response(timeout(REQUEST_TIMEOUT, connection.receive()).await??)? {
            Response::Integer(-1) => None,
            Response::Integer(expires_at @ 0..) if has_pexpiretime => Some(expires_at as u64),
            Response::Integer(ttl_millis @ 0..) => Some(ttl_millis as u64 + get_unix_millis()),
            // The key was deleted after the scan returned it.
            _ => continue,
        };
        let record = Record { key, expires_at, ..Record::default() };
        if is_wrong_type(&get_response) {
            non_string_records.push(record);
        } else if let Some(value) = into_bulk_string(check_response(get_response)?) {
            results.push(Ok(Record { value: Some(value), ..record }));
        }
    }

    for record in &non_string_records {
        connection.send(&[b"HSCAN", &*record.key, b"0", b"COUNT", SCAN_COUNT]).await?;
    }
    let mut first_pages = Vec::new();
    for _ in &non_string_records {
        first_pages.push(timeout(REQUEST_TIMEOUT, connection.receive()).await??);
    }

    for (mut record, first_page) in non_string_records.into_iter().zip(first_pages) {
        if is_wrong_type(&first_page) {
            let type_response = call_with_timeout(connection, &[b"TYPE", &*record.key]).await?;
            let type_name = type_response.as_str().unwrap_or_default();
            results.push(Err(format!("{:?} is a {type_name}", String::from_utf8_lossy(&record.key))));
            continue;
        }

        let mut collector = FieldCollector::default();
        let mut next_cursor = collector.add_page(first_page)?;
        while let Some(cursor) = next_cursor {
            let page = call_with_timeout(connection, &[b"HSCAN", &*record.key, &cursor, b"COUNT", SCAN_COUNT]).await?;
            next_cursor = collector.add_page(page)?;
        }
        record.fields = collector.into_fields();
        if !record.fields.is_empty() {
            results.push(Ok(record));
        }
    }
    Ok(results)
}

/// Collects a hash's fields from `HSCAN` responses, which may return a field more than once.
#[derive(Default)]
pub(crate) struct FieldCollector(BTreeMap<Bytes, Bytes>);

impl FieldCollector {
    /// Adds the fields in `response`. Returns the next cursor, or `None` after the last page.
    pub fn add_page(&mut self, response: Response) -> Result<Option<Bytes>> {
        let (next_cursor, elements) = parse_scan_page(response)?;
        self.0.extend(elements.as_chunks().0.iter().map(|[field, value]| (field.clone(), value.clone())));
        Ok(next_cursor)
    }

    pub fn into_fields(self) -> Vec<Field> {
        self.0.into_iter().map(|(name, value)| Field { name, value }).collect()
    }
}

/// Parses a `SCAN` or `HSCAN` response into the next cursor, which is `None` on the last page, and the elements.
fn parse_scan_page(response: Response) -> Result<(Option<Bytes>, Vec<Bytes>)> {
    let response = check_response(response)?;
    let Some([Response::Bulk(cursor), Response::Array(elements)]) = response.as_array() else {
        bail!("invalid scan response: expected a cursor and an array")
    };
    let next_cursor = Some(cursor.clone()).filter(|cursor| cursor != "0");
    Ok((next_cursor, elements.iter().cloned().filter_map(into_bulk_string).collect()))
}

fn into_bulk_string(response: Response) -> Option<Bytes> {
    if let Response::Bulk(bytes) = response { Some(bytes) } else { None }
}

fn is_wrong_type(response: &Response) -> bool {
    matches!(response, Response::Error(error) if error.starts_with("WRONGTYPE"))
}

/// Converts an error response to an `Err`.
fn check_response(response: Response) -> Result<Response> {
    if let Response::Error(error) = response { bail!("the server returned an error: {error}") } else { Ok(response) }
}

async fn call_with_timeout(connection: &mut Connection, command: &[impl AsRef<[u8]>]) -> Result<Response> {
    Ok(timeout(REQUEST_TIMEOUT, connection.call(command)).await??)
}
