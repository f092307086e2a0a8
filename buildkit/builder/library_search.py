"""Find out which native libraries a build needs, when nobody has named them.

A project may declare them in its [external] table. Otherwise the build itself shows them: buildkit
reads what it has asked for in vain, supplies that from the table of libraries, and builds again.
The outcome is remembered in the workspace, and pinned by a lock.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.markers import InvalidMarker, Marker

from buildkit.builder.env.libraries import asked_file, fetch_packages
from buildkit.builder.plan import Plan, Workspace, workspace_name
from buildkit.builder.source.prebuilt import BUILD_SCRIPT, SOURCE_SUFFIXES
from buildkit.builder.source.project_settings import pyproject_of
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.core.files import text_if_readable, walk_files, write_if_changed
from buildkit.core.ledger import Input
from buildkit.network.conda import SolveError
from buildkit.recipe.libraries import Library, known_libraries, library_named
from buildkit.target.policy import target_policy

_MEMORY = "added-libraries.json"
_EXTERNAL = re.compile(r"(?:dep|pkg):([\w.-]+)/(?:[^@?#;]*/)?([^/@?#;\s]+)[^;]*(?:;(.*))?")
_INCLUDE = re.compile(r"""(?:# *include *|cdef extern from +)["'<]+([\w./+-]+)""")
_QUOTED_HEADER = re.compile(r"""["'<]([\w./+-]+\.h)["'>]""")
_PYTHON_BUILD_SCRIPT = re.compile(r"\w*(setup|build|config)\w*\.py")
_NAME = r"([\w./+-]+)"
_NOT_FOUND = r"(?i:not found|no such file|not (be )?(find|found|locate)|unable to|missing|failed)"
# How build tools say that they lack something, by the field of `Library` that has its name.
_LACKS = {
    "headers": (
        rf"error: '?{_NAME}'?(?:: No such file| file not found)",
        rf'Has header "{_NAME}".* NO\b',
        rf"checking for {_NAME}\.\.\. no",
    ),
    "links": (
        rf"(?:cannot find|unable to find library) -l{_NAME}",
        rf"(?:Library {_NAME} found: NO)",
        rf"library '{_NAME}' not found",
    ),
    "pkg_config": (rf"[Dd]ependency \"?{_NAME}\"? (?:found: NO|not found)",),
    "cmake": (rf"Could NOT find {_NAME}", rf'configuration file provided by\s+"{_NAME}"'),
}
_BY_HAND = "To choose them yourself, pass --no-find-libraries, and --native-library for each."


def with_known_libraries(
    context: Context, plan: Plan, pins: Collection[Input], *, is_frozen: bool
) -> Plan:
    """Return the plan with the libraries that are known before it runs.

    Those are the pinned ones if a lock binds it. Otherwise they are the last build's, or failing
    that the pinned and the declared ones.
    """
    pinned = [pin.name for pin in pins if pin.kind == "library"]
    if is_frozen or not plan.settings.find_libraries:
        return _with_added(plan, pinned if is_frozen else ())
    if remembered := _recall(context, plan):
        return _with_added(plan, remembered["added"])
    return _with_added(_with_added(plan, pinned), _declared(context, plan))


class LibrarySearch:
    """Decides after each attempt at a build whether to try again, and with which libraries."""

    def __init__(self, context: Context, plan: Plan, workspace: Workspace) -> None:
        self.plan = plan
        """The plan of the next attempt."""
        self.is_complete = True
        """False if the build has gone without a library only because of --offline."""
        self._context, self._workspace = context, workspace
        self._declined: set[str] = set()
        self._declined_before = set(_recall(context, plan).get("declined", ()))
        self._working: Plan | None = None
        self._attempts = 0
        self._before = set(context.ledger.used), set(context.ledger.entries)
        self._may_add = plan.settings.find_libraries and not context.ledger.is_frozen

    @property
    def may_find_more(self) -> bool:
        """Whether only a build can tell if the project wants a library. It reads the source."""
        is_unknown = self._wants_optional and not _recall(self._context, self.plan)
        return is_unknown and any(map(self._is_new, _mentioned(self._workspace.tree)))

    def start_attempt(self) -> Plan:
        """Forget the inputs and the log of an earlier attempt, and return the plan to run."""
        ledger, log = self._context.ledger, self._workspace.log
        ledger.used, ledger.entries = set(self._before[0]), set(self._before[1])
        if self._attempts and log.exists():
            log.rename(log.with_suffix(f".attempt-{self._attempts}.log"))
        self._attempts += 1
        asked_file(self._workspace).unlink(missing_ok=True)
        ledger.record(self.plan.library_inputs)
        return self.plan

    def add_optional(self) -> bool:
        """After a successful compilation, add what it went without. Return whether there is any."""
        if not self._wants_optional:
            return False
        self._working = self.plan
        return self._add(self._optional(self._asked(has_failed=False)))

    def recover(self, error: BuildkitError) -> None:
        """After a failed attempt, choose the libraries for another one, or raise the error."""
        asked = self._asked(has_failed=True)
        if not self._may_add:
            how = f"name it with --native-library {next(iter(asked), '')}"
            if self.plan.settings.find_libraries:
                how = f"pin it with {self._context.ledger.upgrade}"
            raise _with_advice(error, f"If it needs {' or '.join(asked)}, {how}." if asked else "")
        usual = {name: why for name, why in asked.items() if self._is_optional(name)}
        if usual and self._add(usual | (self._optional({}) if self._wants_optional else {})):
            return
        added = self.plan.added_libraries
        if self._working and (extra := sorted({*added} - {*self._working.added_libraries})):
            self._context.warn(
                f"The build fails with {', '.join(extra)}, which it can do without, so it goes "
                f"without: {error.cause}"
            )
            self._declined |= set(map(_short_name, extra))
            self.plan, self._working = self._working, None
        elif self._working or not self._add(asked):  # last, those that are only for a failed build
            advice = f"buildkit has added {', '.join(added)}. {_BY_HAND}"
            raise _with_advice(error, advice if added else "")

    def remember(self) -> None:
        """Record the outcome, so that the next build starts with the right libraries."""
        if self._may_add and self.is_complete:
            added, declined = (
                self.plan.added_libraries,
                sorted(self._declined | self._declined_before),
            )
            record = {"key": _memory_key(self.plan), "added": added, "declined": declined}
            write_if_changed(self._workspace.folder / _MEMORY, json.dumps(record))

    @property
    def _wants_optional(self) -> bool:
        """A recipe says which of a project's optional libraries it is to have."""
        return self._may_add and not self.plan.source.recipe_folder

    def _is_new(self, name: str) -> bool:
        return name not in {*map(_short_name, self.plan.native_libraries), *self._declined}

    def _is_optional(self, name: str) -> bool:
        is_wanted = not (known_libraries()[name].only_if_required or name in self._declined_before)
        return is_wanted and self._is_new(name)

    def _optional(self, asked: dict[str, str]) -> dict[str, str]:
        """Return the libraries worth adding, of these and of those that its scripts look for."""
        tree = self._workspace.tree
        wanted = {it: why for it, why in (_probed(tree) | asked).items() if self._is_optional(it)}
        # A project with its own copy of a library falls back on that, as for its published wheels.
        own = _vendored(tree) if wanted else set()
        return {name: why for name, why in wanted.items() if name not in own}

    def _asked(self, *, has_failed: bool) -> dict[str, str]:
        """Return the new libraries that the attempt has lacked, and what it asked for."""
        log = text_if_readable(self._workspace.log)
        lacking = {
            field: {name for pattern in patterns for name in re.findall(pattern, log)}
            for field, patterns in _LACKS.items()
        }
        noted = set(re.findall(r"[\w.+-]+", text_if_readable(asked_file(self._workspace))))
        lacking["pkg_config"] |= noted
        lacking["programs"] = set(noted)
        if has_failed:  # a setup.py says it in its own words
            lines = "\n".join(line for line in log.splitlines() if re.search(_NOT_FOUND, line))
            lacking["programs"] |= set(re.findall(r"[\w-]+", lines))
            lacking["headers"] |= set(re.findall(r"(?<![\w./-])\w[\w/+-]*\.h\b(?!:\d)", lines))
        if not any(lacking.values()):
            return {}
        return {
            name: word
            for name, library in known_libraries().items()
            if self._is_new(name)
            for field, words in lacking.items()
            for word in _matching(library, field, words)
        }

    def _add(self, wanted: dict[str, str]) -> bool:
        """Add those of the libraries that the target can have. Return whether there are any."""
        before = self.plan
        names = [name for name in wanted if self._is_new(name)]
        if names and not self._try_conda(names):
            for name in names:
                is_added = len(names) > 1 and self._try_conda([name])
                if not is_added and (reference := known_libraries()[name].conan):
                    self.plan = _with_added(self.plan, [reference])
                elif not is_added:
                    self._decline(name, wanted[name])
        new = [it for it in self.plan.added_libraries if it not in before.added_libraries]
        if listed := ", ".join(f"{it} (for {wanted[_short_name(it)]})" for it in new):
            self._context.note(f"Building {self.plan.recipe.name} again, with {listed}")
        return bool(new)

    def _decline(self, name: str, asked_for: str) -> None:
        self._declined.add(name)
        profile, stems = self.plan.profile, [f"lib{it}" for it in known_libraries()[name].links]
        if not any(it.partition(".so")[0] in stems for it in target_policy(profile).libraries):
            where = "in the cache" if self._context.offline else f"for {profile.name}"
            self._context.warn(f"The build asks for {asked_for}, but there is no {name} {where}.")

    def _try_conda(self, names: Iterable[str]) -> bool:
        """Add the libraries if conda-forge has them, together with those so far."""
        if self.plan.profile.libc.kind != "glibc":
            return False
        plan = _with_added(self.plan, names)
        try:
            fetch_packages(self._context, plan)
        except SolveError:
            return False
        except UnavailableError:
            if not self._context.offline:
                raise
            self.is_complete = False
            return False
        self.plan = plan
        return True


def _with_added(plan: Plan, names: Iterable[str]) -> Plan:
    named = set(map(_short_name, plan.native_libraries))
    new = {name for name in names if _short_name(name) not in named}
    return replace(plan, added_libraries=tuple(sorted({*plan.added_libraries, *new})))


def _short_name(text: str) -> str:
    """Return the table's name for a library that is given with a version, or as a reference."""
    name = re.split(r"[=/]", text.strip().lower())[0]
    return library_named(name) or name


def _with_advice(error: BuildkitError, advice: str) -> BuildkitError:
    error.cure = "\n".join(filter(None, (advice, error.cure)))
    return error


def _matching(library: Library, field: str, words: Iterable[str]) -> list[str]:
    """Return those of the words that are among a field's names."""
    names = getattr(library, field)
    if field == "cmake":
        return sorted(word for word in words if word.lower() in map(str.lower, names))
    return sorted(word for word in words if any(fnmatchcase(word, name) for name in names))


def _memory_key(plan: Plan) -> str:
    """Return a key for all that may change what a project asks for, apart from its code."""
    asked = (plan.defines, plan.user_defines, plan.config_settings, plan.environment)
    named = (plan.recipe.needs.libraries, plan.settings.native_libraries)
    declared = None if plan.source.recipe_folder else pyproject_of(plan.source).data.get("external")
    return fingerprint(asked, named, declared)


def _recall(context: Context, plan: Plan) -> dict[str, list[str]]:
    """Return what `remember` has recorded of such a build, or nothing."""
    with suppress(OSError, ValueError, KeyError):
        record = json.loads((context.home / "builds" / workspace_name(plan) / _MEMORY).read_bytes())
        if record["key"] == _memory_key(plan):
            return {key: record[key] for key in ("added", "declined")}
    return {}


def _declared(context: Context, plan: Plan) -> Iterator[str]:
    """Yield the libraries that the project's [external] table requires, as in PEP 725."""
    if plan.source.recipe_folder:
        return
    pyproject, keys = pyproject_of(plan.source), ("external", "host-requires")
    target = {"platform_machine": plan.profile.arch, "python_version": plan.python.rstrip("t")}
    for text in pyproject.strings(*keys):
        match = _EXTERNAL.fullmatch(text.strip())
        try:
            applies = match and (not match[3] or Marker(match[3]).evaluate(target))
        except InvalidMarker:
            match = None
        if not match:
            fix = 'Write it as in "dep:generic/libpq", with any marker after a semicolon.'
            raise pyproject.error(keys, f"'{text}' does not name an external dependency.", fix)
        if not applies or "/compiler/" in text:
            continue
        name = match[2].lower()
        key = library_named(name) or library_named(f"lib{name}")
        if key and plan.profile.libc.kind == "glibc":
            yield key
        elif key and (reference := known_libraries()[key].conan):
            yield reference
        elif not plan.settings.native_libraries:
            context.warn(
                f"The project requires {name}, which buildkit does not have for "
                f"{plan.profile.name}. If the build fails, name a package with --native-library."
            )


def _probed(tree: Path) -> dict[str, str]:
    """Return the libraries whose header a Python build script names, and that header.

    Such a script may look through the include folders itself, which leaves no trace.
    """
    scripts = (each for each in tree.glob("*.py") if _PYTHON_BUILD_SCRIPT.fullmatch(each.name))
    named = {it for each in scripts for it in _QUOTED_HEADER.findall(text_if_readable(each))}
    known = known_libraries().items() if named else ()
    return {name: it for name, library in known for it in _matching(library, "headers", named)}


def _vendored(tree: Path) -> set[str]:
    """Return the libraries of whose main header the source has a copy."""
    names = {file.name for file in walk_files(tree)}
    known = known_libraries().items()
    return {name for name, it in known if it.headers and Path(it.headers[0]).name in names}


def _mentioned(tree: Path) -> Iterator[str]:
    """Yield the libraries that the source includes a header of, or whose program it names."""
    headers, words = set(), set()
    for file in walk_files(tree):
        if file.suffix.lower() in (*SOURCE_SUFFIXES, ".h", ".hpp", ".pxd"):
            headers.update(_INCLUDE.findall(text_if_readable(file)))
        elif BUILD_SCRIPT.fullmatch(file.name):
            text = text_if_readable(file)
            headers.update(_QUOTED_HEADER.findall(text))
            words.update(re.findall(r"[\w-]+", text))
    own = _vendored(tree)
    for name, library in known_libraries().items():
        is_included = name not in own and _matching(library, "headers", headers)
        if is_included or words.intersection(library.programs):
            yield name
