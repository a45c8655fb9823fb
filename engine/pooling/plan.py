"""What an embedding or reranking model is made of, as sentence-transformers reads it. Without torch."""

from dataclasses import dataclass

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.checkpoints.modules import (
    ENCODER_TYPES,
    MODEL_SETTINGS_FILE,
    MODULES_FILE,
    TEXT_SETTINGS_FILES,
    ModelKind,
    Module,
    architecture_of,
)
from saltgate.engine.devices.quantization import OwnFormat
from saltgate.engine.formats.sizes import PublishedFormat
from saltgate.engine.models.config import Json
from saltgate.engine.models.families import FAMILIES, read_plan
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.pooling.bert import BertConfig
from saltgate.engine.pooling.modules import (
    Classifier,
    Dense,
    ModelSettings,
    Normalize,
    Pooling,
    TextSettings,
    activation_name,
    converted,
    read_dense,
    read_pooling,
    unsupported,
)
from saltgate.engine.weights.schemes import own_format, read_scheme

Step = Dense | Normalize | Classifier

_CONFIG = "config.json"
_WITHOUT_A_TASK = ("Model", "ForMaskedLM", "ForPreTraining")  # endings of architectures


@dataclass(frozen=True, kw_only=True)
class PoolingPlan:
    """A `backbone` gives each token a state, `pooling` makes one vector of those, and `steps` follow."""

    kind: ModelKind
    backbone: BertConfig | ModelPlan
    pooling: Pooling
    steps: tuple[Step, ...]
    dimensions: int  # of the result, which is 1 for a score
    max_length: int
    prompt: str  # goes before every text, or before the first of a pair
    lowercases: bool
    published_format: OwnFormat | None  # that suits a checkpoint which is quantized already

    @property
    def dtype(self) -> str:
        return self.backbone.dtype

    @property
    def layer_count(self) -> int:
        backbone = self.backbone
        return backbone.num_hidden_layers if isinstance(backbone, BertConfig) else len(backbone.layers)

    def weight_bytes(
        self, quantization: str, float_bytes: int, published: PublishedFormat | None = None
    ) -> int:
        return self.backbone.weight_bytes(quantization, float_bytes, published)


def read_pooling_plan(checkpoint: Checkpoint) -> PoolingPlan:
    """Raises `ModelError`, which names the part that cannot be served. It reads no weights."""
    checkpoint.require(checkpoint.folder / _CONFIG)
    config, modules, kind = checkpoint.read_json(_CONFIG), checkpoint.modules, checkpoint.kind
    settings, text = _settings(checkpoint) if modules else (ModelSettings(), TextSettings())
    backbone = _backbone(checkpoint, config)
    if modules and (modules[0].name, modules[0].path) != ("Transformer", ""):
        cause = (
            f"it begins with {modules[0].name} in {modules[0].path!r}, not a Transformer in its own folder"
        )
        raise unsupported(checkpoint, MODULES_FILE, cause)
    if kind == "reranking":
        pooling, steps, width = Pooling(("cls",)), [_classifier(checkpoint, config, settings)], 1
    else:
        pooling, steps = _embedding_modules(checkpoint, config, modules[1:])
        width = _width_after(checkpoint, steps, len(pooling.modes) * backbone.hidden_size)
    length = text.max_seq_length or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    return PoolingPlan(
        kind=kind,
        backbone=backbone,
        pooling=pooling,
        steps=tuple(steps),
        dimensions=min(width, settings.truncate_dim or width),
        max_length=min(length, backbone.positions) if isinstance(length, int) else backbone.positions,
        prompt=settings.prompt,
        lowercases=text.do_lower_case,
        published_format=own_format(scheme) if (scheme := read_scheme(checkpoint)) else None,
    )


def _settings(checkpoint: Checkpoint) -> tuple[ModelSettings, TextSettings]:
    text_file = next(filter(checkpoint.read_json, TEXT_SETTINGS_FILES), TEXT_SETTINGS_FILES[0])
    return (
        converted(checkpoint.read_json(MODEL_SETTINGS_FILE), ModelSettings, checkpoint, MODEL_SETTINGS_FILE),
        converted(checkpoint.read_json(text_file), TextSettings, checkpoint, text_file),
    )


def _backbone(checkpoint: Checkpoint, config: Json) -> BertConfig | ModelPlan:
    model_type, decoders = str(config.get("model_type")), FAMILIES if checkpoint.kind == "embedding" else {}
    if model_type not in (known := [*ENCODER_TYPES, *decoders]):
        cause = f"its model_type is {model_type!r}, and {checkpoint.kind} takes {', '.join(sorted(known))}"
        raise unsupported(checkpoint, _CONFIG, cause)
    if "AutoModel" in str(config.get("auto_map")):
        raise unsupported(checkpoint, _CONFIG, "auto_map names the checkpoint's own code, which is never run")
    if model_type in ENCODER_TYPES:
        return converted({"dtype": config.get("torch_dtype")} | config, BertConfig, checkpoint, _CONFIG)
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise unsupported(checkpoint, _CONFIG, "it is a decoder with bidirectional attention")
    if "state" in (plan := read_plan(checkpoint)).cache_kinds:
        raise unsupported(checkpoint, _CONFIG, "it is an embedding model with recurrent layers")
    return plan


def _classifier(checkpoint: Checkpoint, config: Json, settings: ModelSettings) -> Step:
    for module in checkpoint.modules[1:]:
        raise unsupported(checkpoint, MODULES_FILE, f"it is a cross-encoder with a {module.name} module")
    if not (architecture := architecture_of(config)).endswith("ForSequenceClassification"):
        raise unsupported(checkpoint, _CONFIG, f"{architecture} has no head that gives a score")
    labels = config.get("id2label")
    if (count := config.get("num_labels", len(labels) if isinstance(labels, dict) else 2)) != 1:
        raise unsupported(checkpoint, _CONFIG, f"it classifies into {count} labels, and a reranker has one")
    own = config.get("sentence_transformers")
    activation = (
        settings.activation_fn
        or (own.get("activation_fn") if isinstance(own, dict) else None)
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    return converted({"activation": activation_name(activation)}, Classifier, checkpoint, _CONFIG)


def _embedding_modules(
    checkpoint: Checkpoint, config: Json, modules: list[Module]
) -> tuple[Pooling, list[Step]]:
    if not checkpoint.modules:
        if (architecture := architecture_of(config)) and not architecture.endswith(_WITHOUT_A_TASK):
            raise unsupported(checkpoint, _CONFIG, f"{architecture} neither embeds nor reranks")
        return Pooling(("mean",)), []
    if not modules or modules[0].name != "Pooling":
        found = modules[0].name if modules else "nothing"
        raise unsupported(checkpoint, MODULES_FILE, f"{found} follows its Transformer, and not Pooling")
    steps = [_step(checkpoint, module) for module in modules[1:] if module.name != "Dropout"]
    return read_pooling(checkpoint, modules[0].config_file), steps


def _step(checkpoint: Checkpoint, module: Module) -> Step:
    if module.name == "Dense":
        return read_dense(checkpoint, module.config_file, module.weight_file)
    if module.name == "Normalize":
        return converted(checkpoint.read_json(module.config_file), Normalize, checkpoint, module.config_file)
    cause = f"it has a {module.name} module, and only Dense and Normalize may follow Pooling"
    raise unsupported(checkpoint, MODULES_FILE, cause)


def _width_after(checkpoint: Checkpoint, steps: list[Step], width: int) -> int:
    for dense in (one for one in steps if isinstance(one, Dense)):
        if dense.in_features != width:
            cause = f"a Dense module has {dense.in_features} in_features, but is given {width}"
            raise unsupported(checkpoint, MODULES_FILE, cause)
        width = dense.out_features
    return width
