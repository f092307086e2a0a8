"""The manual is complete and current, and its links lead somewhere."""

import re
import runpy
from itertools import product
from pathlib import Path

import pytest
from pydantic import BaseModel

import buildkit
from buildkit.cli.app import app
from buildkit.doctor.checklist import Checklist
from buildkit.recipe.tuning import CudaTuning, Tuning
from tests.upstream.results import with_table

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PAGES += sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))


def manual(page):
    return (ROOT / page).read_text("utf-8")


def prose(page):
    return re.sub(r"^```.*?^```$", "", manual(page), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target} has no #{anchor}"


def test_the_readme_lists_every_page_and_every_command():
    listed = {target for target, _ in links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in listed] == []
    for command in app.registered_commands:
        assert f"`{command.name}`" in manual("README.md")


def test_the_generated_pages_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    for page, current in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert manual(page) == current, "Run: .venv/bin/python docs/generate.py"


def test_every_public_name_is_exported_and_documented():
    for name in buildkit.__all__:
        assert getattr(buildkit, name)
        assert re.search(rf"`{name}\b", manual("docs/reference/python.md")), name


def test_the_table_of_results_is_the_one_that_the_upstream_tests_wrote():
    assert with_table(manual("docs/status.md")) == manual("docs/status.md")


def keys_of(model):
    """Each key with the key of the table that holds it, which is empty at the top."""
    for name, field in model.model_fields.items():
        yield "", name
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from ((table or name, key) for table, key in keys_of(inner))


@pytest.mark.parametrize(
    ("model", "page"),
    [
        (buildkit.Profile, "profiles.md"),
        (buildkit.Recipe, "recipes.md"),
        (Tuning, "recipes.md"),
        (CudaTuning, "recipes.md"),
        (Checklist, "recipes.md"),
    ],
)
def test_every_key_is_documented(model, page):
    """A key must be in a row whose first cell names it, or names the table that it is in."""
    documented = set()
    for row in re.findall(r"^\| (`.*)", manual(f"docs/reference/{page}"), re.M):
        subjects, words = quoted_words(row.partition("|")[0]), quoted_words(row)
        documented |= {("", key) for key in subjects} | set(product(subjects, words))
    shared = set(buildkit.Recipe.model_fields)  # variants and releases override these
    missing = set(keys_of(model)) - documented
    assert {(table, key) for table, key in missing if not (table and key in shared)} == set()


def quoted_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


def test_the_architecture_page_names_only_files_that_exist():
    paths = re.findall(r"`([\w/.]*(?:/|\.py|\.toml))`", manual("docs/architecture.md"))
    assert len(paths) > 40
    missing = {each for each in paths if not any((ROOT / "buildkit").rglob(each))}
    assert missing == {"buildkit/", "dist/"}
