import json
import os
import subprocess
import sys
import threading

import pytest

from buildkit import Context, UnavailableError, prune_cache
from buildkit.core.cache import find_damaged_file, seal
from buildkit.core.files import link_tree, replacing
from buildkit.network import conda
from tests.support.processes import wait_until
from tests.support.projects import write_tree

KEY = "-0123456789ab"


def holders_of_a(home):
    return {path.parent.name.removesuffix(KEY) for path in home.rglob("a")}


@pytest.fixture
def context(tmp_path, events):
    return Context(home=tmp_path / "home", listener=events.append)


def fill(folder):
    (folder / "whole").touch()


def test_an_entry_is_filled_once(context):
    entry = context.cached("things", "one", fill)
    assert context.cached("things", "one", pytest.fail) == entry


def test_what_a_killed_process_left_is_not_trusted(context):
    write_tree(context.home, {"things/one/half": ""})
    entry = context.cached("things", "one", fill)
    assert (entry / "whole").exists()
    assert not (entry / "half").exists()


def test_a_second_user_waits_for_the_first(context, events):
    second = threading.Thread(target=context.cached, args=("things", "one", pytest.fail))

    def slow_fill(folder):
        second.start()
        wait_until(lambda: events)

    context.cached("things", "one", slow_fill)
    second.join()
    assert "Waiting for another" in events[0].message


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    wheel = write_tree(tmp_path, {"a.whl": "earlier"}) / "a.whl"
    with pytest.raises(OSError, match="full"), replacing(wheel) as partial:
        partial.write_text("ha")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_offline_names_what_is_missing(tmp_path):
    with pytest.raises(UnavailableError, match="ccache is not in the cache"):
        conda.program(Context(home=tmp_path, offline=True), "ccache")


@pytest.mark.toolchain
def test_a_package_that_does_not_exist():
    with pytest.raises(UnavailableError, match=r"make=0\.0\.1"):
        conda.environment(Context(), "no-such-make", ["make=0.0.1"])
    assert not any(path.is_dir() for path in Context().home.glob("toolchains/no-such-make-*"))


def test_pruning_spares_running_and_recent_builds(context):
    ours = ("builds/idle", "builds/busy", "toolchains/cc")
    write_tree(context.home, {f"{name}{KEY}/a": "x" for name in ours})
    assert prune_cache(older_than_days=1, context=context) == []
    with context.lock(f"builds-busy{KEY}"):
        assert [entry.path.name for entry in prune_cache(context=context)] == [f"idle{KEY}"]
    assert holders_of_a(context.home) == {"busy", "cc"}


def test_pruning_takes_nothing_that_is_not_ours(context):
    theirs = ("builds/release", "tools/deploy", "environments/prod", "logs/old", "tmp/x", "ccache")
    write_tree(context.home, {f"{name}/a": "x" for name in (*theirs, "tmp/buildkit-scratch-left")})
    with context.scratch() as scratch:
        for folder in (*context.home.glob("*/*"), scratch):
            os.utime(folder, (0, 0))
        removed = prune_cache(context=context, everything=True)
    assert {entry.path.name for entry in removed} <= {"buildkit-scratch-left"}
    assert not list(context.home.glob("tmp/buildkit-scratch-left"))


def test_pruning_to_a_size_takes_the_oldest_and_keeps_what_a_process_holds(cli, context):
    names = ["builds/new", "builds/old", "toolchains/held", "toolchains/idle"]
    names = [*(name + KEY for name in names), "ccache"]
    write_tree(context.home, {f"{name}/a": "x" * 1_000_000 for name in names})
    write_tree(context.home, {"ccache/ccache.conf": "max_size = 1G", ".ccache.in-use": ""})
    os.utime(context.home / names[1], (0, 0))

    def prune(*options):
        result = cli("cache", "prune", *options, env={"BUILDKIT_HOME": context.home})
        assert result.returncode == 0, result.stderr
        return holders_of_a(context.home), result.stderr

    assert prune("--max-size", "4.5MB") == ({"new", "held", "idle", "ccache"}, "")
    left, warning = prune("--max-size", "1mb")
    assert (left, "left to --all" in warning) == ({"held", "idle", "ccache"}, True)
    holder = "import sys, pathlib, buildkit.core.cache as e; e.hold(pathlib.Path(sys.argv[1]))"
    command = [sys.executable, "-c", f"{holder}; input('?')", context.home / names[2]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        assert prune("--all")[0] == {"held"}
        process.communicate(b"\n")
    assert prune("--all")[0] == set()
    assert (context.home / "ccache/ccache.conf").exists()


def test_verifying_removes_only_what_is_damaged(cli, tmp_path):
    fill = "lambda entry: (entry / 'file').write_text('whole') and None"
    code = (
        f"import buildkit as b; [b.Context().cached('sandbox', n + '{KEY}', {fill}) for n in 'ab']"
    )
    env = {"BUILDKIT_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | env, check=True)
    (tmp_path / f"sandbox/a{KEY}/file").write_text("WHOLE")
    assert cli("cache", "verify", env=env).returncode == 0
    assert [path.parent.name for path in tmp_path.rglob("file")] == [f"b{KEY}"]


@pytest.mark.parametrize("arguments", [("prune", "--max-size", "20"), ("--max-size", "20G")])
def test_a_size_that_is_unclear_or_misplaced(cli, tmp_path, arguments):
    assert cli("cache", *arguments, env={"BUILDKIT_HOME": tmp_path}).returncode == 2


def test_the_cache_command_shows_sizes(cli, tmp_path):
    write_tree(tmp_path, {"builds/one/a": "x" * 100_000})
    result = cli("cache", "--format", "json", env={"BUILDKIT_HOME": tmp_path})
    (entry,) = json.loads(result.stdout)["entries"]
    assert entry["bytes"] >= 100_000


def test_a_home_that_is_a_file(cli, tmp_path):
    (tmp_path / "file").touch()
    result = cli("render", "-o", tmp_path, env={"BUILDKIT_HOME": tmp_path / "file"})
    assert result.returncode == 2
    assert "Set BUILDKIT_HOME" in result.stderr


def test_an_entry_that_is_a_link_into_another_home_is_left_alone(tmp_path):
    theirs, ours = Context(tmp_path / "theirs"), Context(tmp_path / "ours")
    settings = f"home = {theirs.home}/toolchains/python-{'0' * 12}/bin\n"

    def fill(entry):
        (entry / "pyvenv.cfg").write_text(settings)

    entry = theirs.cached("environments", "one", fill)
    (ours.folder("environments") / "one").symlink_to(entry)
    ours.cached("environments", "one", pytest.fail)
    assert (entry / "pyvenv.cfg").read_text() == settings


def test_the_next_run_removes_leftovers_and_the_logins_of_earlier_releases(tmp_path):
    address = '{"url": "https://me:hunter2@mirror.example.invalid/conda"}'
    files = {
        "tmp/buildkit-scratch-killed/a": "hunter2",
        f"builds/killed{KEY}/source.private": "",
        f"builds/killed{KEY}/source/tree/.env": "hunter2",
        f"builds/killed{KEY}/settings.private": "",
        f"builds/killed{KEY}/build/CMakeCache.txt": "hunter2",
        f"builds/killed{KEY}/build/sub/build.ninja": "hunter2",
        f"builds/older{KEY}/source.json": "{}",
        f"builds/older{KEY}/source/tree/.git/config": address,
        f"builds/oldest{KEY}/source/tree/.env": "hunter2",
        "downloads/pip/http-v2/a/b": address,
        "downloads/conda/repodata/1.info.json": address,
        "downloads/conda/packages/make/info/repodata_record.json": address,
        f"toolchains/make{KEY}/conda-meta/make.json": address,
        "logs/tiny-20260101-120000-1.log": address,
    }
    kept = {f"builds/running{KEY}/source.private": "", f"builds/running{KEY}/source/tree/a": ""}
    kept |= {f"builds/sdist{KEY}/source/tree/PKG-INFO": "", f"builds/killed{KEY}/build/a.o": ""}
    context = Context(home=tmp_path)
    with context.lock(f"builds-running{KEY}"), context.scratch() as scratch:
        write_tree(tmp_path, files | kept | {f"tmp/{scratch.name}/a": ""})
        seal(entry := tmp_path / f"toolchains/make{KEY}", [])
        next_run = f"import buildkit; buildkit.Context(home={str(tmp_path)!r}).folder('logs')"
        subprocess.run([sys.executable, "-c", next_run], check=True)
        assert all((tmp_path / name).exists() for name in (*kept, scratch / "a"))
    assert not [it for it in tmp_path.rglob("*") if it.is_file() and b"hunter2" in it.read_bytes()]
    assert find_damaged_file(entry, contents=True) is None


def test_an_entry_made_of_links_to_another_leaves_that_ones_seal_alone(tmp_path):
    context = Context(tmp_path)
    first = context.cached("sandbox", f"a{KEY}", lambda it: (it / "file").touch())

    def fill(entry):
        link_tree(first, entry)
        (entry / "more").touch()

    second = context.cached("sandbox", f"b{KEY}", fill)
    assert [find_damaged_file(each, contents=True) for each in (first, second)] == [None, None]
