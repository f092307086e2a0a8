"""What the JVM, JavaCPP and ND4J complain of."""

from buildkit.audit.jars.nd4j import matching_preset
from buildkit.explain.pattern import ErrorPattern, Facts
from buildkit.explain.patterns.loader import LOAD_FAILURES

_RELEASE = r"\d[\w.-]*\w"


def _matching_preset(facts: Facts) -> Facts:
    return {"matching": matching_preset(facts["preset"], facts["javacpp"])}


PATTERNS = (
    ErrorPattern(
        "javacpp-mismatch",
        rf"Versions of org\.bytedeco:javacpp:(?P<javacpp>{_RELEASE}) and "
        rf"org\.bytedeco[\w.-]*:(?P<preset>[\w-]+):(?P<release>{_RELEASE}) do not match",
        "the preset {preset} {release} is not from JavaCPP {javacpp}; "
        "this alone stops no library from loading",
        "depend on {matching}",
        severity="warning",
        derive=_matching_preset,
    ),
    ErrorPattern(
        "javacpp-mismatch",
        r"Version of (?P<artifact>org\.bytedeco[\w.-]*:[\w-]+) could not be found",
        "the jar lacks the pom.properties of {artifact}; this alone stops no library from loading",
        "keep META-INF/maven/org.bytedeco when shading",
        severity="warning",
    ),
    ErrorPattern(
        "broken-jar",
        r"UnsatisfiedLinkError: no (?!jnijavacpp)(?P<name>[\w.+-]+) in java\.library\.path",
        "Java could not load the native library {name}",
        "add the platform's classifier jar, and keep its folders and org/bytedeco when shading; "
        "buildkit audit JAR says what is missing",
        follows=LOAD_FAILURES,
    ),
    ErrorPattern(
        "broken-jar",
        r"NoAvailableBackendException",
        "ND4J found no backend that it could start",
        "depend on nd4j-native or nd4j-cuda, and merge META-INF/services when shading "
        "(ServicesResourceTransformer); buildkit audit JAR says which",
        follows=(*LOAD_FAILURES, "driver-too-old"),
    ),
    ErrorPattern(
        "broken-jar",
        r"org\.nd4j\.linalg\.factory\.Nd4j\.initWithBackend",
        "ND4J's backend properties are empty or shadowed, or name a class that the jar lacks",
        "keep the backend's own nd4j-native.properties or nd4j-jcublas.properties at the jar's "
        "root, and neither minimise nor relocate org.nd4j; buildkit audit JAR names the fault",
        alongside="nullpointerexception",
        follows=LOAD_FAILURES,
    ),
    ErrorPattern(
        "broken-jar",
        r"(?:IO|FileNotFound)Exception.{0,200}?(?=(?P<file>nd4j-\w+\.properties))"
        r"nd4j-(?:native|jcublas)\.properties",
        "is missing from the root of the jar",
        "do not filter *.properties out when shading",
    ),
    ErrorPattern(
        "load-failed",
        r"Could not initialize class (?P<name>org\.(?:nd4j|bytedeco)[\w.$]*\w)",
        "the class {name} had already failed to load once",
        "look for the first error in the log of the same JVM",
        follows=(*LOAD_FAILURES, "broken-jar", "driver-too-old"),
    ),
)
