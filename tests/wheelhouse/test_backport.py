"""Wheels for a newer glibc in a set: what is chosen, what is recorded, and that it runs."""

import json
import shutil
from dataclasses import replace
from uuid import uuid4

import pytest

from buildkit import CheckFailedError, InputError, UnavailableError, make_wheelhouse, repair_wheel
from buildkit.binary.read import wheel_binaries
from tests.support import wheels
from tests.support.elf import GXX, RPATH, Tree, module
from tests.support.indexes import sdist, wheel
from tests.support.pip import pip

pytestmark = pytest.mark.toolchain

RUNTIME = "buildkit-cxx-runtime"
# Each makes a module need what glibc 2.17, or the libstdc++ of its time, does not have.
KNOWN = "long getrandom(void *, long, int); long use(char *b) { return getrandom(b, 1, 0); }"
UNKNOWN = "int pkey_free(int); int use(void) { return pkey_free(1); }"
CXX = "#include <string>\nstd::string use(int n) { return std::string(n, 'a'); }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The only index. It is a folder, so that the toolchain can still be reached."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requirements.txt").write_text("--no-index\n--find-links published\n")
    (tmp_path / "published").mkdir()
    return tmp_path / "published"


@pytest.fixture
def publish(folder, tmp_path):
    def add(name, version, source, glibc="2_28", requires=()):
        tree = Tree(tmp_path / f"{name}-{version}-{glibc}")
        compiler = {"cc": GXX} if source == CXX else {}
        tree.library(f"{name}.abi3.so", module(name, source), "-fno-stack-protector", **compiler)
        details = {"project": name, "version": version, "abi": "cp39-abi3", "requires": requires}
        built = wheels.wheel(tree, f"manylinux_{glibc}_x86_64", **details)
        return built.rename(folder / built.name)

    return add


@pytest.fixture
def gather(folder, context):
    def run(*requirements, profile="manylinux_2_17", **options):
        for file in folder.glob("*/*"):
            file.rename(folder / file.name)
        defaults = {"python": "3.11", "output": "wheels", "test": False, "context": context}
        files = ["requirements.txt"]
        return make_wheelhouse(requirements, profile, requirement_files=files, **defaults | options)

    return run


def actions(house):
    return [f"{each} {each.action}" for each in house.packages]


def test_the_order_is_take_backport_an_older_wheel_build(folder, publish, gather):
    def plan(*requirements, **options):
        return gather(*requirements, dry_run=True, **options)

    wheel(folder, "a", "1")
    sdist(folder, "a", "2")
    publish("a", "2", UNKNOWN, "2_34")
    publish("a", "2", KNOWN)
    (package,) = plan("a").packages
    assert (str(package), package.action, package.passed_over) == ("a 2", "backport", None)
    assert package.reason == "its wheels need glibc 2.28"
    assert actions(plan("a", backport=False)) == actions(plan("a", take=["a"])) == ["a 1 take"]
    assert actions(plan("a==2", backport=False)) == actions(plan("a", build=["a"])) == ["a 2 build"]
    assert actions(plan("a", profile="musllinux_1_2")) == ["a 1 take"]
    wheel(folder, "a", "2")
    assert actions(plan("a")) == ["a 2 take"]


def test_a_refused_backport_gives_way_and_the_plan_says_why(folder, publish, gather, events):
    wheel(folder, "a", "1")
    for version in "2345":
        publish("a", version, UNKNOWN)
    (older,) = gather("a", dry_run=True).packages
    assert (str(older), older.action) == ("a 1", "take")
    assert "pkey_free" in older.passed_over.reason
    events.clear()
    with pytest.raises(UnavailableError, match=r"pkey_free.*no source is published"):
        gather("a==5")
    assert [each.message for each in events if each.kind == "step"][1:] == []  # no second try
    sdist(folder, "a", "5")
    (built,) = gather("a==5", dry_run=True).packages
    assert (built.action, "pkey_free" in built.reason) == ("build", True)


def test_a_tag_that_claims_too_much_is_backported_too(publish, gather):
    publish("a", "1", KNOWN, "2_17")
    assert actions(gather("a", dry_run=True)) == ["a 1 backport"]
    with pytest.raises(UnavailableError, match=r"GLIBC_2\.25"):
        gather("a", backport=False)


def test_a_recipe_that_must_be_built_still_is(folder, publish, gather):
    publish("catboost", "1.2.10", KNOWN, "2_39")
    sdist(folder, "catboost", "1.2.10")
    assert actions(gather("catboost", profile="occlum", dry_run=True)) == ["catboost 1.2.10 build"]


def test_an_earlier_record_keeps_its_choices(folder, publish, gather, tmp_path):
    wheel(folder, "a", "1")
    publish("a", "2", KNOWN)
    gather("a", backport=False)
    with pytest.raises(InputError, match="only in the lock: --no-backport"):
        gather("a", locked=True)
    record = json.loads((file := tmp_path / "wheels/wheelhouse.json").read_text())
    record["request"].remove("--no-backport")  # as the releases without the option wrote it
    file.write_text(json.dumps(record))
    for options in ({}, {"locked": True}):
        assert actions(gather("a", **options)) == ["a 1 take"]
    assert actions(gather("a", lock=file, backport=False, output="other")) == ["a 1 take"]
    assert actions(gather("a", upgrade=True)) == ["a 2 backport"]
    with pytest.raises(InputError, match="only now: --no-backport"):
        gather("a", locked=True, backport=False)


def test_a_set_carries_the_runtime_once_and_comes_out_the_same(publish, gather, context, tmp_path):
    publish("a", "1", CXX, requires=["b", "c"])
    publish("b", "1", CXX)
    publish("c", "1", KNOWN)
    house = gather("a", test=True)
    by_name = {each.name: each for each in house.packages}
    assert (list(by_name), house.actions) == (["a", "b", RUNTIME, "c"], {"backport": 4})
    assert by_name[RUNTIME].required_by == ("a", "b")
    assert by_name["c"].changed == ("c.abi3.so",)
    for listing in ("requirements.txt", "pylock.toml", "sbom.cdx.json"):
        assert (house.folder / listing).read_text().count(by_name[RUNTIME].sha256) == 1
    components = json.loads((house.folder / "sbom.cdx.json").read_text())["components"]
    assert {"name": "buildkit:changed-file", "value": "c.abi3.so"} in components[3]["properties"]
    assert "GCC-exception" in components[2]["licenses"][0]["expression"]
    pip("install", "--no-index", "--find-links=wheels", "--target=site", "a")
    assert list(tmp_path.glob("site/*/libstdc++.so.6"))

    for each in house.packages:  # so that the lock has to make them again
        shutil.rmtree(context.home / "downloads/wheels" / each.sha256)
    offline = replace(context, offline=True)
    again = gather("a", lock=house.folder / "wheelhouse.json", output="again", context=offline)
    assert [it.read_bytes() for it in again.wheels] == [it.read_bytes() for it in house.wheels]

    taken = gather(*house.wheels[:2], house.wheels[3], output="taken")
    assert [it.sha256 for it in taken.packages] == [it.sha256 for it in house.packages]


def test_a_library_may_come_from_an_extra_of_a_required_project(folder, gather, tmp_path):
    tools, user = Tree(tmp_path / "tools"), Tree(tmp_path / "user")
    library = tools.library("tools/libhammer.so.1")
    user.library("user.abi3.so", module("user", KNOWN), library, "-Wl,-rpath,$ORIGIN/tools")
    for each in (
        wheels.wheel(tools, "manylinux_2_17_x86_64", project="part"),
        wheels.wheel(user, "manylinux_2_28_x86_64", project="user", requires=["kit[Two_Parts]"]),
    ):
        each.rename(folder / each.name)
    wheel(folder, "kit", "1", "part ; extra == 'two-parts'", "absent ; extra == 'other'")
    assert actions(gather("user")) == ["kit 1 take", "part 1.0 take", "user 1.0 backport"]


def test_with_needs_a_test_command(gather):
    with pytest.raises(InputError, match="--with installs packages for --test-command"):
        gather("a", test_requirements=["pytest"])


def test_a_bundled_library_keeps_a_version_that_glibc_has_too(folder, gather, tree):
    script = tree.write("../own.map", "GLIBC_2.25 { own; };")
    own = tree.library(
        "a.libs/libown.so", "int own() { return 7; }", f"-Wl,--version-script={script}"
    )
    source = module("a", f"{KNOWN} int own(); int use_own() {{ return own(); }}")
    tree.library("a.abi3.so", source, "-fno-stack-protector", own, f"{RPATH}$ORIGIN/a.libs")
    built = wheels.wheel(tree, "manylinux_2_28_x86_64", project="a", abi="cp39-abi3")
    built.rename(folder / built.name)
    (backported,) = gather("a").wheels
    needs = wheel_binaries(backported)["a.abi3.so"].version_needs
    assert [it.library for it in needs if it.version == "GLIBC_2.25"] == ["libown.so"]


def test_a_backport_is_made_once(publish, gather, context):
    events = []
    publish("a", "1", f'{KNOWN} const char *unseen = "{uuid4()}";')
    listening = replace(context, listener=events.append)
    first, again = (gather("a", output=it, context=listening) for it in ("wheels", "again"))
    assert [it.message for it in events].count("Backporting a 1") == 1
    assert first.packages == again.packages


def test_a_part_of_glibc_is_not_said_to_be_had_with_a_folder(tree, tmp_path, context):
    source = "void _ZGVbN2v_sin(void); void use(void) { _ZGVbN2v_sin(); }"
    tree.library("a.abi3.so", module("a", source), "-lmvec")
    built = wheels.wheel(tree, "manylinux_2_28_x86_64", project="a", abi="cp39-abi3")
    with pytest.raises(CheckFailedError, match=r"libmvec.*\n.*rebuild") as refusal:
        repair_wheel(built, tmp_path / "out", profile="manylinux_2_17", context=context)
    assert "-L" not in str(refusal.value)
