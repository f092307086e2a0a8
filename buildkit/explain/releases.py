"""Which release of GCC or of NVIDIA's driver supplies what a binary asks for."""

from buildkit.targets.versions import version_key

# Each symbol version, and the release that introduced it.
_FIRST_GCC = {
    "GLIBCXX": """
        3.4.9=4.2 3.4.10=4.3 3.4.11=4.4 3.4.12=4.4.1 3.4.13=4.4.2 3.4.14=4.5 3.4.15=4.6
        3.4.16=4.6.1 3.4.17=4.7 3.4.18=4.8 3.4.19=4.8.3 3.4.20=4.9 3.4.21=5.1 3.4.22=6.1
        3.4.23=7.1 3.4.24=7.2 3.4.25=8.1 3.4.26=9.1 3.4.27=9.2 3.4.28=9.3 3.4.29=11.1
        3.4.30=12.1 3.4.31=13.1 3.4.32=13.2 3.4.33=14.1 3.4.34=15.1
    """,
    "CXXABI": """
        1.3.2=4.3 1.3.3=4.4 1.3.4=4.5 1.3.5=4.6 1.3.6=4.7 1.3.7=4.8 1.3.8=4.9 1.3.9=5.1
        1.3.10=6.1 1.3.11=7.1 1.3.12=9.1 1.3.13=11.1 1.3.14=13.1 1.3.15=14.1
    """,
    "GOMP": "2.0=4.4 3.0=4.7 4.0=4.9 4.5=6.1 5.0=9.1",
}


def oldest_gcc(namespace: str, version: str) -> str | None:
    """The first GCC whose runtime libraries define a symbol version, such as GLIBCXX 3.4.20."""
    if namespace == "GCC":  # libgcc names its versions after the release
        major, *rest = version_key(version) or (0,)
        return str(major) if major > 4 else f"{major}.{rest[0]}" if rest else None
    pairs = (pair.split("=") for pair in _FIRST_GCC.get(namespace, "").split())
    return next((gcc for supplied, gcc in pairs if supplied == version), None)
