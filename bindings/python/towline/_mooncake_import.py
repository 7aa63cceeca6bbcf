"""Answers `import mooncake.engine` with Towline's module, and imports nothing until then.

`python -m towline.mooncake enable` copies this file into the environment, so it must stand alone.
If Towline is then removed or broken, the import fails, and does not reach the real Mooncake.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_NAME = "mooncake.engine"
_SECOND_ENGINE = "mooncake.tent", "tent"


class _EngineFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_ours = name == _NAME or name in _SECOND_ENGINE
        # Deriving from `importlib.abc.Loader` would slow the start of every process.
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ != _NAME:
            raise ImportError(
                "Towline stands in for Mooncake here, and has no TENT; choose the classic engine"
            )
        try:
            sys.modules[_NAME] = importlib.import_module("towline.mooncake")
        except ImportError as error:
            raise ImportError(
                f"this environment is switched to Towline, which cannot be imported ({error}); "
                f"install it, or delete {__file__} and towline_mooncake.pth beside it"
            ) from error


class _PackageFinder:
    """It comes last, and so makes an empty package only where Mooncake is not installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, None, is_package=True) if name == "mooncake" else None


def take_over() -> None:
    if not any(isinstance(finder, _EngineFinder) for finder in sys.meta_path):
        sys.meta_path[:] = _EngineFinder(), *sys.meta_path, _PackageFinder()
    if sys.modules.pop(_NAME, None):
        importlib.import_module(_NAME)
