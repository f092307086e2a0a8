"""Plans and finished builds, as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from buildkit.builder.pipeline import BuiltWheel
    from buildkit.builder.plan import Plan


def describe_plan(plan: "Plan") -> str:
    fields = plan.to_json()
    fields["defines"] = [f"{key}={value}" for key, value in fields["defines"].items()]
    fields["test"] = "in the target's sandbox" if plan.test else "skipped"
    fields["tuned"] = "yes" if plan.tuning else "no"
    fields["verify"] = fields.pop("verify_reproducible") and "by building twice"
    fields["epoch"] = fields.pop("source_date_epoch")
    return "\n".join(
        f"{key + ':':<10}{', '.join(value) if isinstance(value, list) else value}"
        for key, value in fields.items()
        if value
    )


def describe_checks(built: "BuiltWheel") -> list[str]:
    lines = [f"audit: passed for {built.plan.profile.name}"]
    for artifact in built.audit.artifacts:
        lines += [f"  {each.severity}: {each.file}: {each.message}" for each in artifact.findings]
    return [*lines, f"test: {built.test.summary if built.test else 'not run (--no-test)'}"]
