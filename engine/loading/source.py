"""From an engine's settings to a loaded model and its runner."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import msgspec
import torch

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.kv import KVTypes
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.loading import calibration, sizing
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.models.families import locate_model, read_plan
from saltgate.engine.models.stages import stage_layers, stage_plans
from saltgate.engine.offloading.budget import GIB, MatrixKind, quotas
from saltgate.engine.offloading.offloader import Offloader
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.engine.weights.digests import FileDigests
from saltgate.engine.weights.schemes import own_format, read_scheme
from saltgate.engine.weights.store import WeightStore, weights_folder
from saltgate.engine.weights.tensors import Tensors
from saltgate.engine.weights.weights import NotCalibratedError, Weights


class ModelSource:
    """A checkpoint and how to run it. Making one downloads it, so `engine.fit` is asked first.

    It loads the `layers` of one `stage`. The last, which is the default, is the engine's own.
    """

    def __init__(
        self, config: EngineConfig, kernels: Kernels | None = None, rank: int = 0, stage: int = -1
    ) -> None:
        self._config = config
        self._weights_folder = weights_folder(config)
        self.checkpoint = locate_model(config.model)
        self.plan = read_plan(self.checkpoint)
        self.plan.check_splits(config.tensor_parallel_size)
        self.stage_layers = stage_layers(self.plan, config)
        self.layers, self.own_plan = self.stage_layers[stage], stage_plans(self.plan, config)[stage]
        self._scheme = read_scheme(self.checkpoint)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.context = self.plan.context(config.max_model_len)
        published = own_format(self._scheme) if self._scheme else None
        self.placement = Placement.choose(
            config, self.plan.dtype, published, kernels, rank, overflows_float16=self.plan.overflows_float16
        )
        self.page_bytes, self.own_page_bytes = (
            one.page_bytes(config.block_size, self.placement.kv_formats, config.tensor_parallel_size)
            for one in (self.plan, self.own_plan)
        )
        self.offloaded_bytes = config.cpu_offload_gb * GIB
        self.vocab_size = min(self.plan.vocab_size, self.tokenizer.vocab_size)
        self.most_sequences = min(config.max_num_seqs, sizing.token_budget(config, self.placement))

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.checkpoint)

    @cached_property
    def store(self) -> WeightStore | None:
        return WeightStore(self._weights_folder, self.checkpoint)

    @property
    def offloadable(self) -> dict[MatrixKind, int]:
        """The bytes that this rank could keep off its device."""
        placement = self.placement
        formats = placement.quantization, placement.dtype.itemsize, placement.published
        return self.own_plan.sharded(placement.shard).offloadable(*formats)

    def fingerprint(self) -> str:
        """The checkpoint's. It reads only those files that no earlier start has hashed."""
        return self.checkpoint.fingerprint(FileDigests(self._weights_folder / "digests").of)

    def load(self, context: int | None = None) -> Decoder:
        context = context or self.context
        with suppress(NotCalibratedError):
            return self._model(Weights, context)
        if self.placement.shard.size > 1 or len(self.stage_layers) > 1:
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

    def weights_for(self, placement: Placement) -> Weights:
        return Weights(self.tensors, self._scheme, self.store, placement)

    def runner_for(self, model: Decoder, sequences: int, placement: Placement | None = None) -> ModelRunner:
        """A runner without a scheduler, with a slot for each of so many `sequences` of the model's length."""
        size = self._config.block_size
        blocks = sequences * -(-model.max_length // size)
        counts: dict[CacheKind, int] = {"full": blocks, "window": blocks, "state": sequences}
        return ModelRunner(model, placement or self.placement, counts, size, self.vocab_size, sequences)

    def runner_with(self, model: Decoder, page_counts: Mapping[CacheKind, int]) -> ModelRunner:
        size = self._config.block_size
        return ModelRunner(model, self.placement, page_counts, size, self.vocab_size, self.most_sequences)

    def describe(self) -> str:
        return self.placement.describe()

    def rooms(self) -> list[sizing.Room]:
        """The memories that hold a part of each page. This stage's is the first."""
        if self.placement.device.type == "cpu":
            return [sizing.room_in_ram(self._config, self.own_page_bytes)]
        spare = self.spare_gpu_bytes() * self.placement.shard.size
        return [sizing.Room(self.own_page_bytes, spare, spare)]

    def spare_gpu_bytes(self) -> int:
        """What each rank may still take of its GPU."""
        config, device = self._config, self.placement.device
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * config.gpu_memory_utilization * config.memory_share)
        return min(free, allowed - torch.cuda.memory_reserved(device))

    def _calibrate_whole(self) -> None:
        """Calibrates the int4 weights of the whole model, from which ranks and stages take their parts."""
        config = self._config
        alone = msgspec.structs.replace(
            config,
            tensor_parallel_size=1,
            pipeline_parallel_size=1,
            pipeline_layer_partition=None,
            cpu_offload_gb=config.cpu_offload_gb
            * config.tensor_parallel_size
            * config.pipeline_parallel_size,
        )
        try:
            ModelSource(alone).load(context=1)
        except (ModelError, torch.OutOfMemoryError) as error:
            raise ModelError(
                f"int4 weights are calibrated on one device before they are split, which failed: {error}. "
                "Use int8 or a published int4 checkpoint, or calibrate with one start on --device cpu"
            ) from error

    def _offloader(self) -> Offloader | None:
        if not (gib := self._config.cpu_offload_gb):
            return None
        return Offloader.open(quotas(gib, self.offloadable), self.placement, self._weights_folder)

    def _model(self, kind: type[Weights], length: int) -> Decoder:
        placement = self.placement
        torch.set_num_threads(placement.threads)
        weights = kind(self.tensors, self._scheme, self.store, placement)
        with placement.kernels.loading():
            model = Decoder(
                self.plan, weights, placement, length, layers=self.layers, offloader=self._offloader()
            )
        if placement.weight_format in placement.kernels.own_products and not weights.computes_with_torch:
            # Torch has only small jobs left, after which its threads would spin on the kernels' cores.
            torch.set_num_threads(1)
        return model
