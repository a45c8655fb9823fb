"""Chooses and loads the drafter for speculative decoding."""

import logging

from msgspec.structs import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.loading.heads import head_block_bytes, head_placement
from saltgate.engine.loading.prediction import load_prediction, predicts_by_default
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.models.heads.base import DraftHead
from saltgate.engine.models.heads.eagle3 import Eagle3Head
from saltgate.engine.models.heads.published import head_for, locate_draft
from saltgate.engine.runtime.head_runner import HeadRunner
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.speculation.draft_head import HeadDrafter
from saltgate.engine.speculation.draft_model import ModelDrafter
from saltgate.engine.speculation.drafter import Drafter
from saltgate.engine.speculation.lookup import NgramDrafter, SuffixDrafter
from saltgate.engine.speculation.reading import MOST_TO_READ
from saltgate.engine.speculation.speculator import Speculator
from saltgate.engine.weights.store import WeightStore, weights_folder

_log = logging.getLogger(__name__)


class DrafterSource:
    """Makes the speculator. Its weights load before the KV cache is sized, which gets the memory left."""

    def __init__(self, config: EngineConfig, target: ModelSource) -> None:
        self.block_bytes = 0
        self._config = config
        self._target = target
        self._eagle3 = head_for(config, target.checkpoint)
        self._draft: tuple[ModelSource, Decoder] | None = None
        self._head: DraftHead | None = None
        self._head_description = ""
        if not self._eagle3 and (own := draft_config(config, target.placement.threads)):
            source = ModelSource(own, target.placement.kernels)
            self._draft = source, source.load(min(source.context, target.context))
            self.block_bytes = sum(source.page_bytes.values())

    def attach(self, model: Decoder) -> None:
        """Loads any head for the target's `model`, and has that give the features which the head reads."""
        config, placement = self._config, head_placement(self._target.placement)
        if self._eagle3 and config.draft_model:
            checkpoint = locate_draft(config.draft_model)
            store = WeightStore(weights_folder(config), checkpoint)
            with placement.kernels.loading():
                self._head = Eagle3Head(self._eagle3[1], checkpoint, model, placement, store)
            self._head_description = f"EAGLE-3 speculation with {config.draft_model}"
        elif config.speculative == "mtp" or predicts_by_default(config, self._target):
            self._head, self._head_description = self._prediction(model), "MTP speculation"
        if self._head:
            model.feature_layers = self._head.feature_layers
            self.block_bytes = head_block_bytes(self._head.plan, config.block_size, placement)

    def speculator(self, target: ModelRunner, block_count: int) -> Speculator | None:
        costs = self._target.placement.free_rows, target.model.plan.unshared_weights
        if self._head:
            return Speculator(self._head_drafter(self._head, target, block_count), *costs, SuffixDrafter())
        drafter = self._model_drafter(*self._draft, target, block_count) if self._draft else self._lookup()
        return Speculator(drafter, *costs) if drafter else None

    @property
    def _token_budget(self) -> int:
        return MOST_TO_READ + 2 * self._target.most_sequences

    def _prediction(self, model: Decoder) -> DraftHead | None:
        try:
            return load_prediction(self._target, model)
        except ModelError as error:
            if self._config.speculative:
                raise
            # Quantizers often keep only a part of the layer, and the model does not need it.
            _log.warning("The layer for multi-token prediction is not used: %s", error)
            return None

    def _lookup(self) -> Drafter | None:
        placement = self._target.placement
        # Only the C++ products are measured, and only there does a row not depend on the others.
        usual = "suffix" if placement.weight_format in placement.kernels.own_products else "off"
        kind = {"ngram": NgramDrafter, "suffix": SuffixDrafter}.get(self._config.speculative or usual)
        return kind() if kind else None

    def _model_drafter(
        self, source: ModelSource, model: Decoder, target: ModelRunner, block_count: int
    ) -> Drafter:
        counts = dict.fromkeys(model.plan.cache_kinds, block_count)
        sizes = target.block_size, target.vocab_size, self._target.most_sequences
        runner = ModelRunner(model, source.placement, counts, *sizes)
        runner.record_steps(self._token_budget)
        return ModelDrafter(
            str(self._config.draft_model),
            runner,
            relative_size=model.plan.active_weights / target.model.plan.active_weights,
            free_rows=self._target.placement.free_rows,
        )

    def _head_drafter(self, head: DraftHead, target: ModelRunner, block_count: int) -> Drafter:
        placement = self._target.placement
        runner = HeadRunner(
            head,
            head_placement(placement),
            blocks=block_count,
            block_size=target.block_size,
            max_length=target.model.max_length,
            most_sequences=self._target.most_sequences,
        )
        runner.record_steps(self._token_budget)
        drafter = HeadDrafter(self._head_description, runner, target, placement.free_rows)
        target.on_states = drafter.computed
        return drafter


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
