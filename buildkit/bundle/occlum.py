"""Write Occlum.json and the file list for copy_bom, and build an Occlum enclave from them."""

import json
import re
import shlex
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from buildkit.bundle import libos, production
from buildkit.bundle.libos import EnclaveImage, Program, Resources, ToolRunner, with_headroom
from buildkit.bundle.measure import Accounting, Peak
from buildkit.bundle.production import ENCRYPTED, Overlay, Production, expect, find, take
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.sandbox.system import PREFIX
from buildkit.target.load import list_profiles
from buildkit.target.profile import Profile
from buildkit.toolchain import musl
from buildkit.toolchain.glibc import sdk_version
from buildkit.toolchain.sysroot import choose_sysroot

_BOM_FILE, _CONFIGURATION_FILE, _INSTANCE = "bom.yaml", "Occlum.json", "instance"
# An overlay's table of this name becomes the settings of Occlum's client for a key server.
_KEY_CLIENT = "init_ra_conf"
_SECTIONS = ("resource_limits", "process", "entry_points", "env", "metadata", "feature", "mount")
_MEMORY_STEP_MB, _THREAD_STEP = 256, 16
_HEAP_MB = 32
# The mount points and folders that the LibOS expects, as in its own template.
_BASE_FOLDERS = (
    *("bin", "dev", "etc", "ext2", "host", "lib", "lib64"),
    *("opt", "proc", "root", "sbin", "sys", "tmp"),
)
# `occlum build` makes each file a prerequisite in a makefile, and quotes only spaces and colons.
_SYNTAX_OF_MAKE = re.compile(r"[;|\t-\r]|\\[ :]|[\\) ]\Z")
# The instance's own path is not quoted at all.
_UNSAFE_IN_FOLDER = re.compile(r"[^\w/.,+@~-]")


class Occlum(libos.LibOs):
    title = "Occlum"
    programs = ("occlum", "copy_bom")
    workdir = "/host"
    accounting = Accounting(one_pool=True, holds_tmp=False)
    environment: Mapping[str, str] = {"OCCLUM": "yes"}

    def check(self, profile: Profile, memory_mb: int | None) -> None:
        """Fail unless the profile has the installed libc, which the image will get."""
        libc = profile.libc
        if libc.kind == "musl":
            if not choose_sysroot(profile).folder:
                raise InputError(
                    f"Profile '{profile.name}' does not say where Occlum's musl is.",
                    "Extend occlum-musl, or name its compiler as 'toolchain' under [libc].",
                )
        elif not libc.sysroot and (installed := sdk_version(profile)) not in (None, libc.version):
            fitting = (
                f"Use --profile {each.name}, for the wheels too."
                for each in list_profiles()
                if (each.libc.sdk, each.libc.version) == (libc.sdk, installed)
            )
            own = f'Set version = "{installed}" under [libc], in a profile that extends it.'
            raise InputError(
                f"Profile '{profile.name}' is for glibc {libc.version}, but the image would get "
                f"glibc {installed} from {libc.sdk}.",
                next(fitting, own),
            )

    def read_overlay(self, file: Path) -> Overlay:
        table = production.read_overlay(file, (*_SECTIONS, "untrusted_unix_socks", _KEY_CLIENT))
        pairs = [expect(each, str, "default") for each in take(table, "env.default", list) or ()]
        if not all("=" in each for each in pairs):
            raise InputError(f"An entry of env.default in {file} has no value.", "Write KEY=VALUE.")
        from_host = [
            expect(it, str, "untrusted") for it in take(table, "env.untrusted", list) or ()
        ]
        mounts = [expect(each, dict, "mount") for each in find(table, "mount", list) or ()]
        places = {
            expect(each.get("target"), str, "target"): expect(each.get("source"), str, "source")
            if each.get("type") == "hostfs"
            else ""
            for each in mounts
        }
        insecure = [f"a hostfs mount at {place}" for place, source in places.items() if source]
        insecure += [key for key in ("entry_points", "untrusted_unix_socks") if table.get(key)]
        checks = find(table, f"{_KEY_CLIENT}.ra_config", dict) or {}
        identity = (checks.get("verify_mr_enclave"), checks.get("verify_mr_signer"))
        if _KEY_CLIENT in table and "on" not in identity:
            insecure.append("a key server whose identity is not verified")
        return Overlay(
            table,
            dict(each.split("=", 1) for each in pairs),
            from_host,
            debug=take(table, "metadata.debuggable", bool),
            memory_mb=production.take_megabytes(table, "resource_limits.user_space_size"),
            threads=take(table, "resource_limits.max_num_of_threads", int),
            attest=_KEY_CLIENT in table,
            mounts=places,
            insecure=insecure,
        )

    def check_production(self, asked: Production, variables: Mapping[str, str]) -> list[str]:
        for place in asked.withheld:
            raise InputError(
                f"Occlum cannot fill an encrypted mount beforehand, and --include fills {place}.",
                "Have the enclave fetch those files, or encrypt the whole image with "
                "'occlum build --image-key'.",
            )
        if asked.attest and _KEY_CLIENT not in asked.overlay.settings:
            return [
                "Occlum always offers quotes, through /dev/sgx, so --attest changes nothing.\n"
                f"To fetch keys at the start, give the overlay a table {_KEY_CLIENT}."
            ]
        return []

    def fault_in_name(self, name: str) -> str:
        if "$" in name:
            return "copy_bom would read its '$' as a variable"
        found = _SYNTAX_OF_MAKE.search(name)
        return f"the makefile of 'occlum build' would misread its {found[0]!r}" if found else ""

    def fault_in_place(self, folder: Path) -> str:
        found = _UNSAFE_IN_FOLDER.search(str(folder))
        return f"'occlum build' cannot work in {folder}, for its {found[0]!r}" if found else ""

    def resources(self, peak: Peak, headroom: float, memory_mb: int | None) -> Resources:
        if memory_mb and memory_mb < peak.mapped_mb:
            raise libos.too_little_memory(peak, memory_mb, peak.mapped_mb)
        needed = peak.mapped_mb + libos.STACK_MB + _HEAP_MB
        return Resources(
            memory_mb or with_headroom(needed, headroom, _MEMORY_STEP_MB),
            with_headroom(peak.threads, headroom, _THREAD_STEP) + _THREAD_STEP,  # for its own
        )

    def write(self, image: EnclaveImage, folder: Path) -> None:
        (folder / _BOM_FILE).write_text(_bom(image), "utf-8")
        settings = _configuration(image)
        if client := settings.pop(_KEY_CLIENT, None):
            (folder / f"{_KEY_CLIENT}.json").write_text(json.dumps(client, indent=2) + "\n")
        (folder / _CONFIGURATION_FILE).write_text(json.dumps(settings, indent=2) + "\n")

    def build(
        self, run: ToolRunner, folder: Path, name: str, command: Sequence[str], asked: Production
    ) -> Program:
        instance, (options, files) = folder / _INSTANCE, _instance_parts(asked)
        for place in asked.encrypted:
            (folder / f"{ENCRYPTED}{place}").mkdir(parents=True, exist_ok=True)
        run(folder, "occlum", "new", _INSTANCE, *options)
        shutil.rmtree(instance / "image")  # it starts with the host's libraries
        for file in files:
            shutil.copyfile(folder / file, instance / file)
        run(instance, "copy_bom", "-f", f"../{_BOM_FILE}", "--root", str(instance / "image"))
        run(instance, "occlum", "build")
        return Program(("occlum", "run", *command), instance)

    def by_hand(self, name: str, command: Sequence[str], asked: Production) -> str:
        options, files = _instance_parts(asked)
        steps = [shlex.join(["mkdir", "-p", f"{ENCRYPTED}{place}"]) for place in asked.encrypted]
        steps += [" ".join(["occlum new", _INSTANCE, *options]), f"cd {_INSTANCE}", "rm -r image"]
        steps += [f"cp ../{file} ." for file in files]
        steps += [f'copy_bom -f ../{_BOM_FILE} --root "$PWD/image"', "occlum build"]
        return " && ".join([*steps, f"occlum run {shlex.join(command)}"])


def _instance_parts(asked: Production) -> tuple[list[str], list[str]]:
    """Return the options of `occlum new`, and the bundle's files that the instance needs."""
    if asked.overlay.settings.get(_KEY_CLIENT):
        return ["--init-ra", "grpc_ratls"], [_CONFIGURATION_FILE, f"{_KEY_CLIENT}.json"]
    return [], [_CONFIGURATION_FILE]


def _configuration(image: EnclaveImage) -> dict[str, Any]:
    """Return the contents of Occlum.json."""
    settings = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    memory_mb = image.resources.memory_mb
    settings["resource_limits"]["user_space_size"] = f"{memory_mb}MB"
    settings["resource_limits"]["max_num_of_threads"] = image.resources.threads
    settings["process"] = {  # their sum is what getrlimit reports as the address space
        "default_stack_size": f"{libos.STACK_MB}MB",
        "default_heap_size": f"{_HEAP_MB}MB",
        "default_mmap_size": f"{max(memory_mb - libos.STACK_MB - _HEAP_MB, 1)}MB",
    }
    settings["entry_points"] = [f"{PREFIX}/bin"]
    settings["env"] = {
        "default": [f"{key}={value}" for key, value in image.environment.items()],
        "untrusted": list(image.host_variables),
    }
    settings["metadata"]["debuggable"] = image.production.debug
    settings["mount"] += [  # a source starts at the instance
        {"target": place, "type": "sefs", "source": f"../{ENCRYPTED}{place}"}
        for place in image.production.encrypted
    ]
    production.merge(settings, image.production.overlay.settings, "target")
    return settings


def _bom(image: EnclaveImage) -> str:
    """Return bom.yaml. It names every file with its hash, so copy_bom seeks nothing on its host."""
    mounts = (*image.production.encrypted, *image.production.overlay.mounts)
    targets = [
        {"target": "/", "mkdirs": [*_BASE_FOLDERS, *(place[1:] for place in mounts)]},
        *_libc_targets(image),
        *_staged_targets(image.staged.root),
    ]
    return yaml.dump(
        {"targets": targets}, Dumper=_Quoting, sort_keys=False, default_flow_style=None, width=1000
    )


class _Quoting(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """A dumper that quotes names such as 1e3, which copy_bom's newer YAML reads as numbers."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> Any:
        is_text = tag.endswith(":str") and not value[:1].isalpha()
        return super().represent_scalar(tag, value, '"' if is_text else style)


def _libc_targets(image: EnclaveImage) -> Iterator[dict[str, Any]]:
    """Yield the entries that copy Occlum's own libc, since no other can call the LibOS."""
    profile, libdir = image.profile, image.system.libdir
    loader = PurePosixPath(profile.interpreter)
    if profile.libc.kind == "musl":  # which is its own loader
        source = musl.libc_of(choose_sysroot(profile))
        copy = _copy(str(source.parent), [source])
        copy["files"][0]["rename"] = loader.name
        yield {"target": str(loader.parent), "copy": [copy]}
        return
    sdk = profile.libc.sysroot or profile.libc.sdk
    folder = sdk / "lib" if sdk else Path(libdir)
    yield {"target": str(loader.parent), "copy": [_copy(str(folder), [folder / loader.name])]}
    libraries = [folder / name for name in image.staged.from_libc]
    yield {"target": libdir, "copy": [_copy(str(folder), libraries)]}


def _staged_targets(root: Path) -> Iterator[dict[str, Any]]:
    for folder in sorted(path for path in root.rglob("*") if path.is_dir()):
        name = folder.relative_to(root).as_posix()
        target: dict[str, Any] = {"target": f"/{name}"}
        entries = sorted(folder.iterdir())
        if links := [entry for entry in entries if entry.is_symlink()]:
            target["createlinks"] = [
                {"src": str(link.readlink()), "linkname": link.name} for link in links
            ]
        if files := [entry for entry in entries if entry.is_file() and entry not in links]:
            # A relative source starts at the folder above the image, which is the instance.
            target["copy"] = [_copy(f"../{root.name}/{name}", files)]
        yield target


def _copy(source: str, files: list[Path]) -> dict[str, Any]:
    """Return an entry that copies the files. Only Occlum's own may be absent, and lack a hash."""
    listed = [
        {"name": file.name}
        | ({"hash": file_digest(file).upper()} if file.is_file() else {})
        | {"autodep": False}
        for file in files
    ]
    return {"from": source, "files": listed}
