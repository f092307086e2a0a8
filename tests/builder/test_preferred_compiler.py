"""A release that is tuned for clang gets it where nothing counts on gcc, and keeps libgomp."""

from pathlib import Path

import pytest

from buildkit import plan_wheel
from buildkit.binary.read import wheel_binaries
from tests.support.builds import OLD_GLIBC, build, contents
from tests.support.projects import C_PROJECT, write_recipe
from tests.support.releases import STORED
from tests.support.wheels import write_profile

PROJECT = C_PROJECT | {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tiny C CXX)
        add_subdirectory(inner)
    """,
    "inner/CMakeLists.txt": """
        find_package(OpenMP REQUIRED)
        string(APPEND CMAKE_CXX_FLAGS " ${OpenMP_CXX_FLAGS}")  # which reach the linker too
        add_library(tiny SHARED ../tiny.cpp)
        target_link_libraries(tiny OpenMP::OpenMP_CXX)
        install(TARGETS tiny DESTINATION tiny)
    """,
    "tiny.cpp": """
        #include <omp.h>
        #include <unistd.h>
        #include <vector>
        #define PRAGMA(text) _Pragma(#text)
        // Each iteration must run once, even with another loop inside it.
        #define CHECK(...) { \\
            std::vector<int> runs(count + 1); \\
            Index last = 0; \\
            PRAGMA(omp parallel for num_threads(threads) lastprivate(last) schedule(__VA_ARGS__) \\
                   if(count > 2)) \\
            for (Index i = 0; i < count; i++) { \\
                last = i; \\
                wrong += nested && faults<Index>(2, 2, false) + faults<Index>(3, 2, false); \\
                __atomic_add_fetch(&runs[i], 1, __ATOMIC_RELAXED); \\
            } \\
            for (Index i = 0; i <= count; i++) wrong += runs[i] != (i < count); \\
            wrong += count && last != count - 1; \\
        }
        template <class Index> int faults(Index count, int threads, bool nested) {
            _Atomic(int) wrong = 0;
            CHECK(static) CHECK(static, 4) CHECK(dynamic) CHECK(dynamic, 4) CHECK(guided)
            return wrong;
        }
        // Two threads that added their shares at the same time would lose one.
        int add_slowly(int total, int share) { usleep(20000); return total + share; }
        #pragma omp declare reduction(slowly : int : omp_out = add_slowly(omp_out, omp_in))
        extern "C" int answer(int threads) {
            _Atomic(int) wrong = 0, arrived = 0, singles = 0;
            for (int count : {0, 1, 2, 7, 101})
                wrong += faults<int>(count, threads, true) + faults<long>(count, threads, true) +
                         faults<unsigned>(count, threads, false) +
                         faults<unsigned long>(count, threads, false);
        #pragma omp parallel num_threads(threads)
            {
                arrived++;
        #pragma omp barrier
                wrong += arrived != threads;
        #pragma omp single
                singles++;
            }
            int total = 0;
        #pragma omp parallel for num_threads(threads) reduction(slowly : total)
            for (int i = 0; i < 100; i++) total++;
        #pragma omp parallel num_threads(threads)
        #pragma omp critical
            total = add_slowly(total, 1);
            wrong += total != 100 + threads;
        #pragma omp parallel num_threads(threads + 1) if(threads < 0)
            wrong += omp_get_num_threads() != 1;
        #pragma omp parallel
            wrong += omp_get_num_threads() != 7;  // as OMP_NUM_THREADS says
            return wrong + (singles != 1);
        }
    """,
}


@pytest.mark.parametrize(
    ("profile", "options", "family"),
    [
        ("", {}, "clang"),
        ("compiler.family = 'gcc'", {}, "gcc"),
        ("compiler.version = '13'", {}, "gcc"),
        ("compiler = { cc = 'gcc', cxx = 'g++' }", {}, "gcc"),
        ("flags.cxx = ['-fno-gnu-unique']", {}, "gcc"),
        ("", {"defines": {"PLUGIN_FEDERATED": "ON"}}, "gcc"),
        ("", {"environment": {"CXXFLAGS": "-fno-gnu-unique"}}, "gcc"),
        ("", {"config_settings": {"cmake.define.USE_MPI": "ON"}}, "gcc"),
        ("", {"compute": "8.6"}, "gcc"),
        ("", {"tuning": False}, "gcc"),
    ],
)
def test_xgboost_gets_clang_unless_something_may_count_on_gcc(tmp_path, profile, options, family):
    target = write_profile(tmp_path, profile, "manylinux_2_28")
    plan = plan_wheel("xgboost==3.2.0", target, **options)
    assert plan.compiler.family == family
    assert bool(plan.tuning and plan.tuning.libgomp) == (family == "clang")
    patches = [each.file.name for each in plan.patches]
    assert ("skip-unused-weights.patch" in patches) == (family == "clang")
    assert patches.count("no-source-path.patch") == bool(plan.tuning)


def test_lightgbm_gets_clang_with_libgomp():
    plan = plan_wheel("lightgbm==4.7.0", "manylinux_2_28")
    assert (plan.compiler.family, plan.tuning.libgomp) == ("clang", True)
    assert plan_wheel("lightgbm==4.7.0", "manylinux_2_28-aarch64").tuning is None


def test_clangs_precompiled_headers_give_way_to_distcc():
    assert plan_wheel("xgboost==3.2.0", "manylinux_2_28").tuning.precompiled
    assert not plan_wheel("xgboost==3.2.0", "manylinux_2_28", distcc="127.0.0.1").tuning.precompiled


def test_a_lock_and_a_cross_build_keep_gcc():
    locked = plan_wheel("xgboost", "manylinux_2_17", python="3.11", lock=STORED / "built-in.lock")
    assert (locked.compiler.family, locked.compiler.version) == ("gcc", "14")
    assert plan_wheel("xgboost==3.2.0", "manylinux_2_28-aarch64").compiler.family == "gcc"


@pytest.mark.toolchain
def test_clangs_openmp_code_runs_on_libgomp(cli, tmp_path):
    tuning = {"tuning-clang.toml": 'versions = ["@VERSION@"]\nlibgomp = true'}
    env = write_recipe(tmp_path, PROJECT, tuning)
    wheel = build(cli, "recipe", *OLD_GLIBC, "--no-test", env=env, cwd=tmp_path)
    assert b"clang version" in contents(wheel["path"])["tiny/libtiny.so"]
    assert "tuning-clang.toml" in [each["name"] for each in wheel["inputs"]]
    bundled = [Path(name).name for name in wheel_binaries(Path(wheel["path"])) if ".libs/" in name]
    assert [name.partition("-")[0] for name in bundled] == ["libgomp"]
    script = "import os; os.environ['OMP_WAIT_POLICY'] = 'passive'"  # not to spin on a busy machine
    script += "; os.environ['OMP_NUM_THREADS'] = '7'"
    script += "; import ctypes, signal, tiny; signal.alarm(60)"
    script += "; library = ctypes.CDLL(tiny.__path__[0] + '/libtiny.so')"
    # Where LLVM's runtime has used a lock of the same name, its first word is a pointer.
    script += "; ctypes.c_long.in_dll(library, '.gomp_critical_user_.var').value = 12345"
    script += "; print(*map(tiny.answer, (1, 2, 5)))"
    result = cli("run", *OLD_GLIBC, "--with", wheel["path"], "--", "python", "-c", script)
    assert result.stdout == "0 0 0\n", result.stderr
