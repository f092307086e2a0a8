"""Which CPU a target has, and which files are meant for another."""

import re

from buildkit.targets.profile import CPU_LEVELS, CpuLevel

TAGGED_LEVEL: CpuLevel = "x86-64-v2"
"""The highest that still gets a manylinux or musllinux tag, so a profile with none may have it."""

# How projects name the files that they choose at run time, by the lowest level that runs them.
_VARIANT_NAMES: dict[CpuLevel | None, str] = {
    None: r"avx_?512_?(fp16|bf16|vnni|vbmi|spr|icl)|avx_?vnni|amx|sve2?|dotprod|i8mm|asimd[a-z]+"
    r"|armv[89][._]?\d|icelake|cascadelake|cooperlake|alderlake|sapphirerapids|zen\d|piledriver",
    "x86-64-v4": r"avx_?512[a-z]*|skylake[a-z]*|x86.(64.)?v4",
    "x86-64-v3": r"avx|fma|bmi|f16c|aesni|p?clmul|haswell|sandybridge|ivybridge|x86.(64.)?v3",
    "x86-64-v2": r"s?sse[34]|popcnt|nehalem|x86.(64.)?v2",
    "x86-64": r"sse2|neon",
}


def is_variant(name: str, above: CpuLevel | None = None) -> bool:
    """Whether a file is named after instructions: any, or those that the level `above` lacks."""
    within = CPU_LEVELS[: CPU_LEVELS.index(above) + 1] if above else ()
    choices = "|".join(names for level, names in _VARIANT_NAMES.items() if level not in within)
    return bool(re.search(rf"(?<![a-z])({choices})(?![a-z])", name, re.IGNORECASE))
