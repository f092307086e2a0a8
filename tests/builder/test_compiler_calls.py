"""What surrounds each run of the compiler: ccache, and the settings of its allocator."""

from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.builds import OLD_GLIBC, build
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain


def test_conans_packages_are_compiled_without_ccache(cli, tmp_path):
    recipe = f"""
        from conan import ConanFile

        class Dependency(ConanFile):
            name, version, description = "dependency", "1.0", "{uuid4()}"

            def build(self):
                self.run("echo 'int a;' > a.c && CCACHE_LOGFILE=ccache.log $CC -c a.c")
                self.run("echo Compiling left: $(ls a.o ccache.log)")
    """
    files = {"conan/dependency/conanfile.py": recipe, "conanfile.txt": "[requires]\ndependency/1.0"}
    project = write_tree(tmp_path / "project", C_PROJECT | files)
    wheel = build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert "Compiling left: a.o\n" in Path(wheel["log"]).read_text()


def test_the_compilers_allocator_is_tuned_unless_the_user_has_settings(cli, tmp_path):
    probe = """
        execute_process(COMMAND ${CMAKE_C_COMPILER} -wrapper sh,${CMAKE_SOURCE_DIR}/show.sh
                                -fsyntax-only ${CMAKE_SOURCE_DIR}/tiny.c)
    """
    files = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + probe,
        "show.sh": 'echo "The compiler has <$GLIBC_TUNABLES>"',
    }
    project = write_tree(tmp_path / "project", C_PROJECT | files)

    def log_of(*options):
        wheel = build(cli, project, *OLD_GLIBC, *options, "--no-test", "-o", tmp_path)
        return Path(wheel["log"]).read_text()

    assert "The compiler has <glibc.malloc.hugetlb=1:" in log_of()
    assert "The compiler has <>" in log_of("--env", "GLIBC_TUNABLES=")
