"""Reads a checkpoint's safetensors files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError

_IN_STACK = re.compile(r"(.+)\[(\d+)]\.(\w+)")


class Tensors:
    """A checkpoint's tensors, read one at a time. They go by what `renamed` makes of their saved names.

    Some checkpoints stack a layer's experts in one tensor. `up[3].weight` is the fourth of the stack `up`.
    """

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
        return self._whole(name)[0] in self._places

    def read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """A tensor, which must have one of the `shapes`. It maps the file, so what is kept must be a copy."""
        whole, index = self._whole(name)
        if whole not in self._places:
            raise ModelError(
                f"the model in {self._folder} has no tensor {name}, which config.json implies; download it "
                "again, or convert it to the layout that transformers saves"
            )
        path, saved = self._places[whole]
        # Opened for each tensor, so that the file's pages do not pile up in our resident memory.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(saved)
        if index is not None:
            if tensor.ndim == 0 or index >= len(tensor):
                raise ModelError(f"{whole} has fewer experts than config.json says")
            tensor = tensor[index]
        if tensor.shape not in shapes:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shapes[0]}")
        return tensor

    def _whole(self, name: str) -> tuple[str, int | None]:
        """The tensor that is `name`, or the stack that holds it and its index there."""
        if not (stacked := _IN_STACK.fullmatch(name)):
            return name, None
        stack, index, part = stacked.groups()
        as_parameter = stack if part == "weight" else f"{stack}_{part}"
        return as_parameter if as_parameter in self._places else f"{stack}.{part}", int(index)
