"""Scripts that never end by themselves."""

import json
import socket
import sys

import pytest

from tests.support.confinement import confined_cli
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

FILES = {
    "serve.py": """
        print("starting")
        import http.server, mmap, sys

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                kept.append(mmap.mmap(-1, 300 << 20))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"42")

        kept = []
        server = http.server.HTTPServer(("localhost", int(sys.argv[1])), Handler)
        print("serving")
        server.serve_forever()
    """,
    "ask.py": """
        import mmap, os, sys, time, urllib.error, urllib.request

        import demo  # from the bundle's wheel

        of_the_client = mmap.mmap(-1, 2000 << 20)
        while True:
            try:
                answer = urllib.request.urlopen(f"http://localhost:{sys.argv[1]}").read().decode()
                break
            except urllib.error.URLError:
                time.sleep(0.1)
        time.sleep(1)
        print("the answer is", answer)
        sys.exit(answer != (sys.argv[2:] or [os.environ["ANSWER"]])[0])
    """,
}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@pytest.fixture
def bundle(cli, tmp_path, pure_wheel, port):
    write_tree(tmp_path, FILES)

    def run(*options, cli=cli, script="serve.py", **more):
        service = ("--script", script, "--arg", port)
        return cli("bundle", pure_wheel, *service, *options, cwd=tmp_path, **more)

    return run


def assert_measured_without_the_client(result):
    assert result.returncode == 0, result.stderr
    made = json.loads(result.stdout)
    assert "the answer is 42" in made["test"]["output"]
    assert 300 < made["peak"]["mapped_mb"] < 400


def test_the_peak_is_that_of_the_service_under_its_test(bundle, port):
    result = bundle("--test-command", f"python {{project}}/ask.py {port} 42", "--format", "json")
    assert_measured_without_the_client(result)


def test_so_it_is_in_the_weaker_check(bundle, port):
    options = ("--test-command", f"python ask.py {port} 42", "--format", "json")
    assert_measured_without_the_client(bundle(*options, cli=confined_cli))


def test_run_holds_the_real_service_to_the_test_command_too(bundle, port, gramine_stand_in):
    wrong = gramine_stand_in(f"sed s/42/41/ root/app/main.py | exec {sys.executable} - {port}")
    options = ("--profile", "gramine", "--include", "ask.py", "--env", "ANSWER=42", "--run")
    result = bundle(*options, "--test-command", f"python /app/ask.py {port}", env=wrong)
    assert result.returncode == 1
    assert "test: CPU not proved. The test ran without error" in result.stdout
    assert "The test command failed" in result.stderr
    assert "Failed under gramine-direct" in result.stderr
    assert "the answer is 41" in result.stderr
    assert "KeyError" not in result.stderr


def test_a_service_cannot_pass_by_files_that_only_its_test_has(bundle, tmp_path, port):
    write_tree(tmp_path, {"serve.py": f"open({str(tmp_path / 'ask.py')!r})"})
    result = bundle("--test-command", f"python ask.py {port} 42")
    assert result.returncode == 1
    assert "The script failed" in result.stderr
    assert "FileNotFoundError" in result.stderr
    assert not (tmp_path / "dist/bundle").exists()


def test_one_with_no_test_command_is_told_so(bundle, port):
    result = bundle()
    assert result.returncode == 1
    assert f"serving\n    It only waits for requests on port {port}, so it was" in result.stderr
    assert "--test-command" in result.stderr


def test_the_time_limit_shows_the_output(bundle):
    result = bundle("--timeout", "10", "--test-command", "python ask.py 1 42")
    assert result.returncode == 1
    assert "did not end within 10 seconds" in result.stderr
    assert "starting" in result.stderr


def test_a_script_that_fails_after_a_quick_test_command_still_fails(bundle, tmp_path):
    write_tree(tmp_path, {"serve.py": "import time; time.sleep(2); raise SystemExit('broken')"})
    opens = """python -c 'import sys; open(sys.argv[1][7:])' --data={project}/ask.py"""
    result = bundle("--test-command", opens)
    assert result.returncode == 1
    assert "The script failed" in result.stderr
    assert "broken" in result.stderr


def test_a_script_that_ends_without_serving_is_not_waited_for(bundle, tmp_path):
    write_tree(tmp_path, {"serve.py": "app = None"})
    result = bundle("--test-command", "python ask.py 1 42")
    assert result.returncode == 1
    assert "The script has ended, and the test command still waits" in result.stderr


def test_a_script_that_opens_no_socket_gets_no_bundle(bundle, tmp_path):
    """asyncio's own pair of sockets serves nobody."""
    write_tree(tmp_path, {"serve.py": "import asyncio; asyncio.run(asyncio.sleep(600))"})
    result = bundle("--test-command", "python -c pass")
    assert result.returncode == 1
    assert "the script has no socket open" in result.stderr
    assert not (tmp_path / "dist/bundle").exists()


def test_a_child_may_hold_the_socket_and_the_service_runs_on_the_targets_cpu(
    bundle, tmp_path, port, monkeypatch
):
    monkeypatch.delenv("BUILDKIT_QEMU")
    start = "import subprocess, sys; subprocess.run([sys.executable, '/app/serve.py', sys.argv[1]])"
    write_tree(tmp_path, {"start.py": start})
    options = ("--profile", "gramine", "--include", "serve.py")
    result = bundle(*options, "--test-command", f"python ask.py {port} 42", script="start.py")
    assert result.returncode == 0, result.stderr
    assert "test: Passed" in result.stdout
