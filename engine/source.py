from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import torch

from engine import sizing
from engine.config import EngineConfig
from engine.distributed.shards import check_divides
from engine.errors import ModelError
from engine.formats.kv import KVTypes
from engine.kernels.reference import Kernels
from engine.models.decoder import Decoder
from engine.models.families import locate_model, read_plan
from engine.models.plan import CacheKind
from engine.placement import Placement
from engine.runner import ModelRunner
from engine.text.tokenizer import Tokenizer
from engine.weights import calibration
from engine.weights.schemes import own_format, read_scheme
from engine.weights.store import WeightStore, default_folder
from engine.weights.tensors import Tensors
from engine.weights.weights import NotCalibratedError, Weights


class ModelSource:
    """A checkpoint and how to run it. Making one checks all that can be checked without the weights."""

    def __init__(self, config: EngineConfig, kernels: Kernels | None = None, rank: int = 0) -> None:
        self._config = config
        self.checkpoint = locate_model(config.model)
        self.plan = read_plan(self.checkpoint)
        check_divides(self.plan, config.tensor_parallel_size)
        self._scheme = read_scheme(self.checkpoint)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.context = sizing.wanted_context(config, self.plan)
        published = own_format(self._scheme) if self._scheme else None
        self.placement = Placement.choose(config, self.plan.dtype, published, kernels, rank)
        self.vocab_size = min(self.plan.vocab_size, self.tokenizer.vocab_size)

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.checkpoint)

    @cached_property
    def store(self) -> WeightStore | None:
        root = self._config.weights_dir or default_folder()
        return WeightStore(Path(root).expanduser(), self.checkpoint)

    def load(self, context: int | None = None) -> Decoder:
        context = context or self.context
        sizing.check_fits(self.placement.shard.of_model(self.plan), self.placement)
        with suppress(NotCalibratedError):
            return self._model(Weights, context)
        if self.placement.shard.size > 1:
            self._calibrate_whole()
            return self._model(Weights, context)
        assert self.store
        self.store.check_writable("int4")
        length = min(calibration.SAMPLE_LENGTH, self.plan.positions)
        # The result is kept for every later start, whatever cache that has.
        exact = replace(self.placement, kv_types=KVTypes(self.placement.dtype, self.placement.dtype))
        calibration.calibrate(
            lambda kind: self.runner_for(self._model(kind, length), calibration.SAMPLE_COUNT, exact),
            self.tokenizer,
        )
        return self._model(calibration.FinishingWeights, context)

    def runner_for(self, model: Decoder, sequences: int, placement: Placement | None = None) -> ModelRunner:
        """With a seat for so many `sequences` of the model's length."""
        size = self._config.block_size
        blocks = sequences * -(-model.max_length // size)
        return ModelRunner(
            model,
            placement or self.placement,
            page_counts={"full": blocks, "window": blocks, "state": sequences},
            block_size=size,
            vocab_size=self.vocab_size,
        )

    def runner_with(self, model: Decoder, page_counts: Mapping[CacheKind, int]) -> ModelRunner:
        size = self._config.block_size
        return ModelRunner(
            model, self.placement, page_counts=page_counts, block_size=size, vocab_size=self.vocab_size
        )

    def spare_gpu_bytes(self) -> int:
        """What each rank may still take of its GPU."""
        config, device = self._config, self.placement.device
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * config.gpu_memory_utilization * config.memory_share)
        return min(free, allowed - torch.cuda.memory_reserved(device))

    def _calibrate_whole(self) -> None:
        """Ranks cut their parts from the int4 weights that a single engine would have."""
        alone = msgspec.structs.replace(self._config, tensor_parallel_size=1)
        try:
            ModelSource(alone).load(context=1)
        except (ModelError, torch.OutOfMemoryError) as error:
            raise ModelError(
                f"int4 weights are calibrated on one device before they are split, which failed: {error}. "
                "Use int8 or a published int4 checkpoint, or calibrate with one start on --device cpu"
            ) from error

    def _model(self, kind: type[Weights], length: int) -> Decoder:
        placement = self.placement
        torch.set_num_threads(placement.threads)
        weights = kind(self.tensors, self._scheme, self.store, placement)
        model = Decoder(self.plan, weights, placement, length)
        if placement.weight_format in placement.kernels.own_products and not weights.computes_with_torch:
            # Torch has only small jobs left, after which its threads would spin on the kernels' cores.
            torch.set_num_threads(1)
        return model
