"""The Dockerfile, built by buildah on a base made by mmdebstrap. It needs both, and root."""

import json
import ssl
import subprocess
from pathlib import Path

import pytest

from buildkit.network.settings import apt_mirrors

pytestmark = pytest.mark.upstream

ROOT = Path(__file__).parents[2]
PASSWORD = "s3cret-word"


def test_it_exports_a_real_wheel_and_an_image_and_the_runtime_stage_trains(tmp_path):
    def buildah(*arguments):
        storage = ["--storage-driver=vfs", f"--root={tmp_path}/images", f"--runroot={tmp_path}/run"]
        command = ["buildah", *storage, *map(str, arguments)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        assert PASSWORD not in result.stdout + result.stderr
        return result.stdout.strip()

    base = tmp_path / "base.tar"
    subprocess.run(["mmdebstrap", "--variant=apt", "bookworm", base, apt_mirrors()[0]], check=True)
    container = buildah("from", "scratch")
    buildah("add", container, base, "/")
    buildah("commit", "--rm", container, "localhost/base")
    # An index that needs a password, and refuses the connection.
    settings = f"[global]\nretries = 0\nextra-index-url = http://me:{PASSWORD}@127.0.0.1:1/\n"
    (tmp_path / "pip.conf").write_text(settings)
    build = (
        *("build", "--isolation=chroot", "--pull-never", "--layers"),
        *("--build-arg=BASE=localhost/base", "--build-arg=RECIPE=lightgbm==4.7.0"),
        f"--secret=id=ca,src={ssl.get_default_verify_paths().cafile}",
        f"--secret=id=pip,src={tmp_path / 'pip.conf'}",
    )

    buildah(*build, "--target=export", f"--output=type=local,dest={tmp_path / 'dist'}", ".")
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("dist/*.report.json"))
    print(report["sha256"], report["test"]["summary"])
    assert (tmp_path / "dist/lightgbm-4.7.0-py3-none-manylinux_2_17_x86_64.whl").is_file()
    assert report["test"]["passed"]

    assert "OpenMP" in buildah(*build, "--target=runtime", ".")
    (app := tmp_path / "app").mkdir()
    (app / "requirements.txt").write_text("markupsafe\n")
    (app / "main.py").write_text("import markupsafe._speedups\nprint(markupsafe.escape('<'))\n")
    output = f"--output=type=local,dest={tmp_path / 'image'}"
    buildah(*build, "--target=image", f"--build-context=app={app}", output, ".")
    container = buildah("from", f"oci-archive:{tmp_path / 'image/main.oci.tar'}")
    command = ["/python/bin/python", "/app/main.py"]
    assert buildah("run", "--isolation=chroot", container, *command) == "&lt;"

    search = ["grep", "-rlF", "-D", "skip", PASSWORD, tmp_path / "images", tmp_path / "dist"]
    assert subprocess.run(search, capture_output=True).stdout == b""
