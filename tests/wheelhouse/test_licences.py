"""A set's SBOM and its table of licences, for what published wheels bundle."""

import json
import zipfile

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from tests.support import wheels
from tests.support.elf import module
from tests.support.indexes import wheel

OWN_SBOM = {
    "components": [
        {"name": "p", "purl": "pkg:pypi/p@1.0?file_name=p.whl"},
        {"name": "Shape / shape-ng", "version": "3", "licenses": [{"license": {"id": "Zlib"}}]},
        {"name": "a|b", "scope": "optional", "licenses": [{"expression": "GPL-3.0-or-later"}]},
        {"name": "build-tool", "scope": "excluded"},
    ]
}
LIBRARIES = [
    "p.libs/libgfortran-040039e1-0352e75f.so.5.0.0",
    "p.libs/libshape-0123abcd.so.1",
    "p/lib/libinner.so",
]


def test_every_bundled_library_is_listed_with_what_is_known_of_its_licence(make, index, tree):
    for name in LIBRARIES:
        tree.library(name, "int f(void) { return 1; }", "-nostdlib")
    tree.library("p/libext.abi3.so", module("libext"), "-nostdlib")
    tree.write("p-1.0.dist-info/sboms/own.cdx.json", json.dumps(OWN_SBOM))
    built = wheels.wheel(tree, "manylinux_2_17_x86_64", abi="cp39-abi3")
    (index.folder / "p").mkdir()
    built.rename(index.folder / "p" / built.name)
    folder = make("p").folder

    text = (folder / "sbom.cdx.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    (component,) = json.loads(text)["components"]
    files = [each.rpartition("/")[2] for each in LIBRARIES]
    assert [each["name"] for each in component["components"]] == [*files, "a|b"]
    assert (folder / "licenses.md").read_text().splitlines()[-4:] == [
        f"| p | {files[0]} |  | GPL-3.0-or-later WITH GCC-exception-3.1 (usually) |",
        f"| p | {files[1]} | 3 | Zlib |",
        "| p | libinner.so |  | not stated |",
        r"| p | a\|b (optional) |  | GPL-3.0-or-later |",
    ]


LONG = "Apache-2.0 AND Apache-2.0 WITH LLVM-exception AND BSD-2-Clause AND BSD-3-Clause AND MIT"
CLASSIFIER = "Classifier: License :: OSI Approved :: BSD License"


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (f"License: Copyright 2020\n  All of a long text\n{CLASSIFIER}", "BSD License"),
        (f"License: UNKNOWN\nClassifier: License :: OSI Approved\n{CLASSIFIER}", "BSD License"),
        (f"License-Expression: {LONG}", LONG),
        ("License: see the file\nLicense-Expression: MIT", "MIT"),
        ("\nLicense: of the data in this README", "not stated"),
    ],
)
def test_the_licence_is_read_from_the_best_field(make, index, stated, expected):
    path = wheel(index.folder, "a", "1")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    metadata, record = "a-1.dist-info/METADATA", "a-1.dist-info/RECORD"
    before = wheels.record_row(metadata, members[metadata])
    members[metadata] += f"\n{stated}\n".encode()
    after = wheels.record_row(metadata, members[metadata])
    members[record] = members[record].replace(before.encode(), after.encode())
    wheels.write_zip(path, members)
    assert f"| a |  | 1 | {expected} |" in (make("a").folder / "licenses.md").read_text()
