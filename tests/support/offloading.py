from saltgate.engine.config import EngineConfig
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.offloading.budget import GIB


def offloadable_gib(model, **settings):
    """Of each kind of matrix, on the first rank."""
    sizes = ModelSource(EngineConfig(model=str(model), **settings)).offloadable
    return {kind: size / GIB for kind, size in sizes.items()}


def offloader_of(llm):
    return llm._core._runner.model.offloader
