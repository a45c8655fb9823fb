"""Saltgate's inference engine. `LLM` and `SamplingParams` are its public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from saltgate.engine.errors import InvalidRequestError, ModelError
from saltgate.engine.sampling_params import OutputConstraint, SamplingParams

if TYPE_CHECKING:
    from saltgate.engine.llm import LLM

__all__ = ["LLM", "InvalidRequestError", "ModelError", "OutputConstraint", "SamplingParams"]


def __getattr__(name: str) -> object:
    # HTTP workers import this package for its text and message types, and must not load torch.
    if name == "LLM":
        return import_module("saltgate.engine.llm").LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
