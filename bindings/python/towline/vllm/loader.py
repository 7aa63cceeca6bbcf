"""`--load-format towline`: loads a model's tensors from a peer, or from a served folder."""

import copy
import time
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .. import weights
from .._engine import Engine
from .._errors import InvalidInputError

_KEYS = ("source", "name", "version", "wait", "timeout")


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """It replaces only where the tensors come from, so vLLM still checks that none is missing."""

    def __init__(self, load_config: Any) -> None:
        given = dict(load_config.model_loader_extra_config or {})
        self._options = {key: given.pop(key) for key in _KEYS if key in given}
        if not {"source", "name"} <= self._options.keys():
            raise InvalidInputError(
                "--load-format towline needs --model-loader-extra-config "
                '\'{"source": "HOST:PORT", "name": "NAME"}\''
            )
        load_config = copy.copy(load_config)
        load_config.model_loader_extra_config = given
        super().__init__(load_config)

    def download_model(self, model_config: Any) -> None:
        """Nothing is stored on this machine."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if getattr(model, "secondary_weights", ()):
            raise InvalidInputError("this model's weights come from more than one checkpoint")
        self.counter_before_loading_weights = time.perf_counter()
        with Engine() as engine:
            yield from weights.stream(engine, framework="torch", **self._options)
