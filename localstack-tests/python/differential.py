"""Sends the same random commands to Drystone and to Valkey, and compares the replies.

SEEDS=A..B runs the seeds from A up to, but not including, B. A seed also selects the RESP version and the scenario.

The documented differences from Valkey are excluded:

- No command refers to a database other than 0.
- The error for an oversized value names a different limit: see `VALUE_TOO_LARGE_ERRORS`.
- `DifferentialClient.is_unsupported` skips the remaining cases.
"""

import contextlib
import os
import random
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import resp
from cluster import Endpoint, create_table, get_entry_endpoint, get_hosts, parse_endpoint, wait_until
from random_commands import (
    CROSS_SLOT_TEMPLATES,
    END_TRANSACTION_TEMPLATE,
    KEYLESS_TEMPLATES,
    MIN_ABSOLUTE_EXPIRY_SECONDS,
    SAME_SLOT_TEMPLATES,
    SINGLE_KEY_TEMPLATES,
    TRANSACTION_TEMPLATES,
    TTL_SPACING_SECONDS,
    CommandGenerator,
)
from resp import Connection, Reply

# A command name, followed by its arguments.
Command = Sequence[bytes]
# Every command that was checked, with the client that sent it.
History = list[tuple["DifferentialClient", Command]]

STEPS_PER_SEED = 700
STEPS_PER_KEYSPACE_CHECK = 100
REPORTED_HISTORY_LENGTH = 15
RESP_VERSIONS = (b"2", b"3")

QUEUED_REPLY = Reply(resp.SIMPLE_STRING, b"QUEUED")
# Valkey's error and Drystone's error, which are treated as equal.
VALUE_TOO_LARGE_ERRORS = (
    Reply(resp.ERROR, b"ERR string exceeds maximum allowed size (proto-max-bulk-len)"),
    Reply(resp.ERROR, b"ERR value too large: the limit is 16 MiB"),
)
# The commands that return a time, and the number of their units in a second.
TIME_UNITS_PER_SECOND = {b"TTL": 1, b"PTTL": 1000, b"EXPIRETIME": 1, b"PEXPIRETIME": 1000}
CURSOR_INDEX_BY_COMMAND = {b"SCAN": 1, b"HSCAN": 2}


@dataclass
class Scenario:
    """Two endpoints to compare, and the keys and command templates to use with them."""

    name: str
    valkey_endpoint: Endpoint
    drystone_endpoint: Endpoint
    table_name: bytes
    keys: list[str]
    templates: list[str]
    # Templates that are never mutated. A mutated key could be in another slot, and Valkey rejects cross-slot commands
    # that the entry port accepts.
    unmutated_templates: Sequence[str] = ()


@contextlib.contextmanager
def run_valkey(*, cluster_mode: bool) -> Iterator[Endpoint]:
    """Runs a Valkey server on a free loopback port, and yields its endpoint. In `cluster_mode`, it owns every slot."""
    with (
        socket.create_server(("127.0.0.1", 0)) as client_listener,
        socket.create_server(("127.0.0.1", 0)) as bus_listener,
    ):
        host, port = client_listener.getsockname()
        _, bus_port = bus_listener.getsockname()
    flags = ["--bind", host, "--port", str(port), "--save", "", "--loglevel", "nothing"]
    if cluster_mode:
        flags += ["--cluster-enabled", "yes", "--cluster-port", str(bus_port)]

    with (
        tempfile.TemporaryDirectory() as data_directory,
        subprocess.Popen(["valkey-server", *flags], cwd=data_directory) as server,
    ):

        def try_connect() -> Connection | None:
            assert server.poll() is None, f"valkey-server exited with code {server.returncode} during startup"
            try:
                return Connection((host, port))
            except ConnectionRefusedError:
                return None

        try:
            with contextlib.closing(wait_until("Valkey accepts connections", try_connect)) as connection:
                # Another process could have bound the port after the listener above was closed.
                server_info = connection.call_command(b"INFO", b"server").value
                assert b"process_id:%d\r" % server.pid in server_info, f"another server is listening on port {port}"
                if cluster_mode:
                    assign_all_slots(connection)
            yield host, port
        finally:
            server.kill()


def assign_all_slots(valkey: Connection) -> None:
    valkey.call_command(b"CLUSTER", b"ADDSLOTSRANGE", b"0", b"16383")
    wait_until("Valkey's cluster state is ok", lambda: b"state:ok" in valkey.call_command(b"CLUSTER", b"INFO").value)


def create_scenarios(cluster_valkey: Endpoint, standalone_valkey: Endpoint) -> list[Scenario]:
    # The master of a single-partition table owns every slot, as the single Valkey node does.
    (partition,) = create_table("unsharded", partition_count=1)
    create_table("sharded", partition_count=8)
    master = get_hosts()[partition["master"]]

    same_slot_keys = ["{t}a", "{t}b", "{t}c", "{t}ab", "{t}\xff"]
    basic_templates = SINGLE_KEY_TEMPLATES + KEYLESS_TEMPLATES
    all_templates = basic_templates + CROSS_SLOT_TEMPLATES + SAME_SLOT_TEMPLATES + TRANSACTION_TEMPLATES
    return [
        Scenario(
            name="a host's own port",
            valkey_endpoint=cluster_valkey,
            drystone_endpoint=parse_endpoint(master["address"]),
            table_name=b"unsharded",
            keys=same_slot_keys * 10 + ["elsewhere"],
            templates=all_templates,
        ),
        Scenario(
            name="the entry port, with keys in one slot",
            valkey_endpoint=cluster_valkey,
            drystone_endpoint=get_entry_endpoint(),
            table_name=b"sharded",
            keys=same_slot_keys,
            templates=all_templates,
            unmutated_templates=CROSS_SLOT_TEMPLATES,
        ),
        Scenario(
            name="the entry port, with keys in several slots",
            valkey_endpoint=standalone_valkey,
            drystone_endpoint=get_entry_endpoint(),
            table_name=b"sharded",
            keys=[*"abcdefg", "", "ab"],
            templates=basic_templates + CROSS_SLOT_TEMPLATES * 3,
        ),
    ]


def split_into_chunks(items: list[Reply], chunk_size: int) -> list[tuple[Reply, ...]]:
    return [tuple(items[start : start + chunk_size]) for start in range(0, len(items), chunk_size)]


def mask_bulk_strings(reply: Reply) -> Reply:
    """Replaces every non-null bulk string in `reply` with a constant, so that only the structure is compared."""
    if isinstance(reply.value, list):
        return Reply(reply.wire_type, [mask_bulk_strings(element) for element in reply.value])
    if reply.wire_type == resp.BULK_STRING and reply.value is not None:
        return Reply(resp.BULK_STRING, b"any")
    return reply


def get_scan_entry_size(command: Command) -> int:
    """Returns the number of reply elements in one entry: 2 for a field and its value, and otherwise 1."""
    options = [argument.upper() for argument in command[3:]]
    return 2 if command[0].upper() == b"HSCAN" and b"NOVALUES" not in options else 1


def normalize_reply(command: Command, reply: Reply) -> Reply:
    """Removes what `command` leaves unspecified from `reply`: random choices, ordering and duplicate scan entries."""
    command_name = command[0].upper()
    if command_name in (b"HRANDFIELD", b"RANDOMKEY"):
        return mask_bulk_strings(reply)
    if not isinstance(reply.value, list):
        return reply
    if command_name in (b"KEYS", b"HKEYS", b"HVALS", b"HGETALL"):
        entry_size = 2 if command_name == b"HGETALL" else 1
        return Reply(reply.wire_type, sorted(split_into_chunks(reply.value, entry_size)))
    if command_name in (b"SCAN", b"HSCAN"):
        cursor, page = reply.value
        unique_entries = set(split_into_chunks(page.value, get_scan_entry_size(command)))
        return Reply(reply.wire_type, [cursor, Reply(page.wire_type, sorted(unique_entries))])
    return reply


def are_replies_equivalent(command: Command, expected: Reply, actual: Reply) -> bool:
    command_name = command[0].upper()
    units_per_second = TIME_UNITS_PER_SECOND.get(command_name)
    if units_per_second and expected.wire_type == actual.wire_type == resp.INTEGER:
        expected_time = int(expected.value)
        min_absolute_expiry = MIN_ABSOLUTE_EXPIRY_SECONDS * units_per_second
        is_absolute_expiry = command_name.endswith(b"TIME") and expected_time >= min_absolute_expiry
        # Any other positive time depends on when the server ran a command, so it is compared with a tolerance.
        if expected_time > 0 and not is_absolute_expiry:
            tolerance = TTL_SPACING_SECONDS * units_per_second / 2
            return abs(expected_time - int(actual.value)) < tolerance

    if (expected, actual) == VALUE_TOO_LARGE_ERRORS:
        return True
    return normalize_reply(command, expected) == normalize_reply(command, actual)


def assert_replies_equivalent(command: Command, expected: Reply, actual: Reply) -> None:
    assert are_replies_equivalent(command, expected, actual), (
        f"the replies to {command} differ\n  Valkey:   {expected}\n  Drystone: {actual}"
    )


def find_cursor_index(command: Command) -> int | None:
    """Returns the index of the cursor in `command`, or None if it is not a scan or has no cursor argument."""
    cursor_index = CURSOR_INDEX_BY_COMMAND.get(command[0].upper())
    if cursor_index is None or cursor_index >= len(command):
        return None
    return cursor_index


def replace_argument(command: Command, index: int, argument: bytes) -> Command:
    return (*command[:index], argument, *command[index + 1 :])


def scan_all_pages(connection: Connection, command: Command, cursor_index: int) -> Reply:
    """Runs a scan to completion, and returns one reply with the elements of all pages, or the first error."""
    elements = []
    cursor = b"0"
    while True:
        reply = connection.call_command(*replace_argument(command, cursor_index, cursor))
        if reply.wire_type != resp.ARRAY:
            return reply
        cursor_reply, page = reply.value
        cursor = cursor_reply.value
        elements += page.value
        if cursor == b"0":
            return Reply(resp.ARRAY, [cursor_reply, Reply(page.wire_type, elements)])


class DifferentialClient:
    """One logical client, which sends each command to both servers and asserts that the replies are equivalent."""

    def __init__(self, scenario: Scenario, resp_version: bytes, history: History) -> None:
        self.valkey = Connection(scenario.valkey_endpoint)
        self.drystone = Connection(scenario.drystone_endpoint)
        # COMMAND GETKEYS needs its own connection, because `self.valkey` would queue it during a transaction.
        self.getkeys_connection = Connection(scenario.valkey_endpoint)
        self.history = history
        # The commands since MULTI, or None outside a transaction.
        self.queued_commands: list[Command] | None = None
        self.is_watching = False

        reply = self.valkey.call_command(b"HELLO", resp_version)
        assert reply.wire_type != resp.ERROR, f"Valkey rejected HELLO: {reply}"
        reply = self.drystone.call_command(b"HELLO", resp_version, b"AUTH", scenario.table_name, b"any")
        assert reply.wire_type != resp.ERROR, f"Drystone rejected HELLO: {reply}"

    @property
    def in_transaction(self) -> bool:
        return self.queued_commands is not None

    def close(self) -> None:
        for connection in (self.valkey, self.drystone, self.getkeys_connection):
            connection.close()

    def is_unsupported(self, command: Command) -> bool:
        """Returns whether `command` could exceed Drystone's limit of one slot for a transaction or an MSETEX."""
        command_name = command[0].upper()
        if command_name in (b"SCAN", b"KEYS", b"DBSIZE", b"RANDOMKEY"):
            return self.in_transaction
        if command_name in (b"WATCH", b"MSETEX") or (self.in_transaction and self.is_watching):
            keys_reply = self.getkeys_connection.call_command(b"COMMAND", b"GETKEYS", *command)
            if keys_reply.wire_type != resp.ARRAY:
                return command_name == b"MSETEX" and self.in_transaction
            return not all(key.value.startswith(b"{t}") for key in keys_reply.value)
        return False

    def check_command(self, *arguments: bytes) -> Reply:
        """Sends a command to both servers, asserts that the replies are equivalent, and returns Valkey's reply."""
        command = self._rewrite_scan(arguments)
        self.history.append((self, command))
        expected = self._execute_command(self.valkey, command)
        actual = self._execute_command(self.drystone, command)

        if command[0].upper() == b"EXEC" and isinstance(expected.value, list) and isinstance(actual.value, list):
            results = zip(self.queued_commands, expected.value, actual.value, strict=True)
            for queued_command, expected_result, actual_result in results:
                assert_replies_equivalent(queued_command, expected_result, actual_result)
        else:
            assert_replies_equivalent(command, expected, actual)

        self._update_transaction_state(command, expected)
        self._check_random_reply(command, actual)
        return expected

    def check_keyspace(self) -> None:
        """Asserts that both servers have the same keys, values and expiry times."""
        for key in self.check_command(b"KEYS", b"*").value:
            for command_name in (b"GET", b"HGETALL", b"PEXPIRETIME"):
                self.check_command(command_name, key.value)

    def delete_all_keys(self) -> None:
        for connection in (self.valkey, self.drystone):
            for key in connection.call_command(b"KEYS", b"*").value:
                connection.call_command(b"DEL", key.value)

    def _rewrite_scan(self, command: Command) -> Command:
        """Rewrites a scan so that its replies are comparable. Returns any other command unchanged."""
        cursor_index = find_cursor_index(command)
        if cursor_index is None:
            return command
        if command[cursor_index] != b"0":
            # A nonzero cursor is meaningful only to the server that issued it, so use one that both servers reject.
            command = replace_argument(command, cursor_index, b"junk")
        if self.in_transaction:
            # A queued scan cannot follow its cursor, so the first page must hold every entry.
            command = (*command, b"COUNT", b"1000")
        return command

    def _execute_command(self, connection: Connection, command: Command) -> Reply:
        cursor_index = find_cursor_index(command)
        if cursor_index is not None and command[cursor_index] == b"0" and not self.in_transaction:
            return scan_all_pages(connection, command, cursor_index)
        return connection.call_command(*command)

    def _update_transaction_state(self, command: Command, valkey_reply: Reply) -> None:
        command_name = command[0].upper()
        succeeded = valkey_reply.wire_type == resp.SIMPLE_STRING

        if command_name == b"WATCH" and succeeded:
            self.is_watching = True
        elif command_name in (b"EXEC", b"DISCARD") and self.in_transaction and len(command) == 1:
            self.is_watching = False

        if valkey_reply == QUEUED_REPLY:
            self.queued_commands.append(command)
        elif command_name == b"MULTI" and succeeded:
            self.queued_commands = []
        elif command_name == b"EXEC" or (command_name == b"DISCARD" and succeeded):
            self.queued_commands = None

    def _check_random_reply(self, command: Command, drystone_reply: Reply) -> None:
        """Checks the values of a RANDOMKEY or HRANDFIELD reply, which `normalize_reply` masks."""
        if drystone_reply.value is None:
            return
        command_name = command[0].upper()
        if command_name == b"RANDOMKEY" and drystone_reply.wire_type == resp.BULK_STRING:
            key_exists = self.valkey.call_command(b"EXISTS", drystone_reply.value).value == b"1"
            assert key_exists, f"{command} returned a key that does not exist in Valkey: {drystone_reply}"
        elif command_name == b"HRANDFIELD" and drystone_reply.wire_type in (resp.BULK_STRING, resp.ARRAY):
            self._check_hrandfield_reply(command, drystone_reply)

    def _check_hrandfield_reply(self, command: Command, reply: Reply) -> None:
        # With WITHVALUES, RESP3 returns an array of pairs and RESP2 returns a flat array.
        elements = reply.value if reply.wire_type == resp.ARRAY else [reply]
        flat_elements = []
        for element in elements:
            flat_elements += element.value if element.wire_type == resp.ARRAY else [element]
        has_values = len(command) == 4
        sampled_entries = split_into_chunks(flat_elements, 2 if has_values else 1)

        fields_and_values = self.valkey.call_command(b"HGETALL", command[1]).value
        fields = fields_and_values[::2]
        valid_entries = {*split_into_chunks(fields_and_values, 2), *split_into_chunks(fields, 1)}
        assert set(sampled_entries) <= valid_entries, f"{command} returned an entry that is not in the hash: {reply}"

        allows_duplicates = len(command) > 2 and command[2].startswith(b"-")
        if not allows_duplicates:
            assert len(set(sampled_entries)) == len(sampled_entries), f"{command} returned duplicate fields: {reply}"


def run_seed(seed: int, scenario: Scenario, resp_version: bytes) -> None:
    """Interleaves random commands from two clients. A third client, never in a transaction, compares the keyspaces."""
    rng = random.Random(seed)
    generator = CommandGenerator(rng, scenario.keys)
    history: History = []
    all_clients = [DifferentialClient(scenario, resp_version, history) for _ in range(3)]
    *workload_clients, keyspace_client = all_clients

    try:
        keyspace_client.delete_all_keys()
        for step in range(1, STEPS_PER_SEED + 1):
            client = rng.choice(workload_clients)
            template = rng.choice(scenario.templates)
            if client.in_transaction and rng.randrange(3) == 0:
                template = END_TRANSACTION_TEMPLATE
            command = generator.generate_command(template, allow_mutation=template not in scenario.unmutated_templates)
            if not client.is_unsupported(command):
                client.check_command(*command)
            if step % STEPS_PER_KEYSPACE_CHECK == 0:
                keyspace_client.check_keyspace()
    except (AssertionError, OSError) as error:
        report_lines = [
            f"SEEDS={seed}..{seed + 1}: RESP{resp_version.decode()} on {scenario.name}: {error}",
            "The last commands were:",
        ]
        for client, command in history[-REPORTED_HISTORY_LENGTH:]:
            report_lines.append(f"  client {all_clients.index(client)}: {str(command)[:200]}")
        raise AssertionError("\n".join(report_lines)) from None
    finally:
        for client in all_clients:
            client.close()


def main() -> None:
    seed_range = os.environ.get("SEEDS", "0..12")
    seeds = range(*map(int, seed_range.split("..")))
    assert seeds, f"SEEDS={seed_range} is an empty range: use FIRST..END, with FIRST less than END"

    with run_valkey(cluster_mode=True) as cluster_valkey, run_valkey(cluster_mode=False) as standalone_valkey:
        scenarios = create_scenarios(cluster_valkey, standalone_valkey)
        for seed in seeds:
            scenario = scenarios[seed % len(scenarios)]
            resp_version = RESP_VERSIONS[seed % len(RESP_VERSIONS)]
            run_seed(seed, scenario, resp_version)


if __name__ == "__main__":
    main()
