"""What a step needs beyond text for the prompts that have images."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.vision.plan import VisionPlan
from saltgate.engine.vision.positions import rope_positions


class ImageRows(NamedTuple):
    """The `embeddings` of a step's tokens from `row` on, which are of a tile that ends at position `last`."""

    row: int
    embeddings: Tensor
    last: int


def image_rows(spans: Sequence[TokenSpan]) -> list[ImageRows]:
    found = []
    for span, first_row in zip(
        spans, accumulate((one.stop - one.start for one in spans), initial=0), strict=False
    ):
        if not (images := span.images):
            continue
        for index, kept in images.embeddings.items():
            tile = images.tiles[index]
            if (start := max(span.start, tile.start)) < (stop := min(span.stop, tile.stop)):
                rows = kept[len(kept) - (tile.stop - start) :][: stop - start]
                found.append(ImageRows(first_row + start - span.start, rows, tile.stop - 1))
    return found


def with_images(embeddings: Tensor, images: list[ImageRows]) -> Tensor:
    """A step's embeddings with those of the images in place. They are as wide as the tower's."""
    wide = functional.pad(embeddings, (0, images[0].embeddings.shape[1] - embeddings.shape[1]))
    for row, rows, _ in images:
        wide[row : row + len(rows)] = rows
    return wide


def position_lists(
    spans: Sequence[TokenSpan], images: list[ImageRows], vision: VisionPlan
) -> Iterator[list[int]]:
    """Yields RoPE's positions if the model has them in a grid, and the last visible ones if any differ.

    In a step with image tokens, RoPE has its three axes one after another. Otherwise those are equal.
    """
    if vision.has_grid_positions:
        axes = [rope_positions(_runs(span), span.start, span.stop) for span in spans]
        yield [at for axis in range(3 if images else 1) for own in axes for at in own[axis]]
    if vision.is_bidirectional and images:
        visible = [at for span in spans for at in range(span.start, span.stop)]
        for row, rows, last in images:
            visible[row : row + len(rows)] = [last] * len(rows)
        yield visible


def _runs(span: TokenSpan) -> list[tuple[int, int, int]]:
    tiles = span.images.tiles if span.images else ()
    return [(tile.start, tile.shape.rows, tile.shape.columns) for tile in tiles]
