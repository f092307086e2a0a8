import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from buildkit import BuildFailedError, Context, InputError, UnavailableError
from buildkit.build import tree
from buildkit.build.copying import copy_source
from buildkit.build.download import fetch_sdist
from buildkit.build.patches import apply_patch
from buildkit.build.unpack import unpack
from tests.support.projects import write_tree
from tests.support.servers import unusable

CONTENT = b"an sdist" * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        is_page = self.path.endswith("/")
        body = b'<a href="tiny-1.0.tar.gz">tiny-1.0.tar.gz</a>' if is_page else CONTENT
        self.send_response(200 if is_page else self.server.status)
        self.send_header("Content-Type", "text/html" if is_page else "application/gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if is_page else body[: self.server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Index) as server:
        server.status, server.cut_at = 200, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{server.server_port}/")
        yield server
        server.shutdown()


@pytest.fixture
def private(tmp_path):
    return Context(home=tmp_path / "home")


def test_a_download_is_kept_and_a_damaged_copy_is_replaced(index, private):
    path = fetch_sdist(private, "tiny", "1.0", SHA256)
    assert fetch_sdist(Context(private.home, offline=True), "tiny", "1.0", SHA256) == path
    path.write_bytes(b"damaged")
    assert fetch_sdist(private, "tiny", "1.0", SHA256).read_bytes() == CONTENT


def test_one_unreachable_index_of_two(index, private, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", os.environ["PIP_INDEX_URL"])
    with unusable(listening=False) as dead:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{dead}/")
        assert fetch_sdist(private, "tiny", "1.0", SHA256).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("fault", "version", "sha256", "expected"),
    [
        ({}, "1.0", "0" * 64, f"Checksum mismatch.*{SHA256}"),
        ({"cut_at": 100}, "1.0", None, "Cannot download tiny 1.0"),
        ({"status": 503}, "1.0", None, "HTTP status 503"),
        ({}, "2.0", None, "no sdist of tiny 2.0"),
    ],
)
def test_a_bad_download_leaves_nothing(index, private, fault, version, sha256, expected):
    vars(index).update(fault)
    with pytest.raises(UnavailableError, match=expected) as raised:
        fetch_sdist(private, "tiny", version, sha256)
    assert "secret" not in str(raised.value)
    left = private.folder("downloads", "sdists").iterdir()
    assert [path.suffix for path in left] == [".in-use"]  # only its lock


def tar_with(path, name, link=None):
    member = tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    return path


@pytest.mark.parametrize(
    ("name", "link"), [("a/../../out", None), ("{}/out", None), ("a/b", "../../out"), ("a/b", "{}")]
)
def test_members_cannot_escape(tmp_path, name, link):
    archive = tar_with(tmp_path / "a.tar.gz", name.format(tmp_path), link and link.format(tmp_path))
    with pytest.raises(InputError, match="unsafe member"):
        unpack(archive, tmp_path / "in")
    assert not (tmp_path / "out").exists()


def test_zip_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("top/file", "text")
    assert (unpack(tmp_path / "a.zip", tmp_path / "in") / "file").read_text() == "text"
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("../out", "")
    with pytest.raises(InputError, match="unsafe member"):
        unpack(tmp_path / "a.zip", tmp_path / "again")


@pytest.mark.parametrize("kept", [0, 30])
def test_a_truncated_archive(cli, tmp_path, kept):
    archive = tar_with(tmp_path / "a.tar.gz", "a/b")
    archive.write_bytes(archive.read_bytes()[:kept])
    result = cli("wheel", archive, "--dry-run")
    assert result.returncode == 2
    assert "damaged" in result.stderr


def test_leftovers_and_stale_libraries_are_not_copied(context, tmp_path):
    names = ["a.c", "a.some", "lib/libold.so", "lib/libold.so.1", "vendor/libkept.so"]
    names += [".venv/pyvenv.cfg", "build/CMakeCache.txt", "build/a.o", "out/a.whl", "out/b.py"]
    names += ["src/CMakeCache.txt", "src/package/__init__.py"]
    source, copy = write_tree(tmp_path / "source", dict.fromkeys(names, "")), tmp_path / "copy"
    links = {
        "absolute.c": source / "a.c",
        "lib/near.c": "../lib/../a.c",
        "up": "..",
        "loop": "loop",
    }
    for name, text in links.items():
        (source / name).symlink_to(text)
    copy_source(context, source, copy, output=source / "out")
    assert tree.remove_prebuilt(copy, keep=["vendor/*"]) == ["lib/libold.so", "lib/libold.so.1"]
    files = {path.name for path in copy.rglob("*") if path.is_file()}
    assert files == {"a.c", "a.some", "absolute.c", "near.c", "libkept.so", "b.py", "__init__.py"}
    assert (copy / "absolute.c").resolve() == copy / "a.c"
    assert str((copy / "lib/near.c").readlink()) == links["lib/near.c"]


def test_synchronizing_touches_only_what_changed(tmp_path):
    old = write_tree(tmp_path / "old", {"same": "1", "edited": "1", "gone/a": "", "kind": ""})
    new = write_tree(tmp_path / "new", {"same": "1", "edited": "2", "kind/a": ""})
    for path in (old / "same", old / "edited", new / "edited"):
        os.utime(path, (1, 1))
    tree.synchronize(new, old)
    assert {str(path.relative_to(old)) for path in old.rglob("*")} == {
        *("same", "edited", "kind", "kind/a")
    }
    assert (old / "edited").read_text() == "2"
    assert (old / "same").stat().st_mtime == 1 < (old / "edited").stat().st_mtime


@pytest.mark.toolchain
@pytest.mark.parametrize("source_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("patch_ending", ["\n", "\r\n"])
def test_a_patch_applies_whatever_the_line_endings(context, tmp_path, source_ending, patch_ending):
    source, patch = tmp_path / "a.c", tmp_path / "fix.patch"
    source.write_text("one\ntwo\n", newline=source_ending)
    text = "--- a/a.c\n+++ b/a.c\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"
    patch.write_text(text, "utf-8-sig", newline=patch_ending)
    apply_patch(context, patch, tmp_path)
    assert source.read_bytes().decode() == f"one{source_ending}2{source_ending}"
    source.write_text("uno\ntwo\n")
    with pytest.raises(BuildFailedError, match=r"fix\.patch does not apply"):
        apply_patch(context, patch, tmp_path)
