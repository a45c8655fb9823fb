"""A model with its settings, as far as it is known without its weights."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from saltgate.engine.checkpoints.checkpoint import Checkpoint, local_path
from saltgate.engine.config import EngineConfig, Quantization
from saltgate.engine.devices.placement import Placement
from saltgate.engine.devices.quantization import OwnFormat, weight_formats
from saltgate.engine.errors import ModelError
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.loading.drafters import draft_config
from saltgate.engine.loading.prediction import check_predicts
from saltgate.engine.models.families import locate_model
from saltgate.engine.models.heads.eagle3_plan import Eagle3Plan
from saltgate.engine.models.heads.published import head_for
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.plans import Plan, config_for, locate, plan_of, tokenizer_of
from saltgate.engine.pooling.bert import BertConfig
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.engine.weights.schemes import own_format, read_scheme
from saltgate.engine.weights.store import WeightStore, weights_folder


@dataclass
class PlannedModel:
    """Making one raises `ModelError` for a model or settings that no amount of memory would help."""

    config: EngineConfig
    checkpoint: Checkpoint
    plan: Plan
    kernels: Kernels | None = None
    _placements: dict[Quantization | None, Placement] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.config = config_for(self.plan, self.config, own=())
        if self.config.speculative == "mtp" and isinstance(self.plan, ModelPlan):
            check_predicts(self.checkpoint, self.plan)
        self.placement = self._placements[self.config.quantization] = self._choose(self.config)
        self.kernels = self.placement.kernels

    @classmethod
    def of(
        cls, config: EngineConfig, checkpoint: Checkpoint | None = None, kernels: Kernels | None = None
    ) -> Self:
        """It may download the model's small files."""
        checkpoint = checkpoint or locate(config.model, weights=False)
        return cls(config, checkpoint, plan_of(checkpoint), kernels)

    def checked(self) -> Self:
        """Raises `ModelError` for a tokenizer that would be refused only after a download or a load."""
        if self.draft:  # to know that, any head is checked
            self._check_drafter(self.draft)
        elif self.download_bytes:
            tokenizer_of(self.checkpoint)
        return self

    def _check_drafter(self, draft: "PlannedModel") -> None:
        name, own, its = draft.config.model, Tokenizer(self.checkpoint), Tokenizer(draft.checkpoint)
        wanted = min(self.backbone.vocab_size, own.vocab_size)
        if not its.has_tokens_of(own) or min(draft.backbone.vocab_size, its.vocab_size) < wanted:
            raise ModelError(f"{name} cannot draft for {self.config.model}: their tokenizers differ")
        if isinstance(draft.plan, ModelPlan) and "state" in draft.plan.cache_kinds:
            raise ModelError(
                f"{name} cannot draft, as it has recurrent layers; use --speculative suffix instead"
            )

    @cached_property
    def draft(self) -> "PlannedModel | None":
        if not self.head and (own := draft_config(self.config, self.placement.threads)):
            return PlannedModel.of(own, locate_model(own.model, weights=False), self.kernels)
        return None

    @cached_property
    def head(self) -> tuple[Checkpoint, Eagle3Plan] | None:
        return head_for(self.config, self.checkpoint)

    @cached_property
    def head_download_bytes(self) -> int:
        """An estimate for the weights of a head that are yet to be fetched."""
        if not (self.head and isinstance(self.plan, ModelPlan)):
            return 0
        checkpoint, plan = self.head
        is_here = local_path(str(self.config.draft_model)).is_dir() or checkpoint.has_weights
        return 0 if is_here else plan.weight_bytes(self.plan, "none", 2)

    @cached_property
    def backbone(self) -> ModelPlan | BertConfig:
        return self.plan if isinstance(self.plan, ModelPlan) else self.plan.backbone

    @cached_property
    def own_format(self) -> OwnFormat | None:
        """The format that suits its checkpoint, if that is quantized already."""
        return own_format(scheme) if (scheme := read_scheme(self.checkpoint)) else None

    @cached_property
    def download_bytes(self) -> int:
        """Of the weights that are yet to be fetched. Without an index of them, it is an estimate."""
        if local_path(self.config.model).is_dir() or self.checkpoint.has_weights:
            return 0
        quantization, published = weight_formats(None, self.own_format, is_gpu=True)  # which changes none
        estimate = self.plan.weight_bytes(quantization, 4 if self.plan.dtype == "float32" else 2, published)
        whole = self.checkpoint.indexed_bytes or estimate
        return max(
            1, whole - sum(one.stat().st_size for one in self.checkpoint.weight_files() if one.exists())
        )

    @property
    def downloads(self) -> bool:
        return bool(
            self.download_bytes or self.head_download_bytes or (self.draft and self.draft.download_bytes)
        )

    @property
    def weights_folder(self) -> Path:
        return weights_folder(self.config)

    @cached_property
    def has_int4(self) -> bool:
        """Whether int4 weights were published or have been calibrated."""
        return self.own_format == "int4" or self.has_stored("int4")

    def has_stored(self, quantization: Quantization) -> bool:
        """Whether an earlier start has stored weights of that format."""
        checkpoint = self.checkpoint
        return checkpoint.has_weights and WeightStore(self.weights_folder, checkpoint).has_any(quantization)

    def placement_with(self, quantization: Quantization | None) -> Placement:
        """Its formats with another `quantization`. They do not depend on how it is split."""
        if quantization not in self._placements:
            self._placements[quantization] = self._choose(replace(self.config, quantization=quantization))
        return self._placements[quantization]

    def _choose(self, config: EngineConfig) -> Placement:
        overflows = isinstance(self.backbone, ModelPlan) and self.backbone.overflows_float16
        return Placement.choose(
            config, self.plan.dtype, self.own_format, self.kernels, overflows_float16=overflows
        )
