"""A TCP proxy to the entry port that forwards the first INCR, drops its reply and closes the connection.

This simulates a master that crashes after it applies a write and before it replies.
"""

import contextlib
import socket
import threading
from collections.abc import Callable

from cluster import Endpoint, get_entry_endpoint

BUFFER_BYTES = 65536


def spawn_daemon_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def start_lossy_proxy() -> Endpoint:
    """Starts a proxy that runs until the process exits, and returns its listening endpoint."""
    listener = socket.create_server(("127.0.0.1", 0))
    # All connections share this flag, so that a client's retry on a new connection receives its reply.
    incr_seen = threading.Event()

    def forward_requests(client: socket.socket, server: socket.socket, drop_reply: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while data := client.recv(BUFFER_BYTES):
                if b"INCR" in data and not incr_seen.is_set():
                    incr_seen.set()
                    drop_reply.set()
                server.sendall(data)

    def forward_replies(client: socket.socket, server: socket.socket, drop_reply: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while data := server.recv(BUFFER_BYTES):
                if drop_reply.is_set():
                    break
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    def accept_connections() -> None:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(get_entry_endpoint())
            drop_reply = threading.Event()
            spawn_daemon_thread(forward_requests, client, server, drop_reply)
            spawn_daemon_thread(forward_replies, client, server, drop_reply)

    spawn_daemon_thread(accept_connections)
    return listener.getsockname()
