"""The entry point. It sets up the process before the slow imports of the commands."""

import gc
import os
import signal
import sys
from pathlib import Path

_INTERRUPTED = 130


def main() -> None:
    """Run the command that `sys.argv` names."""
    # A CI runner's SIGTERM, or a closed terminal, must stop the children just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(100_000)  # the default spends much time on what imports leave behind
    try:
        _start_reading(sys.argv[1:])
        from buildkit.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        gc.freeze()  # so that the exit skips a last collection


def _start_reading(arguments: list[str]) -> None:
    """Start inflating the first wheel of an audit, which need not wait for the slow imports."""
    wheels = [each for each in arguments if each.endswith(".whl") and os.path.isfile(each)]  # noqa: PTH113
    if arguments[:1] == ["audit"] and wheels and not {"-h", "--help"} & {*arguments}:
        from buildkit.binary.read import read_ahead

        sys.setswitchinterval(0.0001)  # or that thread would wait 5 ms for each chunk meanwhile
        read_ahead(Path(wheels[0]))
