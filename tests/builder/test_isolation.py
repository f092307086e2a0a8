"""A build sees the target's files, and neither the build machine's nor the user's home."""

import json
import os
import shutil
import socket
import subprocess
from importlib import resources
from pathlib import Path
from textwrap import dedent
from uuid import uuid4

import pytest

from buildkit import Context
from tests.support import servers
from tests.support.backends import by_command, by_setuptools
from tests.support.builds import OLD_GLIBC, build, contents
from tests.support.confinement import confined_cli
from tests.support.indexes import project_files
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain

PRELUDE = """
import ctypes.util, glob, json, os, shutil, socket, subprocess

def output(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip()

def attempt(function):
    try:
        return function()
    except OSError as error:
        return type(error).__name__
"""
OPENMP = r"""
    #include <omp.h>
    #include <stdio.h>
    int main(int count, char **words) { printf("%d %s", omp_get_num_threads(), words[count - 1]); }
"""
WITH_LIBRARY = """
    mkdir -p own && cc -shared -fopenmp probe.c -o own/libown.so && cc -Lown -lown -o user &&
    LD_LIBRARY_PATH=own ./user e 2>&1
"""
ASSEMBLE = "cc -c probe.c && echo nop | as -o nop.o && ld -r probe.o nop.o -o merged.o"
CONFIGURE = """
    echo 'AC_INIT AC_RUN_IFELSE([AC_LANG_PROGRAM()], [echo it runs])' | autoconf - > configure &&
    sh configure --quiet 2>&1
"""


def asking(folder, **questions):
    """A project whose setup.py evaluates these expressions, and packs the answers."""
    answers = ", ".join(f"{name!r}: attempt(lambda: ({it}))" for name, it in questions.items())
    files = by_command("cc", f'const char *unique = "{uuid4()}";')
    setup = dedent(files["setup.py"]).replace('"*.so"', '"*.so", "*.json"')
    asked = f"with open('tiny/answers.json', 'w') as file: json.dump({{{answers}}}, file)\n"
    return write_tree(folder, files | {"setup.py": PRELUDE + asked + setup, "probe.c": OPENMP})


def answers(wheel):
    return json.loads(contents(wheel["path"])["tiny/answers.json"])


@pytest.fixture
def home(tmp_path):
    """The environment of a user with another home folder, and the usual cache."""
    write_tree(tmp_path / "home", {"private/secret": "hunter2", "shared/number": "7"})
    return {"HOME": tmp_path / "home", "BUILDKIT_HOME": Context().home}


def test_the_system_folders_are_the_targets(cli, tmp_path):
    assert Path("/usr/include/zlib.h").exists()
    project = asking(
        tmp_path / "p",
        headers="[os.path.exists(f'/usr/include/{it}.h') for it in ('stdio', 'yaml', 'zlib')]",
        glibc="output('grep define.__GLIBC_MINOR__ /usr/include/features.h').split()[-1]",
        named="os.path.exists('/usr/lib/libyaml.so'), ctypes.util.find_library('yaml-0')",
        machines="glob.glob('/usr/lib*/*/libz.so*'), ctypes.util.find_library('z')",
        configs="[it for it in glob.glob('/usr/bin/*[-_]config') if 'pkg' not in it]",
        compiler="'conda' in output('/usr/bin/gcc --version')",
        preprocessed="output('echo __GNUC__ | cpp -P'), output('/usr/bin/cpp -P setup.py')[:6]",
        linked="os.system('cc -fopenmp probe.c /usr/lib/libyaml.so /usr/lib/libm.so -o probe')",
        tools="output('perl -MPOSIX -e \"print floor(1.5)\" && git init -q r && echo 2 | awk 1')",
    )
    options = ("--no-test", "--native-library", "libyaml", "--no-find-libraries")
    wheel = build(cli, project, *OLD_GLIBC, *options, cwd=tmp_path)
    assert answers(wheel) == {
        "headers": [True, True, False],
        "glibc": "17",
        "named": [True, "libyaml-0.so.2"],
        "machines": [[], None],
        "configs": [],
        "compiler": True,
        "preprocessed": ["14", "import"],
        "linked": 0,
        "tools": "12",
    }
    assert json.loads(Path(wheel["report"]).read_text())["isolation"] == "sandbox"


def test_the_home_is_hidden_but_for_the_project_and_what_is_named(cli, tmp_path, home):
    folder = home["HOME"]
    project = asking(
        folder / "p",
        secret=f"open('{folder}/private/secret').read()",
        through_proc=f"open('/proc/' + '{os.getpid()}/root{folder}/private/secret').read()",
        cached=f"os.makedirs('{folder}/.cache/tool')",
        written=f"open('{folder}/new', 'w').close()",
        named="open(os.environ['DATA'] + '/number').read()",
        history="output('git log --format=%s')",
    )
    git = "git init -q && git add . && git -c user.name=t -c user.email=t@example.invalid commit"
    # The history is borrowed, through a link.
    borrow = "mv .git/objects .. && ln -s objects ../link && mkdir -p .git/objects/info"
    borrow += f" && echo {folder}/link > .git/objects/info/alternates"
    subprocess.run(f"{git} -qm first && {borrow}", shell=True, cwd=project, check=True)
    options = (*OLD_GLIBC, "--no-test", "--env", f"DATA={folder}/shared")
    wheel = build(cli, project, *options, env=home | {"TMPDIR": folder}, cwd=tmp_path)
    assert answers(wheel) == {
        "secret": "FileNotFoundError",
        "through_proc": "FileNotFoundError",
        "cached": None,
        "written": "OSError",
        "named": "7",
        "history": "first",
    }
    assert f"--allow-path {folder}/private/secret" in wheel["stderr"]


def test_naming_a_part_of_an_installation_shows_the_rest(cli, tmp_path, home):
    shown = ["by-cmake/include/a.h", "by-tool/lib/part", "by-link/lib/part", "include/a.h"]
    shown += [".local/lib/part"]
    hidden = ["by-tool/credentials", ".local/share/keyring", "private/secret"]
    named = ["by-cmake/lib/cmake/A/a.cmake", "by-tool/bin/tool", "by-link/bin/tool"]
    folder = write_tree(home["HOME"], dict.fromkeys([*shown, *hidden, *named], ""))
    (folder / ".local/bin").mkdir()
    (folder / ".local/bin/tool").symlink_to(folder / "by-link/bin/tool")
    seen = f"[it for it in {shown + hidden} if os.path.exists(f'{folder}/{{it}}')]"
    options = ["-D", f"A_DIR={folder}/by-cmake/lib/cmake/A", "-D", f"CMAKE_PREFIX_PATH={folder}"]
    options += ["--env", f"TOOLS={folder}/by-tool/bin:{folder}/.local/bin/tool", "--no-test"]
    project = asking(tmp_path / "p", seen=seen)
    wheel = build(cli, project, *OLD_GLIBC, *options, env=home, cwd=tmp_path)
    assert answers(wheel) == {"seen": shown}


def test_a_build_requirement_without_a_wheel_cannot_read_the_home_either(cli, tmp_path, home):
    helper, secret = home["HOME"] / uuid4().hex, home["HOME"] / "private/secret"
    for name, content in project_files(helper, "helper").items():
        (helper / name).write_bytes(content)
    with (helper / "backend.py").open("a") as backend:
        backend.write("\nimport os\nopen(os.path.expanduser('~/notes'), 'w').close()\n")
        backend.write(f"open('seen', 'w').write(str(os.path.exists('{secret}')))\n")
    files = by_command("cc", "") | {"pyproject.toml": by_setuptools(f"helper @ {helper.as_uri()}")}
    build(cli, write_tree(tmp_path / "p", files), *OLD_GLIBC, "--no-test", env=home, cwd=tmp_path)
    assert (helper / "seen").read_text() == "False"
    assert not (home["HOME"] / "notes").exists()


def test_buildkits_cmake_may_be_installed_as_links_into_the_home(cli, tmp_path, home):
    """As with uv's --link-mode=symlink."""
    store, site = home["HOME"] / "store", home["HOME"] / "site"
    for part in resources.files("cmake").parent.glob("cmake*"):
        shutil.copytree(part, store / part.name)
    subprocess.run(["cp", "-as", store, site], check=True)
    project = write_tree(tmp_path / "p", C_PROJECT)
    build(cli, project, *OLD_GLIBC, "--no-test", env=home | {"PYTHONPATH": site}, cwd=tmp_path)


def test_a_build_that_fails_for_a_hidden_file_says_how_to_allow_it(cli, tmp_path, home):
    header = write_tree(home["HOME"], {"my code/dep.h": "int answer;"}) / "my code/dep.h"
    project = write_tree(tmp_path / "p", by_command("cc", f'#include "{header}"'))
    options = (project, *OLD_GLIBC, "--no-test")
    result = cli("wheel", *options, env=home, cwd=tmp_path)
    assert (result.returncode, f"--allow-path '{header}'" in result.stderr) == (4, True)
    build(cli, *options, "--allow-path", header.parent, env=home, cwd=tmp_path)


def test_a_build_that_fails_to_write_into_the_home_says_why(cli, tmp_path, home):
    project = write_tree(tmp_path / "p", by_command(f"mkdir {home['HOME']}/.m2 && cc", ""))
    result = cli("wheel", project, *OLD_GLIBC, "--no-test", env=home, cwd=tmp_path)
    assert (result.returncode, "cannot write to your home folder" in result.stderr) == (4, True)


def test_naming_a_system_folder_keeps_the_machines(cli, tmp_path):
    project = asking(tmp_path / "p", zlib="os.path.exists('/usr/include/zlib.h')")
    options = ("--no-test", "--no-find-libraries", "-D", "CMAKE_PREFIX_PATH=/usr")
    wheel = build(cli, project, *OLD_GLIBC, *options, cwd=tmp_path)
    assert (answers(wheel), wheel["isolation"]) == ({"zlib": True}, "partial")


def test_locked_and_offline_builds_have_no_network(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.create_connection({server.getsockname()}).close()"
        options = (asking(tmp_path / "p", connection=connect), *OLD_GLIBC, "--no-test")
        assert cli("lock", *options, cwd=tmp_path).returncode == 0
        for more, expected in (
            (["--locked", "--allow-unpinned-downloads"], None),
            (["--locked"], "ConnectionRefusedError"),
            (["--offline"], "ConnectionRefusedError"),
        ):
            assert answers(build(cli, *options, *more, cwd=tmp_path))["connection"] == expected


def test_a_locked_build_still_reaches_its_compiler_cache_and_its_worker(cli, tmp_path):
    source = f'int answer(void) {{ return *"{uuid4()}"; }}'
    target = (write_tree(tmp_path / "p", C_PROJECT | {"tiny.c": source}), *OLD_GLIBC)
    assert cli("lock", *target, "--no-test", cwd=tmp_path).returncode == 0
    port = servers.free_port()
    network = ("--listen", "127.0.0.1", "--allow", "127.0.0.1", "--port", port)
    command = json.loads(cli("worker", *target, *network, "--format", "json").stdout)["command"]
    with (
        servers.distccd(tmp_path / "worker", command, port) as worker,
        servers.redis(tmp_path / "redis") as redis,
    ):
        shared = ("--distcc", f"{worker.address}/8", "--compiler-cache", redis.address)
        wheel = build(cli, *target, "--no-test", "--locked", *shared, cwd=tmp_path)
    assert "/tiny.c" in worker.log.read_text()
    assert "warning" not in wheel["stderr"]


@pytest.mark.parametrize(
    ("profile", "machine", "isolation"),
    [
        ("manylinux_2_28-aarch64", "aarch64", "sandbox"),
        ("manylinux_2_28-aarch64", "aarch64", "weak"),
        ("musllinux_1_2", "x86_64", "sandbox"),
    ],
)
def test_a_cross_build_runs_its_test_programs(cli, tmp_path, profile, machine, isolation):
    project = asking(
        tmp_path / "p",
        machine="output('uname -m')",
        by_shell="output('cc -fopenmp probe.c -o probe && ./probe a 2>&1')",
        by_python="subprocess.check_output(['./probe', 'b c'], text=True)",
        by_make="output('make -s --eval \"it:; ./probe d\"')",
        assembled=f"os.system({ASSEMBLE!r}) == 0",
        with_library=f"output({WITH_LIBRARY!r})",
        by_autoconf=f"output({CONFIGURE!r})",
        configs="shutil.which('apt-config')",
    )
    run = cli if isolation == "sandbox" else confined_cli
    wheel = build(run, project, "--profile", profile, "--no-test", cwd=tmp_path)
    assert answers(wheel) == {
        "machine": machine,
        "by_shell": "1 a",
        "by_python": "1 b c",
        "by_make": "1 d",
        "assembled": isolation == "sandbox",
        "with_library": "1 e",
        "by_autoconf": "it runs",
        "configs": None,
    }
    assert wheel["isolation"] == isolation


def test_a_child_that_is_started_by_a_bare_name_under_qemu_gets_its_arguments(cli, tmp_path):
    child = "['python', '-c', 'import sys; print(sys.argv[1:])', 'one', 'two']"
    code = f"import os, subprocess; subprocess.run({child}); os.execvp('python', {child})"
    arm = ("--profile", "manylinux_2_28-aarch64")
    result = cli("run", *arm, "--", "python", "-c", code, cwd=tmp_path)
    assert result.stdout == "['one', 'two']\n" * 2
