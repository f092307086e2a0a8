"""Getting what a wheel's test needs before the wheel exists, so that a lack costs no compiling."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from buildkit.binary.wheel import WheelName
from buildkit.builder.library.nvidia import nvidia_requirements
from buildkit.builder.plan import Plan, make_plan
from buildkit.builder.project import Project, stated_identity
from buildkit.builder.record.origins import record_test_wheels
from buildkit.core.context import Context
from buildkit.core.errors import InputError, NoWheelsError, UnavailableError
from buildkit.repair.packing import pack
from buildkit.sandbox import fetch_sandbox

T = TypeVar("T")
_OLDEST_MINOR = 11  # of the Pythons that run buildkit


def fetch_for_test(
    context: Context, plan: Plan, project: Project, dependencies: Sequence[str], *, whole: bool
) -> None:
    """`whole` adds NVIDIA's large packages, which the test needs only if the wheel links them."""
    record_test_wheels(context, plan)
    requests = [*plan.requirements, *(nvidia_requirements(plan) if plan.packs_library else ())]
    with context.scratch() as scratch:
        if plan.requirements and (identity := stated_identity(project)):
            requests.append(str(_empty_wheel(*identity, dependencies, scratch)))
        cuda = whole and bool(plan.cuda)
        fetch_sandbox(
            context, plan.profile, plan.python, dependencies, requests, may_link_cuda=cuda
        )


def check_testable(
    context: Context, plan: Plan, project: Project, dependencies: Sequence[str]
) -> None:
    if plan.requirements and project.backend and not stated_identity(project):
        return  # one of them may require the very project, in a version that is not known yet
    try:
        aside = replace(context, ledger=context.ledger.aside())
        fetch_for_test(aside, plan, project, dependencies, whole=False)
    except UnavailableError as error:
        cure = f"{error.cure}\nOnly the test needs this; --no-test gives the wheel untested."
        raise type(error)(error.cause, cure) from error


def on_usable_python(context: Context, plan: Plan, attempt: Callable[[Plan], T]) -> T:
    """The Python that runs buildkit is only a default, and may be too new for the target."""
    try:
        return attempt(plan)
    except NoWheelsError as error:
        newest = int(plan.python.partition(".")[2])
        if plan.lock or not plan.python_is_default:
            raise
        for minor in range(newest - 1, _OLDEST_MINOR - 1, -1):
            context.warn(
                f"The test's packages have no wheels for Python 3.{minor + 1} on "
                f"{plan.profile.name}, so this is for Python 3.{minor}. --python names another."
            )
            try:
                older = make_plan(context, replace(plan.settings, python=f"3.{minor}", lock=None))
            except InputError:  # the project needs a newer one
                break
            try:
                return attempt(older)
            except NoWheelsError:
                continue
        raise error from None


def _empty_wheel(name: str, version: str, dependencies: Sequence[str], folder: Path) -> Path:
    """Stands for the project, which a package given with --with may require."""
    stem = f"{name.replace('-', '_')}-{version}"
    (dist_info := folder / f"tree/{stem}.dist-info").mkdir(parents=True)
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {each}" for each in dependencies]
    (dist_info / "METADATA").write_text("".join(f"{each}\n" for each in headers), "utf-8")
    (dist_info / "WHEEL").write_text("Wheel-Version: 1.0\n")
    wheel = folder / f"{stem}-py3-none-any.whl"
    pack(dist_info.parent, dist_info.name, WheelName.of(wheel), wheel)
    return wheel
