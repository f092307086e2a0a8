"""What the JVM and JNA say of any native library."""

from buildkit.explain.pattern import IN_FILE, ErrorPattern, Facts
from buildkit.explain.patterns.loader import LOAD_FAILURES

_NOT_OPENED = "(?:cannot open shared object file: No such file or directory )?"
_CLASS_FORMAT_OF_JAVA_0 = 44


def _releases(facts: Facts) -> Facts:
    return {"java": str(int(facts["format"]) - _CLASS_FORMAT_OF_JAVA_0)}


PATTERNS = (
    ErrorPattern(
        "wrong-cpu",
        rf"{IN_FILE}{_NOT_OPENED}\(Possible cause: can't load (?P<built>[\w\s-]+?)(?:-bit)? \.so "
        r"(?:\(machine code=\w+\) )?on an? (?P<running>[\w\s-]+?)(?:-bit)? platform",
        "is built for {built}, and this JVM runs on {running}",
        "use a jar that has the library for this processor, or build one with buildkit build",
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"{IN_FILE}cannot open shared object file: No such file or directory "
        r"\(Possible cause: (?:endianness|architecture word width) mismatch",
        "is built for another processor than this JVM's",
        "use a jar that has the library for this processor, or build one with buildkit build",
    ),
    ErrorPattern(
        "wrong-cpu",
        r"no native library (?:is )?found for os\.name|Unsupported OS/arch, cannot find",
        "the jar has no native library for this system and processor",
        "use a release that has one; buildkit audit JAR lists what it holds",
    ),
    ErrorPattern(
        "broken-jar",
        r"Unable to load library '(?P<name>[^']+)'",
        "JNA found no library {name} that it could load",
        "install it, or put its folder in -Djna.library.path",
        follows=LOAD_FAILURES,
    ),
    *(
        ErrorPattern(
            "broken-jar",
            text,
            "is neither in the jar nor on the disk, as when the jar is for another platform",
            "add the jar with this platform's classifier; buildkit audit JAR lists what it holds",
            follows=LOAD_FAILURES,
        )
        for text in (
            r"UnsatisfiedLinkError: Can't load library: (?P<file>\S+)",
            r"FileNotFoundException: (?:File )?(?P<file>\S+\.so)\b",
            r"Native library \((?P<file>[^)]+)\) not found in resource path",
        )
    ),
    ErrorPattern(
        "stale-library",
        r"UnsatisfiedLinkError: (?:'[\w.$\[\]]+ )?(?P<method>(?:[\w$]+\.)+[\w$]+)\(",
        "no loaded library has the native method {method}: the library was never loaded, is from "
        "another release than the classes, or the classes were relocated",
        "load the library of the jar's own release first, and do not relocate its package",
        follows=(*LOAD_FAILURES, "broken-jar"),
    ),
    ErrorPattern(
        "load-failed",
        r"Native Library (?P<file>\S+) already loaded in another classloader",
        "is already loaded by another class loader, and the JVM allows only one",
        "put the jar on the shared class path, not in each application; or restart the JVM",
    ),
    ErrorPattern(
        "stale-library",
        r"incompatible JNA native library installed|unsupported JNI version 0x",
        "the native library that loaded is for another release of the classes or of Java",
        "remove the system's copy from java.library.path; for JNA, pass -Djna.nosys=true",
    ),
    ErrorPattern(
        "executable-stack",
        r"You have loaded library (?P<file>\S+) which might have disabled stack guard",
        "asks for an executable stack, or is not a library for this machine at all",
        severity="warning",
        follows=LOAD_FAILURES,
    ),
    ErrorPattern(
        "java-version",
        r"(?:Runtime \(class file|Unsupported class file major|Unsupported major\.minor) version "
        r"(?P<format>[4-9]\d)\b",
        "a class is compiled for Java {java}, which is newer than what reads it",
        "use Java {java} or later, or a release that is built for an older one",
        derive=_releases,
    ),
)
