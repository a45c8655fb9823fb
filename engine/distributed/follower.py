"""The process of a rank after the first. It computes the steps that rank 0 tells it of, and ends with it."""

import gc
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from engine import machine
from engine.distributed.rank_messages import (
    Allocate,
    Answer,
    Connect,
    Line,
    Load,
    Measure,
    Order,
    PageOrder,
    Step,
    WritePages,
)
from engine.errors import ModelError
from engine.models.decoder import Decoder
from engine.runner import ModelRunner
from engine.source import ModelSource


class _Follower:
    _source: ModelSource
    _model: Decoder

    def __init__(self, folder: Path, steps: Line, pages: Line) -> None:
        self._folder = folder
        self._steps = steps
        self._pages = pages
        self._runner: ModelRunner | None = None
        self._gpu: int | None = None

    def follow(self) -> None:
        while True:
            order: Order = self._steps.receive(Order)
            if isinstance(order, Step):
                self._step(order)  # if it fails, rank 0 can learn that only from this process's end
                continue
            try:
                answer = self._prepare(order)
            except ModelError as error:
                answer = Answer(error=str(error))
            except torch.OutOfMemoryError:
                answer = Answer(error="its part of the model does not fit in its GPU's free memory")
            self._steps.send(answer)

    def serve_pages(self) -> None:
        """It always listens, so it is also what notices that rank 0 has gone."""
        while True:
            order: PageOrder = self._pages.receive(PageOrder)
            self._use_own_gpu()
            self._pages.send(self._move(order))

    def _prepare(self, order: Load | Connect | Allocate | Measure) -> Answer:
        match order:
            case Load(config, rank, gpu):
                self._gpu = gpu
                self._use_own_gpu()
                self._source = ModelSource(config, rank=rank)
                self._model = self._source.load()
                gc.freeze()
                machine.give_back_freed_memory()
            case Connect():
                self._source.placement.group.connect(self._folder, self._source.placement.device)
            case Allocate(page_counts):
                self._runner = self._source.runner_with(self._model, page_counts)
            case Measure():
                self._runner = None
                return Answer(spare_bytes=self._source.spare_gpu_bytes())
        return Answer()

    @torch.inference_mode()
    def _step(self, step: Step) -> None:
        assert self._runner
        placement, shape = self._source.placement, (len(step.index_lists[0]), self._model.plan.hidden_size)
        embeddings = torch.empty(shape, dtype=placement.activation_dtype, device=placement.device)
        placement.group.broadcast(embeddings)
        self._runner.follow(embeddings, step.index_lists)

    def _move(self, order: PageOrder) -> Answer:
        assert self._runner
        pages = self._runner.pages[self._model.plan.cache_kinds.index(order.kind)]
        if isinstance(order, WritePages):
            pages.write(order.blocks, order.contents)
            return Answer()
        return Answer(contents=pages.read(order.blocks))

    def _use_own_gpu(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # each thread has a current one


def _run_then_exit(job: Callable[[], None], folder: Path) -> None:
    """Without the interpreter's clean-up, which could wait for a collective that never ends."""
    try:
        job()
    except (EOFError, ConnectionError):  # rank 0 has gone
        pass
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as rank 0 does, for streams that drain
    folder = Path(sys.argv[1])
    follower = _Follower(folder, *(Line(int(descriptor)) for descriptor in sys.argv[2:]))
    threading.Thread(target=_run_then_exit, args=[follower.serve_pages, folder], daemon=True).start()
    _run_then_exit(follower.follow, folder)


if __name__ == "__main__":
    main()
