"""Write the files that lie beside a set's wheels: the lists for pip and uv, and the SBOM."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import tomli_w

from buildkit.binary.zips import open_zip
from buildkit.core.versions import python_number
from buildkit.records import sbom
from buildkit.wheelhouse.record import Package, Wheelhouse

HEADER = "# Written by 'buildkit wheelhouse'"
REQUIREMENTS_FILE, PYLOCK_FILE, SBOM_FILE = "requirements.txt", "pylock.toml", "sbom.cdx.json"
LICENCES_FILE = "licenses.md"
EXPORTS = (LICENCES_FILE, SBOM_FILE, PYLOCK_FILE, REQUIREMENTS_FILE)


def pip_arguments(folder: Path) -> list[str]:
    """Return the arguments with which pip installs the set in `folder`, with no network.

    The list is complete, so pip need not follow the wheels' own requirements. If it did, it would
    fetch each one that is given by its address, in spite of --no-index.
    """
    options = ["--no-index", "--no-deps", "--find-links", str(folder), "--require-hashes"]
    return ["install", *options, "-r", str(folder / REQUIREMENTS_FILE)]


def pinned_requirements(packages: Iterable[Package]) -> str:
    """Return the lines of requirements.txt: each package's version, and the hash of its wheel."""
    text = ""
    for each in packages:
        text += f"{each.name}=={each.version} \\\n    --hash=sha256:{each.sha256}\n"
        text += f"    # via {', '.join(each.required_by)}\n" if each.required_by else ""
    return text


def exports(house: Wheelhouse, wheels: Mapping[str, Path]) -> dict[str, str]:
    """Return the text of each of the `EXPORTS`. `wheels` has each package's wheel."""
    heading = f"{HEADER} for {house.profile} and Python {house.python}.\n"
    usage = f"# In this folder: pip {' '.join(pip_arguments(Path()))}\n"
    components = [_component(each, wheels[each.name]) for each in house.packages]
    return {
        LICENCES_FILE: sbom.licence_table(components),
        SBOM_FILE: _sbom(house, components),
        PYLOCK_FILE: heading + _pylock(house),
        REQUIREMENTS_FILE: heading + usage + pinned_requirements(house.packages),
    }


def _pylock(house: Wheelhouse) -> str:
    packages = [
        {
            "name": each.name,
            "version": each.version,
            "wheels": [{"name": each.wheel, "path": each.wheel, "hashes": {"sha256": each.sha256}}],
        }
        for each in house.packages
    ]
    lock = {
        "lock-version": "1.0",
        "created-by": "buildkit",
        "requires-python": f"=={python_number(house.python)}.*",
        "packages": packages,
    }
    return tomli_w.dumps(lock)


def _sbom(house: Wheelhouse, components: Sequence[sbom.Entry]) -> str:
    needs = {
        _purl(parent): [_purl(each) for each in house.packages if parent.name in each.required_by]
        for parent in house.packages
    }
    needs["wheelhouse"] = [_purl(each) for each in house.packages if not each.required_by]
    subject = {"type": "application", "name": "wheelhouse", "bom-ref": "wheelhouse"}
    subject["description"] = f"For {house.profile} and Python {house.python}"
    return sbom.sbom_text(subject, components, needs)


def _purl(package: Package) -> str:
    return sbom.pypi_purl(package.name, package.version)


def _component(package: Package, wheel: Path) -> sbom.Entry:
    """Describe a package, with its libraries, its origin and the files that were changed."""
    origin = package.origin
    ancestor = {"type": "file", "name": origin.file, "hashes": sbom.hashes(origin.sha256)}
    properties = [{"name": "buildkit:action", "value": package.action}]
    properties += ({"name": "buildkit:changed-file", "value": file} for file in package.changed)
    is_remade = package.action != "take" and origin.sha256
    with open_zip(wheel) as archive:
        return sbom.distribution(
            package.name,
            package.version,
            archive.members,
            archive.read,
            hashes=sbom.hashes(package.sha256),
            properties=properties,
            pedigree={"ancestors": [ancestor]} if is_remade else {},
        )


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, in the plural if need be."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
