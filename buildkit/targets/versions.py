"""Dotted versions."""


def version_key(version: str) -> tuple[int, ...]:
    """Order dotted versions by number: 2.9 comes before 2.17."""
    return tuple(int(part) for part in version.split("."))
