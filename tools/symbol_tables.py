"""Write the audit's tables of symbols, in buildkit/audit/data, from real libraries for x86_64.

python tools/symbol_tables.py --glibc 2.17=LIBDIR 2.28=LIBDIR ...
python tools/symbol_tables.py --python 3.12=PROGRAM 3.13=PROGRAM 3.13t=PROGRAM ...
python tools/symbol_tables.py --libstdcxx FILE

Give each option every release that its table names in its first lines, and the new one.
"""

import argparse
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from buildkit.audit.target import GLIBC_OWN_NAME
from buildkit.binary.symbols import identifiers
from buildkit.core import process
from buildkit.core.versions import version_key

DATA = Path(__file__).parent.parent / "buildkit/audit/data"
WIDTH = 100
FIRST_GLIBC, OLDEST_TARGET = "2.2.5", (2, 17)


def exports(file: Path) -> Iterator[tuple[str, str, bool]]:
    """Yield each name with its version, and whether that is the name's default version."""
    listed = process.run(["nm", "--dynamic", "--defined-only", "--with-symbol-versions", file])
    if not listed.ok:
        raise SystemExit(listed.output)
    for line in listed.output.splitlines():
        _, kind, symbol = line.split()
        if kind != "A":
            yield symbol.partition("@")[0], symbol.rpartition("@")[2], "@@" in symbol


def write(file: str, comment: str, rows: Mapping[str, Iterable[str]]) -> None:
    lines = textwrap.wrap(comment, WIDTH, initial_indent="# ", subsequent_indent="# ")
    for key, names in rows.items():
        start = key and f"{key} "
        options = {"initial_indent": start, "subsequent_indent": start, "break_long_words": False}
        lines += textwrap.wrap(" ".join(sorted(names)), WIDTH, **options)
    (DATA / file).write_text("".join(f"{line}\n" for line in lines))


def by_version(versions: Mapping[str, str]) -> dict[str, list[str]]:
    rows = defaultdict(list)
    for name, version in sorted(versions.items(), key=lambda item: version_key(item[1])):
        rows[version].append(name)
    return rows


def glibc_exports(folder: Path) -> Iterator[tuple[str, str, bool]]:
    for file in folder.iterdir():
        if GLIBC_OWN_NAME.fullmatch(file.name):
            public = (each for each in exports(file) if each[1] != "GLIBC_PRIVATE")
            yield from ((name, v.removeprefix("GLIBC_"), default) for name, v, default in public)


def write_glibc(releases: Mapping[str, Path]) -> None:
    added, hidden = {}, {}
    for release, folder in releases.items():
        symbols = sorted(glibc_exports(folder), key=lambda each: version_key(each[1]))
        for name, version, _ in symbols:
            added.setdefault(name, version)
        # The loader gives a reference with no version the default one, or the very first.
        bound = {name for name, version, default in symbols if default or version == FIRST_GLIBC}
        hidden = {name: hidden.get(name, release) for name in added.keys() - bound}
    newest, all_of_them = list(releases)[-1], ", ".join(releases)
    write("glibc-symbols.txt", f"The public names of glibc up to {newest} on x86_64.", {"": added})
    write(
        "glibc-additions.txt",
        f"The oldest version of each name that glibc gained from 2.18 to {newest} on x86_64.",
        by_version({n: v for n, v in added.items() if version_key(v) > OLDEST_TARGET}),
    )
    write(
        "glibc-hidden.txt",
        "The names that answer only a reference with a version on x86_64, each under the first of "
        f"these releases in which that is so: {all_of_them}.",
        by_version(hidden),
    )


def write_python(releases: Mapping[str, Path]) -> None:
    """Write a table whose rows start with a sign for each release: + if it has the names."""
    exported = [{name for name, _, _ in exports(file)} for file in releases.values()]
    rows = defaultdict(list)
    for name in filter(re.compile("_?Py(?!Init_)").match, set().union(*exported)):
        rows["".join("+" if name in each else "-" for each in exported)].append(name)
    write(
        "python-symbols.txt",
        "The names that CPython exports, in conda-forge's builds. The first row lists the "
        "releases. The others start with a sign for each of them: + if it has the row's names.",
        {",".join(releases): ["releases"], **dict(sorted(rows.items()))},
    )


def write_libstdcxx(file: Path) -> None:
    since = {}
    for name, version, _ in exports(file):
        number = version.removeprefix("GLIBCXX_") if version.startswith("GLIBCXX_3") else "3.4"
        for word in identifiers(name):
            since[word] = min(number, since.get(word, number), key=version_key)
    write(
        "libstdcxx-identifiers.txt",
        f"The identifiers within the mangled names that {file.resolve().name} exports, each under "
        "the oldest GLIBCXX version of a name that holds it.",
        by_version(since),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glibc", nargs="+", metavar="VERSION=LIBDIR", help="oldest first")
    parser.add_argument("--python", nargs="+", metavar="VERSION=PROGRAM", help="oldest first")
    parser.add_argument("--libstdcxx", type=Path)
    options = parser.parse_args()
    for pairs, write_table in ((options.glibc, write_glibc), (options.python, write_python)):
        if pairs:
            write_table({k: Path(v) for k, v in (pair.split("=", 1) for pair in pairs)})
    if options.libstdcxx:
        write_libstdcxx(options.libstdcxx)


if __name__ == "__main__":
    main()
