"""Real packages for Alpine: those that need a system library, and those for aarch64."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import trustme

from buildkit import Context, bundle_wheels
from buildkit.binary.read import wheel_binaries
from buildkit.toolchain import musl
from tests.support.builds import build, evaluate
from tests.support.projects import C_PROJECT, write_cxx_project, write_tree

pytestmark = pytest.mark.upstream

X86, ARM = "musllinux_1_2", "musllinux_1_2-aarch64"
QUERY = """
import psycopg2, sys
with psycopg2.connect(sys.argv[1]) as connection, connection.cursor() as cursor:
    cursor.execute("select ssl, %s + 1 from pg_stat_ssl where pid = pg_backend_pid()", [41])
    print(cursor.fetchone())
"""
LXML = """
from lxml import etree
sheet = etree.XML('''<stylesheet xmlns="http://www.w3.org/1999/XSL/Transform" version="1.0"
    xmlns:math="http://exslt.org/math"><output method="text"/>
    <template match="/"><value-of select="math:max(//b)"/></template></stylesheet>''')
text = '<?xml version="1.0" encoding="koi8-r"?><a>я<b>3</b><b>7</b></a>'.encode("koi8-r")
assert etree.XML(text).text == "я" and str(etree.XSLT(sheet)(etree.XML(text))) == "7"
"""
PILLOW = """
import io
from PIL import Image
Image.new("L", (16, 16), 200).save(file := io.BytesIO(), "JPEG")
assert Image.open(file).getpixel((8, 8)) == 200
"""
CFFI = """
import cffi
assert cffi.FFI().callback("int(int)", lambda number: number + 1)(41) == 42
"""


def target(profile):
    return ("--profile", profile, "--python", "3.11")


def bundled(wheel):
    names = (Path(each) for each in wheel_binaries(Path(wheel["path"])))
    return {each.name.partition("-")[0] for each in names if each.parent.suffix == ".libs"}


@pytest.fixture(scope="module")
def postgres():
    """A server on loopback that insists on TLS, as a connection string that verifies it."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory(dir="/tmp") as name, socket.socket() as free:
        folder, authority = Path(name), trustme.CA()
        authority.cert_pem.write_to_path(folder / "authority.pem")
        identity = folder / "identity.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(identity)
        identity.chmod(0o600)
        for path in (folder, identity) if user else ():
            shutil.chown(path, user)
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()

        def run(program, *arguments):
            command = [programs / program, "-D", folder / "data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        run("initdb", "--no-sync", "--username=test")
        (folder / "data/pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 trust\n")
        tls = f"--ssl=on --ssl_cert_file={identity} --ssl_key_file={identity}"
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} {tls}")
        yield (
            f"host=127.0.0.1 port={port} user=test dbname=postgres "
            f"sslmode=verify-full sslrootcert={folder}/authority.pem"
        )
        run("pg_ctl", "stop", "--mode=immediate")


def test_psycopg2_queries_a_server_over_tls(cli, tmp_path, postgres):
    wheel = build(cli, "psycopg2", *target(X86), "--native-library=libpq", "-o", tmp_path)
    assert bundled(wheel) == {"libpq", "libssl", "libcrypto"}
    assert "depends on BUILDKIT_HOME" not in wheel["stderr"]
    # The sandbox has no network, so a bundle's Python runs here, on the musl that it was tested on.
    write_tree(tmp_path, {"query.py": QUERY, "idle.py": ""})
    bundle_wheels([wheel["path"]], X86, python="3.11", script=tmp_path / "idle.py", output=tmp_path)
    loader = musl.get(Context(), musl.from_source()).root / "lib" / musl.loader_name("x86_64")
    python = tmp_path / "bundle/root/python/bin/python3.11"
    printed = subprocess.check_output([loader, python, tmp_path / "query.py", postgres], text=True)
    assert printed == "(True, 42)\n"


@pytest.mark.parametrize(
    ("package", "library", "check", "expected"),
    [
        ("cffi", "libffi", CFFI, {"libffi"}),
        ("lxml", "libxslt", LXML, {"libxml2", "libxslt", "libexslt"}),
        ("pillow", "libjpeg", PILLOW, {"libjpeg"}),
    ],
    ids=["cffi", "lxml", "pillow"],
)
@pytest.mark.parametrize("profile", [X86, ARM])
def test_a_package_uses_its_library(cli, tmp_path, profile, package, library, check, expected):
    # lxml's settings for cibuildwheel would download its own copies, and optimise for minutes.
    options = ("--env=STATIC_DEPS=false", "--env=CFLAGS=-O0", "--native-library", library)
    wheel = build(cli, package, *target(profile), *options, "-o", tmp_path)
    assert expected <= bundled(wheel)
    assert "depends on BUILDKIT_HOME" not in wheel["stderr"]
    result = cli("run", *target(profile), "--with", wheel["path"], "--", "python", "-c", check)
    assert result.returncode == 0, result.stderr


def test_a_projects_static_openssl_is_the_one_that_python_has(cli, tmp_path):
    linked = "find_package(OpenSSL REQUIRED)\ntarget_link_libraries(tiny openssl::openssl)\n"
    # Only the build that Python shares lacks compression, as Alpine's does.
    source = """
        #include <openssl/ssl.h>
        #ifndef OPENSSL_NO_COMP
        #error OpenSSL was built again
        #endif
        int answer(void) { return SSL_CTX_new(TLS_method()) ? ANSWER : 0; }
    """
    files = {"CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + linked, "tiny.c": source}
    files["conanfile.txt"] = "[requires]\nopenssl/3.0.20@buildkit"
    project = write_tree(tmp_path / "project", C_PROJECT | files)
    wheel = build(cli, project, *target(X86), "-o", tmp_path)
    assert (bundled(wheel), evaluate(cli, wheel, "tiny.answer()", *target(X86))) == (set(), "42")


def test_arm_has_exceptions_threads_openmp_and_conan(cli, tmp_path):
    wheel = build(cli, write_cxx_project(tmp_path / "project"), *target(ARM), "-o", tmp_path)
    assert evaluate(cli, wheel, "tiny.report()", *target(ARM)) == "('thrown', 3, 0)"


def test_ujson_runs_in_a_bundle_on_arm(cli, tmp_path):
    wheel = build(cli, "ujson", *target("alpine3.20-aarch64"), "-o", tmp_path)
    assert wheel["path"].endswith("_aarch64.whl") and "musllinux" in wheel["path"]
    script = """if True:
        import bz2, hashlib, lzma, platform, sqlite3, ssl, ujson
        assert ssl.create_default_context().get_ca_certs()
        (total,) = sqlite3.connect(":memory:").execute("select 1.5 + 1").fetchone()
        print(ujson.dumps([platform.machine(), total, hashlib.new("sha512_256").hexdigest()[:8]]))
    """
    write_tree(tmp_path, {"app.py": script})
    options = (*target(ARM), "--script", "app.py", "--format", "json")
    result = cli("bundle", wheel["path"], *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert '["aarch64",2.5,"c672b8d1"]' in json.loads(result.stdout)["test"]["output"]


def test_psycopg2_builds_for_arm(cli, tmp_path):
    wheel = build(cli, "psycopg2", *target(ARM), "-o", tmp_path)
    assert bundled(wheel) == {"libpq", "libssl", "libcrypto"}


def test_lightgbm_trains_on_arm(cli, tmp_path):
    wheel = build(cli, "lightgbm==4.7.0", *target(ARM), "-o", tmp_path, timeout=None)
    assert "OpenMP: several threads ran" in wheel["test"]["output"]
    assert {each.machine for each in wheel_binaries(Path(wheel["path"])).values()} == {"aarch64"}
