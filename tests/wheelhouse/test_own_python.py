"""A sandbox and a bundle have what buildkit's own patch release of Python needs."""

from uuid import uuid4

import pytest

from buildkit import Context, InputError, bundle_wheels, make_wheelhouse, run_in_sandbox
from buildkit.toolchain.python import get_python
from tests.support.applications import project, releases, write
from tests.support.indexes import wheel

pytestmark = pytest.mark.toolchain

PROFILE, OTHER = "manylinux_2_17", "3.11.0"


@pytest.fixture
def client(tmp_path, monkeypatch):
    """The name of a package that needs `here` on buildkit's Python, and `there` on any other."""
    own = get_python(Context(), "3.11").release
    name = f"client{uuid4().hex}"
    markers = (f"here; python_full_version == '{own}'", f"there; python_full_version != '{own}'")
    index = tmp_path / "index"
    wheel(index, name, "1.0", *markers, text="import here")
    wheel(index, "here"), wheel(index, "there")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", " ".join(map(str, index.iterdir())))
    return name


def imports(name, requirement):
    command = ["python", "-c", f"import {name}"]
    return run_in_sandbox(command, PROFILE, requirements=[requirement], python="3.11") == 0


def test_a_sandbox_has_it(client):
    assert imports(client, client)


def test_a_set_for_another_patch_release_is_tested_with_it_and_does_not_ship_it(client):
    house = make_wheelhouse([client], PROFILE, python=OTHER, output="wheels")
    assert releases(house) == [f"{client} 1.0", "there 1.0"]
    assert imports(client, "./wheels")


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_bundle_has_just_that(client, dry_run):
    write({"pyproject.toml": project(client)})
    options = {"profile": PROFILE, "python": OTHER, "test": False, "dry_run": dry_run}
    bundle = bundle_wheels([], requirement_files=["."], **options)
    assert bundle.packages == (f"{client}==1.0", "here==1.0")
    write({"pyproject.toml": project(client).replace(">=3.11", f"=={OTHER}")})
    with pytest.raises(InputError, match="own patch release"):
        bundle_wheels([], requirement_files=["."], **options)
