"""What a request is served without. Its reply names each such part, so that none is dropped in silence."""

from msgspec import Struct


class Ignored(Struct, frozen=True):
    """`param` is the part's path in the request, and `reason` a sentence for the caller."""

    param: str
    reason: str
