"""The list of modules in a checkpoint of sentence-transformers, and a checkpoint's kind."""

from pathlib import Path, PurePosixPath
from typing import Any, Literal

import msgspec

from saltgate.engine.errors import ModelError

ModelKind = Literal["generation", "embedding", "reranking"]

MODULES_FILE = "modules.json"
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
TEXT_SETTINGS_FILES = [f"sentence_{one}_config.json" for one in ("bert", "roberta", "xlm-roberta")]
ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")


class Module(msgspec.Struct, frozen=True):
    """An entry of modules.json: a Python class, which is never imported, and the folder of its files."""

    type: str
    path: str = ""

    def __post_init__(self) -> None:
        if PurePosixPath(self.path).is_absolute() or ".." in PurePosixPath(self.path).parts:
            raise ValueError(f"the path {self.path!r} is outside the checkpoint")

    @property
    def name(self) -> str:
        """The library's own classes go by their last name, since its versions keep them in other places."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    @property
    def config_file(self) -> str:
        return str(PurePosixPath(self.path, "config.json"))

    @property
    def weight_file(self) -> str:
        return str(PurePosixPath(self.path, "model.safetensors"))


def read_modules(folder: Path) -> list[Module]:
    """The modules in order, or none if the checkpoint was saved by transformers alone."""
    try:
        return msgspec.json.decode((folder / MODULES_FILE).read_text("utf-8-sig"), type=list[Module])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ModelError(f"cannot read {folder / MODULES_FILE}: {error}") from error


def architecture_of(config: dict[str, Any]) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if listed and isinstance(listed, list) else ""


def kind_of(config: dict[str, Any], modules: list[Module], model_settings: dict[str, Any]) -> ModelKind:
    if modules:
        return "reranking" if model_settings.get("model_type") == "CrossEncoder" else "embedding"
    if architecture_of(config).endswith("ForSequenceClassification"):
        return "reranking"
    return "embedding" if config.get("model_type") in ENCODER_TYPES else "generation"
