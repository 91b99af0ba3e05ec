//! Tests of the built-in commands against an in-memory snapshot.

use bytes::{Bytes, BytesMut};
use drystone_encoding::{ScanPage, ScanRequest};

use super::cursor_cache::CursorCache;
use super::*;
use crate::Reply;
use crate::resp::Protocol;
use drystone_encoding::record::Value;

impl Snapshot for WriteSet {
    fn get(&self, storage_key: &[u8]) -> Option<ReadResult<Option<Bytes>>> {
        // Inherent methods take precedence, so this calls `HashMap::get`.
        Some((self.get(storage_key).cloned().flatten(), 0))
    }

    fn read_range(&self, request: &ScanRequest) -> Option<ReadResult<ScanPage>> {
        let mut page = ScanPage::default();
        merge_writes_into_page(&mut page, request, self.iter().map(|(key, value)| (&**key, value)));
        Some((page, 0))
    }

    fn is_batch_store(&self) -> bool {
        false
    }
}

/// Executes one request, and applies its writes to `store` if it succeeds.
fn execute_request(commands: &Commands, store: &mut WriteSet, request: &str, now_millis: u64) -> Result<Reply, Reply> {
    let arguments: Vec<Bytes> = request.split(' ').map(|argument| argument.to_owned().into()).collect();
    let command = &commands.as_slice()[commands.find_index(&arguments[0]).unwrap()];
    let slot = command.get_slot(&arguments)?.ok_or(Reply::error(CROSS_SLOT_ERROR))?;

    let mut buffers = TransactionBuffers::default();
    let mut txn = Transaction::new(&*store, commands, (0, slot..=slot), now_millis, &mut buffers);
    let reply = (command.handler)(&mut txn, &arguments[1..]).map_err(|abort| abort.into_reply().unwrap())?;

    store.extend(buffers.writes);
    Ok(reply)
}

/// Each line of `transcript` is either `REQUEST => REPLY`, where `REPLY` is RESP2 with spaces in place of CRLF, or
/// `sleep N`, which advances the clock by `N` milliseconds.
fn assert_transcript(transcript: &str) {
    let commands = Commands::default();
    let mut store = WriteSet::default();
    let mut now_millis = 1_000_000_u64;

    for line in transcript.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let Some((request, expected_reply)) = line.split_once(" => ") else {
            now_millis += line.strip_prefix("sleep ").unwrap().parse::<u64>().unwrap();
            continue;
        };

        let reply = execute_request(&commands, &mut store, request, now_millis).unwrap_or_else(|error| error);
        let mut output = BytesMut::new();
        reply.encode(Protocol::Resp2, &mut output);
        assert_eq!(str::from_utf8(&output).unwrap().replace("\r\n", " ").trim(), expected_reply, "{request}");
    }
}

#[test]
fn set_applies_and_validates_its_options() {
    assert_transcript(
        "SET k 1 XX => $-1
        set k 1 nx => +OK
        SET k 2 NX GET => $1 1
        SET k 3 XX GET EX 10 => $1 1
        SET k 4 KEEPTTL => +OK
        PTTL k => :10000
        SET k 5 => +OK
        TTL k => :-1
        SET k 6 NX XX => -ERR syntax error
        SET k 6 EX 1 PX 1 => -ERR syntax error
        SET k 6 EX 1 KEEPTTL => -ERR syntax error
        SET k 6 EX => -ERR syntax error
        SET k 6 EX 0 => -ERR invalid expire time in 'set' command
        SET k 6 EX 9223372036854775807 => -ERR invalid expire time in 'set' command
        SET k => -ERR wrong number of arguments for 'set' command
        GET k => $1 5
        SET k 7 PXAT 1 => +OK
        GET k => $-1",
    );
}

#[test]
fn multi_key_commands_require_one_slot() {
    assert_transcript(
        "MSET {t}a 1 {t}b 2 {t}a 3 => +OK
        MGET {t}a {t}c {t}b => *3 $1 3 $-1 $1 2
        EXISTS {t}a {t}a {t}c => :2
        DEL {t}a {t}a {t}c => :1
        MSET {t}a 1 {t}b => -ERR wrong number of arguments for 'mset' command
        MGET a b => -CROSSSLOT Keys in request don't hash to the same slot",
    );
}

#[test]
fn counters_preserve_expiry_and_reject_overflow() {
    assert_transcript(
        "INCR n => :1
        EXPIRE n 5 => :1
        DECRBY n 3 => :-2
        INCRBYFLOAT n 0.5 => $4 -1.5
        TTL n => :5
        INCR n => -ERR value is not an integer or out of range
        INCRBYFLOAT n inf => -ERR increment would produce NaN or Infinity
        INCRBY m 9223372036854775807 => :9223372036854775807
        INCR m => -ERR increment or decrement would overflow
        INCRBY m +1 => -ERR value is not an integer or out of range
        DECRBY m -9223372036854775808 => -ERR decrement would overflow",
    );
}

#[test]
fn expire_applies_its_conditions() {
    assert_transcript(
        "EXPIRE k 10 => :0
        TTL k => :-2
        SET k v => +OK
        EXPIRE k 10 GT => :0
        EXPIRE k 10 LT => :1
        EXPIRE k 20 NX => :0
        EXPIRE k 20 XX GT => :1
        EXPIRETIME k => :1020
        EXPIRE k 20 NX GT => -ERR NX and XX, GT or LT options at the same time are not compatible
        PERSIST k => :1
        PERSIST k => :0
        EXPIRE k -1 => :1
        EXISTS k => :0",
    );
}

#[test]
fn recreated_hash_has_no_old_fields() {
    assert_transcript(
        "HSET {t}h a 1 b 2 a 3 => :2
         PEXPIRE {t}h 100 => :1
         HINCRBYFLOAT {t}h c 0.1 => $3 0.1
         HINCRBYFLOAT {t}h c 0.2 => $3 0.3
         RENAME {t}h {t}g => +OK
         HGETALL {t}g => *6 $1 a $1 3 $1 b $1 2 $1 c $3 0.3
         GET {t}g => -WRONGTYPE Operation against a key holding the wrong kind of value
         sleep 100
         HSET {t}g z 1 => :1
         HGETALL {t}g => *2 $1 z $1 1
         HDEL {t}g z z y => :1
         TYPE {t}g => +none",
    );
}

#[test]
fn reading_an_expired_key_records_its_expiry_time() {
    let commands = Commands::default();
    let mut store = WriteSet::default();
    let mut buffers = TransactionBuffers::default();
    let value = Value { data: "v".into(), expires_at: Some(100) };
    Transaction::new(&store, &commands, (0, 0..=16_383), 0, &mut buffers).put(b"k", &value).unwrap();
    store.extend(buffers.writes.drain());

    for (now_millis, expected_entry_count, expected_expiry) in [(99, 1, 0), (150, 0, 100)] {
        let mut txn = Transaction::new(&store, &commands, (0, 0..=16_383), now_millis, &mut buffers);
        let page = txn.scan(b"", &Cursor::default(), 10).unwrap();
        assert_eq!(page.entries.len(), expected_entry_count);
        assert_eq!(txn.max_observed_expiry, expected_expiry);
    }
}

#[test]
fn glob_matching_does_not_take_exponential_time() {
    let pattern = b"a*".repeat(500);
    let text = [b"a".repeat(499), b"b".repeat(5000)].concat();
    assert!(!glob::is_match_within_budget(&pattern, &text, &mut |_| true));
    assert!(glob::is_match_within_budget(b"h[^e]?l[m-p]\\**", b"hallo*!", &mut |_| true));
}

#[test]
fn cursors_are_not_visible_to_other_tables() {
    let cursor_cache = CursorCache::default();
    let cursor = Cursor("secret".into());
    let cursor_id = cursor_cache.insert(1, cursor.clone());

    assert_eq!(cursor_cache.get(1, cursor_id), Some(cursor));
    assert_eq!(cursor_cache.get(2, cursor_id), None);
}
