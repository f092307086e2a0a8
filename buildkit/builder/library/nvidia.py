"""NVIDIA's large libraries, which a native library depends on and does not carry."""

from buildkit.audit.cuda_libraries import cuda_library
from buildkit.builder.plan import Plan


def nvidia_requirements(plan: Plan) -> list[str]:
    """The wheels with the recipe's CUDA libraries. They are known early, so they can be locked."""
    if not plan.cuda:
        return []
    major = int(plan.cuda.release.version.partition(".")[0])
    names = (each.removeprefix("lib").removesuffix("-dev") for each in plan.cuda.libraries)
    libraries = filter(None, (cuda_library(f"lib{name}.so") for name in names))
    return sorted({each.project(major) for each in libraries})


def is_from_nvidia(plan: Plan, soname: str) -> bool:
    library = cuda_library(soname)
    return bool(library and any(map(library.is_installed_by, nvidia_requirements(plan))))
