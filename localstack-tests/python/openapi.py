"""Validates the admin API's OpenAPI document, and then validates requests and responses against its schemas."""

import json
import os
import urllib.error
import urllib.request
from typing import Any, NamedTuple

import jsonschema
import openapi_spec_validator

ADMIN_URL = os.environ["ADMIN"]
# The empty `ProxyHandler` ignores the proxy environment variables, because the API is on loopback.
URL_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# The keys of an OpenAPI operation's `responses` object.
SUCCESS_RESPONSE = "200"
ERROR_RESPONSE = "default"


class ApiCase(NamedTuple):
    path_and_query: str
    # The request is a GET if this is None, and a POST otherwise.
    request_body: Any
    expected_response_key: str

    @property
    def path(self) -> str:
        return self.path_and_query.split("?")[0]


API_CASES = [
    ApiCase("/v1/operations", {"operation": "maintenance", "on": True}, SUCCESS_RESPONSE),
    ApiCase("/v1/operations", {"operation": "drain", "host": "nobody"}, ERROR_RESPONSE),
    ApiCase("/v1/scale", {"hosts": 4}, SUCCESS_RESPONSE),
    ApiCase("/v1/status?fresh=true", None, SUCCESS_RESPONSE),
    ApiCase("/v1/status?fresh=perhaps", None, ERROR_RESPONSE),
    ApiCase("/v1/events", None, SUCCESS_RESPONSE),
    ApiCase("/v1/config", None, SUCCESS_RESPONSE),
    ApiCase("/v1/shard-map", None, SUCCESS_RESPONSE),
    ApiCase("/v1/resized?hosts=6", None, SUCCESS_RESPONSE),
    ApiCase("/v1/prometheus-targets", None, SUCCESS_RESPONSE),
    ApiCase("/v1/start-job", {"job": "backup", "table": "default"}, SUCCESS_RESPONSE),
    ApiCase("/v1/job?id=1", None, ERROR_RESPONSE),
    ApiCase("/v1/verify", {}, SUCCESS_RESPONSE),
    ApiCase("/v1/back-up", {"table": "default", "partition": 0, "round": 1}, SUCCESS_RESPONSE),
    ApiCase("/v1/jobs", None, SUCCESS_RESPONSE),
    ApiCase("/v1/recover", {}, SUCCESS_RESPONSE),
    ApiCase("/v1/rebuild-state", {"confirmed": False}, ERROR_RESPONSE),
    ApiCase("/v1/hints", "changed", SUCCESS_RESPONSE),
    ApiCase("/v1/password", {"table": "default"}, SUCCESS_RESPONSE),
]


def send_request(path_and_query: str, body: Any = None) -> tuple[str, Any]:
    """Returns the `responses` key that applies to the HTTP status, and the decoded response body."""
    encoded_body = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(ADMIN_URL + path_and_query, encoded_body, {"content-type": "application/json"})
    try:
        with URL_OPENER.open(request) as response:
            return SUCCESS_RESPONSE, json.load(response)
    except urllib.error.HTTPError as error:
        return ERROR_RESPONSE, json.load(error)


def validate_body(body: Any, body_spec: dict[str, Any], components: dict[str, Any]) -> None:
    """Validates `body` against `body_spec`, which is an OpenAPI Request Body Object or Response Object."""
    schema = body_spec["content"]["application/json"]["schema"]
    if not isinstance(schema, dict):
        # The boolean schema `true` accepts any value, as the empty schema does.
        schema = {}
    # References have the form `#/components/...`, so `components` must be at the root of the schema.
    jsonschema.validate(body, {**schema, "components": components})


def main() -> None:
    _, spec = send_request("/v1/openapi.json")
    openapi_spec_validator.validate(spec)

    tested_paths = {case.path for case in API_CASES}
    documented_paths = set(spec["paths"])
    assert tested_paths == documented_paths, f"API_CASES and the spec differ in {tested_paths ^ documented_paths}"

    for case in API_CASES:
        method = "get" if case.request_body is None else "post"
        operation = spec["paths"][case.path][method]
        if case.request_body is not None:
            validate_body(case.request_body, operation["requestBody"], spec["components"])
        response_key, response_body = send_request(case.path_and_query, case.request_body)
        assert response_key == case.expected_response_key, f"{case} got response {response_key!r}: {response_body}"
        validate_body(response_body, operation["responses"][response_key], spec["components"])


if __name__ == "__main__":
    main()
