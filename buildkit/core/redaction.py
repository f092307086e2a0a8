"""Keeping the credentials in an address out of everything that is shown or stored."""

import re

_CREDENTIALS = re.compile(r"""(?<=://)[^/\s"]+@""")


def redact(text: str) -> str:
    return _CREDENTIALS.sub("****@", text)
