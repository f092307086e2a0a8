"""The files and folders outside the source that the user or the recipe has pointed a build at."""

import re
from pathlib import Path

from buildkit.builder.plan import Plan

# In a CMake list, a search path, or behind a flag such as -I.
_ABSOLUTE = re.compile(r"(?:^|(?<=[\s;:=,@'\"]))(?:-[A-Za-z]+)?(/[^;:,'\"]+)")


def named_paths(plan: Plan) -> list[Path]:
    flags = plan.profile.flags
    texts = (*plan.defines.values(), *plan.user_defines.values(), *flags.c, *flags.cxx, *flags.link)
    texts += (*plan.environment.values(), *map(str, plan.config_settings.values()))
    # A space may be part of a path, or end it.
    pieces = (piece for text in texts for piece in (text, *text.split()))
    found = {Path(path) for piece in pieces for path in _ABSOLUTE.findall(piece)}
    found |= {*plan.library_dirs, *filter(None, [plan.source.recipe_folder])}
    return sorted(each for each in found if each.exists())
