"""A minimal RESP client that preserves the wire type of each reply, which client libraries discard."""

import socket
from typing import Any, NamedTuple

from cluster import TIMEOUT_SECONDS, Endpoint

# The first byte of each RESP type.
SIMPLE_STRING = "+"
ERROR = "-"
INTEGER = ":"
BULK_STRING = "$"
VERBATIM_STRING = "="
ARRAY = "*"
SET = "~"
MAP = "%"

CRLF = b"\r\n"


class Reply(NamedTuple):
    wire_type: str
    # Bytes, a list of replies, or None for a RESP2 null. The list of a map alternates keys and values.
    value: Any

    def __repr__(self) -> str:
        return f"{self.wire_type}{self.value!r}"


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self.socket = socket.create_connection(endpoint, TIMEOUT_SECONDS)
        self.reader = self.socket.makefile("rb")

    def call_command(self, *command: bytes) -> Reply:
        header = b"*%d\r\n" % len(command)
        bulk_strings = [b"$%d\r\n%b\r\n" % (len(argument), argument) for argument in command]
        self.socket.sendall(header + b"".join(bulk_strings))
        return self.read_reply()

    def read_reply(self) -> Reply:
        line = self.reader.readline()
        if not line.endswith(CRLF):
            raise ConnectionError(f"the server closed the connection: expected a complete RESP line, got {line!r}")
        wire_type = chr(line[0])
        payload = line[1 : -len(CRLF)]
        if wire_type not in (BULK_STRING, VERBATIM_STRING, ARRAY, SET, MAP):
            return Reply(wire_type, payload)

        length = int(payload)
        if length == -1:
            return Reply(wire_type, None)
        if wire_type in (BULK_STRING, VERBATIM_STRING):
            data = self.reader.read(length + len(CRLF))
            return Reply(wire_type, data[: -len(CRLF)])
        element_count = 2 * length if wire_type == MAP else length
        return Reply(wire_type, [self.read_reply() for _ in range(element_count)])

    def close(self) -> None:
        self.reader.close()
        self.socket.close()
