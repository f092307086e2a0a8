"""Reading a tar file in one pass, whatever its compression, and noticing where it is damaged."""

import bz2
import gzip
import lzma
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, Any, Self

from buildkit.core.context import Context
from buildkit.core.errors import InputError

# podman and newer Dockers may compress layers with zstd.
if sys.version_info >= (3, 14):
    import tarfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile

__all__ = ["SAVE_AGAIN", "decompressor_for", "open_tar", "tarfile", "zstd"]

SAVE_AGAIN = "Save it again, as with 'docker save IMAGE -o FILE'."
MAX_FILES, MAX_UNPACKED_GB = 2_000_000, 500
_MAX_NAME_LENGTH, _MAX_HEADER_BYTES, _MAX_PADDING_BYTES = 4096, 1 << 20, 16 << 20
_CHUNK_BYTES = 1 << 20
_DECOMPRESSORS: Mapping[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"]\0\0\x80": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_DAMAGE = (
    *(tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(EOFError, OSError, RecursionError, ValueError),
)


class _StrictHeader(tarfile.TarInfo):
    """Raises for a damaged header, which tarfile would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads an extended header into memory whole."""
        if not self.isreg() and self.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is over 1 MB")
        return super()._proc_member(archive)  # type: ignore[misc]


def decompressor_for(file: IO[bytes]) -> Callable[..., Any] | None:
    """The function that opens `file`, if that is compressed. It rewinds the file."""
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return next((it for magic, it in _DECOMPRESSORS.items() if start.startswith(magic)), None)


@contextmanager
def open_tar(
    context: Context,
    file: IO[bytes],
    title: str,
    *,
    largest_needed: int = sys.maxsize,
    is_verified: bool = False,
) -> Iterator[tarfile.TarFile]:
    """Open a tar file for reading its members in any order. `title` names it in errors.

    A compressed stream can only be read forwards, so its members of up to `largest_needed` bytes
    are copied to a temporary file. Only a tar file whose digest `is_verified` may lack the zeros
    that mark its end, as those of some image builders do.
    """
    with ExitStack() as stack:
        copy = archive = None
        if decompress := decompressor_for(file):
            file = stack.enter_context(decompress(file))
            copy = stack.enter_context(tempfile.TemporaryFile(dir=context.folder("tmp")))
        try:
            archive = stack.enter_context(tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader))
            for count, header in enumerate(archive, 1):
                _check_limits(title, header, count)
                if copy and header.size <= largest_needed:
                    _copy_until(archive.offset, file, copy)
            _check_end(archive.offset, file, is_verified=is_verified)
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno:  # the disk, and not a decompressor
                raise
            reason = str(error).partition("\n")[0].rstrip(":.")
            fault = "is damaged or cut short" if archive else "is not a tar file, or is damaged"
            raise InputError(f"{title} {fault}: {reason}.", SAVE_AGAIN) from error
        archive.fileobj = copy or file
        yield archive


def _check_limits(title: str, header: tarfile.TarInfo, count: int) -> None:
    if count > MAX_FILES or header.offset_data + header.size > MAX_UNPACKED_GB << 30:
        raise InputError(
            f"{title} is over the limit of {MAX_FILES:,} files and {MAX_UNPACKED_GB} GB.",
            "Probe its base image, or name its unpacked root with --root.",
        )
    if max(len(header.name), len(header.linkname)) > _MAX_NAME_LENGTH:
        raise tarfile.ReadError(f"a path has over {_MAX_NAME_LENGTH} characters")


def _copy_until(end: int, stream: IO[bytes], copy: IO[bytes]) -> None:
    """Copy the stream up to the offset `end`, to the same offsets in `copy`."""
    copy.seek(stream.tell())
    while chunk := stream.read(max(0, min(end - stream.tell(), _CHUNK_BYTES))):
        copy.write(chunk)


def _check_end(end: int, stream: IO[bytes], *, is_verified: bool) -> None:
    """Fail unless zeros, and nothing else, follow the last member, which ends at `end`."""
    if stream.tell() == end and not is_verified:
        raise tarfile.ReadError("its end is missing")
    padding = stream.read(_MAX_PADDING_BYTES)
    if padding.strip(b"\0") or len(padding) == _MAX_PADDING_BYTES:
        raise tarfile.ReadError("it has zeros in place of a header")
