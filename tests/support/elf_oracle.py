"""What binutils' readelf, which goes by section headers, says of a file."""

import re

from tests.support.elf import tool


def readelf_version_needs(path):
    needs, library = set(), None
    section = tool("readelf", "--wide", "--version-info", path).partition("Version needs")[2]
    for kind, name in re.findall(r"(File|Name): (\S+)", section.partition("\nVersion ")[0]):
        if kind == "File":
            library = name
        else:
            needs.add((library, name))
    return needs


def readelf_needed(path):
    return tuple(re.findall(r"\(NEEDED\).*\[(.*)\]", tool("readelf", "--wide", "--dynamic", path)))


def version_needs(facts):
    return {(need.library, need.version) for need in facts.version_needs}
