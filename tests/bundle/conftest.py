import os

import pytest

from tests.support import indexes
from tests.support.projects import write_tree


@pytest.fixture(scope="session")
def pure_wheel(tmp_path_factory):
    return indexes.wheel(tmp_path_factory.mktemp("wheel"), "demo")


@pytest.fixture(scope="session")
def gramine_stand_in(tmp_path_factory):
    """Puts scripts with Gramine's names on PATH. The enclave is whatever the test says."""

    def install(enclave):
        tools = {"gramine-manifest": 'cp "$1" "$2"', "gramine-direct": enclave}
        scripts = {name: f"#!/bin/sh\n{text}\n" for name, text in tools.items()}
        folder = write_tree(tmp_path_factory.mktemp("bin"), scripts)
        for script in folder.iterdir():
            script.chmod(0o755)
        return {"PATH": f"{folder}:{os.environ['PATH']}"}

    return install
