"""Which formats a model's weights get on a device. It imports no torch."""

from saltgate.engine.config import Quantization
from saltgate.engine.formats.sizes import PublishedFormat

OwnFormat = Quantization | PublishedFormat


def weight_formats(
    asked: Quantization | None, own: OwnFormat | None, *, is_gpu: bool
) -> tuple[Quantization, PublishedFormat | None]:
    """A model's quantization, and the format of the matrices that stay as they were published instead.

    `own` is the format that suits a checkpoint which is already quantized.
    """
    usual: Quantization = "none" if is_gpu else "int8"
    if isinstance(own, PublishedFormat):
        return (asked, None) if asked else (usual, own)
    return asked or own or usual, None
