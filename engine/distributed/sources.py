"""Opens a model's source together with the further processes that its settings call for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed.leader import LeaderSource
from saltgate.engine.distributed.lifetime import OnLoss, living_with
from saltgate.engine.distributed.pipeline.last_stage import LastStageSource, ShardedLastStageSource
from saltgate.engine.distributed.pipeline.stages import RemoteStages
from saltgate.engine.loading.source import ModelSource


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
            stack.enter_context(living_with(source, source.ranks, on_loss))
        if isinstance(source, LastStageSource):
            stack.enter_context(living_with(source, source.stages, on_loss))
            source.start_stages()
        yield source
