"""Packing generated files as wheels and jars, and looking at their audit."""

import base64
import hashlib
import warnings
import zipfile

from buildkit.audit import audit_paths

MANYLINUX = "manylinux_2_36_x86_64"
MUSLLINUX = "musllinux_1_2_x86_64"
DIST_INFO = "p-1.0.dist-info"


def files_of(tree):
    paths = sorted(path for path in tree.root.rglob("*") if path.is_file())
    return {str(path.relative_to(tree.root)): path.read_bytes() for path in paths}


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED, elf_mode=0o755):
    """`members` is a mapping, or pairs if a name is to be repeated."""
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (elf_mode if content[:4] == b"\x7fELF" else 0o644) << 16
            archive.writestr(entry, content, compression)
    return path


def wheel(
    tree,
    platform=MANYLINUX,
    *,
    requires=(),
    project="p",
    version="1.0",
    edit=None,
    abi="py3-none",
    elf_mode=0o755,
):
    """A correct wheel of the tree, beside it. `edit` may spoil the members before packing."""
    info = f"{project}-{version}.dist-info"
    tags = "".join(f"Tag: {abi}-{tag}\n" for tag in platform.split("."))
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    metadata = f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\n{needs}"
    members = files_of(tree) | {
        f"{info}/METADATA": metadata.encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\n{tags}".encode(),
    }
    rows = [record_row(name, content) for name, content in members.items()]
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    if edit:
        edit(members)
    path = tree.root.parent / f"{project}-{version}-{abi}-{platform}.whl"
    return write_zip(path, members, elf_mode=elf_mode)


def record_row(name, content, algorithm="sha256"):
    digest = base64.urlsafe_b64encode(hashlib.new(algorithm, content).digest()).rstrip(b"=")
    return f'"{name}",{algorithm}={digest.decode()},{len(content)}\n'


def jar(tree, name="native.jar"):
    return write_zip(tree.root.parent / name, files_of(tree))


def write_profile(folder, text, extends="manylinux_2_28"):
    path = folder / "target.toml"
    path.write_text(f'extends = "{extends}"\n{text}')
    return path


def audit(path, **options):
    [artifact] = audit_paths([path], **options).artifacts
    return artifact


def verdict(path, **options):
    """The severity and rule of every finding."""
    return sorted({(each.severity, each.rule) for each in audit(path, **options).findings})


def only_finding(path, severity, rule, **options):
    """The finding of an artifact that must have just this one."""
    findings = audit(path, **options).findings
    assert [(each.severity, each.rule) for each in findings] == [(severity, rule)], findings
    return findings[0]
