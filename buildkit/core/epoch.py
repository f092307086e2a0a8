"""The one moment that a build may record."""

import os

from buildkit.core.errors import InputError

DEFAULT_EPOCH = 315532800
"""1980-01-01, the first day that a zip file can hold."""
_LAST_EPOCH = 4354819199  # and the last, in 2107


def source_date_epoch() -> int:
    text = os.environ.get("SOURCE_DATE_EPOCH", "").strip() or str(DEFAULT_EPOCH)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= _LAST_EPOCH):
        raise InputError(
            f"SOURCE_DATE_EPOCH is '{text}', which is not a time that a wheel can hold.",
            "Give it in seconds since 1970, as 'git log -1 --format=%ct' does, or unset it.",
        )
    return int(text)
