"""Write a Gramine manifest that trusts every file by its hash, and build an enclave from it."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from buildkit.bundle import libos
from buildkit.bundle.libos import EnclaveImage, Program, Resources, ToolRunner, with_headroom
from buildkit.bundle.measure import Accounting, Peak
from buildkit.bundle.stage import add_libc
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.target.profile import Profile
from buildkit.toolchain.sysroot import choose_libc_to_run_on

_SGX_DEVICE = "/dev/sgx_enclave"
# For the LibOS, which also holds the manifest there.
_OWN_MB, _OWN_THREADS = 64, 3
_SMALLEST_MB, _THREAD_STEP = 256, 8
# With no brace in a string, Jinja finds nothing to expand. It reads in the locale's encoding.
_ESCAPED = re.compile(r'[^ -~]|["\\{]')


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
        text = "".join(f"{line}\n" for line in _manifest(image, self.workdir))
        (folder / f"{image.name}.manifest.template").write_text(text, "ascii")

    def build(self, run: ToolRunner, folder: Path, name: str, command: Sequence[str]) -> Program:
        manifest = f"{name}.manifest"
        run(folder, "gramine-manifest", f"{manifest}.template", manifest)
        if not (os.access(_SGX_DEVICE, os.R_OK | os.W_OK) and shutil.which("gramine-sgx")):
            return Program(("gramine-direct", name), folder)
        run(folder, "gramine-sgx-sign", "--manifest", manifest, "--output", f"{manifest}.sgx")
        return Program(("gramine-sgx", name), folder)

    def by_hand(self, name: str, command: Sequence[str]) -> str:
        return f"gramine-manifest {name}.manifest.template {name}.manifest && gramine-direct {name}"


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _manifest(image: EnclaveImage, workdir: str) -> Iterator[str]:
    """Yield the manifest's lines. Its paths are relative, so the bundle can be moved."""
    root = image.staged.root

    def uri(path: Path) -> str:
        return _quoted(f"file:{path.relative_to(root.parent)}")

    yield f"libos.entrypoint = {_quoted(image.command[0])}"
    yield f"loader.argv = [{', '.join(map(_quoted, image.command))}]"
    for name, value in image.environment.items():
        yield f"loader.env.{_quoted(name)} = {_quoted(value)}"
    for name in image.host_variables:
        yield f"loader.env.{_quoted(name)} = {{ passthrough = true }}"
    yield ""
    yield f"fs.root.uri = {uri(root)}"
    yield f"fs.start_dir = {_quoted(workdir)}"
    yield "fs.mounts = ["
    for top in sorted(root.iterdir()):
        yield f"  {{ path = {_quoted(f'/{top.name}')}, uri = {uri(top)} }},"
    yield '  { path = "/tmp", type = "tmpfs" },'
    yield "]"
    yield ""
    yield f'sys.stack.size = "{libos.STACK_MB}M"'
    yield f"sys.fds.limit = {libos.OPEN_FILES}"
    yield "sys.enable_sigterm_injection = true"
    yield "sys.enable_extra_runtime_domain_names_conf = true"
    yield ""
    yield f"sgx.debug = {str(image.debug).lower()}"
    yield f'sgx.enclave_size = "{image.resources.memory_mb}M"'
    yield f"sgx.max_threads = {image.resources.threads}"
    yield "sgx.trusted_files = ["
    for path in sorted(filter(Path.is_file, root.rglob("*"))):  # a link looks like its file there
        yield f'  {{ uri = {uri(path)}, sha256 = "{file_digest(path)}" }},'
    yield "]"


def _quoted(text: str) -> str:
    """Return a TOML string in which Jinja finds nothing to expand."""
    return '"' + _ESCAPED.sub(lambda found: f"\\U{ord(found[0]):08x}", text) + '"'
