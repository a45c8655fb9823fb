"""What the loop needs of the parts that compute, so that it can do without torch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from saltgate.engine.messages import Sample
from saltgate.engine.scheduler.images import ImageResources, TileWork
from saltgate.engine.scheduler.sequence import Sequence, TokenChunk


class StepResult(Protocol):
    def draw(self, chunks: list[TokenChunk]) -> None:
        """Starts to sample after these of its chunks and after their drafts. All earlier steps have ended."""

    def samples(self) -> dict[Sequence, list[Sample]]:
        """Waits for the step. Each sample after a sequence's first holds if its drafts so far were drawn.

        A sequence has fewer, or is left out, where its grammar's masks were late.
        """

    def prompt_samples(self) -> dict[Sequence, list[Sample]]:
        """The prompt's token after each of the chunks' `scored` positions, with its logprobs."""


class EarlierStages(Protocol):
    """The stages of a pipeline before the engine's own. The times are of the step that was drawn last."""

    slowest_seconds: float  # that any of them worked on it
    waited_seconds: float  # for it to come from them


class Runner(Protocol):
    works_ahead: bool  # `start` returns at once, so the next step can be started while this one runs

    @property
    def earlier_stages(self) -> EarlierStages | None:
        """With any, `start` only sends a step to them, and its `draw` computes the last stage's layers."""

    def start(self, chunks: list[TokenChunk]) -> StepResult:
        """Computes the chunks and their drafts. A token that the host lacks is the one last drawn."""


class Vision(NamedTuple):
    """The engine's means for images. `encode` does a step's work on tiles."""

    resources: ImageResources
    encode: Callable[[list[TileWork]], None]
