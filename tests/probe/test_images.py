"""Root file systems and saved images. Their binaries are real, and none of them could run."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import random
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest

from buildkit import InputError, probe_image, probe_root
from buildkit.probe.image import zstd
from buildkit.target.host import host_glibc
from tests.support.elf import AARCH64, MUSL, Tree

LOADER, LIBDIR = "lib64/ld-linux-x86-64.so.2", "usr/lib64"


class Link(str):
    kind = tarfile.SYMTYPE


class HardLink(Link):
    kind = tarfile.LNKTYPE


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    tree = Tree(tmp_path_factory.mktemp("made"))

    def glibc(version, cc="gcc"):
        text = (
            f'const char banner[] = "GNU C Library (GNU libc) stable release version {version}.";'
        )
        return tree.library("libc.so.6", text, cc=cc).read_bytes()

    def libstdcxx(newest):
        script = tree.write(
            "map", f"GLIBCXX_3.4.9 {{ }}; GLIBCXX_{newest} {{ }}; CXXABI_1.3.7 {{ }};"
        )
        return tree.library("libstdc++.so.6", "", f"-Wl,--version-script={script}").read_bytes()

    return {
        "2.17": glibc("2.17"),
        "2.28": glibc("2.28"),
        "arm": glibc("2.31", AARCH64),
        "3.4.19": libstdcxx("3.4.19"),
        "3.4.25": libstdcxx("3.4.25"),
        "program": tree.program("program").read_bytes(),
        "for musl": tree.program("program", cc=MUSL).read_bytes(),
    }


@pytest.fixture
def base(made):
    return {
        LOADER: made["2.17"],
        f"{LIBDIR}/libc-2.17.so": made["2.17"],
        f"{LIBDIR}/libc.so.6": Link("libc-2.17.so"),
        f"{LIBDIR}/libstdc++.so.6": Link("/opt/gcc/libstdc++.so.6.0.19"),
        "opt/gcc/libstdc++.so.6.0.19": made["3.4.19"],
        "bin": Link("usr/bin"),
        "usr/bin/sh": made["program"],
        "usr/bin/python3": Link("/bin/python3.9"),
        "usr/bin/python3.9": made["program"],
    }


def tar_of(members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            if isinstance(content, Link):
                header.type, header.linkname, content = content.kind, content, b""
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return packed.getvalue()


def lay_out(folder, members):
    for name, content in members.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if isinstance(content, Link) else path.write_bytes(content)
    return folder


def as_docker(*layers, env=()):
    packed = (each if isinstance(each, bytes) else tar_of(each) for each in layers)
    files = {f"{n}/layer.tar": each for n, each in enumerate(packed)}
    manifest = [{"Config": "config.json", "Layers": list(files)}]
    config = {"architecture": "amd64", "os": "linux", "config": {"Env": list(env)}}
    texts = {"manifest.json": manifest, "config.json": config}
    return files | {name: json.dumps(each).encode() for name, each in texts.items()}


def as_oci(*layers, compress):
    files = {"oci-layout": b"{}"}

    def blob(content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        files[f"blobs/sha256/{(digest := hashlib.sha256(content).hexdigest())}"] = content
        return {"digest": f"sha256:{digest}"}

    packed = [blob(compress(tar_of(each))) for each in layers]
    image = blob({"config": blob({"os": "linux"}), "layers": packed})
    attestation = blob({"config": blob({"os": "unknown"}), "layers": [blob(b"{}")]})
    left_out = {"digest": f"sha256:{'0' * 64}"}
    no_config = blob({}) | {"mediaType": "application/vnd.oci.empty.v1+json"}
    artifact = blob({"config": no_config, "layers": [blob(b"[]")]})
    index = {"manifests": [blob({"manifests": [left_out, image, attestation, artifact]})]}
    return files | {"index.json": json.dumps(index).encode()}


@pytest.fixture
def probe(tmp_path):
    def run(files, **options):
        (tmp_path / "image.tar").write_bytes(tar_of(files))
        return probe_image(tmp_path / "image.tar", **options)

    return run


def summary(profile):
    return profile.libc.version, profile.python.version, profile.runtime.glibcxx


def test_every_way_to_save_one_system_gives_one_profile(base, probe, tmp_path):
    profiles = [
        probe_root(lay_out(tmp_path / "root", base)),
        probe(base),
        probe(as_docker(base)),
        probe(as_oci(base, compress=gzip.compress)),
        probe(as_oci(base, compress=zstd.compress)),
        probe_image(lay_out(tmp_path / "oci", as_oci(base, compress=bytes))),
    ]
    assert set(map(summary, profiles)) == {("2.17", "3.9", "3.4.19")}
    assert {each.runtime.libraries for each in profiles} == {("libstdc++.so.6",)}


def test_an_absolute_link_never_leads_to_this_machine(base, tmp_path):
    own = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True).strip()
    for n, target in enumerate([own, "../" * 20 + own]):
        root = lay_out(tmp_path / str(n), base | {f"{LIBDIR}/libstdc++.so.6": Link(target)})
        assert probe_root(root).runtime.glibcxx is None


@pytest.mark.parametrize(
    ("upper", "expected"),
    [
        ({f"{LIBDIR}/.wh.libstdc++.so.6": b""}, ("2.17", "3.9", None)),
        ({".wh.opt": b""}, ("2.17", "3.9", None)),
        ({"usr/bin/.wh.python3.9": b""}, ("2.17", None, "3.4.19")),
        ({f"{LIBDIR}/libc.so.6": "2.28", f"{LIBDIR}/.wh..wh..opq": b""}, ("2.28", "3.9", None)),
        ({"./opt/gcc/libstdc++.so.6.0.19": "3.4.25"}, ("2.17", "3.9", "3.4.25")),
        ({"new": "2.28", f"{LIBDIR}/libc.so.6": HardLink("new")}, ("2.28", "3.9", "3.4.19")),
        ({"usr/bin/python3": Link("python3")}, ("2.17", None, "3.4.19")),
    ],
)
def test_a_layer_changes_those_below(base, made, probe, upper, expected):
    upper = {name: made.get(content, content) for name, content in upper.items()}
    assert summary(probe(as_docker(base, upper))) == expected


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("usr/include/python3.9/patchlevel.h", b'#define PY_VERSION "3.9.18"\n'),
        ("usr/lib64/libpython3.9.so.1.0", b"\0removed in 3.9.1 or so\x003.9.18\0"),
        ("usr/pyvenv.cfg", b"version = 3.9.18\n"),
    ],
)
def test_a_pythons_files_tell_its_patch_release(base, probe, file, content):
    assert probe(as_docker(base, {file: content})).python.version == "3.9.18"


def test_the_images_own_paths_choose_the_python_and_the_libraries(base, made, probe):
    upper = {
        "env/bin/python3": Link("python3.12"),
        "env/bin/python3.12": made["program"],
        "new/libstdc++.so.6": made["3.4.25"],
    }
    image = as_docker(base, upper, env=["PATH=/env/bin:/bin", "LD_LIBRARY_PATH=/new"])
    assert summary(probe(image)) == ("2.17", "3.12", "3.4.25")
    assert probe(image, python="/usr/bin/python3").python.version == "3.9"
    with pytest.raises(InputError, match=r"has no python3\.5"):
        probe(image, python="python3.5")


def test_the_libc_that_runs_the_programs_counts(base, made, probe):
    musl = {"lib/ld-musl-x86_64.so.1": Path("/lib/ld-musl-x86_64.so.1").read_bytes()}
    assert probe(base | musl).libc.kind == "glibc"
    libc = probe(base | musl | {"usr/bin/python3.9": made["for musl"]}).libc
    said = subprocess.run(["/lib/ld-musl-x86_64.so.1"], capture_output=True, text=True).stderr
    assert libc.kind == "musl"
    assert f"Version {libc.version}\n" in said


def test_another_processor(made, probe):
    files = dict.fromkeys(["lib/ld-linux-aarch64.so.1", "lib64/libc.so.6"], made["arm"])
    assert (probe(files).arch, probe(files).libc.version) == ("aarch64", "2.31")


def test_this_machines_root_agrees_with_the_probe_that_runs(cli):
    read, run = (tomllib.loads(cli("probe", *more).stdout) for more in (["--root", "/"], []))
    assert read["libc"] == {"kind": "glibc", "version": host_glibc()}
    assert read["runtime"]["gcc"] == run["runtime"]["gcc"]


def test_what_is_no_image_gets_the_cause(cli, base, tmp_path):
    whole = tar_of(as_oci(base, compress=gzip.compress))
    no_layer = {name: each for name, each in as_docker(base).items() if "layer" not in name}
    cases = {
        "is not a tar file": b"FROM debian",
        "damaged or cut short": whole[: len(whole) // 5],
        "lacks its layer": tar_of(no_layer),
        "manifest of": tar_of({"manifest.json": b"[{}]"}),
        "neither glibc nor musl": tar_of(as_docker({"app": b""})),
    }
    for words, content in cases.items():
        (tmp_path / "image.tar").write_bytes(content)
        with pytest.raises(InputError, match=words):
            probe_image(tmp_path / "image.tar")
    result = cli("probe", "--root", tmp_path / "image.tar")
    assert (result.returncode, "use --image" in result.stderr) == (2, True)


@pytest.mark.parametrize("loop", ["lib", "lib/x86_64-linux-gnu", "usr/lib"])
def test_a_link_to_itself_does_not_lead_to_this_machine(base, tmp_path, loop):
    root = lay_out(tmp_path, base | {loop: Link(f"/{loop}")})
    assert probe_root(root).runtime.libraries == ("libstdc++.so.6",)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "damage",
    [
        lambda layer: layer[:1100],
        lambda layer: layer[:1024],
        lambda layer: layer[:2000],
        lambda layer: layer[:1030] + b"?" + layer[1031:],
        lambda layer: layer[:1024] + bytes(512) + layer[1536:],
        lambda layer: bytes(512) + layer[512:],
        lambda layer: b"",
    ],
)
def test_a_damaged_layer_does_not_give_the_profile_below(base, made, probe, damage, compress):
    upper = tar_of({"etc/motd": bytes(512), f"{LIBDIR}/libc.so.6": made["2.28"]})
    assert probe(as_docker(base, compress(upper))).libc.version == "2.28"
    with pytest.raises(InputError, match=r"layer 1/layer\.tar of .* damaged"):
        probe(as_docker(base, compress(damage(upper))))


def test_a_layer_is_held_to_its_digest(base, probe):
    digest = f"sha256:{hashlib.sha256(tar_of(base)).hexdigest()}"
    config = {"config.json": json.dumps({"rootfs": {"diff_ids": [digest]}}).encode()}
    assert probe(as_docker(gzip.compress(tar_of(base))) | config).libc.version == "2.17"
    for image in (as_docker(base) | config, as_oci(base, compress=bytes)):
        assert probe(image).libc.version == "2.17"
        with pytest.raises(InputError, match="its digest differs"):
            probe(
                {name: it.replace(b"version 2.17", b"version 2.37") for name, it in image.items()}
            )


def test_a_layer_with_the_right_digest_may_lack_the_zeros_at_its_end(base, probe):
    image = as_oci(base | {"last": b"x" * 512}, compress=lambda layer: layer.rstrip(b"\0"))
    assert probe(image).libc.version == "2.17"


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
@pytest.mark.parametrize("outer", [False, True])
def test_what_is_compressed_is_unpacked_once(base, probe, tmp_path, compress, outer):
    probe(base)  # so that no import counts
    layer = tar_of({"model": random.randbytes(1 << 20)} | base)
    saved = compress(tar_of(as_docker(layer))) if outer else tar_of(as_docker(compress(layer)))
    (image := tmp_path / "packed").write_bytes(saved)
    before = bytes_read()
    assert summary(probe_image(image)) == ("2.17", "3.9", "3.4.19")
    assert bytes_read() - before < 2.5 * len(saved)
    image.write_bytes(saved[:-3] if outer else tar_of(as_docker(compress(layer)[:-3])))
    with pytest.raises(InputError, match="damaged"):
        probe_image(image)


@pytest.mark.parametrize(
    "config",
    [
        b'{"config": {"Env": [null]}}',
        b'{"config": {"Env": "PATH=/bin"}}',
        b'{"config": [1]}',
        b'{"architecture": 7}',
        pytest.param(b"[" * 100_000, id="nested"),
    ],
)
def test_a_malformed_config_is_refused(base, probe, config):
    with pytest.raises(InputError, match=r"manifest of .* is damaged|levels of nesting"):
        probe(as_docker(base) | {"config.json": config})


@pytest.mark.parametrize(
    ("huge", "image", "words"),
    [
        ("image.tar", "image.tar", "zeros in place of a header"),
        ("0/layer.tar", ".", "zeros in place of a header"),
        ("manifest.json", ".", "limit of 16 MB"),
    ],
)
def test_gigabytes_of_zeros_are_refused_unread(base, tmp_path, huge, image, words):
    with (lay_out(tmp_path, as_docker(base)) / huge).open("wb") as file:
        file.truncate(3 << 30)
    before = bytes_read()
    with pytest.raises(InputError, match=words):
        probe_image(tmp_path / image)
    assert bytes_read() - before < 50 << 20
