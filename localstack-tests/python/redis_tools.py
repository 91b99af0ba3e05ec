"""Tests redis-cli, valkey-cli and valkey-benchmark against the entry port, at their default settings."""

import csv
import subprocess

from cluster import TIMEOUT_SECONDS, create_table, get_entry_endpoint

HOST, PORT = get_entry_endpoint()
BENCHMARK_REQUEST_COUNT = 1000


def run_tool(program: str, *arguments: str, stdin_text: str = "") -> list[str]:
    """Runs `program`, asserts that it succeeds with an empty stderr, and returns its stdout without redirect lines."""
    command = [program, "-h", HOST, "-p", str(PORT), *arguments]
    result = subprocess.run(
        command, check=False, input=stdin_text, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result
    assert not result.stderr, result
    return [line for line in result.stdout.splitlines() if not line.startswith("-> Redirected")]


def check_cli(program: str) -> None:
    keys = [f"key-{index}" for index in range(20)]
    script = "".join(f"set {key} {key}\nget {key}\n" for key in keys)
    expected_script_output = [line for key in keys for line in ("OK", key)]

    # `-c` enables cluster mode, and `-3` selects RESP3.
    for flags in ([], ["-c"], ["-3"]):
        assert run_tool(program, *flags, "set", "greeting", "hello") == ["OK"]
        assert run_tool(program, *flags, "getdel", "greeting") == ["hello"]
        assert run_tool(program, *flags, stdin_text=script) == expected_script_output
    assert run_tool(program, "mget", *keys) == keys
    assert set(run_tool(program, "--scan")) == set(keys)
    assert run_tool(program, "--user", "users", "--pass", "any", "--no-auth-warning", "dbsize") == ["0"]
    assert run_tool(program, "del", *keys) == ["20"]


def check_benchmark(*flags: str) -> None:
    output_lines = run_tool(
        "valkey-benchmark", *flags, "-n", str(BENCHMARK_REQUEST_COUNT), "-t", "set,get,incr,hset,mset", "--csv"
    )
    csv_lines = [line for line in output_lines if line.startswith('"')]
    _header, *rows = csv.reader(csv_lines)
    benchmark_names = [row[0].split()[0] for row in rows]
    assert benchmark_names == ["SET", "GET", "INCR", "HSET", "MSET"], output_lines

    counter_keys = set(run_tool("redis-cli", "--scan", "--pattern", "counter:*"))
    counter_values = run_tool("redis-cli", "mget", *counter_keys)
    assert sum(map(int, counter_values)) >= BENCHMARK_REQUEST_COUNT
    run_tool("redis-cli", "del", *counter_keys)


def main() -> None:
    create_table("users", partition_count=1)
    check_cli("redis-cli")
    check_cli("valkey-cli")
    check_benchmark()
    check_benchmark("--cluster")


if __name__ == "__main__":
    main()
