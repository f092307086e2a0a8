"""Reading GPU code."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildkit.binary import fatbins
from buildkit.binary.elf import read_elf
from buildkit.binary.read import read_artifact, wheel_binaries
from buildkit.binary.scan import FileToScan, scan_all
from tests.support.elf import Tree, remove_section_headers
from tests.support.fatbins import LZ4, ZSTD, cuobjdump, entry, fatbin, gpu_library, kernels
from tests.support.wheels import wheel

__all__ = ["kernels"]

CUDA_13_EXTRAS = bytes.fromhex("48000000 08000000 00020900 00000000")


@pytest.mark.toolchain
@pytest.mark.parametrize("name", ["sm_80", "ptx_80", "shared", "zstd", "variants", "relocatable"])
def test_real_code_is_listed_as_cuobjdump_lists_it(kernels, name):
    cuda = read_elf(kernels(name)).cuda
    # cuobjdump shows relocatable PTX only with -all, and the `f` of PTX but not of a cubin.
    sass = {each.removesuffix("f") for each in cuda.sass}
    assert (sass, set(cuda.ptx)) == cuobjdump(kernels(name), "-all")
    assert cuda.toolkit == ("12.4" if name == "zstd" else "12.9")
    assert cuda.unreadable is None
    assert read_artifact(kernels(name)).binaries[0].elf.cuda == cuda


@pytest.mark.toolchain
def test_real_variants_keep_their_letter_and_come_oldest_first(kernels):
    cuda = read_elf(kernels("variants")).cuda
    assert cuda.sass == ("sm_75", "sm_90a", "sm_100f", "sm_120")
    assert cuda.ptx == ("sm_90a", "sm_100f")


def test_only_binaries_with_gpu_code_have_the_facts(tree):
    tree.library("p/cpu.so")
    remove_section_headers(gpu_library(tree, "p/gpu.so", fatbin("sm_86") + fatbin("compute_80")))
    found = wheel_binaries(wheel(tree))
    assert found["p/cpu.so"].cuda is None
    assert (found["p/gpu.so"].cuda.sass, found["p/gpu.so"].cuda.ptx) == (("sm_86",), ("sm_80",))


# Literals, then a copy of earlier zeros, then the literals of the version.
LZ4_OF_11_8 = b"\x5b\x7fELF\0\1\0" + b"\x40\x76\0\0\0"


@pytest.mark.parametrize(
    ("code", "toolkit"),
    [
        (entry("sm_86"), "12.6"),
        (entry("sm_50", flags=LZ4, payload=LZ4_OF_11_8), "11.8"),
        (entry("sm_86", flags=LZ4, payload=b"\xff" * 40), "11.1"),
        (entry("sm_50", payload=b"junk"), None),
        (entry("sm_86", flags=ZSTD, version=(1, 8)), "13.0"),
        (entry("sm_120", flags=ZSTD, version=(1, 8)), "12.8"),
        (entry("sm_120", flags=ZSTD, version=(1, 8), extras=CUDA_13_EXTRAS), "13.0"),
        (entry("compute_50", version=(6, 5)), "10.2"),
        (entry("compute_80", version=(7, 4)), "11.4"),
        (entry("compute_80", version=(8, 7)), "12.8"),
        (entry("compute_80", version=(9, 2)), "13.2"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_the_oldest_toolkit_that_can_have_built_it(tree, code, toolkit):
    assert read_elf(gpu_library(tree, "a.so", fatbin(code))).cuda.toolkit == toolkit


def test_nvidias_relocatable_libraries_add_no_architectures(tree):
    unlinked = fatbin("sm_86", "compute_86") + fatbin("sm_50", "sm_86", "sm_90", "compute_120")
    cuda = read_elf(gpu_library(tree, "a.so", fatbin("sm_86"), relocatable=unlinked)).cuda
    assert (cuda.sass, cuda.ptx) == (("sm_86",), ("sm_86",))


def test_the_magic_number_alone_is_not_gpu_code(tree):
    constant = fatbin("sm_86")[:8] + b"\xff" * 100
    assert read_elf(gpu_library(tree, "a.so", constant, section=".rodata")).cuda is None
    assert "malformed" in read_elf(gpu_library(tree, "b.so", constant)).cuda.unreadable


def test_what_precedes_damage_is_kept_and_so_is_what_follows(tree):
    broken = fatbin("sm_80", bytes(100)) + fatbin("sm_90")
    cuda = read_elf(gpu_library(tree, "a.so", broken)).cuda
    assert cuda.sass == ("sm_80", "sm_90")
    assert "malformed" in cuda.unreadable


@pytest.mark.parametrize("flood", [fatbin() * 30, fatbin(*[entry("sm_80", payload=b"")] * 30)])
def test_a_flood_of_entries_is_cut_off(tree, monkeypatch, flood):
    monkeypatch.setattr(fatbins, "MAX_ENTRIES", 20)
    cuda = read_elf(gpu_library(tree, "a.so", flood + fatbin("sm_90"))).cuda
    assert "more than 20 entries" in cuda.unreadable
    assert "sm_90" not in cuda.sass


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    tree = Tree(tmp_path_factory.mktemp("small") / "tree")
    code = fatbin(entry("sm_50", flags=LZ4, payload=LZ4_OF_11_8), entry("compute_80", payload=b"x"))
    content = code + fatbin("sm_90")
    raw = gpu_library(tree, "a.so", content, "-s", "-Wl,-z,noseparate-code,-z,norelro").read_bytes()
    return raw, raw.index(content)


def scanned(raw, step):
    chunks = [raw[start : start + step] for start in range(0, len(raw), step)]
    [scan] = scan_all([FileToScan("a.so", len(raw), lambda: iter(chunks))], kernel_paths=False)
    return scan.elf.cuda


@given(st.integers(3, 700))
def test_fatbins_are_found_wherever_chunks_end(small, step):
    cuda = scanned(small[0], step)
    assert (cuda.sass, cuda.ptx, cuda.unreadable) == (("sm_50", "sm_90"), ("sm_80",), None)


@given(st.lists(st.tuples(st.integers(-700, 260), st.binary(min_size=1, max_size=8)), max_size=4))
def test_damage_to_fatbins_or_section_headers_is_survived(small, damage):
    raw, start = bytearray(small[0]), small[1]
    for place, patch in damage:
        at = start + place if place >= 0 else len(raw) + place - 8
        raw[at : at + len(patch)] = patch
    assert scanned(bytes(raw), 100) == scanned(bytes(raw), len(raw))
