"""Saltgate's inference engine. `LLM`, `Encoder` and `SamplingParams` are its public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from saltgate.engine.errors import InvalidRequestError, ModelError
from saltgate.engine.sampling_params import OutputConstraint, SamplingParams

if TYPE_CHECKING:
    from saltgate.engine.encoder import Encoder
    from saltgate.engine.llm import LLM

__all__ = ["LLM", "Encoder", "InvalidRequestError", "ModelError", "OutputConstraint", "SamplingParams"]


def __getattr__(name: str) -> object:
    # HTTP workers import this package for its text and message types, and must not load torch.
    if name in ("LLM", "Encoder"):
        return getattr(import_module(f"saltgate.engine.{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
