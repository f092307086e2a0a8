from pathlib import Path

import pytest

from buildkit.builder.failures import first_error, step_failure
from buildkit.core.mirrors import apt_mirrors
from tests.support.projects import write_tree

NOISE = """\
-- Performing Test HAS_WERROR - Failed
[1/9] Building CXX object error_codes.cpp.o
a.cpp:1:2: warning: unused variable 'error'
FAILED: b.o
c++ -Werror -c b.cpp
"""
ENDING = "[3/9] Building c.o\nninja: build stopped: subcommand failed.\nERROR: CMake build failed\n"


@pytest.mark.parametrize(
    "error",
    [
        "b.cpp:7:3: error: 'x' was not declared\n  7 | x;",
        "/my sources/b.cpp:1:10: fatal error: zlib.h: No such file or directory",
        "b.cpp:(.text+0x5): undefined reference to `f'",
        "ld.lld: error: undefined symbol: f",
        "c++: fatal error: Killed signal terminated program cc1plus",
        "CMake Error at CMakeLists.txt:3 (message):\n  no",
    ],
)
def test_the_first_real_error_is_found(error):
    excerpt = first_error(f"{NOISE}\x1b[1m{error}\x1b[0m\n{ENDING}")
    assert [line.strip() for line in excerpt.split("\n")] == [
        line.strip() for line in error.split("\n")
    ]


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("a.c:1:1: fatal error: error writing to a.s: No space left on device", "disk is full"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "fewer jobs"),
    ],
)
def test_faults_of_the_machine_get_their_cure(line, cure):
    assert cure in step_failure("Compiling", NOISE + line, Path("a.log")).cure


def test_apt_mirrors_in_both_formats(tmp_path):
    write_tree(
        tmp_path,
        {
            "sources.list": """
                deb [arch=amd64] http://one.invalid/debian/ stable main
                # deb http://off.invalid/debian stable main
                deb http://me:secret@private.invalid/debian stable main
            """,
            "sources.list.d/a.sources": "URIs: https://two.invalid/ubuntu\n",
            "sources.list.d/b.list": "deb https://vendor.invalid/apt stable main\n",
        },
    )
    assert apt_mirrors(tmp_path) == ["http://one.invalid/debian", "https://two.invalid/ubuntu"]
