"""Section headers, for what only their names tell. A file works without them."""

from buildkit.binary.image import DamagedElfError, Image

_NOBITS = 8
_MAX_NAMES_BYTES = 16 << 20


def section_ranges(image: Image, *names: str) -> dict[str, range]:
    """Where these sections lie in the file. Missing or damaged headers give none."""
    offset, count, names_index = image.section_table
    row = image.layout(f"II4{image.word}8x2{image.word}")
    if names_index >= count:
        return {}
    try:
        rows = list(row.iter_unpack(image.read(offset, count * row.size, "the section headers")))
        start, size = rows[names_index][4:6]
        text = image.read(start, min(size, _MAX_NAMES_BYTES), "the section names")
    except DamagedElfError:
        return {}
    return {
        name: range(start, start + size)
        for name in names
        for at, kind, _, _, start, size, *_ in rows
        if kind != _NOBITS and text.startswith(f"{name}\0".encode(), at)
    }
