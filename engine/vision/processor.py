"""What a family makes of an image before its tower sees it: text for the prompt, and tiles of pixels."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from PIL.Image import Image


class Size(NamedTuple):
    width: int
    height: int


class Tile(NamedTuple):
    """Pixels that the tower encodes together. They become one run of tokens, a grid read row by row."""

    width: int
    height: int
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImageLayout(NamedTuple):
    """An image in a prompt. Its `text` has the processor's `token` once for each of the `tiles`, in order."""

    text: str
    tiles: list[Tile]


class Processor(ABC):
    """A frozen dataclass of settings. Its `repr` is hashed with each image, so it must show all of them."""

    @property
    @abstractmethod
    def marker(self) -> str:
        """All that the chat template writes for an image. The layout's text takes its place."""

    @property
    @abstractmethod
    def token(self) -> str:
        """The control token that holds the place of each of a tile's embeddings."""

    @property
    @abstractmethod
    def largest_tile(self) -> Tile:
        """The tile by which the engine is sized."""

    @abstractmethod
    def at_low_detail(self) -> Self:
        """The processor for an image whose sender wants few tokens: one tile, and a small one if it may."""

    @abstractmethod
    def layout(self, size: Size) -> ImageLayout:
        """Lays out an upright image of this size."""

    @abstractmethod
    def cut(self, image: Image) -> list[Image]:
        """The tiles of an upright RGB image, with the sizes that its `layout` gives them."""
