"""ND4J's and JavaCPP's jars, as an uber jar and as a class path."""

import pytest

from buildkit.audit import audit_paths
from buildkit.binary.jar import parse_properties
from tests.support.nd4j_jars import CUDA_LIBRARIES, SERVICE, classes, pom, published
from tests.support.wheels import write_profile, write_zip

__all__ = ["published"]

CPU_PROPERTIES, CUDA_PROPERTIES = "nd4j-native.properties", "nd4j-jcublas.properties"


@pytest.fixture
def jars(published):
    return {name: dict(members) for name, members in published.items()}


def uber(jars, folder, *, merge=True):
    members = {name: raw for each in reversed(jars.values()) for name, raw in each.items()}
    if merge and SERVICE in members:
        members[SERVICE] = b"\n".join(each.get(SERVICE, b"") for each in jars.values())
    return [write_zip(folder / "app.jar", members)]


def separate(jars, folder):
    return [write_zip(folder / f"{name}.jar", members) for name, members in jars.items()]


def in_a_folder(jars, folder):
    separate(jars, folder)
    return [folder]


def spring_boot(jars, folder):
    nested = {f"BOOT-INF/lib/{path.name}": path.read_bytes() for path in separate(jars, folder)}
    return [write_zip(folder / "boot.jar", nested)]


def findings(paths, **options):
    return [each for report in audit_paths(paths, **options).artifacts for each in report.findings]


@pytest.fixture(params=[uber, separate, in_a_folder, spring_boot])
def found(request, jars, tmp_path):
    return lambda **options: findings(request.param(jars, tmp_path), **options)


def only(found, severity, rule):
    assert [(each.severity, each.rule) for each in found] == [(severity, rule)], found
    return found[0]


def test_a_whole_class_path_has_no_finding(found, jars):
    jars["opencv"] = classes("org.bytedeco.opencv.Mat") | pom("org.bytedeco", "opencv", "4-1.5.7")
    jars["javacv"] = pom("org.bytedeco", "javacv", "1.5.7")
    assert found() == []
    assert found(profile="manylinux_2_17") == []


def test_a_published_jar_alone_does_not_fail_for_lacking_the_rest(jars, tmp_path):
    for path in separate(jars, tmp_path):
        alone = findings([path], provided=[*CUDA_LIBRARIES, "libnccl.so.2"])
        assert {each.severity for each in alone} <= {"note"}, path


def test_other_jars_get_no_such_finding(tmp_path, jars):
    members = classes("org.example.App") | {"META-INF/services/org.example.Plugin": b"gone.Plugin"}
    only(findings([write_zip(tmp_path / "a.jar", members)]), "note", "not-examined")
    needs_openblas = next(iter(jars["nd4j-native-linux"].values()))
    paths = separate({"b": {"lib/libb.so": needs_openblas}, "c": jars["openblas-linux"]}, tmp_path)
    only(findings(paths), "error", "missing-library")  # nothing preloads for it


@pytest.mark.parametrize("version", ["11.4-8.2-1.5.6", "11.4-8.2-1.5.6-SNAPSHOT"])
def test_a_preset_from_another_javacpp(found, jars, version):
    jars["cuda"] |= pom("org.bytedeco", "cuda", version)
    fix = only(found(), "warning", "javacpp-mismatch").fix
    assert "org.bytedeco:cuda:11.6-8.3-1.5.7" in fix
    assert "org.bytedeco:javacpp to 1.5.6" in fix


@pytest.mark.parametrize(
    ("lost", "rule", "fix"),
    [
        ("nd4j-cuda-linux", "missing-classifier", "nd4j-cuda-11.6:1.0.0-M2.1 with <classifier>"),
        ("nd4j-native", "missing-classes", "org.nd4j:nd4j-native with no <classifier>"),
        ("cuda-linux", "missing-classifier", "cuda:11.6-8.3-1.5.7 with <classifier>linux-x86_64"),
        ("openblas", "missing-classes", "org.bytedeco:openblas with no <classifier>"),
    ],
)
def test_classes_and_natives_come_in_pairs(found, jars, lost, rule, fix):
    del jars[lost]
    assert fix in only(found(), "error", rule).fix


def moved(members, old, new):
    return {name.replace(old, new): raw for name, raw in members.items()}


def test_the_classifier_must_be_the_targets(found, jars):
    jars["nd4j-native-linux"] = moved(jars["nd4j-native-linux"], "x86_64", "x86_64-avx2")
    assert found(profile="manylinux_2_17") == []
    jars["nd4j-native-linux"] = {
        "org/nd4j/linalg/cpu/nativecpu/bindings/windows-x86_64/jnind4jcpu.dll": b"MZ"
    }
    assert found() == []
    wrong = only(found(profile="manylinux_2_17"), "error", "missing-classifier")
    assert "only for windows-x86_64" in wrong.message


def test_natives_from_another_release_or_relocated(found, jars):
    natives = jars["nd4j-cuda-linux"]
    jars["nd4j-cuda-linux"] = moved(natives, "linalg/jcublas/bindings", "nativeblas")
    assert "same <version>" in only(found(), "warning", "missing-classifier").fix
    jars["nd4j-cuda-linux"] = moved(natives, "org/nd4j", "shaded/org/nd4j")
    assert "<relocation>" in only(found(), "error", "missing-classes").fix


def test_service_files_that_were_not_merged(jars, tmp_path):
    unmerged = only(findings(uber(jars, tmp_path, merge=False)), "error", "backend-service")
    assert "does not name org.nd4j.linalg.jcublas.JCublasBackend" in unmerged.message
    assert "ServicesResourceTransformer" in unmerged.fix


def test_a_service_file_that_is_missing_or_names_an_absent_class(found, jars):
    jars["nd4j-cuda"][SERVICE] += b"\norg.example.Gone # a comment\n"
    assert "org.example.Gone," in only(found(), "error", "backend-service").message
    del jars["nd4j-cuda"][SERVICE], jars["nd4j-native"][SERVICE]
    missing = list(set(found()))  # each backend's jar has the finding
    assert "is missing" in only(missing, "error", "backend-service").message


def test_no_backend_at_all(found, jars):
    for name in jars.keys() - {"javacpp", "nd4j-api"}:
        del jars[name]
    assert "nd4j-native-platform" in only(found(), "error", "backend-service").fix


def test_backend_properties(found, jars):
    members = jars["nd4j-cuda"]
    del members["org/nd4j/linalg/jcublas/Memorymanager.class"]
    minimised = only(found(), "error", "backend-properties")
    assert "jcublas.Memorymanager" in minimised.message
    assert "<minimizeJar>" in minimised.fix
    members[CUDA_PROPERTIES] = b"\xff\0\\"
    assert "does not set affinitymanager" in only(found(), "error", "backend-properties").message
    del members[CUDA_PROPERTIES]
    assert "<filters>" in only(found(), "error", "backend-properties").fix


def test_a_stale_copy_of_the_properties_may_shadow_the_good_one(jars, tmp_path):
    stale = jars["nd4j-native"][CPU_PROPERTIES].replace(b"bindings.Nd4jCpu", b"Nd4jCpu")
    jars["nd4j-native-preset"] = {CPU_PROPERTIES: stale}
    only(findings(separate(jars, tmp_path)), "warning", "backend-properties")


def test_cuda_libraries_that_nothing_supplies(found, jars, tmp_path):
    del jars["cuda-linux-redist"]
    lacking = found()
    assert {each.rule for each in lacking} == {"missing-library"}
    errors = [each for each in lacking if each.severity == "error"]
    assert sorted(each.message.split()[1] for each in errors) == sorted(CUDA_LIBRARIES)
    assert all("org.bytedeco:cuda-platform-redist:11.6-8.3-1.5.7" in each.fix for each in errors)
    assert "libnccl" in only(found(provided=CUDA_LIBRARIES), "note", "missing-library").message
    profile = write_profile(tmp_path, f"[runtime]\nlibraries = {list(CUDA_LIBRARIES)}")
    only(found(profile=profile), "note", "missing-library")


def test_the_runtime_is_needed_though_no_binary_names_it(found, jars):
    del jars["cuda-linux-redist"]
    jars["cuda-linux"] = {"org/bytedeco/cuda/windows-x86_64/jnicudart.dll": b"MZ"}
    lacking = only(found(provided=CUDA_LIBRARIES[1:]), "error", "missing-library")
    assert "libcudart.so.11.0 (the CUDA 11 runtime)" in lacking.message
    assert found(provided=CUDA_LIBRARIES) == []


def test_the_syntax_of_properties():
    text = "! a=0\\\r\n  a = 1 \rb:2\nc 3\nd=x.\\\n   y\ne\n#f=4"
    assert parse_properties(text) == {"a": "1", "b": "2", "c": "3", "d": "x.y", "e": ""}
