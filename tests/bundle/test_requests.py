"""What is refused or decided with no toolchain."""

import os

import pytest

from buildkit import CheckFailedError, Context, InputError, bundle_wheels, load_profile
from buildkit.bundle.checks import libos_for
from buildkit.bundle.gramine import Gramine
from buildkit.bundle.libos import Resources
from buildkit.bundle.measure import Peak
from buildkit.bundle.occlum import Occlum
from buildkit.core import process
from buildkit.toolchain.sysroot import choose_libc_to_run_on, choose_sysroot
from tests.support.projects import write_tree


@pytest.fixture
def refusal(tmp_path, pure_wheel):
    """Offline and with an empty cache, so that any work would fail in another way."""

    def ask(profile="occlum", **options):
        context = Context(tmp_path / "home", offline=True)
        with pytest.raises(InputError) as caught:
            bundle_wheels(
                [pure_wheel], profile, output=tmp_path / "out", context=context, **options
            )
        return str(caught.value)

    return ask


def test_all_names_that_occlum_cannot_take_are_told_at_once(refusal, tmp_path):
    bad = ["a;b", "a|b", "x(1)", "a\tb", "a\nb", "a\\", "a ", "$a", os.fsdecode(b"\xff")]
    good = ["x (1).csv", "a:b", "a b", "a#b", "a%b", "a=b", "[a]", "a*", "é", "a'b", "a\\b"]
    write_tree(tmp_path, {f"data/sub/{name}": "" for name in (*bad, *good)})
    message = refusal(includes=[tmp_path / "data"])
    assert [name for name in (*bad, *good) if f"sub/{ascii(name)[1:-1]}':" in message] == bad
    assert message.count("data/sub/") == len(bad)


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("nowhere")])
def test_what_cannot_be_copied(refusal, tmp_path, make):
    make(write_tree(tmp_path / "data", {"a": ""}) / "odd")
    assert "odd is neither a file nor a folder" in refusal("gramine", includes=[tmp_path / "data"])


@pytest.mark.parametrize(
    ("target", "words"),
    [("../other/file", "outside what"), ("../other", "outside what"), (".", "a folder above it")],
)
def test_a_link_is_not_followed_out_of_an_included_folder(refusal, tmp_path, target, words):
    write_tree(tmp_path, {"data/a": "", "other/file": ""})
    (tmp_path / "data/link").symlink_to(target)
    assert words in refusal("gramine", includes=[tmp_path / "data"])


def test_a_folder_that_occlum_cannot_build_in_is_refused_before_the_work(cli, tmp_path, pure_wheel):
    for name in Occlum.programs:
        (tmp_path / name).touch(0o755)
    env = {"PATH": tmp_path, "BUILDKIT_HOME": tmp_path / "home"}
    result = cli("bundle", pure_wheel, "--offline", "--run", "-o", tmp_path / "a b", env=env)
    assert (result.returncode, "cannot work in" in result.stderr) == (2, True)


def test_an_argument_that_no_manifest_can_hold(refusal):
    assert "not text in UTF-8" in refusal("gramine", arguments=[os.fsdecode(b"\xff")])


@pytest.mark.parametrize(
    ("settings", "libos"),
    [
        ('extends = "gramine"', Gramine),
        ('extends = "manylinux_2_28"\nlibos = "Gramine"\nlimits.pie_only = true', Gramine),
        ('extends = "manylinux_2_28"\nlimits.pie_only = true', Occlum),
    ],
)
def test_the_libos_follows_the_data_and_not_the_name(tmp_path, settings, libos):
    profile = load_profile(write_tree(tmp_path, {"occlum.toml": settings}) / "occlum.toml")
    assert type(libos_for(profile)) is libos


@pytest.mark.parametrize(
    ("mapped", "threads", "expected"),
    [(30, 1, (256, 11)), (480, 4, (1024, 11)), (481, 5, (2048, 19))],
)
def test_gramines_size_is_a_power_of_two_with_room_for_itself(mapped, threads, expected):
    assert Gramine().resources(Peak(mapped, threads), 2, None) == Resources(*expected)


def test_a_given_size_must_hold_gramine_too():
    with pytest.raises(CheckFailedError, match=r"(?s)Raise it to 1024.*data 400 MB"):
        Gramine().resources(Peak(500, 1, {"data": 400}), 2, 512)


@pytest.mark.parametrize(("cpu", "tested_on"), [("x86-64-v2", "2.34"), ("x86-64-v3", "2.39")])
def test_wheels_for_gramine_are_built_on_an_older_glibc_than_they_are_tested_on(cpu, tested_on):
    gramine = load_profile("gramine").model_copy(update={"cpu": cpu})
    assert choose_sysroot(gramine).version == "2.28"
    assert choose_libc_to_run_on(gramine).version == tested_on


@pytest.mark.parametrize(
    ("feature", "lacking"),
    [
        ("/sys/devices/system", False),
        ("/sys/devices/system/cpu/cpu12/cache/index0/size", False),
        ("/sys/devices/system/cpu/cpu0/cpufreq", True),
        ("/sys/fs/cgroup", True),
        ("/proc/self/statm", False),
        ("getrusage", True),
        ("cpu-clocks", True),
    ],
)
def test_what_gramine_lacks(feature, lacking):
    assert load_profile("gramine").limits.lacks(feature) is lacking


def test_an_enclave_on_the_terminal_ends_at_its_limit_with_all_that_it_started():
    reading, writing = os.pipe()
    command = ["sh", "-c", "(trap '' TERM; sleep 600); :"]
    assert process.run_attached(command, env=os.environ, pass_fds=[writing], timeout=2).timed_out
    os.close(writing)
    with os.fdopen(reading) as held_by_sleep:
        assert held_by_sleep.read() == ""
