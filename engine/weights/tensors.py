"""Reads a checkpoint's safetensors files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError

_IN_STACK = re.compile(r"(.+)\[(\d+)](\.T)?\.(\w+)")
_MOST_MAPPED_BYTES = 128 * 2**20


class _View(NamedTuple):
    """A saved tensor, or one expert's part of it."""

    whole: str
    expert: int | None = None
    is_transposed: bool = False


class Tensors:
    """A checkpoint's tensors, read one at a time. They go by what `renamed` makes of their saved names.

    Some checkpoints stack a layer's experts in one tensor. `up[3].weight` is the fourth of the stack `up`.
    `up[3].T.weight` is that transposed, as are its `weight_` scales. Its `bias` and packed `blocks` are not.
    """

    def __init__(
        self, checkpoint: Checkpoint, *, files: Sequence[Path] = (), renamed: Callable[[str], str] = str
    ) -> None:
        self._folder = checkpoint.folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._open_files: dict[Path, safe_open] = {}
        self._mapped_bytes = 0
        for path in files or checkpoint.weight_files():
            try:
                with safe_open(path, "pt") as file:
                    self._places |= {renamed(saved): (path, saved) for saved in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return self._view(name).whole in self._places

    def read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """A tensor, which must have one of the `shapes`. It maps the file, so what is kept must be a copy."""
        tensor = self._as_saved(name)
        if (
            self._view(name).is_transposed and tensor.shape[::-1] in shapes
        ):  # a row's scales may lie either way
            tensor = tensor.t()
        if tensor.shape not in shapes:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shapes[0]}")
        self._mapped_bytes += tensor.nbytes
        return tensor

    def has(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether there is such a tensor, saved in that shape."""
        return name in self and self._as_saved(name).shape == shape

    def _as_saved(self, name: str) -> Tensor:
        whole, index, _ = self._view(name)
        if whole not in self._places:
            raise ModelError(
                f"the model in {self._folder} has no tensor {name}, which config.json implies; download it "
                "again, or convert it to the layout that transformers saves"
            )
        tensor = self._mapped(*self._places[whole])
        if index is None:
            return tensor
        if tensor.ndim == 0 or index >= len(tensor):
            raise ModelError(f"{whole} has fewer experts than config.json says")
        return tensor[index]

    def _mapped(self, path: Path, saved: str) -> Tensor:
        # To open a file is to parse its list of tensors, which with experts has thousands. But its pages
        # pile up in our resident memory for as long as it is open.
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open_files, self._mapped_bytes = {}, 0
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        tensor: Tensor = self._open_files[path].get_tensor(saved)  # type: ignore[no-untyped-call]
        return tensor

    def _view(self, name: str) -> _View:
        if not (stacked := _IN_STACK.fullmatch(name)):
            return _View(name)
        stack, index, transposed, part = stacked.groups()
        is_of_weight = part.startswith("weight")
        as_parameter = stack + part.removeprefix("weight") if is_of_weight else f"{stack}_{part}"
        whole = as_parameter if as_parameter in self._places else f"{stack}.{part}"
        return _View(whole, int(index), bool(transposed) and is_of_weight)
