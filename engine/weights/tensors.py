"""Reads a checkpoint's safetensors files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError


class Tensors:
    """A checkpoint's tensors, read one at a time. They go by what `renamed` makes of their saved names."""

    def __init__(
        self, checkpoint: Checkpoint, *, files: Sequence[Path] = (), renamed: Callable[[str], str] = str
    ) -> None:
        self._folder = checkpoint.folder
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files or checkpoint.weight_files():
            try:
                with safe_open(path, "pt") as file:
                    self._places |= {renamed(saved): (path, saved) for saved in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """A tensor, which must have one of the `shapes`. It maps the file, so what is kept must be a copy."""
        if name not in self._places:
            raise ModelError(
                f"the model in {self._folder} has no tensor {name}, which config.json implies; download it "
                "again, or convert it to the layout that transformers saves"
            )
        path, saved = self._places[name]
        # Opened for each tensor, so that the file's pages do not pile up in our resident memory.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(saved)
        if tensor.shape not in shapes:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shapes[0]}")
        return tensor
