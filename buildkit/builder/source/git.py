"""Clone git repositories into the cache.

They are a project that is named as git+URL@REF, or what a CMake project clones as it configures.
"""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from buildkit.builder.runner import Runner
from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import link_file, read_text, remove_tree, text_if_readable
from buildkit.core.ledger import Input
from buildkit.core.redaction import redact
from buildkit.network.git import Remote, config_variables, find_git, local_git
from buildkit.network.settings import without_login
from buildkit.recipe.model import CMake

PREFIX = "git+"
_SCHEMES = ("https", "http", "ssh", "git", "file")
_COMMIT = re.compile(r"[0-9a-f]{7,64}")
_DATED_COMMITS = 5000
_USAGE = "Write it like git+https://HOST/PATH@REF, with #subdirectory=DIR if need be."


@dataclass(frozen=True)
class Repository:
    """A project in a git repository, as in git+URL@REF#subdirectory=DIR."""

    address: str = field(repr=False)
    """It may hold a password."""
    ref: str
    subdirectory: str
    commit: str = ""
    """What `ref` stands for, once that is known."""

    @classmethod
    def parse(cls, text: str) -> "Repository":
        """Parse git+URL@REF#subdirectory=DIR, as pip writes it."""
        without_login(url := text[len(PREFIX) :])  # which refuses what cannot be split
        parts = urlsplit(url)
        path, at, ref = parts.path.rpartition("@") if "@" in parts.path else (parts.path, "", "")
        ref = unquote(ref)
        if parts.scheme not in _SCHEMES or not path.strip("/") or (at and not ref):
            raise InputError(f"'{text}' is not the address of a repository.", _USAGE)
        if re.search(r"^-|[\s\x00-\x1f~^:?*\[\\]", ref):
            raise InputError(f"'{ref}' is not a branch, tag or commit.", _USAGE)
        inner = PurePosixPath(parse_qs(parts.fragment).get("subdirectory", ["."])[0])
        if inner.is_absolute() or ".." in inner.parts:
            raise InputError(f"The subdirectory {inner} is not inside the repository.", _USAGE)
        return cls(f"{parts.scheme}://{parts.netloc}{path}", ref or "HEAD", str(inner))

    @property
    def name(self) -> str:
        """The repository's name, which stands for the project's until that is checked out."""
        path = PurePosixPath(unquote(urlsplit(self.address).path).removesuffix("/.git"))
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", path.name.removesuffix(".git")).strip("-._")

    @property
    def place(self) -> tuple[str, str]:
        """The address without its login, and the subdirectory. No commit changes them."""
        return without_login(self.address), self.subdirectory

    def __str__(self) -> str:
        inner = "" if self.subdirectory == "." else f"#subdirectory={self.subdirectory}"
        return redact(f"{PREFIX}{self.address}@{self.ref}{inner}")


def check_out(context: Context, repository: Repository) -> tuple[Path, str]:
    """Return a cached checkout with its submodules, and its commit.

    It has the whole history, from which tools derive versions. A branch is followed, unless the
    commit is known. Offline, the last checkout is used.
    """
    ref, commit = repository.ref, repository.commit
    stem = f"git-{repository.name}-{fingerprint(without_login(repository.address), ref)}"
    if commit or context.offline:
        cached = _checkouts(context, stem)
        fitting = (each.name for each in cached if _head_commit(each).startswith(commit))
        name = next(fitting, f"{stem}-{commit}")
    else:
        remote = Remote(context, repository.address)
        listing = remote.run("the list of branches and tags", "ls-remote", "--", remote.address)
        commit, tags = _resolve_ref(listing, remote, ref), re.findall(r".*\trefs/tags/.*", listing)
        name = f"{stem}-{commit}-{fingerprint(tags)}"  # a new tag may give a new version

    def fill(entry: Path) -> None:
        context.require_network(str(repository))
        context.step(f"Cloning {repository}", "cloning")
        remote = Remote(context, repository.address)
        _fetch_history(remote, entry / "tree", _last_checkout(context, repository, remote))
        _check_out_commit(remote, ref, commit, entry / "tree")
        _remove_tokens(entry / "tree/.git")
        for dot_git in list(entry.rglob(".git")):
            _set_commit_dates(dot_git.parent)

    entry = context.cached("downloads", name, fill)
    return entry / "tree", _head_commit(entry)


def redirect_clones(runner: Runner, cmake: CMake, folder: Path) -> Runner:
    """Return a runner whose git clones the recipe's `clones` from mirrors in the cache.

    Filling the project's folders beforehand would not work, since its clone step erases them.
    """
    redirects = {}
    for name, file in cmake.clones.items():
        text = read_text(folder / file) if (folder / file).is_file() else ""
        if address := _cmake_argument("GIT_REPOSITORY", text):
            tag = _cmake_argument("GIT_TAG", text) or "HEAD"
            commit = cmake.commits.get(f"{name}@{tag}")
            mirror = cached_mirror(runner.context, name, address, tag, commit)
            redirects[f"url.{mirror}.insteadOf"] = address
    if not redirects:
        return runner
    if str(programs := find_git(runner.context).parent) not in process.SYSTEM_PATH:
        runner = runner.with_path(programs)
    return runner.with_env(config_variables(redirects))


def cached_mirror(
    context: Context, name: str, address: str, tag: str, commit: str | None = None
) -> Path:
    """Return a cached bare clone, in which `tag` is at the locked commit or else at `commit`."""
    group = f"clone: {name}"

    def fill(entry: Path, pins: Sequence[Input]) -> list[Input]:
        context.require_network(f"The repository of {name}")
        context.step(f"Cloning {name}", "cloning")
        remote, mirror = Remote(context, address), entry / "mirror.git"
        run, inside = partial(remote.run, f"{tag} of {name}"), f"--git-dir={mirror}"
        run("clone", "--bare", "--no-local", "--", remote.address, mirror)
        # Its settings hold the address, and so perhaps a token.
        (mirror / "config").write_text(redact(read_text(mirror / "config")), "utf-8")
        if wanted := pins[0].version if pins else commit:  # a branch has perhaps moved on since
            run(inside, "update-ref", f"refs/heads/{tag}", wanted)
        found = run(inside, "rev-parse", "--verify", "--end-of-options", f"{tag}^{{commit}}")
        return [Input("source", group, name, found.split()[-1], "")]

    entry = f"git-{name}-{fingerprint(address, tag, *filter(None, [commit]))}"
    return context.pinned("downloads", entry, ("source", group), fill) / "mirror.git"


def _checkouts(context: Context, stem: str) -> list[Path]:
    """Return the cached checkouts whose names start with `stem`, the newest first."""
    entries = filter(cache.is_complete, context.folder("downloads").glob(f"{stem}-*"))
    return sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True)


def _head_commit(entry: Path) -> str:
    return (entry / "tree/.git/HEAD").read_text("utf-8").strip()


def _resolve_ref(listing: str, remote: Remote, ref: str) -> str:
    """Return the commit of a branch, tag or hash, given the output of `git ls-remote`."""
    commits = {name: commit for commit, name in re.findall(r"(?m)^(\w+)\t(\S+)$", listing)}
    for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}"):
        if commit := commits.get(f"{name}^{{}}", commits.get(name)):  # ^{} is what a tag points at
            return str(commit)
    if _COMMIT.fullmatch(ref.lower()):
        return ref.lower()
    names = re.findall(r"(?m)\trefs/(?:heads|tags)/([^\s^]+)$", listing)
    nearest = get_close_matches(ref, names, n=1)
    raise InputError(
        f"{remote.address} has no branch or tag '{ref}'.",
        f"Did you mean '{nearest[0]}'?" if nearest else "'git ls-remote' lists those that it has.",
    )


def _last_checkout(context: Context, repository: Repository, remote: Remote) -> Path | None:
    """Return the newest checkout of any branch or commit from the same address."""
    for entry in _checkouts(context, f"git-{repository.name}"):
        settings = text_if_readable(entry / "tree/.git/config")
        if f"url = {redact(remote.address)}\n" in f"{settings}\n":
            cache.hold(entry)
            if cache.is_complete(entry) and not cache.find_damaged_file(entry, contents=False):
                return entry / "tree"
    return None


def _fetch_history(remote: Remote, tree: Path, earlier: Path | None) -> None:
    """Clone, or share an earlier checkout's objects through hard links and fetch what is new."""
    if earlier is None:
        clone = ("clone", "--quiet", "--no-checkout", "--", remote.address, tree)
        remote.run("the repository", *clone)
        return

    def share(file: str, copy: str) -> None:
        is_object = re.search(r"/objects/(pack|[0-9a-f]{2})/[^/]+$", file)  # those never change
        (link_file if is_object else shutil.copyfile)(Path(file), Path(copy))

    shutil.copytree(earlier / ".git", tree / ".git", copy_function=share)
    remote.run("the repository", "-C", tree, "remote", "set-url", "--", "origin", remote.address)
    options = ("--force", "--tags", "--prune", "--prune-tags", "--no-recurse-submodules")
    remote.run("the repository", "-C", tree, "fetch", "--quiet", "--no-auto-gc", *options, "origin")


def _check_out_commit(remote: Remote, ref: str, commit: str, tree: Path) -> None:
    def git(*arguments: str) -> str:
        return remote.run(f"the commit {commit}", "-C", tree, *arguments)

    if commit not in git("rev-list", "--no-walk", "--ignore-missing", commit, "--"):
        # It is on no branch, as with a pull request.
        git("fetch", "--quiet", "origin", ref if ref.startswith("refs/") else commit)
    git("checkout", "--quiet", "--force", "--detach", commit)
    # git lets a submodule be a local folder only if told to.
    local = ["-c", "protocol.file.allow=always"] if remote.address.startswith("file:") else []
    git("submodule", "--quiet", "sync", "--recursive")  # one may have moved since the last commit
    git(*local, "submodule", "--quiet", "update", "--init", "--force", "--recursive")


def _set_commit_dates(tree: Path) -> None:
    """Give each file the date of the last commit that changed it.

    git dates files in the order in which it writes them, so chance would decide whether make or
    Cython generates a committed file again.
    """
    options = ("--first-parent", "--no-renames", f"--max-count={_DATED_COMMITS}", "--format=/%ct")
    dates: dict[str, int] = {}
    date = 1 << 62
    for word in local_git(tree, "log", "-z", "--name-only", *options):
        if word.startswith("/"):  # several commits may share a second
            date = min(int(word[1:]), date - 1)
        else:
            dates.setdefault(word.removeprefix("\n"), date)
    for name in local_git(tree, "ls-files", "-z") if dates else ():
        if os.path.lexists(tree / name):
            os.utime(tree / name, (dates.get(name, date - 1),) * 2, follow_symlinks=False)


def _remove_tokens(dot_git: Path) -> None:
    """Remove any token in an address from what git has noted, for the submodules too."""
    for settings in list(dot_git.rglob("config")):
        if (settings.parent / "objects").is_dir():
            settings.write_text(redact(settings.read_text("utf-8")), "utf-8")
            for name in ("logs", "FETCH_HEAD"):
                remove_tree(settings.parent / name)


def _cmake_argument(name: str, cmake: str) -> str:
    found = re.search(rf'(?m)^[^#\n]*\b{name}\s+"?([^\s")]+)', cmake)
    return found[1] if found else ""
