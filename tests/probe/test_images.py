"""Root file systems and saved images. Their binaries are real, and none of them could run."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest

from buildkit import InputError, probe_image, probe_root
from buildkit.images.roots import zstd
from buildkit.targets.host import host_glibc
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
    files = {f"{n}/layer.tar": tar_of(each) for n, each in enumerate(layers)}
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
    index = {"manifests": [blob({"manifests": [left_out, image, attestation]})]}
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
