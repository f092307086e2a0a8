"""Bundles for ordinary systems."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from buildkit import Context, InputError, bundle_wheels
from tests.support import indexes
from tests.support.confinement import confined_cli
from tests.support.projects import C_PROJECT, write_tree

TARGET = ("--profile", "manylinux_2_17")
APP = """
import datetime, json, os, sqlite3, ssl, subprocess, sys, zoneinfo
import demo, parts.greeting
summer = datetime.datetime(2020, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
assert ssl.create_default_context().get_ca_certs()
print(json.dumps({
    "arguments": sys.argv[1:],
    "prefix": os.path.realpath(sys.prefix),
    "offset": summer.strftime("%z"),
    "sum": sqlite3.connect(":memory:").execute("select 1 + 1").fetchone()[0],
    "script": subprocess.check_output(["demo"], text=True),
    "motto": os.environ["MOTTO"],
    "certificates": os.environ["SSL_CERT_FILE"],
}))
"""
SETTINGS = """
[tool.buildkit.bundle]
profile = "manylinux_2_17"
script = "app.py"
include = ["parts"]
exclude = ["parts/**/*.log", "pydoc_data/"]
arg = ["it's $first"]
env = { MOTTO = "a `b` $c" }
timeout = 300
"""
FILES = {
    "app.py": APP,
    "pyproject.toml": SETTINGS,
    "parts/greeting.py": "print(__name__) if __name__ == '__main__' else 0",
    "parts/old.log": "",
}
SERVICE = "import http.server as h; h.test(h.SimpleHTTPRequestHandler, port=8000, bind='127.0.0.1')"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return indexes.wheel(tmp_path_factory.mktemp("wheel"), "demo", script=True)


@pytest.fixture(scope="module")
def project(cli, wheel, tmp_path_factory):
    folder = write_tree(tmp_path_factory.mktemp("project"), FILES)
    result = cli("bundle", wheel, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "glibc 2.17" in result.stdout
    return folder


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.toolchain
def test_it_runs_moved_through_a_link_and_beside_another_python(project, tmp_path):
    moved = shutil.copytree(project / "dist/bundle", tmp_path / "it's moved", symlinks=True)
    (tmp_path / "start").symlink_to("it's moved/run")
    (tmp_path / "demo").symlink_to(moved / "root/python/bin/demo")
    write_tree(tmp_path, {"other/demo.py": "raise SystemExit('the wrong one')"})
    env = {"PATH": "/usr/bin:/bin", "PYTHONHOME": "/none", "PYTHONPATH": str(tmp_path / "other")}
    before = set(moved.rglob("*"))
    assert json.loads(output_of("./start", "a b", cwd=tmp_path, env=env)) == {
        "arguments": ["it's $first", "a b"],
        "prefix": str(moved / "root/python"),
        "offset": "+0200",
        "sum": 2,
        "script": "1.0\n",
        "motto": "a `b` $c",
        "certificates": "/etc/ssl/certs/ca-certificates.crt",
    }
    assert output_of(tmp_path / "demo", env=env) == "1.0\n"
    assert set(moved.rglob("*")) == before  # no bytecode was missing


@pytest.mark.toolchain
def test_it_lists_what_it_holds_and_leaves_out_the_rest(project):
    folder = project / "dist/bundle"
    components = json.loads((folder / "sbom.cdx.json").read_text())["components"]
    assert {"demo", "python", "openssl", "glibc"} <= {each["name"] for each in components}
    assert "PYTHON SOFTWARE FOUNDATION" in (folder / "licenses/python/LICENSE").read_text()
    assert "Version 2.1" in (folder / "licenses/glibc/COPYING.LIB").read_text()
    assert not {"old.log", "pydoc_data", "idlelib"} & {each.name for each in folder.rglob("*")}


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("entry", "printed"),
    [("--module=parts.greeting", "__main__\n"), ("--console-script=demo", "1.0\n")],
)
def test_other_entry_points_replace_the_projects(cli, wheel, project, tmp_path, entry, printed):
    like = ("--like", "dist/bundle/bundle.json")
    result = cli("bundle", wheel, entry, *like, "--no-test", "-o", tmp_path, cwd=project)
    assert result.returncode == 0, result.stderr
    assert output_of(tmp_path / "bundle/run") == printed


@pytest.mark.toolchain
def test_nothing_is_written_by_a_failure_or_a_plan(cli, wheel, project, tmp_path):
    script = write_tree(tmp_path, {"fixed.py": "open('/app/fixed.py')"}) / "fixed.py"
    output = ("-o", tmp_path / "out")
    plan = cli("bundle", wheel, "--dry-run", *output, cwd=project).stdout
    assert plan.splitlines()[1:] == ["  demo==1.0", "  /app/parts/greeting.py"]
    assert not (tmp_path / "out").exists()
    result = cli("bundle", wheel, "--script", script, *output, cwd=project)
    assert (result.returncode, "FileNotFoundError" in result.stderr) == (1, True)
    write_tree(tmp_path, {"out/app.tar.gz": "mine"})
    result = cli("bundle", wheel, "--as=tar", *output, cwd=project)
    assert "buildkit did not write it" in result.stderr
    assert [each.name for each in tmp_path.glob("out/*")] == ["app.tar.gz"]


@pytest.mark.toolchain
def test_a_second_bundle_has_the_edit_and_spares_the_users_changes(cli, wheel, project, tmp_path):
    command = ("bundle", wheel, "--script", tmp_path / "a.py", "--no-test", "-o", tmp_path / "out")
    for text in "12":
        write_tree(tmp_path, {"a.py": f"print({text})"})
        assert cli(*command, cwd=project).returncode == 0
    assert output_of(tmp_path / "out/bundle/run") == "2\n"
    next(tmp_path.glob("out/bundle/root/python/lib/*/site-packages/demo.py")).write_text(
        "main = int"
    )
    assert output_of(tmp_path / "out/bundle/root/python/bin/demo") == ""  # not its old bytecode
    assert "your changes in root" in cli(*command, cwd=project).stderr


@pytest.mark.toolchain
def test_a_service_is_tested_by_its_client(cli, wheel, project, tmp_path):
    client = "import time, urllib.request as u; time.sleep(2); u.urlopen('http://127.0.0.1:8000/')"
    script = write_tree(tmp_path, {"serve.py": SERVICE}) / "serve.py"
    options = ("--script", script, "--test-command", f'python -c "{client}"', "--format=json")
    result = cli("bundle", wheel, *options, "-o", tmp_path / "out", cwd=project)
    assert '"GET / HTTP/1.1" 200' in json.loads(result.stdout)["test"]["output"]


@pytest.mark.toolchain
def test_it_is_tested_without_namespaces_too(wheel, project, tmp_path):
    result = confined_cli("bundle", wheel, "--module=parts.greeting", "-o", tmp_path, cwd=project)
    assert "weaker check" in result.stdout, result.stderr


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("profile", "expected"),
    [("musllinux_1_2", "x86_64-linux-musl"), ("manylinux_2_28-aarch64", "aarch64-linux-gnu")],
)
def test_other_systems(wheel, tmp_path, profile, expected):
    code = "import demo, sysconfig, zoneinfo; zoneinfo.ZoneInfo('Asia/Tokyo')\n"
    write_tree(tmp_path, {"a.py": code + "print(sysconfig.get_config_var('SOABI'))"})
    made = bundle_wheels([wheel], profile, script=tmp_path / "a.py", output=tmp_path / "out")
    assert expected in made.test_result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"debug": True}, "--debug is only for enclaves"),
        ({"archive": "rpm"}, "no format 'rpm'"),
        ({"handler": "a.b"}, "--handler is only for --as lambda"),
        ({"module": "a", "console_script": "b"}, "contradict"),
        ({"module": "a.py; b"}, "no module's name"),
        ({"profile": "gramine", "test": False}, "Leave out --no-test"),
    ],
)
def test_options_that_do_not_fit_are_refused(wheel, tmp_path, options, message):
    context, options = Context(tmp_path / "home", offline=True), {"profile": "host", **options}
    with pytest.raises(InputError, match=message):
        bundle_wheels([wheel], output=tmp_path / "out", context=context, **options)


def test_the_bundles_table_is_checked_by_bundle_alone(cli, tmp_path):
    table = "\n[tool.buildkit.bundle]\nscrip = 'a.py'\n"
    write_tree(tmp_path, C_PROJECT | {"pyproject.toml": C_PROJECT["pyproject.toml"] + table})
    assert cli("wheel", tmp_path, *TARGET, "--dry-run").returncode == 0
    assert "Did you mean 'script'?" in cli("bundle", cwd=tmp_path).stderr


@pytest.mark.toolchain
def test_a_library_with_a_runpath_gets_the_bundles_own_cxx_runtime(tmp_path):
    write_tree(tmp_path, {"a.c": "int answer;"})
    linking = ["-nostdlib", "-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN", "-lstdc++"]
    output_of("cc", "-shared", "a.c", *linking, "-o", "liba.so", cwd=tmp_path)
    code = "import ctypes, sys; ctypes.CDLL(sys.path[0] + '/liba.so')\n"
    write_tree(tmp_path, {"a.py": code + "print(open('/proc/self/maps').read())"})
    files = {"script": tmp_path / "a.py", "includes": [tmp_path / "liba.so"]}
    made = bundle_wheels([], "manylinux_2_17", output=tmp_path / "out", test=False, **files)
    assert "bundle/root/python/lib/libstdc++.so.6" in output_of(made.folder / "run")


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("profile", "stored_as"), [("manylinux_2_17", "a.py"), ("gramine", "main.py")]
)
def test_what_the_test_writes_is_not_shipped_without_namespaces(
    wheel, tmp_path, profile, stored_as
):
    write_tree(tmp_path, {"a.py": "open(__file__ + '.token', 'w').write('private')"})
    result = confined_cli("bundle", wheel, "--script=a.py", "--profile", profile, cwd=tmp_path)
    assert "weaker check" in result.stdout, result.stderr
    assert [each.name for each in tmp_path.glob("dist/bundle/root/app/*")] == [stored_as]


@pytest.mark.toolchain
def test_changed_bytecode_does_not_reach_the_next_bundle(cli, wheel, project, tmp_path):
    command = ("bundle", wheel, "--no-test", "-o", tmp_path)
    assert cli(*command, cwd=project).returncode == 0
    compiled = next(tmp_path.glob("bundle/root/python/lib/*/site-packages/__pycache__/demo.*"))
    original, status = compiled.read_bytes(), compiled.stat()
    compiled.write_bytes(original[::-1])
    os.utime(compiled, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cli(*command, cwd=project).returncode == 0
    assert compiled.read_bytes() == original


@pytest.mark.toolchain
def test_a_read_only_bundle_is_replaced(cli, wheel, project, tmp_path):
    command = ("bundle", wheel, "--no-test", "-o", tmp_path)
    assert cli(*command, cwd=project).returncode == 0
    output_of("chmod", "-R", "a-w", tmp_path / "bundle")
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    output_of(*as_a_user, sys.executable, "-m", "buildkit", *command, "--env=A=new", cwd=project)
    assert "A=new" in (tmp_path / "bundle/run").read_text()
