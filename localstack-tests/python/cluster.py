"""Admin API helpers that the client test scripts share.

The Rust harness starts the cluster. It passes the entry port's address in `REDIS` and the admin API's URL in `ADMIN`.
"""

import http.client
import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.02
# The `default` table of `drystone dev` divides the 16,384 hash slots into 16 partitions.
SLOTS_PER_PARTITION = 1024

T = TypeVar("T")
Endpoint = tuple[str, int]
JsonObject = dict[str, Any]


def wait_until(description: str, check: Callable[[], T | None]) -> T:
    """Polls `check` until it returns a truthy value, and returns that value. Fails after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := check()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS}s waiting until {description}"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def parse_endpoint(address: str) -> Endpoint:
    """Splits a `HOST:PORT` address into its host and port."""
    host, port = address.rsplit(":", 1)
    return host, int(port)


def get_entry_endpoint() -> Endpoint:
    return parse_endpoint(os.environ["REDIS"])


def call_admin_api(path: str, body: JsonObject | None = None) -> Any:
    """Sends a POST with `body`, or a GET if it is None. Asserts HTTP 200, and returns the decoded response."""
    connection = http.client.HTTPConnection(urlsplit(os.environ["ADMIN"]).netloc)
    method = "GET" if body is None else "POST"
    encoded_body = None if body is None else json.dumps(body)
    connection.request(method, path, encoded_body, {"content-type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, f"{method} {path} returned HTTP {response.status}: {response.read()!r}"
    return json.load(response)


def submit_operation(operation: str, **fields: Any) -> None:
    call_admin_api("/v1/operations", {"operation": operation, **fields})


def get_status() -> JsonObject:
    return call_admin_api("/v1/status?fresh=true")


def get_hosts() -> dict[str, JsonObject]:
    """Returns the status of each host, keyed by host id."""
    return {host["id"]: host for host in get_status()["hosts"]}


def is_settled(host_count: int) -> bool:
    status = get_status()
    return status["settled"] and len(status["hosts"]) == host_count


def is_serving_empty_table(host: JsonObject, table_name: str) -> bool:
    """Returns whether the entry port of `host` can route DBSIZE to every master of the empty table `table_name`."""
    with socket.create_connection(parse_endpoint(host["entry_address"]), TIMEOUT_SECONDS) as connection:
        connection.sendall(f"AUTH {table_name} any\r\nDBSIZE\r\nQUIT\r\n".encode())
        return connection.makefile("rb").read() == b"+OK\r\n:0\r\n+OK\r\n"


def create_table(table_name: str, partition_count: int) -> list[JsonObject]:
    """Creates a table, waits until every host can route to its masters, and returns the status of its partitions."""
    submit_operation("create-table", name=table_name, partitions=partition_count, settings={})

    def is_table_ready() -> bool:
        if not is_settled(len(get_hosts())):
            return False
        return all(is_serving_empty_table(host, table_name) for host in get_hosts().values())

    wait_until(f"every host serves table {table_name}", is_table_ready)
    return next(table["partitions"] for table in get_status()["tables"] if table["name"] == table_name)


def wait_for_replacement(host_id: str, host_count: int) -> None:
    """Waits until `host_id` has left the cluster, and the cluster has settled with `host_count` hosts."""
    wait_until(f"host {host_id} is replaced", lambda: host_id not in get_hosts() and is_settled(host_count))


def replace_every_host() -> None:
    """Replaces the hosts one at a time, and waits for the cluster to settle after each."""
    original_hosts = get_hosts()
    for host_id in original_hosts:
        submit_operation("replace", host=host_id)
        wait_for_replacement(host_id, len(original_hosts))


def scale_cluster(host_count: int) -> None:
    call_admin_api("/v1/scale", {"hosts": host_count})
    wait_until(f"the cluster has settled with {host_count} hosts", lambda: is_settled(host_count))
