"""The trainer's side, for programs that use vLLM's `WeightTransferTrainerFactory`.

Importing this registers it there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from .. import weights
from .._engine import Engine
from .._errors import InvalidInputError

# A sharded trainer gathers each tensor to send it, so only this much is published at a time.
_BUCKET_BYTES = 128 << 20


@dataclass
class TrainerOptions(TrainerInitInfo):  # type: ignore[misc]
    backend: ClassVar[str] = "towline"
    listen: str = "0.0.0.0:0"
    deltas: bool = False
    """Sends only what has changed. Rank 0 and each worker then keep a copy in host memory."""
    share: bool = False
    """Workers pass the tensors on to each other. Each then keeps a copy in host memory."""


class Sender(TrainerWeightTransferEngine):  # type: ignore[misc]
    init_info_cls = TrainerOptions
    _engine: Engine | None = None
    _deltas = False

    @classmethod
    def trainer_init(cls, init_info: TrainerOptions, *, client: Any, source: Any = None) -> Self:
        if source is None:
            raise InvalidInputError("the towline backend needs a source of weights")
        sender = cls(client=client, source=source, is_sender=init_info.is_sender)
        if init_info.is_sender:
            sender._engine, sender._deltas = Engine(), init_info.deltas
            options = {"keep_copy": init_info.deltas, "share": init_info.share}
            try:
                ticket = sender._engine.listen(init_info.listen).ticket
                client.init_weight_transfer_engine({"source": ticket, **options})
            except BaseException:
                sender.shutdown()
                raise
        return sender

    def _buckets(self) -> Iterator[dict[str, Any]]:
        bucket: dict[str, Any] = {}
        held = 0
        # The first is vLLM 0.36's way, and the second that of 0.32.
        for name, tensor in getattr(self.source, "iter_full", lambda: self.source)():
            if bucket and held + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, held = {}, 0
            bucket[name], held = tensor.detach(), held + tensor.nbytes
        yield bucket

    def send_weights(self) -> None:
        if not self.is_sender:
            # Every rank must take part in gathering each tensor.
            for _ in self._buckets():
                pass
            return
        if self._engine is None:
            raise InvalidInputError("the engine has been shut down")
        self.client.start_weight_update()
        for index, bucket in enumerate(self._buckets()):
            name = f"weights-{index}"
            with weights.publish(self._engine, name, bucket, deltas=self._deltas) as published:
                self.client.update_weights({"name": name, "version": published.version})
        self.client.finish_weight_update()

    def shutdown(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._engine = None


WeightTransferTrainerFactory.register_engine("towline", Sender)
