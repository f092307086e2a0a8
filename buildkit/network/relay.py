"""Servers on loopback through which other programs reach the network.

rattler uses buildkit's own HTTP client. So it shares its certificates, proxy, timeout and
retries, never sees a password that it could store, and cannot pass over a fault in silence.

A build without a network has its connections forwarded to the few servers that it may use.
"""

import secrets
import selectors
import shutil
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import SEEK_END, BytesIO
from typing import IO, Any

from buildkit.core import process
from buildkit.network import settings

Address = tuple[str, int]

_CLEANUP_SECONDS = 5
_CONNECT_SECONDS = 4
_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class Reply:
    """An HTTP response for the relay to send."""

    body: IO[bytes] = field(default_factory=BytesIO)
    headers: Mapping[str, str] = field(default_factory=dict)
    status: int = 200


Answer = Callable[[str, str, Mapping[str, str]], Reply]
"""Takes the method, the path below the relay's address, and the headers in lower case."""


class Relay(ThreadingHTTPServer):
    """An HTTP server on loopback that has `answer` produce each response."""

    request_queue_size = 128

    def __init__(self, answer: Answer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.failure: Exception | None = None
        """The first error that `answer` raised. Every later request is refused."""
        self.closing = threading.Event()
        self.answering: set[threading.Thread] = set()
        # It lends the user's logins, so other users of this machine must not guess its address.
        self.prefix = f"/{secrets.token_hex(16)}/"
        self.url = f"http://127.0.0.1:{self.server_port}{self.prefix}"

    def server_bind(self) -> None:
        """Bind the socket without looking up this machine's name, which may take long."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def exempt_from_proxy(self) -> dict[str, str]:
        """Return the variables with which a client reaches the relay directly."""
        direct = ("127.0.0.1", settings.read_settings().proxies.get("no"))
        return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, direct)))


@contextmanager
def relaying(answer: Answer) -> Iterator[Relay]:
    """Run a relay for the length of the block."""
    with Relay(answer) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.closing.set()
            relay.shutdown()
            for thread in relay.answering.copy():  # each removes its partial download
                thread.join(_CLEANUP_SECONDS)


class _Handler(BaseHTTPRequestHandler):
    server: Relay

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client has lost interest
            super().handle()

    def do_GET(self) -> None:
        reply = self._reply()
        with reply.body as body:
            self.send_response(reply.status)
            for name, value in {**reply.headers, "Content-Length": body.seek(0, SEEK_END)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                body.seek(0)
                shutil.copyfileobj(body, self.wfile)

    do_HEAD = do_GET

    def _reply(self) -> Reply:
        relay, length = self.server, len(self.server.prefix)
        if not secrets.compare_digest(self.path[:length].encode(), relay.prefix.encode()):
            return Reply(status=404)
        if not relay.failure:
            headers = {name.lower(): value for name, value in self.headers.items()}
            relay.answering.add(threading.current_thread())
            try:
                with suppress(KeyboardInterrupt), process.stopped_by(relay.closing):
                    process.check_interrupt()
                    return relay.answer(self.command, self.path[length:], headers)
            except Exception as error:  # for the main thread to raise
                relay.failure = relay.failure or error
            finally:
                relay.answering.discard(threading.current_thread())
        return Reply(status=424)  # which no client tries again, or takes for "not found"

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


@contextmanager
def forwarding(servers: Mapping[int, Address]) -> Iterator[int]:
    """Yield a descriptor over which a child sends a listening socket for each of these ports.

    Such a socket lies in the child's network. What connects to it is joined to the port's server.
    """

    def serve() -> None:
        with ours, selectors.DefaultSelector() as selector, ExitStack() as listeners:
            selector.register(ours, selectors.EVENT_READ)
            while True:
                for ready, _ in selector.select():
                    if listener := ready.data:
                        ends = (listener.accept()[0], servers[listener.getsockname()[1]])
                        threading.Thread(target=_forward, args=ends, daemon=True).start()
                    elif received := socket.recv_fds(ours, 1, 1)[1]:
                        listener = listeners.enter_context(socket.socket(fileno=received[0]))
                        selector.register(listener, selectors.EVENT_READ, listener)
                    else:
                        return

    ours, theirs = socket.socketpair()
    threading.Thread(target=serve, daemon=True).start()
    with theirs:
        try:
            yield theirs.fileno()
        finally:
            theirs.shutdown(socket.SHUT_RDWR)


def _forward(client: socket.socket, address: Address) -> None:
    """Copy both ways between a client and a server. If the server is down, hang up."""

    def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(_CHUNK_BYTES):
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    with client, suppress(OSError), socket.create_connection(address, _CONNECT_SECONDS) as server:
        server.settimeout(None)
        threading.Thread(target=copy, args=(client, server), daemon=True).start()
        copy(server, client)
