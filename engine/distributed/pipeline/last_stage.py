"""The last stage: the ordinary engine, with a runner and pages that take in the earlier stages."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count

from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed.leader import LeaderSource, for_local_process
from saltgate.engine.distributed.pipeline.messages import Activations, LoadStage, terms_of
from saltgate.engine.distributed.pipeline.pages import EarlierPages, JoinedPages
from saltgate.engine.distributed.pipeline.stages import RemoteStages, Stages
from saltgate.engine.distributed.ranks import Allocate, Measure
from saltgate.engine.errors import ModelError
from saltgate.engine.loading.sizing import Room
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.runtime.pages import PageBytes
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.spans import StepIndices


class LastStageSource(ModelSource):
    """The earlier stages are `remote`, or else are started on this machine."""

    def __init__(self, config: EngineConfig, remote: RemoteStages | None) -> None:
        super().__init__(config)
        self.stages = Stages(remote)
        self._earlier = range(config.pipeline_parallel_size - 1)

    def start_stages(self) -> None:
        """Starts any that belong on this machine, so that they import torch while the engine loads."""
        if not self.stages.remote:
            self.stages.spawn(len(self._earlier))

    def load(self, context: int | None = None) -> Decoder:
        # This stage may have to calibrate int4 weights, which those on its machine then find in the store.
        remote = self.stages.remote
        model = super().load(context) if remote or self.placement.quantization == "int4" else None
        if remote:
            self.stages.connect(remote)
        else:
            for stage in self._earlier:
                self.stages.tell(stage, self._load_stage(stage))
        model = model or super().load(context)
        for stage in self._earlier:
            self._check_terms(stage, self.stages.reply(stage).terms)
        return model

    def runner_with(self, model: Decoder, page_counts: Mapping[CacheKind, int]) -> ModelRunner:
        command = Allocate(dict(page_counts), model.feature_layers)
        formats = [self.stages.ask(stage, command).formats for stage in self._earlier]
        runner = super().runner_with(model, page_counts)
        runner.earlier_stages = _Ring(self)
        for index, kind in enumerate(self.plan.cache_kinds):
            parts: list[PageBytes] = [
                EarlierPages(self.stages, stage, kind, own[kind])
                for stage, own in enumerate(formats)
                if kind in own
            ]
            if parts:
                own = [runner.pages[index]] if self.own_page_bytes.get(kind) else []
                runner.pages[index] = JoinedPages([*parts, *own])
        return runner

    def rooms(self) -> list[Room]:
        [own] = super().rooms()
        if self.placement.device.type == "cpu" and not self.stages.remote:  # all stages draw on one memory
            return [own._replace(page_bytes=self.page_bytes)]
        return [own, *filter(None, (self.stages.ask(stage, Measure()).room for stage in self._earlier))]

    def describe(self) -> str:
        counts = ", ".join(str(len(one)) for one in self.stage_layers)
        each = "with" if self.placement.shard.size > 1 else "on a"
        return f"{len(self.stage_layers)} stages ({counts} layers), each {each} {super().describe()}"

    def _load_stage(self, stage: int) -> LoadStage:
        config, gpu = for_local_process(self, self._config, (stage + 1) * self.placement.shard.size)
        return LoadStage(config, stage, gpu)

    def _check_terms(self, stage: int, terms: dict[str, str]) -> None:
        expected = terms_of(self, self.stage_layers[stage], is_remote=bool(self.stages.remote))
        for name in (one for one in expected if terms.get(one) != expected[one]):
            raise ModelError(
                f"the stages differ in their {name}: stage {stage} has {terms.get(name)} in place of "
                f"{expected[name]}; give their nodes the same files and kind of hardware"
            )


class ShardedLastStageSource(LastStageSource, LeaderSource):
    """The last stage with tensor parallelism."""


class _Ring:
    """Sends steps through the earlier stages. It holds the source, which they live as long as."""

    slowest_seconds = waited_seconds = 0.0

    def __init__(self, source: LastStageSource) -> None:
        self._source = source
        self._numbers = count()

    def send(
        self, embeddings: Tensor, indices: StepIndices, then: Callable[[Tensor], Tensor]
    ) -> Callable[[], Tensor]:
        self._source.stages.send(Activations.of(number := next(self._numbers), indices, embeddings))
        return partial(self._finish, number, then)

    def _finish(self, number: int, then: Callable[[Tensor], Tensor]) -> Tensor:
        stages, began = self._source.stages, time.perf_counter()
        activations = stages.receive(number)
        self.slowest_seconds, self.waited_seconds = activations.slowest_seconds, time.perf_counter() - began
        with stages.lockstep():
            return then(activations.on(self._source.placement))
