"""A set from a uv project: its lock as it stands, or else its [tool.uv] table."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

from buildkit import BuildkitError, InputError
from tests.index.conftest import extra
from tests.support.applications import commit, library, project, releases, uv_lock, write
from tests.support.indexes import wheel
from tests.support.web import SECRET, files_with_secret, needs_login

__all__ = ["extra"]


@pytest.fixture
def workspace(make, index):
    """A locked workspace with a member, a path, a repository, a fork, an override and conflicts."""
    for name in ("base", "forked", "variant"):
        wheel(index.folder, name, "1.0"), wheel(index.folder, name, "2.0")
    for name in ("gui", "checker", "win"):
        wheel(index.folder, name)
    wheel(index.folder, "old", "1.0", "base<2", "gui", "win; sys_platform == 'win32'")
    for name in ("member", "shared", "tagged"):  # strangers
        wheel(index.folder, name, "9.0")
    library("apps/member", "shared")
    library("my libs/shared")
    commit(repository := library("repositories/tagged"), "v1")
    tables = f"""
        [project.optional-dependencies]
        one = ["variant==1.0"]
        two = ["variant==2.0"]
        [dependency-groups]
        dev = ["checker"]
        [tool.uv]
        override-dependencies = ["base==2.0"]
        exclude-dependencies = ["gui"]
        conflicts = [[{{ extra = "one" }}, {{ extra = "two" }}]]
        workspace.members = ["apps/*"]
        [tool.uv.sources]
        member = {{ workspace = true }}
        shared = {{ path = "my libs/shared" }}
        tagged = {{ git = "{repository.as_uri()}", tag = "v1" }}
    """
    forks = ("forked<2; python_version < '3.12'", "forked>=2; python_version >= '3.12'")
    write({"pyproject.toml": project("member", "old", "tagged", *forks, more=tables)})
    uv_lock()


def from_index(releases):
    return [each for each in releases if each.split()[0] not in ("member", "shared", "tagged")]


def test_a_lock_is_taken_as_it_stands(workspace, make, read, index):
    wheel(index.folder, "old", "3.0")
    house = make(requirement_files=["uv.lock"], dry_run=True)
    assert from_index(releases(house)) == ["base 2.0", "forked 1.0", "old 1.0"]
    origins = {each.name: each.origin.address for each in house.packages}
    assert (origins["member"], origins["shared"]) == ("apps/member", "my libs/shared")
    assert origins["tagged"].startswith("git+") and not origins["tagged"].endswith("v1")
    assert not [each for each in house.request if str(Path.cwd()) in each]
    other = from_index(read("pyproject.toml[two,dev]", python="3.12"))
    assert other == ["base 2.0", "checker 1.0", "forked 2.0", "old 1.0", "variant 2.0"]
    assert read("apps/member") == ["shared 0.1"]
    with pytest.raises(InputError, match="incompatible"):
        read("uv.lock[one,two]")
    with pytest.raises(InputError, match="no extra or dependency group 'tow'"):
        read("uv.lock[tow]")


def test_without_the_lock_the_table_gives_the_same_set(workspace, read):
    locked = read("pyproject.toml[one]")
    Path("uv.lock").unlink()
    resolved = read("pyproject.toml[one]")
    assert from_index(resolved) == from_index(locked)
    assert {"member 0.1", "shared 0.1"} <= set(resolved) and "tagged 9.0" not in resolved


def test_a_stale_lock_is_noticed(workspace, read):
    edits = [
        ("pyproject.toml", '"old"', '"old>1"', "old"),
        ("pyproject.toml", '"old",', "", "old"),
        ("pyproject.toml", '"old"', '"old[more]"', "old"),
        ("pyproject.toml", '"old"', "\"old; os_name == 'nt'\"", "old"),
        ("pyproject.toml", '"v1"', '"v2"', "tagged"),
        ("pyproject.toml", "base==2.0", "base==1.0", "base"),
        ("pyproject.toml", '["gui"]', "[]", "exclude-dependencies"),
        ("pyproject.toml", "variant==1.0", "variant<2", "variant"),
        ("pyproject.toml", '"checker"', '"checker", "gui"', "gui"),
        ("apps/member/pyproject.toml", '"shared"', '"shared", "gui"', "gui"),
        ("pyproject.toml", 'name = "app"', 'name = "renamed"', "lacks the project renamed"),
        ("my libs/shared/pyproject.toml", "dependencies = []", 'dependencies = ["gui"]', "gui"),
    ]
    for file, old, new, named in edits:
        write({file: (text := Path(file).read_text()).replace(old, new)})
        with pytest.raises(InputError, match=f"(?s)out of date.*{named}.*uv lock"):
            read("pyproject.toml[dev]")
        write({file: text})
    library("apps/added")
    with pytest.raises(InputError, match="lacks the project added"):
        read("uv.lock")


@pytest.mark.parametrize("is_locked", [True, False])
def test_a_root_that_is_no_project_stands_for_its_members(read, index, is_locked):
    wheel(index.folder, "leaf")
    library("packages/packaged")
    write({"packages/service/pyproject.toml": project("leaf", name="service")})
    write({"pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]'})
    if is_locked:
        uv_lock()
    assert read("pyproject.toml") == ["leaf 1.0", "packaged 0.1"]


def test_the_lock_brings_a_packaged_project_and_its_pyproject_does_not(read, make, index):
    wheel(index.folder, "leaf")
    uv_lock(library("app", "leaf"))
    wheel(index.folder, "leaf", "2.0")
    assert read("app/uv.lock") == ["app 0.1", "leaf 1.0"]
    assert read("app") == ["leaf 1.0"]
    both = make("./app", requirement_files=["app"], dry_run=True)
    assert releases(both) == ["app 0.1", "leaf 1.0"]


def test_a_set_without_an_excluded_package_can_be_read_again(make, read, index):
    wheel(index.folder, "old", "1.0", "gui")
    scoped = '{ package = { name = "old" }, dependencies = ["gui"] }'
    write({"pyproject.toml": project("old", more=f"[tool.uv]\nexclude-dependencies = [{scoped}]")})
    with pytest.raises(InputError, match="uv lock"):
        read(".")
    write({"pyproject.toml": project("old", more='[tool.uv]\nexclude-dependencies = ["gui"]')})
    make(requirement_files=["."], output="first")
    assert read("first/requirements.txt") == read("first/pylock.toml") == ["old 1.0"]


def test_a_locked_file_must_have_its_hash(read, index):
    path = wheel(index.folder, "leaf")
    write({"pyproject.toml": project("leaf")})
    write({index.folder / "leaf/index.html": f'<a href="{path.name}#sha256={digest(path)}">x</a>'})
    uv_lock()
    assert read("uv.lock") == ["leaf 1.0"]
    write({"uv.lock": Path("uv.lock").read_text().replace(digest(path), "0" * 64)})
    with pytest.raises(BuildkitError, match=r"hash|Checksum mismatch"):
        read("uv.lock")


@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml"])
def test_pips_index_supplies_a_locked_file_only_if_it_is_the_same(
    make, index, extra, monkeypatch, lock
):
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    path = wheel(extra.folder, "own", text="# ours")
    write({extra.folder / "own/index.html": f'<a href="{path.name}#sha256={digest(path)}">x</a>'})
    write({"pyproject.toml": project("own")})
    with monkeypatch.context() as patch:
        patch.setenv("PIP_INDEX_URL", extra.url)
        uv_lock()
    export = ["export", "--frozen", "--offline", "--no-cache", "--quiet", "-o", "pylock.toml"]
    subprocess.run([find_uv_bin(), *export], check=True)

    def server():
        (package,) = make(requirement_files=[lock], dry_run=True).packages
        return package.origin.address.partition("/own/")[0]

    namesake = wheel(index.folder, "own", text="# a stranger's")
    assert server() == extra.url
    shutil.copy(path, namesake)
    assert server() == index.url


@pytest.mark.parametrize("is_locked", [True, False])
def test_the_login_in_a_sources_address_is_not_stored(make, index, private, is_locked):
    index.interfere = needs_login
    url = f"{index.with_login()}/own/{wheel(index.folder, 'own').name}"
    write({"pyproject.toml": project("own", more=f'[tool.uv.sources]\nown.url = "{url}"')})
    if is_locked:
        uv_lock()
    house = make(requirement_files=["."])
    assert releases(house) == ["own 1.0"]
    assert files_with_secret(private.home) + files_with_secret(house.folder) == []


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


ELSEWHERE = '[tool.uv.sources]\nShared_Lib = { path = "libs/shared-lib" }'
ONLY_FOR = '[tool.uv.sources.shared-lib]\npath = "libs/shared-lib"\n'


@pytest.mark.parametrize(
    ("text", "chosen", "expected"),
    [
        (project("shared-lib>=5", more=ELSEWHERE), "", "0.1"),
        (project("middle", more=ELSEWHERE), "", "0.1"),
        (project("shared-lib", more=ONLY_FOR + "marker = 'os_name == \"nt\"'"), "", "9.0"),
        *(
            (project("shared-lib", more=f'{tables}\n{ONLY_FOR}{kind} = "My_GPU"'), chosen, expected)
            for kind, tables in (
                ("extra", '[project.optional-dependencies]\nmy_gpu = []\nall = ["app[my-gpu]"]'),
                ("group", '[dependency-groups]\nmy_gpu = []\nall = [{include-group = "my-gpu"}]'),
            )
            for chosen, expected in (("", "9.0"), ("[all]", "0.1"))
        ),
    ],
)
def test_a_source_is_followed_where_it_applies(read, index, text, chosen, expected):
    wheel(index.folder, "shared-lib", "9.0"), wheel(index.folder, "middle", "1", "shared-lib")
    library("libs/shared-lib")
    write({"pyproject.toml": text})
    assert f"shared-lib {expected}" in read(f"pyproject.toml{chosen}")


def test_the_sources_of_a_required_folder_and_of_its_dependencies_are_followed(make, index):
    wheel(index.folder, "inner", "9.0"), wheel(index.folder, "outer", "9.0")
    library("inner")
    library("outer", "inner", more='[tool.uv.sources]\ninner = { path = "../inner" }')
    library("app", "outer", more='[tool.uv.sources]\nouter = { path = "../outer" }')
    assert releases(make("./app", dry_run=True)) == ["app 0.1", "inner 0.1", "outer 0.1"]


def test_a_source_that_leads_nowhere_stops_only_a_set_that_needs_it(read, index):
    wheel(index.folder, "leaf"), wheel(index.folder, "member")
    table = "[tool.uv.sources]\nmember = { workspace = true }"
    write({"pyproject.toml": project("leaf", more=table)})
    assert read("pyproject.toml") == ["leaf 1.0"]
    write({"pyproject.toml": project("member", more=table)})
    with pytest.raises(InputError, match=r"member: the workspace, .* no such member"):
        read("pyproject.toml")


@pytest.mark.parametrize("is_locked", [True, False])
@pytest.mark.parametrize("is_explicit", [True, False])
def test_a_projects_index_wins_over_a_newer_namesake(
    make, index, extra, private, monkeypatch, is_explicit, is_locked
):
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    monkeypatch.setenv("UV_INDEX_OUR_TEAM_USERNAME", "team")
    monkeypatch.setenv("UV_INDEX_OUR_TEAM_PASSWORD", SECRET)
    extra.interfere = needs_login
    wheel(index.folder, "own", "9.0"), wheel(index.folder, "both", "2.0")
    wheel(extra.folder, "own", "1.0"), wheel(extra.folder, "both", "1.0")
    table = f'[[tool.uv.index]]\nname = "our-team"\nurl = "{extra.url}"\n'
    table += 'explicit = true\n[tool.uv.sources]\nown = { index = "our-team" }' * is_explicit
    write({"pyproject.toml": project("own", "both", more=table)})
    if is_locked:
        uv_lock()
    house = make(requirement_files=["pyproject.toml"])
    assert releases(house) == [f"both {2.0 if is_explicit else 1.0}", "own 1.0"]
    assert files_with_secret(private.home) + files_with_secret(house.folder) == []


@pytest.mark.parametrize("is_locked", [True, False])
def test_a_flat_index_moves_with_its_project(make, index, monkeypatch, is_locked):
    wheel(index.folder, "own", "9.0"), wheel(Path("one/vendor").absolute(), "own")
    table = '[[tool.uv.index]]\nname = "vendor"\nurl = "vendor/own"\nformat = "flat"'
    write({"one/pyproject.toml": project("own", more=table)})
    monkeypatch.chdir("one")
    if is_locked:
        uv_lock()
    assert releases(make(requirement_files=["."])) == ["own 1.0"]
    monkeypatch.chdir(shutil.copytree(".", "../two"))
    shutil.rmtree("../one")
    assert releases(make(requirement_files=["."], locked=True)) == ["own 1.0"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ('constraint-dependencies = ["leaf<2", "unused"]', ["leaf 1.0", "top 1.0"]),
        ("override-dependencies = [\"leaf; os_name == 'nt'\"]", ["top 1.0"]),
        ('prerelease = "allow"', ["leaf 3.0rc1", "top 1.0"]),
    ],
)
def test_settings_for_the_resolution(read, index, setting, expected):
    wheel(index.folder, "top", "1.0", "leaf")
    for version in ("1.0", "2.0", "3.0rc1"):
        wheel(index.folder, "leaf", version)
    write({"pyproject.toml": project("top", more=f"[tool.uv]\n{setting}")})
    assert read("pyproject.toml") == expected


@pytest.mark.parametrize(
    "files",
    [
        {"uv.lock": ""},
        {"uv.lock": "version = 1\npackage = 3"},
        {"uv.lock": "version = 99\n[[package]]\nname = 'x'"},
        {"pyproject.toml": project("leaf", more="[tool.uv]\nsources = 3")},
        {"pyproject.toml": project("leaf", more="[tool.uv.sources]\nleaf = {}")},
        {"pyproject.toml": project("leaf", more="[tool.uv]\noverride-dependencies = [3]")},
    ],
)
def test_a_malformed_file_is_named(read, files):
    write(files)
    with pytest.raises(InputError, match=next(iter(files))):
        read(*files)


@pytest.mark.parametrize("is_locked", [True, False])
def test_every_kind_of_source_gives_the_same_with_a_fresh_lock(
    make, index, extra, monkeypatch, is_locked
):
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    for name in ("by-marker", "by-extra", "replaced"):
        wheel(index.folder, name, "9.0"), wheel(extra.folder, name, "1.0+cpu")
    wheel(index.folder, "top", "1.0", "replaced")
    remote, local = wheel(extra.folder, "remote"), wheel(Path("vendor").absolute(), "local")
    library("libs/replaced")
    library("repository/inner"), library("repository/named")
    commit(repository := Path("repository").absolute(), "v1")
    tables = f"""
        [project.optional-dependencies]
        cpu = ["By_Extra>=1"]
        gpu = ["By_Extra>=1"]
        [tool.uv]
        conflicts = [[{{ extra = "cpu" }}, {{ extra = "gpu" }}]]
        override-dependencies = ["replaced"]
        index = [{{ name = "cpu", url = "{extra.url}", explicit = true }}]
        [tool.uv.sources]
        by-marker = [{{ index = "cpu", marker = "sys_platform == 'linux'" }}]
        by-extra = [{{ index = "cpu", extra = "cpu" }}]
        replaced = {{ path = "libs/replaced", editable = true }}
        remote = {{ url = "{extra.url}/remote/{remote.name}" }}
        local = {{ path = "vendor/local/{local.name}" }}
        inner = {{ git = "{repository.as_uri()}", rev = "v1", subdirectory = "inner" }}
    """
    named = f"named @ git+{repository.as_uri()}@v1#subdirectory=named"
    wanted = ("by-marker>=1", "top", "remote", "local", "inner", named)
    write({"pyproject.toml": project(*wanted, more=tables)})
    if is_locked:
        uv_lock()
    for chosen, version in (("cpu", "1.0+cpu"), ("gpu", "9.0")):
        house = make(requirement_files=[f".[{chosen}]"], dry_run=True)
        assert releases(house) == [
            *(f"by-extra {version}", "by-marker 1.0+cpu", "inner", "local 1.0", "named"),
            *("remote 1.0", "replaced 0.1", "top 1.0"),
        ]


TEAM = '[[tool.uv.index]]\nname = "team"\nurl = "TEAM"\n'
VIRTUAL = '[tool.uv.workspace]\nmembers = ["service"]\n[tool.uv.sources]\nservice.workspace = true'


@pytest.mark.parametrize(
    ("wanted", "tables", "expected"),
    [
        (
            "own",
            f"{TEAM}explicit = true\n[tool.uv.sources.own]\nindex = 'team'\n"
            """marker = "extra == 'cpu'\"""",
            "own 1.0",
        ),
        ("own", f'[tool.uv]\nindex-strategy = "unsafe-first-match"\n{TEAM}', "own 1.0"),
        ("own", f'[tool.uv]\nfind-links = ["vendor/own"]\n{TEAM}', "own 2.0"),
        ("own", '[tool.uv]\nno-sources-package = ["Own"]\nsources.own.path = "gone"', "own 9.0"),
        ("lib", f'{TEAM}default = true\n[tool.uv.sources]\nlib.path = "lib"', "lib 0.1, own 1.0"),
        ("service[more]", VIRTUAL, "leaf 1.0, own 9.0"),
        ("lib", '[tool.uv.sources]\nlib = { path = "lib", package = false }', "own 9.0"),
    ],
)
def test_the_table_gives_what_uv_locks(read, index, extra, monkeypatch, wanted, tables, expected):
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    wheel(index.folder, "own", "9.0"), wheel(index.folder, "leaf"), wheel(extra.folder, "own")
    wheel(Path("vendor").absolute(), "own", "2.0")
    library("lib", "own", more=f'[[tool.uv.index]]\nurl = "{index.url}"\ndefault = true')
    service = 'optional-dependencies.more = ["leaf"]\n[tool.uv]\npackage = false'
    write({"service/pyproject.toml": project("own", name="service", more=service)})
    tables = f'optional-dependencies.cpu = ["{wanted}"]\n{tables.replace("TEAM", extra.url)}'
    write({"pyproject.toml": project(more=tables)})
    assert ", ".join(read(".[cpu]")) == expected
    if "default" in tables:
        monkeypatch.delenv("PIP_INDEX_URL")  # uv would let it win over the table
    uv_lock()
    assert ", ".join(read(".[cpu]")) == expected


def test_an_explicit_default_index_leaves_none_for_other_packages(read, index, extra):
    wheel(index.folder, "own", "9.0")
    table = f"{TEAM.replace('TEAM', extra.url)}explicit = true\ndefault = true"
    write({"pyproject.toml": project("own", more=table)})
    with pytest.raises(BuildkitError, match="no index knows it"):
        read(".")


@pytest.mark.parametrize("is_source", [True, False])
def test_a_repositorys_login_comes_from_the_project(make, index, private, is_source):
    """uv leaves it out of the lock."""
    commit(repository := library(index.folder / "tagged"), "v1")
    subprocess.run(["git", "update-server-info"], cwd=repository, check=True)
    index.interfere = lambda request: "tagged" in request.path and needs_login(request)
    url = f"{index.with_login()}/tagged/.git"
    table = f'[tool.uv.sources]\ntagged = {{ git = "{url}", tag = "v1" }}' * is_source
    wanted = "tagged" if is_source else f"tagged @ git+{url}@v1"
    write({"pyproject.toml": project(wanted, more=table)})
    uv_lock()
    assert SECRET not in Path("uv.lock").read_text()
    request = make(requirement_files=["uv.lock"], dry_run=True).request
    assert SECRET not in str(request)
    assert any("git+http://****@" in each for each in request)
