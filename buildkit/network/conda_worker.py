"""A script that installs a conda environment, or reads recipes, with rattler. conda.py runs it."""

import asyncio
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, SolverError
from rattler.networking import Client, MirrorMiddleware

_RECIPES = ("info/recipe/rendered_recipe.yaml", "info/recipe/meta.yaml")
_FIRST_SOURCE = re.compile(r"(?m)^[ -]*(?:git_)?(?:url|git):\s+(?:- +)?['\"]?(\S+)")
_ON_INDEX = re.compile(r"https?://(?:pypi\.|files\.python)[^/]*/packages/.*/([\w.-]+?)-v?\d[^/]*")


def _say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


class _Progress(rattler.InstallerReporter):
    def __init__(self, total: int) -> None:
        self.done = 0
        self.total = total

    def on_link_complete(self, index: int) -> None:
        self.done += 1
        _say(f"progress {self.done} {self.total}")


def _releases(records: list[rattler.RepoDataRecord]) -> set[tuple[str, str]]:
    return {(each.name.normalized, str(each.version)) for each in records}


def _connect() -> tuple[rattler.Channel, Client]:
    channel = rattler.Channel(os.environ["CHANNEL"])
    # As a mirror, so that the cache and the records name the channel and not the relay.
    relayed = {channel.base_url: [os.environ["RELAY"] + channel.base_url]}
    return channel, Client(
        [MirrorMiddleware(relayed)] if channel.base_url.startswith("http") else []
    )


async def _install(
    cache: str, prefix: str, specs: list[str], glibc: str, platform: str, avoid: list[str]
) -> None:
    # The oldest CPU of its kind, since the target's may be any.
    cpu = "x86_64" if platform == "linux-64" else platform.removeprefix("linux-")
    machine = [
        ("__glibc", glibc, "0"),
        ("__unix", "0", "0"),
        ("__linux", "4.18", "0"),
        ("__archspec", "1", cpu),
    ]
    channel, client = _connect()

    async def solve(*constraints: str) -> list[rattler.RepoDataRecord]:
        config = rattler.SourceConfig(sharded_enabled=with_shards)
        return await rattler.solve(
            [channel],
            specs,
            constraints=constraints,
            platforms=[rattler.Platform(platform), rattler.Platform("noarch")],
            gateway=rattler.Gateway(Path(cache, "repodata"), config, client=client),
            virtual_packages=[
                rattler.GenericVirtualPackage(
                    rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build)
                )
                for name, version, build in machine
            ],
        )

    with_shards = True
    try:
        records = await solve()
    except GatewayError:  # many mirrors support only repodata.json
        with_shards = False
        records = await solve()
    for name in {each.name.normalized for each in records}.intersection(avoid):
        with suppress(SolverError):
            if _releases(lighter := await solve(f"{name} <0")) <= _releases(records):
                records = lighter
    _say(f"progress 0 {len(records)}")
    await rattler.install(
        records,
        prefix,
        cache_dir=Path(cache, "packages"),
        platform=rattler.Platform(platform),
        execute_link_scripts=False,
        client=client,
        show_progress=False,
        reporter=_Progress(len(records)),  # type: ignore[abstract]  # all hooks are optional
    )
    _say("installed")


async def _look_up(cache: str, names: list[str]) -> None:
    """Say which project of the Python index each package's newest release is built from."""
    from rattler.package_streaming import PackageArchive

    channel, client = _connect()

    async def query(*, with_shards: bool) -> list[rattler.RepoDataRecord]:
        config = rattler.SourceConfig(sharded_enabled=with_shards)
        gateway = rattler.Gateway(Path(cache, "repodata"), config, client=client)
        found = await gateway.query([channel], ["linux-64", "noarch"], names, recursive=False)
        return [record for records in found for record in records]

    async def project(name: str) -> str | None:
        if not (own := [each for each in records if each.name.normalized == name]):
            return None
        newest = max(own, key=lambda each: (each.version, each.build_number, -(each.size or 0)))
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
    projects = await asyncio.gather(*map(project, names))
    _say(f"projects {json.dumps(dict(zip(names, projects, strict=True)))}")


if __name__ == "__main__":
    try:
        task, *arguments = json.loads(sys.argv[2])
        asyncio.run((_install if task == "install" else _look_up)(sys.argv[1], *arguments))
    except Exception as error:  # py-rattler's exceptions share no base class
        _say(str(error))
    os._exit(0)
