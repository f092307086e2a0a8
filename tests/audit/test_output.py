"""The command and its three formats."""

import json
import re
import shlex
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest

from buildkit.audit import audit_paths
from buildkit.audit.findings import audit_rules
from buildkit.audit.report import format_sarif, format_text
from tests.support.elf import NEEDS_GLIBC_2_34, OPENMP, PLAIN, RPATH, Tree
from tests.support.wheels import jar, wheel

SCHEMA = json.loads(files("buildkit.audit").joinpath("data/report.schema.json").read_text())


@pytest.fixture
def false_tag(tree):
    needed = tree.library("p/libb.so", NEEDS_GLIBC_2_34)
    tree.library("p/a.so", PLAIN, needed, f"{RPATH}$ORIGIN:/build/lib")
    return wheel(tree, "manylinux_2_17_x86_64")


def test_text_gives_the_verdict_first(cli, false_tag):
    result = cli("audit", false_tag.name, "--tree", cwd=false_tag.parent)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.splitlines() == [
        f"FAIL {false_tag.name} against manylinux_2_17: 1 error, 1 warning, 2 binaries",
        "",
        "  error [glibc-too-new] p/libb.so",
        "    needs GLIBC_2.34 (dlopen); manylinux_2_17 has 2.17",
        "    fix: buildkit repair p-1.0-py3-none-manylinux_2_17_x86_64.whl --profile manylinux_2_17"
        "  # backports it; or rebuild with --profile manylinux_2_17",
        "",
        "  warning [absolute-rpath] p/a.so",
        "    RPATH keeps /build/lib from the build machine",
        f"    fix: buildkit repair {false_tag.name}",
        "",
        "  Lowest compatible tag: manylinux_2_34_x86_64",
        "  Runs on: Amazon Linux 2023, RHEL 9, Ubuntu 22.04, Debian 12, RHEL 10, Ubuntu 24.04, "
        "Debian 13",
        "  CPU level: unknown (not recorded)",
        "",
        "  p/a.so",
        "    libb.so => p/libb.so",
        "      libc.so.6 => (left to the target)",
        "    libc.so.6 => (left to the target)",
    ]


def test_the_tree_marks_what_is_not_found(tree):
    tree.library("p/a.so", OPENMP, "-fopenmp")
    lines = format_text(audit_paths([wheel(tree)]), tree=True).splitlines()
    assert {"    libgomp.so.1 => not found", "    libc.so.6 => (left to the target)"} <= set(lines)


def test_ignore_and_strict_decide_the_exit_code(cli, false_tag):
    assert cli("audit", false_tag, "--ignore", "GLIBC_TOO_NEW").returncode == 0
    strict = cli("audit", false_tag, "--ignore", "glibc-too-new", "--strict")
    assert (strict.returncode, strict.stdout[:4]) == (1, "FAIL")
    misspelt = cli("audit", false_tag, "--ignore", "glibc-to-new")
    assert misspelt.returncode == 2
    assert "Did you mean 'glibc-too-new'?" in misspelt.stderr


def test_unreadable_input_exits_2_with_the_cause(cli, false_tag):
    false_tag.write_bytes(false_tag.read_bytes()[:-30])
    result = cli("audit", false_tag, "--format", "json")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"{false_tag} is damaged" in result.stderr


def test_json_follows_the_schema_and_the_schema_has_every_field(cli, false_tag, tree, tmp_path):
    home = tmp_path / "home"
    result = cli("audit", false_tag, jar(tree), "--format", "JSON", env={"BUILDKIT_HOME": home})
    report = json.loads(result.stdout)
    jsonschema.validate(report, SCHEMA)
    first, second = report["artifacts"]
    assert (first["ok"], second["ok"], result.returncode) == (False, True, 1)
    assert [binary["glibc"] for binary in first["binaries"]] == ["2.2.5", "2.34"]
    assert first["binaries"][0]["rpath"] == ["$ORIGIN", "/build/lib"]
    assert first["binaries"][0]["cuda"] is None
    examples = {"artifact": first, "binary": first["binaries"][0], "finding": first["findings"][0]}
    for kind, example in examples.items():
        assert example.keys() == SCHEMA["$defs"][kind]["properties"].keys()
    assert not home.exists()


def test_sarif(cli, false_tag):
    result = cli("audit", false_tag.name, "--format", "sarif", cwd=false_tag.parent)
    log = json.loads(result.stdout)
    [run] = log["runs"]
    assert (log["version"], result.returncode) == ("2.1.0", 1)
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == list(audit_rules())
    error, warning = run["results"]
    assert (error["ruleId"], error["level"], warning["level"]) == (
        "glibc-too-new",
        "error",
        "warning",
    )
    assert error["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == false_tag.name
    assert "p/libb.so needs GLIBC_2.34" in error["message"]["text"]


def test_names_stay_text(tmp_path):
    tree = Tree(tmp_path / "my $(dir)" / "tree")
    name = "p/\x1b[2J\nPASS\u202e[a](b){0}.so"
    tree.library(name, OPENMP, "-fopenmp", f"{RPATH}/\x07\udcff")
    report = audit_paths([wheel(tree)])
    text = format_text(report, tree=True)
    assert all(line.isprintable() for line in text.split("\n"))
    assert "p/\\x1b[2J\\nPASS\\u202e" in text
    assert not re.search(r"(?m)^PASS", text)
    [error] = report.artifacts[0].errors
    assert json.loads(json.dumps(report.to_json()))["artifacts"][0]["findings"][0]["file"] == name
    assert shlex.split(error.fix, comments=True) == ["buildkit", "repair", str(wheel(tree))]
    message = format_sarif(report)["runs"][0]["results"][0]["message"]["text"]
    assert message.isprintable()
    assert "\\[a\\](b){{0}}" in message


def test_every_rule_is_named_in_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert [name for name in audit_rules() if f'"{name}"' not in tests] == []


def test_a_finding_has_fields_for_the_library_and_keeps_them_out_of_the_json(tree):
    tree.library("p/a.so", OPENMP, "-fopenmp")
    [error] = audit_paths([wheel(tree)]).artifacts[0].errors
    assert (error.rule, error.library, error.dependency) == ("missing-library", "libgomp.so.1", "")
    assert list(error.to_json()) == ["rule", "severity", "file", "message", "fix"]


def test_an_audit_without_a_profile_imports_nothing_slow(false_tag):
    slow = {"pydantic", "requests", "importlib.metadata", "buildkit.explain"}
    code = (
        "import sys, buildkit.audit, buildkit.audit.report;"
        f"buildkit.audit.audit_paths(sys.argv[1:]); print(*sys.modules.keys() & {slow})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, false_tag]).split() == []
