"""A profile's limits become the sandbox's /proc, /dev and system calls."""

import subprocess
import sys

import pytest

from buildkit.core.errors import InputError
from buildkit.sandbox.test import run_smoke_test
from buildkit.target.load import load_profile

pytestmark = pytest.mark.toolchain

PROBES = {
    "statm": "bool(Path('/proc/self/statm').read_text())",
    "getrusage": "bool(resource.getrusage(resource.RUSAGE_SELF))",
    "close_range": "syscall(436, 900, 900, 0)",
    "fork": "bool(os.fork() or os._exit(0))",
    "thread": "concurrent.futures.ThreadPoolExecutor().submit(int, '7').result()",
    "subprocess": "subprocess.run(['python', '-c', 'exit(5)']).returncode",
    "sys": "os.path.exists('/sys')",
}


@pytest.fixture(scope="module")
def occlum(observe):
    files = {
        "proc": "sorted(os.listdir('/proc'))",
        "self": "sorted(os.listdir('/proc/self'))",
        "dev": "sorted(os.listdir('/dev'))",
        "zlib": "bool(ctypes.CDLL('/opt/occlum/glibc/lib/libz.so.1'))",
        "expat": "bool(ctypes.CDLL('/opt/occlum/glibc/lib/libexpat.so.1'))",
        "maps": "Path('/proc/self/maps').read_text()",
        "own pid": "Path('/proc/self/stat').read_text().split()[0] == str(os.getpid())",
        "by pid": "Path(f'/proc/{os.getpid()}/stat').exists()",
        "exe": "os.readlink('/proc/self/exe') == os.path.realpath(sys.executable)",
        "fd": "os.readlink(f'/proc/self/fd/{os.open(\"/dev/null\", 0)}')",
    }
    return observe("occlum", PROBES | files)


def test_only_the_listed_files_exist(occlum):
    listed = load_profile("occlum").limits.proc
    assert occlum["proc"] == ["2", "cpuinfo", "meminfo", "self", "stat"]
    assert [f"self/{name}" for name in occlum["self"]] == [e for e in listed if "/" in e]
    assert occlum["dev"] == ["fd", "null", "random", "shm", "urandom", "zero"]
    assert (occlum["statm"], occlum["sys"]) == ("ENOENT", False)


def test_of_manylinuxs_libraries_a_bare_target_has_only_pythons_zlib(occlum):
    assert occlum["zlib"] is True
    assert "cannot open" in occlum["expat"]


def test_proc_describes_the_running_process(occlum):
    assert "/opt/occlum/glibc/lib/libc.so.6" in occlum["maps"]
    assert occlum["own pid"] is occlum["by pid"] is occlum["exe"] is True
    assert occlum["fd"] == "/dev/null"


def test_missing_system_calls_fail_as_on_the_target(occlum):
    assert occlum["getrusage"] == occlum["fork"] == "ENOSYS"
    assert occlum["close_range"] == "EINVAL"
    assert (occlum["thread"], occlum["subprocess"]) == (7, 5)


def test_it_is_called_a_simulation(occlum):
    assert occlum["result"].isolation == "simulation"
    assert "simulation" in occlum["result"].summary
    assert "enclave" not in occlum["result"].summary


def test_threads_start_on_a_glibc_that_prefers_clone3(observe):
    seen = observe("occlum-2.35", PROBES)
    assert (seen["thread"], seen["subprocess"], seen["fork"]) == (7, 5, "ENOSYS")


def test_gramine_answers_as_the_real_one_does(observe):
    """tests/upstream/test_enclaves.py holds these and more against an installed Gramine."""
    module = "importlib.import_module({!r})".format
    cpu = "/sys/devices/system/cpu"
    expected = {
        PROBES["statm"]: True,
        PROBES["getrusage"]: "ENOSYS",
        PROBES["fork"]: True,
        f"abs({module('time')}.process_time() - {module('time')}.time()) < 60": True,
        "[line.split()[0] for line in open('/proc/self/status')]": ["VmPeak:"],
        f"bool(Path('{cpu}/online').read_text())": True,
        f"Path('{cpu}/cpu0/topology/thread_siblings_list').read_text()": "ENOENT",
        "os.mkdir('/tmp/a') or os.rename('/tmp/a', '/tmp/b')": "ENOSYS",
        "Path('/tmp/c').touch() or os.rename('/tmp/c', '/tmp/d')": None,
        "bool(socket.socket()) and bool(socket.socketpair())": True,
        "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)": "EPROTONOSUPPORT",
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)": "EAFNOSUPPORT",
        f"{module('mmap')}.mmap(-1, 4096).madvise(4)": None,
        f"{module('mmap')}.mmap(-1, 4096).madvise(10)": "ENOSYS",
        f"{module('multiprocessing')}.Lock()": "ENOENT",
        "socket.gethostname() == 'localhost'": False,
        "os.confstr('CS_GNU_LIBC_VERSION')": "glibc 2.34",
    }
    seen = observe("gramine", {each: each for each in expected})
    assert {each: seen[each] for each in expected} == expected


def test_limits_follow_the_data_and_not_the_name(observe, tmp_path):
    calls = [*load_profile("occlum").limits.syscalls, "getrusage", "fork"]
    profile = tmp_path / "occlum.toml"
    profile.write_text(
        f'extends = "manylinux_2_28"\n[limits]\nproc = ["self/statm"]\nsyscalls = {calls}\n'
    )
    seen = observe(profile, PROBES)
    assert seen["statm"] is seen["getrusage"] is seen["fork"] is seen["sys"] is True
    assert seen["close_range"] == "ENOSYS"


def test_a_misspelt_system_call_is_refused(make_wheel, tmp_path):
    profile = tmp_path / "typo.toml"
    profile.write_text('extends = "occlum"\n[limits]\nsyscalls = ["getrusge"]\n')
    with pytest.raises(InputError, match="Did you mean 'getrusage'"):
        run_smoke_test(make_wheel(), profile)


def test_libseccomp_is_fetched_where_the_machine_has_none(tmp_path, context):
    code = """
import ctypes.util, pathlib, sys
from buildkit.core.context import Context
from buildkit.sandbox.limits import write_filter
from buildkit.target.load import load_profile
ctypes.util.find_library = {"c": "libc.so.6"}.get
write_filter(Context(), load_profile("occlum"), pathlib.Path(sys.argv[1]))
print(pathlib.Path("/proc/self/maps").read_text())
"""
    maps = subprocess.check_output([sys.executable, "-c", code, tmp_path / "filter"], text=True)
    assert f"{context.home}/toolchains/libseccomp-" in maps
    assert (tmp_path / "filter").stat().st_size > 0
