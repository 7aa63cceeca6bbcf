"""Towline as a transport of Ray Direct Transport. Import this before making any actor.

    @ray.method(tensor_transport="towline")          # for torch tensors
    @ray.method(tensor_transport="towline_numpy")    # for NumPy arrays

An actor publishes each object under its id, and whoever Ray gives the object to fetches it.
"""

import functools
import importlib
import importlib.util
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)

from . import weights
from ._engine import Engine
from ._errors import InvalidInputError

__all__ = ["NumpyTransport", "TorchTransport"]


@dataclass
class _Published(TensorTransportMetadata):  # type: ignore[misc]
    ticket: str = field(default="", repr=False)


class TorchTransport(TensorTransportManager):  # type: ignore[misc]
    NAME = "towline"

    def __init__(self) -> None:
        self._engine = Engine()
        self._published: dict[str, weights.Publication] = {}

    @functools.cached_property
    def _ticket(self) -> str:
        """An actor that only receives never listens."""
        return self._engine.listen((ray.util.get_node_ip_address(), 0)).ticket

    def tensor_transport_backend(self) -> str:
        return self.NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def _device_of(self, tensor: Any) -> str:
        return str(tensor.device.type)

    def _empty(self, shape: Any, dtype: Any, device: str) -> Any:
        return importlib.import_module("torch").empty(shape, dtype=dtype, device=device)

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Published:
        devices = {self._device_of(tensor) for tensor in rdt_object}
        if len(devices) > 1:
            raise InvalidInputError(f"an object's tensors must be on one kind of device: {devices}")
        tensors = {str(index): tensor for index, tensor in enumerate(rdt_object)}
        self.garbage_collect(obj_id, None, [])
        self._published[obj_id] = weights.publish(self._engine, obj_id, tensors)
        layouts = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        return _Published(layouts, min(devices, default=None), self._ticket)

    def get_communicator_metadata(self, *_: Any, **__: Any) -> Any:
        return CommunicatorMetadata()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Published,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        published = tensor_transport_metadata
        tensors = target_buffers or [
            self._empty(shape, dtype, published.tensor_device)
            for shape, dtype in published.tensor_meta
        ]
        if tensors:
            into = {str(index): tensor for index, tensor in enumerate(tensors)}
            weights.fetch(self._engine, published.ticket, obj_id, into)
        return tensors

    def send_multiple_tensors(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("Ray does not call this for a one-sided transport")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        if (publication := self._published.pop(obj_id, None)) is not None:
            publication.withdraw()

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        """A fetch ends by itself when its peer is lost, and others may still want the object."""


class NumpyTransport(TorchTransport):
    NAME = "towline_numpy"

    def _device_of(self, tensor: Any) -> str:
        return "cpu"

    def _empty(self, shape: Any, dtype: Any, device: str) -> Any:
        return importlib.import_module("numpy").empty(shape, dtype)


def _register() -> None:
    kinds = [
        (TorchTransport, ["cpu", "cuda"], "torch", "Tensor"),
        (NumpyTransport, ["cpu"], "numpy", "ndarray"),
    ]
    for transport, devices, module, name in kinds:
        if importlib.util.find_spec(module) is not None:
            data_type = getattr(importlib.import_module(module), name)
            register_tensor_transport(transport.NAME, devices, transport, data_type)


_register()
