"""Opens a model's source together with the further processes that its settings call for."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed.leader import LeaderSource
from saltgate.engine.distributed.pipeline.last_stage import LastStageSource, ShardedLastStageSource
from saltgate.engine.distributed.pipeline.stages import RemoteStages, Stages
from saltgate.engine.distributed.ranks import Ranks
from saltgate.engine.loading.source import ModelSource

OnLoss = Callable[[], object] | None
"""Is called from a thread if one of the processes dies."""


@contextmanager
def open_engine(config: EngineConfig, on_loss: OnLoss, remote: RemoteStages | None) -> Iterator[ModelSource]:
    """Yields the source to assemble an engine from. Unless that fails, the processes live as long as it."""
    is_sharded = config.tensor_parallel_size > 1
    if config.pipeline_parallel_size == 1:
        source = LeaderSource(config) if is_sharded else ModelSource(config)
    else:
        source = (ShardedLastStageSource if is_sharded else LastStageSource)(config, remote)
    with ExitStack() as stack:
        if isinstance(source, LeaderSource):
            stack.enter_context(_living_with(source, source.ranks, on_loss))
        if isinstance(source, LastStageSource):
            stack.enter_context(_living_with(source, source.stages, on_loss))
            source.start_stages()
        yield source


@contextmanager
def open_earlier_stage(config: EngineConfig, stage: int, on_loss: OnLoss) -> Iterator[ModelSource]:
    if config.tensor_parallel_size == 1:
        yield ModelSource(config, stage=stage)
        return
    source = LeaderSource(config, stage)
    with _living_with(source, source.ranks, on_loss):
        yield source


@contextmanager
def _living_with(source: ModelSource, processes: Ranks | Stages, on_loss: OnLoss) -> Iterator[None]:
    try:
        yield
    except BaseException:
        processes.stop()
        raise
    processes.on_loss = on_loss
    with processes.lockstep():  # it raises if one died a moment ago
        weakref.finalize(source, processes.stop)
