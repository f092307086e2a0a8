import json

import pytest

from tests.upstream.results import record


@pytest.fixture(scope="session")
def build(cli, tmp_path_factory):
    """Build a release through the real command, and enter the outcome in the manual's table."""
    built = {}

    def run(release, profile, python="3.11", compute=None):
        row = f"{profile} --compute {compute}" if compute else profile
        if (release, row) not in built:
            options = ("--profile", *row.split(), "--python", python, "--format", "json")
            output = tmp_path_factory.mktemp("dist")
            result = cli("wheel", release, *options, "-o", output, timeout=None)
            if result.returncode:
                record(release, row, f"**Fails** (exit code {result.returncode})")
            assert result.returncode == 0, result.stderr
            (built[release, row],) = json.loads(result.stdout)["wheels"]
            test = built[release, row]["test"]
            assert test["passed"]
            where = " under qemu" if "qemu" in test["summary"] else ""
            where += " in the simulation" if test["isolation"] == "simulation" else ""
            where += " on the CPU" if compute else ""
            record(release, row, f"Trains{where}: {test['libc']}, Python {test['python']}")
        return built[release, row]

    return run
