"""A script that installs one conda environment with rattler. conda.py runs it."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, SolverError
from rattler.networking import Client, MirrorMiddleware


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


async def _install(
    prefix: str, cache: str, specs: list[str], glibc: str, platform: str, avoid: list[str]
) -> None:
    # The oldest CPU of its kind, since the target's may be any.
    cpu = "x86_64" if platform == "linux-64" else platform.removeprefix("linux-")
    machine = [
        ("__glibc", glibc, "0"),
        ("__unix", "0", "0"),
        ("__linux", "4.18", "0"),
        ("__archspec", "1", cpu),
    ]
    channel = rattler.Channel(os.environ["CHANNEL"])
    # As a mirror, so that the cache and the records name the channel and not the relay.
    relayed = {channel.base_url: [os.environ["RELAY"] + channel.base_url]}
    client = Client([MirrorMiddleware(relayed)] if channel.base_url.startswith("http") else [])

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


if __name__ == "__main__":
    try:
        asyncio.run(_install(*json.loads(sys.argv[1])))
    except Exception as error:  # py-rattler's exceptions share no base class
        _say(str(error))
    else:
        _say("installed")
    os._exit(0)
