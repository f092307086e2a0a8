"""The error patterns, run on the examples beside them in buildkit/explain/patterns."""

import re
import textwrap
from importlib.resources import files

import pytest

from buildkit.audit.findings import read_toml
from buildkit.explain import CAUSES, explain_text
from buildkit.explain.log import plain_text
from buildkit.explain.match import error_patterns

NOT_OPENED = "cannot open shared object file: No such file or directory"
PATTERNS = error_patterns()


def examples(pattern):
    return [*pattern.captured, *pattern.written]


EXAMPLES = {
    each["log"]: (pattern.cause, each) for pattern in PATTERNS for each in examples(pattern)
}
TEXTS = list(EXAMPLES)


@pytest.mark.parametrize("log", TEXTS, ids=lambda log: log[:60])
def test_each_example_gives_its_cause_and_no_other(log):
    cause, example = EXAMPLES[log]
    assert example.keys() <= {"log", "by", "file", "says", "also"}
    findings = explain_text(log)
    assert [each.rule for each in findings] == [cause, *example.get("also", [])]
    found = findings[0]
    assert found.file == example.get("file", found.file)
    said = f"{found.message} {found.fix} " + ("" if "file" in example else found.file)
    assert [words for words in example.get("says", []) if words not in said] == []


def test_every_regex_has_an_example_beside_it_for_each_of_its_keywords():
    def is_covered(pattern, keyword):
        logs = (" ".join(plain_text(each["log"]).split()) for each in examples(pattern))
        return any(keyword in log.lower() and pattern.regex.search(log) for log in logs)

    lacking = [word for each in PATTERNS for word in each.keywords if not is_covered(each, word)]
    assert lacking == []


def test_only_captured_examples_name_the_program_that_printed_them():
    assert all("by" in each for pattern in PATTERNS for each in pattern.captured)
    assert not any("by" in each for pattern in PATTERNS for each in pattern.written)


def test_every_file_of_patterns_is_listed():
    listed = read_toml("buildkit.explain", "patterns/common.toml")["files"]
    present = {each.name for each in files("buildkit.explain").joinpath("patterns").iterdir()}
    assert present == {f"{name}.toml" for name in ("common", *listed)}


def test_no_name_is_both_a_rule_of_the_audit_and_a_further_cause():
    tables = read_toml("buildkit.audit", "data/rules.toml")
    assert tables["audit"].keys().isdisjoint(tables["diagnosis"])


def causes(text):
    return [(each.rule, each.severity) for each in explain_text(text)]


def test_lines_that_are_wrapped_between_words_give_the_same_cause():
    def wrapped(text):
        lines = (textwrap.fill(line, 72, break_long_words=False) for line in text.split("\n"))
        return "\n".join(lines)

    assert [text for text in TEXTS if causes(wrapped(text)) != causes(text)] == []


def test_lines_that_a_terminal_has_cut_give_the_same_findings():
    def cut(text):
        return re.sub(r"(.{80})(?=.)", "\\1\n", text)

    assert [text for text in TEXTS if explain_text(cut(text)) != explain_text(text)] == []


def test_the_audit_and_explain_share_one_table():
    assert {"missing-library", "stale-library"} <= CAUSES.keys()
    assert {
        cause for pattern in PATTERNS for cause in (pattern.cause, *pattern.follows)
    } <= CAUSES.keys()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ZeroDivisionError: division by zero",
        "Segmentation fault (core dumped)",
        "KeyError: 'tcp://127.0.0.1:40243'",
        "OSError: [Errno 12] Cannot allocate memory",
        "-- Could NOT find Doxygen (missing: DOXYGEN_EXECUTABLE)",
        "could not find the answer",
        "ModuleNotFoundError: No module named 'requests'",
        "error: version v1_2 not found",
        "RuntimeWarning: numpy.dtype size changed, may indicate binary incompatibility",
        "Error relocating /a/b.so: PyErr_Occurred: symbol not found",
        "Run-time dependency mkl found: NO (tried pkgconfig)",
        "0000 DF *UND* 0000 (GLIBC_2.34) dlopen",
        'openat(AT_FDCWD, "/proc/self/statm", O_RDONLY) = 3',
        "java.lang.NullPointerException\n\tat com.example.Main.main(Main.java:3)",
        "\tat org.nd4j.linalg.factory.Nd4j.initWithBackend(Nd4j.java:5148)",
        "Could not load Loader: java.lang.UnsatisfiedLinkError: no jnijavacpp in java.library.path",
    ],
)
def test_what_is_unknown_or_harmless_gives_no_finding(text):
    assert explain_text(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "a.cc:3:5: error: 'foo' was not declared in this scope\nninja: build stopped",
        "a.c:3:1: error: expected ';'\na.c:4:1: warning: call of 'f' [-Wimplicit-int]",
        "gcc -Werror=format-security -c a.c\na.c:3:1: error: expected ';'",
        "a.s:3: Error: illegal instruction `foo'",
        'a.cc:12:3: error: expected\n   12 |     ythrow TSystemError() << "rusage failed"',
        "CMake Warning at a.cmake:3 (message):\n  Could NOT find Doxygen (missing: X)",
    ],
)
def test_an_ordinary_build_error_is_not_taken_for_another(text):
    assert explain_text(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "ERROR: ld.so: object '/a.so' from LD_PRELOAD cannot be preloaded "
        "(wrong ELF class: ELFCLASS32): ignored.",
        "W dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; "
        f"dlerror: libcudart.so.11.0: {NOT_OPENED}",
        "[Errno 2] No such file or directory: '/proc/4242/statm'\npsutil.NoSuchProcess: pid=4242",
    ],
)
def test_the_noise_of_a_healthy_machine_gives_no_finding(text):
    assert explain_text(text) == []


def test_the_root_cause_comes_before_its_consequences_and_before_warnings():
    findings = explain_text("""
        Warning: Versions of org.bytedeco:javacpp:1.5.7 and org.bytedeco:cuda:11.4-8.2-1.5.6 do not match.
        Caused by: org.nd4j.linalg.factory.Nd4jBackend$NoAvailableBackendException
        Caused by: java.lang.UnsatisfiedLinkError: no jnind4jcuda in java.library.path
        Caused by: /j/libjni.so: /lib64/libm.so.6: version `GLIBC_2.23' not found (required by /j/libnd4j.so)
    """)  # noqa: E501
    assert [(each.rule, each.severity) for each in findings] == [
        ("glibc-too-new", "error"),
        ("javacpp-mismatch", "warning"),
        ("broken-jar", "note"),
        ("broken-jar", "note"),
    ]
    assert "consequence of [glibc-too-new]" in findings[-1].message
    assert "buildkit repair JAR --profile target.toml" in findings[0].fix


def test_a_library_that_the_linker_passed_over_matters_only_if_it_found_no_other():
    skipped = "ld: skipping incompatible /lib/libz.so when searching for -lz\n"
    assert causes(skipped) == []
    assert causes(skipped + "ld: cannot find -lz")[0] == ("wrong-cpu", "error")


def test_an_illegal_instruction_after_an_occlum_panic_is_only_a_note():
    text = "memory allocation of 8 bytes failed\n/opt/occlum/bin: line 472: Illegal instruction"
    assert [each.severity for each in explain_text(text)] == ["error", "note"]


def test_only_the_newest_version_that_a_file_lacks_is_given():
    line = "libc.so.6: version `GLIBC_2.{}' not found (required by a.so)\n"
    (found,) = explain_text("".join(map(line.format, (9, 34, 33))))
    assert "2.34" in found.message


def test_a_name_from_the_log_stays_one_word_in_a_command():
    (found,) = explain_text("Error relocating /a b/$(reboot).so: frob: symbol not found")
    assert found.fix == "run buildkit audit '/a b/$(reboot).so'"


@pytest.mark.parametrize(
    ("version", "gcc"), [("7.0.0", "GCC 7 "), ("4.8.0", "GCC 4.8 "), ("4", "a newer GCC")]
)
def test_libgcc_names_its_versions_after_the_release(version, gcc):
    (found,) = explain_text(f"libgcc_s.so.1: version `GCC_{version}' not found")
    assert gcc in found.fix
