//! An event de-duplication service, with an HTTP API on every host. Of the workers that claim an event within 24 hours,
//! exactly one becomes its owner. Claims are idempotent, so a worker can retry after any failure.
//!
//! ```text
//! dedup dev
//! redis-cli -p 7379 hvals dedup:addresses            # the HTTP address of each host
//! curl -X PUT http://ADDRESS/orders/1234/worker-7    # 200, or 409 with the owner
//! curl http://ADDRESS/orders                         # each event with its owner
//! ```
//!
//! The API has no authentication, so it listens on loopback.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, put};
use drystone::{Abort, Agent, Bytes, Command, Error, Keys, Program, Reply, Transaction, Value};
use futures::TryStreamExt;

const TABLE_NAME: &str = "default";
const CLAIM_TTL_MILLIS: u64 = 86_400_000;
const REGISTRATION_RETRY_INTERVAL: Duration = Duration::from_secs(1);

type HttpResult = Result<Bytes, (StatusCode, Bytes)>;

fn main() -> ExitCode {
    Program::default().command(Command::new("event.claim", 3, Keys::First, claim_event)).task(serve_http).main()
}

/// `EVENT.CLAIM key worker`: makes `worker` the owner of the event if it has none, and replies with the owner.
fn claim_event(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let worker = &args[1];
    if let Some(existing_claim) = txn.get(key)? {
        return Ok(Reply::Bulk(existing_claim.data));
    }

    let expires_at = txn.now() + CLAIM_TTL_MILLIS;
    txn.put(key, &Value { data: worker.clone(), expires_at: Some(expires_at) })?;
    Ok(Reply::Bulk(worker.clone()))
}

/// Registers this host's HTTP address in the hash `dedup:addresses`, then serves the API.
async fn serve_http(agent: Agent) -> Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();

    let register_command = ["HSET", "dedup:addresses", &agent.host().id.0, &address];
    while agent.call(TABLE_NAME, &register_command).await.is_err() {
        tokio::time::sleep(REGISTRATION_RETRY_INTERVAL).await;
    }

    let router = Router::new()
        .route("/{stream}", get(list_claims))
        .route("/{stream}/{event}/{worker}", put(put_claim))
        .with_state(agent.clone());
    axum::serve(listener, router).await?;
    Ok(())
}

async fn put_claim(
    State(agent): State<Agent>,
    Path((stream, event, worker)): Path<(String, String, String)>,
) -> HttpResult {
    let key = build_key_prefix(&stream) + &event;
    let reply = agent.call(TABLE_NAME, &["event.claim", &key, &worker]).await.map_err(to_unavailable_response)?;
    match reply {
        Reply::Bulk(owner) if owner != worker => Err((StatusCode::CONFLICT, owner)),
        _ => Ok(worker.into()),
    }
}

async fn list_claims(State(agent): State<Agent>, Path(stream): Path<String>) -> HttpResult {
    let key_prefix = build_key_prefix(&stream);
    let lines = agent
        .scan(TABLE_NAME, key_prefix.as_bytes())
        .map_ok(|(key, claim)| [&key[key_prefix.len()..], b" ", &claim.data, b"\n"].concat());
    let body = lines.try_concat().await.map_err(to_unavailable_response)?;
    Ok(body.into())
}

/// The prefix includes the length of `stream`, so that it cannot also be a prefix of another stream's keys.
fn build_key_prefix(stream: &str) -> String {
    format!("event:{}:{stream}:", stream.len())
}

fn to_unavailable_response(error: Error) -> (StatusCode, Bytes) {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string().into())
}
