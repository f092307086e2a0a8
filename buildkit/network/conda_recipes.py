"""Find which project of the Python index a conda-forge package is built from, by its recipe.

This file is also the script that does so, since rattler runs in a child process.
"""

import asyncio
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from buildkit.core import cache, process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.network import settings as network
from buildkit.network.conda import Channel

_RECIPES = ("info/recipe/rendered_recipe.yaml", "info/recipe/meta.yaml")
_FIRST_SOURCE = re.compile(r"(?m)^[ -]*(?:git_)?(?:url|git):\s+(?:- +)?['\"]?(\S+)")
_ON_INDEX = re.compile(r"https?://(?:pypi\.|files\.python)[^/]*/packages/.*/([\w.-]+?)-v?\d[^/]*")
_ANSWER = "answer "


def index_projects(context: Context, names: Sequence[str]) -> dict[str, str | None]:
    """Return each package's project: "" if it has another source, None if there is no package."""
    from buildkit.network.relay import relaying

    cache.hold(downloads := context.folder("downloads", "conda"))
    with context.scratch() as scratch, context.lock(cache.CONDA_DOWNLOADS_LOCK):
        channel = Channel("the conda packages' recipes", scratch)
        with relaying(channel.answer) as relay:
            env = process.clean_environment(
                HOME=str(scratch), TMPDIR=str(scratch), CHANNEL=channel.public, RELAY=relay.url
            )
            env |= network.environment(context) | relay.exempt_from_proxy()
            argv = [sys.executable, "-P", "-m", __name__, str(downloads), *names]
            result = process.run(argv, env=env | process.import_environment())
    for line in result.output.splitlines():
        if line.startswith(_ANSWER) and not relay.failure:
            return dict(json.loads(line.removeprefix(_ANSWER)))
    raise relay.failure or UnavailableError(
        f"Cannot look up {', '.join(names)} in {channel.public}:\n"
        + result.tail(1).replace(relay.url, ""),
        "Check your mirror of conda-forge, or list those packages under 'pip:' instead.",
    )


async def _look_up(downloads: str, *names: str) -> dict[str, str | None]:
    import rattler
    from rattler.exceptions import GatewayError
    from rattler.networking import Client, MirrorMiddleware
    from rattler.package_streaming import PackageArchive

    channel = rattler.Channel(os.environ["CHANNEL"])
    relayed = {channel.base_url: [os.environ["RELAY"] + channel.base_url]}
    client = Client([MirrorMiddleware(relayed)] if channel.base_url.startswith("http") else [])

    async def query(*, with_shards: bool) -> list[Any]:
        config = rattler.SourceConfig(sharded_enabled=with_shards)
        gateway = rattler.Gateway(Path(downloads, "repodata"), config, client=client)
        found = await gateway.query([channel], ["linux-64", "noarch"], names, recursive=False)
        return [record for records in found for record in records]

    async def project(name: str) -> str | None:
        if not (own := [each for each in records if each.name.normalized == name]):
            return None
        newest = max(own, key=lambda each: (each.version, each.build_number, -each.size))
        if not any(each.split()[0] == "python" for each in newest.depends):
            return ""
        archive = await PackageArchive.from_url(client, newest.url)
        recipe = next(filter(None, (await archive.read_files(_RECIPES)).values()), b"")
        source = _FIRST_SOURCE.search(recipe.decode(errors="replace"))
        return found[1] if source and (found := _ON_INDEX.match(source[1])) else ""

    try:
        records = await query(with_shards=True)
    except GatewayError:  # many mirrors support only repodata.json
        records = await query(with_shards=False)
    return dict(zip(names, await asyncio.gather(*map(project, names)), strict=True))


if __name__ == "__main__":
    os.write(1, f"{_ANSWER}{json.dumps(asyncio.run(_look_up(*sys.argv[1:])))}\n".encode())
    os._exit(0)  # py-rattler can crash while Python exits
