"""Logs as people really send them, and errors that real programs print."""

import io
import json
import re
import subprocess
import sys
import textwrap
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildkit.explain import explain_file, explain_text
from buildkit.explain.log import BLOCK_BYTES
from buildkit.explain.match import MOST_PER_PATTERN, error_patterns
from tests.support.environments import compile_library

ERROR = "ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /é/a.so)"
LOG = f'starting\n{ERROR}\ncan\'t open "/proc/self/statm"\ndone\n'
CLEAN = explain_text(LOG)

DISGUISES = {
    "CRLF": LOG.replace("\n", "\r\n").encode(),
    "CR": LOG.replace("\n", "\r").encode(),
    "BOM": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 LE with no mark": LOG.encode("utf-16-le"),
    "UTF-16 BE with no mark": LOG.encode("utf-16-be"),
    "colours": LOG.replace("GLIBC", "\x1b[1;31mGLIBC\x1b[0m\x1b[K").encode(),
    "timestamps": LOG.replace("\n", "\n2024-11-05T10:00:01.5Z [worker:3] ").encode(),
    "JSON": json.dumps({"log": LOG.replace("not", "\x1b[1mnot")}, ensure_ascii=False).encode(),
    "repr of a repr": repr(repr(LOG)).encode(),
    "typographic quotes": LOG.replace("`", "\u2018").replace("'", "\u2019").encode(),
    "HTML": LOG.replace("'", "&#39;").replace('"', "&quot;").encode(),
    "letter case": LOG.replace("version", "VERSION").replace("not found", "Not Found").encode(),
    "no-break spaces": LOG.replace(" ", "\xa0").encode(),
    "no-break spaces in HTML": LOG.replace(" ", "&nbsp;").replace("\n", "<br>").encode(),
    "no-break spaces in JSON": json.dumps(LOG.replace(" ", " \xa0")).encode(),
    "zero-width spaces": LOG.replace("/", "/\u200b").encode(),
    "bold": LOG.replace("GLIBC_2.34", "**GLIBC_2.34**").encode(),
    "a word on each line": LOG.replace(" ", "\r\n    ").encode(),
    "a reply": textwrap.indent(textwrap.fill(LOG, 40), "> ").encode(),
    "a narrow terminal": re.sub("(.{30})", "\\1\n", LOG).encode(),
    "binary noise": b"\xff\x00\x80\n" + LOG.encode(),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_log_reads_like_a_clean_one(disguise):
    assert [each.file for each in CLEAN] == ["/é/a.so", "/proc/self/statm"]
    assert explain_file(io.BytesIO(DISGUISES[disguise])) == CLEAN


@pytest.mark.parametrize("filler", ["x\n", "x "], ids=["lines", "one line"])
@pytest.mark.parametrize("shortfall", range(0, 100, 9))
def test_an_error_across_two_blocks_is_read_whole(filler, shortfall):
    text = filler * (BLOCK_BYTES - shortfall // 2) + ERROR + " " + filler * 2000
    assert explain_text(text) == CLEAN[:1]


@pytest.mark.parametrize("following", ["done", "Traceback (most recent call last):", "[2/9] a.o"])
def test_the_longest_line_is_not_taken_for_a_wrapped_one(following):
    line = "ImportError: /site/a.so: undefined symbol: frobnicate"
    assert explain_text(f"{line}\n{following}") == explain_text(line)


def test_errors_at_any_distance_on_one_long_line_are_all_read_whole():
    errors = [ERROR.replace("a.so", f"{number}.so") for number in range(3)]
    for gap in range(0, 2000, 23):
        found = explain_text("".join(f"{error} {'.' * gap} " for error in errors))
        assert [each.file for each in found] == ["/é/0.so", "/é/1.so", "/é/2.so"]


def test_a_log_of_12_megabytes_is_read_to_its_end_in_little_memory(tmp_path):
    log = tmp_path / "build.log"
    with log.open("wb") as file:
        file.writelines([b"[12/4297] Building CXX object src/a.cpp.o\n" * 25_000] * 12)
        file.write(LOG.encode())
    tracemalloc.start()
    findings = explain_file(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log.stat().st_size > 12e6
    log.unlink()
    assert findings == CLEAN
    assert peak < 6e6


def test_a_flood_of_one_kind_of_error_is_cut_short_and_hides_no_other():
    flood = "".join(f"/a.so: undefined symbol: name{n % 500}\n" for n in range(2000))
    rules = [each.rule for each in explain_text(flood + ERROR)]
    assert rules == ["undefined-symbol"] * MOST_PER_PATTERN + ["glibc-too-new"]


PIECES = (
    sorted(keyword for pattern in error_patterns() for keyword in pattern.keywords)
    + ERROR.split()
    + ["{x}", "\\", "\n", ": ", "\ud800"]
)


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5)), st.sampled_from(["", " "]))
def test_no_text_before_an_error_hides_it(pieces, gap):
    assert CLEAN[0] in explain_text(f"{'.' * 400}{gap.join(pieces)}\n{ERROR}")


def test_the_real_loaders_complaints_are_understood(tmp_path):
    gone = compile_library(
        tmp_path / "libgone.so", "int f(void) { return 1; }", "-Wl,-h,libgone.so"
    )
    source = "int f(void); int g(void) { return f(); }"
    tls = "__thread char b[65536]; char *f(void) { return b; }"
    faults = {
        "missing-library": compile_library(tmp_path / "a.so", source, gone),
        "undefined-symbol": compile_library(tmp_path / "b.so", source),
        "static-tls": compile_library(tmp_path / "c.so", tls, "-ftls-model=initial-exec"),
    }
    for cause, library in faults.items():
        load = [sys.executable, "-S", "-c", f"import ctypes; ctypes.CDLL({str(library)!r})"]
        traceback = subprocess.run(load, capture_output=True, text=True).stderr
        assert [each.rule for each in explain_text(traceback)] == [cause]


def test_the_command_reads_standard_input_and_fails_on_an_error(cli):
    result = cli("explain", "-", "--format", "json", stdin=LOG)
    assert result.returncode == 1
    keys = ("rule", "severity", "file", "message", "fix")
    expected = [{key: getattr(each, key) for key in keys} for each in CLEAN]
    assert json.loads(result.stdout) == {"schema": 1, "findings": expected}


def test_a_closed_standard_input_is_bad_input():
    command = ["sh", "-c", 'exec "$0" -m buildkit explain - <&-', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Standard input is closed" in result.stderr) == (2, True)


def test_the_command_says_when_it_knows_nothing(cli):
    result = cli("explain", "-", stdin="ValueError: no\n")
    assert (result.returncode, result.stdout[:8]) == (0, "No error")


def test_a_name_in_the_log_cannot_drive_the_terminal(cli):
    result = cli("explain", "-", stdin="/a\x07\u202e.so: invalid ELF header")
    assert r"/a\x07\u202e.so" in result.stdout


@pytest.mark.parametrize("name", ["absent.log", "."])
def test_an_unreadable_log_is_bad_input(cli, tmp_path, name):
    result = cli("explain", name, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"Cannot read {name}" in result.stderr


def test_holes_are_passed_over_and_an_endless_log_is_refused(cli, tmp_path):
    with (log := tmp_path / "rotated.log").open("wb") as file:
        file.seek(200 << 20)
        file.write(b"ImportError: /site/a.so: undefined symbol: frobnicate\n")
    assert "frobnicate" in cli("explain", log, timeout=20).stdout
    result = cli("explain", "/dev/zero", timeout=20)
    assert (result.returncode, "limit of 1 GiB" in result.stderr) == (2, True)
