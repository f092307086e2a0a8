"""The Java side of a library: the released classes for which `--jar` compiles a JNI library."""

from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit.jars import nd4j
from buildkit.binary.zips import open_zip
from buildkit.builder.hooks import Bindings, call_hook
from buildkit.builder.plan import Plan
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.java.jdk import Jdk, get_jdk
from buildkit.java.jvm import get_target_jdk
from buildkit.java.maven import Coordinates, fetch_jars, find_fetched


@dataclass(frozen=True)
class JavaSide:
    bindings: Bindings
    artifact: Coordinates
    platform: str
    presets: tuple[Coordinates, ...]
    """The classifier jars that go with ours."""
    class_path: tuple[Path, ...]
    jdk: Jdk


def bindings_of(plan: Plan, source: Path | None) -> Bindings:
    """`source` is None for a release that is not fetched yet. The hook may refuse the plan."""
    bindings: Bindings | None = call_hook(plan, "bindings", plan, source)
    if not bindings:
        raise InputError(
            f"{plan.recipe.name} names no Java classes to make a jar for.",
            "Leave out --jar, or give its recipe the hook 'bindings'.",
        )
    return bindings


def fetch_java_side(context: Context, plan: Plan, source: Path) -> JavaSide:
    bindings, platform = bindings_of(plan, source), nd4j.platform_name(plan.profile.arch)
    artifact, jdk = replace(Coordinates.parse(bindings.artifact), alone=True), get_jdk(context)
    if plan.test:
        get_target_jdk(context, plan.profile, None)
    jars = fetch_jars(context, [artifact], platform)
    if not any(_has_class(jar, bindings.java_class) for jar in jars):
        raise InputError(
            f"{artifact} has no class {bindings.java_class}, so the recipe does not fit it.",
            "Build the recipe's own release, or leave out --jar.",
        )
    found = (find_fetched(jars, *name.split(":")) for name in bindings.presets)
    if presets := tuple(replace(each, classifier=platform) for each in found if each):
        jars = fetch_jars(context, [artifact, *presets], platform)
    return JavaSide(bindings, artifact, platform, presets, tuple(jars), jdk)


def _has_class(jar: Path, name: str) -> bool:
    with open_zip(jar) as archive:
        return f"{name.replace('.', '/')}.class" in archive.members
