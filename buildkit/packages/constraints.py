"""The constraints that the user has given pip."""

import re
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement

from buildkit.core.download import Downloader
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, read_text
from buildkit.packages.indexes import as_url

_INCLUDE = re.compile(r"(?:-[cr]|--constraint|--requirement)[\s=]*(\S+)")


def read_constraints(downloader: Downloader) -> list[Requirement]:
    """Options in those files are passed over, so that uv asks no index but ours."""
    found, places = [], [as_url(each) for each in downloader.settings.pip_list("constraint")]
    for place in places:
        for line in _lines(downloader, place):
            if included := _INCLUDE.match(line):
                places += {urljoin(place, included[1])}.difference(places)
            elif line and not line.startswith("-"):
                try:
                    found.append(Requirement(line.partition(" --")[0]))
                except InvalidRequirement as error:
                    raise InputError(
                        f"'{line}' in pip's constraints, {place}, is not a requirement.",
                        "Write it like 'numpy<2'.",
                    ) from error
    return found


def _lines(downloader: Downloader, url: str) -> list[str]:
    if url.startswith("file:"):
        text = read_text(Path(url2pathname(urlsplit(url).path)))
    else:
        text = decode_text(downloader.read("pip's constraints", url)[1])
    return [each.strip() for each in re.sub(r"(?m)(^|\s)#.*|\\\n", " ", text).splitlines()]
