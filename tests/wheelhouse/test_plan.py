"""Which release each package gets, and how, on an index on loopback."""

import json
import shutil
from dataclasses import replace

import pytest

from buildkit import InputError, UnavailableError
from buildkit.core.files import file_digest
from buildkit.wheelhouse.record import PassedOver
from tests.support import wheels
from tests.support.indexes import sdist, wheel
from tests.support.projects import write_tree
from tests.support.web import SECRET, Answer, needs_login, serving

NEW = "py3-none-manylinux_2_28_x86_64"
TOO_NEW = "its wheels need glibc 2.28"


def release(index, name, version, *requires):
    """One that must be built for glibc 2.17."""
    wheel(index.folder, name, version, *requires, tag=NEW)
    return sdist(index.folder, name, version)


def test_a_recent_wheel_beats_a_build_unless_the_user_says_otherwise(index, plan):
    wheel(index.folder, "a", "1.0")
    source = release(index, "a", "1.1", "b")
    wheel(index.folder, "b")
    assert plan("a")["a 1.0 take"].passed_over == PassedOver("1.1", TOO_NEW)
    assert not any(each.path.endswith(source.name) for each in index.requests)
    pinned = plan("a==1.1")
    assert pinned["a 1.1 build"].reason == TOO_NEW
    assert pinned["b 1.0 take"].required_by == ("a",)
    assert plan("a", newest=True).keys() == pinned.keys()
    assert plan("a", build=["A"])["a 1.1 build"].reason == "--build names it"
    assert plan("a<1.1")["a 1.0 take"].passed_over is None


def test_an_old_wheel_does_not(index, plan):
    wheel(index.folder, "a", "3.3")
    for minor in range(7):
        release(index, "a", f"4.{minor}")
    assert "the last release with a fitting wheel is 3.3" in plan("a")["a 4.6 build"].reason
    assert list(plan("a<4.2")) == list(plan(text="a\n--prefer-binary")) == ["a 3.3 take"]


@pytest.mark.parametrize(("year", "expected"), [(2020, "a 2 build"), (2024, "a 1 take")])
def test_age_goes_by_date_where_the_index_tells_it(index, plan, year, expected):
    dated = {wheel(index.folder, "a", "1"): year, sdist(index.folder, "a", "2"): 2025}
    files = [{"url": it.name, "upload-time": f"{dated[it]}-01-01T00:00:00Z"} for it in dated]
    kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
    page = Answer(200, json.dumps({"files": files}).encode(), kind)
    index.interfere = lambda request: page if request.path == "/a/" else None
    assert list(plan("a")) == [expected]


def test_a_parent_steps_back_to_spare_a_build_but_not_far(index, plan):
    wheel(index.folder, "core", "1")
    release(index, "core", "2")
    wheel(index.folder, "top", "1.0", "core==1")
    wheel(index.folder, "top", "1.1", "core==2")
    near = plan("top")
    assert list(near) == ["core 1 take", "top 1.0 take"]
    assert near["top 1.0 take"].passed_over == PassedOver("1.1", "it needs core==2")
    assert list(plan("top==1.1")) == ["core 2 build", "top 1.1 take"]
    for minor in range(2, 8):
        wheel(index.folder, "top", f"1.{minor}", "core==2")
    assert list(plan("top")) == ["core 2 build", "top 1.7 take"]


def test_one_needed_build_brings_no_others(index, plan):
    for name in ("a", "b"):
        wheel(index.folder, name, "1")
        release(index, name, "2")
    wheel(index.folder, "eager", "1", "b")
    wheel(index.folder, "eager", "2", "b>=2")
    wheel(index.folder, "top", "1.0", "eager")
    for minor in range(1, 8):
        wheel(index.folder, "top", f"1.{minor}", "a>=2", "eager")
    assert list(plan("top")) == ["a 2 build", "b 1 take", "eager 1 take", "top 1.7 take"]


def test_markers_extras_and_tags_are_the_targets(index, plan, events):
    needs = ["arm ; platform_machine == 'aarch64'", "old ; python_version < '3.13'"]
    wheel(index.folder, "top", "1", *needs, "more ; extra == 'more'")
    wheel(index.folder, "arm", tag="cp313-cp313-manylinux_2_28_aarch64")
    wheel(index.folder, "more")
    text = "Top[more,typo]\nwindows ; os_name == 'nt'"
    found = plan(text=text, profile="manylinux_2_28-aarch64", python="3.13")
    assert list(found) == ["arm 1.0 take", "more 1.0 take", "top 1 take"]
    assert [each.message for each in events if each.kind == "warning"] == [
        "top 1 requires nothing for an extra 'typo'."
    ]


def test_python_3_7_has_an_abi_tag_of_its_own(index, plan):
    wheel(index.folder, "a", tag="cp37-cp37m-manylinux_2_17_x86_64")
    assert list(plan("a", python="3.7")) == ["a 1.0 take"]


def test_an_older_sdist_has_its_requirements_in_another_file(index, plan, tmp_path):
    listed = "b\n\n[:python_version < '3']\nabsent\n\n[test]\nabsent\n"
    files = {"PKG-INFO": "Name: a\nVersion: 1\n", "a.egg-info/requires.txt": listed, "setup.py": ""}
    write_tree(tmp_path / "a-1", files)
    shutil.make_archive(index.folder / "a/a-1", "gztar", tmp_path, "a-1")
    wheel(index.folder, "b")
    assert list(plan("a")) == ["a 1 build", "b 1.0 take"]


def test_an_extra_and_a_group_may_share_a_name_and_must_be_lists(index, plan, tmp_path):
    wheel(index.folder, "a")
    wheel(index.folder, "b")
    text = 'project.optional-dependencies.dev = ["a"]\ndependency-groups.dev = {}'
    (file := tmp_path / "pyproject.toml").write_text(text.format('["b"]'))
    assert list(plan(requirement_files=[f"{file}[dev]"])) == ["a 1.0 take", "b 1.0 take"]
    file.write_text(text.format('"b"'))
    with pytest.raises(InputError, match="'dev' must be a list"):
        plan(requirement_files=[f"{file}[dev]"])


def test_every_obstacle_is_told_at_once(index, plan):
    wheel(index.folder, "closed", tag=NEW)
    wheel(index.folder, "other-python", tag="cp312-cp312-manylinux2014_x86_64")
    wheel(index.folder, "alpine", tag="py3-none-musllinux_1_2_x86_64")
    wheel(index.folder, "top", "1", "other-python", "alpine")
    for version in "12":
        wheel(index.folder, "shared", version)
        wheel(index.folder, f"wants{version}", "1", f"shared=={version}")
    with pytest.raises(UnavailableError) as raised:
        plan(text="typo\nclosed\ntop\nwants1\nwants2\nplain==9\n")
    for words in (
        "- typo (requirements.txt:1): no index knows it",
        f"- closed (requirements.txt:2): {TOO_NEW}, and no source is published",
        "- other-python, which top needs: it has no wheel for Python 3.11",
        "- alpine, which top needs: it has no wheel for glibc on x86_64",
        "- the requirements on shared conflict:\n",
        "    wants1 1 needs shared==1\n    wants2 1 needs shared==2",
    ):
        assert words in raised.value.cause


def test_hashes_choose_the_file_and_cover_everything(index, plan):
    good, source = wheel(index.folder, "a", "1", "b"), sdist(index.folder, "a", "1")
    b = f"b==1.0 --hash=sha256:{file_digest(wheel(index.folder, 'b'))}\n"
    assert "a 1 take" in plan(text=f"{b}a==1 --hash=sha256:{file_digest(good)}")
    assert "a 1 build" in plan(text=f"{b}a==1 --hash=sha256:{file_digest(source)}")
    with pytest.raises(UnavailableError, match=r"has none of the given hashes(.|\n)*--ignore-h"):
        plan(text=f"{b}a==1 --hash=sha256:{'0' * 64}")
    with pytest.raises(UnavailableError, match=r"b 1\.0, which a needs, has no hash"):
        plan(text=f"a==1 --hash=sha256:{file_digest(good)}")
    assert "a 1 take" in plan(text=f"a==1 --hash=sha256:{'0' * 64}", ignore_hashes=True)


def test_a_files_options(index, plan, make, tmp_path):
    wheel(index.folder, "a", "1")
    sdist(index.folder, "a", "1")
    wheel(index.folder, "a", "2rc1")
    assert list(plan(text="--no-binary :all:\na")) == ["a 1 build"]
    assert list(plan(text="--pre\na")) == ["a 2rc1 take"]
    with serving(tmp_path / "ours") as ours:
        ours.interfere = needs_login
        wheel(ours.folder, "a", "3")
        (package,) = make(text=f"--index-url {ours.with_login()}\na").packages
    assert package.origin.address.endswith("/a/a-3-py3-none-any.whl")
    assert SECRET not in (tmp_path / "wheels/wheelhouse.json").read_text()


def test_wheels_and_projects_given_by_their_place(index, plan, tmp_path):
    wheel(index.folder, "a", "9")
    wheel(index.folder, "b")
    far = wheel(index.folder / "elsewhere", "c")
    own = wheel(tmp_path, "a", "1", f"c @ {index.url}/elsewhere/c/{far.name}")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "2"\ndependencies = ["a"]\n'
        'optional-dependencies = { web = ["b"], dev = ["absent"] }'
    )
    assert list(plan("./app[web]", own)) == ["a 1 take", "app 2 build", "b 1.0 take", "c 1.0 take"]
    assert list(plan(requirement_files=["app/pyproject.toml[web]"])) == ["a 9 take", "b 1.0 take"]
    with pytest.raises(InputError, match=r"no extra or dependency group 'wbe'\.\nDid you mean"):
        plan(requirement_files=["app[wbe]"])


def test_a_pylock_is_followed_by_its_hashes_and_markers(index, plan, tmp_path):
    old, source = wheel(index.folder, "a", "1"), release(index, "b", "1")
    wheel(index.folder, "a", "2")

    def file(path):
        where = f"{index.url}/{path.parent.name}/{path.name}"
        return f'{{ url = "{where}", hashes = {{ sha256 = "{file_digest(path)}" }} }}'

    (tmp_path / "pylock.toml").write_text(
        'lock-version = "1.0"\ncreated-by = "test"\nrequires-python = ">=3.11"\n'
        f'[[packages]]\nname = "a"\nversion = "1"\nwheels = [{file(old)}]\n'
        f'[[packages]]\nname = "b"\nversion = "1"\nsdist = {file(source)}\n'
        f'[[packages]]\nname = "a"\nversion = "1"\nwheels = [{file(old)}]\n'
        "marker = \"sys_platform == 'win32'\"\n"
    )
    assert list(plan(requirement_files=["pylock.toml"])) == ["a 1 take", "b 1 build"]
    with pytest.raises(InputError, match=r"pylock.toml needs Python >=3\.11, not 3\.10"):
        plan(requirement_files=["pylock.toml"], python="3.10")


def test_a_recipe_knows_when_the_published_wheel_will_not_do(index, plan):
    for name, version in (("catboost", "1.2.10"), ("xgboost", "3.2.0")):
        wheel(index.folder, name, version)
        sdist(index.folder, name, version)
    sdist(index.folder, "catboost", "1.2.11")
    found = plan("catboost", "xgboost", profile="occlum")
    assert list(found) == ["catboost 1.2.10 build", "xgboost 3.2.0 take"]
    assert "need /proc/self/statm and getrusage" in found["catboost 1.2.10 build"].reason
    assert found["catboost 1.2.10 build"].passed_over.reason == "the recipe does not know it"
    assert list(plan("xgboost", compute="8.6")) == ["xgboost 3.2.0 build"]


def publish(index, tree):
    (index.folder / "p").mkdir(exist_ok=True)
    built = wheels.wheel(tree, "manylinux_2_17_x86_64")
    built.rename(index.folder / "p" / built.name)


def test_a_wheel_that_repair_can_fix(index, make, tree):
    tree.library("p/libp.so", "int f(void) { return 1; }", "-Wl,-z,execstack")
    publish(index, tree)
    house = make("p")
    (package,) = house.packages
    assert (package.action, bool(package.changes)) == ("repair", True)
    assert package.sha256 != package.origin.sha256
    assert wheels.verdict(house.wheels[0], profile="manylinux_2_17") == []


def test_a_wheel_beyond_repair(index, plan, tree, outside):
    tree.library("p/libp.so", "int f(void) { return 1; }", outside.library("libgone.so.1"))
    publish(index, tree)
    with pytest.raises(UnavailableError, match=r"fails the audit: libp\.so .*libgone\.so\.1"):
        plan("p")
    assert list(plan("p", provided=["libgone.so.1"])) == list(plan("p", take=["p"]))
    sdist(index.folder, "p", "1.0")
    assert "libgone" in plan("p")["p 1.0 build"].reason
    wheel(index.folder, "p", "0.9")
    assert "libgone" in plan("p")["p 0.9 take"].passed_over.reason


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((), {}, "No requirement was given"),
        ((), {"text": "# nothing\n"}, "requirements.txt holds no requirement"),
        (("requirements.txt",), {"text": "a"}, "Write -r requirements.txt"),
        ((), {"requirement_files": ["gone.txt"]}, "Cannot read .*gone.txt"),
        (("a",), {"build": ["aa"]}, "--build names aa, which is not in the set"),
        (("a",), {"upgrade": True, "locked": True}, "contradict"),
    ],
)
def test_bad_input(index, plan, arguments, options, words):
    wheel(index.folder, "a")
    with pytest.raises(InputError, match=words):
        plan(*arguments, **options)


def test_a_dry_run_writes_nothing_and_offline_asks_nobody(index, plan, private, tmp_path):
    wheel(index.folder, "a")
    with pytest.raises(UnavailableError, match="--offline forbids"):
        plan("a", context=replace(private, offline=True))
    assert not index.requests
    assert plan("a") and not (tmp_path / "wheels").exists()
