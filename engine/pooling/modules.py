"""The settings of sentence-transformers' modules. A value outside its type is refused by name."""

from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.models.config import Count, Json

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ActivationName = Literal["Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"]

_Settings = TypeVar("_Settings", bound=Struct)
_SentenceEmbedding = Literal["sentence_embedding"]

# Earlier versions have a flag for each mode, and join the results in this order.
_MODES_BY_FLAG: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class ModelSettings(Struct, frozen=True):
    """config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None

    @property
    def prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "") or ""


class TextSettings(Struct, frozen=True):
    """sentence_bert_config.json, which belongs to the Transformer module."""

    max_seq_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] = {}
    tokenizer_name_or_path: None = None

    def __post_init__(self) -> None:
        if others := self.modality_config.keys() - {"text"}:
            raise ValueError(f"modality_config has {min(others)!r}, and only plain text is read")
        if self.processing_kwargs:
            raise ValueError("it has processing_kwargs")


class Pooling(Struct, frozen=True):
    """Makes one vector of an input's tokens. The results of several modes lie side by side."""

    modes: tuple[PoolingMode, ...]
    include_prompt: bool = True


class Dense(Struct, frozen=True, kw_only=True):
    """A layer after the pooling, with the file that holds its weights."""

    weight_file: str
    in_features: Count
    out_features: Count
    activation: ActivationName
    bias: bool = True
    use_residual: bool = False
    module_input_name: _SentenceEmbedding = "sentence_embedding"
    module_output_name: _SentenceEmbedding = "sentence_embedding"


class Normalize(Struct, frozen=True):
    module_input_name: _SentenceEmbedding = "sentence_embedding"
    module_output_name: _SentenceEmbedding = "sentence_embedding"


class Classifier(Struct, frozen=True):
    """A cross-encoder's head, from the first token to one score."""

    activation: ActivationName


def read_pooling(checkpoint: Checkpoint, file: str) -> Pooling:
    checkpoint.require(checkpoint.folder / file)
    given = checkpoint.read_json(file)
    modes = given.get("pooling_mode") or [mode for flag, mode in _MODES_BY_FLAG.items() if given.get(flag)]
    listed = [modes] if isinstance(modes, str) else modes or ["mean"]
    return converted(given | {"modes": listed}, Pooling, checkpoint, file)


def read_dense(checkpoint: Checkpoint, file: str, weight_file: str) -> Dense:
    checkpoint.require(checkpoint.folder / file)
    given = checkpoint.read_json(file)
    activation = activation_name(given.get("activation_function", "torch.nn.Tanh"))
    return converted(given | {"activation": activation, "weight_file": weight_file}, Dense, checkpoint, file)


def activation_name(python_class: object) -> str:
    """The last name of one of torch's classes. Any other keeps its whole name, by which it is refused."""
    name = str(python_class)
    return name.rpartition(".")[2] if name.startswith("torch.") else name


def converted(given: Json, form: type[_Settings], checkpoint: Checkpoint, file: str) -> _Settings:
    """The settings that were `given` in a checkpoint's `file`, where a null stands for the default."""
    try:
        return msgspec.convert({name: value for name, value in given.items() if value is not None}, form)
    except msgspec.ValidationError as error:
        raise unsupported(checkpoint, file, str(error)) from error


def unsupported(checkpoint: Checkpoint, file: str, cause: str) -> ModelError:
    return ModelError(
        f"{file} in {checkpoint.folder} is not supported: {cause}; choose another model, or serve this "
        "one as an --upstream"
    )
