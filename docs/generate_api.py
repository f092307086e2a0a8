"""Produce the tables of reference/python.md and reference/formats.md from the public API."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import buildkit
from buildkit.builder.settings import Settings
from buildkit.records.formats import json_fields

REFERENCE = Path(__file__).parent / "reference"
BUILD_SETTINGS = {each.name for each in fields(Settings)} - {"source", "profile"}
UNLISTED = {"context", "beside"}  # the first has a section of its own, and the second is not public

# The public attributes of the classes that also have others, or that have properties. Every field
# of any other dataclass is public.
ATTRIBUTES = {
    "BuiltJar": "path audit test install_command maven_dependencies gradle_dependencies",
    "BuiltLibrary": "path files build next_command products jar",
    "BuiltWheel": "path sha256 plan inputs audit test accepted reused timing report log",
    "Bundle": "folder name command peak resources cautions audit",
    "Context": "home listener offline require_sandbox verbose recipes",
    "Examination": "ok findings environments",
    "Finding": "rule severity file message fix",
    "Plan": "recipe profile python compiler cuda features defines jobs",
    "Repaired": "wheel report changes details runtime",
    "RepairedJar": "jar report changes details library_path",
    "Report": "ok artifacts to_json",
    "Wheelhouse": "folder wheels packages findings test changes why",
    "Wheelhouses": "targets differences failures",
}
JSON_OBJECTS = {
    "A wheel": buildkit.BuiltWheel,
    "A wheelhouse": buildkit.Wheelhouse,
    "A package": buildkit.Package,
    "A bundle": buildkit.Bundle,
    "A test": buildkit.SmokeResult,
    "An input": buildkit.Input,
    "An examination": buildkit.Examination,
    "A cache entry": buildkit.CacheEntry,
    "A worker": buildkit.WorkerSetup,
}


def pages():
    """Return the text of both pages, with their tables filled in."""
    public = {name: getattr(buildkit, name) for name in buildkit.__all__}
    functions = [function_row(*each) for each in public.items() if not inspect.isclass(each[1])]
    classes = [class_row(*each) for each in public.items() if inspect.isclass(each[1])]
    objects = [[name, quoted(json_fields(model))] for name, model in JSON_OBJECTS.items()]
    python, formats = REFERENCE / "python.md", REFERENCE / "formats.md"
    return {
        python: with_rows(python, {"Function": functions, "Class": classes}),
        formats: with_rows(formats, {"Object": objects}),
    }


def with_rows(page, tables):
    """Return the page with new rows in each table whose first column has one of these headings."""
    text = page.read_text("utf-8")
    for heading, rows in tables.items():
        old = re.search(rf"^\| {heading} \|.*\n\|---.*\n((?:\|.*\n)*)", text, re.MULTILINE)
        new = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        text = text[: old.start(1)] + new + text[old.end(1) :]
    return text


def function_row(name, function):
    signature = inspect.signature(function)
    shown = {key: each for key, each in signature.parameters.items() if key not in UNLISTED}
    takes_settings = shown.keys() >= BUILD_SETTINGS
    arguments = [
        each.name + ("=" if each.kind is each.KEYWORD_ONLY else "")
        for each in shown.values()
        if not (takes_settings and each.name in BUILD_SETTINGS)
    ]
    arguments += ["**settings"] if takes_settings else []
    returned = re.sub(r"(\w+\.)+", "", inspect.formatannotation(signature.return_annotation))
    returned = returned.replace("|", r"\|")
    return [f"`{name}({', '.join(arguments)})`", summary(function), f"`{returned}`"]


def class_row(name, model):
    known = [each.name for each in fields(model)] if is_dataclass(model) else []
    attributes = ATTRIBUTES[name].split() if name in ATTRIBUTES else known
    if unknown := [each for each in attributes if each not in known and not hasattr(model, each)]:
        raise SystemExit(f"{name} has no {', '.join(unknown)}. Correct ATTRIBUTES in {__file__}.")
    return [f"`{name}`", summary(model), quoted(attributes)]


def summary(thing):
    """Return the first line of a docstring."""
    return inspect.getdoc(thing).partition("\n")[0]


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)
