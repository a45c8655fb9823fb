"""An EAGLE-3 head's config, in the `speculators` format or the original one. It imports no torch."""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.models.config import Count, CountOrZero, DecoderConfig, Json
from saltgate.engine.models.families.llama import Llama
from saltgate.engine.models.families.qwen import Qwen3
from saltgate.engine.models.layers.attention import WideInputAttention
from saltgate.engine.models.plan import ModelPlan

_FAMILIES: dict[str, type[DecoderConfig]] = {"llama": Llama, "qwen3": Qwen3}


class Verifier(msgspec.Struct, frozen=True):
    """The model that a head was trained for."""

    name_or_path: str | None = None
    architectures: list[str] | None = None


class _SpeculatorsConfig(msgspec.Struct, frozen=True):
    verifier: Verifier = Verifier()


class _EagleConfig(msgspec.Struct, frozen=True):
    """What SpecForge and ModelOpt add to the original format."""

    eagle_aux_hidden_state_layer_ids: list[CountOrZero] | None = None  # of the layers before the features
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False
    parallel_draft_step: Literal[1] = 1


class _LayerConfig(msgspec.Struct, frozen=True):
    model_type: Literal["llama", "qwen3"] = "qwen3"
    layer_types: list[Literal["full_attention", "sliding_attention"]] = []
    sliding_window: Count | None = None


class Eagle3Config(msgspec.Struct, frozen=True):
    """The keys of config.json that are not a layer's."""

    speculators_model_type: Literal["eagle3"] = "eagle3"
    speculators_config: _SpeculatorsConfig = _SpeculatorsConfig()
    transformer_layer_config: Json | None = None  # the original format has those keys at the top
    eagle_config: _EagleConfig = _EagleConfig()
    eagle_aux_hidden_state_layer_ids: list[CountOrZero] | None = None
    draft_vocab_size: Count | None = None
    target_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class Eagle3Plan:
    """A head's settings, and its `own` layers and vocabulary."""

    config: Eagle3Config
    own: ModelPlan
    target_vocab_size: int
    target_hidden_size: int

    def feature_layers(self, target: ModelPlan) -> tuple[int, ...]:
        count, config = len(target.layers), self.config
        following = [one + 1 for one in config.eagle_config.eagle_aux_hidden_state_layer_ids or ()]
        return tuple(
            sorted(config.eagle_aux_hidden_state_layer_ids or following or (2, count // 2, count - 3))
        )

    def why_not_for(self, target: ModelPlan) -> str | None:
        """The reason why it cannot read that model, or `None` if it can."""
        if self.target_hidden_size != target.hidden_size:
            return (
                f"it reads states of size {self.target_hidden_size}, and the model's are {target.hidden_size}"
            )
        if self.target_vocab_size != target.vocab_size:
            return (
                f"it is for a vocabulary of {self.target_vocab_size}, and the model's is {target.vocab_size}"
            )
        layers, count = self.feature_layers(target), len(target.layers)
        if len(set(layers)) < len(layers) or layers[0] < 0 or layers[-1] > count:
            return f"it reads layers {', '.join(map(str, layers))}, and the model has {count}"
        return None

    def weight_bytes(self, target: ModelPlan, quantization: str, float_bytes: int) -> int:
        """The most memory that it takes, which is with embeddings of its own."""
        own, features = self.own, len(self.feature_layers(target)) * self.target_hidden_size
        projection = features * own.hidden_size * (float_bytes if quantization == "none" else 1)
        embeddings = (self.target_vocab_size - own.vocab_size) * own.hidden_size * float_bytes
        return own.weight_bytes(quantization, float_bytes) + projection + embeddings


def is_head(checkpoint: Checkpoint) -> bool:
    """Whether it is a draft head of any kind, and not a model that runs by itself."""
    config = checkpoint.read_json("config.json")
    is_named = "eagle" in str(config.get("architectures")).lower()
    return is_named or bool(config.keys() & {"speculators_model_type", "draft_vocab_size", "eagle_config"})


def read_eagle3_plan(checkpoint: Checkpoint) -> Eagle3Plan:
    given = _without_nulls(checkpoint.read_json("config.json"))
    try:
        config = msgspec.convert(given, Eagle3Config)
        layers = _layers(_without_nulls(config.transformer_layer_config or _original_layer(given)))
        if config.norm_before_fc and config.fc_norm:
            raise ValueError("norm_before_fc and fc_norm exclude each other")
        vocab_size = config.target_vocab_size or layers.vocab_size
        if (config.draft_vocab_size or 0) > vocab_size:
            raise ValueError("draft_vocab_size is larger than vocab_size")
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(
            f"config.json in {checkpoint.folder} is not that of a supported EAGLE-3 head: {error}"
        ) from error
    own = replace(layers, vocab_size=config.draft_vocab_size or vocab_size, ties_head=False)
    return Eagle3Plan(config, own, vocab_size, config.target_hidden_size or own.hidden_size)


def _original_layer(given: Json) -> Json:
    """In that format the architecture names the kind of layer, and `model_type` may be the target's."""
    return given | {"model_type": "llama"} if "Llama" in str(given.get("architectures")) else given


def _layers(given: Json) -> ModelPlan:
    settings = msgspec.convert(given, _LayerConfig)
    family = _FAMILIES[settings.model_type]
    config = msgspec.convert(family.normalized(given), family)
    layers = []
    for index in range(config.num_hidden_layers):
        slides = config.is_of_type(index, "sliding_attention", settings.layer_types or None, otherwise=False)
        attention = replace(config.attention(index), window=settings.sliding_window if slides else None)
        mixer = attention if index else WideInputAttention(**vars(attention))
        layers.append(replace(config.layer(index), mixer=mixer))
    return replace(config.plan(), layers=tuple(layers))


def _without_nulls(config: Json) -> Json:
    return {name: value for name, value in config.items() if value is not None}
