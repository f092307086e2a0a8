"""The same bytes from the same inputs, and the record of what those were."""

import json
import os
import zipfile
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from tests.support.builds import OLD_GLIBC, build
from tests.support.projects import C_PROJECT, write_cxx_project, write_recipe, write_tree

pytestmark = pytest.mark.toolchain

TELLTALE = 'extern "C" [[gnu::visibility("default")]] const char* {}() {{ return {}; }}\n'
EPOCH = {"SOURCE_DATE_EPOCH": "1700000000"}


def members(wheel):
    with zipfile.ZipFile(wheel["path"]) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def sbom_of(wheel):
    (text,) = (text for name, text in members(wheel).items() if ".dist-info/sboms/" in name)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text.decode()) is None
    return json.loads(text)


def telltale_project(folder):
    """It and its dependency each record their file's name and the time."""
    write_cxx_project(folder)
    for name, file in (("ours", "tiny.cpp"), ("theirs", "conan/tinydep/tinydep.cpp")):
        with (folder / file).open("a") as source:
            source.write(TELLTALE.format(name, '__FILE__ " " __DATE__ " " __TIME__'))
    return folder


def test_two_homes_give_one_wheel_with_a_true_record(cli, tmp_path, other_home):
    first = build(cli, telltale_project(tmp_path / "a"), *OLD_GLIBC, env=EPOCH, cwd=tmp_path)
    elsewhere = EPOCH | other_home | {"TZ": "Asia/Kathmandu", "USER": "other", "LOGNAME": "other"}
    usual = os.umask(0o077)
    try:
        project = telltale_project(tmp_path / "further/down")
        second = build(cli, project, *OLD_GLIBC, "-j1", "--no-test", env=elsewhere, cwd=project)
    finally:
        os.umask(usual)
    assert second["timing"]["cache"]["hits"] <= 1  # CMake's own probes repeat
    assert first["sha256"] == second["sha256"]
    content = b"".join(members(second).values())
    assert b"tiny.cpp Nov 14 2023 22:13:20" in content
    assert os.fsencode(tmp_path.parent) not in content
    assert {each.date_time[:3] for each in zipfile.ZipFile(first["path"]).filelist} == {
        (2023, 11, 14)
    }

    included = {
        each["name"]: each["properties"][0]["value"] for each in sbom_of(first)["components"]
    }
    assert included == {
        "libgcc": "static",
        "libgomp": "bundled",
        "libstdc++": "static",
        "tinydep": "static",
    }
    licences = b"".join(text for name, text in members(first).items() if "/libgomp/" in name)
    assert b"GNU GENERAL PUBLIC LICENSE" in licences
    assert b"RUNTIME LIBRARY EXCEPTION" in licences
    assert "tinydep, whose licence text was not found" in first["stderr"]

    report = json.loads(Path(first["report"]).read_text())
    assert Path(first["report"]).parent == Path(first["path"]).parent
    assert (report["schema"], report["sha256"]) == (1, first["sha256"])
    assert report["profile"]["libc"]["version"] == "2.17"
    assert report["audit"]["ok"]
    assert report["test"]["passed"]
    assert {"gxx_impl_linux-64", "tinydep", "scikit-build-core"} <= {
        each["name"] for each in report["inputs"]
    }


def test_patches_and_vendored_code_are_in_the_sbom(cli, tmp_path):
    recipe = {
        "recipe.toml": 'patches = [{ file = "a b.patch" }]\nvendored.zed = "third/zed"',
        "a b.patch": "--- a/note\n+++ b/note\n@@ -1 +1 @@\n-old\n+new\n",
    }
    project = C_PROJECT | {"note": "old\n", "third/zed/License.txt": "Zed's terms"}
    env = write_recipe(tmp_path, project, recipe)
    wheel = build(cli, "recipe", *OLD_GLIBC, "--no-test", env=env, cwd=tmp_path)
    sbom = sbom_of(wheel)
    pedigree = sbom["metadata"]["component"]["pedigree"]
    assert pedigree["ancestors"][0]["hashes"][0]["content"] == wheel["plan"]["sha256"]
    assert pedigree["patches"][0]["diff"]["url"].startswith("a%20b.patch#sha256=")
    assert [each["name"] for each in sbom["components"]] == ["zed"]
    assert b"Zed's terms" in members(wheel).values()


def test_verifying_names_the_members_and_sections_that_differ(cli, tmp_path):
    unstable = """
        string(RANDOM LENGTH 20 CHANCE)
        target_compile_definitions(tiny PRIVATE CHANCE="${CHANCE}")
        file(WRITE ${CMAKE_BINARY_DIR}/where.txt ${CMAKE_BINARY_DIR})
        install(FILES ${CMAKE_BINARY_DIR}/where.txt DESTINATION tiny)
    """
    changes = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + unstable,
        "tiny.c": "const char* answer(void) { return CHANCE; }",
    }
    write_tree(tmp_path, C_PROJECT | changes)
    result = cli("wheel", ".", *OLD_GLIBC, "--verify-reproducible", cwd=tmp_path)
    assert result.returncode == 1
    assert "tiny/libtiny.so: sections .rodata\n" in result.stderr
    assert "tiny/where.txt: its contents\n" in result.stderr
    assert "a path of this machine into tiny/where.txt" in result.stderr
    assert list((tmp_path / "dist").iterdir()) == []


def test_verifying_compiles_everything_twice_with_clang_and_a_shared_dependency(cli, tmp_path):
    project = telltale_project(tmp_path / "project")
    for name, old, new in (
        ("conanfile.py", "static-library", "shared-library"),
        ("CMakeLists.txt", "STATIC", "SHARED"),
    ):
        path = project / "conan/tinydep" / name
        path.write_text(path.read_text().replace(old, new))
    write_tree(tmp_path, {"p.toml": 'extends = "manylinux_2_17"\ncompiler.family = "clang"'})
    options = ("--profile", "p.toml", "--verify-reproducible")
    wheel = build(cli, project, *options, cwd=tmp_path)
    assert wheel["timing"]["cache"]["hits"] == 0
    assert Path(wheel["log"]).read_text().count("Calling build()") == 2
    included = {
        each["name"]: each["properties"][0]["value"] for each in sbom_of(wheel)["components"]
    }
    assert (included["tinydep"], included["libomp"]) == ("bundled", "bundled")


@pytest.mark.parametrize("epoch", ["yesterday", "-1", "1700000000000"])
def test_an_impossible_source_date_epoch(cli, epoch):
    result = cli("wheel", "xgboost", "--dry-run", env={"SOURCE_DATE_EPOCH": epoch})
    assert result.returncode == 2
    assert f"SOURCE_DATE_EPOCH is '{epoch}'" in result.stderr
