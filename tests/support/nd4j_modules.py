"""The Java half of the stand-in for Deeplearning4j: Maven modules that real JavaCPP builds."""

from dataclasses import replace
from functools import cache

from buildkit.audit import class_path
from buildkit.java.jdk import Coordinates
from tests.support.java import JAVACPP, OPENBLAS, javac, publish, released, version_for

BINDINGS = """
    package @PACKAGE@.bindings;
    import org.bytedeco.javacpp.Loader;
    import org.bytedeco.javacpp.annotation.*;

    @Properties(inherit = {@INHERIT@}, value = {
        @Platform(include = {"generated/include_ops.h", "legacy/NativeOps.h"}, compiler = "cpp11",
                  library = "jni@LIBRARY@", link = "@LIBRARY@", preload = "lib@LIBRARY@"),
        @Platform(value = "linux", preload = "gomp@.1"),
        @Platform(extension = {"-onednn-avx2", "-cudnn"})})
    public class @CLASS@ {
        static { Loader.load(); }
        public static native String buildInfo();
        @MORE@
    }
"""


def _backend(backend, name, **words):
    package, _, main = backend.main_class.rpartition(".")
    words |= {"PACKAGE": package, "CLASS": name, "LIBRARY": name.lower()}
    bindings, folder = BINDINGS, package.replace(".", "/")
    for key, value in words.items():
        bindings = bindings.replace(f"@{key}@", value)
    sources = {
        f"{folder}/bindings/{name}.java": bindings,
        f"{folder}/{main}.java": f"package {package}; public class {main} {{}}",
    }
    properties = "".join(f"{key} = {package}.bindings.{name}\n" for key in class_path.REQUIRED_KEYS)
    return sources, {class_path.SERVICE: backend.main_class, backend.properties: properties}


CPU = _backend(
    class_path.CPU,
    "Nd4jCpu",
    INHERIT="org.bytedeco.openblas.global.openblas.class",
    MORE="public static native double dot(int n, double[] x);",
)
CUDA = _backend(class_path.CUDA, "Nd4jCuda", INHERIT="", MORE="")
VERSION = version_for(CPU, CUDA)

POM = f"""
    <project>
      <modelVersion>4.0.0</modelVersion>
      <groupId>org.nd4j</groupId><artifactId>{{name}}</artifactId><version>{VERSION}</version>
      {{rest}}
    </project>
"""

# As ND4J's does, it hands JavaCPP each property that the command line may set.
NATIVE_MODULE = f"""
    <properties>
      <maven.compiler.source>8</maven.compiler.source>
      <maven.compiler.target>8</maven.compiler.target>
      <javacpp.platform.sysroot/>
      <built>${{libnd4jhome}}/blasbuild/cpu</built>
    </properties>
    <dependencies>
      {OPENBLAS.as_dependency}{replace(OPENBLAS, classifier="linux-x86_64").as_dependency}
    </dependencies>
    <build><plugins><plugin>
      <groupId>org.bytedeco</groupId><artifactId>javacpp</artifactId><version>1.5.7</version>
      <executions><execution><phase>process-classes</phase><goals><goal>build</goal></goals>
      </execution></executions>
      <dependencies>
        {OPENBLAS.as_dependency}{replace(OPENBLAS, classifier="linux-x86_64").as_dependency}
      </dependencies>
      <configuration>
        <classOrPackageName>org.nd4j.linalg.cpu.nativecpu.bindings.Nd4jCpu</classOrPackageName>
        <copyLibs>true</copyLibs>
        <propertyKeysAndValues>
          <platform.compiler>${{javacpp.platform.compiler}}</platform.compiler>
          <platform.extension>${{javacpp.platform.extension}}</platform.extension>
          <platform.sysroot>${{javacpp.platform.sysroot}}</platform.sysroot>
        </propertyKeysAndValues>
        <includePaths>
          <path>${{libnd4jhome}}/include</path><path>${{libnd4jhome}}/include/memory</path>
          <path>${{built}}/include</path><path>${{built}}/flatbuffers-src/include</path>
        </includePaths>
        <includeResources>
          <path>/org/bytedeco/openblas/linux-x86_64/include/</path>
        </includeResources>
        <linkResources><path>/org/bytedeco/openblas/linux-x86_64/</path></linkResources>
        <linkPaths><path>${{built}}/blas</path></linkPaths>
      </configuration>
    </plugin></plugins></build>
"""


def modules(cuda):
    """The files of a tree whose CUDA module is set to that version."""

    def pom(name, parent, *modules, rest="<packaging>pom</packaging>"):
        listed = "".join(f"<module>{each}</module>" for each in modules)
        above = f"<groupId>org.nd4j</groupId><artifactId>{parent}</artifactId>"
        above = f"<parent>{above}<version>{VERSION}</version></parent>" if parent else ""
        return POM.format(name=name, rest=f"{above}<modules>{listed}</modules>{rest}")

    sources, resources = CPU
    native = "nd4j/nd4j-native"
    return {
        "pom.xml": pom("deeplearning4j", None, "nd4j"),
        "change-cuda-versions.sh": f"VALID_VERSIONS=( 9.2 10.2 11.4 11.6 {cuda} )\n",
        "nd4j/pom.xml": pom("nd4j", "deeplearning4j", "nd4j-native-preset", "nd4j-native"),
        "nd4j/nd4j-cuda/pom.xml": pom(f"nd4j-cuda-{cuda}", "nd4j"),
        f"{native}-preset/pom.xml": pom("nd4j-native-preset", "nd4j"),
        f"{native}/pom.xml": pom("nd4j-native", "nd4j", rest=NATIVE_MODULE),
        **{f"{native}/src/main/java/{name}": text for name, text in sources.items()},
        **{f"{native}/src/main/resources/{name}": text for name, text in resources.items()},
    }


def release(folder):
    """Publish its classes, whose pom brings an official classifier jar as ND4J's does."""

    @cache
    def classes():
        return javac(folder, CPU[0] | CUDA[0], released(OPENBLAS))

    for name, (_, resources), package, needs in (
        ("nd4j-native", CPU, "/cpu/", OPENBLAS),
        ("nd4j-cuda-12.9", CUDA, "/jcublas/", JAVACPP),
    ):
        artifact = Coordinates("org.nd4j", name, VERSION)
        official = replace(artifact, classifier="linux-x86_64")  # which is not there
        publish(
            artifact,
            [needs, official],
            lambda: {k: v for k, v in classes().items() if package in k} | resources,  # noqa: B023
        )
