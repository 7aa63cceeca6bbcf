"""The `towline` command."""

import signal
import sys

from . import _native


def main() -> None:
    # With -P, the second process of a benchmark imports nothing from the working directory.
    program = [sys.executable, "-P", "-m", "towline"]
    # The command deals with Ctrl-C, so Python must not raise it afterwards.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command_line(program, sys.argv[1:]))


if __name__ == "__main__":
    main()
