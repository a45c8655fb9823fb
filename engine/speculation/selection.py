from msgspec.structs import replace

from engine import sizing
from engine.config import EngineConfig, Speculative
from engine.errors import ModelError
from engine.models.decoder import Decoder
from engine.runner import ModelRunner
from engine.source import ModelSource
from engine.speculation.draft_model import ModelDrafter
from engine.speculation.drafter import Drafter
from engine.speculation.lookup import NgramDrafter, SuffixDrafter


class DrafterSource:
    """Making one loads the draft model, if any, since the KV cache is sized from the memory that is left."""

    def __init__(self, config: EngineConfig, target: ModelSource) -> None:
        self.block_bytes = 0
        self._config = config
        self._target = target
        self._draft: tuple[ModelSource, Decoder] | None = None
        if config.draft_model and config.speculative != "off":
            source = _draft_source(config, config.draft_model, target)
            self._draft = source, source.load(min(source.context, target.context))
            self.block_bytes = sum(
                sizing.page_bytes(source.plan, source.placement, config.block_size).values()
            )

    def drafter(self, target: ModelRunner, block_count: int) -> Drafter | None:
        if not self._draft:
            return {"off": lambda: None, "ngram": NgramDrafter, "suffix": SuffixDrafter}[self._choice()]()
        source, model = self._draft
        runner = ModelRunner(
            model,
            source.placement,
            page_counts=dict.fromkeys(model.plan.cache_kinds, block_count),
            block_size=target.block_size,
            vocab_size=target.vocab_size,
        )
        return ModelDrafter(
            str(self._config.draft_model),
            runner,
            relative_size=model.plan.active_weights / target.model.plan.active_weights,
            free_rows=self._target.placement.free_rows,
        )

    def _choice(self) -> Speculative:
        # Only the C++ products are measured, and only there does a row not depend on the others.
        placement = self._target.placement
        return self._config.speculative or (
            "suffix" if placement.weight_format in placement.kernels.own_products else "off"
        )


def _draft_source(config: EngineConfig, name: str, target: ModelSource) -> ModelSource:
    quantization = "none" if config.quantization == "none" else None
    own = replace(config, model=name, quantization=quantization, max_model_len=None)
    own = replace(own, tensor_parallel_size=1, threads=target.placement.threads)  # it is all on rank 0
    source = ModelSource(own, target.placement.kernels)
    if not source.tokenizer.has_tokens_of(target.tokenizer) or source.vocab_size < target.vocab_size:
        raise ModelError(f"{name} cannot draft for {config.model}: their tokenizers differ")
    if "state" in source.plan.cache_kinds:
        raise ModelError(f"{name} cannot draft, as it has recurrent layers; use --speculative suffix instead")
    return source
