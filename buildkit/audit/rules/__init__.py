"""The checks that run on each artifact and target. They yield findings, and read no files."""

from collections.abc import Callable, Iterator

from buildkit.audit.findings import Finding
from buildkit.audit.rules import libraries, machine, modules, nd4j, packaging, symbols, versions
from buildkit.audit.subject import Subject

Check = Callable[[Subject], Iterator[Finding]]

# An error from one of these means that the binaries do not load on every system of a tag.
TAG_CHECKS: tuple[Check, ...] = (
    versions.target_versions,
    versions.separate_relocations,
    versions.unversioned_imports,
    versions.unversioned_cxx_imports,
    machine.cpu_and_libc,
    machine.cpu_level,
    machine.interpreter,
    libraries.needed_libraries,
    symbols.unreliable_symbols,
    machine.executable_stack,
    machine.alignment,
)
CHECKS: tuple[Check, ...] = (
    *TAG_CHECKS,
    versions.bundled_versions,
    versions.hidden_imports,
    versions.stale_needs,
    libraries.optional_dependencies,
    libraries.backport_libraries,
    libraries.seldom_installed,
    libraries.search_paths,
    symbols.undefined_symbols,
    symbols.ctypes_calls,
    modules.init_functions,
    modules.module_suffixes,
    modules.python_symbols,
    packaging.run_bits,
    machine.dlopen_flags,
    machine.static_tls,
    machine.relocations,
    machine.floating_point_mode,
    machine.programs,
    machine.kernel_interfaces,
    machine.gpu_code,
    machine.driver,
    nd4j.shared_cuda_runtime,
)
