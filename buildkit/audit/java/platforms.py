"""Which of the jars' libraries a JVM on the target would choose."""

import re
from collections.abc import Sequence

from buildkit.audit.java import nd4j
from buildkit.audit.targets import Target
from buildkit.binary import Artifact, Binary

# A library that needs no libc looks like one for Linux, so its folder has to tell.
_OTHER_SYSTEM = re.compile(
    r"(?:^|[/_-])(?:android|aix|dragonfly\w*|(?:free|net|open)bsd|solaris|sunos)(?:$|[/_-])",
    re.IGNORECASE,
)


def binaries_for(jar: Artifact, target: Target, others: Sequence[Artifact] = ()) -> list[Binary]:
    """With nothing for the target, what comes nearest, so that the findings say why.

    A classifier jar for another platform gets no such verdict if one of `others` stands in for it.
    """
    chosen = chosen_on(target, [jar, *others])
    if own := [each for each in jar.binaries if each in chosen]:
        return own
    if {each.name for each in chosen}.intersection(each.name for each in jar.binaries):
        return []
    linux = [each for each in jar.binaries if is_for_linux(each)]
    same_cpu = [each for each in linux if each.elf.machine == target.arch]
    return same_cpu or linux or list(jar.binaries)


def chosen_on(target: Target, jars: Sequence[Artifact]) -> set[Binary]:
    fitting = {
        each
        for jar in jars
        if jar.kind == "jar"
        for each in jar.binaries
        if each.elf.machine == target.arch
        if each.elf.libc in (None, target.libc) and is_for_linux(each)
    }
    # JavaCPP looks in linux-x86_64-compat and its like before it looks in linux-x86_64.
    extended = {
        (plain, each.name)
        for each in fitting
        if (plain := nd4j.without_extension(_resource_folder(each))) != _resource_folder(each)
    }
    return {each for each in fitting if (_resource_folder(each), each.name) not in extended}


def _resource_folder(binary: Binary) -> str:
    return binary.folder.rpartition("!/")[2]


def is_for_linux(binary: Binary) -> bool:
    return binary.elf.libc != "other" and not _OTHER_SYSTEM.search(_resource_folder(binary))
