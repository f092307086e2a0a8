"""Keeping the credentials in an address out of everything that is shown or stored."""

import re

_USER_AND_PASSWORD = re.compile(r"""(?<=://)[^/\s"]+@""")
_QUERY = re.compile(r"""(://[^\s"'?]*\?)[^\s"'\\]+""")


def redact(text: str) -> str:
    return _QUERY.sub(r"\1****", _USER_AND_PASSWORD.sub("****@", text))
