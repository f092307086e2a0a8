"""Reading the simple lines for a shell that cibuildwheel's settings hold, with no shell."""

import re
import shlex
from collections.abc import Iterator, Mapping
from posixpath import join

from buildkit.sandbox.test_command import Step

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


class NeedsShellError(Exception):
    """Its message is the part that does."""


def steps_of(line: str, variables: Mapping[str, str]) -> Iterator[Step]:
    """Programs in a row, with `cd`, `export` and variables before a program."""
    folder, exported = ".", dict(variables)
    for words in _commands(line):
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
            raise NeedsShellError(words[0])
        elif words[1:3] == ["-m", "pip"]:
            raise NeedsShellError("pip")
        else:
            yield Step(tuple(words), exported | own, folder)


def words_of(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise NeedsShellError("an open quote") from None


def expanded(value: str, known: Mapping[str, str]) -> str:
    """With `$NAME` filled in. Another variable is empty, as it is in a fresh container."""
    if found := re.search(r"`|\$\(|\$\{?(HOME|PATH|PWD)\b|\$\{\w+[^\w}]", value):
        raise NeedsShellError(found[0])
    return _VARIABLE.sub(lambda name: known.get(name[1] or name[2], ""), value).strip()


def _commands(line: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in [*_TOKEN.findall(line.replace("\\\n", "")), "\n"]:
        if token in ("&&", ";", "\n"):
            yield from [words] if words else []
            words = []
        elif not token.startswith("#"):
            words.append(_literal(token))


def _literal(token: str) -> str:
    unquoted = _QUOTED.sub("", token)
    expanding = _QUOTED.sub(lambda part: "" if part[1] else part[0], token)
    if not re.fullmatch(_WORD, token) or re.search("[*?]", unquoted) or set(expanding) & set("$`"):
        raise NeedsShellError(token)
    return "".join(words_of(token))
