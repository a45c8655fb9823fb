"""The process of a rank after the first. It computes the steps that rank 0 tells it of, and ends with it."""

import gc
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from saltgate.engine.devices import machine
from saltgate.engine.distributed import ranks
from saltgate.engine.distributed.lifetime import run_then_leave
from saltgate.engine.distributed.ranks import PageCommand, RankChannel, RankCommand, RankReply
from saltgate.engine.errors import ModelError
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.runtime.runner import ModelRunner


class _Follower:
    _source: ModelSource
    _model: Decoder

    def __init__(self, folder: Path, steps: RankChannel, pages: RankChannel) -> None:
        self._folder = folder
        self._steps = steps
        self._pages = pages
        self._runner: ModelRunner | None = None
        self._gpu: int | None = None

    def follow(self) -> None:
        while True:
            command: RankCommand = self._steps.receive(RankCommand)
            if isinstance(command, ranks.RunStep):
                self._step(command)  # if it fails, rank 0 can learn that only from this process's end
                continue
            try:
                reply = self._prepare(command)
            except ModelError as error:
                reply = RankReply(error=str(error))
            except torch.OutOfMemoryError:
                reply = RankReply(error="its part of the model does not fit in its GPU's free memory")
            self._steps.send(reply)

    def serve_pages(self) -> None:
        """Reads and writes pages for rank 0. As it always listens, it also notices when rank 0 has gone."""
        while True:
            command: PageCommand = self._pages.receive(PageCommand)
            self._use_own_gpu()
            self._pages.send(self._move(command))

    def _prepare(
        self, command: ranks.LoadModel | ranks.Connect | ranks.Allocate | ranks.Measure
    ) -> RankReply:
        match command:
            case ranks.LoadModel(config, rank, stage, gpu):
                self._gpu = gpu
                self._use_own_gpu()
                self._source = ModelSource(config, rank=rank, stage=stage)
                self._model = self._source.load()
                gc.freeze()
                machine.give_back_freed_memory()
            case ranks.Connect():
                self._source.placement.group.connect(self._folder, self._source.placement.device)
            case ranks.Allocate(page_counts, feature_layers):
                self._model.feature_layers = feature_layers
                self._runner = self._source.runner_with(self._model, page_counts)
            case ranks.Measure():
                self._runner = None
                return RankReply(spare_bytes=self._source.spare_gpu_bytes())
        return RankReply()

    @torch.inference_mode()
    def _step(self, step: ranks.RunStep) -> None:
        assert self._runner
        placement, shape = self._source.placement, (step.indices.shape.tokens, step.width)
        embeddings = torch.empty(shape, dtype=placement.activation_dtype, device=placement.device)
        placement.group.broadcast(embeddings)
        self._runner.forward(embeddings, step.indices)

    def _move(self, command: PageCommand) -> RankReply:
        assert self._runner
        pages = self._runner.pages[self._model.plan.cache_kinds.index(command.kind)]
        if isinstance(command, ranks.WritePages):
            pages.write(command.blocks, command.contents)
            return RankReply()
        return RankReply(contents=pages.read(command.blocks))

    def _use_own_gpu(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # each thread has a current one


def _until_rank_0_goes(job: Callable[[], None], folder: Path) -> None:
    try:
        with suppress(EOFError, ConnectionError):
            job()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as rank 0 does, for streams that drain
    machine.wake_when_orphaned()
    folder = Path(sys.argv[1])
    follower = _Follower(folder, *(RankChannel(int(descriptor)) for descriptor in sys.argv[2:]))
    pages, steps = (
        partial(_until_rank_0_goes, job, folder) for job in (follower.serve_pages, follower.follow)
    )
    threading.Thread(target=run_then_leave, args=[pages], daemon=True).start()
    run_then_leave(steps)


if __name__ == "__main__":
    main()
