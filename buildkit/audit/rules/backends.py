"""Will ND4J find its backend, and the classes that the backend's properties name?"""

import re
from collections.abc import Iterator

from buildkit.audit import nd4j
from buildkit.audit.catalog import Severity
from buildkit.audit.class_path import ClassPath, Resource
from buildkit.audit.report import Finding, finding, listing
from buildkit.binary.java import parse_properties, parse_providers

Located = tuple[Resource, Finding]

_MERGE = "add ServicesResourceTransformer to the <transformers> of maven-shade-plugin"
_KEEP_CLASSES = "turn <minimizeJar> off in maven-shade-plugin, and do not relocate org.nd4j"


def backend_files(jars: ClassPath) -> Iterator[Located]:
    yield from _service(jars)
    for backend in nd4j.BACKENDS:
        if main_class := jars.find_class(backend.main_class):
            yield from _properties(jars, backend, main_class)


def coordinates(jars: ClassPath, backend: nd4j.Backend) -> str:
    """The backend's name in Maven, as far as the jars tell it."""
    for name, version, _ in jars.versions("org.nd4j"):
        if re.fullmatch(rf"{backend.artifact}(-[\d.]+)?", name):
            return f"org.nd4j:{name}:{version}"
    return f"org.nd4j:{backend.artifact}{'-VERSION' if backend is nd4j.CUDA else ''}"


def _service(jars: ClassPath) -> Iterator[Located]:
    files = jars.texts(nd4j.SERVICE)
    listed = {name: file for file in files for name in parse_providers(file.text)}
    if absent := [name for name in listed if not jars.find_class(name)]:
        file = listed[absent[0]]
        message = f"names {listing(absent, 2)}, which is not on the class path"
        yield file, finding("backend-service", file.path, message, _KEEP_CLASSES)
    present = {
        b.main_class: found for b in nd4j.BACKENDS if (found := jars.find_class(b.main_class))
    }
    for name, main_class in present.items():
        if not files:
            message = "is missing, so ND4J throws NoAvailableBackendException"
            fix = f"{_MERGE}, and do not exclude META-INF/services in its <filters>"
            yield main_class, finding("backend-service", nd4j.SERVICE, message, fix)
        elif name not in listed:
            message = f"does not name {name}, so ND4J never uses that backend"
            yield files[0], finding("backend-service", files[0].path, message, _MERGE)
    if not present and not listed and (api := jars.find_class(nd4j.API_CLASS)):
        message = "the class path has no backend, so ND4J throws NoAvailableBackendException"
        fix = "depend on org.nd4j:nd4j-native-platform or org.nd4j:nd4j-cuda-VERSION-platform"
        yield api, finding("backend-service", nd4j.SERVICE, message, fix)


def _properties(jars: ClassPath, backend: nd4j.Backend, main_class: Resource) -> Iterator[Located]:
    artifact = coordinates(jars, backend)
    if not (copies := jars.texts(backend.properties)):
        message = "is not at the root of the class path, so the backend cannot start"
        fix = f"do not exclude *.properties of {artifact} in the <filters> of maven-shade-plugin"
        yield main_class, finding("backend-properties", backend.properties, message, fix)
    faults = [(copy, list(_faults(jars, artifact, copy))) for copy in copies]
    # Which copy wins depends on the order of the class path, which a folder does not give.
    has_good_copy = any(not found for _, found in faults)
    for copy, found in faults:
        for message, fix in found:
            if has_good_copy:
                message += "; ND4J fails if this copy comes before the good one"
                fix = f"declare {artifact} first in <dependencies>, or filter this copy out"
            severity: Severity | None = "warning" if has_good_copy else None
            yield copy, finding("backend-properties", copy.path, message, fix, severity)


def _faults(jars: ClassPath, artifact: str, copy: Resource) -> Iterator[tuple[str, str]]:
    values = parse_properties(copy.text)
    keep = f"keep only the copy of {artifact}, with the <filters> of maven-shade-plugin"
    if lacking := [key for key in nd4j.REQUIRED_KEYS if not values.get(key)]:
        yield f"does not set {listing(lacking)}, which is a NullPointerException at start-up", keep
    named = filter(None, map(values.get, nd4j.CLASS_KEYS))
    if absent := [name for name in named if not jars.find_class(name)]:
        message = f"names classes that are not on the class path: {listing(absent, 3)}"
        yield message, f"{_KEEP_CLASSES}; if another jar has this file too, {keep}"
