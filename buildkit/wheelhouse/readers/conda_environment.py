"""Read a conda environment.yml, as far as its packages are on the Python index.

A conda package's name says nothing of who has that name on the index. So a package is taken only
if conda_names.toml lists it, or if conda-forge builds it from a project's sdist on the index.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from buildkit.core.context import Context
from buildkit.core.files import read_text, text_if_readable, write_if_changed
from buildkit.core.toml import read_toml
from buildkit.index.requirements import Line, logical_lines
from buildkit.network.conda import index_projects
from buildkit.wheelhouse.readers.reading import Reading, display_path, reporting_malformed

_SPEC = re.compile(r"(?:(?P<channel>\S+)::)?(?P<name>[\w.-]+)\s*(?P<rest>.*)")
_FOR_LINUX = ("sel(linux)", "sel(unix)")


@dataclass(frozen=True)
class _Spec:
    """One conda dependency. `version` is in conda's notation, without a build string."""

    channel: str
    name: str
    version: str

    @classmethod
    def parse(cls, text: str) -> "_Spec":
        if not (parts := _SPEC.fullmatch(text.strip())):
            raise ValueError(f"'{text}' is not a conda package")
        rest, _, brackets = parts["rest"].partition("[")
        if stated := re.search(r"""version=(?:["']([^"']*)|([^,\]]*))""", brackets):
            rest = stated[1] or stated[2]
        rest = re.sub(r"(?<=[<>=,|~])\s+|\s+(?=[,|<>!])", "", rest).strip()
        version, *build = re.split(r"(?<=[\w*])[= ]", rest, maxsplit=1)
        if re.fullmatch(r"=[^=<>,|*]+", version):  # a prefix, unless one build is meant
            version = version[1:] if build else f"{version[1:]}.*"
        channel = (parts["channel"] or "").removeprefix("pkgs/").partition("/")[0]
        return cls(channel, parts["name"].lower(), version)

    @property
    def specifier(self) -> SpecifierSet | None:
        """The same versions for pip, or None if it cannot state them. Of `a|b`, the last."""
        terms = []
        for term in filter(None, self.version.split("|")[-1].split(",")):
            operator, number, star = re.findall(r"^([<>=!~]*)(.*?)(\.?\*)?$", term)[0]
            if operator in ("", "=", "==", "!=") and number:
                # The index often has a further part, as in 2.9.0.post0.
                is_prefix = star or operator == "=" or re.fullmatch(r"\d+(\.\d+){2,}", number)
                terms.append(
                    f"{'!=' if operator == '!=' else '=='}{number}{'.*' * bool(is_prefix)}"
                )
            elif number:
                terms.append(operator + number)
        with suppress(InvalidSpecifier):
            return SpecifierSet(",".join(terms))
        return None


class EnvironmentFile:
    """The conda packages of an environment.yml, and the lines of its `pip` list."""

    def __init__(self, path: Path) -> None:
        import yaml

        self._path, self._where = path, display_path(path)
        self._specs, self._pip = list[_Spec](), list[str]()
        with reporting_malformed(self._where, "List the packages under 'dependencies:'."):
            try:  # with every value as text, or 3.10 would become 3.1
                content = yaml.load(read_text(path), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise ValueError(" ".join(str(error).split('in "<')[0].split())) from None
            if not isinstance(content, dict) or not isinstance(content.get("dependencies"), list):
                raise ValueError("it has no list of dependencies")
            for item in content["dependencies"]:
                self._add(item)

    @property
    def python(self) -> str | None:
        """The Python that it pins, such as 3.11 or 3.11.2."""
        versions = (each.version for each in self._specs if each.name == "python")
        pins = (re.fullmatch(r"=*(3\.\d+(?:\.\d+)?)(?:\.?\*)?", each) for each in versions)
        return next((each[1] for each in pins if each), None)

    def add_to(self, reading: Reading) -> None:
        """Add the packages that are on the index, and warn of the others."""
        before = len(reading.wanted)
        reading.read_lines(self._pip_lines(), self._path.as_uri())
        # conda runs pip last, so pip's release is the one that stays.
        of_pip = {canonicalize_name(each.requirement.name) for each in reading.wanted[before:]}
        if not self.python:
            for spec in (each for each in self._specs if each.name == "python"):
                reading.limit_python(self._where, str(spec.specifier or ""))
        known = read_toml(Path(__file__).with_name("conda_names.toml"))
        specs = [each for each in self._specs if each.name not in known["supplied"]]
        public = [each for each in specs if each.channel in ("", *known["channels"])]
        names = {each: each for each in known["same"]} | known["renamed"]
        native = re.compile("|".join(known["native"]))
        unknown = {
            it.name for it in public if it.name not in names and not native.fullmatch(it.name)
        }
        names |= _looked_up(reading.context, unknown)
        left_out = []
        for spec in specs:
            name = names.get(spec.name) if spec in public else None
            if not name or spec.specifier is None:
                left_out.append(spec.name)
            elif canonicalize_name(name) not in of_pip:
                reading.wanted.append(Line(Requirement(f"{name}{spec.specifier}"), self._where))
        if left_out:
            reading.context.warn(
                f"These conda packages of {self._where} are left out, since they are not known to "
                f"be on the Python index: {', '.join(left_out)}. If one is there, list it under "
                "'pip:' by the name that it has there."
            )

    def _add(self, item: Any) -> None:
        if not isinstance(item, dict):
            self._specs.append(_Spec.parse(item))
        elif "pip" in item:
            lines = item["pip"] or []
            if not (isinstance(lines, list) and all(isinstance(each, str) for each in lines)):
                raise ValueError("'pip:' must be followed by a list of requirements")
            self._pip += map(str.strip, lines)
        else:
            self._specs += (_Spec.parse(item[key]) for key in _FOR_LINUX if key in item)

    def _pip_lines(self) -> Iterator[tuple[str, str]]:
        for _, text in logical_lines("\n".join(self._pip), self._where):
            yield self._where, re.sub(r"^(-r) *file:(?!//)", r"\1 ", text)


def _looked_up(context: Context, names: Collection[str]) -> dict[str, str | None]:
    """Return each conda package's project on the index, or nothing. The answers are cached."""
    file = context.folder("downloads", "conda") / "index-projects-1.json"
    known: dict[str, str | None] = {}
    with suppress(ValueError):
        known = json.loads(text_if_readable(file))
    # None is for a package that conda-forge does not have, which may change.
    stale = (
        each
        for each in names
        if each not in known or not (known[each] is not None or context.offline)
    )
    if missing := sorted(stale):
        context.require_network(f"What conda-forge knows of {', '.join(missing)}")
        context.step("Looking up the conda packages")
        known |= index_projects(context, missing)
        write_if_changed(file, json.dumps(known, sort_keys=True))
    return {name: known[name] for name in names}
