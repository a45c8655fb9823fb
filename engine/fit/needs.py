"""The memory and the disk that a model takes with some settings."""

from collections import Counter
from collections.abc import Iterator

from saltgate.engine.config import EngineConfig, Quantization
from saltgate.engine.devices.placement import Placement
from saltgate.engine.devices.shard import Shard
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.disks import Files, disk_needs, is_in_ram, is_writable
from saltgate.engine.fit.host import Host
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.fit.need import RAM, Need
from saltgate.engine.formats.kv import name_of
from saltgate.engine.formats.sizes import KVFormats, PublishedFormat
from saltgate.engine.loading import calibration, sizing
from saltgate.engine.loading.heads import head_block_bytes, head_placement
from saltgate.engine.loading.prediction import prediction_needs
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.stages import stage_plans
from saltgate.engine.offloading.budget import MatrixKind, offloaded_bytes
from saltgate.engine.offloading.memory import check_can_map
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
        self._head = model.head if self._last in self._stages else None
        self._offloaded = 0  # by each rank
        if isinstance(plan, ModelPlan):
            plan.check_splits(config.tensor_parallel_size)
            self._offloaded = offloaded_bytes(config.cpu_offload_gb, self.most_offloaded)
        self._maps_file = bool(self._offloaded) and not host.gpus
        self._calibrates = self._placement.quantization == "int4" and not model.has_int4
        if self._maps_file:
            check_can_map()
        if (self._maps_file or self._calibrates) and not is_writable(folder := model.weights_folder):
            raise ModelError(
                f"cannot keep the {'offloaded' if self._maps_file else 'int4'} weights in {folder}, which "
                "cannot be written; choose another --weights-dir"
            )

    @property
    def most_offloaded(self) -> int:
        """The bytes that every rank could keep off its device."""
        return min(sum(one.values()) for one in self._offloadable())

    def all(self) -> list[Need]:
        return [*(self._on_gpus() if self._host.gpus else self._on_cpu()), *disk_needs(self._files())]

    def _on_cpu(self) -> Iterator[Need]:
        config, parts, reserve = self._config, Counter[str](), 0
        for number in self._stages:
            for rank in range(config.tensor_parallel_size):
                parts.update(self._parts_of(number, rank))
        if config.kv_cache_tokens is None:
            reserve = int(parts[self._cache_name] * (1 / sizing.cache_share_of_ram(config) - 1))
        if self._maps_file and is_in_ram(self._model.weights_folder):
            parts["offloaded weights, as --weights-dir is a tmpfs"] = self._mapped_bytes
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
            # A step is only estimated here. Weights that need no download may load, and have it measured.
            optional = 0 if self._model.downloads else parts.get("a step", 0)
            yield Need("device", place, parts, free, limit=limit, optional=optional)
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
        if self._calibrates:
            samples = self._calibration_bytes(stage) // ranks
            parts["calibrating them"] = max(0, samples - parts[self._cache_name])  # which comes after it
        if (draft := self._draft) and isinstance(draft.plan, ModelPlan) and (number, rank) == (self._last, 0):
            parts["the draft model"] = _weight_bytes(draft.plan.sharded(Shard()), draft.placement)
            pages = draft.plan.page_bytes(config.block_size, draft.placement.kv_formats)
            parts[self._cache_name] += blocks * sum(pages.values())
        if self._head and (number, rank) == (self._last, 0):
            head, own = self._head[1], head_placement(placement)
            parts["the draft head"] = head.weight_bytes(plan, own.quantization, own.dtype.itemsize)
            parts[self._cache_name] += blocks * head_block_bytes(head.own, config.block_size, own)
        if config.speculative == "mtp" and (number, rank) == (self._last, 0):
            parts["the prediction layer"], block_bytes = prediction_needs(plan, placement, config.block_size)
            parts[self._cache_name] += blocks * block_bytes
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

    @property
    def _mapped_bytes(self) -> int:
        """Of the files of a CPU's offloaded weights, which have the resident experts too."""
        ranks = self._offloadable() if self._maps_file else []
        return sum(max(self._offloaded, one["experts"]) for one in ranks)

    def _files(self) -> Iterator[Files]:
        model, folder = self._model, self._model.weights_folder
        # Other quantized weights are quick to make again, but may take the room of the offloaded ones first.
        is_optional = not (self._calibrates or self._maps_file)
        stored = sum(_stored_bytes(model, one, self._placement) for one in self._all_ranks())
        yield Files(model.checkpoint.folder, "the download", model.download_bytes)
        yield Files(folder, "quantized weights", stored, is_optional)
        yield Files(folder, "offloaded weights", self._mapped_bytes)
        if self._head:
            yield Files(self._head[0].folder, "the download", model.head_download_bytes)
        if draft := self._draft:
            yield Files(draft.checkpoint.folder, "the download", draft.download_bytes)
            stored = _stored_bytes(draft, draft.backbone, draft.placement)
            yield Files(folder, "quantized weights", stored, is_optional=True)

    def _offloadable(self) -> list[dict[MatrixKind, int]]:
        """For each rank."""
        formats = _formats(self._placement)
        return [one.offloadable(*formats) for one in self._all_ranks() if isinstance(one, ModelPlan)]

    def _all_ranks(self) -> list[ModelPlan | BertConfig]:
        ranks = range(self._config.tensor_parallel_size)
        return [self._rank_of(stage, rank) for stage in self._stages.values() for rank in ranks]

    def _rank_of(self, stage: ModelPlan | BertConfig, rank: int) -> ModelPlan | BertConfig:
        return (
            stage.sharded(Shard(rank, self._config.tensor_parallel_size))
            if isinstance(stage, ModelPlan)
            else stage
        )


def _formats(placement: Placement) -> tuple[Quantization, int, PublishedFormat | None]:
    return placement.quantization, placement.dtype.itemsize, placement.published


def _weight_bytes(plan: ModelPlan | BertConfig, placement: Placement) -> int:
    return plan.weight_bytes(*_formats(placement))


def _stored_bytes(model: PlannedModel, plan: ModelPlan | BertConfig, placement: Placement) -> int:
    """Of the quantized weights that are yet to be stored. Embeddings and published matrices are not."""
    if placement.quantization == "none" or model.has_stored(placement.quantization):
        return 0
    table, float_bytes = plan.vocab_size * plan.hidden_size, placement.dtype.itemsize
    if placement.quantization == model.own_format != "int8":
        return table  # the head
    unstored = placement.published and placement.published._replace(weight_bytes=0)
    return plan.weight_bytes(placement.quantization, float_bytes, unstored) - table * float_bytes
