"""Libraries that the target has and a wheel does not bundle: MPI, GLib and the like."""

import pytest

from buildkit import Context, audit_paths, repair_wheel
from tests.support.builds import OLD_GLIBC, contents


def test_mpi_is_left_to_the_target(make_wheel, gcc, tmp_path):
    mpi = gcc("libmpi.so.40", "int MPI_Init;", "-Wl,-h,libmpi.so.40")
    user = gcc("libuser.so", "extern int MPI_Init; int *p = &MPI_Init;", mpi)
    wheel = make_wheel({"demo/libuser.so": user.read_bytes()}, tag="py3-none-linux_x86_64")
    repaired = repair_wheel(wheel, tmp_path, profile="manylinux_2_28", library_dirs=[mpi.parent])
    assert not any("libmpi" in name for name in contents(repaired.wheel))
    [audited] = audit_paths([repaired.wheel], profile="manylinux_2_28").artifacts
    [warning] = audited.warnings
    assert (warning.rule, audited.errors) == ("target-library", [])
    assert "the target must have Open MPI" in warning.message


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("soname", "symbol", "loads"),
    [("libglib-2.0.so.0", "g_strdup", True), ("libpcre2-8.so.0", "pcre2_config_8", False)],
)
def test_the_sandbox_gains_glib_but_not_what_that_needs(
    cli, make_wheel, gcc, soname, symbol, loads
):
    def needing(soname, symbol):
        library = gcc(soname, f"void {symbol}() {{}}", f"-Wl,-h,{soname}")
        return gcc("user.so", f"void {symbol}(); void *p = {symbol};", library).read_bytes()

    files = {"demo/liba.so": needing(soname, symbol), "demo/__init__.py": ""}
    wheel = make_wheel(files | {"demo/libb.so": needing("libglib-2.0.so.0", "g_free")})
    code = "import ctypes, demo; ctypes.CDLL(demo.__path__[0] + '/liba.so')"
    result = cli("run", *OLD_GLIBC, "--with", wheel, "--", "python", "-c", code)
    assert (result.returncode == 0) == loads, result.stderr
    assert loads or f"{soname}: cannot open" in result.stderr
    roots = (each.parent for each in Context().folder("sandbox").glob("glibc-*/.complete"))
    assert [each for each in roots if (each / ".complete").stat().st_nlink > 1] == []
