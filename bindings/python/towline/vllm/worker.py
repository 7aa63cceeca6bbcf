"""The weight-transfer engine in vLLM's workers. Each update fetches one published version."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.mtp_validation import disable_mtp_completeness_check

from .. import weights
from .._engine import Engine
from .._errors import InvalidInputError


@dataclass
class ReceiverOptions(WeightTransferInitInfo):  # type: ignore[misc]
    source: str | list[str]
    keep_copy: bool = False
    """Keeps each name's tensors in host memory, which deltas need."""
    share: bool = False
    """Workers pass the tensors on to each other. It keeps a copy too."""


@dataclass
class Update(WeightTransferUpdateInfo):  # type: ignore[misc]
    name: str
    version: int
    """It must be given, or two workers could each take another."""


class Receiver(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = ReceiverOptions
    update_info_cls = Update
    _engine: Engine | None = None

    def init_transfer_engine(self, init_info: ReceiverOptions) -> None:
        self.shutdown()
        self._engine, self._options = Engine(), init_info

    def start_weight_update(self) -> None:
        # The first name is that of vLLM 0.36, and the second that of 0.32.
        (getattr(reload, "start_reload", None) or reload.initialize_layerwise_reload)(self.model)

    def finish_weight_update(self) -> None:
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self.model, self.model_config, self.device)
        else:
            reload.finalize_layerwise_reload(self.model, self.model_config)
        # On a CPU the output layer computes with a packed copy of its weight. If that weight is
        # tied to the embedding, nothing is loaded into the layer, and vLLM keeps the old copy.
        for layer in self.model.modules() if self.device.type == "cpu" else ():
            method = getattr(layer, "quant_method", None)
            if isinstance(layer, ParallelLMHead) and isinstance(method, UnquantizedEmbeddingMethod):
                method.process_weights_after_loading(layer)

    def _tensors(self, engine: Engine, update: Update) -> Iterable[tuple[str, Any]]:
        options, name, version = self._options, update.name, update.version
        if not (options.keep_copy or options.share):
            return weights.stream(engine, options.source, name, version=version, framework="torch")
        # A copy that a fetch has failed on is dropped, since the name may hold other tensors now.
        if (kept := self._copies.pop(name, None)) is None:
            kept = weights.fetch(
                engine,
                options.source,
                name,
                version=version,
                share=options.share,
                framework="torch",
            )
        else:
            weights.fetch(engine, options.source, name, kept, version=version, share=options.share)
        self._copies[name] = kept
        return kept.items()

    def receive_weights(self, update_info: Update) -> None:
        if self._engine is None:
            raise InvalidInputError("call init_weight_transfer_engine first")
        tensors = self._tensors(self._engine, update_info)
        with disable_mtp_completeness_check():
            # A model may keep or change what it is given, so it never gets the kept tensors.
            is_kept = update_info.name in self._copies
            moved = ((name, it.to(self.device, copy=is_kept)) for name, it in tensors)
            self.model.load_weights(moved)

    def shutdown(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._engine = None
        self._copies: dict[str, weights.Tensors] = {}
