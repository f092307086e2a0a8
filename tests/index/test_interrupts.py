"""Ctrl-C and SIGTERM end a command whose server is silent, and leave no partial download."""

import hashlib
import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.support.indexes import sdist, wheel
from tests.support.processes import PATIENCE

TIMEOUT = 120
"""pip's. A command that waits for the server takes far longer than the test allows."""


@pytest.mark.parametrize(
    ("command", "silent_on", "number"),
    [
        ("wheelhouse leaf", "/leaf/", signal.SIGINT),
        ("wheelhouse leaf", ".whl", signal.SIGTERM),  # which the resolver asks for
        ("wheelhouse announced", ".whl", signal.SIGINT),  # which is fetched after resolving
        ("wheel leaf", ".tar.gz", signal.SIGTERM),
        ("bundle -r requirements.txt --profile gramine", ".whl", signal.SIGINT),
    ],
)
def test_a_silent_server_is_not_waited_for(index, tmp_path, command, silent_on, number):
    for file in (wheel(index.folder, "leaf"), wheel(index.folder, "announced")):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        page = f'<a href="{file.name}#sha256={digest}" data-core-metadata="true">wheel</a>'
        (file.parent / "index.html").write_text(f'{page}<a href="leaf-1.0.tar.gz">sdist</a>')
    metadata = "Metadata-Version: 2.1\nName: announced\nVersion: 1.0\n"
    file.with_name(f"{file.name}.metadata").write_text(metadata)
    sdist(index.folder, "leaf")
    (tmp_path / "requirements.txt").write_text("leaf")
    asked, over = threading.Event(), threading.Event()

    def stall(request):
        if request.path.endswith(silent_on):
            asked.set()
            over.wait(PATIENCE)

    index.interfere = stall
    with subprocess.Popen(
        [sys.executable, "-m", "buildkit", *command.split()],
        env=os.environ | {"BUILDKIT_HOME": str(tmp_path / "cache"), "PIP_TIMEOUT": str(TIMEOUT)},
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            while not asked.wait(0.1):
                assert child.poll() is None
            child.send_signal(number)
            assert child.wait(TIMEOUT / 6) == 130
        finally:
            child.kill()
            over.set()
    assert [*tmp_path.rglob("*.part"), *tmp_path.glob("cache/tmp/*")] == []
