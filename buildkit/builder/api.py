"""The API's functions that plan and build. Their arguments are the fields of `Settings`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar, get_type_hints

from buildkit.builder.matrix import Outcome, run_each, run_one
from buildkit.builder.outputs import BuiltWheel
from buildkit.builder.outputs.library import BuiltLibrary, LibraryOutput
from buildkit.builder.outputs.wheel import WheelOutput
from buildkit.builder.plan import Plan
from buildkit.builder.planning import make_plan
from buildkit.builder.settings import Settings
from buildkit.core.context import Context
from buildkit.target.profile import ProfileRef

P = ParamSpec("P")
Arguments = TypeVar("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class _ToPlan(Settings):
    context: Context | None = None


@dataclass(frozen=True, kw_only=True)
class _ToBuild(_ToPlan):
    output: Path | str = "dist"


@dataclass(frozen=True, kw_only=True)
class _ToBuildLibrary(_ToBuild):
    run_next: bool = False


def _taking(
    fields: Callable[P, Arguments],
) -> Callable[[Callable[[Arguments], Result]], Callable[P, Result]]:
    """Let a function of one dataclass take that class's fields, for type checkers too."""

    def decorate(function: Callable[[Arguments], Result]) -> Callable[P, Result]:
        @wraps(function)
        def call(*positional: P.args, **keywords: P.kwargs) -> Result:
            return function(fields(*positional, **keywords))

        returned = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(fields).replace(return_annotation=returned)
        hints = get_type_hints(fields.__init__, localns={"ProfileRef": ProfileRef})
        call.__annotations__ = hints | {"return": returned}
        return call

    return decorate


@_taking(_ToPlan)
def plan_wheel(asked: _ToPlan) -> Plan:
    """What `build_wheel` would do with the same arguments. Downloads and writes nothing."""
    return make_plan(asked.context or Context(), asked)


@_taking(_ToBuild)
def build_wheel(asked: _ToBuild) -> BuiltWheel:
    """Build a recipe, a project's folder or an sdist into a wheel that works on the target."""
    context = asked.context or Context()
    return run_plan(make_plan(context, asked), asked.output, context=context)


@_taking(_ToBuildLibrary)
def build_library(asked: _ToBuildLibrary) -> BuiltLibrary:
    """Build a recipe's native library, or a CMake project's, into a folder in `output`."""
    context = asked.context or Context()
    plan = make_plan(context, replace(asked, as_library=True))
    return run_one(context, plan, LibraryOutput(asked.run_next), Path(asked.output))


def run_plan(plan: Plan, output: Path | str, *, context: Context | None = None) -> BuiltWheel:
    """Carry out a plan. The wheel reaches `output` only after its audit and its test pass."""
    return run_one(context or Context(), plan, WheelOutput(), Path(output))


def run_plans(
    plans: Sequence[Plan], output: Path | str, *, context: Context | None = None
) -> Iterator[Outcome[BuiltWheel]]:
    """Carry out each plan, whatever became of those before it.

    With several profiles, each gets a folder in `output`.
    """
    return run_each(context or Context(), plans, WheelOutput(), Path(output))
