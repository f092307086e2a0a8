"""The public names, all of which `buildkit` itself exports."""

from buildkit.audit import Finding, Report, audit_paths
from buildkit.builder.api import (
    build_library,
    build_wheel,
    fetch_inputs,
    lock_inputs,
    plan_wheel,
    run_plan,
    run_plans,
)
from buildkit.builder.cache.distcc import WorkerSetup, set_up_worker
from buildkit.builder.hooks import Build, NextStep
from buildkit.builder.matrix import Outcome
from buildkit.builder.outputs import BuiltWheel
from buildkit.builder.outputs.library import BuiltLibrary
from buildkit.builder.plan import Plan
from buildkit.builder.test import smoke_test
from buildkit.bundle.instance import run_instance
from buildkit.bundle.pipeline import bundle_wheels
from buildkit.bundle.record import Bundle
from buildkit.core.context import Context, Event
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    CheckFailedError,
    InputError,
    UnavailableError,
)
from buildkit.core.ledger import Input
from buildkit.core.prune import CacheEntry, cache_usage, prune_cache, verify_cache
from buildkit.doctor import (
    ClusterProfile,
    Examination,
    examine_cluster,
    examine_environment,
    probe_cluster,
)
from buildkit.explain import explain_file, explain_text
from buildkit.java.jni_jar import Bindings, BuiltJar
from buildkit.java.repair import RepairedJar, repair_jar
from buildkit.java.test import smoke_test_jar
from buildkit.probe.from_files import probe_image, probe_root
from buildkit.probe.machine import format_profile, merge_profiles, probe_machine, probe_script
from buildkit.recipe.catalog import list_recipes, load_recipe
from buildkit.recipe.model import Recipe
from buildkit.repair.wheel import Repaired, repair_wheel
from buildkit.sandbox.commands import run_in_sandbox
from buildkit.sandbox.test import SmokeResult
from buildkit.target.load import list_profiles, load_profile
from buildkit.target.profile import Profile
from buildkit.toolchain.render import Rendered, render_toolchain
from buildkit.wheelhouse.pipeline import make_wheelhouse, make_wheelhouses
from buildkit.wheelhouse.record import Package, Wheelhouse, Wheelhouses

__all__ = [
    "Bindings",
    "Build",
    "BuildFailedError",
    "BuildkitError",
    "BuiltJar",
    "BuiltLibrary",
    "BuiltWheel",
    "Bundle",
    "CacheEntry",
    "CheckFailedError",
    "ClusterProfile",
    "Context",
    "Event",
    "Examination",
    "Finding",
    "Input",
    "InputError",
    "NextStep",
    "Outcome",
    "Package",
    "Plan",
    "Profile",
    "Recipe",
    "Rendered",
    "Repaired",
    "RepairedJar",
    "Report",
    "SmokeResult",
    "UnavailableError",
    "Wheelhouse",
    "Wheelhouses",
    "WorkerSetup",
    "audit_paths",
    "build_library",
    "build_wheel",
    "bundle_wheels",
    "cache_usage",
    "examine_cluster",
    "examine_environment",
    "explain_file",
    "explain_text",
    "fetch_inputs",
    "format_profile",
    "list_profiles",
    "list_recipes",
    "load_profile",
    "load_recipe",
    "lock_inputs",
    "make_wheelhouse",
    "make_wheelhouses",
    "merge_profiles",
    "plan_wheel",
    "probe_cluster",
    "probe_image",
    "probe_machine",
    "probe_root",
    "probe_script",
    "prune_cache",
    "render_toolchain",
    "repair_jar",
    "repair_wheel",
    "run_in_sandbox",
    "run_instance",
    "run_plan",
    "run_plans",
    "set_up_worker",
    "smoke_test",
    "smoke_test_jar",
    "verify_cache",
]
