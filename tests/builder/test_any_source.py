"""Projects with no recipe: on an index, and in a repository."""

import subprocess
from dataclasses import replace

import pytest

from buildkit import BuildkitError, Context, InputError, UnavailableError, plan_wheel
from buildkit.builder.inputs import fetch_source, lock_key, with_ledger
from buildkit.builder.planning import with_source
from buildkit.records.lockfile import write_lock
from tests.support.builds import OLD_GLIBC, build
from tests.support.elf import tool
from tests.support.indexes import project_files, sdist, wheel
from tests.support.projects import write_tree
from tests.support.web import SECRET, files_with_secret, forget_settings, needs_login, serving


@pytest.fixture
def private(tmp_path, events):
    return Context(home=tmp_path / "a home", listener=events.append)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only index, and a server of repositories."""
    forget_settings(monkeypatch, tmp_path / "user")
    with serving(tmp_path / "site") as served:
        monkeypatch.setenv("PIP_INDEX_URL", served.url)
        yield served


def settled(context, source, **options):
    options = {"python": "3.11", "context": context} | options
    return with_source(context, plan_wheel(source, "manylinux_2_17", **options))


def locked(context, plan, path):
    fetch_source(noting := with_ledger(context, plan), plan)
    write_lock(path, {lock_key(plan): noting.ledger.used})
    return path


def list_releases(site, **attributes):
    """Keys are versions, with "_" for "."."""
    files = {
        sdist(site.folder, "tiny", it[1:].replace("_", ".")): attributes[it] for it in attributes
    }
    links = (f'<a href="{file.name}" {more}>{file.name}</a>' for file, more in files.items())
    (site.folder / "tiny/index.html").write_text("".join(links))


def warnings(events):
    return [each.message for each in events if each.kind == "warning"]


@pytest.mark.parametrize(
    ("source", "python", "version"),
    [
        ("tiny", "3.11", "1.10"),
        ("Tiny", "3.14t", "2.0"),
        ("tiny<1.10", "3.11", "1.9"),
        ("tiny == 1.9.0", "3.11", "1.9"),
        ("tiny==4.0rc1", "3.11", "4.0rc1"),
    ],
)
def test_the_newest_release_that_suits_is_taken(site, private, events, source, python, version):
    newer = 'data-requires-python="&gt;=3.12"'
    list_releases(site, v1_9="", v1_10="", v2_0=newer, v3_0='data-yanked=""', v4_0rc1="")
    assert settled(private, source, python=python).source.selection.version == version
    assert warnings(events) == []


def test_planning_asks_no_index(site, private):
    assert plan_wheel("tiny==1.0", context=private).to_json()["version"] == "1.0"
    assert (site.requests, private.home.exists()) == ([], False)


def test_a_yanked_release_is_warned_of_each_time(site, private, events):
    list_releases(site, v1_0='data-yanked="It leaks."')
    for _ in range(2):
        settled(private, "tiny==1.0")
    assert warnings(events) == ["tiny 1.0 was yanked from the index: It leaks."] * 2
    with pytest.raises(UnavailableError, match="no release of tiny that is not yanked"):
        settled(private, "tiny")


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("tiny", UnavailableError, r"(?s)only wheels of tiny 2\.0.*git\+URL.* is tiny==1\.0\."),
        ("tiny==7", UnavailableError, r"(?s)no release of tiny==7.*1\.0, 2\.0"),
        ("absent", InputError, "no such project"),
        ("xgbost", InputError, "Did you mean 'xgboost'"),
        ("xgbost==1.0", InputError, "no such project"),
        ("tiny[extra]", InputError, "not one release"),
        ("not a name", InputError, "not the name of a project"),
        ("tiny.tar.gz", InputError, "does not exist"),
        ("https://example.org/tiny.git", InputError, r"after 'git\+'"),
        ("git+ftp://example.org/tiny", InputError, "not the address of a repository"),
        ("git+file:///tiny@", InputError, "not the address of a repository"),
        ("git+file:///tiny@--upload-pack=x", InputError, "not a branch"),
        ("git+file:///tiny#subdirectory=../x", InputError, "not inside"),
    ],
)
def test_what_cannot_be_built_is_told_the_way_on(site, private, source, error, message):
    sdist(site.folder, "tiny", "1.0")
    wheel(site.folder, "tiny", "2.0")
    with pytest.raises(error, match=message):
        settled(private, source)


def test_a_recipe_wins_in_any_spelling():
    assert plan_wheel("Llama_cpp.python").source.is_built_in


def test_a_lock_and_offline_keep_the_release(site, private, tmp_path):
    offline = replace(private, offline=True)
    sdist(site.folder, "tiny", "1.0")
    with pytest.raises(UnavailableError, match="--offline forbids"):
        settled(offline, "tiny")
    lock = locked(private, settled(private, "tiny"), tmp_path / "lock")
    sdist(site.folder, "tiny", "2.0")
    assert settled(offline, "tiny").source.selection.version == "1.0"
    assert settled(private, "tiny").source.selection.version == "2.0"
    elsewhere = replace(private, home=tmp_path / "elsewhere")
    assert settled(elsewhere, "tiny", lock=lock).source.selection.version == "1.0"
    other = settled(private, "tiny==2.0", lock=lock)
    with pytest.raises(InputError, match=r"does not match.*tiny 2\.0"):
        fetch_source(with_ledger(private, other), other)


def test_a_lock_pins_an_archive_whose_recipe_has_no_checksum(site, private, tmp_path):
    archive = sdist(site.folder, "tiny", "1.0")
    url = f"{site.url}/{archive.relative_to(site.folder)}"
    recipe = write_tree(
        tmp_path / "r", {"recipe.toml": f'name = "tiny"\nversions."1.0".url = "{url}"'}
    )
    lock = locked(private, settled(private, recipe), tmp_path / "lock")
    archive.write_bytes(sdist(site.folder, "tiny", "2.0").read_bytes())
    elsewhere = replace(private, home=tmp_path / "elsewhere")
    plan = settled(elsewhere, recipe, lock=lock)
    with pytest.raises(BuildkitError, match=r"(?i)sha-?256|checksum"):
        fetch_source(with_ledger(elsewhere, plan), plan)


def git(folder, *arguments):
    settings = ("user.name=t", "user.email=t@example.org", "protocol.file.allow=always")
    command = ["git", *(word for each in settings for word in ("-c", each)), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, text=True, capture_output=True).stdout


def commit(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    for command in ("init -b main", "add .", "commit -m more", "update-server-info"):
        git(folder, *command.split())
    return git(folder, "rev-parse", "HEAD").strip()


def test_each_kind_of_ref(site, private):
    first = commit(folder := site.folder / "tiny", {"n": "1"})
    git(folder, "tag", "-am", "one", "v1.0")
    git(folder, "checkout", "--detach")
    git(folder, "update-ref", "refs/pull/1/head", unmerged := commit(folder, {"n": "3"}))
    git(folder, "checkout", "main")
    second = commit(folder, {"n": "2"})
    git(folder, "branch", "fix/this", first)
    refs = {"": second, "@v1.0": first, "@fix/this": first, f"@{first[:8]}": first}
    for ref, expected in (refs | {"@refs/pull/1/head": unmerged}).items():
        source = settled(private, f"git+{folder.as_uri()}{ref}").source
        assert source.repository.commit == expected
        assert (source.fetched / "n").read_text() == git(folder, "show", f"{expected}:n")
    with pytest.raises(InputError, match=r"(?s)no branch or tag '1\.0'.*mean 'v1\.0'"):
        settled(private, f"git+{folder.as_uri()}@1.0")
    with pytest.raises(UnavailableError, match="Cannot get the commit 0123456"):
        settled(private, f"git+{folder.as_uri()}@0123456")


def test_a_branch_is_followed_unless_locked_or_offline(site, private, tmp_path):
    first = commit(folder := site.folder / "tiny", {"n": "1"})
    source, offline = f"git+{site.url}/tiny/.git@main", replace(private, offline=True)
    with pytest.raises(UnavailableError, match="--offline forbids"):
        settled(offline, source)
    lock = locked(private, settled(private, source), tmp_path / "lock")
    assert site.url not in lock.read_text()
    second = commit(folder, {"n": "2"})
    assert settled(offline, source).source.repository.commit == first
    assert settled(private, source).source.repository.commit == second
    for context in (offline, replace(private, home=tmp_path / "elsewhere")):
        assert (settled(context, source, lock=lock).source.fetched / "n").read_text() == "1"
    other = settled(private, source.removesuffix("@main"), lock=lock)
    with pytest.raises(InputError, match="does not match"):
        fetch_source(with_ledger(private, other), other)


def test_a_new_commit_fetches_and_stores_only_what_is_new(site, private):
    commit(library := site.folder / "library", {"n": "7"})
    commit(folder := site.folder / "tiny", {"n": "1", "gone": ""})
    git(folder, "submodule", "add", f"{site.url}/library/.git", "vendor")
    commit(folder, {})
    first = settled(private, source := f"git+{site.url}/tiny/.git").source.fetched
    objects = [each.relative_to(first) for each in first.glob(".git/**/objects/??/*")]
    commit(library, {"n": "8"})
    git(folder / "vendor", "pull", "--quiet")
    (folder / "gone").unlink()
    commit(folder, {"n": "2"})
    second = settled(private, f"{source}@main").source.fetched
    assert [(second / name).read_text() for name in ("n", "vendor/n")] == ["2", "8"]
    assert (git(second, "status", "--short"), (second / "gone").exists()) == ("", False)
    assert any("modules" in each.parts for each in objects)
    assert all((first / each).samefile(second / each) for each in objects)
    assert (first / "vendor/n").read_text() == "7"


def test_a_checkout_has_the_dates_of_its_commits(site, private):
    commit(folder := site.folder / "tiny", dict.fromkeys(("a.in", "a.out", "z.in", "z.out"), "1"))
    commit(folder, {"a.in": "2"})
    tree = settled(private, f"git+{folder.as_uri()}").source.fetched
    date = {each.name: each.stat().st_mtime for each in tree.iterdir()}
    assert date["a.in"] > date["a.out"] == date["z.in"] == date["z.out"]


def test_a_new_tag_reaches_the_checkout(site, private):
    commit(folder := site.folder / "tiny", {"n": "1"})
    settled(private, source := f"git+file://{folder}@main")
    git(folder, "tag", "2.0")
    assert "2.0" in tool("git", "-C", settled(private, source).source.fetched, "tag")


@pytest.mark.parametrize(
    ("name", "text", "top"),
    [
        ("setup.py", "setup(include_dirs=['../include'])", "."),
        ("Cargo.toml", "core = { path = '../core' }", "."),
        ("Cargo.toml", "version.workspace = true", "."),
        ("setup.py", "# see ../README\nprint('wait...')", "binding"),
    ],
)
def test_a_binding_that_reaches_into_its_repository(tmp_path, name, text, top):
    write_tree(tmp_path, {".git/HEAD": "", "binding/pyproject.toml": "", f"binding/{name}": text})
    assert plan_wheel(tmp_path / "binding").source.local == tmp_path / top


def test_a_login_reaches_submodules_and_is_kept_nowhere(site, private, events):
    commit(site.folder / "library", {"n": "7"})
    commit(folder := site.folder / "tiny", {"python/setup.py": ""})
    git(folder, "submodule", "add", f"{site.url}/library/.git", "vendor")
    commit(folder, {})
    site.interfere = needs_login
    plan = settled(private, f"git+{site.with_login()}/tiny/.git#subdirectory=python")
    assert (plan.source.fetched / "vendor/n").read_text() == "7"
    assert plan.source.project_folder == plan.source.fetched / "python"
    assert not files_with_secret(private.home)
    assert SECRET not in f"{events}{plan.to_json()}{plan.settings.to_json()}"


@pytest.mark.toolchain
def test_a_pure_project_from_a_repository_is_locked_built_and_tested(cli, tmp_path):
    files = project_files(tmp_path / "index", "tiny")
    files["pyproject.toml"] += b"""
        [project]
        name = "tiny"
        version = "1.0"
        [tool.buildkit]
        output = "elsewhere"
        [tool.cibuildwheel]
        test-sources = ["checks"]
        test-command = "python -m checks.it 1.0 && cd {package}/checks && N=2 python it.py 1.02"
    """
    files["tiny.py"] = "raise SystemExit('The source was imported.')"
    files["checks/it.py"] = (
        "import os, sys, tiny\nopen(__file__ + '.ran', 'w').close()\n"
        "print('checked', sys.argv[1])\nassert tiny.VERSION + os.getenv('N', '') == sys.argv[1]"
    )
    commit(folder := tmp_path / "tiny", files)
    source = (f"git+{folder.as_uri()}@main", *OLD_GLIBC)
    assert cli("lock", *source, cwd=tmp_path).returncode == 0
    folder.rename(tmp_path / "gone")

    built = build(cli, *source, "--locked", "--offline", cwd=tmp_path)
    assert (tmp_path / "dist/tiny-1.0-py3-none-any.whl").samefile(tmp_path / built["path"])
    assert built["test"]["output"] == "checked 1.0\nchecked 1.02\n"
    assert "pure Python" in built["stderr"]
    assert "sets 'output', which is ignored" in built["stderr"]

    failing = ("--test-command", "python {project}/checks/it.py '$N; true'", "-o", "other")
    result = cli("wheel", *source, *failing, "--offline", cwd=tmp_path)
    assert result.returncode == 1
    assert "checked $N; true" in result.stderr
    assert not list(tmp_path.glob("other/*"))
