"""Published jars, most from public bug reports. The audit must agree with a JVM on the target."""

import os
import subprocess

import pytest

from buildkit import Context, audit_paths, smoke_test_jar
from buildkit.java.jdk import Coordinates, fetch_jars, find_maven
from tests.support.projects import write_tree

pytestmark = pytest.mark.upstream

OLD, NEW = "manylinux_2_17", "manylinux_2_28"
ND4J, ONNX = "org.nd4j:nd4j-native", "com.microsoft.onnxruntime:onnxruntime"
WORKS = "DOUBLE: matrix products and six ops are right"
SHADED = """
    <project>
      <modelVersion>4.0.0</modelVersion>
      <groupId>demo</groupId><artifactId>app</artifactId><version>1</version>
      <dependencies>{}</dependencies>
      <build><plugins><plugin>
        <artifactId>maven-shade-plugin</artifactId><version>3.4.1</version>
        <executions><execution><phase>package</phase><goals><goal>shade</goal></goals></execution>
        </executions>
        <configuration><transformers>{}</transformers></configuration>
      </plugin></plugins></build>
    </project>
"""
MERGING = (
    '<transformer implementation="org.apache.maven.plugins.shade.resource.'
    'ServicesResourceTransformer"/>'
)


def fetched(*names):
    return fetch_jars(Context(), list(map(Coordinates.parse, names)), "linux-x86_64")


def assert_both_say(jars, profile, rule, words, java=None):
    errors = [it for each in audit_paths(jars, profile=profile).artifacts for it in each.errors]
    result = smoke_test_jar(jars[0], profile, class_path=jars[1:], java=java)
    said = "\n".join([*map(str, errors), result.output])
    assert (not errors, result.passed) == (rule is None, rule is None), said
    assert rule is None or rule in {each.rule for each in errors}, said
    assert words in result.output, said


@pytest.mark.parametrize(
    ("names", "profile", "rule", "words"),
    [
        (f"{ND4J}-platform:1.0.0-M2.1", NEW, None, WORKS),
        (f"{ND4J}-platform:1.0.0-M2.1", OLD, "runtime-too-new", "CXXABI_1.3.8' not found"),
        (f"{ND4J}-platform:1.0.0-M2.1 {ND4J}:1.0.0-M2.1:linux-x86_64-compat", OLD, None, WORKS),
        (f"{ND4J}-platform:1.0.0-M1", OLD, "runtime-too-new", "CXXABI_1.3.8' not found"),
        (f"{ND4J}:1.0.0-M1.1:linux-x86_64-compat", OLD, "missing-classes", "CpuBackend"),
        (f"{ONNX}:1.17.1", OLD, "glibc-too-new", "GLIBC_2.27"),
        (f"{ONNX}:1.17.1", NEW, None, "libonnxruntime4j_jni.so"),
        (f"{ONNX}:1.4.0", NEW, "missing-library", "libgomp.so.1"),
    ],
)
def test_the_audit_agrees_with_a_jvm(names, profile, rule, words):
    assert_both_say(fetched(*names.split()), profile, rule, words)


def test_a_jar_whose_loader_needs_an_old_java():
    jars = fetched("ml.dmlc:xgboost4j:0.72")
    assert_both_say(jars, OLD, "missing-library", "libgomp.so.1: cannot open", java="8")


@pytest.mark.parametrize(
    ("name", "profile", "rule", "words"),
    [
        ("ml.dmlc:xgboost4j:0.90", "musllinux_1_2", "wrong-libc", "libxgboost4j.so"),
        ("org.nd4j:nd4j-cuda-11.4-platform:1.0.0-M2.1", NEW, "missing-library", "libcublas.so.11"),
    ],
)
def test_the_reported_fault_is_found_where_no_jvm_can_show_it(name, profile, rule, words):
    cuda_12 = [f"lib{each}.so.12" for each in ("cudart", "cublas", "cublasLt", "cusparse")]
    report = audit_paths(fetched(name), profile=profile, provided=cuda_12)
    errors = [str(it) for each in report.artifacts for it in each.errors if it.rule == rule]
    assert any(words in each for each in errors), errors


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_uber_jar_from_the_shade_plugin(tmp_path, is_merged):
    """The application's own service file comes first, and so wins unless they are merged."""
    dependency = Coordinates.parse(f"{ND4J}-platform:1.0.0-M2.1").as_dependency
    service = "src/main/resources/META-INF/services/org.nd4j.linalg.factory.Nd4jBackend"
    files = {"pom.xml": SHADED.format(dependency, MERGING * is_merged), service: "# none\n"}
    program, env = find_maven(Context())
    command = [program, "-B", "-q", "-Djavacpp.platform=linux-x86_64", "package"]
    subprocess.run(command, cwd=write_tree(tmp_path, files), env=os.environ | env, check=True)
    outcome = (None, WORKS) if is_merged else ("backend-service", "NoAvailableBackendException")
    assert_both_say([tmp_path / "target/app-1.jar"], NEW, *outcome)
