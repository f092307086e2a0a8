"""Real Redis, Conan and distcc servers on loopback, and ones that are dead or never answer."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildkit import Context
from buildkit.network import conda
from tests.support.processes import wait_until

PASSWORD = "s3cret-word"
# Its own launcher listens on every interface.
_CONAN_SERVER = """
import sys
from conans.server.launcher import ServerLauncher
ServerLauncher(server_dir=sys.argv[1]).server.run(host="127.0.0.1")
"""
_CONAN_SETTINGS = """
[server]
jwt_secret: only-for-these-tests-and-long-enough
jwt_expire_minutes: 120
ssl_enabled: False
port: {port}
public_port:
host_name: 127.0.0.1
authorize_timeout: 1800
disk_storage_path: ./data
disk_authorize_timeout: 1800
updown_secret: only-for-these-tests-and-long-enough
[write_permissions]
*/*@*/*: builder
[read_permissions]
*/*@*/*: *
[users]
builder: {password}
"""


@dataclass
class Server:
    address: str
    process: subprocess.Popen
    log: Path

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def unusable(*, listening):
    """HOST:PORT that accepts connections and never answers, or that refuses them."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if listening:
            reserved.listen(64)
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@contextmanager
def redis(folder):
    program, port = conda.program(Context(), "redis-server"), free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD]
    address = f"redis://{PASSWORD}@127.0.0.1:{port}"
    with _serving([*command, "--appendonly", "yes"], folder, port, address) as server:
        yield server


@contextmanager
def conan(folder):
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port()
    (folder / "server.conf").write_text(_CONAN_SETTINGS.format(port=port, password=PASSWORD))
    address = f"http://builder:{PASSWORD}@127.0.0.1:{port}"
    with _serving([sys.executable, "-c", _CONAN_SERVER, folder], folder, port, address) as server:
        yield server


@contextmanager
def serve_folder(folder):
    port = free_port()
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)]
    with _serving(command, folder, port, f"http://127.0.0.1:{port}") as server:
        yield server.address


@contextmanager
def distccd(folder, command, port):
    # As root it would become a user who cannot read the toolchain.
    unprivileged = ["unshare", "--user", "--map-user=1000"] if os.geteuid() == 0 else []
    with _serving([*unprivileged, *command], folder, port, f"127.0.0.1:{port}") as server:
        yield server


@contextmanager
def _serving(command, folder, port, address):
    def answers():
        assert server.process.poll() is None, log.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "server.log"
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=folder, start_new_session=True, **streams)
    server = Server(address, process, log)
    try:
        wait_until(answers)
        yield server
    finally:
        server.stop()
