"""Towline in vLLM: `--load-format towline`, and the weight-transfer backend "towline".

vLLM finds `register` through the wheel's entry point, and calls it in each of its processes.
"""


def register() -> None:
    from vllm.distributed.weight_transfer import factory
    from vllm.model_executor.model_loader import register_model_loader

    from .loader import Loader

    register_model_loader("towline")(Loader)
    factory.WeightTransferEngineFactory.register_engine("towline", f"{__name__}.worker", "Receiver")
