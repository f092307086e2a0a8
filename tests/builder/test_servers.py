"""Builds that lean on real servers, and on dead and silent ones."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest

from buildkit import InputError, plan_wheel
from tests.support import servers
from tests.support.builds import OLD_GLIBC, build, forget_compiled
from tests.support.projects import C_PROJECT, CONAN_DEPENDENCY, write_recipe, write_tree

pytestmark = pytest.mark.toolchain

WITH_DEPENDENCY = C_PROJECT | {
    "CMakeLists.txt": C_PROJECT["CMakeLists.txt"]
    + "find_package(tinydep REQUIRED)\ntarget_link_libraries(tiny tinydep::tinydep)\n",
    "conanfile.txt": "[requires]\ntinydep/1.0\n",
    **{f"conan/tinydep/{name}": text for name, text in CONAN_DEPENDENCY.items()},
}


def worker(cli, folder, *options, env=None):
    port = servers.free_port()
    network = ("--listen", "127.0.0.1", "--allow", "127.0.0.1", "--port", port)
    result = cli("worker", *options, *network, "--format", "json", env=env)
    assert result.returncode == 0, result.stderr
    return servers.distccd(folder, json.loads(result.stdout)["command"], port)


def test_binaries_come_from_a_conan_remote_and_its_password_stays_out(cli, tmp_path, other_home):
    # Conan's packages are cached for each project's folder, so this is one that no run has had.
    project = write_tree(tmp_path / str(uuid4()), WITH_DEPENDENCY)
    with servers.conan(tmp_path / "conan") as conan, servers.redis(tmp_path / "redis") as redis:
        shared = {"BUILDKIT_CONAN_REMOTE": conan.address, "BUILDKIT_COMPILER_CACHE": redis.address}
        arguments = (project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
        first = build(cli, *arguments, env=shared)
        second = build(cli, *arguments, env=shared | other_home)
    assert "Calling build()" in Path(first["log"]).read_text()
    assert "Calling build()" not in Path(second["log"]).read_text()
    assert second["sha256"] == first["sha256"]
    assert "warning" not in first["stderr"] + second["stderr"]
    for wheel in (first, second):
        kept = (
            json.dumps(wheel) + Path(wheel["log"]).read_text() + Path(wheel["report"]).read_text()
        )
        assert servers.PASSWORD not in kept


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_a_distcc_worker_gives_the_same_wheel(cli, tmp_path, family):
    # A text that no cache has seen, and two ways to record its file's name. The preprocessor
    # expands the first on the client, and the compiler the second on the worker.
    source = f'#include <assert.h>\nint answer(int a) {{ assert(a); return *"{uuid4()}"; }}'
    source += "\nconst char *place(void) { return __builtin_FILE(); }"
    write_tree(tmp_path, {"p.toml": f'extends = "manylinux_2_17"\ncompiler.family = "{family}"'})
    project = write_tree(tmp_path / "project", C_PROJECT | {"tiny.c": f"#undef NDEBUG\n{source}"})
    target = (project, "--profile", tmp_path / "p.toml")
    options = ("--no-test", "-o", tmp_path)
    with worker(cli, tmp_path / "worker", *target) as distccd:
        remote = build(cli, *target, *options, "--distcc", f"{distccd.address}/8")
    assert "COMPILE_OK" in next(
        line for line in distccd.log.read_text().splitlines() if line.endswith("/tiny.c")
    )
    assert "warning" not in remote["stderr"]
    assert build(cli, *target, *options, "--verify-reproducible")["sha256"] == remote["sha256"]


@pytest.mark.parametrize(("family", "leaves"), [("gcc", True), ("clang", False)])
def test_a_worker_and_a_precompiled_header(cli, tmp_path, family, leaves):
    cmake = C_PROJECT["CMakeLists.txt"].replace("tiny.c", "tiny.cpp") + "enable_language(CXX)\n"
    project = C_PROJECT | {
        "CMakeLists.txt": cmake + "target_include_directories(tiny PRIVATE include)\n",
        "include/outer.h": '#include "./inner.h"',  # gcc may shorten that path
        "include/inner.h": "#pragma once\nstatic const char place[] = __FILE__;",
        "tiny.cpp": f'extern "C" int answer() {{ return std::string("{uuid4()}").find(place); }}',
    }
    group = '{ targets = ["tiny"], like = "tiny", headers = ["string", "outer.h"] }'
    tuning = {"tuning.toml": f'versions = ["@VERSION@"]\nprecompiled = [{group}]'}
    env = write_recipe(tmp_path, project, tuning)
    write_tree(tmp_path, {"p.toml": f'extends = "manylinux_2_17"\ncompiler.family = "{family}"'})
    target = (tmp_path / "recipe", "--profile", tmp_path / "p.toml")
    options = ("--no-test", "-o", tmp_path)
    with worker(cli, tmp_path / "worker", *target) as distccd:
        remote = build(cli, *target, *options, "--distcc", f"{distccd.address}/8", env=env)
    assert ("/tiny.cpp" in distccd.log.read_text()) == leaves
    assert "warning" not in remote["stderr"]
    here = build(cli, *target, *options, "--verify-reproducible", env=env)
    assert here["sha256"] == remote["sha256"]


def test_a_worker_with_another_compiler_is_left_out(cli, tmp_path):
    write_tree(tmp_path, {"p.toml": 'extends = "manylinux_2_17"\ncompiler.family = "clang"'})
    project = write_tree(tmp_path / "project", C_PROJECT)
    with worker(cli, tmp_path / "worker", project, "--profile", tmp_path / "p.toml") as distccd:
        options = ("--no-test", "-o", tmp_path, "--distcc", distccd.address)
        wheel = build(cli, project, *OLD_GLIBC, *options)
    assert f"Leaving out the distcc worker {distccd.address}" in wheel["stderr"]
    assert "COMPILE_OK" not in distccd.log.read_text()


def test_a_worker_that_dies_during_the_build(cli, tmp_path):
    # CMake waits, once it has started, until the worker is dead.
    started, dead = tmp_path / "started", tmp_path / "dead"
    wait = f"touch {started}; until test -e {dead}; do sleep 0.1; done"
    files = {
        "CMakeLists.txt": f'{C_PROJECT["CMakeLists.txt"]}execute_process(COMMAND sh -c "{wait}")\n',
        "tiny.c": f'int answer(void) {{ return *"{uuid4()}"; }}',
    }
    target = (write_tree(tmp_path / "project", C_PROJECT | files), *OLD_GLIBC)
    with worker(cli, tmp_path / "worker", *target) as distccd, ThreadPoolExecutor() as pool:
        options = ("--no-test", "-o", tmp_path, "--distcc", distccd.address)
        building = pool.submit(build, cli, *target, *options)
        while not (started.exists() or building.done()):
            time.sleep(0.1)
        os.killpg(distccd.process.pid, signal.SIGKILL)
        dead.touch()
        wheel = building.result()
    assert wheel["stderr"].count("A distcc worker failed") == 1


def test_dead_and_silent_servers_cost_a_warning_each(cli, tmp_path, other_home):
    project = write_tree(tmp_path / "project", WITH_DEPENDENCY)
    digests = set()
    for listening in (False, True):
        forget_compiled(other_home)
        with servers.unusable(listening=listening) as place:
            address = f"http://me:{servers.PASSWORD}@{place}"
            options = ("--compiler-cache", address, "--conan-remote", address, "--distcc", place)
            wheel = build(
                cli, project, *OLD_GLIBC, "--no-test", *options, env=other_home, cwd=tmp_path
            )
        for server in ("compiler cache", "Conan remote", "distcc worker"):
            assert wheel["stderr"].count(server) == 1
        assert servers.PASSWORD not in wheel["stderr"] + Path(wheel["log"]).read_text()
        digests.add(wheel["sha256"])
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"compiler_cache": "me:secret@cache:6379"}, "redis://"),
        ({"compiler_cache": "redis://cache\nprefix_command=x"}, "redis://"),
        ({"compiler_cache": "redis://me:a/secret@cache"}, "Percent-encode"),
        ({"compiler_cache": "redis://cache:abc"}, "PORT"),
        ({"compiler_cache": "http://secret@cache"}, "USER:PASSWORD"),
        ({"compiler_cache": "file://tmp/cache"}, "PATH"),
        ({"conan_remote": "ftp://me:secret@conan"}, "https://"),
        ({"distcc": "node1,--randomize"}, "not a distcc worker"),
        ({"distcc": "node1:99999"}, "not a distcc worker"),
    ],
)
def test_an_address_that_cannot_work(option, expected):
    with pytest.raises(InputError, match=expected) as caught:
        plan_wheel("xgboost", **option)
    assert "secret" not in str(caught.value)
