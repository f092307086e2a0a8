"""Fill in the settings that the user has left open from a project's [tool.cibuildwheel].

Its commands are written for a shell, which the target lacks. Simple ones are parsed into steps that
run without one, and the rest is refused.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from posixpath import join
from typing import Any

import bracex
from packaging.utils import canonicalize_name

from buildkit.builder.settings import Settings, parse_config_settings
from buildkit.builder.source.project_settings import allowed_part, key_value_pairs
from buildkit.core.context import Context
from buildkit.core.pyproject import Pyproject
from buildkit.sandbox.commands import PROJECT, Command, Step
from buildkit.target.profile import Profile

_WORD = r"""(?:[^\s'"\\;&|<>()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_TOKEN = re.compile(rf"#.*|{_WORD}|&&|\n|\S")
_QUOTED = re.compile(r"""(\\.|'[^']*')|"(?:[^"\\]|\\.)*\"""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
# The target has Python and the test's packages, and none of these.
_SYSTEM_PROGRAM = re.compile(
    r".*\.sh|(ba|da|z)?sh|source|\.|if|for|set|unset|ulimit|env|time|timeout|echo|printf|true|pwd"
    r"|pushd|ls|cat|cp|mv|rm|ln|mkdir|touch|find|grep|sed|tar|git|curl|wget|c?make|pip3?|uv|tox|nox"
)

_TABLE = ("tool", "cibuildwheel")
_PLATFORMS = ("linux", "macos", "windows", "android", "ios", "pyodide")
_NOT_SETTINGS = {"overrides", "select", "inherit", *_PLATFORMS}
_TABLES = ("config-settings", "environment", "test-environment")
_LISTS = ("test-requires", "test-extras", "test-groups", "test-sources", "test-skip")
# In cibuildwheel these lead to the container's tools and libraries. Here the profile does.
_FOR_THE_CONTAINER = re.compile(
    r"HOME|CC|CXX|FC|AR|LD|(\w*(LIBRARY|INCLUDE|CONFIG|PREFIX)_|C)?PATH|(PIP|UV)_\w+"
)
_PIP_SWITCH = re.compile(r"-[Uqv]+|--(pre|upgrade|prefer-binary|no-(?!binary).*)")
_PLACEHOLDER = re.compile(r"\{(project|package)\}")
_ABSOLUTE_PATH = re.compile(r"(^|[\s=:,]|-[IL])/\w")


def with_cibuildwheel(
    context: Context,
    settings: Settings,
    pyproject: Pyproject,
    profile: Profile,
    python: str,
    *,
    is_release: bool,
) -> tuple[Settings, Command | None]:
    """Return the completed settings, and cibuildwheel's test command if it is to be used.

    A release's sdist is not tested with it: it has passed those tests, and often lacks their files.
    Nor does it get settings that may depend on before-all or before-build, which buildkit does not
    run, since its user cannot correct them.
    """
    if not pyproject.table(*_TABLE):
        return settings, None
    libc = "musllinux" if profile.libc.kind == "musl" else "manylinux"
    cibuildwheel = _CibuildwheelSettings(
        context, pyproject, f"cp{python.replace('.', '')}-{libc}_{profile.arch}"
    )
    if not (is_release and cibuildwheel.has_setup_commands):
        settings = replace(
            settings,
            config_settings=settings.config_settings or cibuildwheel.config_settings(),
            environment=settings.environment or cibuildwheel.variables("environment"),
        )
    command = None
    if settings.test and not is_release:
        if not settings.test_command:
            command = cibuildwheel.command(settings.environment or {})
        if (command or settings.test_command) and not settings.requirements:
            settings = replace(settings, requirements=cibuildwheel.requirements())
    context.note(cibuildwheel.summary())
    return settings, command


class _CibuildwheelSettings:
    """cibuildwheel's settings for one build identifier, and which of them were used."""

    def __init__(self, context: Context, pyproject: Pyproject, identifier: str) -> None:
        self._context, self._pyproject, self._identifier = context, pyproject, identifier
        self._used: list[str] = []
        self._ignored: list[str] = []
        self.values: dict[str, Any] = {}
        for layer in self._layers():
            inherit = layer["inherit"] if isinstance(layer.get("inherit"), dict) else {}
            for key in layer.keys() - _NOT_SETTINGS:
                self._merge(key, layer[key], inherit.get(key))

    @property
    def has_setup_commands(self) -> bool:
        """Whether commands that buildkit does not run come before the build."""
        return bool(self.values.keys() & {"before-all", "before-build"})

    def config_settings(self) -> Mapping[str, Any]:
        pairs = self._take("config-settings")
        own = [pair for pair in pairs if not self._names_absent_files(pair)]
        self._ignored += [f"config-settings.{_key(it)}" for it in pairs if it not in own]
        return parse_config_settings(own)

    def variables(self, key: str) -> dict[str, str]:
        """Return the variables under `key`, except those that need the container or a shell."""
        found: dict[str, str] = {}
        for name, _, value in (pair.partition("=") for pair in self._take(key)):
            try:
                if _FOR_THE_CONTAINER.fullmatch(name) or self._names_absent_files(value):
                    raise _NeedsShellError(name)
                found[name] = _expand_variables(value, found)
            except _NeedsShellError:
                self._ignored.append(f"{key}.{name}")
        return dict(allowed_part(self._context, self._pyproject, "environment", found))

    def command(self, variables: Mapping[str, str]) -> Command | None:
        """Return the test command, or None if there is none for this build."""
        if not self.values.get("test-command") or self._is_selected(self._take("test-skip")):
            return None
        line = " && ".join(self.values["test-command"]).replace("{package}", PROJECT)
        try:
            if "{wheel}" in line:
                raise _NeedsShellError("{wheel}")
            steps = tuple(_parse_steps(line, {**variables, **self.variables("test-environment")}))
        except _NeedsShellError as error:
            raise self._pyproject.error(
                [*_TABLE, "test-command"],
                f"cibuildwheel's test-command cannot run on the target, which has no shell or "
                f"system programs for '{error}'.",
                "Give a test that needs neither with --test-command, or with 'test-command' in "
                "[tool.buildkit]. --no-test gives the wheel untested.",
            ) from None
        self._take("test-command")
        return Command(steps, tuple(self._take("test-sources"))) if steps else None

    def requirements(self) -> tuple[str, ...]:
        """Return what the test needs: test-requires, test-extras and test-groups."""
        wanted = list(self._without_options(self._take("test-requires")))
        pyproject = self._pyproject
        for key in ("test-extras", "test-groups"):
            for name in self._take(key):
                if key == "test-extras" and canonicalize_name(name) in pyproject.extras:
                    wanted += pyproject.extras[canonicalize_name(name)]
                elif key == "test-groups" and canonicalize_name(name) in pyproject.group_names:
                    wanted += pyproject.group_requirements(name)
                else:
                    self._ignored.append(f"{key}.{name}")
        return tuple(allowed_part(self._context, self._pyproject, "requirements", wanted))

    def summary(self) -> str:
        """Return a note that says which settings were used, and which were not."""
        unused = sorted([*self.values.keys() - self._used, *self._ignored])
        parts = {"Used": sorted(self._used), "Not used": unused}
        sentences = (f"{verb}: {', '.join(keys)}." for verb, keys in parts.items() if keys)
        return " ".join(["The project has settings for cibuildwheel.", *sentences])

    def _take(self, key: str) -> list[str]:
        """Return a setting's items, and mark it as used."""
        self._used += [key] if key in self.values else []
        return list(self.values.get(key, ()))

    def _names_absent_files(self, text: str) -> bool:
        return bool(
            _PLACEHOLDER.search(text) or (self.has_setup_commands and _ABSOLUTE_PATH.search(text))
        )

    def _without_options(self, arguments: list[str]) -> Iterator[str]:
        """Yield the requirements among arguments for `pip install`, reading any -r file."""
        from buildkit.index.requirements import Requirements  # slow to import, and seldom needed

        words = iter(
            it for each in arguments for it in (each.split() if each[:1] == "-" else [each])
        )
        for word in words:
            file = re.fullmatch(r"(?:-r|--requirement)=?(.*)", word)
            if file and self._pyproject.path:
                name = _PLACEHOLDER.sub(".", file[1] or next(words, ""))
                path = self._pyproject.path.parent / name
                (listed := Requirements()).read(path.resolve().as_uri())
                yield from (str(line.requirement) for line in listed.wanted)
            elif word.startswith("-"):
                self._ignored.append(f"test-requires {word}")
                if not (_PIP_SWITCH.fullmatch(word) or "=" in word):
                    next(words, None)  # its value
            else:
                yield word

    def _layers(self) -> Iterator[Mapping[str, Any]]:
        """Yield the tables that apply to this build, from the weakest to the strongest."""
        yield (top := self._pyproject.table(*_TABLE))
        yield self._pyproject.table(*_TABLE, "linux")
        overrides = top.get("overrides", [])
        if not (isinstance(overrides, list) and all(isinstance(it, dict) for it in overrides)):
            raise self._pyproject.error([*_TABLE, "overrides"], "'overrides' must be tables.")
        for each in overrides:
            if self._is_selected(self._items("select", each.get("select", ""))):
                yield each

    def _merge(self, key: str, value: Any, inherit: object) -> None:
        """Set a key from a stronger table, or append or prepend to it as `inherit` says."""
        is_read = key in (*_TABLES, *_LISTS, "test-command")
        old, new = self.values.pop(key, []), self._items(key, value) if is_read else [value]
        if inherit in ("append", "prepend"):
            first, last = (old, new) if inherit == "append" else (new, old)
            if key == "config-settings":  # a later key replaces an earlier, and makes no list
                first = [pair for pair in first if _key(pair) not in map(_key, last)]
            new = first + last
        if any(new):  # an empty value undoes a setting
            self.values[key] = new

    def _items(self, key: str, value: Any) -> list[str]:
        """Return a value, however it is written, as a list of lines, of KEY=VALUE, or of words."""
        items: Any = value
        if isinstance(value, dict) and key in _TABLES:
            items = list(key_value_pairs(value))
        elif isinstance(value, str):
            items = [value] if key == "test-command" else self._words(key, value)
        if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
            raise self._pyproject.error([*_TABLE, key], f"cibuildwheel cannot read this '{key}'.")
        if key == "test-extras":
            return [name for each in items for name in each.split(",") if name]
        return [each if "=" in each else f"{each}=" for each in items] if key in _TABLES else items

    def _words(self, key: str, text: str) -> list[str]:
        try:
            # A command's output may stand in a value, and its spaces do not end the word.
            return _split_words(re.sub(r"\$\([^()]*\)", "$()", text))
        except _NeedsShellError as error:
            raise self._pyproject.error([*_TABLE, key], f"'{key}' has {error}.") from None

    def _is_selected(self, selectors: list[str]) -> bool:
        patterns = (it for each in selectors for word in each.split() for it in bracex.expand(word))
        return any(fnmatchcase(self._identifier, pattern) for pattern in patterns)


def _key(pair: str) -> str:
    return pair.partition("=")[0]


class _NeedsShellError(Exception):
    """A line cannot run without a shell. The message is the part that needs one."""


def _parse_steps(line: str, variables: Mapping[str, str]) -> Iterator[Step]:
    """Yield the programs that a shell line runs, following `cd`, `export` and NAME=VALUE."""
    folder, exported = ".", dict(variables)
    for words in _split_commands(line):
        own = {}
        if is_export := words[0] == "export":
            del words[0]
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            own[assignment[1]] = assignment[2]
            del words[0]
        if is_export or not words:
            exported |= own
        elif words[0] == "cd" and re.fullmatch(r"(?![/~-])\S.*", place := "".join(words[1:2])):
            folder = place if place.startswith("{") else join(folder, place)
        elif words[0] == "cd" or _SYSTEM_PROGRAM.fullmatch(words[0].rpartition("/")[2]):
            raise _NeedsShellError(words[0])
        elif words[1:3] == ["-m", "pip"]:
            raise _NeedsShellError("pip")
        else:
            yield Step(tuple(words), exported | own, folder)


def _split_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise _NeedsShellError("an open quote") from None


def _expand_variables(value: str, known: Mapping[str, str]) -> str:
    """Fill in each `$NAME`. An unknown variable is empty, as it is in a fresh container."""
    if found := re.search(r"`|\$\(|\$\{?(HOME|PATH|PWD)\b|\$\{\w+[^\w}]", value):
        raise _NeedsShellError(found[0])
    return _VARIABLE.sub(lambda name: known.get(name[1] or name[2], ""), value).strip()


def _split_commands(line: str) -> Iterator[list[str]]:
    """Yield the words of each command. Commands end at &&, a semicolon or a line break."""
    words: list[str] = []
    for token in [*_TOKEN.findall(line.replace("\\\n", "")), "\n"]:
        if token in ("&&", ";", "\n"):
            yield from [words] if words else []
            words = []
        elif not token.startswith("#"):
            words.append(_unquote(token))


def _unquote(token: str) -> str:
    """Return a word without its quotes. Fail if a shell would expand it."""
    unquoted = _QUOTED.sub("", token)
    expanding = _QUOTED.sub(lambda part: "" if part[1] else part[0], token)
    if not re.fullmatch(_WORD, token) or re.search("[*?]", unquoted) or set(expanding) & set("$`"):
        raise _NeedsShellError(token)
    return "".join(_split_words(token))
