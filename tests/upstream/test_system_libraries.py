"""Real packages that need system libraries, with no hint of which."""

import json
import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from fnmatch import filter as matching
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from buildkit import Context
from buildkit.network import conda
from buildkit.recipe.libraries import known_libraries
from tests.support.builds import contents

pytestmark = pytest.mark.upstream

WORK = {
    "mysqlclient": """
import ctypes, MySQLdb._mysql as client
api = ctypes.CDLL(client.__file__)
api.mysql_init.restype = api.mysql_client_find_plugin.restype = ctypes.c_void_p
connection = ctypes.c_void_p(api.mysql_init(None))
assert api.mysql_client_find_plugin(connection, b"caching_sha2_password", 2)
""",
    "pygraphviz": """
import pygraphviz
assert b"<svg" in pygraphviz.AGraph("digraph { a -> b }").draw(format="svg", prog="dot")
""",
    "python-ldap": """
import ctypes, _ldap
sasl = ctypes.CDLL(_ldap.__file__)
sasl.sasl_client_init(None)
sasl.sasl_global_listmech.restype = ctypes.POINTER(ctypes.c_char_p)
assert b"GSSAPI" in iter(iter(sasl.sasl_global_listmech()).__next__, None)
""",
    "pyodbc": "import pyodbc; assert pyodbc.drivers() == []",
    "python-snappy==0.6.1": "import snappy; assert snappy.uncompress(snappy.compress(b'a' * 99))",
    "pyaudio": "import pyaudio; assert pyaudio.get_sample_size(pyaudio.paInt24) == 3",
    "plyvel": """
import plyvel, tempfile
database = plyvel.DB(tempfile.mkdtemp(), create_if_missing=True)
database.put(b"key", b"value")
assert list(database) == [(b"key", b"value")]
""",
    "pylibmc": "import pylibmc; assert pylibmc.support_compression",
    "pycups": "import cups; assert cups.modelSort('a2', 'a10') < 0",
    "dbus-python": """
import dbus.lowlevel, dbus.mainloop.glib
message = dbus.lowlevel.SignalMessage("/a", "a.b", "c")
message.append([1, 2], signature="ai")
assert message.get_args_list() == [[1, 2]]
""",
}
OWN_SUITES = {
    "pillow": """
import os, sys, pytest
from PIL import features
usual = "avif freetype2 jpg jpg_2000 libtiff littlecms2 raqm webp xcb zlib".split()
assert set(usual) <= set(features.get_supported())
os.chdir(sys.argv[1])
sys.exit(pytest.main(["-q", "Tests"]))
""",
    "lxml": """
import glob, os, sys, unittest, lxml.etree, lxml.html
assert {"iconv", "zlib", "html", "xpath", "xmlschema"} <= lxml.etree.LIBXML_FEATURES
os.chdir(sys.argv[1])
os.environ["LXML_TEST_EXTERNAL_DOCUMENT_SUBPROCESS"] = "1"  # or it would test the source folder
lxml.__path__.append(os.path.abspath("src/lxml"))
names = (each[:-3] for each in glob.glob("test_*.py", root_dir="src/lxml/tests"))
suites = (__import__("lxml.tests." + each, fromlist="_").test_suite() for each in sorted(names))
sys.exit(not unittest.TextTestRunner().run(unittest.TestSuite(suites)).wasSuccessful())
""",
}
QUERY = """
import psycopg2, sys
cursor = psycopg2.connect(sys.argv[1]).cursor()
cursor.execute("select ssl, %s * 7 from pg_stat_ssl where pid = pg_backend_pid()", [6])
print(cursor.fetchone())
"""


def wheelhouse(cli, folder, *arguments, profile="manylinux_2_28"):
    options = ("--profile", profile, "-o", folder / "house", "--format", "json")
    result = cli("wheelhouse", *arguments, *options, cwd=folder, timeout=None)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("requirement", WORK)
def test_a_package_gets_its_libraries_and_works(cli, tmp_path, requirement):
    (tmp_path / "work.py").write_text(WORK[requirement])
    from_source = ("--build", requirement.partition("==")[0]) * (requirement != "pygraphviz")
    wheelhouse(cli, tmp_path, requirement, *from_source, "--test-command", "python work.py")


@pytest.mark.parametrize("profile", ["manylinux_2_28-aarch64", "musllinux_1_2"])
def test_psycopg2_builds_for_other_targets(cli, tmp_path, profile):
    house = wheelhouse(cli, tmp_path, "psycopg2", profile=profile)
    assert "Computed and verified: psycopg2" in house["test"]


@pytest.mark.parametrize("name", OWN_SUITES)
def test_a_project_has_its_usual_features_and_passes_its_own_suite(cli, tmp_path, name):
    command = shlex.join(["python", "-c", OWN_SUITES[name], "{project}"])
    options = ("--profile", "manylinux_2_28", "--with", "pytest", "--test-command", command)
    result = cli("wheel", name, *options, "--env", "CFLAGS=-O1", "-o", tmp_path, timeout=None)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def postgresql():
    """The address of a server on loopback that has TLS, and the path of its certificate."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))  # Debian's package postgresql
    user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        if user:
            shutil.chown(folder, user)

        def run(program, arguments):
            subprocess.run([program, *arguments], cwd=folder, user=user, check=True)

        run(programs / "initdb", ["-D", "data", "-U", "tester", "-A", "trust", "--no-sync"])
        request = (
            "req -x509 -nodes -subj /CN=127.0.0.1 -keyout data/server.key -out data/server.crt"
        )
        run("openssl", request.split())
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c ssl=on"
        run(programs / "pg_ctl", ["-D", "data", "-l", "log", "-o", options, "start"])
        try:
            yield f"postgresql://tester@127.0.0.1:{port}/postgres", f"{folder}/data/server.crt"
        finally:
            run(programs / "pg_ctl", ["-D", "data", "stop"])


def test_psycopg2_queries_postgresql_over_tls(cli, tmp_path, postgresql):
    wheelhouse(cli, tmp_path, "psycopg2")
    shutil.unpack_archive(next(tmp_path.glob("house/*.whl")), tmp_path / "site", "zip")
    address, certificate = postgresql

    def query(root):
        command = [sys.executable, "-c", QUERY, f"{address}?sslmode=verify-full&sslrootcert={root}"]
        return subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True)

    assert query(certificate).stdout == "(True, 42)\n"
    assert "certificate verify failed" in query("system").stderr


@pytest.fixture
def https_server(tmp_path):
    """The address of a server on loopback, and the path of its certificate."""
    request = (
        "req -x509 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", tmp_path / "crt"
        server.shutdown()


def test_pycurl_trusts_the_certificates_of_each_distribution(cli, tmp_path, https_server):
    wheelhouse(cli, tmp_path, "pycurl", "--build", "pycurl")
    shutil.unpack_archive(next(tmp_path.glob("house/*.whl")), tmp_path / "site", "zip")
    address, certificate = https_server
    code = "import pycurl, sys; c = pycurl.Curl(); c.setopt(c.URL, sys.argv[1]); c.perform()"

    def fetch(place):
        view = ("--dev-bind", "/", "/", "--tmpfs", "/etc", "--ro-bind", certificate, place)
        bwrap = conda.program(Context(), "bwrap", "bubblewrap")
        command = [bwrap, *view, sys.executable, "-c", code, address]
        return subprocess.run(command, cwd=tmp_path / "site", env={}, capture_output=True).stderr

    for place in ("ssl/certs/ca-certificates.crt", "pki/tls/cert.pem", "ssl/ca-bundle.pem"):
        assert fetch(f"/etc/{place}") == b""
    assert b"pycurl.error: (77" in fetch("/etc/elsewhere.pem")


def test_uwsgi_holds_no_path_of_the_cache(cli, tmp_path):
    wheelhouse(cli, tmp_path, "uwsgi")
    files = contents(next(tmp_path.glob("house/*.whl")))
    assert [name for name, content in files.items() if bytes(Context().home) in content] == []


def test_the_table_agrees_with_each_of_its_packages_that_is_in_the_cache():
    prefixes = (each.parent for each in Context().folder("toolchains").glob("*/conda-meta"))
    checked, faults = set(), set()
    for packages in map(conda.packages_in, prefixes):
        files = [name for each in packages for name in each.files]
        for name, library in known_libraries().items():
            if {library.conda, *library.also} <= {each.name for each in packages}:
                checked.add(name)
                places = {
                    "include/*{}": library.headers,
                    "*/pkgconfig/{}.pc": library.pkg_config,
                    "bin/{}": library.programs,
                    "lib/*lib{}.so": library.links,
                }
                # Some names are those of a rival that it can replace, so one of each kind will do.
                for place, names in places.items():
                    if names and not any(matching(files, place.format(it)) for it in names):
                        faults.add((name, place.format(names[0])))
    print(f"Checked {len(checked)}:", *sorted(checked))
    assert checked
    assert not faults
