"""Commands that mend an environment, ready to paste."""

import shlex
from pathlib import PurePosixPath

from buildkit.doctor.survey import Owner, Package, Survey


def reinstall(survey: Survey, owner: Owner) -> str:
    if owner.installer == "conda":
        return _conda(owner, "install", "--force-reinstall", f"{owner.name}={owner.version}")
    return _pip(
        survey, "install", "--force-reinstall", "--no-deps", f"{owner.name}=={owner.version}"
    )


def uninstall(survey: Survey, package: Package, owner: Owner) -> str:
    if owner.installer == "conda":
        return _conda(owner, "remove", "--force", owner.name)
    command = _pip(survey, "uninstall", owner.name)
    active, site = package.active, PurePosixPath(owner.record).parent
    if active and active.name == owner.name and PurePosixPath(active.record).parent != site:
        # pip removes the first of that name on sys.path, which would be the one in use.
        return f"PYTHONPATH={shlex.quote(str(site))} {command}"
    return command


def _pip(survey: Survey, *arguments: str) -> str:
    return shlex.join([survey.python, "-m", "pip", *arguments])


def _conda(owner: Owner, verb: str, *arguments: str) -> str:
    prefix = PurePosixPath(owner.record).parent.parent
    # A distribution that conda has installed, seen only through its own metadata, names no prefix.
    place = ["-p", str(prefix)] if owner.record.endswith(".json") else []
    return shlex.join(["conda", verb, *place, *arguments])
