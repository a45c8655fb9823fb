"""The memory and the disk that a model takes with some settings."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.devices.shard import Shard
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.host import Host, disk_of
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.fit.need import RAM, Need
from saltgate.engine.formats.kv import name_of
from saltgate.engine.formats.sizes import KVFormats
from saltgate.engine.loading import calibration, sizing
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.stages import stage_plans
from saltgate.engine.offloading.budget import offloaded_bytes
from saltgate.engine.pooling.bert import BertConfig

_SHORTEST_CONTEXT = 1024  # that must fit if none is set, since the context is then shortened to the cache

_STEP_BYTES_A_COLUMN = 32  # for each token of a step on a GPU, and each column of its residual
_BYTES_A_LOGIT = 8  # with its logprob


class Needs:
    """What a model takes with `config`, which need not be its own. Only `stage` is here, if one is given.

    Raises `ModelError` for settings that the model cannot have.
    """

    def __init__(
        self, model: PlannedModel, config: EngineConfig, host: Host, stage: int | None = None
    ) -> None:
        self._model, self._config, self._host = model, config, host
        self._placement = model.placement_with(config.quantization)
        plan = model.plan
        stages = stage_plans(plan, config) if isinstance(plan, ModelPlan) else [model.backbone]
        self._stages = {number: one for number, one in enumerate(stages) if stage in (None, number)}
        self._last = len(stages) - 1
        self._draft = model.draft if self._last in self._stages else None
        self._offloaded = 0  # by each rank
        if isinstance(plan, ModelPlan):
            plan.check_splits(config.tensor_parallel_size)
            self._offloaded = offloaded_bytes(config.cpu_offload_gb, self.most_offloaded)

    @property
    def most_offloaded(self) -> int:
        """The bytes that every rank could keep off its device."""
        return min(_matrix_bytes(one, self._placement) for one in self._all_ranks())

    def all(self) -> list[Need]:
        return [*(self._on_gpus() if self._host.gpus else self._on_cpu()), *self._on_disks()]

    def _on_cpu(self) -> Iterator[Need]:
        config, parts, reserve = self._config, Counter[str](), 0
        for number in self._stages:
            for rank in range(config.tensor_parallel_size):
                parts.update(self._parts_of(number, rank))
        if config.kv_cache_tokens is None:
            reserve = int(parts[self._cache_name] * (1 / sizing.cache_share_of_ram(config) - 1))
        parts["the other models"] = config.weight_bytes_to_come
        yield Need("device", RAM, dict(parts), self._host.ram, reserve)

    def _on_gpus(self) -> Iterator[Need]:
        config, gpus = self._config, self._host.gpus
        assert gpus
        if (needed := len(self._stages) * config.tensor_parallel_size) > gpus.count:
            raise ModelError(
                f"pipeline_parallel_size is {config.pipeline_parallel_size}, which takes {needed} GPUs, but "
                f"torch finds only {gpus.count}; lower it, show more in CUDA_VISIBLE_DEVICES, or use several "
                "nodes of Ray"
            )
        free, place, limit = gpus.free, "GPU memory", ""
        if isinstance(plan := self._model.plan, ModelPlan):
            share = config.gpu_memory_utilization * config.memory_share
            if (allowed := max(0, int(gpus.total * share) - gpus.own)) < free:
                free, limit = allowed, "gpu_memory_utilization"
                limit += " and memory_share" if config.memory_share < 1 else ""
        for number in self._stages:
            parts = self._parts_of(number, 0)  # which has the most
            if isinstance(plan, ModelPlan):
                budget = sizing.token_budget(config, self._placement)
                logits = min(config.max_num_seqs, budget) * self._stages[number].vocab_size
                parts["a step"] = budget * plan.hidden_size * _STEP_BYTES_A_COLUMN + logits * _BYTES_A_LOGIT
            if config.tensor_parallel_size > 1 or self._last:
                place = "memory on each GPU" + (f" of stage {number}" if self._last else "")
            yield Need("device", place, parts, free, limit=limit)
        if pinned := self._offloaded * len(self._stages) * config.tensor_parallel_size:
            yield Need("pinned", RAM, {"offloaded weights": pinned}, self._host.ram)

    def _parts_of(self, number: int, rank: int) -> dict[str, int]:
        """What one rank of a stage holds on its device."""
        stage, placement = self._stages[number], self._placement
        weights = _weight_bytes(self._rank_of(stage, rank), placement) - self._offloaded
        parts = {f"{placement.weight_format} weights": weights}
        if not (isinstance(plan := self._model.plan, ModelPlan) and isinstance(stage, ModelPlan)):
            return parts
        config, ranks = self._config, self._config.tensor_parallel_size
        blocks = -(-self._tokens // config.block_size)
        whole = plan.page_bytes(config.block_size, placement.kv_formats, ranks)
        counts = sizing.PoolSizer(config, plan, placement, whole, 0).counts(blocks)
        pages = stage.page_bytes(config.block_size, placement.kv_formats, ranks)
        parts[self._cache_name] = sum(counts[kind] * size for kind, size in pages.items()) // ranks
        if placement.quantization == "int4" and not self._model.has_int4:
            samples = self._calibration_bytes(stage) // ranks
            parts["calibrating them"] = max(0, samples - parts[self._cache_name])  # which comes after it
        if (draft := self._draft) and isinstance(draft.plan, ModelPlan) and (number, rank) == (self._last, 0):
            parts["the draft model"] = _weight_bytes(draft.plan.sharded(Shard()), draft.placement)
            pages = draft.plan.page_bytes(config.block_size, draft.placement.kv_formats)
            parts[self._cache_name] += blocks * sum(pages.values())
        return parts

    def _calibration_bytes(self, plan: ModelPlan) -> int:
        """The cache for its samples, which is not quantized."""
        length, exact = min(calibration.SAMPLE_LENGTH, plan.positions), name_of(self._placement.dtype)
        return calibration.SAMPLE_COUNT * sum(plan.page_bytes(length, KVFormats(exact, exact)).values())

    @property
    def _tokens(self) -> int:
        config = self._config
        shortest = min(_SHORTEST_CONTEXT, self._model.backbone.positions)
        return config.kv_cache_tokens or config.max_model_len or shortest

    @property
    def _cache_name(self) -> str:
        return f"a KV cache of {self._tokens:,} tokens"

    def _on_disks(self) -> Iterator[Need]:
        model, placement, draft = self._model, self._placement, self._draft
        matrices = sum(_matrix_bytes(one, placement) for one in self._all_ranks())
        stored = sum(_stored_bytes(model, one, placement) for one in self._all_ranks())
        files = [
            (model.checkpoint.folder, "the download", model.download_bytes),
            (model.weights_folder, "quantized weights", stored),
            (
                model.weights_folder,
                "offloaded weights",
                matrices if self._offloaded and not self._host.gpus else 0,
            ),
        ]
        if draft:
            files.append((draft.checkpoint.folder, "the download", draft.download_bytes))
            files.append(
                (
                    draft.weights_folder,
                    "quantized weights",
                    _stored_bytes(draft, draft.backbone, draft.placement),
                )
            )
        disks, parts = {}, defaultdict[str, Counter[str]](Counter)
        for folder, name, size in (one for one in files if one[2]):
            mount, free = disk_of(folder)
            disks[place := f"the disk at {mount}"] = free
            parts[place][name] += size
        return (Need("disk", place, dict(parts[place]), free) for place, free in disks.items())

    def _all_ranks(self) -> list[ModelPlan | BertConfig]:
        ranks = range(self._config.tensor_parallel_size)
        return [self._rank_of(stage, rank) for stage in self._stages.values() for rank in ranks]

    def _rank_of(self, stage: ModelPlan | BertConfig, rank: int) -> ModelPlan | BertConfig:
        return (
            stage.sharded(Shard(rank, self._config.tensor_parallel_size))
            if isinstance(stage, ModelPlan)
            else stage
        )


def _weight_bytes(plan: ModelPlan | BertConfig, placement: Placement) -> int:
    return plan.weight_bytes(placement.quantization, placement.dtype.itemsize, placement.published)


def _matrix_bytes(plan: ModelPlan | BertConfig, placement: Placement) -> int:
    if isinstance(plan, BertConfig):
        return 0
    return sum(
        plan.offloadable(placement.quantization, placement.dtype.itemsize, placement.published).values()
    )


def _stored_bytes(model: PlannedModel, plan: ModelPlan | BertConfig, placement: Placement) -> int:
    """What goes into the store of quantized weights: all but the embeddings, and what stays as published."""
    if placement.quantization == "none":
        return 0
    table, float_bytes = plan.vocab_size * plan.hidden_size, placement.dtype.itemsize
    if placement.quantization == model.own_format != "int8":
        return table  # the head
    unstored = placement.published and placement.published._replace(weight_bytes=0)
    return plan.weight_bytes(placement.quantization, float_bytes, unstored) - table * float_bytes
