"""Finds and reads a model's files. Nothing in them is run as code."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from saltgate.engine.checkpoints.hub import HubRepository
from saltgate.engine.checkpoints.modules import (
    MODEL_SETTINGS_FILE,
    MODULES_FILE,
    TEXT_SETTINGS_FILES,
    ModelKind,
    Module,
    kind_of,
    read_modules,
)
from saltgate.engine.errors import ModelError

_WEIGHT_INDEX = "model.safetensors.index.json"
OLD_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # of early AutoGPTQ and AutoAWQ
MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's checkpoints name their quantization
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TIKTOKEN_FILE = "tiktoken.model"  # Kimi K2 has it instead of tokenizer.json
_SMALL_FILES = [
    "config.json",
    *OLD_QUANTIZATION_FILES,
    MODELOPT_FILE,
    *TEMPLATE_FILES.values(),
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    _WEIGHT_INDEX,
    MODULES_FILE,
]
_PREDICTING = re.compile(r"(.+\.)eh_proj\.|(mtp\.).+\.experts\.")  # DeepSeek's and Qwen's

_log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def locate(cls, model: str, *, weights: bool = True, check: Callable[[Self], object] = id) -> Self:
        """Open the folder `model`, or the hub's model `id` or `id@revision`, which is downloaded if need be.

        Without `weights`, it need only have a tokenizer. `check` may refuse it before they are downloaded.
        """
        folder = local_path(model)
        if folder.is_dir():
            check(found := cls(folder.resolve()))
            return found._complete(weights)
        if _is_path(model):
            raise ModelError(f"{model} is not a folder; give a hub id or a folder that holds config.json")
        repository = HubRepository.parse(model)
        if cached := repository.cached_folder("tokenizer.json") or repository.cached_folder(TIKTOKEN_FILE):
            with suppress(ModelError):
                (found := cls(cached))._ask_for_modules(repository)
                check(found)
                return found._complete(weights)
        return cls._download(repository, weights, check)

    @classmethod
    def locate_config(cls, model: str, *, offline: bool = False) -> Self | None:
        """The folder with a model's config.json, if there is one. No other file is downloaded."""
        if _is_path(model):
            return cls(folder.resolve()) if (folder := local_path(model)).is_dir() else None
        repository = HubRepository.parse(model)
        if cached := repository.cached_folder("config.json"):
            return cls(cached)
        return None if offline else next(map(cls, repository.fetch(["config.json"])), None)

    def with_weights(self, model: str) -> Self:
        """Completes what `locate_config` found for `model`, which needs no tokenizer."""
        if not (_is_path(model) or self.has_weights):
            same = HubRepository(HubRepository.parse(model).id, self.folder.name)
            same.fetch([_WEIGHT_INDEX])
            same.fetch([file.name for file in self.weight_files()], with_progress=True)
        if not self.has_weights:
            raise ModelError(
                f"{model} has no safetensors weights, and no other kind is read; convert a pytorch_model.bin "
                "to model.safetensors"
            )
        return self

    @classmethod
    def _download(cls, repository: HubRepository, weights: bool, check: Callable[[Self], object]) -> Self:
        folders = repository.fetch(_SMALL_FILES)
        for folder in list(folders):
            folders |= repository.fetch(cls(folder)._module_settings())
        # Last, so that a download which was cut short is never taken for a whole one.
        folders |= repository.fetch(["tokenizer.json"]) or repository.fetch([TIKTOKEN_FILE])
        if not folders:
            raise ModelError(f"{repository} is neither a folder nor a model on the hub")
        if len(folders) == 1:
            check(found := cls(*folders))
            files = [*found._module_weights(), *found.weight_files()] if weights else []
            names = [str(file.relative_to(found.folder)) for file in files]
            folders |= repository.fetch(names, with_progress=True)
        if len(folders) > 1:
            raise ModelError(
                f"{repository} changed during its download; start again, or pin it as {repository.id}@COMMIT"
            )
        if weights and not any(map(Path.exists, found.weight_files())):
            raise ModelError(f"{repository} has no safetensors weights, and no other kind is read")
        return found._complete(weights)

    def _ask_for_modules(self, repository: HubRepository) -> None:
        """Another library may have filled the cache without the files that say how the model pools."""
        same = HubRepository(repository.id, self.folder.name)
        if self.kind == "generation" or self.modules or same.is_known_to_lack(MODULES_FILE):
            return
        try:
            same.fetch([MODULES_FILE])
            same.fetch(self._module_settings())
        except ModelError as error:
            _log.warning("%s is taken to have no %s: %s", repository, MODULES_FILE, error)

    @property
    def modules(self) -> list[Module]:
        return read_modules(self.folder)

    @property
    def kind(self) -> ModelKind:
        """What the model is for, which says nothing of whether it can be served."""
        return kind_of(self.read_json("config.json"), self.modules, self.read_json(MODEL_SETTINGS_FILE))

    @property
    def name(self) -> str:
        """A name for people to know the model by. In the hub's cache, its folder is named after a commit."""
        is_from_hub = self.folder.parent.name == "snapshots"
        return self.folder.parents[1].name.removeprefix("models--") if is_from_hub else self.folder.name

    @property
    def tokenizer_file(self) -> Path:
        usual, ranks = self.folder / "tokenizer.json", self.folder / TIKTOKEN_FILE
        return ranks if ranks.is_file() and not usual.is_file() else usual

    def read_text(self, name: str) -> str:
        """A file's text. The hub's files are UTF-8, to which an editor may have added a byte order mark."""
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.folder / name}: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the checkpoint has no such file."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.folder / name}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.folder / name} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """Those of the model itself, without any that only multi-token prediction with experts needs."""
        index = self._index()
        predicting = _prediction_prefixes(index)
        shards = {file for tensor, file in index.items() if not tensor.startswith(predicting)}
        if not shards and len(present := list(self.folder.glob("*.safetensors"))) == 1:
            return present  # AutoGPTQ names it after its settings
        return [self.folder / name for name in sorted(shards or ["model.safetensors"])]

    def files_with(self, *prefixes: str) -> list[Path]:
        """The files with tensors whose names begin so. One that is yet to be fetched may have any."""
        if index := self._index():
            names = {file for tensor, file in index.items() if tensor.startswith(prefixes)}
            return [self.folder / name for name in sorted(names)]
        return [one for one in self.weight_files() if not one.exists() or _has_tensor(one, prefixes)]

    def fetch(self, files: list[Path]) -> None:
        """Downloads those of its `files` that are missing, if it is in the hub's cache."""
        missing = [str(one.relative_to(self.folder)) for one in files if not one.exists()]
        if missing and (repository := HubRepository.cached_in(self.folder)):
            repository.fetch(missing, with_progress=True)
        self.require(*files)

    def _index(self) -> dict[str, str]:
        """Each tensor's file, if there are several."""
        index: dict[str, str] = self.read_json(_WEIGHT_INDEX).get("weight_map", {})
        return index

    @property
    def has_weights(self) -> bool:
        return all(map(Path.is_file, self.weight_files() + self._module_weights()))

    @property
    def indexed_bytes(self) -> int | None:
        """The size of all the weights, if it has an index that gives it."""
        metadata = self.read_json(_WEIGHT_INDEX).get("metadata")
        size = metadata.get("total_size") if isinstance(metadata, dict) else None
        return int(size) if isinstance(size, int | float) else None

    def _module_settings(self) -> list[str]:
        own = [module.config_file for module in self.modules if module.path]
        return [MODEL_SETTINGS_FILE, *TEXT_SETTINGS_FILES, *own] if self.modules else []

    def _module_weights(self) -> list[Path]:
        return [self.folder / module.weight_file for module in self.modules if module.name == "Dense"]

    def stamp(self) -> str:
        """A cheap hash, of sizes and times, that changes whenever the config or the weights do."""
        files = [path.stat() for path in self._defining_files()]
        times = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in files]
        return hashlib.sha256(repr(times).encode()).hexdigest()

    def fingerprint(self, sha256_of: Callable[[Path], bytes]) -> str:
        """A hash of all that the KV of a prompt depends on."""
        return hashlib.sha256(b"".join(map(sha256_of, self._defining_files()))).hexdigest()

    def _defining_files(self) -> list[Path]:
        older = filter(Path.exists, (self.folder / name for name in OLD_QUANTIZATION_FILES))
        return [self.folder / "config.json", *older, *self.weight_files()]

    def require(self, *paths: Path) -> None:
        for path in (one for one in paths if not one.is_file()):
            raise ModelError(
                f"the model in {self.folder} has no {path.relative_to(self.folder)}; choose a copy in the "
                "layout that transformers saves"
            )

    def _complete(self, weights: bool) -> Self:
        self.require(self.tokenizer_file, *(self.weight_files() + self._module_weights() if weights else ()))
        return self


def _prediction_prefixes(tensors: Iterable[str]) -> tuple[str, ...]:
    """Of the layers for multi-token prediction that have experts, and so may fill files of their own."""
    return tuple({found[1] or found[2] for one in tensors if (found := _PREDICTING.match(one))})


def _has_tensor(file: Path, prefixes: tuple[str, ...]) -> bool:
    try:
        with safe_open(file, "numpy") as opened:
            return any(name.startswith(prefixes) for name in opened.keys())  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error


def local_path(source: str) -> Path:
    """Unlike `Path.expanduser`, it leaves the `~` of an unknown user as it is."""
    return Path(os.path.expanduser(source))  # noqa: PTH111


def _is_path(source: str) -> bool:
    """Whether `source` names a path and not a hub id."""
    return local_path(source).exists() or source.startswith((".", "/", "~"))


def without_revision(source: str) -> str:
    return source if _is_path(source) else source.partition("@")[0]
