"""Switches every process of this Python environment from Mooncake to Towline, or back."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import _mooncake_import

_FOLDER = Path(sysconfig.get_path("purelib"))
_HOOK, _START = _FOLDER / "_towline_mooncake.py", _FOLDER / "towline_mooncake.pth"


def _enable() -> None:
    shutil.copyfile(_mooncake_import.__file__, _HOOK)
    _START.write_text(f"import {_HOOK.stem}; {_HOOK.stem}.take_over()\n")


def _disable() -> None:
    for path in _START, _HOOK:
        path.unlink(missing_ok=True)


def _is_enabled() -> bool:
    """Asks a new process, since that is what a server will be."""
    program = "import mooncake.engine as found; assert found.__name__ == 'towline.mooncake'"
    return subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m towline.mooncake", description=__doc__)
    parser.add_argument("action", type=str.lower, choices=["enable", "disable", "status"])
    action = parser.parse_args().action
    try:
        if action != "status":
            (_enable if action == "enable" else _disable)()
    except OSError as error:
        sys.exit(f"towline.mooncake: cannot {action} it: {error}")
    is_enabled = _is_enabled()
    print(f"In {sys.prefix}, mooncake.engine is{'' if is_enabled else ' not'} Towline's.")
    sys.exit(is_enabled == (action == "disable"))
