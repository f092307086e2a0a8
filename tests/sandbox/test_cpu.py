"""The test's second run, on an emulated CPU of the profile's level."""

import pytest

from buildkit import Context, smoke_test_jar
from buildkit.core.errors import InputError
from buildkit.sandbox.commands import run_test_command
from buildkit.sandbox.test import run_smoke_test
from buildkit.target.host import is_cpu_variant
from buildkit.target.load import load_profile
from tests.support.java import write_jar

AVX2 = '__attribute__((constructor)) void start(void) { __asm__("vpaddd %ymm0, %ymm0, %ymm0"); }'
CHOOSES = """
import ctypes, pathlib, subprocess, sys, threading
if " avx2" in pathlib.Path("/proc/cpuinfo").read_text():
    ctypes.CDLL(pathlib.Path(__file__).with_name("libkernel_avx2.so").as_posix())
thread = threading.Thread(target=subprocess.check_call, args=[[sys.executable, "-SV"]])
thread.start()
thread.join()
"""


@pytest.fixture(autouse=True)
def installed_qemu(monkeypatch):
    monkeypatch.delenv("BUILDKIT_QEMU", raising=False)


@pytest.fixture(scope="module")
def avx2(gcc):
    return gcc("libkernel.so", AVX2).read_bytes()


@pytest.mark.toolchain
def test_an_instruction_above_the_level_fails_either_kind_of_test(make_wheel, avx2):
    load = "import ctypes; ctypes.CDLL(__path__[0] + '/libkernel.so')"
    wheel = make_wheel({"demo/__init__.py": load, "demo/libkernel.so": avx2})
    for result in (
        run_smoke_test(wheel, "manylinux_2_17"),
        run_test_command("python -c 'import demo'", "manylinux_2_17", requirements=[wheel]),
    ):
        assert (result.passed, result.cpu, result.emulated) == (False, "x86-64-v2", True)
        assert result.summary.startswith("Crashed (SIGILL) on an emulated x86-64-v2 CPU")
        assert "raise 'cpu'" in result.output
    newer = load_profile("manylinux_2_17").model_copy(update={"cpu": "x86-64-v3"})
    result = run_smoke_test(wheel, newer)
    assert (result.passed, result.cpu, result.emulated) == (True, "x86-64-v3", True)


@pytest.mark.toolchain
def test_run_time_dispatch_passes_even_where_system_calls_are_limited(make_wheel, avx2):
    wheel = make_wheel({"demo/__init__.py": CHOOSES, "demo/libkernel_avx2.so": avx2})
    result = run_smoke_test(wheel, "occlum")
    assert (result.passed, result.isolation, result.emulated) == (True, "simulation", True)
    assert (result.sandbox_proved, result.cpu_proved) == (True, True)
    assert result.summary.startswith("Passed on glibc")
    assert "It also passed on an emulated x86-64-v2 CPU." in result.summary


@pytest.mark.toolchain
def test_another_failure_under_qemu_only_leaves_the_cpu_unproved(make_wheel, context, events):
    wheel = make_wheel({"demo.py": "import os; assert 'QEMU_CPU' not in os.environ, 'too slow'"})
    result = run_smoke_test(wheel, "manylinux_2_17", context=context)
    assert (result.passed, result.emulated, result.cpu_proved) == (True, False, False)
    assert result.summary.startswith("CPU not proved.")
    assert any(
        "nothing is proved" in each.message and "too slow" in each.message for each in events
    )


@pytest.mark.toolchain
def test_where_no_qemu_is_installed_one_is_fetched(make_wheel, avx2, monkeypatch):
    monkeypatch.setattr("buildkit.sandbox.qemu._INSTALLED", ())
    wheel = make_wheel({"demo/__init__.py": "", "demo/libkernel.so": avx2})
    for context in (Context(), Context(offline=True)):
        result = run_smoke_test(wheel, "manylinux_2_17", context=context)
        assert result.summary.startswith("Crashed (SIGILL) on an emulated x86-64-v2 CPU")


@pytest.mark.toolchain
def test_without_qemu_the_first_words_say_that_the_cpu_is_not_proved(make_wheel, monkeypatch):
    monkeypatch.setenv("BUILDKIT_QEMU", "")
    result = run_smoke_test(make_wheel(), "manylinux_2_17")
    assert (result.passed, result.sandbox_proved, result.cpu_proved) == (True, True, False)
    assert result.summary.startswith("CPU not proved.")
    assert "passed" not in result.summary.lower()
    assert run_smoke_test(make_wheel(), "host").summary.startswith("Passed")
    monkeypatch.setenv("BUILDKIT_QEMU", "true")
    with pytest.raises(InputError, match="not a working qemu"):
        run_smoke_test(make_wheel(), "manylinux_2_17")


@pytest.mark.toolchain
def test_a_jar_is_tried_on_the_emulated_cpu_too(avx2, tmp_path):
    jar = write_jar(tmp_path / "demo.jar", {"linux-x86_64/libkernel.so": avx2})
    result = smoke_test_jar(jar, "manylinux_2_17")
    assert result.summary.startswith("Crashed (SIGILL) on an emulated x86-64-v2 CPU")


@pytest.mark.parametrize(
    ("name", "first_runs_on"),
    [
        ("rapidfuzz/fuzz_cpp_sse2.so", "x86-64"),
        ("lib/loops.dispatch.h_SSE42.a.p/loops.o", "x86-64-v2"),
        ("rapidfuzz/fuzz_cpp_avx2.so", "x86-64-v3"),
        ("libggml-cpu-haswell.so", "x86-64-v3"),
        ("faiss/_swigfaiss_avx512.so", "x86-64-v4"),
        ("faiss/_swigfaiss_avx512_spr.so", None),
    ],
)
def test_a_file_is_known_by_the_instructions_in_its_name(name, first_runs_on):
    levels = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")
    assert is_cpu_variant(name)
    assert next((each for each in levels if not is_cpu_variant(name, each)), None) == first_runs_on


def test_ordinary_words_name_no_instructions():
    assert not any(
        map(is_cpu_variant, ["classes2.c", "submit.c", "fmax.c", "svelte.so", "frozen3.c"])
    )
