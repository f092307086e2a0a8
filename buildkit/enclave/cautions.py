"""Warn of calls in an application's code that fail in the enclave, which its test may miss."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from buildkit.core.files import read_text
from buildkit.enclave.stage import APP
from buildkit.target.profile import Limits


@dataclass(frozen=True)
class Caution:
    """A kind of call that an enclave does not support, and the regular expression that finds it."""

    lacking: str
    """The facility, system call or path whose absence causes it."""
    name: str
    pattern: str
    consequence: str


_CAUTIONS = (
    Caution(
        "/dev/shm",
        "multiprocessing's locks",
        r"multiprocessing|ProcessPoolExecutor|joblib",
        "locks, queues and pools of processes fail there, for lack of /dev/shm. Use threads",
    ),
    Caution(
        "fork",
        "fork",
        r"multiprocessing|ProcessPoolExecutor|os\.fork",
        "there is no fork. Use threads, or multiprocessing's start method 'spawn'",
    ),
    Caution(
        "shared-tmp",
        "a /tmp shared with children",
        r"subprocess|os\.fork",
        "a child gets an enclave of its own, and shares no files in /tmp and no memory. Use pipes",
    ),
    Caution(
        "getrusage",
        "getrusage",
        r"getrusage|os\.times",
        "a process cannot learn what it has used there. Use time.perf_counter()",
    ),
    Caution(
        "cpu-clocks",
        "CPU clocks",
        r"(?:process|thread)_time(?:_ns)?",
        "the CPU clocks tell the time of day there. Use time.perf_counter()",
    ),
    Caution(
        "utimensat",
        "shutil.copy2",
        r"copy2|copytree|copystat|shutil\.move|os\.utime",
        "a file's times cannot be set there. Use shutil.copyfile",
    ),
    Caution(
        "symlink", "links", r"os\.(?:sym)?link|(?:sym|hard)link_to", "no link can be made there"
    ),
    Caution(
        "host-name",
        "an address for the host's name",
        r"gethostname|getfqdn",
        "the host's name has an address there only if DNS knows it. Use localhost",
    ),
    Caution("flock", "flock", r"flock|filelock", "whole-file locks fail there. Use fcntl.lockf"),
)


def absent_on(limits: Limits) -> list[str]:
    """Return the names of the facilities that the enclave lacks."""
    return [each.name for each in _CAUTIONS if limits.lacks(each.lacking)]


def cautions_for(app: Path, limits: Limits) -> Iterator[str]:
    """Yield a warning for each kind of call, at its first place in the application's files."""
    pending = [each for each in _CAUTIONS if limits.lacks(each.lacking)]
    for path in sorted(filter(Path.is_file, app.rglob("*.py"))):
        code = re.sub(r"(?m)(^|\s)#.*", r"\1", read_text(path))
        for caution in list(pending):
            if found := re.search(rf"\b(?:{caution.pattern})\b", code):
                pending.remove(caution)
                line = code.count("\n", 0, found.start()) + 1
                yield f"{APP}/{path.relative_to(app)}:{line}: {found[0]}: {caution.consequence}."
