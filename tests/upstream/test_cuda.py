"""The real libraries with CUDA. Each takes an hour or more of CPU time."""

import pytest

from tests.support.builds import extract
from tests.support.fatbins import cuobjdump

pytestmark = pytest.mark.upstream


def test_xgboost_has_sm_86_alone(build, tmp_path):
    wheel = build("xgboost==3.2.0", "cuda12", compute="8.6")
    assert cuobjdump(extract(wheel, "libxgboost.so", tmp_path)) == ({"sm_86"}, set())
    assert "CUDA 12.9: built in" in wheel["test"]["output"]


def test_catboost_has_sm_90_alone(build, tmp_path):
    wheel = build("catboost==1.2.10", "cuda12", "3.12", compute="9.0")
    assert cuobjdump(extract(wheel, "_catboost.so", tmp_path)) == ({"sm_90"}, set())
