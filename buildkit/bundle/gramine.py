"""Write a Gramine manifest that trusts every file by its hash, and build an enclave from it."""

import os
import re
import secrets
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from buildkit.binary.loader import with_dependencies
from buildkit.bundle import gramine_key, libos, production
from buildkit.bundle.libos import EnclaveImage, Program, Resources, ToolRunner, with_headroom
from buildkit.bundle.measure import Accounting, Peak
from buildkit.bundle.production import (
    ENCRYPT_TOOL,
    ENCRYPTED,
    Overlay,
    Production,
    Table,
    expect,
    find,
    take,
)
from buildkit.bundle.stage import add_libc
from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, inside, source_date_epoch
from buildkit.sandbox.system import PREFIX
from buildkit.target.profile import Profile
from buildkit.toolchain.sysroot import choose_libc_to_run_on

_SGX_DEVICE = "/dev/sgx_enclave"
# For the LibOS, which also holds the manifest there.
_OWN_MB, _OWN_THREADS = 64, 3
_SMALLEST_MB, _THREAD_STEP = 256, 8
# With no brace in a string, Jinja finds nothing to expand. It reads in the locale's encoding.
_ESCAPED = re.compile(r'[^ -~]|["\\{]')
_KEY_MODULE = "buildkit_key"
_NOT_FOR_OVERLAYS = ("libos.entrypoint", "loader.entrypoint", "loader.argv", "fs.root")
_OTHER_ARGUMENTS = ("insecure__use_cmdline_argv", "argv_src_file")  # Gramine takes only one source
# All that Gramine warns of on SGX, and what else its manual calls insecure or for debugging.
_INSECURE = re.compile(
    r"(insecure|debug|experimental)__|allowed_(files|ioctls)|file_check_policy|log_(level|file)"
    r"|sgx\.(seal_key|profile|vtune_profile|enable_stats)"
)
_SECURE_VALUES: tuple[Any, ...] = (False, [], "strict", "none", "error")


class Gramine(libos.LibOs):
    title = "Gramine"
    programs = ("gramine-manifest", "gramine-direct")
    workdir = "/tmp"
    accounting = Accounting(one_pool=False, holds_tmp=True)
    environment: Mapping[str, str] = {}

    def check(self, profile: Profile, memory_mb: int | None) -> None:
        if memory_mb and memory_mb != (above := _power_of_two(memory_mb)):
            raise InputError(
                f"The size of a Gramine enclave is a power of two, and {memory_mb} MB is not.",
                f"Give --memory {above // 2} or --memory {above}.",
            )

    def read_overlay(self, file: Path) -> Overlay:
        table = production.read_overlay(file, ("fs", "libos", "loader", "sgx", "sys"))
        for key, _ in production.flatten(table):
            if (name := ".".join(key[:2])) in _NOT_FOR_OVERLAYS:
                raise InputError(
                    f"With {name} from {file}, the enclave would not run what was tested.",
                    "Remove it. --script and --arg set the command.",
                )
        for name in ("libos", "sys.stack", "sys.fds"):
            find(table, name, dict)
        variables = take(table, "loader.env", dict) or {}
        from_host = [name for name, it in variables.items() if it == {"passthrough": True}]
        values = {
            name: expect(it.get("value") if isinstance(it, dict) else it, str, name)
            for name, it in variables.items()
            if name not in from_host
        }
        mounts = [expect(it, dict, "fs.mounts") for it in find(table, "fs.mounts", list) or ()]
        insecure = [
            name
            for key, value in production.flatten(table)
            if _INSECURE.search(name := ".".join(key)) and value not in _SECURE_VALUES
        ]
        if any(each.get("type") == "untrusted_shm" for each in mounts):
            insecure.append("a mount of type untrusted_shm")
        if (attestation := take(table, "sgx.remote_attestation", str)) not in (
            None,
            "none",
            "dcap",
        ):
            raise InputError(f"Gramine has no attestation '{attestation}'.", "Use --attest.")
        return Overlay(
            table,
            values,
            from_host,
            debug=take(table, "sgx.debug", bool),
            memory_mb=production.take_megabytes(table, "sgx.enclave_size"),
            threads=take(table, "sgx.max_threads", int),
            attest=attestation == "dcap",
            mounts={expect(each.get("path"), str, "path"): _host_path(each) for each in mounts},
            insecure=insecure,
        )

    def check_production(self, asked: Production, variables: Mapping[str, str]) -> list[str]:
        if not asked.encrypted:
            return []
        for mount in find(asked.overlay.settings, "fs.mounts", list) or ():
            is_elsewhere = mount.get("type") == "encrypted" and "uri" in mount
            if is_elsewhere and mount.get("key_name", "default") == "default":
                raise InputError(
                    f"A trial would write to your files at {mount['path']} with a throwaway key.",
                    f"Give that mount a key_name, or use --encrypted and make {ENCRYPTED} a link.",
                )
        if gramine_key.AUTHORITY not in variables:
            return [
                "On SGX, the encrypted mounts stay locked until they get a key.\nName a key server "
                f"with {gramine_key.AUTHORITY} and --attest, or see 'Build for an enclave'."
            ]
        if not asked.attest:
            raise InputError("A key server answers only an enclave that attests.", "Add --attest.")
        if not (asked.libc and (asked.libc[0] / gramine_key.LIBRARY).exists()):
            raise UnavailableError(
                f"The enclave needs Gramine's {gramine_key.LIBRARY} to ask the key server.",
                "Bundle on a machine that has Gramine's package. It needs no SGX.",
            )
        return []

    def installed_libc(self, profile: Profile) -> tuple[Path, str] | None:
        """Return Gramine's patched glibc, which calls it without a trap, unless that is too old."""
        if profile.libc.kind != "glibc" or not shutil.which("gramine-manifest"):
            return None
        question = ("--no-check", "-c", "runtime = '{{ gramine.runtimedir() }}'")
        answer = process.run(["gramine-manifest", *question], env=os.environ).output
        found = re.search(r'(?m)^runtime = "(.+)"$', answer)
        if not found or not (libc := Path(found[1], "libc.so.6")).is_file():
            return None
        banner = re.search(rb"release version (2\.\d+)", libc.read_bytes())
        version = banner[1].decode() if banner else "0"
        return (libc.parent, version) if Version(version) >= Version(profile.libc.version) else None

    def as_shipped(self, profile: Profile) -> Profile:
        """Return the profile with the libc that it is tested on, which goes into the image."""
        libc = profile.libc.model_copy(update={"version": choose_libc_to_run_on(profile).version})
        return profile.model_copy(update={"libc": libc})

    def resources(self, peak: Peak, headroom: float, memory_mb: int | None) -> Resources:
        if memory_mb and memory_mb < (least := peak.mapped_mb + _OWN_MB):
            raise libos.too_little_memory(peak, memory_mb, _power_of_two(least))
        wanted = with_headroom(peak.mapped_mb, headroom, 1) + _OWN_MB
        return Resources(
            memory_mb or _power_of_two(max(wanted, _SMALLEST_MB)),
            with_headroom(peak.threads, headroom, _THREAD_STEP) + _OWN_THREADS,
        )

    def write(self, image: EnclaveImage, folder: Path) -> None:
        add_libc(image.staged, image.system, image.staged.root)
        for place, content in _additions(image):
            (file := inside(image.staged.root, place)).unlink(missing_ok=True)
            file.write_bytes(content)
            file.chmod(0o755 if ".so" in file.name else 0o644)
            for path in (file, file.parent):
                os.utime(path, (source_date_epoch(),) * 2)
        text = "".join(f"{line}\n" for line in _toml_lines(_manifest(image, self.workdir)))
        (folder / f"{image.name}.manifest.template").write_text(text, "ascii")

    def build(
        self, run: ToolRunner, folder: Path, name: str, command: Sequence[str], asked: Production
    ) -> Program:
        manifest, arguments = f"{name}.manifest", _arguments(name, command, asked)
        run(folder, "gramine-manifest", f"{manifest}.template", manifest)
        if not (os.access(_SGX_DEVICE, os.R_OK | os.W_OK) and shutil.which("gramine-sgx")):
            return Program(("gramine-direct", *arguments), folder)
        run(folder, "gramine-sgx-sign", "--manifest", manifest, "--output", f"{manifest}.sgx")
        for place in asked.encrypted:
            (folder / f"{ENCRYPTED}{place}").mkdir(parents=True, exist_ok=True)
        return Program(("gramine-sgx", *arguments), folder)

    def for_trial(
        self, run: ToolRunner, start: Program, asked: Production, scratch: Path
    ) -> Program:
        """Without SGX, run the same manifest beside files that a throwaway key has encrypted."""
        if not asked.encrypted or start.argv[0] != "gramine-direct":
            return start
        if not shutil.which(ENCRYPT_TOOL):
            raise UnavailableError(f"This needs {ENCRYPT_TOOL} on PATH.", "Install all of Gramine.")
        (folder := scratch / "bundle").mkdir()
        for entry in Path(start.folder).iterdir():
            (folder / entry.name).symlink_to(entry)
        (key := scratch / "key").write_bytes(secrets.token_bytes(16))
        asked.copy_withheld(scratch / "clear")
        (folder / ENCRYPTED).mkdir()
        run(folder, ENCRYPT_TOOL, "encrypt", "-w", str(key), "-i", "../clear", "-o", ENCRYPTED)
        return Program(start.argv, folder, None, {gramine_key.TRIAL_KEY: key.read_bytes().hex()})

    def by_hand(self, name: str, command: Sequence[str], asked: Production) -> str:
        steps = [["mkdir", "-p", f"{ENCRYPTED}{place}"] for place in asked.encrypted]
        steps.append(["gramine-manifest", f"{name}.manifest.template", f"{name}.manifest"])
        steps.append(["gramine-direct", *_arguments(name, command, asked)])
        return " && ".join(map(shlex.join, steps))


def _arguments(name: str, command: Sequence[str], asked: Production) -> list[str]:
    """Return the arguments of gramine-direct. An overlay may leave the command to the host."""
    from_host = asked.overlay.settings.get("loader", {}).get(_OTHER_ARGUMENTS[0])
    return [name, *(command[1:] if from_host else ())]


def _host_path(mount: Table) -> str:
    """Return what a mount shows unencrypted, or nothing. One without a `uri` changes another."""
    if mount.get("type") in ("encrypted", "tmpfs") or mount.keys().isdisjoint({"uri", "type"}):
        return ""
    return expect(mount.get("uri"), str, "uri").removeprefix("file:") or "."


def _additions(image: EnclaveImage) -> Iterator[tuple[str, bytes]]:
    """Yield the place and contents of each file that only works under Gramine."""
    asked, system = image.production, image.system
    if asked.libc:
        runtime, names = asked.libc[0], [*image.staged.from_libc]
        if gramine_key.AUTHORITY in image.environment:
            names += with_dependencies([gramine_key.LIBRARY], [runtime])
        for place in (system.interpreter, *(f"{system.libdir}/{name}" for name in names)):
            if (source := runtime / Path(place).name).exists():
                yield place, source.read_bytes()
    if asked.encrypted:
        module = f"{PREFIX}/lib/{Path(image.command[0]).name}/site-packages/{_KEY_MODULE}"
        yield f"{module}.py", Path(gramine_key.__file__).read_bytes()
        yield f"{module}.pth", f"import {_KEY_MODULE}; {_KEY_MODULE}.install()\n".encode()


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _manifest(image: EnclaveImage, workdir: str) -> Table:
    """Return the manifest's settings. Its paths are relative, so the bundle can be moved."""
    root, asked = image.staged.root, image.production

    def uri(path: Path) -> str:
        return f"file:{path.relative_to(root.parent)}"

    from_host = (*image.host_variables, *([gramine_key.TRIAL_KEY] if asked.encrypted else []))
    mounts = [{"path": f"/{top.name}", "uri": uri(top)} for top in sorted(root.iterdir())]
    mounts.append({"path": "/tmp", "type": "tmpfs"})
    for place in asked.encrypted:
        mounts.append({"path": place, "type": "encrypted", "uri": f"file:{ENCRYPTED}{place}"})
    files = sorted(filter(Path.is_file, root.rglob("*")))  # a link looks like its file there
    manifest: Table = {
        "libos": {"entrypoint": image.command[0]},
        "loader": {
            "argv": list(image.command),
            "env": {**image.environment, **{name: {"passthrough": True} for name in from_host}},
        },
        "fs": {"root": {"uri": uri(root)}, "start_dir": workdir, "mounts": mounts},
        "sys": {
            "stack": {"size": f"{libos.STACK_MB}M"},
            "fds": {"limit": libos.OPEN_FILES},
            "enable_sigterm_injection": True,
            "enable_extra_runtime_domain_names_conf": True,
        },
        "sgx": {
            "debug": asked.debug,
            "enclave_size": f"{image.resources.memory_mb}M",
            "max_threads": image.resources.threads,
            **({"remote_attestation": "dcap"} if asked.attest else {}),
            "trusted_files": [{"uri": uri(path), "sha256": file_digest(path)} for path in files],
        },
    }
    production.merge(manifest, asked.overlay.settings, "path")
    if any(map(manifest["loader"].get, _OTHER_ARGUMENTS)):
        del manifest["loader"]["argv"]
    return manifest


def _toml_lines(manifest: Table) -> Iterator[str]:
    """Yield a line for each setting, and one for each table in a list."""
    for key, value in production.flatten(manifest):
        name = ".".join(map(_toml_key, key))
        if isinstance(value, list) and any(isinstance(each, dict) for each in value):
            yield from (f"{name} = [", *(f"  {_toml_value(each)}," for each in value), "]")
        else:
            yield f"{name} = {_toml_value(value)}"


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"\w+", key, re.ASCII) else _quoted(key)


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_toml_key(key)} = {_toml_value(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return _quoted(value) if isinstance(value, str) else str(value).lower()


def _quoted(text: str) -> str:
    """Return a TOML string in which Jinja finds nothing to expand."""
    return '"' + _ESCAPED.sub(lambda found: f"\\U{ord(found[0]):08x}", text) + '"'
