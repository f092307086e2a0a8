"""Undoing what terminals, JSON and web pages do to a program's words."""

import html
import re

# The escape character itself, or as `cat -v` and shell scripts spell it.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SPELLED_COLOUR = re.compile(r"(?:\\033|\^\[)\[[0-9;]*[mK]")
_BACKSLASHES = re.compile(r"\\\\+")
_CHARACTER_CODE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x(1[bB]|a0))")
_ESCAPES = {r"\n": "\n", r"\r": "\n", r"\t": " ", **{f"\\{each}": each for each in "\"'`/"}}
_ENTITY = re.compile(r"&#?\w{2,8};")
_TYPOGRAPHY = {
    "\u200b\u200c\u200d\u2060\ufeff\xad": "",
    "\xa0\u2002\u2003\u2007\u2009\u202f\u3000": " ",
    "\u2018\u2019\u201c\u201d": "'",
    "\u2010\u2011\u2212": "-",
    "\x85\u2028\u2029": "\n",
}
_PLAIN = {"\r\n": "\n", "\r": "\n", "<br>": "\n", "\t": " ", "`": "'", '"': "'", "**": ""}
_REPLY_MARKS = re.compile(r"\n(?:> ?)+")


def cleaned(text: str) -> str:
    """Without colours, escapes or markup. Every kind of quote becomes `'`."""
    if "\\" in text:
        text = _CHARACTER_CODE.sub(_character, _BACKSLASHES.sub(r"\\", text))
        text = _replaced(text, _ESCAPES)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\\" in text or "^" in text:
        text = _SPELLED_COLOUR.sub("", text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if not text.isascii():
        for characters, plain in _TYPOGRAPHY.items():
            text = _replaced(text, dict.fromkeys(characters, plain))
    text = _replaced(text, _PLAIN)
    return _REPLY_MARKS.sub("\n", f"\n{text}")[1:] if ">" in text else text


def single_spaced(text: str) -> str:
    """Each run of white space becomes one line break if it holds any, and else one space."""
    for run, single in (("  ", " "), (" \n", "\n"), ("\n ", "\n"), ("\n\n", "\n")):
        while run in text:
            text = text.replace(run, single)
    return text


def _character(code: re.Match[str]) -> str:
    return chr(int(code[1] or code[2], 16)).encode(errors="replace").decode()


def _replaced(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        if old[0] in text:  # one character is found many times quicker than two
            text = text.replace(old, new)
    return text
