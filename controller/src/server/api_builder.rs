//! Builds the admin API's routes and its OpenAPI document together, from the handlers' types.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_security::http_server::HttpError;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::ServiceContext;

const ERROR_RESPONSE_DESCRIPTION: &str = "400, 415 or 422 for a bad request, 401 for a missing or invalid token, \
    403 for insufficient access, 409 for a rejected operation, 502 for an error from AWS, and 503 when no leader responds. \
    With the code `outcome-unknown`, the request may have taken effect";

pub(super) struct ApiBuilder {
    routes: Router<Arc<ServiceContext>>,
    /// The `paths` object of the OpenAPI document.
    paths: Map<String, Value>,
    schemas: SchemaGenerator,
}

pub(super) type ApiResult<T> = Result<T, OperationError>;

/// No parameters, or an empty object.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Nothing")]
pub(super) struct EmptyRequest {}

impl ApiBuilder {
    pub fn new() -> Self {
        let settings =
            SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { routes: Router::new(), paths: Map::new(), schemas: settings.into_generator() }
    }

    /// Adds a GET route, whose query string is parsed as `Q`.
    pub fn get<Q, T, F>(mut self, path: &str, summary: &str, handler: fn(Arc<ServiceContext>, Q) -> F) -> Self
    where
        Q: DeserializeOwned + JsonSchema + Send + 'static,
        T: Serialize + JsonSchema,
        F: Future<Output = ApiResult<T>> + Send + 'static,
    {
        let query_schema = Q::json_schema(&mut self.schemas).to_value();
        let mut parameters = Vec::new();
        for (name, schema) in query_schema["properties"].as_object().into_iter().flatten() {
            let is_required = query_schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
            parameters.push(json!({"name": name, "in": "query", "required": is_required, "schema": schema}));
        }
        self.document_operation::<T>(path, "get", json!({"summary": summary, "parameters": parameters}));

        let route = move |State(context), query: Result<Query<Q>, QueryRejection>| async move {
            let Query(query) = query.map_err(|error| HttpError(error.status(), error.body_text()))?;
            to_json_response(handler(context, query).await)
        };
        Self { routes: self.routes.route(path, get(route)), ..self }
    }

    /// Adds a POST route, whose body is parsed as `B`.
    ///
    /// The body must be JSON. That prevents cross-site request forgery, as a browser requires a CORS preflight for it.
    pub fn post<B, T, F>(mut self, path: &str, summary: &str, handler: fn(Arc<ServiceContext>, B) -> F) -> Self
    where
        B: DeserializeOwned + JsonSchema + Send + 'static,
        T: Serialize + JsonSchema,
        F: Future<Output = ApiResult<T>> + Send + 'static,
    {
        let request_body = json!({"required": true, "content": self.build_content_schema::<B>()});
        self.document_operation::<T>(path, "post", json!({"summary": summary, "requestBody": request_body}));

        let route = move |State(context), body: Result<Json<B>, JsonRejection>| async move {
            let Json(body) = body.map_err(|error| HttpError(error.status(), error.body_text()))?;
            to_json_response(handler(context, body).await)
        };
        Self { routes: self.routes.route(path, post(route)), ..self }
    }

    /// Returns the routes, including `/v1/openapi.json`.
    pub fn build(mut self) -> Router<Arc<ServiceContext>> {
        let document = json!({
            "openapi": "3.1.0",
            "info": {"title": "Drystone admin API", "version": env!("CARGO_PKG_VERSION")},
            "paths": self.paths,
            "security": [{"token": []}, {}],
            "components": {
                "schemas": self.schemas.take_definitions(true),
                "securitySchemes": {
                    "token": {"type": "http", "scheme": "bearer", "description": "Required if the cluster has keys"},
                },
            },
        });
        self.routes.route("/v1/openapi.json", get(async move || Json(document)))
    }

    /// Adds `operation` to the OpenAPI document, with `T` as the type of its successful response.
    fn document_operation<T: JsonSchema>(&mut self, path: &str, method: &str, mut operation: Value) {
        operation["operationId"] = json!(path.rsplit('/').next());
        operation["responses"] = json!({
            "200": {"description": "Success", "content": self.build_content_schema::<T>()},
            "default": {"description": ERROR_RESPONSE_DESCRIPTION, "content": self.build_content_schema::<OperationError>()},
        });
        self.paths.insert(path.to_owned(), json!({method: operation}));
    }

    fn build_content_schema<T: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.schemas.subschema_for::<T>()}})
    }
}

pub(super) fn to_error_response(error: OperationError) -> Response {
    let status = match error.code {
        ErrorCode::AwsError => StatusCode::BAD_GATEWAY,
        ErrorCode::Unavailable | ErrorCode::OutcomeUnknown => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::CONFLICT,
    };
    (status, Json(error)).into_response()
}

fn to_json_response<T: Serialize>(result: ApiResult<T>) -> Result<Response, HttpError> {
    Ok(result.map_or_else(to_error_response, |body| Json(body).into_response()))
}
