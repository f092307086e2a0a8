import re
import subprocess
from pathlib import Path

import pytest

from buildkit.explain.failures import SourceMap, first_error, known_fixes, step_failure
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
        "a.s:3: Error: no such instruction",
        "c++: fatal error: Killed signal terminated program cc1plus",
        "CMake Error at CMakeLists.txt:3 (message):\n  no",
        '../meson.build:2:0: ERROR: Dependency "zlib" not found',
        "src/a.pyx:5:4: undeclared name not builtin: x",
        "error[E0308]: mismatched types\n --> src/lib.rs:1:24\n  |\n1 | let x: u8 = ();",
        "error: expected one of `;`\n --> src/lib.rs:1:24",
        "a.f90:3:5:\n    3 |  x = = 1\n      |     1\nError: Invalid character in name at (1)",
        "\U0001f4a5 maturin failed\n  Caused by: Can't find Cargo.toml",
    ],
)
def test_the_first_real_error_is_found(error):
    excerpt = first_error(f"{NOISE}\x1b[1m{error}\x1b[0m\n{ENDING}")
    assert [line.strip() for line in excerpt.split("\n")] == [
        line.strip() for line in error.split("\n")
    ]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("a.c:1:1: fatal error: error writing to a.s: No space left on device", "disk is full"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "fewer jobs"),
    ],
)
def test_faults_of_the_machine_get_their_fix(line, fix):
    assert fix in step_failure("Compiling", NOISE + line, Path("a.log")).cure


@pytest.fixture
def source(tmp_path):
    home = tmp_path / "a home"
    write_tree(home, {"source/tree/src/a.cpp": "", "build/made.cpp": "", "build/a.cpp.o": ""})
    return SourceMap(home / "source/tree", Path("/my work"), home / "build")


def shown(output, source=None):
    return [line.strip() for line in first_error(NOISE + output + ENDING, source).split("\n")]


LD = "/tools/bin/x86_64-conda-linux-gnu-ld"
GCC_FAILED = "collect2: error: ld returned 1 exit status\n"
CLANG_FAILED = "clang++: error: linker command failed with exit code 1 (use -v to see invocation)\n"


@pytest.mark.parametrize(
    "lines",
    [
        [
            "ld: b.o: in function `main':",
            "b.c:(.text+0xa): undefined reference to `geo::area(int)'",
        ],
        ["ld: b.o: in function `f':", "b.c:(.text+0x0): multiple definition of `f'; a.o: first"],
        ["ld: cannot find -lfoo: No such file or directory"],
        ["ld: libv.a(v.c.o): relocation R_X86_64_32 against symbol `v' can not be used"],
        ["ld: unrecognized option '--frob'"],
        ["ld: warning: a.o: missing .note.GNU-stack section implies executable stack"],
        ["ld.lld: error: duplicate symbol: twice(int)", ">>> defined at b.cpp"],
        ["ld.lld: error: unable to find library -lfoo"],
    ],
)
@pytest.mark.parametrize("driver", [GCC_FAILED, CLANG_FAILED])
def test_the_linker_speaks_for_itself(lines, driver):
    output = re.sub("(?m)^ld:", f"{LD}:", "\n".join([*lines, ""]))
    assert shown(output + driver) == lines


@pytest.mark.parametrize("line", ["-- Use mold: OFF", "-- Found ld: /usr/bin/ld", "ld: /bin/ld"])
def test_a_line_that_names_a_linker_hides_no_error(line):
    assert shown(f"{line}\n[2/9] a.o\na.c:1:1: error: no\n") == ["a.c:1:1: error: no"]


@pytest.mark.parametrize("line", ["-- Use mold: OFF", "-- Found ld: /usr/bin/ld"])
def test_a_status_line_is_not_the_linkers(line):
    assert shown(f"{line}\nCMake Error at a:1 (message):\n") == ["CMake Error at a:1 (message):"]


def test_cargo_shows_the_linker_and_the_build_script_behind_its_own_words():
    linking = 'error: linking with `cc` failed\n  = note: "cc" "-m64"\n  = note: /bin/ld: no\n'
    assert shown(linking + GCC_FAILED) == ["ld: no"]
    script = "error: failed to run custom build command\n  --- stdout\n  x\n  --- stderr\n  why\n"
    assert shown(script + "  stack backtrace:\n") == ["--- stderr", "why"]


def test_a_flood_of_errors_gets_only_a_few_fixes_and_each_names_its_file():
    output = "".join(f"gcc: error: {number}.c: No such file or directory\n" for number in range(9))
    assert [fix[:8] for fix in known_fixes(output)] == [f"{n}.c: is " for n in range(4)]


def test_a_linkers_warning_hides_no_error():
    warned = f"{LD}: a.o: in function `f':\na.c:(.text+0x1): warning: `gets' is dangerous\n"
    assert shown(f"{warned}{LD}: warning: x\na.c:1:1: error: no\n") == ["a.c:1:1: error: no"]


GCC_TEMPLATE = """\
In file included from /c++/memory:65,
                 from ../source/tree/src/a.cpp:1:
/c++/new_allocator.h: In instantiation of 'void std::__new_allocator<_Tp>::construct(_Up*)':
/c++/stl_vector.h:1301:30:   required from 'void std::vector<_Tp>::push_back(const value_type&)'
 1301 |             _Alloc_traits::construct(this->_M_impl, this->_M_impl._M_finish,
../source/tree/src/a.cpp:3:73:   required from 'void add(std::vector<T>&, T&)'
    3 | all.push_back(one);
../source/tree/src/a.cpp:5:8:   required from here
    5 |     add(all, one);
      |     ~~~^~~~~~~~~~
/c++/new_allocator.h:191:11: error: use of deleted function
  191 |         { ::new((void *)__p) _Up(std::forward<_Args>(__args)...); }
      |           ^~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
/c++/unique_ptr.h:516:7: note: declared here
"""
CLANG_TEMPLATE = """\
In file included from ../source/tree/src/a.cpp:1:
/c++/new_allocator.h:191:11: error: use of deleted function
  191 |         { ::new((void *)__p) _Up(std::forward<_Args>(__args)...); }
      |                              ^   ~~~~~~~~~~~~~~~~~~~~~~~~~~~
/c++/alloc_traits.h:575:8: note: in instantiation of function template 'construct' requested here
  575 |           __a.construct(__p, std::forward<_Args>(__args)...);
../source/tree/src/a.cpp:3:73: note: in instantiation of member function 'push_back' requested here
    3 | all.push_back(one);
../source/tree/src/a.cpp:5:8: note: in instantiation of function template 'add' requested here
    5 |     add(all, one);
/c++/other.h:1:1: error: another
../source/tree/src/a.cpp:9:1: note: in instantiation of function template 'other' requested here
"""


@pytest.mark.parametrize("output", [GCC_TEMPLATE, CLANG_TEMPLATE], ids=["gcc", "clang"])
def test_a_template_error_has_the_users_lines_beside_it(output, source):
    error, _, _, inner, inner_code, outer, outer_code = shown(output, source)
    assert error == "/c++/new_allocator.h:191:11: error: use of deleted function"
    assert inner.startswith("/my work/src/a.cpp:3:73: ")
    assert outer.startswith("/my work/src/a.cpp:5:8: ")
    assert (inner_code, outer_code) == ("3 | all.push_back(one);", "5 |     add(all, one);")
    assert shown(output)[-1] == outer_code


@pytest.mark.parametrize(
    "spelling",
    [
        *("../source/tree/src/a.cpp", "{copy}/src/a.cpp", "{build}/../source/tree/src/a.cpp"),
        *("./src/a.cpp", "src/a.cpp", "./../source/tree/src/a.cpp", "a.cpp"),
    ],
)
@pytest.mark.parametrize("rest", [":2:1: error: no", ":(.text+0x1): undefined reference to `f'"])
def test_every_spelling_of_a_path_becomes_the_users_own(source, spelling, rest):
    output = spelling.format_map(vars(source)) + rest + "\n"
    assert shown(output, source) == [f"/my work/src/a.cpp{rest}"]


def test_other_files_are_not_taken_for_the_users(source):
    assert shown("made.cpp:1:1: error: no\n", source) == [f"{source.build}/made.cpp:1:1: error: no"]
    for line in ("gone.cpp:1:1: error: no", "a.cpp.o:(.text+0x1): undefined reference to `f'"):
        assert shown(line + "\n", source) == [line]


def test_a_name_that_a_generated_file_shares_is_not_guessed(source):
    write_tree(source.build, {"generated/a.cpp": ""})
    line = "a.cpp:(.text+0x1): undefined reference to `f'"
    assert shown(line + "\n", source) == [line]


def test_names_are_demangled():
    output = "a.o: undefined reference to `_ZN3geo4areaEi', not _ZERO\n"
    assert shown(output) == ["a.o: undefined reference to `geo::area(int)', not _ZERO"]


def test_a_real_compilers_template_error(source):
    code = "#include <memory>\nstruct Point {};\nauto point = std::make_unique<Point>(1, 2);\n"
    (source.copy / "src/a.cpp").write_text(code)
    command = ["g++", "-std=c++17", "-fsyntax-only", "../source/tree/src/a.cpp"]
    output = subprocess.run(command, cwd=source.build, capture_output=True, text=True).stderr
    lines = shown(output, source)
    assert ": error: " in lines[0]
    assert any(line.startswith("/my work/src/a.cpp:3:") for line in lines)


def test_mavens_cause_and_not_its_closing_advice():
    cause = "Failed to execute goal org.bytedeco:javacpp:1.5.7:build: Type a.B not present"
    lines = [cause, "", *["Re-run Maven using the -X switch to enable full debug logging."] * 9]
    output = "".join(f"[\x1b[1;31mERROR\x1b[m] {each}\n" for each in lines)
    assert first_error(output) == f"    [ERROR] {cause}"
