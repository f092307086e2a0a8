"""The last release's stored files, and a later buildkit whose built-in files can be edited."""

import json
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/release/stored"


def stored_json(name):
    return json.loads((STORED / name).read_bytes())


def copy_buildkit(folder):
    """Returns the environment in which the `cli` fixture runs the copy."""
    for name in ("buildkit", "profiles", "recipes", "toolchains"):
        shutil.copytree(ROOT / name, folder / name)
    return {"PYTHONPATH": folder}


def missing_fields(old, new, path=""):
    """The keys of a JSON document that another lacks, at any depth."""
    if isinstance(old, list) and old and new:
        return missing_fields(old[0], new[0], path)
    if not isinstance(old, dict):
        return []
    return [
        missing
        for key, value in old.items()
        for missing in (
            missing_fields(value, new[key], f"{path}{key}.") if key in new else [path + key]
        )
    ]
