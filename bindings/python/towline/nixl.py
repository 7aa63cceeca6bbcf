"""Prints a folder of NIXL's plugins that has Towline's among them.

export NIXL_PLUGIN_DIR=$(python -m towline.nixl)
"""

import argparse
import contextlib
import hashlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

from . import _native
from ._errors import Error, InvalidInputError

__all__ = ["plugin_folder"]

_PLUGIN = Path(__file__).with_name("libplugin_TOWLINE.so")


def _nixl_libraries() -> Path:
    """The folder of `libnixl.so`. There is one for each installed build of NIXL."""
    found = {
        library.parent.name: library.parent.absolute()
        for entry in reversed(sys.path)
        for library in Path(entry).glob(".nixl*.mesonpy.libs/libnixl.so")
    }
    if not found:
        raise InvalidInputError("NIXL is not installed here; run `pip install nixl`")
    if len(found) == 1:
        return found.popitem()[1]
    # The package `nixl` picks the build that suits the installed CUDA.
    with contextlib.redirect_stdout(sys.stderr):
        build = importlib.import_module("nixl._bindings").__name__.partition(".")[0]
    return found[f".{build}.mesonpy.libs"]


def _links(libraries: Path, name: str) -> dict[Path, Path]:
    """NIXL's plugins look for libraries one and two folders up, so those are linked too."""
    inner, build = Path(libraries.name), libraries.name.split(".")[1]
    links = {Path(f"{build}.libs"): libraries.with_name(f"{build}.libs")}
    links |= {inner / path.name: path for path in libraries.iterdir() if path.is_file()}
    links |= {inner / "plugins" / path.name: path for path in (libraries / "plugins").iterdir()}
    return links | {
        inner / "plugins" / f"libplugin_{each}.so": _PLUGIN for each in ("TOWLINE", name)
    }


def plugin_folder(name: str = "TOWLINE", under: str | os.PathLike[str] | None = None) -> Path:
    """Makes the folder for `NIXL_PLUGIN_DIR`, in which Towline answers to the backend `name` too.

    It holds only links, and is made `under` a folder of your choice, or else in the user's cache.
    """
    name = name.strip().upper()
    libraries = _nixl_libraries()
    _native.check_nixl(libraries / "libnixl.so")
    # A mistyped name would leave the program on its old backend, unnoticed.
    plugins = (libraries / "plugins").glob("libplugin_*.so")
    known = sorted({"TOWLINE", *(path.stem.removeprefix("libplugin_") for path in plugins)})
    if name not in known:
        raise InvalidInputError(f"NIXL has no backend {name!r}; it has {', '.join(known)}")
    links = _links(libraries, name)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "towline")
    parent = Path(under or cache).expanduser().absolute()
    # A folder never changes once it is in place, so servers that start together can share it.
    digest = hashlib.sha256(os.fsencode(repr(sorted(links.items())))).hexdigest()
    folder = parent / f"nixl-{digest[:16]}"
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            for link, target in links.items():
                Path(scratch, "new", link).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, "new", link).symlink_to(target)
            try:
                Path(scratch, "new").rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder / libraries.name / "plugins"


def _main() -> None:
    parser = argparse.ArgumentParser(
        "python -m towline.nixl", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--as", dest="name", default="TOWLINE", help="replace this backend, such as UCX"
    )
    parser.add_argument(
        "--under", metavar="DIR", help="where to make it [default: ~/.cache/towline]"
    )
    options = parser.parse_args()
    try:
        print(plugin_folder(options.name, options.under))
    except (Error, ImportError) as error:
        sys.exit(f"towline.nixl: {error}")
    except (OSError, RuntimeError) as error:
        sys.exit(f"towline.nixl: {error}; choose another folder with --under")


if __name__ == "__main__":
    _main()
