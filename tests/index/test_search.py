"""The resolver against trying every combination, on many small random indexes in memory."""

import random
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from unearth import Link

from buildkit.binary.wheel import Metadata
from buildkit.index.client import files_among
from buildkit.index.releases import Policy
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import Line
from buildkit.index.resolve import Resolver
from buildkit.network.settings import read_settings

NAMES, VERSIONS = "abcde", "123"
TARGET = ResolveRequest("test", (), "3.11", Path("python"), ("manylinux_2_17_x86_64",))
INDEXES = 120


def random_index(seed):
    """Returns each release's requirements by its name and version, and some roots."""
    dice = random.Random(seed)

    def requirement(name):
        limit = dice.choice(
            ["", "", *(f"{it}{dice.choice(VERSIONS)}" for it in ("<=", ">=", "=="))]
        )
        return f"{name}{dice.choice(['', '', '[x]'])}{limit}"

    def requirements(count):
        return [requirement(each) for each in dice.sample(NAMES, count)]

    index = {
        release: requirements(dice.randint(0, 2))
        + [f"{each}; extra == 'x'" for each in requirements(dice.randint(0, 1))]
        for release in product(NAMES, VERSIONS)
    }
    return {key: list(map(Requirement, it)) for key, it in index.items()}, requirements(3)


def needed(index, roots, versions):
    """Returns the part of `versions` that the roots lead to, or None if a requirement is unmet."""
    wanted, seen = list(map(Requirement, roots)), set()
    for each in wanted:
        if each.name not in versions or versions[each.name] not in each.specifier:
            return None
        for extra in {"", *each.extras}:
            if (each.name, extra) not in seen:
                seen.add((each.name, extra))
                stated = index[each.name, versions[each.name]]
                wanted += [it for it in stated if bool(it.marker) == bool(extra)]
    return {name: versions[name] for name, _ in seen}


def solutions(index, roots):
    every = (dict(zip(NAMES, each, strict=True)) for each in product(VERSIONS, repeat=len(NAMES)))
    return [it for each in every if (it := needed(index, roots, each))]


def resolve(index, roots, preferred=None):
    def files(name):
        links = (Link(f"file:///{name}-{each}-py3-none-any.whl") for each in VERSIONS)
        return list(files_among(links, name))

    def metadata(file, siblings):
        return Metadata("", "", "", tuple(map(str, index[file.name[0], str(file.version)])))

    def policy(name):
        return Policy(preferred=(preferred or {}).get(name, ""))

    indexes = SimpleNamespace(downloader=SimpleNamespace(settings=SETTINGS))
    finder = SimpleNamespace(files=files, metadata=metadata, indexes=indexes)
    with Resolver(TARGET, finder, policy, [Line(Requirement(it), "") for it in roots]) as resolver:
        chosen = {name: str(file.version) for name, file in resolver.resolve().items()}
        return None if resolver.problems else chosen


SETTINGS = read_settings()


@pytest.fixture(scope="module")
def cases():
    return [(*it, solutions(*it)) for it in map(random_index, range(INDEXES))]


def test_a_set_is_found_just_if_there_is_one(cases):
    assert 20 < sum(bool(every) for _, _, every in cases) < INDEXES - 20
    for seed, (index, roots, every) in enumerate(cases):
        assert resolve(index, roots) in (every or [None]), seed


def test_pins_that_fit_together_are_all_kept(cases):
    for seed, (index, roots, every) in enumerate(cases):
        for pins in every[:1]:
            assert resolve(index, roots, pins) == pins, seed


def test_a_new_requirement_moves_no_pin_that_could_stay(cases):
    for seed, (index, roots, every) in enumerate(cases):
        if every and (pins := resolve(index, roots[1:])):
            could_stay = any(pins.items() <= each.items() for each in every)
            assert not could_stay or pins.items() <= resolve(index, roots, pins).items(), seed
