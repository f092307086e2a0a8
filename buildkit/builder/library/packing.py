"""The wheel around a native library: its files, and a small ctypes loader."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from buildkit.binary.wheel import WheelName
from buildkit.builder.library.nvidia import is_from_nvidia, nvidia_requirements
from buildkit.builder.library.staging import add_dependencies, libraries_in, take_out_links
from buildkit.builder.plan import Plan
from buildkit.core.errors import BuildFailedError
from buildkit.repair.packing import pack
from buildkit.sandbox.libraries import facts_of
from buildkit.toolchain.render import write_template

LOADER = "__init__.py"
LINKS = ".links.json"


def module_name(plan: Plan) -> str:
    library = plan.recipe.library
    name = re.sub(r"\W+", "_", (library and library.name) or plan.recipe.name).lower()
    return name if name.startswith("lib") else f"lib{name}"


def pack_library(
    plan: Plan, package: Path, search: Sequence[Path], output: Path
) -> tuple[Path, Mapping[str, Path]]:
    """Pack `package` and the folder around it. Also tells where each copied library came from."""
    links, module = take_out_links(package), package.name
    if not (own := libraries_in(package)):
        raise BuildFailedError(
            f"The build of {plan.recipe.name} installed no shared library.",
            "Give it an install() rule, and try -D BUILD_SHARED_LIBS=ON.",
        )
    origins: dict[str, Path] = {}
    if plan.as_library:  # for a wheel, the repair bundles them under names of their own
        origins = add_dependencies(plan, package, search)
        (package / LINKS).write_text(json.dumps(links))
    needed = sorted({name for each in libraries_in(package) for name in facts_of(each).needed})
    from_nvidia = [name for name in needed if is_from_nvidia(plan, name)]
    outermost = [str(each.relative_to(package)) for each in own if each.name not in needed]
    loader = {"libraries": outermost, "from_nvidia": from_nvidia}
    write_template(package / LOADER, loader, template="loader.py")

    version = plan.source.selection.version or "0"
    (dist_info := package.with_name(f"{module}-{version}.dist-info")).mkdir()
    headers = ["Metadata-Version: 2.1", f"Name: {module}", f"Version: {version}"]
    headers += [f"Requires-Dist: {each}" for each in nvidia_requirements(plan)]
    (dist_info / "METADATA").write_text("".join(f"{each}\n" for each in headers), "utf-8")
    (dist_info / "WHEEL").write_text("Wheel-Version: 1.0\nGenerator: buildkit\n")
    wheel = output / f"{module}-{version}-py3-none-linux_{plan.profile.arch}.whl"
    pack(package.parent, dist_info.name, WheelName.of(wheel), wheel)
    return wheel, {f"{module}/{place}": origin for place, origin in origins.items()}
