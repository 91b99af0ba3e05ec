//! Receives lifecycle events over HTTP: `POST /sns` from an SNS topic, and `POST /eventbridge` from an API destination.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use drystone_protocol::admin::Hint;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::events;
use crate::sns::{SnsError, SnsVerifier, Topic};

/// SNS's maximum message size, plus room for its envelope and JSON escapes.
const MAX_BODY_BYTES: usize = 512 << 10;
const API_KEY_HEADER: &str = "x-api-key";

pub struct WebhookSettings {
    /// The name of the Auto Scaling group.
    pub group: String,
    /// With `None`, `/sns` rejects every request.
    pub topic: Option<Topic>,
    /// With `None`, `/eventbridge` rejects every request.
    pub api_key: Option<String>,
}

struct Webhook {
    group_name: String,
    sns_verifier: Option<SnsVerifier>,
    /// The key is stored as a hash, because hashes are compared in constant time.
    api_key_hash: Option<blake3::Hash>,
    hints: mpsc::Sender<Hint>,
}

type WebhookResponse = (StatusCode, String);

/// Serves the webhook on `listener`, and sends a hint to `hints` for each relevant event.
pub async fn serve(listener: TcpListener, settings: WebhookSettings, hints: mpsc::Sender<Hint>) -> Result<()> {
    let webhook = Webhook {
        group_name: settings.group,
        sns_verifier: settings.topic.map(SnsVerifier::new).transpose()?,
        api_key_hash: settings.api_key.map(|key| blake3::hash(key.as_bytes())),
        hints,
    };
    let routes: Router = Router::new()
        .route("/sns", post(handle_sns_request))
        .route("/eventbridge", post(handle_eventbridge_request))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(webhook));
    Ok(axum::serve(listener, routes).await?)
}

/// Takes `body` as a string, because SNS sends JSON with the content type `text/plain`.
async fn handle_sns_request(State(webhook): State<Arc<Webhook>>, body: String) -> WebhookResponse {
    let Some(verifier) = &webhook.sns_verifier else {
        return reject_request(StatusCode::FORBIDDEN, "no topic is configured");
    };
    let Ok(envelope) = serde_json::from_str(&body) else {
        let reason = "the body is not a signed SNS message: check that raw message delivery is off";
        return reject_request(StatusCode::BAD_REQUEST, reason);
    };

    match verifier.process_envelope(envelope).await {
        Ok(message) => webhook.handle_event(&message.unwrap_or_default()),
        Err(SnsError::Untrusted(error)) => reject_request(StatusCode::FORBIDDEN, &error.to_string()),
        Err(SnsError::Transient(error)) => reject_request(StatusCode::SERVICE_UNAVAILABLE, &format!("{error:#}")),
    }
}

async fn handle_eventbridge_request(
    State(webhook): State<Arc<Webhook>>,
    headers: HeaderMap,
    body: String,
) -> WebhookResponse {
    let request_key_hash = headers.get(API_KEY_HEADER).map(|key| blake3::hash(key.as_bytes()));
    if request_key_hash.is_some() && request_key_hash == webhook.api_key_hash {
        webhook.handle_event(&body)
    } else {
        reject_request(StatusCode::FORBIDDEN, "the x-api-key header is missing or invalid")
    }
}

impl Webhook {
    fn handle_event(&self, event_json: &str) -> WebhookResponse {
        if let Some(hint) = events::parse_hint(event_json, &self.group_name)
            && self.hints.try_send(hint).is_err()
        {
            return (StatusCode::TOO_MANY_REQUESTS, "the event queue is full".to_owned());
        }
        (StatusCode::OK, String::new())
    }
}

fn reject_request(status: StatusCode, reason: &str) -> WebhookResponse {
    tracing::warn!("the webhook refused an event: {reason}");
    (status, reason.to_owned())
}
