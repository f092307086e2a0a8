"""Follow a project's [tool.uv] table: its sources, indexes, overrides, constraints and cut-off."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import date, timedelta
from typing import Any

from packaging.utils import canonicalize_name

from buildkit.core.pyproject import Pyproject
from buildkit.index.requirements import Line, parse_requirement
from buildkit.index.uv_sources import UvProject
from buildkit.network.settings import FIRST_INDEXES, PACKAGE_DATES, PACKAGE_INDEXES
from buildkit.wheelhouse.readers.reading import Reading, display_path, index_address

_SWITCHES = {  # uv's key and value, and the same as pip's option and value
    ("no-index", True): ("no-index", "1"),
    ("no-build", True): ("only-binary", ":all:"),
    ("no-binary", True): ("no-binary", ":all:"),
    ("prerelease", "allow"): ("pre", "1"),
    ("prerelease", "disallow"): ("only-final", ":all:"),
}
# The keys that are not followed. A lock has taken the first kind into account.
_FOR_RESOLVING = ("dependency-metadata", "resolution")
_FOR_BUILDING = (
    *("config-settings", "config-settings-package"),
    *("extra-build-dependencies", "extra-build-variables"),
)
_DAYS = {"w": 7, "d": 1, "h": 1 / 24, "m": 1 / 1440, "s": 1 / 86400}


def follow_sources(reading: Reading, project: UvProject, chosen: Collection[str]) -> None:
    """Note where the project's packages come from, with those extras and groups in use."""
    where = display_path(project.folder / "pyproject.toml")
    for name, source in project.sources(reading.target, chosen).items():
        if source.index:
            reading.set_option(PACKAGE_INDEXES, f"{name}={_address(source.index)}")
        elif source.url:
            reading.add_source(name, source.url, where)
            if source.is_virtual:
                reading.virtual.add(name)
        else:  # which matters only if the package is needed
            reading.unfollowed.add(project.folder / "pyproject.toml")
    for member in project.root.members:  # also one that only another package requires
        if member.pyproject.name and member.folder != project.folder:
            reading.add_source(member.pyproject.name, member.folder.as_uri(), where)


def follow_indexes(reading: Reading, project: UvProject) -> None:
    """Note the indexes for any package. As in uv, the first that has a project supplies it."""
    root, table = project.root, project.root.table
    entries = project.indexes
    entries += ({"url": root.address(each)} for each in table.get("extra-index-url", ()))
    if url := table.get("index-url"):
        entries.append({"url": root.address(url), "default": True})
    default = next((each for each in entries if each.get("default")), None)
    if default and default.get("explicit"):  # which leaves no index in the place of pip's
        reading.set_option("no-index", "1")
    elif default:
        reading.set_option("index-url", _address(default))
    others = (each for each in entries if each is not default and not each.get("explicit"))
    takes_best = table.get("index-strategy") == "unsafe-best-match"
    reading.set_option("extra-index-url" if takes_best else FIRST_INDEXES, *map(_address, others))
    reading.set_option("find-links", *map(root.address, table.get("find-links", ())))


def follow_settings(reading: Reading, project: UvProject, *, is_locked: bool) -> None:
    """Note the settings for the whole resolution, which uv reads from a workspace's root alone."""
    root, table = project.root, project.root.table
    where = display_path(root.folder / "pyproject.toml")

    def lines(key: str) -> list[Line]:
        texts = listed_requirements(root.pyproject, key)
        return [Line(parse_requirement(each, where), where) for each in texts]

    for key in () if is_locked else ("override-dependencies", "exclude-dependencies"):
        if any("package" in _keys(each) for each in table.get(key, ())):
            cause = f"buildkit follows {key} for a single package only through a lock."
            raise root.pyproject.error(["tool", "uv", key], cause, "Write one with: uv lock")
    reading.overrides += lines("override-dependencies")
    reading.constraints += lines("constraint-dependencies")
    reading.build_constraints += (it.requirement for it in lines("build-constraint-dependencies"))
    reading.excluded |= {
        canonicalize_name(it.requirement.name) for it in lines("exclude-dependencies")
    }
    for (key, value), option in _SWITCHES.items():
        if table.get(key) == value:
            reading.set_option(*option)
    reading.set_option("only-binary", *table.get("no-build-package", ()))
    reading.set_option("no-binary", *table.get("no-binary-package", ()))
    if newest := table.get("exclude-newer"):
        reading.set_option("uploaded-prior-to", _cut_off(newest))
    for name, newest in table.get("exclude-newer-package", {}).items():
        reading.set_option(PACKAGE_DATES, f"{canonicalize_name(name)}={_cut_off(newest)}")
    keys = _FOR_BUILDING if is_locked else (*_FOR_RESOLVING, *_FOR_BUILDING)
    if ignored := ", ".join(key for key in keys if table.get(key)):
        reading.context.warn(
            f"buildkit does not follow these keys of [tool.uv] in {where}: {ignored}."
        )


def listed_requirements(pyproject: Pyproject, key: str, *, with_scoped: bool = False) -> list[str]:
    """Return the requirements in one of [tool.uv]'s lists.

    Those that are scoped to one package's dependencies count only `with_scoped`.
    """
    pyproject.strings("tool", "uv", key)  # fails unless it is a list
    items = pyproject.table("tool", "uv").get(key, ())
    items = (
        unscoped(items) if with_scoped else [each for each in items if "package" not in _keys(each)]
    )
    return [each["requirement"] if isinstance(each, dict) else each for each in items]


def unscoped(items: Iterable[Any]) -> list[Any]:
    """Return a list of overrides or exclusions, with each scoped table replaced by its entries."""
    return [
        it
        for each in items
        for it in (each["dependencies"] if "package" in _keys(each) else [each])
    ]


def _keys(item: object) -> Collection[str]:
    return item if isinstance(item, dict) else ()


def _address(index: Mapping[str, Any]) -> str:
    url = index_address(index["url"], f"UV_INDEX_{index['name']}" if "name" in index else "")
    return f"{url}#flat" if index.get("format") == "flat" else url


def _cut_off(value: object) -> str:
    """Return uv's exclude-newer as pip's uploaded-prior-to. A date includes its whole day."""
    text = str(value or "").strip()
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return str(date.fromisoformat(text) + timedelta(days=1))
    if parts := re.findall(r"(\d+) *([wdhms])(?!o)", text.lower()):  # as "7 days" or PT12H
        return f"P{sum(int(count) * _DAYS[unit] for count, unit in parts):f}D"
    return text.replace(" ", "T")
