"""Chooses and loads the drafter for speculative decoding."""

from msgspec.structs import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.speculation.draft_model import MOST_TO_READ, ModelDrafter
from saltgate.engine.speculation.drafter import Drafter
from saltgate.engine.speculation.lookup import NgramDrafter, SuffixDrafter


class DrafterSource:
    """Makes the drafter. It loads any draft model at once, as the KV cache gets the memory that is left."""

    def __init__(self, config: EngineConfig, target: ModelSource) -> None:
        self.block_bytes = 0
        self._config = config
        self._target = target
        self._draft: tuple[ModelSource, Decoder] | None = None
        if own := draft_config(config, target.placement.threads):
            source = ModelSource(own, target.placement.kernels)
            self._draft = source, source.load(min(source.context, target.context))
            self.block_bytes = sum(source.page_bytes.values())

    def drafter(self, target: ModelRunner, block_count: int) -> Drafter | None:
        placement = self._target.placement
        if not self._draft:
            # Only the C++ products are measured, and only there does a row not depend on the others.
            usual = "suffix" if placement.weight_format in placement.kernels.own_products else "off"
            kind = {"ngram": NgramDrafter, "suffix": SuffixDrafter}.get(self._config.speculative or usual)
            return kind() if kind else None
        source, model = self._draft
        counts = dict.fromkeys(model.plan.cache_kinds, block_count)
        sizes = target.block_size, target.vocab_size, self._target.most_sequences
        runner = ModelRunner(model, source.placement, counts, *sizes)
        runner.record_steps(MOST_TO_READ + 2 * self._target.most_sequences)
        return ModelDrafter(
            str(self._config.draft_model),
            runner,
            relative_size=model.plan.active_weights / target.model.plan.active_weights,
            free_rows=placement.free_rows,
        )


def draft_config(config: EngineConfig, threads: int) -> EngineConfig | None:
    """The settings of the draft model, if there is one. It shares a rank's `threads`."""
    if not (name := config.draft_model) or config.speculative == "off":
        return None
    quantization = "none" if config.quantization == "none" else None
    own = replace(config, model=name, quantization=quantization, max_model_len=None, cpu_offload_gb=0)
    own = replace(own, tensor_parallel_size=1, threads=threads)  # it is all on rank 0
    return replace(
        own, pipeline_parallel_size=1, pipeline_layer_partition=None, draft_model=None, speculative=None
    )
