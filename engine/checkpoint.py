"""A model's files, in a folder or from the Hugging Face hub. Nothing in them is run as code."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from engine.errors import ModelError

_WEIGHT_INDEX = "model.safetensors.index.json"
OLD_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # of early AutoGPTQ and AutoAWQ
_SMALL_FILES = [
    *OLD_QUANTIZATION_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    _WEIGHT_INDEX,
]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def locate(cls, model: str, *, weights: bool = True, check: Callable[[Self], object] = id) -> Self:
        """Open the folder `model`, or the hub's model of that id, which is downloaded if need be.

        Without `weights`, it need only have a tokenizer. `check` may refuse it before they are downloaded.
        """
        folder = Path(model).expanduser()
        if folder.is_dir():
            check(found := cls(folder.resolve()))
            return found._complete(weights)
        if folder.exists() or model.startswith((".", "/", "~")):
            raise ModelError(f"{model} is not a folder; give a hub id or a folder that holds config.json")
        with suppress(ModelError):
            check(found := cls(_fetch_small_files(model, offline=True)))
            return found._complete(weights)
        check(found := cls(_fetch_small_files(model, offline=False)))
        if weights:
            _fetch_weights(model, found)
        return found._complete(weights)

    @property
    def name(self) -> str:
        """For people to know it by. In the hub's cache, a folder is named after a commit."""
        is_from_hub = self.folder.parent.name == "snapshots"
        return self.folder.parents[1].name.removeprefix("models--") if is_from_hub else self.folder.name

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
        shards = set(self.read_json(_WEIGHT_INDEX).get("weight_map", {}).values())
        if not shards and len(present := list(self.folder.glob("*.safetensors"))) == 1:
            return present  # AutoGPTQ names it after its settings
        return [self.folder / name for name in sorted(shards or ["model.safetensors"])]

    def stamp(self) -> str:
        """It changes whenever the config or the weights do, and reads neither."""
        files = [path.stat() for path in self._defining_files()]
        times = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in files]
        return hashlib.sha256(repr(times).encode()).hexdigest()

    def fingerprint(self) -> str:
        """Of all that the KV of a prompt depends on. It reads every weight."""
        digest = hashlib.sha256()
        for path in self._defining_files():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _defining_files(self) -> list[Path]:
        older = filter(Path.exists, (self.folder / name for name in OLD_QUANTIZATION_FILES))
        return [self.folder / "config.json", *older, *self.weight_files()]

    def require(self, *paths: Path) -> None:
        for path in (one for one in paths if not one.is_file()):
            raise ModelError(
                f"the model in {self.folder} has no {path.name}; choose a copy in the layout that "
                "transformers saves"
            )

    def _complete(self, weights: bool) -> Self:
        self.require(self.folder / "tokenizer.json", *(self.weight_files() if weights else ()))
        return self


def _fetch_small_files(model: str, *, offline: bool) -> Path:
    # Imported here because it is slow to load, and HTTP workers only ever open folders.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    with _explaining(model):
        return Path(
            snapshot_download(model, allow_patterns=_SMALL_FILES, local_files_only=offline, tqdm_class=NoBar)
        )


def _fetch_weights(model: str, checkpoint: Checkpoint) -> None:
    """One by one, each with a progress bar, from the commit that the folder is named after."""
    from huggingface_hub import hf_hub_download

    for file in (one for one in checkpoint.weight_files() if not one.exists()):
        with _explaining(model):
            hf_hub_download(model, str(file.relative_to(checkpoint.folder)), revision=checkpoint.folder.name)


@contextmanager
def _explaining(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{model} has no safetensors weights, and no other kind is read") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(f"{model} is neither a folder nor a model on the hub") from error
    except Exception as error:  # of the hub's client, its HTTP library, its storage layer or the disk
        cause = " ".join(str(error.__cause__ or error).split())
        raise ModelError(f"{model} is not a folder, and downloading it failed: {cause}") from error
