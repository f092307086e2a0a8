"""What a bundled library from conda-forge finds on the target, and what comes with it."""

import subprocess
import sys
import zipfile

import pytest

from buildkit import Context
from buildkit.network import conda
from tests.support.backends import by_command
from tests.support.builds import OLD_GLIBC, build, contents, evaluate
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

SOURCE = """
#include <ldap.h>
#include <stdio.h>
int print_base(void) {
    char *base = NULL;
    ldap_get_option(NULL, LDAP_OPT_DEFBASE, &base);
    return puts(base ? base : "none");
}
"""


def test_a_library_reads_its_settings_where_each_distribution_keeps_them(cli, tmp_path):
    project = write_tree(tmp_path / "p", by_command("cc -Wl,--no-as-needed -lldap", SOURCE))
    options = ("--no-test", "--native-library", "openldap", "-o", tmp_path)
    with zipfile.ZipFile(build(cli, project, *OLD_GLIBC, *options)["path"]) as archive:
        archive.extractall(tmp_path / "site")
    code = f"import ctypes; ctypes.CDLL('{tmp_path}/site/tiny/libtiny.so').print_base()"

    def base_with(*folders):
        files = {f"{each}/ldap.conf": f"BASE dc={each}\n" for each in folders}
        etc = write_tree(tmp_path / "-".join(("etc", *folders)), files | {"hosts": ""})
        view = ("--dev-bind", "/", "/", "--bind", etc, "/etc")
        bwrap = conda.program(Context(), "bwrap", "bubblewrap")
        return subprocess.check_output([bwrap, *view, sys.executable, "-c", code], text=True)

    assert base_with("openldap") == "dc=openldap\n"
    assert base_with("ldap", "openldap") == "dc=ldap\n"
    assert base_with() == "none\n"


def test_ncurses_knows_the_terminal(cli, tmp_path):
    source = """
        #include <curses.h>
        #include <term.h>
        int colours(void) { int found; setupterm("xterm", 1, &found); return tigetnum("colors"); }
    """
    project = write_tree(tmp_path / "p", by_command("cc -Wl,--no-as-needed -ltinfow", source))
    options = ("--no-test", "--native-library", "ncurses", "-o", tmp_path)
    wheel = build(cli, project, *OLD_GLIBC, *options)
    colours = "__import__('ctypes').CDLL(tiny.__path__[0] + '/libtiny.so').colours()"
    assert evaluate(cli, wheel, colours, *OLD_GLIBC) == "8"


def test_a_split_package_has_its_licence_and_an_rpath_leaves_no_trace(cli, tmp_path):
    flags = "-Wl,--no-as-needed -lfreetype -Xlinker -rpath -Xlinker $PWD/lib"
    project = write_tree(tmp_path / "p", by_command(f"cc {flags}", "int tiny;"))
    options = ("--no-test", "--native-library", "freetype", "-o", tmp_path)
    files = contents(build(cli, project, *OLD_GLIBC, *options)["path"])
    faults = [name for name, content in files.items() if bytes(Context().home) in content]
    has_licence = any(name.endswith("third-party/libfreetype/FTL.TXT") for name in files)
    assert (faults, has_licence) == ([], True)
