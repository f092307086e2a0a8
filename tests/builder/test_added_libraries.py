"""Native libraries that nobody has named: finding, pinning and bundling them."""

import json
import zipfile
from uuid import uuid4

import pytest

from buildkit import Context, InputError, plan_wheel
from tests.support.backends import OPTIONAL_YAML, by_command, by_setuptools
from tests.support.builds import OLD_GLIBC, build, contents, evaluate
from tests.support.projects import write_tree

# It works without either library, and tells what each has found.
SECURE = """
#if __has_include(<sasl/sasl.h>)
#include <openssl/x509.h>
#include <sasl/sasl.h>
#include <string.h>
const char *certificates(void) { return X509_get_default_cert_dir(); }
int has_plugin(void) {
    sasl_client_init(0);
    for (const char **name = sasl_global_listmech(); *name; name++)
        if (!strcmp(*name, "PLAIN")) return 1;
    return 0;
}
#endif
"""


def new_project(tmp_path, files):
    """In a folder of which the cache remembers no build."""
    return write_tree(tmp_path / uuid4().hex, files)


def added(plan):
    return plan["added_libraries"]


@pytest.mark.toolchain
def test_a_missing_header_is_supplied_pinned_and_remembered(cli, tmp_path):
    project, lock = new_project(tmp_path, OPTIONAL_YAML), tmp_path / "buildkit.lock"
    options = (project, *OLD_GLIBC, "--no-test")
    locking = cli("lock", *options, cwd=tmp_path)
    assert locking.returncode == 0, locking.stderr
    assert "again, with libyaml (for yaml.h)" in locking.stderr
    assert '"library", group = "added", name = "libyaml"' in lock.read_text()
    assert added(plan_wheel(project, "manylinux_2_17").to_json()) == ["libyaml"]

    # Another folder has only the lock to go by.
    moved = project.rename(tmp_path / uuid4().hex)
    assert added(plan_wheel(moved, "manylinux_2_17").to_json()) == []
    wheel = build(cli, moved, *options[1:], "--locked", cwd=tmp_path)
    assert "again" not in wheel["stderr"]
    assert any(".libs/libyaml-" in name for name in contents(tmp_path / wheel["path"]))


@pytest.mark.toolchain
def test_optional_libraries_are_supplied_and_work_once_bundled(cli, tmp_path):
    flags = "-Wl,--no-as-needed $(pkg-config --libs libsasl2 libcrypto 2>/dev/null)"
    project = new_project(tmp_path, by_command(f"cc {flags}", SECURE))
    wheel = build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert added(wheel["plan"]) == ["cyrus-sasl", "openssl"]
    with zipfile.ZipFile(wheel["path"]) as archive:
        home = bytes(Context().home)
        assert [name for name in archive.namelist() if home in archive.read(name)] == []
    answers = (
        "(c := __import__('ctypes')) and (lib := c.CDLL(tiny.__path__[0] + '/libtiny.so'))"
        " and not setattr(lib.certificates, 'restype', c.c_char_p)"
        " and (lib.certificates(), lib.has_plugin(), c.CDLL(None).getenv(b'SASL_PATH'))"
    )
    assert evaluate(cli, wheel, answers, *OLD_GLIBC) == "(b'/etc/ssl/certs', 1, 0)"


@pytest.mark.toolchain
def test_a_config_program_is_the_targets_and_a_library_that_breaks_the_build_is_dropped(
    cli, tmp_path
):
    source = "#if __has_include(<pcre2.h>)\n#error not this release\n#endif\nint tiny;"
    project = new_project(tmp_path, by_command("pcre2-config --prefix; cc", source))
    wheel = build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert "again, with pcre2 (for pcre2-config)" in wheel["stderr"]
    assert "The build fails with pcre2, which it can do without" in wheel["stderr"]
    assert added(wheel["plan"]) == []

    write_tree(project, {"tiny.c": f"{source}\nint edited;"})  # so that the wheel is not reused
    assert "again" not in build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)["stderr"]


@pytest.mark.toolchain
def test_so_is_a_library_with_which_the_wheel_fails_its_audit(cli, tmp_path):
    lose = "cc -shared tiny.c -o libgone.so && gone='-Wl,--no-as-needed -L. -lgone'"
    files = by_command(f"pcre2-config --prefix && {lose}; cc $gone", "int tiny;")
    wheel = build(cli, new_project(tmp_path, files), *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert "The build fails with pcre2, which it can do without" in wheel["stderr"]
    assert added(wheel["plan"]) == []


@pytest.mark.toolchain
def test_a_failed_build_gains_only_what_it_has_failed_for(cli, tmp_path):
    """Its failure is no reason for a library under the GPL, or for one that it has a copy of."""
    probes = "pkg-config --exists readline; pkg-config --exists libpcre2-8"
    files = by_command(f"{probes}; cc", "#include <yaml.h>\nint tiny;") | {"vendor/pcre2.h": ""}
    project = new_project(tmp_path, files)
    options = (project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert added(build(cli, *options)["plan"]) == ["libyaml"]

    # What the cache remembers does not outlive the build script that asked for it.
    write_tree(project, by_command("cc", "int tiny;"))
    assert added(plan_wheel(project, "manylinux_2_17").to_json()) == []


@pytest.mark.toolchain
def test_a_mistake_in_the_code_is_reported_without_another_attempt(cli, tmp_path):
    files = by_command("pkg-config --exists yaml-0.1 readline; cc", "int tiny = mistake;")
    result = cli("wheel", new_project(tmp_path, files), *OLD_GLIBC, "--no-test")
    assert (result.returncode, "again" in result.stderr) == (4, False), result.stderr
    assert "mistake" in result.stderr


@pytest.mark.toolchain
def test_a_library_under_the_gpl_comes_only_when_required_and_with_a_warning(cli, tmp_path):
    # Hunspell's package depends on readline's, for its program.
    optional = "#if __has_include(<readline/readline.h>)\n#error in reach\n#endif\nint tiny;"
    project = new_project(tmp_path, by_command("cc", optional))
    options = (project, *OLD_GLIBC, "--no-test", "--native-library", "hunspell", "-o", tmp_path)
    assert "GPL" not in build(cli, *options)["stderr"]

    required = "#include <stdio.h>\n#include <readline/readline.h>"
    write_tree(project, by_command("pkg-config lzo2; cc -Wl,--no-as-needed -lreadline", required))
    wheel = build(cli, *options)
    assert added(wheel["plan"]) == ["readline"]
    assert "warning: The wheel includes libreadline, which is under GPL-3.0" in wheel["stderr"]


def declaring(tmp_path, *requirements):
    table = f"\n[external]\nhost-requires = {json.dumps(requirements)}\n"
    return new_project(tmp_path, {"pyproject.toml": by_setuptools() + table})


def test_the_external_table_is_read_for_the_target(tmp_path):
    project = declaring(
        tmp_path,
        "dep:generic/postgresql@>=14",
        "pkg:generic/libyaml",
        "dep:virtual/compiler/c",
        "dep:virtual/interface/blas",
        "dep:generic/libffi; platform_machine == 'aarch64'",
        "dep:generic/zlib; platform_system == 'Windows'",
    )
    on_intel = ["libpq", "libyaml", "openblas"]
    assert added(plan_wheel(project, "manylinux_2_28").to_json()) == on_intel
    assert added(plan_wheel(project, "manylinux_2_28-aarch64").to_json()) == ["libffi", *on_intel]
    assert "libyaml/0.2.5@buildkit" in added(plan_wheel(project, "musllinux_1_2").to_json())
    named = plan_wheel(project, "manylinux_2_28", native_libraries=["yaml=0.2"])
    assert added(named.to_json()) == ["libpq", "openblas"]
    assert added(plan_wheel(project, "manylinux_2_28", find_libraries=False).to_json()) == []


@pytest.mark.parametrize("requirement", ["libpq", "dep:generic/libpq; on Linux"])
def test_a_malformed_external_dependency_is_refused(tmp_path, requirement):
    with pytest.raises(InputError, match="does not name an external dependency"):
        plan_wheel(declaring(tmp_path, requirement), "manylinux_2_28")
