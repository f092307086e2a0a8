"""Job slots and interrupts of builds that run side by side, with no compiler."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from buildkit import Context
from buildkit.builder.matrix import job_slots, overlapped
from buildkit.builder.runner import backend_of
from buildkit.core import process
from tests.support.projects import write_tree


def test_a_killed_compiler_frees_its_job_and_a_pipe_needs_none(tmp_path):
    with job_slots(Context(tmp_path), 1) as slot:
        busy = [slot, "sh", "-c", "echo; exec sleep 600"]
        with subprocess.Popen(busy, stdout=subprocess.PIPE) as holder:
            try:
                holder.stdout.readline()
                for argument in ("-", "-E", "--version"):
                    subprocess.run([slot, "true", argument], check=True, timeout=60)
                with pytest.raises(subprocess.TimeoutExpired):
                    subprocess.run([slot, "true", "-c"], timeout=0.5)
            finally:
                holder.kill()
        assert subprocess.run([slot, "false", "-c"], timeout=60).returncode == 1


def test_stopping_some_builds_leaves_the_programs_of_other_threads_alone(tmp_path):
    def work(context):
        try:
            yield "first"
            process.run(["sleep", "600"])
        finally:
            others.append(bystander.submit(process.run, ["true"]).exception())

    others = []
    with ThreadPoolExecutor(1) as bystander:
        results = overlapped(Context(tmp_path), [work], 2)
        next(results)
        results.close()
    assert others == [None]


def test_an_interrupt_ends_a_wait_for_a_lock_and_keeps_later_results(tmp_path):
    finished, results = threading.Event(), []

    def waiting(context):
        finished.wait()
        with context.lock("taken"):
            yield "first"

    def quick(context):
        yield "second"
        finished.set()

    def interrupt(event):
        raise KeyboardInterrupt

    with Context(tmp_path).lock("taken"), pytest.raises(KeyboardInterrupt):
        results += overlapped(Context(tmp_path, interrupt), [waiting, quick], 2)
    assert results == ["second"]


def test_each_backends_warnings_reach_its_own_log(tmp_path):
    both_running = threading.Barrier(2, timeout=60)

    def ask(name):
        hook = (
            f"def get_requires_for_build_wheel(_): __import__('warnings').warn('{name}'); return []"
        )
        system = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]'
        project = write_tree(tmp_path / name, {"pyproject.toml": system, "own.py": hook})

        def with_env(env):
            def run(step, command, folder):
                subprocess.run(command, cwd=folder, env=env, check=True)
                both_running.wait()

            return SimpleNamespace(run=run)

        runner = SimpleNamespace(secrets=(), log=project / "log", with_env=with_env)
        runner.showing = lambda *paths: runner
        with backend_of(project, sys.executable, runner, "Asking") as backend:
            backend.get_requires_for_build("wheel")
        return runner.log.read_text()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, "ab")) == ["Warning: a\n", "Warning: b\n"]
