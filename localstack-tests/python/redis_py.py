"""Tests redis-py, as a cluster client and as a plain client.

Usage: redis_py.py defaults|faults
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

import cluster
from cluster import SLOTS_PER_PARTITION, JsonObject, wait_until
from lossy_proxy import start_lossy_proxy
from redis import Redis, RedisCluster
from redis.backoff import NoBackoff
from redis.cluster import LoadBalancingStrategy
from redis.exceptions import ConnectionError, MovedError, RedisClusterException, RedisError, ResponseError, WatchError
from redis.retry import Retry
from workload import CounterWorker, run_workload, wait_for_progress

Client = Redis | RedisCluster

HOST, PORT = cluster.get_entry_endpoint()
CLIENT_CLASSES = (RedisCluster, Redis)
# These options must match the ones that docs/clients.md recommends.
DOCUMENTED_OPTIONS = {RedisCluster: {"dynamic_startup_nodes": False}, Redis: {}}
NO_RETRY_OPTIONS = {"retry": Retry(NoBackoff(), 0)}


@contextlib.contextmanager
def assert_raises(*exception_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except exception_types:
        return
    type_names = " or ".join(exception_type.__name__ for exception_type in exception_types)
    raise AssertionError(f"expected {type_names}, but no exception was raised")


def check_strings(client: Client) -> None:
    assert client.ping()
    assert client.set("text", b"\x00\r\n\xff", ex=10_000)
    assert client.get("text") == b"\x00\r\n\xff"
    assert 0 < client.ttl("text") <= 10_000
    assert client.set("text", "other", nx=True) is None

    entries = {f"many-{index}": b"%d" % index for index in range(50)}
    if isinstance(client, RedisCluster):
        assert client.mset_nonatomic(entries)
        assert client.mget_nonatomic(list(entries)) == list(entries.values())
    else:
        assert client.mset(entries)
        assert client.mget(list(entries)) == list(entries.values())
    assert client.incrby("many-7", 3) == 10
    assert client.incrbyfloat("many-7", 0.5) == 10.5
    assert client.exists("text", "many-1", "absent") == 2
    assert client.expire("many-2", -1)
    assert client.delete("text", "absent", *entries) == 50


def check_hashes_and_scans(client: Client) -> None:
    fields = {b"field-%d" % index: b"%d" % index for index in range(300)}
    assert client.hset("hash", mapping=fields) == 300
    assert client.hgetall("hash") == fields
    assert dict(client.hscan_iter("hash")) == fields
    assert client.hincrby("hash", "field-1", 2) == 3
    with assert_raises(ResponseError):
        client.get("hash")

    keys = [b"piped-%d" % index for index in range(200)]
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.set(key, key)
        pipeline.get(key)
    assert pipeline.execute() == [reply for key in keys for reply in (True, key)]
    assert set(client.scan_iter("piped-*")) == set(keys)
    assert list(client.scan_iter(_type="hash")) == [b"hash"]

    # By default, the cluster client sends DBSIZE to only one host.
    dbsize_options = {"target_nodes": client.PRIMARIES} if isinstance(client, RedisCluster) else {}
    assert client.dbsize(**dbsize_options) == 201
    assert client.delete("hash", *keys) == 201


def check_transactions(client: Client) -> None:
    transaction = client.pipeline(transaction=True)
    transaction.incr("{t}a")
    transaction.incr("{t}a")
    transaction.hset("{t}b", "f", 1)
    assert transaction.execute() == [1, 2, 1]

    for has_conflict in (False, True):
        with client.pipeline(transaction=True) as transaction:
            transaction.watch("{t}a")
            watched_value = int(transaction.get("{t}a"))
            if has_conflict:
                client.set("{t}a", 100)
            transaction.multi()
            transaction.set("{t}a", watched_value + 1)
            if has_conflict:
                with assert_raises(WatchError):
                    transaction.execute()
            else:
                transaction.execute()
        expected_value = b"100" if has_conflict else b"3"
        assert client.get("{t}a") == expected_value
    assert client.delete("{t}a", "{t}b") == 2


def check_topology(client: RedisCluster) -> None:
    assert client.cluster_info()["cluster_state"] == "ok"
    assert len(client.cluster_nodes()) == 3
    assert len(client.get_primaries()) == 3
    assert len(client.cluster_shards()) == 16


def check_follower_reads() -> None:
    client = RedisCluster(HOST, PORT, load_balancing_strategy=LoadBalancingStrategy.ROUND_ROBIN_REPLICAS)
    assert client.set("replicated", "yes")
    wait_until("a load-balanced read returns the value", lambda: client.get("replicated") == b"yes")

    default_table = cluster.call_admin_api("/v1/status")["tables"][0]
    partition = default_table["partitions"][client.keyslot("replicated") // SLOTS_PER_PARTITION]
    follower = cluster.get_hosts()[partition["followers"][0]]
    follower_client = Redis(*cluster.parse_endpoint(follower["address"]), single_connection_client=True)
    with assert_raises(MovedError):
        follower_client.get("replicated")
    assert follower_client.readonly()
    wait_until(f"follower {follower['id']} returns the value", lambda: follower_client.get("replicated") == b"yes")
    with assert_raises(MovedError):
        follower_client.set("replicated", "no")


def check_table_selection() -> None:
    cluster.create_table("users", partition_count=4)
    for client_class in CLIENT_CLASSES:
        users_client = client_class.from_url(f"redis://users:any@{HOST}:{PORT}")
        assert users_client.set("alice", 1)
        assert client_class(HOST, PORT).get("alice") is None
        assert users_client.getdel("alice") == b"1"
        with assert_raises(RedisError, RedisClusterException):
            client_class.from_url(f"redis://absent:any@{HOST}:{PORT}").get("alice")


def check_planned_changes_cause_no_errors() -> None:
    cluster_worker = CounterWorker(RedisCluster(HOST, PORT), may_resend=True)
    plain_worker = CounterWorker(Redis(HOST, PORT), may_resend=True)
    with run_workload([cluster_worker, plain_worker]):
        cluster.replace_every_host()

    # The entry port itself follows a master handover. Retries are disabled so that they cannot hide an error.
    no_retry_worker = CounterWorker(Redis(HOST, PORT, socket_timeout=None, **NO_RETRY_OPTIONS), may_resend=False)
    with run_workload([cluster_worker, no_retry_worker]):
        cluster.scale_cluster(4)

    for worker in (cluster_worker, plain_worker, no_retry_worker):
        assert not worker.errors, worker.errors


def run_defaults_scenario() -> None:
    for options in ({}, {"protocol": 2}, {"protocol": 3}):
        check_topology(RedisCluster(HOST, PORT, **options))
        for client_class in CLIENT_CLASSES:
            for check in (check_strings, check_hashes_and_scans, check_transactions):
                check(client_class(HOST, PORT, **options))
    check_follower_reads()
    check_table_selection()
    check_planned_changes_cause_no_errors()


def create_documented_client(
    client_class: type[Client], endpoint: cluster.Endpoint, *, may_resend: bool, **extra_options: object
) -> Client:
    """Creates a client with the options from docs/clients.md. Retries are disabled unless `may_resend` is true."""
    retry_options = {} if may_resend else NO_RETRY_OPTIONS
    return client_class(*endpoint, **DOCUMENTED_OPTIONS[client_class], **retry_options, **extra_options)


def check_lost_reply(client_class: type[Client], *, may_resend: bool) -> None:
    """Drops the reply to an INCR. A client that resends applies it twice, and any other client raises an error."""
    proxy_endpoint = start_lossy_proxy()
    # Without `address_remap`, the cluster client would bypass the proxy and connect to the master directly.
    remap_options = {"address_remap": lambda _address: proxy_endpoint} if client_class is RedisCluster else {}
    client = create_documented_client(client_class, proxy_endpoint, may_resend=may_resend, **remap_options)
    if may_resend:
        client.incr("lost")
    else:
        with assert_raises(ConnectionError):
            client.incr("lost")
    expected_value = b"2" if may_resend else b"1"
    assert Redis(HOST, PORT).getdel("lost") == expected_value


def get_connected_host(plain_client: Redis) -> JsonObject:
    """Returns the status of the host that serves the connection of `plain_client`."""
    host_id = plain_client.info("server")["host_id"]
    return cluster.get_hosts()[host_id]


def run_faults_scenario() -> None:
    configurations = [(client_class, may_resend) for client_class in CLIENT_CLASSES for may_resend in (True, False)]
    for client_class, may_resend in configurations:
        check_lost_reply(client_class, may_resend=may_resend)

    workers = []
    for client_class, may_resend in configurations:
        client = create_documented_client(client_class, (HOST, PORT), may_resend=may_resend)
        workers.append(CounterWorker(client, may_resend=may_resend))
    # Every host is a master, so any fault affects the cluster clients. Each fault targets the host that this plain
    # client is connected to, so that it also interrupts an entry port connection.
    plain_client = workers[-1].client

    killed_host = get_connected_host(plain_client)
    with run_workload(workers):
        os.kill(killed_host["pid"], signal.SIGKILL)
        wait_for_progress(workers)
        cluster.wait_for_replacement(killed_host["id"], host_count=3)

    paused_host = get_connected_host(plain_client)
    with run_workload(workers):
        os.kill(paused_host["pid"], signal.SIGSTOP)
        try:
            wait_for_progress(workers)
        finally:
            os.kill(paused_host["pid"], signal.SIGCONT)
        wait_until(f"host {paused_host['id']} has caught up", lambda: cluster.is_settled(3))

    # The clients are idle during the replacement, so every host address that they have cached becomes stale.
    cluster.replace_every_host()
    with run_workload(workers):
        wait_for_progress(workers)


SCENARIOS = {"defaults": run_defaults_scenario, "faults": run_faults_scenario}

if __name__ == "__main__":
    run_scenario = SCENARIOS[sys.argv[1]]
    run_scenario()
