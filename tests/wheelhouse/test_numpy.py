"""The choice of a NumPy that the set's binaries were built for."""

import json

import pytest

from buildkit import CheckFailedError, UnavailableError
from buildkit.wheelhouse.record import PassedOver
from tests.support.indexes import wheel
from tests.wheelhouse.conftest import built_for_numpy_1

HELD_BACK = PassedOver("2.2.6", "old 1.0 was built for numpy<2")


@pytest.fixture(autouse=True)
def projects(index, tree):
    for version in ("1.26.4", "2.2.6"):
        wheel(index.folder, "numpy", version)
    (index.folder / "old").mkdir()
    made = built_for_numpy_1(tree)
    made.replace(index.folder / "old" / made.name)


@pytest.mark.parametrize("wanted", [["old"], ["numpy", "old==1.0"], ["old", "numpy>=1.20"]])
def test_numpy_is_held_back_where_the_choice_is_open(plan, wanted):
    packages = plan(*wanted)
    assert list(packages) == ["numpy 1.26.4 take", "old 1.0 take"]
    assert packages["numpy 1.26.4 take"].passed_over == HELD_BACK


def test_it_is_held_back_for_a_wheel_in_take_too(plan):
    assert "numpy 1.26.4 take" in plan("old", take=["old"])


def test_what_needs_numpy_2_steps_back_with_it(index, plan):
    wheel(index.folder, "new", "1", "numpy")
    wheel(index.folder, "new", "2", "numpy>=2")
    assert plan("old", "new")["new 1 take"].passed_over == PassedOver("2", "it needs numpy>=2")


@pytest.mark.parametrize("other", ["numpy==2.2.6", "new"])
def test_the_set_is_refused_where_numpy_2_is_required(index, plan, other):
    wheel(index.folder, "new", "2", "numpy>=2")
    with pytest.raises(UnavailableError, match="old: its wheel was built for numpy<2, but"):
        plan("old", other)


def test_the_refusal_names_numpy_though_the_newest_release_fails_otherwise(index, plan):
    wheel(index.folder, "old", "1.1", tag="py3-none-manylinux_2_28_x86_64")
    with pytest.raises(UnavailableError, match=r"as for 1\.0, its wheel was built for numpy<2"):
        plan("old", "numpy>=2")


def test_another_release_is_taken_where_numpy_2_is_required(index, plan):
    wheel(index.folder, "old", "0.9", "numpy")
    assert list(plan("old", "numpy>=2")) == ["numpy 2.2.6 take", "old 0.9 take"]


def test_a_bad_set_of_an_earlier_buildkit_is_corrected_and_is_no_lock(make, index, tmp_path):
    wheel(index.folder, "other", "1")
    make("old", "other", "numpy==2.2.6", take=["old"])
    record = json.loads((file := tmp_path / "wheels/wheelhouse.json").read_text())
    record["request"] = ["--profile manylinux_2_17", "--python 3.11", "old", "other"]
    del record["audited_by"], record["fully_tested"], record["findings"]
    file.write_text(json.dumps(record))
    wheel(index.folder, "other", "2")
    with pytest.raises(CheckFailedError, match=r"(?s)numpy-abi.*without --locked"):
        make("old", "other", locked=True)
    house = make("old", "other")
    assert list(map(str, house.packages)) == ["numpy 1.26.4", "old 1.0", "other 1"]
    assert sorted(tmp_path.glob("wheels/*.whl")) == house.wheels
