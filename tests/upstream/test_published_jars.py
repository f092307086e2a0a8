"""Official jars that need glibc 2.27, backported and run by a JVM on glibc 2.17."""

import pytest

from buildkit import repair_jar, smoke_test_jar
from buildkit.java.jdk import Coordinates
from tests.support.java import released

pytestmark = pytest.mark.upstream

ND4J = "org.nd4j:nd4j-native:1.0.0-M2.1"
OPENBLAS = "org.bytedeco:openblas:0.3.19-1.5.7:linux-x86_64"


@pytest.mark.parametrize(
    ("names", "says"),
    [
        (["com.microsoft.onnxruntime:onnxruntime:1.17.1"], "through ai.onnxruntime"),
        ([f"{ND4J}:linux-x86_64", ND4J, OPENBLAS], "matrix products and six ops are right"),
    ],
)
def test_it_runs_only_after_a_repair(names, says, tmp_path):
    wanted = list(map(Coordinates.parse, names))
    others = released(*wanted)
    [jar] = (each for each in others if each.name.endswith(wanted[0].file_name))
    others.remove(jar)
    assert not smoke_test_jar(jar, "manylinux_2_17", class_path=others).passed
    repaired = repair_jar(jar, tmp_path, profile="manylinux_2_17", class_path=others)
    result = smoke_test_jar(repaired.jar, "manylinux_2_17", class_path=others)
    assert (result.passed, says in result.output) == (True, True), result.output
