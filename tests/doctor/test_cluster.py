"""A real scheduler and seven workers from two environments, neither of which has buildkit."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from buildkit.core.errors import InputError, UnavailableError
from buildkit.doctor import examine_cluster, nodes, probe_cluster
from buildkit.doctor.report import format_examination
from buildkit.probe.machine import probe_machine
from tests.support.clusters import dask_cluster
from tests.support.environments import Environment, xgboost_library
from tests.support.processes import PATIENCE, wait_until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    good, bad = Environment(folder / "good"), Environment(folder / "bad")
    for each in (good, bad):
        each.install_xgboost()
        each.borrow_test_packages()
    xgboost_library(bad.own_library, "1.3.3", ["XGBoosterCreate"])
    with dask_cluster(folder, good.python) as cluster:
        cluster.good, cluster.bad = good, bad
        cluster.good_workers, _ = cluster.add_workers(good.python, 6)
        cluster.bad_workers, _ = cluster.add_workers(bad.python)
        yield cluster


def test_the_one_bad_worker_is_named_and_the_others_are_one_group(cli, site, tmp_path):
    importing = subprocess.run([site.good.python, "-c", "import buildkit"], cwd=tmp_path)
    assert importing.returncode == 1
    options = ("--python", site.good.python, "--format", "json")
    result = cli("doctor", "--dask", site.scheduler_file, *options)
    assert result.returncode == 1, result.stderr
    report = json.loads(result.stdout)
    assert [each["nodes"] for each in report["environments"]] == [
        ["client", "scheduler", *site.good_workers],
        site.bad_workers,
    ]
    assert [each["nodes"] for each in report["findings"]] == [site.bad_workers] * 3
    stale, _, mismatch = report["findings"]
    assert (stale["severity"], stale["file"]) == ("error", str(site.bad.own_library))
    assert "XGDMatrixSetDenseInfo" in stale["message"]
    assert "(1.3.3) here, but sha256" in mismatch["message"]


def test_a_callers_client_stays_open_and_its_own_version_is_compared(site, env):
    env.install_xgboost("3.0.2")
    result = examine_cluster(site.client, python=env.python)
    (found,) = (each for each in result.findings if each.message.startswith("xgboost differs"))
    assert (found.severity, found.nodes) == ("error", ("client",))
    assert "3.0.2 here, but 3.2.0 on 8 other nodes" in found.message
    assert "error [cluster-mismatch]\n  on: client\n" in format_examination(result)
    assert site.client.submit(abs, -1).result() == 1


def test_a_package_that_no_worker_has(site, env):
    env.install_xgboost()
    (env.site / "mine.py").write_text("")
    env.record_for_pip("mine", "1.0", [env.site / "mine.py"])
    result = examine_cluster(site.client, python=env.python, packages=["mine"])
    (found,) = (each for each in result.findings if each.message.startswith("mine "))
    assert found.severity == "error"
    assert set(found.nodes) == {"scheduler", *site.good_workers, *site.bad_workers}


def test_one_profile_for_the_whole_cluster(site):
    probed = probe_cluster(site.address.upper())
    assert (len(probed.nodes), probed.failed) == (8, {})
    here = probe_machine(sys.executable)
    assert probed.profile.description == "Suits 8 machines"
    assert (probed.profile.libc, probed.profile.runtime) == (here.libc, here.runtime)


def run_out_of_time(monkeypatch, worker):
    """Shorten the limit for one worker, so that the others need not race it."""
    ask = nodes.Nodes._ask

    def impatiently(self, name, argv):
        assert self._timeout == PATIENCE
        return ask(
            nodes.Nodes(self._client, self._loop, 0.1) if name == worker else self, name, argv
        )

    monkeypatch.setattr(nodes.Nodes, "_ask", impatiently)


def test_workers_that_hang_die_or_run_a_replaced_library(site, tmp_path, monkeypatch):
    fatal = Environment(tmp_path / "fatal")
    fatal.borrow_test_packages()
    with dask_cluster(tmp_path, site.good.python) as cluster:
        (sound,), _ = cluster.add_workers(site.good.python)
        (hung,), process = cluster.add_workers(site.good.python)
        (dying,), _ = cluster.add_workers(fatal.python)
        # From now on, the Python that this worker starts kills the worker.
        (fatal.site / "fatal.pth").write_text("import os; os.kill(os.getppid(), 9)\n")
        gone = xgboost_library(tmp_path / "libxgboost.so", "1.3.3")
        cluster.client.run(eval, f"bool(__import__('ctypes').CDLL('{gone}'))", workers=[sound])
        gone.unlink()
        process.send_signal(signal.SIGSTOP)
        run_out_of_time(monkeypatch, hung)

        result = examine_cluster(cluster.client, python=site.good.python, timeout=PATIENCE)
        found = {each.nodes: each for each in result.findings}
        assert found.keys() == {(hung,), (dying,), (sound,)}
        assert found[hung,].message == "not examined: it gave no answer within 0.1 seconds"
        assert found[dying,].rule == "node-failed"
        assert (found[sound,].file, found[sound,].fix) == (str(gone), "restart that process")

        wait_until(lambda: dying not in cluster.client.nthreads())
        probed = probe_cluster(cluster.client, timeout=PATIENCE)
        assert (probed.nodes, list(probed.failed)) == (("scheduler", sound), [hung])

        cluster.scheduler.send_signal(signal.SIGSTOP)
        os.waitpid(cluster.scheduler.pid, os.WUNTRACED)
        with pytest.raises(UnavailableError, match="did not list its workers within 1 seconds"):
            probe_cluster(cluster.client, timeout=1)
        cluster.scheduler.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("listening", [False, True], ids=["refuses", "never answers"])
def test_an_unreachable_scheduler(cli, listening):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listening:
            ours.listen()
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        result = cli("probe", "--dask", address, "--timeout", "1", timeout=PATIENCE)
    assert (result.returncode, result.stdout) == (3, "")
    assert result.stderr.startswith(f"error: No Dask scheduler answered at {address} within 1 s")
    assert len(result.stderr.splitlines()) == 2


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("absent.json", "neither an address nor a scheduler file"),
        ("empty.json", "names no scheduler's address"),
        ("carrier-pigeon://127.0.0.1:1", "Cannot use"),
    ],
)
def test_what_names_no_scheduler_is_bad_input(tmp_path, monkeypatch, name, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.json").write_text("[]")
    with pytest.raises(InputError, match=complaint):
        probe_cluster(name, timeout=1)


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UnavailableError, match=r"buildkit-ml\[dask\]"):
        probe_cluster("127.0.0.1:1")
