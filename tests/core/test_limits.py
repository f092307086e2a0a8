"""Text inputs beyond the limits are refused with exit code 2, and large real ones are read."""

from pathlib import Path

import pytest

from buildkit import InputError, load_profile, make_wheelhouse
from tests.index.conftest import index, private
from tests.support.indexes import wheel

__all__ = ["index", "private"]

LISTS = "[" * 5000 + "]" * 5000


@pytest.fixture
def plan(index, private, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*requirements, **options):
        options |= {"python": "3.11", "dry_run": True, "context": private}
        house = make_wheelhouse(requirements, "manylinux_2_17", **options)
        return [each.name for each in house.packages]

    return run


@pytest.mark.parametrize("option", ["requirement_files", "constraint_files"])
def test_an_endless_file(plan, option):
    with pytest.raises(InputError, match="limit of 32 MiB"):
        plan("leaf", **{option: ["/dev/zero"]})


@pytest.mark.parametrize(
    "text",
    [f"a = {LISTS}", f"a = {'[' * 150}{']' * 150}", "a." * 200_000 + "a = 1", f"[{'a.' * 500}a]"],
    ids=["lists", "fewer lists", "key", "table"],
)
def test_deep_toml(plan, text):
    Path("deep.toml").write_text(text)
    with pytest.raises(InputError, match=r"deep\.toml.*100 levels"):
        plan(requirement_files=["deep.toml"])
    with pytest.raises(InputError, match=r"deep\.toml.*100 levels"):
        load_profile("deep.toml")


def test_a_deep_record(plan):
    Path("lock.json").write_text(LISTS)
    with pytest.raises(InputError, match=r"lock\.json.*100 levels"):
        plan("leaf", lock=Path("lock.json"))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a" * 5000, "4,096 characters"),
        ("a " + "--hash=sha256:ab \\\n" * 20_000, "characters for a line"),
        ("\n" * 600_000, "500,000 lines"),
        ("a\n" * 21_000, "20,000 requirements"),
        (f"a; {'(' * 1000}os_name == 'posix'{')' * 1000}", "100 levels"),
    ],
    ids=["requirement", "line", "lines", "requirements", "marker"],
)
def test_a_requirements_file(plan, text, limit):
    Path("r.txt").write_text(text)
    with pytest.raises(InputError, match=rf"r\.txt.*{limit}"):
        plan(requirement_files=["r.txt"])


def test_a_chain_of_requirements_files(plan, index):
    wheel(index.folder, "leaf")
    for number in range(150):
        Path(f"{number}.txt").write_text(f"-r {number - 1}.txt" if number else "leaf")
    assert plan(requirement_files=["100.txt"]) == ["leaf"]
    with pytest.raises(InputError, match="100 levels"):
        plan(requirement_files=["149.txt"])


@pytest.mark.parametrize("folder", ["build #2", "a;b=c", "x; os_name == 'nt'", "set[1]"])
def test_a_sign_in_a_path_is_no_syntax(plan, tmp_path, folder):
    file = wheel(tmp_path / folder, "leaf")
    for given in (file, f"./{file.relative_to(tmp_path)}", f"leaf[x] @ {file} ; os_name != 'nt'"):
        assert plan(given) == ["leaf"]


def test_condas_pip_freeze_is_refused_with_every_such_line(plan):
    lines = ["a @ file:///croot/a_1/work", "leaf==1", "b @ file:///croot/b_1/work"]
    lines += ["c @ file:///C:/c ; os_name == 'nt'"]
    Path("frozen.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match="pip list --format=freeze") as raised:
        plan(requirement_files=["frozen.txt"])
    assert raised.value.cause.splitlines()[1:] == [
        "- frozen.txt:1: a @ /croot/a_1/work",
        "- frozen.txt:3: b @ /croot/b_1/work",
    ]
