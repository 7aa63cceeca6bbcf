"""Answers `import mooncake.engine`, and imports nothing of the real package until then."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NAME = "mooncake.engine"


class _EngineFinder(MetaPathFinder, Loader):
    def __init__(self, stand_in: ModuleType) -> None:
        self._stand_in = stand_in

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _NAME else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[_NAME] = self._stand_in


class _PackageFinder(MetaPathFinder):
    """It comes last, and so makes an empty package only where Mooncake is not installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, None, is_package=True) if name == "mooncake" else None


def take_over(stand_in: ModuleType) -> None:
    if not any(isinstance(finder, _EngineFinder) for finder in sys.meta_path):
        sys.meta_path[:] = _EngineFinder(stand_in), *sys.meta_path, _PackageFinder()
    if _NAME in sys.modules:
        sys.modules[_NAME] = vars(sys.modules["mooncake"])["engine"] = stand_in
