"""Web servers and proxies on loopback, which misbehave on request."""

import base64
import os
import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

SECRET = "s3cret-word"
LOGIN = f"team:{SECRET}"
_SETTINGS = ("PIP_", "CONDA", "SSL_CERT_", "GIT_SSL_", "XDG_CONFIG_", "NETRC", "BUILDKIT_CONDA")


def forget_settings(monkeypatch, home):
    """Leave nothing of this machine's own network settings."""
    for name in list(os.environ):
        if name.startswith(_SETTINGS) or name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)
    home.mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_RETRIES", "1")


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None


@dataclass
class Site:
    """Serves a folder. `interfere` sees each request first, and may return an Answer."""

    folder: object
    url: str = ""
    interfere: object = lambda request: None
    requests: list = field(default_factory=list)

    def with_login(self):
        return self.url.replace("://", f"://{LOGIN}@")

    def usual(self, path):
        file = self.folder / unquote(urlsplit(path).path).lstrip("/")
        if file.is_dir():
            links = "".join(f'<a href="{each.name}">{each.name}</a>' for each in file.iterdir())
            page = file / "index.html"
            body = page.read_bytes() if page.exists() else links.encode()
            return Answer(200, body, {"Content-Type": "text/html"})
        return Answer(200, file.read_bytes()) if file.exists() else Answer(404)


def _basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def needs_login(request):
    if request.headers["Authorization"] != _basic(LOGIN):
        return Answer(401, headers={"WWW-Authenticate": 'Basic realm="site"'})
    return None


def always(answer, ending=""):
    return lambda request: answer if request.path.endswith(ending) else None


def once(answer, ending=""):
    left = [answer]
    return lambda request: left.pop() if left and request.path.endswith(ending) else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        site.requests.append(self)
        answer = site.interfere(self) or site.usual(self.path)
        self.send_response(answer.status)
        for pair in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(*pair)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(answer.body[: answer.cut_at])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def _running(server):
    server.daemon_threads = True
    server.handle_error = lambda *arguments: None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def serving(folder, authority=None, *, wants_client_certificate=False):
    """With a trustme authority, over TLS."""
    folder.mkdir(parents=True, exist_ok=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.site = Site(folder)
    if authority:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        if wants_client_certificate:
            authority.configure_trust(tls)
            tls.verify_mode = ssl.CERT_REQUIRED
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    with _running(server) as address:
        server.site.url = f"{'https' if authority else 'http'}://{address}"
        yield server.site


class _Tunnel(socketserver.StreamRequestHandler):
    """Speaks CONNECT, which needs the login, and SOCKS 5. Either leads only to loopback."""

    def handle(self):
        port = self._socks() if self.rfile.peek(1)[:1] == b"\x05" else self._connect()
        if not port:
            return
        self.server.ports.append(port)
        with socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def _connect(self):
        lines = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
        if not any(line.endswith(_basic(LOGIN)) for line in lines):
            headers = b"Proxy-Authenticate: Basic\r\nConnection: close\r\nContent-Length: 0\r\n"
            self.wfile.write(b"HTTP/1.1 407 Login\r\n" + headers + b"\r\n")
            return None
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return int(lines[0].split()[1].rpartition(":")[2])

    def _socks(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\x05\x00")
        by_name = self.rfile.read(4)[3] == 3
        self.rfile.read(self.rfile.read(1)[0] if by_name else 4)
        port = int.from_bytes(self.rfile.read(2))
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        return port


@contextmanager
def proxy():
    """HOST:PORT, and the list of the ports that it has led to."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Tunnel)
    server.ports = []
    with _running(server) as address:
        yield address, server.ports


def files_with_secret(folder):
    words = (SECRET.encode(), _basic(LOGIN).split()[1].encode())
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [f for f in files if any(word in bytes(f) + f.read_bytes() for word in words)]
