"""The table of symbols and the library of replacements, compared with real releases of glibc."""

import re
import subprocess
import tomllib
from decimal import Decimal
from functools import cache
from pathlib import Path

import pytest

from buildkit.backport import symbols
from buildkit.backport.symbols import PREFIX, Substitute, find_substitute, is_faulty
from buildkit.core.context import Context
from buildkit.core.versions import version_key
from buildkit.target.load import load_profile
from buildkit.toolchain.compilers import DEFAULT_VERSIONS, CompilerChoice, get_compilers
from buildkit.toolchain.cross import get_emulator
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

pytestmark = pytest.mark.toolchain
both_cpus = pytest.mark.parametrize("arch", ["x86_64", "aarch64"])

NEW = "2.39"
TABLE = tomllib.loads(Path(symbols.__file__).with_suffix(".toml").read_text())
PROFILES = {"x86_64": "manylinux_2_17", "aarch64": "manylinux_2_28-aarch64"}
LOADER = ".loader"  # Programs find it in the current folder, so one runs on any glibc.
LIBRARIES = re.compile(r"lib(c|m|pthread|dl|rt|util|resolv|anl)\.so\.\d")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, (result.returncode, result.stdout[-300:], result.stderr[:1500])
    return result.stdout


@cache
def sysroot(arch, glibc):
    return get_sysroot(Context(), SysrootChoice(glibc, None, arch=arch))


@cache
def gcc(arch):
    return get_compilers(Context(), CompilerChoice("gcc", DEFAULT_VERSIONS["gcc"], arch=arch))


@cache
def replacements(arch):
    return symbols.replacement_library(Context(), load_profile(PROFILES[arch]))


def defined(file):
    """Map each exported name and version to its address, and whether it is the default."""
    lines = run("nm", "-D", "--defined-only", "--with-symbol-versions", file)
    found = re.findall(r"^(\w+) [^A] (\w+)(@*)(\S*)$", lines, re.MULTILINE)
    return {(name, version): (address, at != "@") for address, name, at, version in found}


@cache
def exports(arch, glibc):
    files = (file for file in sysroot(arch, glibc).libdir.iterdir())
    return {file.name: defined(file) for file in files if LIBRARIES.fullmatch(file.name)}


def everything_new(arch):
    libgcc = defined(gcc(arch).find_library("libgcc_s.so.1"))
    return {symbol for each in (*exports(arch, NEW).values(), libgcc) for symbol in each}


@both_cpus
@pytest.mark.parametrize("glibc", ["2.17", "2.28"])
def test_the_target_has_every_substitute_as_its_default(arch, glibc):
    own, checked = defined(replacements(arch)), 0
    for name, version in everything_new(arch):
        number = version.removeprefix("GLIBC_")
        if number[0].isdigit() and version_key(number) <= version_key(glibc):
            continue
        if found := find_substitute(arch, glibc, name, version):
            library = exports(arch, glibc)[found.library] if found.library else own
            assert library[found.name, found.version or ""][1], found
            checked += 1
    assert checked > 200


@both_cpus
def test_a_moved_or_renamed_symbol_is_the_same_code_in_a_new_glibc(arch):
    new = {s: at for each in exports(arch, NEW).values() for s, (at, _) in each.items()}
    different = set()
    for name, version in new:
        found = find_substitute(arch, "2.31", name, version)
        if found and found.library and new[name, version] != new[found.name, found.version]:
            different.add(name)
    only_svid_errors = "exp expf exp2 exp2f exp10 exp10f log logf log2 log2f pow powf"
    only_svid_errors += " hypot hypotf fmod fmodf"
    assert different == set(only_svid_errors.split())


def test_the_table_names_only_real_symbols_and_the_library_only_those():
    real = everything_new("x86_64") | everything_new("aarch64")
    replaced = {(n, v) for v, names in TABLE["replaced"].items() for n in names.split()}
    older = {
        (word.partition("=")[0], f"GLIBC_{group['since']}")
        for group in TABLE["older"]
        for word in group["names"].split()
    }
    assert (replaced | older) - real == set()
    faulty = " ".join([*TABLE["faulty"].values(), *TABLE["extended"].values()]).split()
    wanted = {PREFIX + name for name in (*faulty, *(name for name, _ in replaced))}
    assert {name for name, _ in defined(replacements("x86_64"))} == wanted


@both_cpus
def test_a_symbol_that_kept_its_version_kept_its_library(arch):
    old = exports(arch, "2.17")
    for library, each in exports(arch, NEW).items():
        for (name, version), (_, is_default) in each.items():
            number = version.removeprefix("GLIBC_")
            if is_default and number[0].isdigit() and version_key(number) <= (2, 17):
                assert (name, version) in old[library]


def test_the_lookup_prefers_the_targets_own_and_never_guesses():
    wait = ("pthread_cond_clockwait", "GLIBC_2.34")
    own = Substitute(wait[0], "libpthread.so.0", "GLIBC_2.30")
    assert find_substitute("x86_64", "2.31", *wait) == own
    assert find_substitute("x86_64", "2.28", *wait) == Substitute(PREFIX + wait[0])
    assert find_substitute("x86_64", "2.17", "quick_exit", "GLIBC_2.24") is None
    assert find_substitute("x86_64", "2.17", "exp", "GLIBC_2.99") is None
    assert find_substitute("x86_64", "2.17", "catanh", "GLIBC_2.99") is None
    assert find_substitute("x86_64", "2.12", "exp", "GLIBC_2.29") is None
    assert find_substitute("ppc64le", "2.17", "exp", "GLIBC_2.29") is None
    assert is_faulty("2.17", "catanh", "GLIBC_2.2.5")
    assert not is_faulty("2.18", "catanh", "GLIBC_2.2.5")
    assert is_faulty("2.28", "sysconf", "GLIBC_2.2.5", built_for="2.34")
    assert not is_faulty("2.17", "sysconf", "GLIBC_2.2.5", built_for="2.28")


def run_on(arch, glibc, program, *arguments, cwd):
    libdir = sysroot(arch, glibc).libdir
    folders = (libdir, replacements(arch).parent, gcc(arch).find_library("libgcc_s.so.1").parent)
    setting = "LD_LIBRARY_PATH=" + ":".join(map(str, folders))
    start = ["env"] if arch == "x86_64" else [get_emulator(Context(), arch), "-E"]
    cwd.mkdir()
    (cwd / LOADER).symlink_to(next(libdir.glob("ld-linux-*")))
    return run(*start, setting, program, *arguments, cwd=cwd, input="0b110").splitlines()


def link(arch, source, folder):
    """Compile for the new glibc. Link the result for it, and for 2.17 with the substitutes."""
    cc, new, old = gcc(arch).cc, sysroot(arch, NEW), sysroot(arch, "2.17")
    flags = ("-w", "-fno-builtin", "-fPIC", f"--sysroot={new.root}")
    run(cc, *flags, "-c", source, "-o", "main.o", cwd=folder)
    program = ("-pie", f"-Wl,--dynamic-linker={LOADER}", "main.o")
    run(cc, *flags, *program, "-lm", "-shared-libgcc", "-o", "new", cwd=folder)
    renames = set()
    for name, version in re.findall(r"(\w+)@+(\S+)", run("nm", "-D", folder / "new")):
        is_new = (name, version) not in exports(arch, "2.17")["libm.so.6"]
        if is_new or is_faulty("2.17", name, version):
            found = find_substitute(arch, "2.17", name, version)
            renames |= {(name, found.name)} if found else set()
    options = [f"--redefine-sym={name}={other}" for name, other in renames if name != other]
    objcopy = cc.with_name(cc.name.replace("gcc", "objcopy"))
    run(objcopy, *options, "main.o", cwd=folder)
    run(objcopy, *options, next(new.root.glob("usr/lib*/Scrt1.o")), "Scrt1.o", cwd=folder)
    libraries = (replacements(arch), "-lm", "-ldl", "-lpthread")
    run(cc, f"--sysroot={old.root}", "-B.", *program, *libraries, "-o", "old", cwd=folder)
    return {other for _, other in renames}


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    @cache
    def build(arch):
        folder = tmp_path_factory.mktemp(arch)
        called = link(arch, Path(__file__).with_name("replacements.c"), folder)
        assert {name for name, _ in defined(replacements(arch))} <= called
        return folder / "old", run_on(arch, NEW, folder / "new", cwd=folder / "work")

    return build


def agree(expected, actual):
    """Compare two lines. A complex result may be off by 8 in the last place, but not in sign."""
    if expected == actual or not (expected.startswith("complex") and actual.startswith("complex")):
        return expected == actual
    (*call, digits, x, y), (*other_call, _, other_x, other_y) = expected.split(), actual.split()

    def close(a, b):
        if not (a.is_finite() and b.is_finite()):
            return (a.is_nan() and b.is_nan()) or a == b
        return a.is_signed() == b.is_signed() and abs(a - b) * 2 ** (int(digits) - 4) <= abs(a)

    parts = ((x, other_x), (y, other_y))
    return call == other_call and all(close(Decimal(a), Decimal(b)) for a, b in parts)


@pytest.mark.parametrize(
    ("arch", "glibc", "arguments"),
    [
        ("x86_64", "2.17", ()),
        ("x86_64", "2.17", ("old-kernel",)),
        ("x86_64", "2.28", ()),
        ("x86_64", NEW, ()),
        ("aarch64", "2.17", ()),
    ],
)
def test_replacements_do_what_a_new_glibc_does(comparison, tmp_path, arch, glibc, arguments):
    program, expected = comparison(arch)
    actual = run_on(arch, glibc, program, *arguments, cwd=tmp_path / "work")
    wrong = [f"{a}\n{b}" for a, b in zip(expected, actual, strict=True) if not agree(a, b)]
    assert not wrong, f"{len(wrong)} differ:\n" + "\n".join(wrong[:40])


def test_lgamma_leaves_a_programs_own_signgam_alone(tmp_path):
    source = tmp_path / "own.c"
    source.write_text(
        "int signgam = 7; double lgamma(double); int printf(const char *, ...);\n"
        'int main(void) { lgamma(-0.5); printf("%d", signgam); }\n'
    )
    link("x86_64", source, tmp_path)
    assert run_on("x86_64", "2.17", tmp_path / "old", cwd=tmp_path / "work") == ["7"]


def test_a_library_stays_loaded_for_its_thread_local_destructors(tmp_path):
    (tmp_path / "plugin.c").write_text(
        f"int puts(const char *), {PREFIX}__cxa_thread_atexit_impl(); extern void *__dso_handle;\n"
        'static void end(void *unused) { puts("destroyed"); }\n'
        f"void use(void) {{ {PREFIX}__cxa_thread_atexit_impl(end, 0L, &__dso_handle); }}\n"
    )
    (tmp_path / "host.c").write_text(
        "#include <dlfcn.h>\n"
        'int main(void) { void *plugin = dlopen("../plugin.so", RTLD_NOW);\n'
        '  ((void (*)(void))dlsym(plugin, "use"))(); return dlclose(plugin); }\n'
    )
    flags = (f"--sysroot={sysroot('x86_64', '2.17').root}", "-shared", "-fPIC", "-o", "plugin.so")
    run(gcc("x86_64").cc, *flags, "plugin.c", replacements("x86_64"), cwd=tmp_path)
    link("x86_64", tmp_path / "host.c", tmp_path)
    assert run_on("x86_64", "2.17", tmp_path / "old", cwd=tmp_path / "work") == ["destroyed"]
