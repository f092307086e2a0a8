"""Seeded property tests of our own parsers. benchmarks/fuzz.py takes them further."""

import random
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildkit.audit import audit_paths
from buildkit.audit.report import format_text
from buildkit.audit.target import parse_tag
from buildkit.binary import scan, zips
from buildkit.binary.ctypes_calls import read_python_facts
from buildkit.binary.scan import FileToScan, scan_all
from buildkit.core.errors import InputError
from tests.support.elf import NEEDS_GLIBC_2_34, RPATH, Tree
from tests.support.wheels import files_of, wheel, write_zip

ODD_WORDS = st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\1"])
DAMAGE = st.lists(
    st.tuples(st.integers(0, 2**16), ODD_WORDS | st.binary(min_size=1, max_size=4)),
    min_size=1,
    max_size=4,
)


def damaged(raw, damage):
    content = bytearray(raw)
    for place, patch in damage:
        start = place % len(raw)
        content[start : start + len(patch)] = patch
    return bytes(content)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A library so small that most damage hits a table."""
    tree = Tree(tmp_path_factory.mktemp("small") / "tree")
    compact = ["-s", "-nostartfiles", "-Wl,-z,noseparate-code,-z,norelro", "-mneeded"]
    tree.library("p/a.so", NEEDS_GLIBC_2_34, *compact, f"{RPATH}$ORIGIN")
    return tree


@given(DAMAGE)
def test_a_damaged_library_gets_a_report(small, damage):
    content = damaged(files_of(small)["p/a.so"], damage)
    packed = write_zip(small.root.parent / "a.jar", {"a.so": content})
    text = format_text(audit_paths([packed], profile="occlum"), tree=True)
    assert text.startswith(("PASS", "FAIL"))
    assert text.replace("\n", "").isprintable()


@given(DAMAGE)
def test_a_damaged_archive_is_refused_or_gives_only_true_contents(small, damage):
    raw = wheel(small).read_bytes()
    with zipfile.ZipFile(wheel(small)) as intact:
        contents = {b"", *map(intact.read, intact.namelist())}
    try:
        archive = zips.zip_from_bytes("a.whl", damaged(raw, damage))
        assert {archive.read(name) for name in archive.members} <= contents
    except InputError as error:
        assert "a.whl" in error.cause
        assert error.cure


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_of_any_size_come_out_whole(tmp_path, compression):
    noise = random.Random(0).randbytes
    sizes = (0, 1, zips.CHUNK_BYTES - 1, zips.CHUNK_BYTES, 2 * zips.CHUNK_BYTES + 1)
    members = {f"{kind.__name__}{size}": kind(size) for size in sizes for kind in (bytes, noise)}
    with zips.open_zip(write_zip(tmp_path / "a.zip", members, compression)) as archive:
        assert {name: archive.read(name) for name in archive.members} == members


@given(
    st.lists(st.binary(min_size=1, max_size=9), max_size=30),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 60)), max_size=8),
)
def test_a_stream_reads_like_the_whole_file(chunks, reads):
    whole, seen = b"".join(chunks), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "KEPT_AT_START", 10)
        patch.setattr(scan, "_KEPT_BEHIND", 10)
        stream = scan.Stream(lambda: iter(chunks), [seen.append])
        for offset, length in reads:
            assert stream.read_at(offset, length) == whole[offset : offset + length]
        stream.finish()
    assert b"".join(seen) == whole


def test_a_stream_that_went_back_finishes_its_first_pass():
    inflated = []

    def chunks():
        for number in range(100):
            inflated.append(number)
            yield bytes([number])
        inflated.append("checksum")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "KEPT_AT_START", 10)
        patch.setattr(scan, "_KEPT_BEHIND", 10)
        stream = scan.Stream(chunks)
        assert stream.read_at(90, 1) + stream.read_at(20, 1) == bytes([90, 20])
        stream.finish()
    assert inflated == [*range(91), *range(21), *range(91, 100), "checksum"]


@given(st.integers(1, 700))
def test_kernel_paths_are_found_wherever_chunks_end(step):
    text = b"\0/proc/self/statm\0" + bytes(300) + b"/usr/proc/x\0 /sys/fs/cgroup: /proc/seL\x89" * 9
    chunks = [text[start : start + step] for start in range(0, len(text), step)]
    [scan] = scan_all([FileToScan("a", len(text), lambda: iter(chunks))], kernel_paths=True)
    assert scan.kernel_paths == {"/proc/self/statm", "/sys/fs/cgroup"}


@given(st.binary(max_size=40) | st.integers(1, 3000).map(lambda depth: b"a" + b".b()" * depth))
def test_any_python_source_gives_at_most_its_one_handle(tail):
    source = b"lib = CDLL('x')\n" + tail
    facts = read_python_facts({"m.py": lambda: iter([source])}, ["m.py"])
    assert [handle.strings for handle in facts.handles] in ([], [{"x"}])


@given(st.from_regex(r"((many|musl)?linux\d*)?(_\w*){0,4}", fullmatch=True))
def test_a_parsed_tag_has_a_version_exactly_if_it_has_a_libc(tag):
    libc, _, version = parse_tag(tag) or (None, "", ())
    assert len(version) == (2 if libc else 0)
