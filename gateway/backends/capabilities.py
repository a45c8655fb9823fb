"""What is known of the things that a backend can do, for the list of models."""

from collections.abc import Sequence
from typing import NamedTuple, Self, get_args

from saltgate.billing.models.listing import Feature, Precision

FEATURES: tuple[Feature, ...] = get_args(Feature)
SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "stop", "seed", "max_tokens", "logit_bias"),
)


class Capabilities(NamedTuple):
    """The features and sampling fields that a backend `has` or `lacks` for certain. Others are not known."""

    has: frozenset[str] = frozenset()
    lacks: frozenset[str] = frozenset()
    precision: Precision | None = None
    takes_images: bool | None = None

    @classmethod
    def of_an_encoder(cls, precision: Precision | None = None) -> Self:
        return cls(lacks=frozenset((*FEATURES, *SAMPLING_FIELDS)), precision=precision, takes_images=False)

    @classmethod
    def common_to(cls, members: Sequence[Self]) -> Self:
        """What holds whichever of them takes a request."""
        if not members:
            return cls()
        precisions = {one.precision for one in members}
        images = {one.takes_images for one in members}
        return cls(
            frozenset.intersection(*(one.has for one in members)),
            frozenset.union(*(one.lacks for one in members)),
            precisions.pop() if len(precisions) == 1 else None,
            False if False in images else None if None in images else True,
        )
