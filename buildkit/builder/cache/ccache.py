"""Compile through ccache, with settings that let every folder and machine share its entries."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from buildkit.builder.cache.distcc import with_distcc
from buildkit.builder.cache.reuse import watching_scripts
from buildkit.builder.env.prepare import Environment, named_paths
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.tree import header_names_digest
from buildkit.core.files import read_text, write_if_changed

_TOLERATED_FAILURES = 2
_TIMEOUTS = "|connect-timeout=1000|operation-timeout=2000"  # milliseconds
_PORTS = {"http": 80, "redis": 6379}
_WATCH_SECONDS = 0.5
_CUDA_HOST = "-ccbin=*"  # a path in the workspace; the toolchain file tells what is behind it


@dataclass(frozen=True)
class CacheCounts:
    """How many compilations ccache answered, and how many it did not."""

    hits: int = 0
    shared_hits: int = 0
    """Those of the hits that came from another machine."""
    misses: int = 0


@dataclass(frozen=True)
class CompilerCache:
    """A runner whose compilers go through ccache, and the log of ccache's statistics."""

    runner: Runner
    statistics: Path

    def counts(self) -> CacheCounts:
        lines = _read_statistics(self.statistics)
        hits = lines["direct_cache_hit"] + lines["preprocessed_cache_hit"]
        misses = lines["cache_miss"] + lines["recache"] + lines["modified_input_file"]
        return CacheCounts(hits, lines["remote_storage_hit"], misses)


@contextmanager
def compiler_cache(
    plan: Plan, workspace: Workspace, environment: Environment
) -> Iterator[CompilerCache]:
    """Set up ccache for one build. What it lacks is compiled here, or by any distcc workers."""
    toolchain, headers = environment.toolchain, environment.headers
    if outside := _header_folders(plan, environment.runner.context.home):
        headers += header_names_digest(*outside)
    compilers = toolchain.real_compilers or toolchain.compilers
    runner = with_distcc(environment.runner, plan, workspace, compilers)
    statistics = workspace.empty("ccache") / "statistics"
    statistics.touch()
    settings = {
        # With paths relative to the home, other workspaces and homes hit the same entries.
        "CCACHE_BASEDIR": str(runner.context.home),
        # Its default, the driver's size and time, differs between homes and misses a new back end.
        "CCACHE_COMPILERCHECK": f"string:{toolchain.compilers.identity}",
        "CCACHE_NAMESPACE": f"{plan.profile.libc.kind}-{plan.libc.version}-{headers}",
        "CCACHE_DEPEND": "1",  # or a miss would preprocess each file twice
        "CCACHE_IGNOREOPTIONS": " ".join([*plan.recipe.cmake.ccache_ignores, _CUDA_HOST]),
        # Installing any toolchain adds hard links to shared headers, which changes their ctime.
        # ccache would take that for an edit during the compilation, and store nothing.
        "CCACHE_SLOPPINESS": "include_file_ctime",
        "CCACHE_STATSLOG": str(statistics),
    }
    with ExitStack() as stack:
        runner = stack.enter_context(watching_scripts(runner, plan, workspace))
        if workspace.afresh:
            # Not disabled, since the relative paths that it passes on must stay the same.
            settings["CCACHE_RECACHE"] = "1"
        elif address := plan.servers.compiler_cache:
            own = toolchain.ccache_folder / "ccache.conf"
            runner, storage = _reaching(runner, address)
            shared = _shared_storage(runner, address, storage, own, statistics)
            settings["CCACHE_CONFIGPATH"] = str(stack.enter_context(shared))
        yield CompilerCache(runner.with_env(settings), statistics)


def _header_folders(plan: Plan, home: Path) -> list[Path]:
    """Return the header folders that the user has named.

    A folder that holds buildkit's cache is left out, as too wide to be meant.
    """
    named = (each for each in named_paths(plan) if each != plan.source.recipe_folder)
    folders = (each / "include" if (each / "include").is_dir() else each for each in named)
    return [each for each in folders if each.is_dir() and not home.is_relative_to(each)]


def _reaching(runner: Runner, address: str) -> tuple[Runner, str]:
    """Return a runner that can reach the shared cache, and ccache's name for it in there."""
    url = urlsplit(address)
    if url.scheme == "file":
        with suppress(OSError):  # ccache will tell of it
            (folder := Path(unquote(url.path))).mkdir(parents=True, exist_ok=True)
        return runner.showing(folder), address
    server = (url.hostname or "", url.port or _PORTS[url.scheme])
    runner, inside = runner.reaching(server)
    if inside == server:
        return runner, address
    login, at, place = url.netloc.rpartition("@")
    forwarded = url._replace(netloc=f"{login}{at}{inside[0]}:{inside[1]}").geturl()
    return runner, forwarded + (f"|header=Host={place}" if url.scheme == "http" else "")


@contextmanager
def _shared_storage(
    runner: Runner, address: str, storage: str, own: Path, statistics: Path
) -> Iterator[Path]:
    """Yield a ccache configuration file that names the shared cache's server.

    If the server keeps failing, it is removed from the file, or every compilation would wait for
    it.
    """
    local = read_text(own) if own.is_file() else ""
    finished = threading.Event()

    def watch(configuration: Path) -> None:
        is_last = False
        while not is_last:
            is_last = finished.wait(_WATCH_SECONDS)
            lines = _read_statistics(statistics)
            failures = lines["remote_storage_error"] + lines["remote_storage_timeout"]
            if failures > (0 if is_last else _TOLERATED_FAILURES):
                write_if_changed(configuration, local)
                runner.context.warn(
                    f"The compiler cache {address} failed or was too slow, so this machine "
                    "compiles what it lacks."
                )
                return

    with runner.context.scratch() as private:
        configuration = private / "ccache.conf"
        remote = f"remote_storage = {storage.replace('$', '$$')}{_TIMEOUTS}\nreshare = true\n"
        configuration.write_text(f"{local}\n{remote}", "utf-8")
        watcher = threading.Thread(target=watch, args=[configuration])
        watcher.start()
        try:
            yield configuration
        finally:
            finished.set()
            watcher.join()


def _read_statistics(log: Path) -> Counter[str]:
    return Counter(log.read_text(errors="replace").splitlines())
