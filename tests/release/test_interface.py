"""Programs that follow the manual of release 0.2 (d538f47) keep working."""

import pytest

import buildkit
from tests.support.interface import attributes_of, describe_api, describe_commands
from tests.support.projects import write_tree
from tests.support.releases import stored_json

RELEASED = stored_json("0.2/interface.json")


@pytest.mark.parametrize(("name", "old"), RELEASED["api"].items())
def test_a_public_name_keeps_its_attributes_and_arguments(name, old):
    new = describe_api()[name]
    positional = old.get("positional", [])
    assert new.get("positional", [])[: len(positional)] == positional
    for part in old:
        assert set(old[part]) <= set(new[part])


@pytest.mark.parametrize(("command", "old"), RELEASED["commands"].items())
def test_a_command_keeps_its_options(command, old):
    new = describe_commands()[command]
    serves = {"required": {"value"}, "value": {"repeatable"}}
    for option, kind in old.items():
        assert new[option] in {kind, *serves.get(kind, ())}, option
    assert {option for option in new if new[option] == "required"} <= old.keys()


def test_errors_keep_their_exit_codes():
    names = ("CheckFailedError", "InputError", "UnavailableError", "BuildFailedError")
    errors = [getattr(buildkit, name)("cause", "cure") for name in names]
    assert [error.exit_code for error in errors] == [1, 2, 3, 4]
    assert all(isinstance(error, buildkit.BuildkitError) for error in errors)
    assert {(error.cause, error.cure) for error in errors} == {("cause", "cure")}


@pytest.mark.toolchain
def test_hooks_keep_what_they_are_given(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(buildkit, "_given", given, raising=False)
    hook = "import buildkit\ndef defines(build):\n    buildkit._given.append(build)\n    1 / 0"
    files = {
        "recipe.toml": 'name = "tiny"\nhooks = "hooks.py"\n[library]\n[cuda]',
        "hooks.py": hook,
        "CMakeLists.txt": "",
    }
    options = {"tree": write_tree(tmp_path, files), "output": tmp_path / "dist", "test": False}
    with pytest.raises(buildkit.InputError, match="ZeroDivisionError"):
        buildkit.build_library(tmp_path, "cuda12", compute="8.6", **options)
    tools = given[0].toolchain
    things = (tools, tools.compilers, tools.sysroot, tools.cuda, given[0].plan.cuda)
    for thing, (name, old) in zip(things, RELEASED["for_hooks"].items(), strict=True):
        assert set(old) <= set(attributes_of(type(thing))), name
