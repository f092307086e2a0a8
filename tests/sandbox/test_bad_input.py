"""What is refused before anything is downloaded."""

import zipfile

import pytest

from buildkit import run_in_sandbox
from buildkit.binary.wheel import read_wheel
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.sandbox.install import platform_refusal, python_for
from buildkit.sandbox.installed import unpack
from buildkit.sandbox.test import run_smoke_test
from buildkit.target.load import load_profile
from buildkit.target.profile import Python


@pytest.fixture
def context(tmp_path):
    return Context(home=tmp_path / "empty cache", offline=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("demo-1.0-py3-none-any.whl", None, "There is no wheel file"),
        ("demo-1.0.tar.gz", b"", "is not named like a wheel"),
        ("demo-1.0-py3-none-any.whl", b"<html>", "its list of files cannot be read"),
        ("demo-1.0-py3-none-any.whl", b"PK\x05\x06" + bytes(18), "is not a wheel: it has 0"),
    ],
)
def test_something_that_is_not_a_wheel(context, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        run_smoke_test(tmp_path / name, "host", context=context)


@pytest.mark.parametrize("member", ["../evil.py", "/evil.py", "demo-1.0.data/data/../../evil.py"])
def test_a_member_that_escapes(context, make_wheel, member):
    with pytest.raises(InputError, match="leads out of the archive"):
        run_smoke_test(make_wheel({member: ""}), "host", context=context)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("member", "message"),
    [("demo.py", "twice"), ("demo.py/a", "clashes with a folder"), ("../a", "leads out")],
)
def test_nothing_is_unpacked_of_what_the_audit_would_not_read(
    make_wheel, tmp_path, member, message
):
    with zipfile.ZipFile(wheel := make_wheel({"demo.py": ""}), "a") as archive:
        archive.writestr(member, "")
    with pytest.raises(InputError, match=message):
        unpack(wheel, tmp_path / "prefix", "3.11")
    assert not (tmp_path / "prefix").exists()


@pytest.mark.parametrize("line", ["Requires-Dist: numpy >>= 1", "Requires-Python: three"])
def test_malformed_metadata(make_wheel, line):
    with pytest.raises(InputError, match="is not a valid wheel"):
        read_wheel(make_wheel(metadata=[line]))


def test_a_damaged_member(make_wheel, tmp_path):
    wheel = make_wheel({"demo.py": "original"})
    wheel.write_bytes(wheel.read_bytes().replace(b"original", b"0riginal"))
    assert zipfile.is_zipfile(wheel)
    with pytest.raises(InputError, match=r"Bad CRC-32 for file 'demo\.py'"):
        unpack(wheel, tmp_path, "3.11")


@pytest.mark.parametrize(
    ("platform", "profile", "accepted"),
    [
        ("manylinux2014_x86_64", "manylinux_2_17", True),
        ("manylinux1_x86_64", "manylinux_2_17", True),
        ("linux_x86_64", "manylinux_2_17", True),
        ("manylinux_2_31_x86_64", "occlum", True),
        ("manylinux_2_34_x86_64", "occlum", False),
        ("manylinux_2_17_aarch64", "manylinux_2_28", False),
        ("musllinux_1_2_x86_64", "manylinux_2_28", False),
    ],
)
def test_platform_tags(make_wheel, platform, profile, accepted):
    wheel = read_wheel(make_wheel(tag=f"py3-none-{platform}"))
    assert (platform_refusal(wheel, load_profile(profile)) is None) is accepted


def test_a_refused_tag_is_a_failure_with_that_reason(context, make_wheel):
    wheel = make_wheel(tag="py3-none-manylinux_2_28_x86_64")
    result = run_smoke_test(wheel, "manylinux_2_17", context=context)
    assert (result.passed, result.isolation) == (False, "none")
    assert "pip on the target would refuse" in result.output
    with pytest.raises(CheckFailedError, match="pip on the target would refuse"):
        run_in_sandbox(["python"], "manylinux_2_17", requirements=[wheel], context=context)


@pytest.mark.parametrize(
    ("tag", "requires", "chosen"),
    [
        ("py3-none", ">=3.11.4", "3.11"),
        ("py3-none", ">=3.12", "3.12"),
        ("py3-none", "<3.11", "3.10"),
        ("cp313-cp313", "", "3.13"),
        ("cp39-abi3", "", "3.11"),
    ],
)
def test_the_python_nearest_the_profiles_is_chosen(make_wheel, tag, requires, chosen):
    wheel = make_wheel(tag=f"{tag}-linux_x86_64", metadata=[f"Requires-Python: {requires}"])
    profile = load_profile("host").model_copy(update={"python": Python(version="3.11")})
    assert python_for([read_wheel(wheel)], profile, None) == chosen


@pytest.mark.parametrize(
    ("tag", "message"), [("cp312-cp312", r"Use --python 3\.12"), ("pp310-pypy310_pp73", "CPython")]
)
def test_a_wrong_python(context, make_wheel, tag, message):
    with pytest.raises(InputError, match=message):
        run_smoke_test(
            make_wheel(tag=f"{tag}-linux_x86_64"), "host", python="3.11", context=context
        )


def test_a_missing_script(context, make_wheel, tmp_path):
    with pytest.raises(InputError, match="There is no script"):
        run_smoke_test(make_wheel(), "host", script=tmp_path / "absent.py", context=context)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "No command"), (["--with=--index-url=x", "python"], "nor a requirement")],
)
def test_bad_usage_of_run(cli, arguments, message):
    result = cli("run", *arguments)
    assert result.returncode == 2
    assert message in result.stderr
