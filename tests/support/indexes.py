"""Small wheels and sdists, laid out as a package index."""

import io
import shutil
import tarfile

from tests.support.wheels import record_row, write_zip

# A backend that needs nothing, so that an sdist builds with no other index.
_BACKEND = """
import os, shutil
def build_wheel(folder, *more, **options):
    (name,) = [each for each in os.listdir() if each.endswith(".whl")]
    shutil.copy(name, folder)
    return name
"""


def wheel(
    folder, name, version="1.0", *requires, tag="py3-none-any", script=False, text="", files=()
):
    """In folder/NAME/. Its module has `text`, and `files` are the texts of further members."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    members = {
        f"{module}.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n{text}",
        f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {r}" for r in requires)]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **dict(files),
    }
    if script:
        members[f"{info}/entry_points.txt"] = f"[console_scripts]\n{name} = {module}:main\n"
    rows = (record_row(key, value.encode()) for key, value in members.items())
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"])
    (folder / name).mkdir(parents=True, exist_ok=True)
    path = folder / name / f"{module}-{version}-{tag}.whl"
    return write_zip(path, {key: value.encode() for key, value in members.items()})


def project_files(folder, name, version="1.0", build_requires=(), text=""):
    (folder / name).mkdir(parents=True, exist_ok=True)
    built = wheel(folder / ".unpublished", name, version, text=text)
    table = f'requires = {list(build_requires)}\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {
        built.name: built.read_bytes(),
        "pyproject.toml": f"[build-system]\n{table}".encode(),
        "backend.py": _BACKEND.encode(),
    }
    shutil.rmtree(folder / ".unpublished")
    return files


def sdist(folder, name, version="1.0", *, build_requires=(), note=b"", fails=False):
    files = project_files(folder, name, version, build_requires) | {"note": note}
    files |= {"backend.py": b"raise SystemExit('it does not build')"} if fails else {}
    with tarfile.open(path := folder / name / f"{name}-{version}.tar.gz", "w:gz") as archive:
        for file, content in files.items():
            member = tarfile.TarInfo(f"{name}-{version}/{file}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
