"""Tests redis-py with a password and TLS. Reads the files `password` and `ca.pem` from the working directory."""

import os
from pathlib import Path

from redis import Redis, RedisCluster

VALUE_BYTES = 3 << 20


def main() -> None:
    password = Path("password").read_text().strip()
    url = f"rediss://default:{password}@{os.environ['REDIS']}?ssl_ca_certs=ca.pem"
    large_value = os.urandom(VALUE_BYTES)

    plain_client = Redis.from_url(url, ssl_check_hostname=True)
    cluster_client = RedisCluster.from_url(url, protocol=3)
    for client in (plain_client, cluster_client):
        for iteration in range(20):
            key = f"large-{iteration % 4}"
            assert client.set(key, large_value)
            assert client.get(key) == large_value


if __name__ == "__main__":
    main()
