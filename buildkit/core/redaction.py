"""Keeping the credentials in an address out of everything that is shown or stored."""

import re

_USER_AND_PASSWORD = re.compile(r"""(?<=://)[^/\s"]+@""")
_QUERY = re.compile(r"""((?:://|url: /)[^\s"'?]*\?)[^\s"'\\]+""")
_CONDA_TOKEN = re.compile(r"""((?:://[^/\s"']+|url: )/t/)[^/\s"']+""")


def redact(text: str) -> str:
    text = _CONDA_TOKEN.sub(r"\1****", _USER_AND_PASSWORD.sub("****@", text))
    return _QUERY.sub(r"\1****", text)
