"""The public names, all of which `buildkit` itself exports."""

from buildkit.audit import Finding, Report, audit_paths
from buildkit.build.cache import CacheEntry, cache_usage, prune_cache
from buildkit.build.catalog import list_recipes, load_recipe
from buildkit.build.pipeline import BuiltWheel, build_wheel, run_plan
from buildkit.build.plan import Plan, plan_wheel
from buildkit.build.recipe import Recipe
from buildkit.build.smoke import smoke_test
from buildkit.core.context import Context
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    CheckFailedError,
    InputError,
    UnavailableError,
)
from buildkit.core.events import Event
from buildkit.repair import Repaired, repair_wheel
from buildkit.sandbox import SmokeResult, run_in_sandbox
from buildkit.target.loading import list_profiles, load_profile
from buildkit.target.profile import Profile
from buildkit.toolchain.render import Rendered, render_toolchain

__all__ = [
    "BuildFailedError",
    "BuildkitError",
    "BuiltWheel",
    "CacheEntry",
    "CheckFailedError",
    "Context",
    "Event",
    "Finding",
    "InputError",
    "Plan",
    "Profile",
    "Recipe",
    "Rendered",
    "Repaired",
    "Report",
    "SmokeResult",
    "UnavailableError",
    "audit_paths",
    "build_wheel",
    "cache_usage",
    "list_profiles",
    "list_recipes",
    "load_profile",
    "load_recipe",
    "plan_wheel",
    "prune_cache",
    "render_toolchain",
    "repair_wheel",
    "run_in_sandbox",
    "run_plan",
    "smoke_test",
]
