"""Put a seccomp filter on this process, and then exec a command. For the weaker check."""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _prctl(*arguments: int) -> None:
    padded = [*arguments, 0, 0, 0][:5]
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, padded)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _exec(argv: list[str], environment: dict[str, str], filter_fd: int | None) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if filter_fd is not None:
        with os.fdopen(filter_fd, "rb") as compiled:
            instructions = compiled.read()
        program = _Program(len(instructions) // _INSTRUCTION_BYTES, instructions)
        _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))
    os.execve(argv[0], argv, environment)


if __name__ == "__main__":
    try:
        _exec(**json.loads(sys.argv[1]))
    except OSError as error:
        sys.exit(f"Cannot start the command within the target's limits: {error.strerror}.")
