"""Several probes become the one profile that suits every node."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildkit.core.errors import InputError
from buildkit.probe.machine import format_profile, merge_profiles
from buildkit.target.load import load_profile
from buildkit.target.profile import CPU_LEVELS, Profile

OLD = """
cpu = "x86-64-v4"
libc.version = "2.9"
python.version = "3.11"
runtime = { glibcxx = "3.4.19", cxxabi = "1.3.11" }
gpu = { compute = ["7.0", "12.0"], driver = "570.86.10" }
"""
NEW = """
cpu = "x86-64-v2"
libc.version = "2.28"
python.version = "3.11"
runtime = { glibcxx = "3.4.9", cxxabi = "1.3.13", gcc = "7.0.0" }
gpu = { compute = ["8.6", "7.0"], driver = "535.104.05" }
"""


def node(text="", **keys):
    return Profile.model_validate(tomllib.loads(text) | keys)


def test_the_merge_has_the_weakest_of_everything_and_every_gpu(cli, tmp_path):
    (tmp_path / "old.toml").write_text(OLD.upper().replace("X86-64-V", "x86-64-v"), "utf-8-sig")
    (tmp_path / "new.toml").write_text(NEW, newline="\r\n")
    (tmp_path / "all.toml").write_text(cli("probe", "old.toml", "new.toml", cwd=tmp_path).stdout)
    merged = load_profile(tmp_path / "all.toml")
    assert (merged.cpu, merged.libc.version, merged.python.version) == ("x86-64-v2", "2.9", "3.11")
    runtime = merged.runtime
    assert (runtime.glibcxx, runtime.cxxabi, runtime.gcc) == ("3.4.9", "1.3.11", None)
    assert (merged.gpu.compute, merged.gpu.driver) == (("7.0", "8.6", "12.0"), "535.104.05")


def test_a_library_that_one_node_lacks_is_not_promised():
    bare = node(NEW, runtime={"baseline": "libc", "libraries": ["libz.so.1"]}, gpu={})
    merged = merge_profiles([node(OLD), bare])
    assert (merged.runtime.baseline, merged.runtime.libraries) == ("libc", ("libz.so.1",))
    assert merged.runtime.glibcxx is None
    assert merged.gpu.driver == "570.86.10"


@pytest.mark.parametrize(("other", "expected"), [("3.11.2", "3.11.2"), ("3.11.9", "3.11")])
def test_only_a_common_patch_release_is_kept(other, expected):
    nodes = [node(OLD, python={"version": "3.11.2"}), node(NEW, python={"version": other})]
    assert merge_profiles(nodes).python.version == expected


def test_different_pythons_leave_the_choice_to_the_build(context, events):
    merged = merge_profiles([node(OLD), node(NEW, python={"version": "3.9"})], context=context)
    assert merged.python.version is None
    assert "--python 3.9 --python 3.11" in events[0].message


@pytest.mark.parametrize(
    ("keys", "difference"),
    [
        ({"arch": "aarch64", "cpu": None}, "'arch' is x86_64 in one and aarch64"),
        ({"libc": {"kind": "musl", "version": "1.2"}}, "'libc.kind' is glibc in one and musl"),
        ({"limits": {"sysfs": False}}, "'limits.sysfs'"),
    ],
)
def test_machines_that_no_one_wheel_suits_are_refused(keys, difference):
    with pytest.raises(InputError, match=f"both a and b: {difference}"):
        merge_profiles([node(OLD, name="a"), node(NEW, name="b", **keys)])


def test_what_the_profiles_agree_on_is_kept():
    merged = node(format_profile(merge_profiles(["occlum", "occlum-2.35"])))
    occlum = load_profile("occlum")
    assert (merged.limits, merged.libc.libdir) == (occlum.limits, occlum.libc.libdir)
    assert merged.libc.version == "2.31"


versions = st.integers(1, 40).map("2.{}".format)
nodes = st.builds(
    node,
    cpu=st.sampled_from(CPU_LEVELS),
    libc=st.fixed_dictionaries({"version": versions}),
    runtime=st.fixed_dictionaries(
        {"baseline": st.sampled_from(["libc", "manylinux"])}, optional={"glibcxx": versions}
    ),
    gpu=st.fixed_dictionaries({"compute": st.lists(versions)}, optional={"driver": versions}),
)


@given(nodes, nodes, nodes)
def test_neither_order_nor_grouping_changes_the_merge(a, b, c):
    at_once, in_steps = merge_profiles([a, b, c]), merge_profiles([c, merge_profiles([b, a])])
    assert at_once.model_dump(exclude={"description"}) == in_steps.model_dump(
        exclude={"description"}
    )


def test_a_request_for_ptx_survives_the_merge():
    merged = merge_profiles([node(OLD, gpu={"compute": ["8.6+PTX", "12.0"]}), node(NEW)])
    assert merged.gpu.compute == ("7.0", "8.6+PTX", "12.0")
