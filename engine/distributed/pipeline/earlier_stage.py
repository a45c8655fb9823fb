"""A stage before the last. It computes the micro-batches that come to it, and ends with any of its links."""

import gc
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import machine
from saltgate.engine.distributed import ranks
from saltgate.engine.distributed.handshake import PeerListener, call
from saltgate.engine.distributed.leader import LeaderSource
from saltgate.engine.distributed.lifetime import leave, living_with, run_then_leave
from saltgate.engine.distributed.pipeline.link import Link
from saltgate.engine.distributed.pipeline.messages import (
    Activations,
    Join,
    PageFormat,
    Role,
    StageCommand,
    StageReply,
    terms_of,
)
from saltgate.engine.distributed.pipeline.stages import CONNECT_SECONDS
from saltgate.engine.errors import ModelError
from saltgate.engine.loading import sizing
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import ModelInfo, TierTokens
from saltgate.engine.runtime.runner import ModelRunner

_WAITING_SECONDS = 0.25
_DOES_NOT_FIT = "its layers do not fit in its GPU's free memory"


class EarlierStage:
    """Making one loads its layers, or raises `ModelError`."""

    def __init__(self, config: EngineConfig, stage: int, *, is_remote: bool) -> None:
        source = (LeaderSource if config.tensor_parallel_size > 1 else ModelSource)(config, stage=stage)
        try:
            with (
                living_with(source, source.ranks, leave)
                if isinstance(source, LeaderSource)
                else nullcontext()
            ):
                self._model = source.load()
        except torch.OutOfMemoryError as error:
            raise ModelError(_DOES_NOT_FIT) from error
        self._source = source
        self.info = _info_of(source, config)
        self._terms = terms_of(source, source.layers, is_remote=is_remote)
        self._gpu = torch.cuda.current_device() if source.placement.device.type == "cuda" else None
        self._runner: ModelRunner | None = None
        gc.freeze()
        machine.give_back_freed_memory()

    def serve_at(self, listener: PeerListener, heartbeat: Callable[[], object]) -> None:
        """Waits for the engine and the stage before to call, calls the next stage, and then serves."""
        links: dict[Role, Link] = {}
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while links.keys() < {"commands", "inputs", "outputs"}:
                heartbeat()
                for connection in listener.accepted() if selector.select(_WAITING_SECONDS) else ():
                    link = Link(connection, leave)
                    links[(join := link.receive(Join)).role] = link
                    if join.role == "commands":
                        threading.Thread(target=link.keep_pulsing, daemon=True).start()
                    if join.next_stage:
                        onward = call(join.next_stage, listener.key, time.monotonic() + CONNECT_SECONDS)
                        links["outputs"] = Link(onward, leave)
                        links["outputs"].send(Join("inputs"))
        self.serve(links["commands"], links["inputs"], links["outputs"], heartbeat)

    @torch.inference_mode()
    def serve(
        self, commands: Link, inputs: Link, outputs: Link, heartbeat: Callable[[], object] = lambda: None
    ) -> None:
        # Commands have a thread of their own, as pages move while steps run.
        threading.Thread(target=run_then_leave, args=[partial(self._obey, commands)], daemon=True).start()
        while True:
            outputs.send(self._step(inputs.receive(Activations, heartbeat)))

    def _step(self, arrived: Activations) -> Activations:
        assert self._runner
        began = time.perf_counter()
        embeddings = arrived.on(self._source.placement)
        rows = self._model.for_next_stage(self._runner.forward(embeddings, arrived.indices), embeddings)
        leaving = Activations.of(arrived.number, arrived.indices, rows)
        leaving.slowest_seconds = max(arrived.slowest_seconds, time.perf_counter() - began)
        return leaving

    def _obey(self, commands: Link) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # each thread has a current one
        reply = StageReply(terms=self._terms)
        while True:
            commands.send(reply)
            try:
                reply = self._answer(commands.receive(StageCommand))
            except ModelError as error:
                reply = StageReply(error=str(error))
            except torch.OutOfMemoryError:
                reply = StageReply(error=_DOES_NOT_FIT)

    def _answer(self, command: StageCommand) -> StageReply:
        source, kinds = self._source, self._source.plan.cache_kinds
        if isinstance(command, ranks.Measure):
            self._runner = None
            return StageReply(room=source.rooms()[0])
        if isinstance(command, ranks.Allocate):
            self._model.feature_layers = command.feature_layers
            self._runner = source.runner_with(self._model, command.page_counts)
            formats = {
                kind: PageFormat(pages.layout, pages.block_bytes, pages.ranks)
                for kind, pages in zip(kinds, self._runner.pages, strict=True)
                if source.own_page_bytes.get(kind)
            }
            return StageReply(formats=formats)
        assert self._runner
        pages = self._runner.pages[kinds.index(command.kind)]
        if isinstance(command, ranks.ReadPages):
            return StageReply(contents=pages.read(command.blocks))
        pages.write(command.blocks, command.contents)
        return StageReply()


def _info_of(source: ModelSource, config: EngineConfig) -> ModelInfo:
    """For the supervisor of a stage, which needs to know how long its steps may take."""
    chunk = source.plan.longest_chunk(sizing.token_budget(config, source.placement))
    seconds = sizing.longest_step_seconds(source.own_plan, source.placement, chunk, source.context)
    sizes = config.block_size, TierTokens(0, 0, 0)
    return ModelInfo(
        source.context, source.vocab_size, source.describe(), *sizes, longest_step_seconds=seconds
    )
