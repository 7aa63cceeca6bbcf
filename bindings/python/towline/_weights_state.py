"""What an engine keeps for `towline.weights`."""

import threading
import weakref
from typing import Any

from . import _native
from ._errors import error_of
from ._waiting import wait


class WeightsState:
    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._native: _native.Weights | None = None
        self._is_closed = False
        # They last until they are ended, whether or not the program keeps them.
        self.publications: dict[_native.Publication, _native.Tensors] = {}
        self._shares: set[_native.Fetched] = set()
        self.registered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def native(self) -> _native.Weights:
        """It has a thread of its own, so it is started only when it is first needed."""
        with self._lock:
            if self._is_closed:
                raise error_of("closed", "the engine has stopped")
            self._native = self._native or _native.Weights(self._engine)
            return self._native

    def keep_sharing(self, fetched: _native.Fetched) -> None:
        self._shares -= {share for share in list(self._shares) if not share.is_sharing()}
        self._shares.add(fetched)

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._native = True, None
        while self.publications:
            publication, tensors = self.publications.popitem()
            wait(publication.withdraw())
            wait(tensors.release())
        while self._shares:
            wait(self._shares.pop().stop_sharing())
        for reference in self.registered.valuerefs():
            if (registered := reference()) is not None:
                registered.deregister()
