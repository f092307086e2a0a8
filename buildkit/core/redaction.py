"""Hide secrets from all that is shown or stored: logins in addresses, and values of settings."""

import json
import re
from collections.abc import Collection
from urllib.parse import unquote

HIDDEN = "****"
_HARMLESS_WORD = re.compile(
    r"(?i)on|off|true|false|yes|no|y|n|none|auto|release|debug|relwithdebinfo|minsizerel"
    r"|-?\d{1,4}(\.\d{1,3}){0,2}|-(O[0-3sgz]?|g[0-3]?|j\d{1,3})|"
)
_ASSIGNED_VALUE = re.compile(r"""=["']?([^\s"';]{8,})""")
_SHORT = 5  # a text of this length, such as "dev", is also a part of many other words

_USER_AND_PASSWORD = re.compile(r"""(?<=://)[^/\s"]+@""")
_QUERY = re.compile(r"""((?:://|url: /)[^\s"'?]*\?)[^\s"'\\]+""")
_CONDA_TOKEN = re.compile(r"""((?:://[^/\s"']+|url: )/t/)[^/\s"']+""")
# An address on the web, or its host or path as requests, git and ssh report them.
_ADDRESS = re.compile(
    r"""((?<!file)://|url: (?=/)|(?:host|hostname|resolve|[Cc]onnect(?:ion)? to)[ =:']+)"""
    r"""([^\s"\\]+)"""
)
# These say which release an address means, so they stay: a file's name, and a repository's ref.
RELEASE = re.compile(r"(?i)(/[^/]+\.(whl|zip|tgz|tar(\.\w+)?)|(?<=[^/])@[^/@]*)(?=$|[?#])")
_LIKE_A_TOKEN = re.compile(r"(?=.*[\dA-Z]).{12,}")
_hidden: dict[str, tuple[re.Pattern[str], str]] = {}


def conceal(value: str) -> str:
    """Return a value of --env, -D or -C as it may be shown or stored: itself, or `HIDDEN`.

    No name tells whether its value is a secret, so only switches, short numbers, build types and
    lists of those are shown.
    """
    return value if all(map(_HARMLESS_WORD.fullmatch, re.split(r"[\s,;]", value))) else HIDDEN


def may_be_secret(value: str) -> bool:
    """Return whether `conceal` hides this value of a setting."""
    return conceal(value) != value


def mask(text: str, secrets: Collection[str]) -> str:
    """Replace each secret in a program's output, also where it is quoted or split into lines.

    The VALUE of a KEY=VALUE inside a secret is replaced too.
    """
    parts = {part.strip() for each in secrets for part in (each, *each.splitlines())} - {""}
    parts |= {value for each in secrets for value in _ASSIGNED_VALUE.findall(each)}
    forms = {form for each in parts for form in (each, repr(each)[1:-1], json.dumps(each)[1:-1])}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) > _SHORT:
            text = text.replace(form, HIDDEN)
        elif form in text:
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", HIDDEN, text)
    return text


def redact(text: str) -> str:
    """Return the text without the logins, queries and hidden parts of its addresses."""
    text = _CONDA_TOKEN.sub(r"\1****", _USER_AND_PASSWORD.sub("****@", text))
    text = _QUERY.sub(r"\1****", text)
    return _ADDRESS.sub(_without_hidden, text) if _hidden else text


def hide(secret: str, placeholder: str = HIDDEN) -> None:
    """Have `redact` replace `secret` in every address, for as long as this process lives.

    Only whole parts of an address match, so a short value such as "1" spoils nothing else.
    """
    if secret := unquote(secret).strip("/"):
        quoted = ("".join(f"%{byte:02x}" for byte in it.encode(errors="replace")) for it in secret)
        signs = (f"(?:{re.escape(it)}|{code})" for it, code in zip(secret, quoted, strict=True))
        pattern = rf"(?<![\w.{{-]){''.join(signs)}(?![\w-]|\.\w)"
        if placeholder != HIDDEN or secret not in _hidden:
            _hidden[secret] = re.compile(pattern, re.IGNORECASE), placeholder


def hide_tokens(address: str) -> None:
    """Hide the parts of an address's path that may be tokens: long, with a digit or a capital."""
    if not address.startswith("file:"):
        path = re.split(r"[?#]", address.partition("://")[2])[0]
        for part in filter(_LIKE_A_TOKEN.fullmatch, RELEASE.sub("", path).split("/")[1:]):
            if "${" not in part:
                hide(part)


def _without_hidden(match: re.Match[str]) -> str:
    start, address = match.groups()
    release = RELEASE.search(address, max(address.find("/"), 0))
    kept = release[0] if release else ""
    before, _, after = address.rpartition(kept) if kept else (address, "", "")
    for secret in sorted(_hidden.copy(), key=len, reverse=True):
        pattern, placeholder = _hidden[secret]
        before, after = (pattern.sub(placeholder, each) for each in (before, after))
    return start + before + kept + after
